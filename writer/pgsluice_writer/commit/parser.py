"""Has PostgreSQL parse one query, and judges what it says. The package `query` has the theory.

1. The text is prepared by itself, which refuses a second statement, and gives the types of its parameters and results.
2. It becomes the body of a function, whose tree and canonical text are read before all of that is rolled back. Since it
   is one whole statement, and is sent as part of one, it cannot end the body and begin something else.
3. The catalog describes what the tree reaches, as it does for any other code.
"""

import re
import secrets
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from pgsluice.wire.names import quote_identifier
from pgsluice_writer.array_text import array_literal
from pgsluice_writer.catalog.closure import Closure, Need, Packing, Remedy
from pgsluice_writer.catalog.facts import SCHEMA_NOTE
from pgsluice_writer.catalog.model import Column, Destinations, Key
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.settings import set_local
from pgsluice_writer.decode.runs import TIME_ZONE
from pgsluice_writer.errors import NO_PRIVILEGE, Cause, Failed, Failure, Setback, setback_for
from pgsluice_writer.forms.command import MANY_WRITES, Command, Reply
from pgsluice_writer.query.outline import Outline, outline_of
from pgsluice_writer.query.parse import Parse, Signature
from pgsluice_writer.query.text import count_clocks, says_a_time, with_own_parameters, with_parameters
from pgsluice_writer.resources import read_text
from pgsluice_writer.statement.query import Query

# A function takes no more arguments than this.
MAX_ARGUMENTS = 100
# The function's body is checked again when it runs, and then with its real values.
_UNCHECKED = Command(b"set local check_function_bodies = off")
_IMPATIENT = Command(b"set local lock_timeout = '1s'")
_INDETERMINATE = "42P18"

Describe = Callable[[Collection[Key]], Awaitable[Destinations]]


class Server(NamedTuple):
    ask: Callable[[list[Command]], Awaitable[Sequence[Reply]]]
    """Runs the commands, and rolls them back. Raises Failed only for an error that could be a write's own."""
    describe: Describe
    schema: str
    """Where to make the function, if the role may. Otherwise it is a temporary one."""
    backslash_escapes: bool


def server_for_tool(session: Session, describe: Describe, schema: str, *opening: Command) -> Server:
    """`opening` starts each of its transactions."""

    async def ask(commands: list[Command]) -> list[Reply]:
        try:
            return await session.replies([Command(b"begin"), _IMPATIENT, *opening, *commands])
        except Failed as failed:
            raise setback_for(failed) or failed from None
        finally:
            await session.rollback()

    return Server(ask, describe, schema, session.connection.backslash_escapes)


class _Types(msgspec.Struct):
    parameters: tuple[Column, ...]
    returned: tuple[Column, ...]
    may_create: bool
    may_create_temporary: bool
    grant_sql: str


class _Body(msgspec.Struct):
    tree: str
    canonical: str
    names_forbidden: bool
    is_overloaded: bool


class Parsed(NamedTuple):
    result: Parse | Failure
    serves_relatives: bool = False
    """It also says what any text with the same skeleton reaches, whatever its constants and types."""
    lasts: bool = True
    """It holds for as long as the tables' descriptions do."""


async def parse(server: Server, query: Query, text: str, types: Signature) -> Parsed:
    """Raises Setback."""
    given, cast_to_text = text, frozenset[int]()
    while isinstance(described := await describe_types(server, query, text, types), Failure):
        untyped = re.findall(r"\$(\d+)", described.message) if described.sqlstate == _INDETERMINATE else []
        if not (query.shape.has_literals and untyped) or int(untyped[0]) - 1 in cast_to_text:
            return Parsed(described, lasts=False)
        cast_to_text |= {int(untyped[0]) - 1}
        text = with_text_casts(given, cast_to_text, types)
    if isinstance(body := await _body_of(server, query, text, described), Failure):
        return Parsed(body, serves_relatives=True)
    if isinstance(outline := outline_of(body.tree), str):
        return Parsed(_refused(outline), serves_relatives=True)
    if query.table.forbidden or body.names_forbidden:
        return Parsed(_refused("it uses a table or a sequence that belongs to PostgreSQL or to pgsluice"))
    rest = (await server.describe([outline.rest]))[outline.rest]
    serves_relatives = not (body.is_overloaded or outline.names_objects)
    if refusal := rest.refusal or _why_out_of_order(query, outline, rest.all_code):
        return Parsed(_refused(refusal), serves_relatives)
    result = Parse(text, described.parameters, described.returned, outline, rest.all_code, rest.fingerprint)
    return Parsed(with_canonical(replace(result, cast_to_text=cast_to_text), body.canonical, types), serves_relatives)


def with_text_casts(text: str, positions: Collection[int], types: Signature) -> str:
    return with_own_parameters(text, lambda at: f"${at + 1}::text" if at in positions and not types[at] else None)


