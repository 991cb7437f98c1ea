"""Runs every check that the state of the servers allows."""

from collections.abc import Iterator

import anyio

from pgsluice_ops.doctor import database_checks as database
from pgsluice_ops.doctor.finding import Finding, checking
from pgsluice_ops.doctor.redis_checks import check_redis
from pgsluice_ops.doctor.table_checks import check_tables
from pgsluice_ops.status.look import look
from pgsluice_ops.status.model import Status
from pgsluice_ops.status.screen import CROWDED_SHARE
from pgsluice_ops.target import Connection, Target, answering
from pgsluice_ops.text import byte_size, counted, listed
from pgsluice_writer.errors import Cause
from pgsluice_writer.schema import installed_version

# Writes that have been held for less may only be waiting for a lock, or for a database that is restarting.
STUCK_SECONDS = 60.0


async def examine(target: Target) -> list[Finding]:
    of_database, of_redis = list[Finding](), list[Finding]()
    async with anyio.create_task_group() as group:
        group.start_soon(_examine_database, target, of_database)
        if target.redis:
            with checking(of_redis, "redis"):
                of_redis += await check_redis(target.redis, target.name)
    findings = of_database + of_redis
    if not any(each.level == "problem" and each.check in ("database", "redis") for each in findings):
        findings += judge_status(await look(target))
    return findings


async def _examine_database(target: Target, findings: list[Finding]) -> None:
    with checking(findings, "database"):
        async with target.reading() as (connection, installed), answering("the database", Cause.CONNECTION):
            findings += await database.check_server(target, connection)
            if findings[0].level == "problem":
                return
            findings.append(await database.check_schema(target, connection, installed))
            if findings[-1].level == "problem":
                return
            findings.append(await database.check_connections(target, connection, installed))
            findings += await check_tables(target, connection, await installed_version(connection, target.name) > 0)
            if installed:
                findings += await database.check_indexes(target, connection)
                findings += await _check_stranded(target, connection)


async def _check_stranded(target: Target, connection: Connection) -> list[Finding]:
    if not target.redis or not await target.fetch(connection, "select 1 from {schema}.queue limit 1"):
        return []
    text = (
        "writes wait in the PostgreSQL queue, which a service on Redis never reads: correct those producers' URL, "
        "stop the service, and run `pgsluice serve --until-empty` with the database as its queue"
    )
    return [Finding("other queue", "warning", text)]


def judge_status(status: Status) -> Iterator[Finding]:
    yield from (Finding("status", "problem", problem) for problem in status.problems)
    for loss in status.losses or ():
        yield Finding("losses", "problem", f"{loss}: send them again, and then `pgsluice losses acknowledge`")
    if room := status.room:
        used = f"{byte_size(room.used_bytes)} of {byte_size(room.limit_bytes)} used"
        limit, memory = (
            status.queue_bytes or room.limit_bytes,
            min(filter(None, [room.server_limit_bytes, room.host_bytes]), default=0),
        )
        if 0 < memory < limit:
            text = f"its limit of {byte_size(limit)} is above the {byte_size(memory)} that Redis has: lower queue_bytes"
            yield Finding("queue", "problem", text)
        elif room.used_bytes >= CROWDED_SHARE * room.limit_bytes:
            yield Finding("queue", "warning", f"{used}: `pgsluice status` shows by what; queue_bytes sets the limit")
        elif room.server_share >= CROWDED_SHARE:
            yield Finding("queue", "warning", f"Redis is at {room.server_share:.0%} of its maxmemory: raise that")
        else:
            yield Finding("queue", "ok", used)
    if status.running is False:
        text = "none is running, so writes wait: start `pgsluice serve`"
        yield Finding("service", "problem" if status.installed else "warning", text)
    elif status.running and (trouble := status.processes[0].trouble):
        yield Finding("service", "problem", f"its writes wait: {trouble}; see its log")
    elif status.running:
        yield Finding("service", "ok", f"a leader, and {counted(len(status.processes) - 1, 'standby')}")
    if status.paused_all or status.paused:
        paused = "everything" if status.paused_all else listed(status.paused or ())
        yield Finding("pauses", "warning", f"{paused}: paused until `pgsluice resume`")
    if held := [queue for queue in status.queues if queue.held and not queue.is_planned]:
        is_stuck, names = any(each.oldest_seconds > STUCK_SECONDS for each in held), [each.destination for each in held]
        yield Finding("held", "problem" if is_stuck else "warning", f"{listed(names)}: `pgsluice status` says why")
    if status.failed:
        yield Finding("failed", "warning", f"{counted(status.failed, 'write')}: see `pgsluice failed list`")
