"""Reads failed writes, and the writes that are kept to follow them."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import Name
from pgsluice_writer.batch import Content, Message, Part
from pgsluice_writer.catalog.model import FunctionName, Key, Table, keys_of_shape
from pgsluice_writer.commit.definitions import with_definitions
from pgsluice_writer.commit.parser import Server
from pgsluice_writer.commit.parsing import with_parses
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.settings import FIND_RESERVED_PREFIXES, failing_reserved_settings, prefixes_in
from pgsluice_writer.decode.body import UNREADABLE
from pgsluice_writer.decode.runs import units_of
from pgsluice_writer.errors import Failure
from pgsluice_writer.ledger.failures import Describer
from pgsluice_writer.retry.corrections import Corrections, Edits, corrected, with_added_columns
from pgsluice_writer.retry.matching import Followers, Watch, altered_by, doubt_about, followers_of, is_unwatched
from pgsluice_writer.retry.stored import Stored
from pgsluice_writer.statement.binding import statement_for

Fetch = Callable[..., Awaitable[list[Any]]]

_AMONG = "in (select unnest(%s::int8[]))"
_LISTED = f"""select id, operation = 'call', octet_length(body) from {{schema}}.failed
              where id {_AMONG} order by position, producer, sequence, id"""
_FAILED = f"""
    select id, producer, sequence, position, channel, body, extract(epoch from accepted_at)::float8,
        destination, payload::text, coalesce(versions, '{{}}'), creates_in::oid[]::int8[],
        coalesce((select horizon from {{schema}}.witnesses w
                  where version = witness and w.xmin::text::int8 = version & 4294967295), 0),
        array(select array[trait, is_in_doubt::int] from {{schema}}.traits where failed_id = id)
    from {{schema}}.failed where id {_AMONG}"""
_FOLLOWERS = """select after_id, id, producer, sequence, position, channel, body, extract(epoch from now())::float8
                from {schema}.followers where """
_WITH_TRAITS = _FOLLOWERS + f"trait {_AMONG}"
_WIDE = _FOLLOWERS + "trait = 0 and relation = %s::int8::oid::regclass and id > %s order by id"
_KIN = f"select distinct failed_id from {{schema}}.traits where trait {_AMONG}"
_WATCHES = "select relation::oid::int8, keys, doubted_until from {schema}.awaiting"
_USED = """select schema, name, false, bool_or(privilege in ('update', 'delete')) from {schema}.written group by 1, 2
           union select schema, name, true, true from {schema}.called"""


class Listed(NamedTuple):
    id: int
    is_call: bool
    size: int


class Store:
    def __init__(self, session: Session, fetch: Fetch, server: Server, corrections: Corrections) -> None:
        """`fetch` runs SQL in which {schema} is the installation's. `server` sees tables as the service does."""
        self._session, self._fetch, self._server, self._corrections = session, fetch, server, corrections
        self.describer = Describer(session.connection.info.parameter_status("server_encoding") == "UTF8")
        self._chosen: set[int] = set()
        self._tables: dict[Key, Table] = {}
        self._wide, self._wide_read_until = defaultdict[int, Followers](Followers), defaultdict[int, int](int)

    async def in_order(self, ids: list[int]) -> list[Listed]:
        """Call it first. These are the writes of the retry."""
        self._chosen = set(ids)
        return list(map(Listed._make, await self._fetch(_LISTED, ids)))

    async def read(self, ids: Sequence[int]) -> list[Stored]:
        """Those that are still there, in the same order, each with its followers and its doubt."""
        found, keyed = dict[int, Stored](), defaultdict[int, Followers](Followers)
        wanted, asked, traits_read = set(ids), set[int](), set[int]()
        while wanted := wanted & self._chosen - asked:
            asked |= wanted
            found |= (fresh := await self._read_failed(wanted))
            traits = {trait for each in fresh.values() for trait in each.traits} - traits_read
            traits_read |= traits
            await self._read_followers(_roots_of(fresh.values()), traits, keyed)
            has_followers = any(keyed.values()) or any(self._wide.values())
            wanted = {each for (each,) in await self._fetch(_KIN, list(traits))} if has_followers else set()
        await self._match(found.values(), keyed)
        return [found[each] for each in ids if each in found]

    async def _read_failed(self, ids: Collection[int]) -> dict[int, Stored]:
        found = {}
        for failed_id, *row, versions, creates_in, horizon, traits in await self._fetch(_FAILED, list(ids)):
            write = Stored(
                _message(*row[:6]), (failed_id, 0), horizon=horizon, versions=versions, creates_in=creates_in
            )
            write.traits = {trait: bool(is_in_doubt) for trait, is_in_doubt in traits}
            found[failed_id] = self._corrected(write, self._corrections, Edits(*row[6:]))
        await self._bind(found.values(), self._corrections)
        return found

    async def _read_followers(self, roots: set[int], traits: set[int], keyed: dict[int, Followers]) -> None:
        if not roots:
            return
        for follower in await self._followers(await self._fetch(_WITH_TRAITS, list(traits))):
            for root in _root_of(follower) or roots:
                keyed[root].add(follower)
        for relation in (*roots, 0):  # Earlier formats did not record a follower's table.
            for follower in await self._followers(await self._fetch(_WIDE, relation, self._wide_read_until[relation])):
                self._wide_read_until[relation] = follower.place[1]
                for root in [relation] if relation else _root_of(follower) or roots:
                    self._wide[root].add(follower)

    async def _followers(self, rows: list[Any]) -> list[Stored]:
        """They succeeded as they were, so a name is put right only in one that would now fail."""
        followers = [self._corrected(Stored(_message(*row[2:]), (row[0], row[1])), Corrections()) for row in rows]
        await self._bind(followers, Corrections())
        names = Corrections(columns=self._corrections.columns, tables=self._corrections.tables)
        await self._bind([self._corrected(each, names) for each in followers if each.failure], names)
        return followers

    def _corrected(self, write: Stored, corrections: Corrections, edits: Edits | None = None) -> Stored:
        try:
            write.message, write.failure = corrected(write.message, corrections, edits, self.describer), None
        except InvalidWrite as error:
            write.failure = Failure(UNREADABLE, str(error))
        return write

    async def _bind(self, writes: Iterable[Stored], corrections: Corrections) -> None:
        readable = [each for each in writes if not each.failure]
        shapes = {shape for each in readable for shape in each.message.content.shapes}
        await self._know({key for shape in shapes for key in keys_of_shape(shape)})
        statements = [statement_for(shape, self._tables) for shape in shapes]
        self._tables = dict(await with_definitions(self._tables, statements, self._session.replies))
        for each in readable if corrections.added else ():
            each.message = with_added_columns(each.message, corrections.added, self._tables)
        parts = [Part(each.message, 0, each.message.rows) for each in readable]
        if any(each.message.content.options.settings for each in readable):
            parts = failing_reserved_settings(
                parts, prefixes_in(*await self._session.replies([FIND_RESERVED_PREFIXES]))
            )
        tables = await with_parses(self._tables, parts, self._server)
        for each, part in zip(readable, parts, strict=True):
            each.units = list(units_of([part], tables))
            each.failure = next(filter(None, (unit.failure for unit in each.units)), None)

    async def _know(self, keys: set[Key]) -> None:
        if unknown := keys - self._tables.keys():
            self._tables |= await self._server.describe(unknown)

    async def _match(self, writes: Collection[Stored], keyed: dict[int, Followers]) -> None:
        if not (roots := _roots_of(writes)):
            return
        watches = {root: Watch(*rest) for root, *rest in await self._fetch(_WATCHES)}
        changed = await self._ever_changed() if any(map(is_unwatched, writes)) else frozenset()
        kept = {root: [keyed[root], self._wide[root]] for root in roots}
        altered = altered_by(run.statement for each in writes for run in each.runs)
        by_trait = defaultdict[int, list[Stored]](list)
        for write in writes:
            for trait in write.traits:
                by_trait[trait].append(write)
        for write in writes:
            write.followers = followers_of(write, kept, altered)
            write.kin = [by_trait[trait] for trait in write.traits] if write.followers else []
            write.doubt = doubt_about(write, watches, changed)

    async def _ever_changed(self) -> frozenset[Hashable] | None:
        """The tables whose rows the service's writes and calls have been able to change. None stands for all."""
        used: dict[Key, bool] = {}
        for schema, name, is_function, changes_rows in await self._fetch(_USED):
            used[FunctionName(Name(schema, name)) if is_function else Name(schema, name)] = changes_rows
        await self._know(set(used))
        tables = {self._tables[key]: changes_rows for key, changes_rows in used.items()}
        if any(table.all_code.unbounded for table in tables):
            return None
        direct = [table.families | table.swept for table, changes_rows in tables.items() if changes_rows]
        return frozenset[Hashable]().union(*direct, *(table.all_code.writes for table in tables))


def _message(producer: str, sequence: int, position: int, channel: str, body: bytes, accepted_at: float) -> Message:
    return Message(producer, sequence, 1, body, Content(), channel, position, accepted_at)


def _roots_of(writes: Iterable[Stored]) -> set[int]:
    return {run.statement.table.root for each in writes for run in each.runs if run.statement.inserts} - {0}


def _root_of(follower: Stored) -> set[int]:
    """It is empty if the follower's table cannot be found."""
    return {run.statement.table.root for run in follower.runs} - {0}
