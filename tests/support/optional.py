"""Optional programs: a test skips without them, except in CI, which installs them all."""

import os
import shutil

import psycopg
import pytest


def require(found, what):
    if found:
        return found
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is not installed: add it to .ci/run")
    pytest.skip(f"{what} is not installed")


def require_program(name):
    """The program's path. Debian puts some in /usr/sbin, off an ordinary user's PATH."""
    return require(shutil.which(name) or shutil.which(name, path="/usr/sbin"), name)


def has_extension(database_url, name):
    with psycopg.connect(database_url) as connection:
        return connection.execute("select from pg_available_extensions where name = %s", [name]).rowcount == 1


def require_extension(database_url, name):
    require(has_extension(database_url, name), f"the PostgreSQL extension {name}")
