"""Where the servers' programs are installed."""

import re
import shutil
from pathlib import Path

# Debian and Homebrew (Apple silicon, then Intel) keep versioned installations off the PATH.
POSTGRES_PATTERNS = (
    "usr/lib/postgresql/*/bin/postgres",
    "opt/homebrew/opt/postgresql*/bin/postgres",
    "usr/local/opt/postgresql*/bin/postgres",
)


class ServerError(Exception):
    """A private server cannot run. The message names the cause and the fix."""


def postgres_program(name: str) -> Path:
    """A program of the PostgreSQL server on the PATH, or else of the newest one installed."""
    installed = [path for pattern in POSTGRES_PATTERNS for path in Path("/").glob(pattern)]
    server = shutil.which("postgres") or max(installed, key=_version, default=None)
    if server is None:
        raise ServerError("PostgreSQL is not installed: run `apt install postgresql` or `brew install postgresql@17`")
    return Path(server).resolve().with_name(name)


def redis_program() -> Path:
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    if server is None:
        raise ServerError("Redis is not installed: run `apt install redis-server` or `brew install redis`")
    return Path(server).absolute()


def _version(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(path))]
