"""Elects one leader, and tells `status` who is running. It only elects: the marks are what keep writes once."""

import json
import os
import secrets
import socket
from typing import Any, NamedTuple

import msgspec
from psycopg import AsyncConnection

from pgsluice_coordinator.history import CURRENT, decode_settings
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.report import Report
from pgsluice_coordinator.settings import Settings

BEAT_SECONDS = 0.5
# Long enough for a leader that is busy with one huge message, and short enough for a takeover within 15 s.
LEASE_SECONDS = 10.0
# A leader whose session has ended gets this long to reconnect.
GRACE_SECONDS = 1.5

_FREE = f"""renewed_at < now() - interval '{LEASE_SECONDS} s'
            or renewed_at < now() - interval '{GRACE_SECONDS} s'
                and not exists(select from pg_stat_get_activity(backend))"""
_BEAT = f"""
    with seen as (
        insert into {{schema}}.processes (id, host, pid, report) values (%s, %s, %s, %s::json)
        on conflict (id) do update set seen_at = now(), report = excluded.report),
    held as (
        update {{schema}}.lease set holder = %s, backend = pg_backend_pid(), renewed_at = now()
        where holder = %s or holder is null or {_FREE} returning true)
    select exists(select from held), current.*, set_config('synchronous_commit', 'off', true)
    from (select) one left join ({CURRENT}) current on true"""
_PROCESSES = f"""
    select id, host, pid, extract(epoch from now() - started_at)::float8, extract(epoch from now() - seen_at)::float8,
        coalesce(id = holder and not ({_FREE}), false), report::text
    from {{schema}}.processes, {{schema}}.lease
    where seen_at > now() - interval '{LEASE_SECONDS} s' order by started_at"""


class Process(NamedTuple):
    id: str
    host: str
    pid: int
    uptime_seconds: float
    silent_seconds: float
    leader: bool
    report: Report


class Lease:
    def __init__(self, installation: Installation) -> None:
        self._installation, self.id = installation, secrets.token_hex(4)

    async def beat(self, connection: AsyncConnection[Any], report: Report) -> tuple[bool, tuple[int, Settings]]:
        """Publish the report, and take or renew the lease if it can be had. Returns that, and the settings."""
        # A database in another encoding could not store every table's name.
        published = json.dumps(msgspec.to_builtins(report))
        [(held, version, settings, _)] = await self._installation.fetch(
            connection, _BEAT, self.id, socket.gethostname(), os.getpid(), published, self.id, self.id
        )
        return held, (version or 0, decode_settings(settings))

    async def release(self, connection: AsyncConnection[Any]) -> None:
        sql = """with gone as (delete from {schema}.processes where id = %s)
                 update {schema}.lease set holder = null where holder = %s"""
        await self._installation.fetch(connection, sql, self.id, self.id)


async def running_processes(installation: Installation, connection: AsyncConnection[Any]) -> list[Process]:
    rows = await installation.fetch(connection, _PROCESSES)
    return [Process._make([*row, msgspec.json.decode(report, type=Report)]) for *row, report in rows]
