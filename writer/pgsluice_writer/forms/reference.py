"""The reference form: one statement for each write, with its values bound as psycopg would bind them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import psycopg
from psycopg.abc import AdaptContext, DumperKey
from psycopg.adapt import Dumper, PyFormat, Transformer
from psycopg.pq import Format
from psycopg.types.numeric import Int4, Int4BinaryDumper, Int8BinaryDumper, IntBinaryDumper

from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.block import Block, Row
from pgsluice_writer.errors import Failed, Failure
from pgsluice_writer.forms import sql
from pgsluice_writer.forms.call import call_arguments, call_sql
from pgsluice_writer.forms.command import MANY_WRITES, Command
from pgsluice_writer.forms.json_values import as_json, holds_json
from pgsluice_writer.forms.missing import without_nans
from pgsluice_writer.forms.query import query_sql
from pgsluice_writer.forms.returned import Binary
from pgsluice_writer.statement.query import Query
from pgsluice_writer.statement.statement import Statement
from pgsluice_writer.statement.values import Values

_INT8 = oids.INTEGERS[oids.INT8]
_UNSENDABLE = (psycopg.Error, ValueError, TypeError, ArithmeticError, RecursionError)


class _Int8(int):
    """It is bound as a bigint, as psycopg's `Int8` is, and takes a fraction of the time to make."""

    __slots__ = ()


class _OwnTypeDumper(Dumper):
    """For a value that carries the OID of its type."""

    def get_key(self, obj: Typed | Binary, format: PyFormat) -> DumperKey:
        return self.cls, obj.oid  # type: ignore[return-value]

    def upgrade(self, obj: Typed | Binary, format: PyFormat) -> Dumper:
        dumper = type(self)(self.cls)
        dumper.oid = obj.oid
        return dumper


class _TypedDumper(_OwnTypeDumper):
    def dump(self, obj: Typed) -> bytes:
        if "\0" in obj.text:
            raise psycopg.DataError("PostgreSQL text fields cannot contain NUL (0x00) bytes")
        return obj.text.encode()


class _BinaryDumper(_OwnTypeDumper):
    format = Format.BINARY

    def dump(self, obj: Binary) -> bytes | None:
        return obj.data


class _LiteralIntegerDumper(IntBinaryDumper):
    """A constant in the text is never a smallint."""

    def upgrade(self, obj: int, format: PyFormat) -> Dumper:
        dumper = super().upgrade(obj, format)
        return Int4BinaryDumper(Int4) if dumper.oid == oids.INT2 else dumper


_ADAPTERS = psycopg.adapt.AdaptersMap(psycopg.adapters)
_ADAPTERS.register_dumper(_Int8, Int8BinaryDumper)
_ADAPTERS.register_dumper(Typed, _TypedDumper)
_ADAPTERS.register_dumper(Binary, _BinaryDumper)
_AS_LITERALS = psycopg.adapt.AdaptersMap(_ADAPTERS)
_AS_LITERALS.register_dumper(int, _LiteralIntegerDumper)


