"""A list is an array or JSON, and a dict is json, jsonb or hstore. Only its column can say which."""

from typing import Any

import msgspec

from pgsluice.errors import InvalidWrite
from pgsluice.wire.json_text import to_json
from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.block import Block
from pgsluice_writer.statement.query import Query
from pgsluice_writer.statement.statement import Statement


def with_json(statement: Statement, block: Block) -> Block:
    """The same values, with each list or dict for a json or jsonb column as that type."""
    for at, column in enumerate(statement.columns):
        if isinstance(statement, Query):  # Its lists are arrays, as in psycopg.
            block = block.converting(at, _in_own_order) if column.type == oids.JSON and at in statement.free else block
        elif column.is_hstore:
            block = block.converting(at, _as_hstore)
        elif oids.JSON in (column.type, column.element_type):
            block = block.converting(at, _as_plain_json if column.type == oids.JSON else _as_plain_json_array)
        elif column.type == oids.JSONB and not {list, dict}.isdisjoint(map(type, block.column(at))):
            block = block.converting(at, as_json)
    return block


def as_json(value: Any) -> Any:
    if type(value) not in (list, dict):
        return value
    try:
        return Typed(oids.JSONB, to_json(_inline(value)))
    except (InvalidWrite, RecursionError, ValueError):
        return value  # The server will refuse it as an array.


def holds_json(value: object) -> bool:
    return type(value) is list and any(type(item) is Typed and item.oid == oids.JSONB for item in value)


def _as_hstore(value: Any) -> Any:
    """Anything but a dict of strings is left for the server to refuse."""
    value = as_json(value) if type(value) is dict else value
    if type(value) is not Typed or value.oid != oids.JSONB or value.is_declared:
        return value
    try:
        pairs = msgspec.json.decode(value.text, type=dict[str, str | None])
    except msgspec.MsgspecError:
        return value
    return ",".join(f"{_in_quotes(key)}=>{'NULL' if item is None else _in_quotes(item)}" for key, item in pairs.items())


def _in_quotes(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _as_plain_json(value: Any) -> Any:
    return _in_own_order(as_json(value))


def _in_own_order(value: Any) -> Any:
    """By way of jsonb, an object would lose the order of its keys."""
    is_undeclared = type(value) is Typed and value.oid == oids.JSONB and not value.is_declared
    return Typed(oids.JSON, value.text) if is_undeclared else value


def _as_plain_json_array(value: Any) -> Any:
    if type(value) is not list:
        return value
    return [_as_plain_json_array(each) if type(each) is list else _as_plain_json(each) for each in value]


def _inline(value: Any) -> Any:
    if type(value) is list:
        return [_inline(item) for item in value]
    if type(value) is Typed:
        return msgspec.Raw(value.text) if value.oid in (*oids.JSONS, oids.NUMERIC, oids.FLOAT4) else value.text
    return value
