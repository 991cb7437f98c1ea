"""The audit trail as operators read it, and which version a rollback returns to."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial

import msgspec

from pgsluice.errors import InvalidSetting
from pgsluice_coordinator.history import change_settings, decode_settings
from pgsluice_coordinator.settings import Settings
from pgsluice_ops.config.lost_aliases import aliases_lost, confirm_loss_of
from pgsluice_ops.config.presets import differences, with_pauses_of
from pgsluice_ops.target import Connection, Target

UNDO = "config rollback"

_ALL = """select version, changed_at, changed_by, database_user, host, action, reason, settings::text
          from {schema}.history order by version"""


class Record(msgspec.Struct):
    version: int
    changed_at: datetime
    changed_by: str
    database_user: str
    host: str
    action: str
    reason: str | None
    settings: Settings | None
    """None for an action that changed no setting."""
    changes: list[str]


async def read_trail(target: Target, connection: Connection) -> list[Record]:
    records, before = [], Settings()
    for version, at, by, role, host, action, reason, stored in await target.fetch(connection, _ALL):
        settings = None if stored is None else decode_settings(stored)
        changes = differences(before, settings or before)
        records.append(Record(version, at, by, role, host, action, reason, settings, changes))
        before = settings or before
    return records


async def roll_back(
    target: Target, connection: Connection, version: int | None, yes: bool, reason: str | None
) -> tuple[int, tuple[int, Settings, Settings]]:
    """Returns the version that was restored, and what `change_settings` does."""
    while True:
        records = await read_trail(target, connection)
        restored = version_before(records) if version is None else version
        old = settings_at(records, restored)
        if not yes and records:
            confirm_loss_of(aliases_lost(settings_at(records, records[-1].version), old))
        async with connection.transaction():
            # The lock is not held during the question. If anything was changed meanwhile, that is the one to undo.
            await target.fetch(connection, "lock table {schema}.history in exclusive mode")
            if await read_trail(target, connection) == records:
                action = UNDO if version is None else f"{UNDO} {version}"
                change = partial(with_pauses_of, old)
                return restored, await change_settings(connection, target.name, change, action, reason)


def version_before(records: Sequence[Record]) -> int:
    """Like an editor's undo: repeating it goes further back, instead of undoing itself. Pauses are passed over."""
    standing = [(0, Settings())]
    for record in records:
        if record.action == UNDO:
            standing.pop()
        elif record.settings and (tuning := with_pauses_of(record.settings, Settings())) != standing[-1][1]:
            standing.append((record.version, tuning))
    if len(standing) < 2:
        raise InvalidSetting("there is no change left to undo: name a version from `pgsluice config history`")
    return standing[-2][0]


def settings_at(records: Sequence[Record], version: int) -> Settings:
    """Those in force once that version was recorded."""
    if version > (latest := records[-1].version if records else 0):
        raise InvalidSetting(f"there is no version {version}, as the latest is {latest}: see `pgsluice config history`")
    earlier = (record.settings for record in reversed(records) if record.version <= version)
    return next(filter(None, earlier), Settings())
