"""A value that one write of a transaction takes from another keeps its type and all its digits.

Its text would keep neither: that depends on `extra_float_digits` and `DateStyle`, and `12.00` as text is no integer.
So it comes back in its binary form, and is bound again as the same type.
"""

from uuid import UUID

import msgspec

from pgsluice.wire.names import quote_identifier
from pgsluice_writer import oids
from pgsluice_writer.catalog.model import Column


class Binary(msgspec.Struct, frozen=True, gc=False):
    oid: int
    data: bytes


def returning_sql(column: Column) -> str:
    return f"t.{quote_identifier(column.name)}{'' if column.has_binary_form else '::text'}"


def returned_value(column: Column, data: bytes | None) -> object:
    """The types that keys usually have become ordinary values, which keeps the fast forms open to the children."""
    if data is None:
        return None
    if not column.has_binary_form:
        return data.decode()
    if column.type in oids.INTEGERS:
        return int.from_bytes(data, signed=True)
    return UUID(bytes=data) if column.type == oids.UUID else Binary(column.type, data)
