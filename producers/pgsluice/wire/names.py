"""Names of installations, tables and streams, and how each is spelled."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast
from urllib.parse import quote, unquote

from pgsluice.errors import InvalidSetting, InvalidWrite

Lane = Literal["row", "bulk"]
LANES: tuple[Lane, Lane] = ("row", "bulk")
Kind = Literal["row", "bulk", "call"]
"""Calls run in the bulk lane, but queue and order apart from table writes."""

# The server cuts a longer name, which could then reach another table.
MAX_NAME_BYTES = 63
PRODUCER_PATTERN = r"[A-Za-z0-9_.:-]{1,128}"


class Name(NamedTuple):
    """A table or function, as its producer spelled it."""

    schema: str | None
    name: str

    def __str__(self) -> str:
        parts = [self.name] if self.schema is None else [self.schema, self.name]
        return ".".join(quote_identifier(part) if re.search('[.,"]', part) else part for part in parts)

    def may_be(self, other: "Name") -> bool:
        """Whether the two could mean the same thing, under some search path."""
        return self.name == other.name and (self.schema == other.schema or None in (self.schema, other.schema))

    @property
    def sql(self) -> str:
        return ".".join(quote_identifier(part) for part in self if part is not None)

    @property
    def escaped(self) -> str:
        return ".".join(quote(part, safe="").replace(".", "%2E") for part in self if part is not None)


@dataclass(frozen=True)
class Index:
    """As the `key` of an upsert: the table's unique index of this name."""

    name: str


class Mention(NamedTuple):
    """A table or function that a statement names, apart from its own table."""

    use: Literal["write", "read", "call"]
    name: Name


class StreamName(NamedTuple):
    """`kind:destination`, which is a channel, and `@owner` where one producer has the stream to itself.

    A channel of statements also names what they read and call, as in `row:views;posts,slug()`. So its name alone says
    what its writes must follow, however many of them have not been read yet.
    """

    channel: str
    kind: Kind
    names: tuple[Name, ...]
    owner: str | None
    reads: tuple[Name, ...] = ()
    calls: tuple[Name, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "StreamName":
        channel, _, owner = text.partition("@")
        kind, _, rest = channel.partition(":")
        destination, _, others = rest.partition(";")
        names, mentioned = tuple(map(_unescaped, destination.split(","))), others.split(",") if others else []
        reads = tuple(_unescaped(each) for each in mentioned if not each.endswith("()"))
        calls = tuple(_unescaped(each[:-2]) for each in mentioned if each.endswith("()"))
        return cls(channel, cast(Kind, kind), names, owner or None, reads, calls)

    def covers(self, mention: Mention) -> bool:
        return mention.name in {"write": self.names, "read": self.reads, "call": self.calls}[mention.use]

    @property
    def lane(self) -> Lane:
        return "row" if self.kind == "row" else "bulk"

    @property
    def destination(self) -> str:
        return ", ".join(map(str, self.names))


def channel_of(kind: Kind, names: Iterable[Name], mentions: Collection[Mention] = ()) -> str:
    written = {*names, *(name for use, name in mentions if use == "write")}
    others = {name.escaped + ("()" if use == "call" else "") for use, name in mentions if use != "write"}
    return f"{kind}:{','.join(sorted(name.escaped for name in written))};{','.join(sorted(others))}".rstrip(";")


def _unescaped(text: str) -> Name:
    parts = [unquote(part) for part in text.split(".", 1)]
    return Name(parts[0] if len(parts) > 1 else None, parts[-1])


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def parse_target(target: object) -> Name:
    parts = target.split(".") if isinstance(target, str) else target
    if not isinstance(parts, list | tuple) or not 1 <= len(parts) <= 2:
        raise InvalidWrite(f'{target!r} is not a name: use "name", "schema.name" or ("schema", "name")')
    for part in parts:
        check_identifier(part, "the name")
    return Name(plain_str(parts[0]) if len(parts) == 2 else None, plain_str(parts[-1]))


def parse_destination(text: str) -> Name:
    """The reverse of `str(name)`: a part that holds a dot, comma or quote is in double quotes."""
    part = r'"(?:[^"]|"")+"|[^."]+'
    if not (match := re.fullmatch(rf"(?:({part})\.)?({part})", text)):
        raise InvalidWrite(f'{text!r} is not a name: use name, schema.name or "odd.name"')
    return parse_target([p[1:-1].replace('""', '"') if p[0] == '"' else p for p in match.groups() if p])


def plain_str(text: str) -> str:
    """NumPy, SQLAlchemy and enums have subclasses of `str`, which msgspec refuses and `str()` may misspell."""
    return str.__str__(text)


def check_identifier(name: object, role: str) -> None:
    if not isinstance(name, str) or not name:
        raise InvalidWrite(f"{role} {name!r} must be a string that is not empty")
    if re.search("[\0\ud800-\udfff]", name):
        raise InvalidWrite(f"{role} {name!r} holds a character that no PostgreSQL name can: remove it")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise InvalidWrite(
            f"{role} {name[:80]!r} is longer than PostgreSQL's {MAX_NAME_BYTES} bytes: "
            "use the shortened name that the database has"
        )


def installation_name(name: str | None = None) -> str:
    """The schema and key prefix: `name`, or $PGSLUICE_NAME, or "pgsluice"."""
    name = name or os.environ.get("PGSLUICE_NAME") or "pgsluice"
    # 32 characters leave room for the rest of a session's application_name.
    if not re.fullmatch(r"(?!pg_|public$|information_schema$)[A-Za-z0-9_-]{1,32}", name):
        raise InvalidSetting(
            f"{name!r} cannot name an installation: use up to 32 letters, digits, _ or -, "
            "and not the name of a PostgreSQL schema"
        )
    return name
