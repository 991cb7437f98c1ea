"""One statement for each write, with its values bound as psycopg would bind them."""

from collections.abc import Iterator, Sequence
from typing import Any

import psycopg
from psycopg.abc import AdaptContext, DumperKey
from psycopg.adapt import Dumper, PyFormat, Transformer
from psycopg.types.numeric import Int8

from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.commit.session import Command
from pgsluice_writer.errors import Fault, Refused
from pgsluice_writer.forms import sql
from pgsluice_writer.forms.fit import Values
from pgsluice_writer.forms.json_values import as_json, holds_json
from pgsluice_writer.order.row_keys import Row
from pgsluice_writer.statement.statement import Template


class _TypedDumper(Dumper):
    def dump(self, obj: Typed) -> bytes:
        if "\0" in obj.text:
            raise psycopg.DataError("PostgreSQL text fields cannot contain NUL (0x00) bytes")
        return obj.text.encode()

    def get_key(self, obj: Typed, format: PyFormat) -> DumperKey:
        return Typed, obj.oid  # type: ignore[return-value]

    def upgrade(self, obj: Typed, format: PyFormat) -> Dumper:
        dumper = _TypedDumper(Typed)
        dumper.oid = obj.oid
        return dumper


class Binder:
    def __init__(self, context: AdaptContext | None = None) -> None:
        adapters = psycopg.adapt.AdaptersMap(psycopg.adapters)
        adapters.register_dumper(Typed, _TypedDumper)
        self.adapters, self.connection = adapters, context.connection if context else None
        self._transformer = Transformer(self)

    def bind(self, statement: bytes, values: Sequence[Any], replan: bool = False) -> Command:
        transformer = self._transformer
        try:
            dumped = transformer.dump_sequence(values, [PyFormat.AUTO] * len(values))
        except (psycopg.Error, ValueError, TypeError, ArithmeticError, RecursionError) as error:
            is_text = isinstance(error, UnicodeError) or "NUL" in str(error)
            raise Refused(Fault("22021" if is_text else "22000", f"a value cannot be sent: {error}")) from None
        return Command(statement, dumped, transformer.types or (), transformer.formats, replan)

    def commands(self, template: Template, rows: Sequence[Row], returning: tuple[str, ...] = ()) -> Iterator[Command]:
        if template.refusal:
            raise Refused(template.refusal)
        compared = () if template.inserts else template.matched
        statement, replan = sql.single(template, (), returning), _must_replan(template, rows)
        # An int is bound as the smallest type that holds it, which would mean a new statement at each change.
        widen = [column.type in oids.INTEGERS for column in template.columns]
        for row in rows:
            values = [
                Int8(value) if is_wide and type(value) is int and -_INT8 <= value < _INT8 else value
                for value, is_wide in zip(row, widen, strict=True)
            ]
            if list in map(type, row):
                columns = zip(template.columns, values, strict=True)
                values = [as_json(v) if column.array_type and holds_json(v) else v for column, v in columns]
            if compared and (nulls := tuple(at for at in compared if row[at] is None)):
                values = [value for at, value in enumerate(values) if at not in nulls]
                yield self.bind(sql.single(template, nulls, returning), values, replan)
            else:
                yield self.bind(statement, values, replan)


_INT8 = oids.INTEGERS[oids.INT8]


def _must_replan(template: Template, rows: Sequence[Row]) -> bool:
    """A reused plan casts a value only once a row matches, so it could let a bad write pass."""
    if template.verb != "update" or template.adds:
        return False
    return len(rows) == 1 or not all(
        Values(template.columns[at], [row[at] for row in rows]).cast_cannot_fail for at in template.changed
    )
