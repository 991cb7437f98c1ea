"""Which failed writes a command means."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pgsluice.wire.names import StreamName, parse_destination
from pgsluice_ops.destinations import Spellings
from pgsluice_ops.errors import CommandError
from pgsluice_ops.target import Connection, Target
from pgsluice_ops.text import pairs_of, printable

_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_OPERATIONS = ("insert", "update", "upsert", "delete", "increment", "execute", "transaction", "call", "unreadable")

# For a statement, any word of its text counts.
HAS_COLUMN = """exists(select from (values (%s::text)) wanted(name) where jsonb_path_exists(payload,
        '$[*] ? (@."values".keyvalue().key == $c || @."where".keyvalue().key == $c)', jsonb_build_object('c', name))
    or name = any(regexp_split_to_array(jsonb_path_query_array(payload, '$[*].query')::text,
    '\\\\[nrt]|[^[:alnum:]_]')))"""
# The messages of these classes name a column or constraint. Others may quote a value, which is no part of the cause.
GROUP = """left(encode(sha256(convert_to(concat_ws(' ', destination, operation, sqlstate,
               case when left(sqlstate, 2) in ('23', '42', '44') then message
               else regexp_replace(message, '".*"|[0-9]+', '', 'g') end), 'utf8')), 'hex'), 8)"""


class Condition(NamedTuple):
    sql: str
    values: list[object]


@dataclass(frozen=True)
class Selection:
    """Everything that is given must match."""

    ids: Sequence[str] = ()
    """Each is an id, or a range such as 10-20."""
    destination: str | None = None
    sqlstate: str | None = None
    since: str | None = None
    until: str | None = None
    application: str | None = None
    operation: str | None = None
    tag: Sequence[str] = ()
    column: Sequence[str] = ()
    group: str | None = None

    @property
    def options(self) -> list[str]:
        """Its filters, as they would be typed."""
        given = {name: value for name, value in vars(self).items() if value and name not in ("ids", "group")}
        pairs = (
            (name, each) for name, value in given.items() for each in ([value] if isinstance(value, str) else value)
        )
        return [*(f"--{name} {shlex.quote(value)}" for name, value in pairs), *map(shlex.quote, self.ids)]

    def require(self, everything: bool) -> None:
        if self == Selection() and not everything:
            raise CommandError("say which: give ids, a filter such as --destination, or --all")
        if list(map(_parse_ids, self.ids)) and everything:
            raise CommandError("give either ids or --all")

    async def condition(self, target: Target, connection: Connection) -> Condition:
        [(now,)] = await target.fetch(connection, "select now()")
        tests: list[tuple[str, object]] = [(HAS_COLUMN, printable(column)) for column in self.column]
        tests += [
            ("tags ->> %s = %s", pair) for pair in pairs_of(self.tag, "--tag KEY=VALUE", may_be_empty=True).items()
        ]
        if self.ids:
            spans = ",".join(f"[{first},{last}]" for first, last in map(_parse_ids, self.ids))
            tests.append(("id <@ %s::text::int8multirange", f"{{{spans}}}"))
        if self.destination is not None:
            tests.append(("channel = any(%s::text[])", await _channels(target, connection, self.destination)))
        if self.sqlstate is not None:
            codes = "exists(select from unnest(array[sqlstate, retry_sqlstate]) code where starts_with(code, %s))"
            tests.append((codes, parse_sqlstate(self.sqlstate)))
        if self.operation is not None:
            tests.append(("operation = %s", _parse_operation(self.operation)))
        for sql, text in [("application = %s", self.application), (f"{GROUP} = lower(%s)", self.group)]:
            tests += [] if text is None else [(sql, printable(text))]
        for sql, text in [("failed_at >= %s", self.since), ("failed_at < %s", self.until)]:
            tests += [] if text is None else [(sql, parse_time(text, now))]
        values = [
            each for _, value in tests for each in (map(printable, value) if isinstance(value, tuple) else [value])
        ]
        return Condition(" and ".join(sql for sql, _ in tests) or "true", values)

    async def fixed(self, target: Target, connection: Connection) -> list[int]:
        """The ids as of now, so that a write which fails while the operator decides is left alone."""
        where = await self.condition(target, connection)
        sql = f"select array(select id from {{schema}}.failed where {where.sql} order by id)"
        [(ids,)] = await target.fetch(connection, sql, *where.values)
        if missing := sorted({first for first, last in map(_parse_ids, self.ids) if first == last} - set(ids)):
            raise CommandError(
                f"no failed write that matches has the id {missing[0]}: see `pgsluice failed list --each`"
            )
        return list(ids)


def among(ids: list[int]) -> Condition:
    return Condition("id in (select unnest(%s::int8[]))", [ids])


def _parse_ids(text: str) -> tuple[int, int]:
    if found := re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?,?", text.strip()):
        first, last = int(found[1]), int(found[2] or found[1])
        if 0 < first <= last:
            return first, last
    raise CommandError(f"{text!r} cannot be an id, or a range such as 10-20: see `pgsluice failed list --each`")


def _parse_operation(text: str) -> str:
    if text.lower() not in _OPERATIONS:
        raise CommandError(f"{text!r} is not an operation: give one of {', '.join(_OPERATIONS)}")
    return text.lower()


def parse_sqlstate(text: str) -> str:
    if not re.fullmatch("[0-9A-Za-z]{2}([0-9A-Za-z]{3})?", text):
        raise CommandError(f"{text!r} is not a SQLSTATE: give a code such as 23505, or a class such as 23")
    return text.upper()


def parse_time(text: str, now: datetime) -> datetime:
    """An age, or a time. One with no zone is in UTC, as all that these commands print is."""
    try:
        if age := re.fullmatch(rf"(\d+(?:\.\d+)?) ?({'|'.join(_UNIT_SECONDS)})", text.strip()):
            return now - timedelta(seconds=float(age[1]) * _UNIT_SECONDS[age[2]])
        time = datetime.fromisoformat(text.strip())
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise CommandError(
            f"{text!r} is not a time: give an age such as 15m, 2h or 1d, or a time such as 2030-01-31T09:00Z"
        ) from None


async def _channels(target: Target, connection: Connection, destination: str) -> list[str]:
    """Under every spelling, and with the transactions that include it."""
    name = parse_destination(destination)
    rows = await target.fetch(connection, "select distinct channel from {schema}.failed")
    streams = [StreamName.parse(channel) for (channel,) in rows]
    spellings = await Spellings.load(target, connection, [name], streams)
    return [stream.channel for stream in streams if any(spellings.same(name, each) for each in stream.names)]
