"""Plays a scene through the service and as plain statements, and checks the tables."""

import subprocess
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psycopg

from pgsluice import Producer, WaitTimeout
from pgsluice_ops.demo.scenes import Row, Scene
from pgsluice_ops.errors import CommandError, ExitCode

# Plain statements take too long to run them all, so their rate comes from a scene's first second.
SAMPLE_SECONDS = 1.0
# Far more than any scene needs: only a stuck service reaches it.
COMMIT_SECONDS = 60


class DemoError(CommandError):
    """The demo did not go as it should."""

    def __init__(self, message: str) -> None:
        super().__init__(message, ExitCode.INCOMPLETE)


def rate_through_service(scene: Scene, actions: Iterable[Any], db: Producer, service: subprocess.Popen[bytes]) -> float:
    """Writes a second, from the first call to the last commit."""
    started = time.perf_counter()
    scene.send(db, actions)
    wait_for_commits(db, service)
    return len(scene.actions) * scene.writes_per_action / (time.perf_counter() - started)


def rate_of_plain_statements(scene: Scene, connection: psycopg.Connection[Row]) -> float:
    started, writes = time.perf_counter(), 0
    for action in scene.actions:
        for statement, values in scene.statements(action):
            connection.execute(statement, values)
        writes += scene.writes_per_action
        if time.perf_counter() - started > SAMPLE_SECONDS:
            break
    return writes / (time.perf_counter() - started)


def wait_for_commits(db: Producer, service: subprocess.Popen[bytes]) -> None:
    for _ in range(COMMIT_SECONDS):
        with suppress(WaitTimeout):
            db.flush(timeout=1)
            return
        if service.poll() is not None:
            raise DemoError(f"the service exited with status {service.returncode}")
    raise DemoError(f"the service did not commit within {COMMIT_SECONDS} s")


def check_tables(scene: Scene, connection: psycopg.Connection[Row]) -> None:
    for query, rows in scene.expected.items():
        found, expected = Counter(connection.execute(query)), Counter(rows)
        if found != expected:
            missing, extra = (expected - found).total(), (found - expected).total()
            raise DemoError(f"`{query}` lacks {missing} of the rows sent, and has {extra} others")
