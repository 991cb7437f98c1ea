"""Asks both servers at once, changes nothing, and keeps whatever it learns before either fails."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio

from pgsluice.wire.names import StreamName, parse_destination
from pgsluice_coordinator.aliases_needed import aliases_needed
from pgsluice_coordinator.aside.stored import holders_of, summaries
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.history import current_settings
from pgsluice_coordinator.lease import running_processes
from pgsluice_coordinator.queues import Overview
from pgsluice_coordinator.queues.choose import opened_source
from pgsluice_coordinator.report import Report
from pgsluice_coordinator.schedule.backlog import Read
from pgsluice_coordinator.settings import Settings
from pgsluice_ops.actions.losses import find_losses
from pgsluice_ops.destinations import Spellings
from pgsluice_ops.errors import CommandError, explained
from pgsluice_ops.status.model import Facts, Status, status_of
from pgsluice_ops.target import ANSWER_SECONDS, Connection, Target, answering
from pgsluice_ops.text import without_passwords
from pgsluice_writer.errors import Cause

# Below the client's own deadline, so that the server gives up a long count and the connection stays usable.
COUNT_MILLISECONDS = int(ANSWER_SECONDS * 800)
# A batch holds at most 4 MiB, and few batches have failures at once.
MAX_RECOUNTED, RECOUNT_BYTES = 16, 4 << 20

_FAILED = "select destination, count(*), max(position) from {schema}.failed group by 1 order by 2 desc"


async def look(target: Target, last_report: Report | None = None) -> Status:
    """`last_report` is from a leader that has just stopped, and still knew what held each destination."""
    facts, queue_seen = Facts(last_report=last_report), anyio.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(_ask_database, target, facts, queue_seen)
        if target.redis:
            with _noting(facts, "the queue"):
                await _ask_queue(target, None, facts)
        queue_seen.set()
    return status_of(facts, target.name, "redis" if target.redis else "postgresql")


async def _ask_database(target: Target, facts: Facts, queue_seen: anyio.Event) -> None:
    with _noting(facts, "the database"):
        async with target.reading() as (connection, installed):
            if not installed:
                facts.settings, facts.processes, facts.failed, facts.installed = Settings(), [], {}, False
                facts.losses = []
                return
            async with answering("the database", Cause.CONNECTION):
                facts.version, facts.settings = await current_settings(connection, target.name)
                if _is_read_only(connection):
                    facts.problems.append("the database is read-only, so writes wait, and no service can report")
                else:
                    facts.processes = await running_processes(target, connection)
            last_failed = await _count(target, connection, facts)
            await queue_seen.wait()
            async with answering("the database", Cause.CONNECTION):
                await _find_aside(Database(target, connection), facts)
                facts.losses = await find_losses(target, connection, ask_queue=facts.overview is not None)
                await _find_paused(target, connection, facts)
                if facts.settings.aliases:
                    facts.aliases_needed = await aliases_needed(Database(target, connection))
                if facts.overview:
                    await _leave_out_failed(target, connection, facts.overview, last_failed)


def _is_read_only(connection: Connection) -> bool:
    return "on" in map(connection.info.parameter_status, ["default_transaction_read_only", "in_hot_standby"])


async def _count(target: Target, connection: Connection, facts: Facts) -> dict[str, int]:
    """Returns the position of each destination's last failed write."""
    last_failed = {}
    with _noting(facts, "the failed table"):
        async with _bounded(connection):
            rows = await target.fetch(connection, _FAILED)
            facts.failed = {destination: count for destination, count, _ in rows}
            last_failed = {destination: position for destination, _, position in rows}
    if not target.redis:
        with _noting(facts, "the queue"):
            async with _bounded(connection):
                await target.check_queue(connection)
                await _ask_queue(target, connection, facts)
    return last_failed


async def _leave_out_failed(
    target: Target, connection: Connection, overview: Overview, last_failed: dict[str, int]
) -> None:
    """Redis is told of a batch only when all of it is settled, so it may still count rows that have failed."""
    lasts = {state: last_failed.get(StreamName.parse(state.name).destination, 0) for state in overview.streams}
    behind = [state for state, last in lasts.items() if 0 < state.head <= last][:MAX_RECOUNTED]
    if not (target.redis and behind):
        return
    async with opened_source(target, connection) as source:
        reads = [
            Read(each.name, each.head - 1, lasts[each], RECOUNT_BYTES // len(behind), each.bytes) for each in behind
        ]
        for state, chunk in zip(behind, await source.read(reads), strict=True):
            parts, _ = await source.recall(chunk.parts)
            settled = max(0, sum(part.start for part in parts) - state.partial)
            overview.streams[overview.streams.index(state)] = state._replace(rows=max(0, state.rows - settled))


async def _ask_queue(target: Target, connection: Connection | None, facts: Facts) -> None:
    async with opened_source(target, connection) as source, answering("the queue", Cause.QUEUE):
        facts.overview = await source.overview()


async def _find_aside(database: Database, facts: Facts) -> None:
    facts.aside = await summaries(database)
    waiting = [each for process in facts.processes or () if process.leader for each in process.report.waiting]
    for channel in facts.aside.keys() & {channel for channel, _ in waiting}:
        facts.holders[channel] = await holders_of(database, [pid for each, pid in waiting if each == channel])


async def _find_paused(target: Target, connection: Connection, facts: Facts) -> None:
    if facts.settings and facts.settings.paused and facts.overview:
        names = [parse_destination(text) for text in facts.settings.paused]
        streams = {StreamName.parse(name) for name in (*facts.aside, *(each.name for each in facts.overview.streams))}
        spellings = await Spellings.load(target, connection, names, streams)
        facts.paused_channels = {s.channel for s in streams if any(spellings.covers(name, s) for name in names)}


@asynccontextmanager
async def _bounded(connection: Connection) -> AsyncIterator[None]:
    async with answering("the database", Cause.CONNECTION), connection.transaction():
        await connection.execute("select set_config('statement_timeout', %s, true)", [str(COUNT_MILLISECONDS)])
        yield


@contextmanager
def _noting(facts: Facts, what: str) -> Iterator[None]:
    try:
        with explained():
            yield
    except CommandError as error:
        facts.problems.append(without_passwords(f"cannot read {what}: {error}"))
