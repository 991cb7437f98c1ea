"""The statement that calls a function or a procedure."""

from pgsluice.wire.names import Name, quote_identifier
from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.block import Row
from pgsluice_writer.catalog.model import Overload
from pgsluice_writer.forms.json_values import as_json, holds_json
from pgsluice_writer.statement.statement import Statement, remembered


@remembered
def call_sql(statement: Statement) -> bytes:
    shape, overloads = statement.shape, statement.table.overloads
    name = Name(overloads[0].schema, shape.table.name) if statement.table.must_qualify else shape.table
    arguments = [
        f"{quote_identifier(label)} => ${number}" if label else f"${number}"
        for number, label in enumerate(shape.columns, 1)
    ]
    verb = "call" if all(each.is_procedure for each in overloads) else "select"
    return f"{verb} {name.sql}({', '.join(arguments)})".encode()


def call_arguments(statement: Statement, row: Row) -> list[object]:
    return list(map(_argument, row, _json_arguments(statement)))


@remembered
def _json_arguments(statement: Statement) -> list[bool]:
    labels, overloads = statement.shape.columns, statement.table.overloads
    return [all(_takes_json(each, at, label) for each in overloads) for at, label in enumerate(labels)]


def _takes_json(overload: Overload, position: int, label: str) -> bool:
    if label:
        position = overload.names.index(label) if label in overload.names else len(overload.types)
    return position < len(overload.types) and overload.types[position] in oids.JSONS


def _argument(value: object, takes_json: bool) -> object:
    if takes_json or holds_json(value):
        value = as_json(value)
    # As untyped text it serves a json parameter as well as a jsonb one.
    return value.text if takes_json and isinstance(value, Typed) and value.oid in oids.JSONS else value