class Binder:
    def __init__(self, context: AdaptContext | None = None, adapters: psycopg.adapt.AdaptersMap = _ADAPTERS) -> None:
        self.adapters, self.connection = adapters, context.connection if context else None
        self._transformer = Transformer(self)

    def suited_to(self, statement: Statement) -> "Binder":
        return self._of_literals if statement.shape.has_literals else self

    @cached_property
    def _of_literals(self) -> "Binder":
        return Binder(self, _AS_LITERALS)

    def bind(self, text: bytes, values: Sequence[Any], write: int | None = None) -> Command:
        transformer = self._transformer
        try:
            dumped = transformer.dump_sequence(values, [PyFormat.AUTO] * len(values))
        except _UNSENDABLE as error:
            is_text = isinstance(error, UnicodeError) or "NUL" in str(error)
            raise Failed(Failure("22021" if is_text else "22000", f"a value cannot be sent: {error}"), write) from None
        return Command(text, dumped, transformer.types or (), transformer.formats, write)

    def commands(
        self, statement: Statement, block: Block, writes: Iterable[int], returning: tuple[str, ...] = ()
    ) -> Iterator[Command]:
        """`writes` has the index of the write that each row belongs to."""
        if statement.failure:
            raise Failed(statement.failure, next(iter(writes)))
        block = without_nans(statement, block)
        rows, returns_rows = zip(block.rows, writes, strict=False), bool(returning or statement.shape.returning)
        if statement.verb == "call":
            yield from (self.bind(call_sql(statement), call_arguments(statement, row), write) for row, write in rows)
            return
        if isinstance(statement, Query):
            yield from self._of_query(statement, block, writes, returning)
            return
        compared = () if statement.inserts else statement.matched
        text, replan = sql.single(statement, (), returning), _must_replan(statement, block)
        inserts, table, has_one_plan = statement.inserts, statement.shape.table, statement.has_one_plan
        wants_reply = returns_rows or statement.shape.guard or not inserts
        integers = [at for at, column in enumerate(statement.columns) if column.type in oids.INTEGERS]
        for row, write in rows:
            values = _adapted(statement, row, integers)
            if nulls := compared and tuple([at for at in compared if row[at] is None]):
                present = [value for at, value in enumerate(values) if at not in nulls]
                command = self.bind(sql.single(statement, nulls, returning), present, write)
            else:
                command = self.bind(text, values, write)
            command.replan, command.has_binary_reply, command.table = replan, returns_rows, table
            command.is_kept, command.expires = has_one_plan and write == MANY_WRITES and not nulls, not inserts
            command.wants_reply = wants_reply
            yield command

    def types_of(self, values: Iterable[Any]) -> tuple[int, ...]:
        """As `bind` would give them. It is empty if one of them cannot be sent."""
        try:
            return tuple([self._transformer.get_dumper(value, PyFormat.AUTO).oid for value in values])
        except _UNSENDABLE:
            return ()

    def text_of(self, value: Any) -> str:
        """Raises Failed."""
        try:
            return bytes(self._transformer.get_dumper(value, PyFormat.TEXT).dump(value) or b"").decode()
        except _UNSENDABLE:
            raise Failed(Failure("22000", "a value cannot be sent")) from None

    def _of_query(
        self, statement: Query, block: Block, writes: Iterable[int], returning: tuple[str, ...]
    ) -> Iterator[Command]:
        stored = [(at, statement.columns[at]) for at in statement.free]
        integers = [at for at, column in stored if column.type in oids.INTEGERS]
        integers += [at for at, each in enumerate(statement.columns) if each in statement.supplied and each.sequence]
        cast_late = [Values(column, block.column(at)) for at, column in stored if column.type and not column.name]
        replan = not all(each.cast_cannot_fail for each in cast_late)
        replan |= bool(statement.table.partitions) and not statement.inserts
        asks = bool(returning or (statement.sent_shape or statement.shape).returning)
        wants_reply, table = asks or statement.shape.guard or not statement.inserts, statement.shape.table
        for row, write in zip(block.rows, writes, strict=False):
            command = self.suited_to(statement).bind(b"", _with_wide_integers(row, integers), write)
            if isinstance(parse := statement.parse_for(command.types), Failure):
                raise Failed(parse, write)
            command.sql, command.table = query_sql(statement, parse, returning), table
            command.replan = replan or parse.outline.may_fail_when_planned or not parse.canonical
            command.is_kept, command.expires = write == MANY_WRITES, not (statement.inserts and statement.is_simple)
            command.wants_reply, command.has_binary_reply = wants_reply, asks
            yield command


def _with_wide_integers(row: Row, integers: list[int]) -> list[Any]:
    # psycopg binds an int as the smallest type that holds it, which would mean a new statement at each change.
    values = list(row)
    for at in integers:
        if type(value := row[at]) is int and -_INT8 <= value < _INT8:
            values[at] = _Int8(value)
    return values


def _adapted(statement: Statement, row: Row, integers: list[int]) -> list[Any]:
    values = _with_wide_integers(row, integers)
    if list not in map(type, row):
        return values
    columns = zip(statement.columns, values, strict=True)
    return [as_json(value) if column.array_type and holds_json(value) else value for column, value in columns]


def _must_replan(statement: Statement, block: Block) -> bool:
    """A reused plan casts a value, to store or compare it, only once it finds a row, so a bad write could pass.

    It also covers every partition, and takes a lock on each.
    """
    if statement.picks_partition and not statement.inserts:
        return True
    cast_late = () if statement.inserts else enumerate(statement.columns)
    return not all(Values(column, block.column(at)).cast_cannot_fail for at, column in cast_late)
