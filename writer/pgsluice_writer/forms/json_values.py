"""A list is an array or JSON, and only its column can say which."""

from collections.abc import Sequence
from typing import Any

import msgspec

from pgsluice.errors import InvalidWrite
from pgsluice.wire.json_text import to_json
from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.block import Block
from pgsluice_writer.catalog.model import Column


def with_json(columns: Sequence[Column], block: Block) -> Block:
    """The same values, with each list for a json column as JSON."""
    for at, column in enumerate(columns):
        if column.type in oids.JSONS and not {list, dict}.isdisjoint(map(type, block.column(at))):
            block = Block([(*row[:at], as_json(row[at]), *row[at + 1 :]) for row in block.rows])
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


def _inline(value: Any) -> Any:
    if type(value) is list:
        return [_inline(item) for item in value]
    if type(value) is Typed:
        return msgspec.Raw(value.text) if value.oid in (*oids.JSONS, oids.NUMERIC, oids.FLOAT4) else value.text
    return value
