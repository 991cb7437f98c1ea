"""A shape is all of a write but its values. Writes of one shape run as the same SQL statement."""

from typing import Literal

import msgspec

from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import Name, check_identifier
from pgsluice.wire.rules import Rules

# A PostgreSQL table has at most this many columns.
MAX_COLUMNS = 1600

Operation = Literal["insert", "update", "upsert", "delete", "increment", "call"]


class Shape(msgspec.Struct, frozen=True, cache_hash=True, omit_defaults=True, forbid_unknown_fields=True):
    """A row holds a value for each of `columns`, and then one for each of `where`."""

    operation: Operation
    table: Name
    """For a call, this is the function."""
    columns: tuple[str, ...] = ()
    """For a call, these are its arguments' names, with "" for each positional argument."""
    where: tuple[str, ...] = ()
    key: tuple[str, ...] = ()
    """The columns that an upsert, or an update with no `where`, matches on. Empty means the primary key."""
    ignore_conflict: bool = False
    create: bool = False
    if_newer: str | None = None
    rules: Rules = ()

    @property
    def width(self) -> int:
        return len(self.columns) + len(self.where)


def misplaced_fields(shape: Shape) -> list[str]:
    """The fields that are set though its operation has no use for them. A later release may have one."""
    operation = shape.operation
    is_used = {
        "key": operation == "upsert" or (operation == "update" and not shape.where),
        "ignore_conflict": operation == "insert",
        "if_newer": operation == "upsert",
    }
    return [name for name, used in is_used.items() if getattr(shape, name) and not used]


def check_shape(shape: Shape) -> None:
    """Raises InvalidWrite. The producer checks what a user passes, and the service checks again what it reads."""
    table, operation = shape.table, shape.operation
    if max(len(shape.columns), len(shape.where)) > MAX_COLUMNS:
        raise InvalidWrite(f"{table}: a row has more columns than the {MAX_COLUMNS} that a table can")
    named = () if operation == "call" and not any(shape.columns) else shape.columns
    for column in (*named, *shape.where, *shape.key, *([] if shape.if_newer is None else [shape.if_newer])):
        check_identifier(column, f"{table}: the column name")
    if operation in ("update", "increment") and not shape.columns:
        raise InvalidWrite(f"{table}: the {operation} changes no column: name at least one")
    if operation == "update" and (missing := [name for name in shape.key if name not in shape.columns]):
        raise InvalidWrite(f"{table}: a row lacks its key column {missing[0]!r}")
    if shape.create and (both := [name for name in shape.where if name in shape.columns]):
        raise InvalidWrite(f"{table}: {both[0]!r} cannot both find the row and be added to")
    if shape.rules and (operation not in ("update", "upsert") or len(shape.rules) != len(shape.columns)):
        raise InvalidWrite(f"{table}: only an update or an upsert can have rules, and it has one for each column")
    if keys := [name for name, rule in zip(shape.columns, shape.rules, strict=False) if rule and name in shape.key]:
        raise InvalidWrite(f"{table}: {keys[0]!r} finds the row, so it cannot have a rule: pass a plain value")
