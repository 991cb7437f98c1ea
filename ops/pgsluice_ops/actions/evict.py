"""Moves a destination's queued writes to the failed table, with the same once-only claim as a batch."""

import heapq
import math
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from pgsluice.wire.names import Name, StreamName
from pgsluice_coordinator.aside.stored import of_channels, summaries
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.queues import Source
from pgsluice_coordinator.queues.choose import opened_source
from pgsluice_coordinator.schedule.backlog import Read, StreamState
from pgsluice_ops.destinations import Spellings
from pgsluice_ops.target import Connection, Target
from pgsluice_writer.api.committing import Session, fail_batch
from pgsluice_writer.api.tables import Destinations, Effects, Families, channel_effects, keys_of
from pgsluice_writer.batch import Batch, Part
from pgsluice_writer.errors import Failure

EVICTED = Failure("SL100", "an operator moved this write out of the queue")
READ_BYTES = 256 << 10

_FORGET_TABLE = """delete from {schema}.written
                   where name = %s and schema = coalesce(%s, schema) and {schema}.find_relation(schema, name) is null"""
_FORGET_COLUMNS = """
    update {schema}.written set columns = columns - array(
        select jsonb_object_keys(columns)
        except select attname from pg_attribute where attrelid = relation and not attisdropped)
    where relation = {schema}.find_relation(%s, %s)"""


class _Aside(StreamState):
    """A channel's writes aside, which are planned for as one more stream."""


class Eviction(NamedTuple):
    own: list[StreamState]
    dependent: list[StreamState]
    """Later writes that may need the evicted ones: those of its children, and of code that uses the table."""
    unknown: list[StreamState]
    """Later writes whose code may use any table."""
    tables: Destinations


@asynccontextmanager
async def planned_eviction(
    target: Target, connection: Connection, name: Name
) -> AsyncIterator[tuple[Eviction, Source]]:
    """It covers every spelling, and transactions that include the table."""
    async with opened_source(target, connection) as source:
        await source.attach()
        states = await source.peek(leader_runs=await target.leader(connection) is not None)
        aside = await summaries(Database(target, connection))
        states += [_Aside(channel, each.rows, 0, each.head, each.last, 0, 0.0) for channel, each in aside.items()]
        streams = {state: StreamName.parse(state.name) for state in states}
        spellings = await Spellings.load(target, connection, [name], streams.values())
        keys = {key for stream in streams.values() for key in keys_of(stream)}
        tables = await target.tables_as_the_service(connection, keys)
        yield _plan(states, [state for state in states if spellings.covers(name, streams[state])], tables), source


async def evict(target: Target, connection: Connection, source: Source, eviction: Eviction, first_only: bool) -> int:
    """Returns how many writes it moved. Raises Setback if the service applies some of them meanwhile."""
    move = partial(_move, target, source, Session(connection), eviction.tables)
    # The dependent writes go first, while the others still hold them back.
    return await move(eviction.dependent, False) + await move(eviction.own, first_only)


async def forget_what_is_gone(target: Target, connection: Connection, name: Name) -> None:
    """Later writes to a missing table or column then fail at once, instead of being held."""
    await target.fetch(connection, _FORGET_TABLE, name.name, name.schema)
    await target.fetch(connection, _FORGET_COLUMNS, name.schema, name.name)


def _plan(states: list[StreamState], own: list[StreamState], tables: Destinations) -> Eviction:
    effects = {each: channel_effects(StreamName.parse(each.name), tables) for each in states}
    oldest = min((each.head for each in own), default=math.inf)
    later, dependent = (
        {each for each in states if each.last > oldest}.difference(own),
        set[StreamState](),
    )
    evicted = frozenset().union(*(effects[each].tables for each in own))
    while fresh := {each for each in later - dependent if _uses(effects[each], evicted)}:
        dependent |= fresh
        evicted = evicted.union(*(effects[each].tables for each in fresh))
    return Eviction(
        own, sorted(dependent), sorted(each for each in later - dependent if effects[each].unbounded), tables
    )


def _uses(effects: Effects, tables: Families) -> bool:
    return not tables.isdisjoint(effects.tables | effects.needs_keys | effects.code_reads | effects.code_writes)


async def _move(
    target: Target, source: Source, session: Session, tables: Destinations, streams: list[StreamState], first_only: bool
) -> int:
    channels, moved = [state.name for state in streams if isinstance(state, _Aside)], 0
    if writes := await of_channels(Database(target, session.connection), channels, 1 if first_only else None):
        parts, drawn = [Part(each, 0, each.rows) for each, _ in writes], {each.number: each.drawn for each in writes}
        batch = Batch(f"pgsluice evict {secrets.token_hex(4)}", parts, {}, tables, from_aside=drawn)
        await source.acknowledge([await fail_batch(session, batch, target.ledger(), EVICTED)])
        moved = len(writes)
    # They go in the order accepted, since a producer's mark covers all of its streams in a channel.
    heap = sorted((state.head, state) for state in streams if not isinstance(state, _Aside))
    while heap and not (first_only and moved):
        position, state = heapq.heappop(heap)
        last = min(state.last, max(position, heap[0][0])) if heap else state.last
        [chunk] = await source.read([Read(state.name, position - 1, last, READ_BYTES, state.bytes)])
        unapplied, results = await source.recall(chunk.parts)
        if parts := list(_up_to_first_write(unapplied)) if first_only else unapplied:
            batch = Batch(f"pgsluice evict {secrets.token_hex(4)}", parts, {state.name: parts}, tables)
            outcome = await fail_batch(session, batch, target.ledger(), EVICTED)
            outcome.results += results
            await source.acknowledge([outcome])
            moved += sum(min(1, each.rows) if each.message.content.is_indivisible else each.rows for each in parts)
        if chunk.through < state.last:
            heapq.heappush(heap, (chunk.through + 1, state))
    return moved


def _up_to_first_write(parts: list[Part]) -> Iterator[Part]:
    for part in parts:
        if part.rows:
            yield part if part.message.content.is_indivisible else Part(part.message, part.start, part.start + 1)
            return
        yield part
