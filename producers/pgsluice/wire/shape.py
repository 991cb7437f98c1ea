"""A shape is all of a write but its values. Writes of one shape run as the same SQL statement."""

import re
from typing import Literal

import msgspec

from pgsluice.errors import InvalidWrite
from pgsluice.wire.message import MAX_BOUND_VALUES
from pgsluice.wire.names import Mention, Name, check_identifier, parse_target
from pgsluice.wire.rules import Rules

# A PostgreSQL table has at most this many columns.
MAX_COLUMNS = 1600
# The server's tree of a statement is up to a hundred times as long as its text, and the service has to read that.
MAX_QUERY_BYTES = 64 << 10
MAX_MENTIONS = 256

Operation = Literal["insert", "update", "upsert", "delete", "increment", "call", "execute"]


class Shape(msgspec.Struct, frozen=True, cache_hash=True, omit_defaults=True, forbid_unknown_fields=True):
    """A row holds a value for each of `columns`, and then one for each of `where`."""

    operation: Operation
    table: Name
    """For a call, this is the function."""
    columns: tuple[str, ...] = ()
    """For a call, these are its arguments' names, with "" for each positional argument. A statement has none."""
    where: tuple[str, ...] = ()
    key: tuple[str, ...] = ()
    """The columns that an upsert, or an update with no `where`, matches on. Empty means the primary key."""
    ignore_conflict: bool = False
    create: bool = False
    if_newer: str | tuple[str, ...] | None = None
    rules: Rules = ()
    index: str | None = None
    """The unique index that an upsert matches on, in place of `key`."""
    skip_unchanged: bool = False
    guard: bool = False
    """If it changes no row, the rest of its transaction is skipped."""
    returning: tuple[str, ...] = ()
    """For a statement, this is only ("*",), which asks for all that its own RETURNING gives."""
    query: str = ""
    parameters: int = 0
    mentions: tuple[Mention, ...] = ()
    """These three are a statement's: its SQL, how many of $1, $2 and so on that has, and what else it names."""
    time_zone: str = ""
    has_literals: bool = False
    """These two make a statement run as on an ORM's own connection: in that session's time zone, and with values that
    have the types of constants, since most drivers write them into the text."""

    @property
    def width(self) -> int:
        return len(self.columns) + len(self.where) + self.parameters

    @property
    def newer_by(self) -> tuple[str, ...]:
        """The columns of `if_newer`."""
        return (self.if_newer,) if isinstance(self.if_newer, str) else self.if_newer or ()

    @property
    def column_names(self) -> tuple[str, ...]:
        """Every column that it names, for whatever purpose."""
        return (*self.columns, *self.where, *self.key, *self.newer_by, *self.returning)


def misplaced_fields(shape: Shape) -> list[str]:
    """The fields that are set though its operation has no use for them. A later release may have one."""
    operation = shape.operation
    is_used = {
        "key": operation == "upsert" or (operation == "update" and not shape.where),
        "ignore_conflict": operation == "insert",
        "if_newer": operation in ("update", "upsert"),
        "skip_unchanged": operation in ("update", "upsert"),
        "index": operation == "upsert" and not shape.key,
        "guard": operation != "call",
        "returning": operation != "call",
        **dict.fromkeys(("query", "parameters", "mentions", "time_zone", "has_literals"), operation == "execute"),
    }
    return [name for name, used in is_used.items() if getattr(shape, name) and not used]


def check_shape(shape: Shape) -> None:
    """Raises InvalidWrite. The producer checks what a user passes, and the service checks again what it reads."""
    table, operation = shape.table, shape.operation
    if max(map(len, (shape.columns, shape.where, shape.newer_by, shape.returning))) > MAX_COLUMNS:
        raise InvalidWrite(f"{table}: a row has more columns than the {MAX_COLUMNS} that a table can")
    named = () if operation == "call" and not any(shape.columns) else shape.columns
    for column in (*named, *shape.where, *shape.key, *shape.newer_by, *shape.returning):
        check_identifier(column, f"{table}: the column name")
    if shape.index is not None:
        check_identifier(shape.index, f"{table}: the index name")
    if operation in ("update", "increment") and not shape.columns:
        raise InvalidWrite(f"{table}: the {operation} changes no column: name at least one")
    if operation == "update" and (missing := [name for name in shape.key if name not in shape.columns]):
        raise InvalidWrite(f"{table}: a row lacks its key column {missing[0]!r}")
    if operation == "update" and (missing := [name for name in shape.newer_by if name not in shape.columns]):
        raise InvalidWrite(f"{table}: `if_newer` compares the new value of {missing[0]!r}, so the update must set it")
    if shape.create and (both := [name for name in shape.where if name in shape.columns]):
        raise InvalidWrite(f"{table}: {both[0]!r} cannot both find the row and be added to")
    if shape.rules:
        _check_rules(shape)
    if operation == "execute":
        _check_statement(shape)


def combined_keys(shape: Shape, key: tuple[str, ...]) -> list[str]:
    """The columns of `key` whose rules would combine them with the row that they are to find."""
    pairs = zip(shape.columns, shape.rules, strict=False)
    return [name for name, rule in pairs if name in key and rule not in ("", "OnInsert")]


def _check_rules(shape: Shape) -> None:
    table = shape.table
    if shape.operation not in ("update", "upsert") or len(shape.rules) != len(shape.columns):
        raise InvalidWrite(f"{table}: only an update or an upsert can have rules, and it has one for each column")
    if shape.operation == "update" and "OnInsert" in shape.rules:
        column = shape.columns[shape.rules.index("OnInsert")]
        raise InvalidWrite(f"{table}: {column!r} is OnInsert(...), but an update inserts nothing: use upsert")
    if keys := combined_keys(shape, shape.key):
        raise InvalidWrite(f"{table}: {keys[0]!r} finds the row, so it cannot have a rule: pass a plain value")


def check_query(query: str) -> None:
    if re.search("[\0\ud800-\udfff]", query):
        raise InvalidWrite("the statement holds NUL or a lone surrogate, which PostgreSQL refuses: pass it as a value")
    if len(query.encode()) > MAX_QUERY_BYTES:
        raise InvalidWrite(
            f"the statement is over the limit of {MAX_QUERY_BYTES >> 10} KiB: "
            "split it, or pass its values as parameters and many rows to execute_many"
        )


def _check_statement(shape: Shape) -> None:
    check_query(shape.query)
    if shape.columns or not shape.query or not 0 <= shape.parameters <= MAX_BOUND_VALUES:
        raise InvalidWrite(
            f"{shape.table}: a statement has a text, no columns, and {MAX_BOUND_VALUES:,} values at most"
        )
    if not re.fullmatch(r"[\w/+\-:.,<>]{0,255}", shape.time_zone, re.ASCII):
        raise InvalidWrite(f"{shape.table}: {shape.time_zone[:80]!r} is not the name of a time zone")
    if len(shape.mentions) > MAX_MENTIONS:
        raise InvalidWrite(f"{shape.table}: the statement names more than {MAX_MENTIONS} tables and functions")
    for mention in shape.mentions:
        parse_target([part for part in mention.name if part is not None])
