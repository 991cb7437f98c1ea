"""Moves a destination's queued writes to the failed table, with the same once-only claim as a batch."""

import contextlib
import heapq
import secrets
from collections.abc import Iterator

from pgsluice.wire.names import Name, StreamName
from pgsluice_coordinator.election.lease import running_processes
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.leader.intake import may_be_one_function
from pgsluice_coordinator.queues import Settled, Source
from pgsluice_coordinator.queues.choose import opened_source
from pgsluice_coordinator.schedule.backlog import Read, StreamState
from pgsluice_writer.batch import Entry, Part
from pgsluice_writer.catalog.load import load_tables
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.transaction import Job, Transactions
from pgsluice_writer.connection import Connection
from pgsluice_writer.decode.body import NewerFormat, open_body
from pgsluice_writer.errors import Fault
from pgsluice_writer.ledger.failures import Failure

EVICTED = Fault("SL100", "an operator moved this write out of the queue")
READ_BYTES = 256 << 10
LOCK_SECONDS = 10.0


async def evict(installation: Installation, connection: Connection, name: Name, first_only: bool) -> int:
    """Returns how many writes it moved. Raises Setback if the service applies some of them meanwhile.

    It covers every spelling, and transactions that include the table. Once a missing table's whole backlog is
    moved, later writes to it fail at once instead of being held.
    """
    async with opened_source(installation, connection) as source:
        await source.attach()
        leader_runs = any(process.leader for process in await running_processes(installation, connection))
        streams = await _streams_of(installation, connection, name, await source.peek(leader_runs))
        job = Job([], {}, installation.ledger, f"pgsluice evict {secrets.token_hex(4)}", LOCK_SECONDS)
        moved = await _move(source, Transactions(Session(connection), job), streams, first_only)
    if not first_only:
        sql = """delete from {schema}.written where name = %s and schema = coalesce(%s, schema)
                 and not exists(select from pg_class where oid = {schema}.find_relation(written.schema, name))"""
        await installation.fetch(connection, sql, name.name, name.schema)
    return moved


async def _streams_of(
    installation: Installation, connection: Connection, name: Name, states: list[StreamState]
) -> list[StreamState]:
    parsed = {state: StreamName.parse(state.name) for state in states}
    names = {each for stream in parsed.values() if stream.kind != "call" for each in stream.names}
    tables = await load_tables(connection, installation.name, names | {name})

    def matches(stream: StreamName) -> bool:
        if stream.kind == "call":
            return may_be_one_function(name, stream.names[0])
        return any(tables[each].reach.tables & tables[name].reach.tables for each in stream.names)

    return [state for state, stream in parsed.items() if matches(stream)]


async def _move(source: Source, transactions: Transactions, streams: list[StreamState], first_only: bool) -> int:
    # In the order accepted, since a producer's mark covers all of its streams in a channel.
    heap, moved = sorted((state.head, state) for state in streams), 0
    while heap and not (first_only and moved):
        position, state = heapq.heappop(heap)
        last = min(state.last, max(position, heap[0][0])) if heap else state.last
        [chunk] = await source.read([Read(state.name, position - 1, last, READ_BYTES, state.bytes)])
        verdicts = await source.recall(chunk.entries)
        if parts := list(_parts(chunk.entries, first_only)):
            failures = [Failure(write, EVICTED) for part in parts for write in _writes(part)]
            await transactions.begin()
            await transactions.commit([failure.part for failure in failures], failures=failures)
            await source.acknowledge(
                [Settled(transactions.job.tag, {state.name: parts}, verdicts + transactions.outcome.verdicts)]
            )
            transactions.outcome.verdicts = []
            moved += len(failures)
        if chunk.through < state.last:
            heapq.heappush(heap, (chunk.through + 1, state))
    return moved


def _parts(entries: list[Entry], first_only: bool) -> Iterator[Part]:
    for entry in entries:
        entry.whole = True
        with contextlib.suppress(NewerFormat):
            open_body(entry)
        pending = entry.done < entry.rows
        yield Part(entry, entry.done, entry.done + 1 if first_only and pending and not entry.whole else entry.rows)
        if first_only and pending:
            return


def _writes(part: Part) -> list[Part]:
    if part.entry.whole:
        return [part] if part.start < part.stop else []
    return [Part(part.entry, at, at + 1) for at in range(part.start, part.stop)]
