"""`pgsluice evict`: what it checks, asks and says. `evict` does the moving."""

from collections import Counter

from pgsluice.wire.names import Name, StreamName, parse_destination
from pgsluice_coordinator.aside.stored import summaries
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.history import record_action
from pgsluice_coordinator.queues.choose import opened_source
from pgsluice_coordinator.schedule.backlog import StreamState
from pgsluice_ops.actions.evict import evict, forget_what_is_gone, planned_eviction
from pgsluice_ops.destinations import Spellings
from pgsluice_ops.errors import CommandError, ExitCode
from pgsluice_ops.target import Connection, Target
from pgsluice_ops.terminal import confirm, say, warn
from pgsluice_ops.text import counted, listed
from pgsluice_writer.errors import Cause, Setback

_GONE = """select 1 from {schema}.written
           where name = %s and schema = coalesce(%s, schema) and {schema}.find_relation(schema, name) is null"""


async def evict_backlog(
    target: Target, name: Name, *, first_only: bool, alone: bool, yes: bool, reason: str | None
) -> None:
    async with target.changing() as connection:
        await target.check_queue(connection)
        if not (streams := await _streams(target, connection, name)):
            say(f"Nothing is queued for {name}.")
            await _forget_if_gone(target, connection, name, yes, reason)
            return
        await _refuse_if_flowing(target, connection, name, streams)
        async with planned_eviction(target, connection, name) as (eviction, source):
            what = "the oldest write" if first_only else counted(sum(each.rows for each in eviction.own), "row")
            left = eviction.unknown + (eviction.dependent if alone or first_only else [])
            eviction = eviction._replace(dependent=[]) if alone or first_only else eviction
            along = f", with {_depths(eviction.dependent)}, which may depend on them" if eviction.dependent else ""
            if left:
                warn(f"{_depths(left)} will run without the evicted writes, and may fail or miss rows for want of them")
            if not yes:
                confirm(f"Move {what} queued for {name} to the failed table{along}?")
                await _refuse_if_flowing(target, connection, name, streams)
            # Beforehand, since a large backlog takes many transactions and may be interrupted.
            await record_action(connection, target.name, f"evict {name}: {what}{along}", reason)
            try:
                moved = await evict(target, connection, source, eviction, first_only)
            except Setback as setback:
                message = f"the service began to apply these writes: run `pgsluice pause {name}`, and repeat this"
                raise (
                    CommandError(message, ExitCode.INCOMPLETE) if setback.cause == Cause.OVERTAKEN else setback
                ) from None
        if not first_only:
            await forget_what_is_gone(target, connection, name)
    among = f", among them {_depths(eviction.dependent)}" if eviction.dependent else ""
    say(f"Moved {counted(moved, 'write')} to the failed table{among}: see `pgsluice failed list --sqlstate SL100`.")


def _depths(states: list[StreamState]) -> str:
    rows = Counter[str]()
    for state in states:
        rows[StreamName.parse(state.name).destination] += state.rows
    return listed([f"{counted(count, 'row')} for {destination}" for destination, count in rows.most_common()])


async def _forget_if_gone(target: Target, connection: Connection, name: Name, yes: bool, reason: str | None) -> None:
    if await target.fetch(connection, _GONE, name.name, name.schema):
        if not yes:
            confirm(f"{name} no longer exists. Let later writes to it fail, instead of holding them?")
        await record_action(connection, target.name, f"evict {name}: forget the missing table", reason)
        await forget_what_is_gone(target, connection, name)
        say(f"Later writes to {name} will fail while it is missing.")


async def _streams(target: Target, connection: Connection, name: Name) -> list[StreamName]:
    async with opened_source(target, connection) as source:
        streams = [StreamName.parse(state.name) for state in (await source.overview()).streams if state.rows]
    streams += map(StreamName.parse, await summaries(Database(target, connection)))
    spellings = await Spellings.load(target, connection, [name], streams)
    return [stream for stream in streams if spellings.covers(name, stream)]


async def _refuse_if_flowing(target: Target, connection: Connection, name: Name, streams: list[StreamName]) -> None:
    if not (leader := await target.leader(connection)):
        return
    settings = await target.settings(connection)
    paused = [parse_destination(text) for text in settings.paused]
    spellings = await Spellings.load(target, connection, paused, streams)
    aside = await summaries(Database(target, connection))  # The service keeps trying those, whatever holds the rest.
    for stream in streams:
        report = leader.report.channels.get(stream.channel)
        held = report is not None and report.held not in (None, "paused") and stream.channel not in aside
        if not (held or settings.paused_all or any(spellings.covers(each, stream) for each in paused)):
            raise CommandError(f"writes to {name} are flowing: run `pgsluice pause {name}` first")
