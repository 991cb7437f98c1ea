"""Elects one leader, and tells `status` who is running. It only elects: the marks are what keep writes once."""

import json
import os
import secrets
import socket
from typing import NamedTuple

import msgspec

from pgsluice_coordinator.history import CURRENT, decode_settings
from pgsluice_coordinator.installation import Frequent, Installation
from pgsluice_coordinator.report import Report
from pgsluice_coordinator.settings import Settings
from pgsluice_writer.connection import INCARNATION, Connection
from pgsluice_writer.schema import LEASE_SECONDS

BEAT_SECONDS = 0.5
# A leader whose session has ended gets this long to reconnect.
GRACE_SECONDS = 1.5

_FREE = f"""renewed_at < now() - interval '{LEASE_SECONDS} s'
            or renewed_at < now() - interval '{GRACE_SECONDS} s'
                and not exists(select from pg_stat_get_activity(backend))"""
_MAY_TAKE = f"coalesce(holder = %(id)s or holder is null or {_FREE}, false)"
# After the clock has stepped back, a renewal lies in the future. Bringing it back to now lets it lapse as usual.
_BEAT = Frequent(f"""
    with seen as (
        insert into {{schema}}.processes (id, host, pid, report) values (%(id)s, %(host)s, %(pid)s, %(report)s::json)
        on conflict (id) do update set seen_at = now(), report = excluded.report),
    held as (
        update {{schema}}.lease set renewed_at = now(),
            holder = case when {_MAY_TAKE} then %(id)s else holder end,
            backend = case when {_MAY_TAKE} then pg_backend_pid() else backend end
        where {_MAY_TAKE} or renewed_at > clock_timestamp() returning holder)
    select exists(select from held where holder = %(id)s), {INCARNATION},
        installation.version, coalesce(to_jsonb(installation) -> 'applied_position', '0')::int8, current.*,
        set_config('synchronous_commit', 'off', true)
    from {{schema}}.installation left join ({CURRENT}) current on true""")
_PROCESSES = f"""
    select id, host, pid, extract(epoch from now() - started_at)::float8, extract(epoch from now() - seen_at)::float8,
        coalesce(id = holder and not ({_FREE}), false), report::text
    from {{schema}}.processes, {{schema}}.lease
    where seen_at between now() - interval '{LEASE_SECONDS} s' and clock_timestamp() order by started_at"""


class Process(NamedTuple):
    id: str
    host: str
    pid: int
    uptime_seconds: float
    silent_seconds: float
    leader: bool
    report: Report


class Beat(NamedTuple):
    leads: bool
    incarnation: str
    format: int
    """That of the service's tables. It may be an older one, which lacks some of today's columns."""
    applied_position: int
    settings_version: int
    settings: Settings


class Lease:
    def __init__(self, installation: Installation) -> None:
        self._installation, self.id = installation, secrets.token_hex(4)

    async def beat(self, connection: Connection, report: Report) -> Beat:
        """Publish the report, and take or renew the lease if it can be had."""
        # A database in another encoding could not store every table's name.
        published = json.dumps(msgspec.to_builtins(report))
        values = {"id": self.id, "host": socket.gethostname(), "pid": os.getpid(), "report": published}
        [row] = await self._installation.fetch(connection, _BEAT, **values)
        leads, incarnation, format, applied_position, version, settings, _ = row
        return Beat(leads, incarnation, format, applied_position, version or 0, decode_settings(settings))

    async def release(self, connection: Connection) -> None:
        sql = """with gone as (delete from {schema}.processes where id = %s)
                 update {schema}.lease set holder = null where holder = %s"""
        await self._installation.fetch(connection, sql, self.id, self.id)


async def running_processes(installation: Installation, connection: Connection) -> list[Process]:
    rows = await installation.fetch(connection, _PROCESSES)
    return [Process._make([*row, msgspec.json.decode(report, type=Report)]) for *row, report in rows]
