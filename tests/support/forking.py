"""Runs `pgsluice` commands as forks of one process that has imported them already.

Each is still a process of its own, with its own environment, signals and exit code. It only skips the third of a
second that Python takes to start, which would otherwise be most of the time of hundreds of tests.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["support.forking", "pgsluice_ops.cli", "pgsluice_ops.serving", "pgsluice_ops.status.screen"]
)


class ForkedCommand:
    """It has those methods of `subprocess.Popen` that the tests use."""

    def __init__(self, args, env, cwd, streams=()):
        """`streams` has the paths of its standard input, output and error."""
        self.args = list(map(str, args))
        self._process = _CONTEXT.Process(target=_run, args=(self.args, env, cwd, streams))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()


def run_forked(args, env, cwd, input, timeout):
    """As `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        stdin, stdout, stderr = streams = [Path(folder, name) for name in ("in", "out", "err")]
        stdin.write_text(input)
        with ForkedCommand(args, env, cwd, streams) as command:
            try:
                command.wait(timeout)
            finally:
                command.kill()
        return subprocess.CompletedProcess(args, command.returncode, stdout.read_text(), stderr.read_text())


def _run(args, env, cwd, streams):
    from pgsluice_ops.cli import main

    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), number)
    sys.stdin, sys.argv = os.fdopen(0), ["pgsluice", *args]
    main()
