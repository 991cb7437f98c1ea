"""The configuration's append-only history, which is also the audit trail."""

import getpass
import os
import socket
from collections.abc import Callable
from typing import Any

import msgspec
from psycopg import AsyncConnection

from pgsluice_coordinator.settings import Settings
from pgsluice_writer.api.records import own_sql

CURRENT = """select version, settings::text from {schema}.history
             where settings is not null order by version desc limit 1"""


def decode_settings(stored: str | None) -> Settings:
    return Settings() if stored is None else msgspec.json.decode(stored, type=Settings)


async def current_settings(connection: AsyncConnection[Any], name: str) -> tuple[int, Settings]:
    """Version 0 is the defaults."""
    version, stored = await (await connection.execute(own_sql(CURRENT, name))).fetchone() or (0, None)
    return version, decode_settings(stored)


async def change_settings(
    connection: AsyncConnection[Any],
    name: str,
    change: Callable[[Settings], Settings],
    action: str,
    reason: str | None = None,
) -> tuple[int, Settings, Settings]:
    """Returns the version, and the settings before and after. A change to nothing adds no version."""
    async with connection.transaction():
        await _lock(connection, name)
        version, before = await current_settings(connection, name)
        after = change(before)
        after.check()
        if after != before:
            version = await _append(connection, name, action, reason, msgspec.json.encode(after).decode())
    return version, before, after


async def record_action(connection: AsyncConnection[Any], name: str, action: str, reason: str | None) -> None:
    """Audit something that changes no setting. Call it in the transaction that does it."""
    async with connection.transaction():
        await _lock(connection, name)
        await _append(connection, name, action, reason, None)


async def _lock(connection: AsyncConnection[Any], name: str) -> None:
    # Operators take turns, so that neither of two changes is lost. Readers are not held up.
    await connection.execute(own_sql("lock table {schema}.history in exclusive mode", name))


async def _append(
    connection: AsyncConnection[Any], name: str, action: str, reason: str | None, settings: str | None
) -> int:
    sql = """insert into {schema}.history (version, changed_by, host, action, reason, settings)
             select coalesce(max(version), 0) + 1, %s, %s, %s, %s, %s::jsonb from {schema}.history returning version"""
    cursor = await connection.execute(own_sql(sql, name), [_user(), socket.gethostname(), action, reason, settings])
    [(version,)] = await cursor.fetchall()
    return int(version)


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"
