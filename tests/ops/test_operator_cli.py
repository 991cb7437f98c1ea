import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from pgsluice_ops.cli import app
from pgsluice_ops.text import duration, without_passwords
from support import free_port

REFERENCE = Path(__file__).parents[2] / "docs/commands.md"
DOCUMENTED_ELSEWHERE = {"demo", "dev", "bench", "fit"}


def invoke(*args):
    return CliRunner().invoke(app, args, catch_exceptions=False, prog_name="pgsluice")


def commands(group, prefix=""):
    for name, command in group.commands.items():
        yield from (commands(command, f"{name} ") if hasattr(command, "commands") else [(prefix + name, command)])


def test_the_reference_has_every_command_flag_and_variable():
    pages = [REFERENCE.with_name(name) for name in (REFERENCE.name, "recovery.md")]
    text, wanted = "".join(page.read_text() for page in pages), set()
    for name, command in commands(get_command(app)):
        wanted.add(f"pgsluice {name}")
        for parameter in () if name in DOCUMENTED_ELSEWHERE else command.params:
            wanted.update(flag for flag in parameter.opts if flag.startswith("--"))
            wanted.update([parameter.envvar] if parameter.envvar else [])
    assert "--rename" in wanted
    assert [word for word in wanted if word not in text] == []
    assert [word for word in wanted if "batch" in word.lower()] == []


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("status", 2, "PGSLUICE_DATABASE_URL"),
        ("stauts", 2, "status"),
        ("preset fast", 2, "high-scale"),
        ("bounds --min many", 2, "pgsluice bounds --help"),
        ("status postgresql://me:hunter2@127.0.0.1:{port}/db", 2, "extra argument"),
        ("status --database-url postgresql://me:hunter2%zz@127.0.0.1:{port}/db", 2, "percent-encoded"),
        ("status --database-url postgresql://me:a@hunter2@127.0.0.1:{port}/db", 2, "percent-encode"),
        ("status --database-url postgresql://127.0.0.1:hunter2/a@127.0.0.1:{port}/db", 2, "percent-encode"),
        ("status --queue-url http://me:hunter2@127.0.0.1:{port}", 2, "redis://"),
        ("config show --database-url postgresql://me:hunter2@127.0.0.1:{port}/db", 3, "refused"),
        ("schema --name a;b", 2, "cannot name"),
        ("schema --from 99", 2, "--from"),
    ],
)
def test_a_mistake_gets_one_line_and_shows_no_password(command, code, words):
    result = invoke(*command.format(port=free_port()).split())
    [line] = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (code, "")
    assert words in line
    assert "hunter2" not in line


def test_version_and_help():
    assert re.fullmatch(r"pgsluice \d+\.\d+\S*\n", invoke("--version").stdout)
    assert "rollback" in invoke("config").output


def test_no_command_is_loaded_before_it_runs():
    code = "import sys, pgsluice_ops.cli; print({'psycopg', 'redis', 'prometheus_client'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "text", ["redis://:hun/ter2@h", "unix:///s?db=1&password=hunter2", "host=h password='a hunter2' user=u"]
)
def test_passwords_are_hidden_however_they_are_given(text):
    assert "ter2" not in without_passwords(text)


def test_durations():
    assert list(map(duration, [0.02, 0.9999, 45, 600, 1e6])) == ["20 ms", "1.0 s", "45 s", "10 min", "12 d"]
