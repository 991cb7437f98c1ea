"""Moves a destination's queued writes to the failed table, with the same once-only claim as a batch."""

import heapq
import secrets
from collections.abc import Iterator

from pgsluice.wire.names import Name, StreamName
from pgsluice_coordinator.election.lease import running_processes
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.queues import Source
from pgsluice_coordinator.queues.choose import opened_source
from pgsluice_coordinator.schedule.backlog import Read, StreamState
from pgsluice_ops.destinations import Spellings
from pgsluice_writer.batch import Batch, Part
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.transaction import Transactions
from pgsluice_writer.connection import Connection
from pgsluice_writer.errors import Failure
from pgsluice_writer.ledger.failures import FailedWrite

EVICTED = Failure("SL100", "an operator moved this write out of the queue")
READ_BYTES = 256 << 10


async def evict(installation: Installation, connection: Connection, name: Name, first_only: bool) -> int:
    """Returns how many writes it moved. Raises Setback if the service applies some of them meanwhile.

    It covers every spelling, and transactions that include the table. Once a missing table's whole backlog is
    moved, later writes to it fail at once instead of being held.
    """
    async with opened_source(installation, connection) as source:
        await source.attach()
        leader_runs = any(process.leader for process in await running_processes(installation, connection))
        states = await source.peek(leader_runs)
        spellings = await Spellings.load(connection, [name], [StreamName.parse(state.name) for state in states])
        streams = [state for state in states if spellings.covers(name, StreamName.parse(state.name))]
        moved = await _move(installation, source, Session(connection), streams, first_only)
    if not first_only:
        sql = """delete from {schema}.written where name = %s and schema = coalesce(%s, schema)
                 and not exists(select from pg_class where oid = {schema}.find_relation(written.schema, name))"""
        await installation.fetch(connection, sql, name.name, name.schema)
    return moved


async def _move(
    installation: Installation, source: Source, session: Session, streams: list[StreamState], first_only: bool
) -> int:
    # They go in the order accepted, since a producer's mark covers all of its streams in a channel.
    heap, moved = sorted((state.head, state) for state in streams), 0
    while heap and not (first_only and moved):
        position, state = heapq.heappop(heap)
        last = min(state.last, max(position, heap[0][0])) if heap else state.last
        [chunk] = await source.read([Read(state.name, position - 1, last, READ_BYTES, state.bytes)])
        unapplied, results = await source.recall(chunk.parts)
        if parts := list(_up_to_first_write(unapplied)) if first_only else unapplied:
            batch = Batch(f"pgsluice evict {secrets.token_hex(4)}", parts, {state.name: parts}, {})
            transactions = Transactions(session, batch, installation.ledger)
            failures = [FailedWrite(write, EVICTED) for part in parts for write in _writes(part)]
            await transactions.begin()
            await transactions.commit([failure.part for failure in failures], failures=failures)
            transactions.outcome.results += results
            await source.acknowledge([(batch, transactions.outcome)])
            moved += len(failures)
        if chunk.through < state.last:
            heapq.heappush(heap, (chunk.through + 1, state))
    return moved


def _up_to_first_write(parts: list[Part]) -> Iterator[Part]:
    for part in parts:
        if part.rows:
            yield _writes(part)[0]
            return
        yield part


def _writes(part: Part) -> list[Part]:
    if part.message.content.is_indivisible:
        return [part] if part.rows else []
    return [Part(part.message, at, at + 1) for at in range(part.start, part.stop)]
