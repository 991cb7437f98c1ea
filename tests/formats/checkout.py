"""The last release itself, from this repository's history."""

import subprocess
import sys
from pathlib import Path

import pytest

LAST_RELEASE = "cc69f71"
_FOLDERS = ("producers", "writer", "coordinator", "ops", "benchmarks")


class Release:
    def __init__(self, folder):
        archive = subprocess.run(
            ["git", "archive", LAST_RELEASE, *_FOLDERS], cwd=Path(__file__).parents[2], capture_output=True, check=False
        )
        if archive.returncode:
            pytest.skip(f"this checkout's history lacks {LAST_RELEASE}")
        subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
        self.env = {"PYTHONPATH": ":".join(str(folder / name) for name in _FOLDERS)}

    def run(self, stack, *args, **options):
        """`args` are Python's."""
        return stack.run("env", f"PYTHONPATH={self.env['PYTHONPATH']}", sys.executable, *args, **options)

    def cli(self, stack, *args, **options):
        return self.run(stack, "-m", "pgsluice_ops", *args, **options)