async def describe_types(server: Server, query: Query, text: str, types: Signature) -> _Types | Failure:
    preparing = Command(text.encode(), (), types, None, MANY_WRITES, True, replan=True, only_describes=True)
    preparing.table = query.shape.table
    try:
        [reply] = await server.ask([preparing])
    except Failed as failed:
        return failed.failure
    parameters, results, names = ([(each or b"").decode() for each in row] for row in reply.rows)
    if len(parameters) != len(types):
        return Failure(
            "42P02", f"the statement has {len(parameters)} parameters, but {len(types)} values", is_general=True
        )
    values = [*(array_literal(each, {str}) for each in (parameters, results, names)), server.schema.encode()]
    [reply] = await server.ask([Command(_sql("types.sql"), values, wants_reply=True)])
    return msgspec.json.decode(reply.rows[0][0] or b"", type=_Types)


def with_canonical(parse: Parse, canonical: str, types: Signature) -> Parse:
    """With an empty one, it says only what its text reaches."""
    if says_a_time(parse.text):
        need = Need(Packing.TRANSACTION_EACH, "it has a constant such as 'now'", Remedy.USE_PARAMETERS)
        return replace(parse, code=Closure.union([parse.code, Closure(need, draws=True)]), why_opaque=need.reason)
    if len(types) > MAX_ARGUMENTS:
        return replace(parse, why_opaque=f"it has more than {MAX_ARGUMENTS} parameters")
    if not canonical:
        return replace(parse, why_opaque="its text, or its values' types, differ from one write to the next")
    if count_clocks(canonical) != parse.outline.clocks:
        return replace(parse, why_opaque="another function has the name of one that reads the time")

    def typed(at: int) -> str | None:
        """The canonical text leaves out the cast that gave an untyped parameter its type."""
        return None if types[at] or at in parse.outline.free else f"(${at + 1}::{parse.parameters[at].type_sql})"

    body = canonical.removeprefix("BEGIN ATOMIC").removesuffix("END").strip().removesuffix(";")
    return replace(parse, canonical=with_own_parameters(body, typed))


async def _body_of(server: Server, query: Query, text: str, types: _Types) -> _Body | Failure:
    if not (types.may_create or types.may_create_temporary):
        reason = f"to have a statement parsed, the service must be able to create a function: run `{types.grant_sql}`"
        raise Setback(Cause.HELD, reason, query.shape.table, NO_PRIVILEGE)
    names = [each.type_sql for each in types.parameters]

    def beyond_arguments(at: int) -> str | None:
        """This also changes what only looks like a parameter in a string, so it must bring no quote."""
        is_beyond = MAX_ARGUMENTS <= at < len(names)
        return None if not is_beyond else "(null)" if set(names[at]) & set("'\"$*/\\\n\r") else f"(null::{names[at]})"

    name = f"{quote_identifier(server.schema) if types.may_create else 'pg_temp'}.parse_{secrets.token_hex(8)}"
    head = f"create function {name}({', '.join(names[:MAX_ARGUMENTS])}) returns void language sql"
    sql = f"{head} begin atomic\n{with_parameters(text, beyond_arguments)}\n;end"
    creating = Command(sql.encode(), write=MANY_WRITES, replan=True, table=query.shape.table)
    reading = Command(_sql("body.sql"), [name.rpartition(".")[2].encode(), SCHEMA_NOTE.encode()], wants_reply=True)
    zone = [set_local({TIME_ZONE: query.shape.time_zone}, MANY_WRITES)] if query.shape.time_zone else []
    try:
        [reply] = await server.ask([_UNCHECKED, *zone, creating, reading])
    except Failed as failed:
        code = failed.failure.sqlstate
        if code in ("0A000", "42601"):  # The text alone was parsed, so it is some other kind of statement.
            return _refused("it is not an INSERT, UPDATE, DELETE or MERGE")
        if code == NO_PRIVILEGE or not code.startswith(("42", "54", "22")):
            reason = f"the service cannot create the function that parses a statement (SQLSTATE {code})"
            raise Setback(Cause.HELD, reason, query.shape.table, code) from None
        return failed.failure
    return msgspec.json.decode(reply.rows[0][0] or b"", type=_Body)


def _why_out_of_order(query: Query, outline: Outline, code: Closure) -> str | None:
    """Its channel was ordered by its names, so it must reach no more than those do."""
    claim, named = query.claim, {table.oid for _, table in query.tables}
    if outline.target != query.table.oid or not named.issuperset(outline.uses):
        return "it uses a table that its message does not name"
    usable = claim.changes | claim.code_reads | claim.needs_keys
    if not claim.unbounded and (code.unbounded or not (code.writes <= claim.changes and code.reads <= usable)):
        return f"{code.need.reason}, by way of an operator, a cast or a type: call that function by its name"
    return None


def _refused(why: str) -> Failure:
    return Failure(NO_PRIVILEGE, f"producers may not send this statement, because {why}", is_general=True)


def _sql(filename: str) -> bytes:
    return read_text(__package__, f"sql/{filename}").encode()
