"""What a statement returns: for later writes of its transaction, and for its receipt.

A value that one write takes from another must keep its type and all its digits. Its text would keep neither: that
depends on `extra_float_digits` and `DateStyle`, and `12.00` as text is no integer. So it comes back in its binary form,
and is bound again as the same type.

A value for a receipt is loaded by psycopg in the producer, which knows every type's text but not every binary form.
So it comes back as text, unless that text would depend on the service's settings.
"""

from uuid import UUID

import msgspec

from pgsluice.wire.names import quote_identifier
from pgsluice.wire.returned import MAX_RETURNED_BYTES, ReturnedColumn
from pgsluice.wire.values import Typed
from pgsluice_writer import oids
from pgsluice_writer.catalog.model import Column

_TEXT_DEPENDS_ON_SETTINGS = frozenset(
    {oids.FLOAT8, oids.DATE, oids.TIMESTAMP, oids.TIMESTAMPTZ, oids.INTERVAL}
    | {1022, 1182, 1115, 1185, 1187}  # These are their arrays.
    | {*range(3908, 3914), 4533, 4534, 4535, 6152, 6153, 6155}  # These are the ranges of times, and their arrays.
)
# The binary form of a record of one value has a count, a type and a length, and then that value's binary form.
_RECORD_HEADER_BYTES = 12


class Binary(msgspec.Struct, frozen=True, gc=False):
    oid: int
    data: bytes | None


def returning_sql(column: Column) -> str:
    return f"t.{quote_identifier(column.name)}{'' if column.has_binary_form else '::text'}"


def for_receipt(column: Column) -> ReturnedColumn:
    return ReturnedColumn(column.name, column.type, column.type in _TEXT_DEPENDS_ON_SETTINGS)


def for_receipt_sql(column: Column) -> str:
    """A value is cut off just past the most that a receipt can hold, which is enough to tell that it is too large.

    A cast to text is not always a type's own output, and IS NULL is also true of a row of NULLs.
    """
    value, most = f"t.{quote_identifier(column.name)}", MAX_RETURNED_BYTES + 1
    if for_receipt(column).is_binary:
        data = f"pg_catalog.substr(pg_catalog.record_send(row({value})), {_RECORD_HEADER_BYTES + 1}, {most})"
    else:
        data = f"pg_catalog.substr(pg_catalog.format('%s', {value}), 1, {most})"
    return f"case when pg_catalog.num_nulls({value}) = 0 then {data} end"


def returned_value(column: Column, data: bytes | None) -> object:
    """The types that keys usually have become ordinary values, which keeps the fast forms open to the children."""
    if data is None:
        return None
    if not column.has_binary_form:
        return data.decode()
    if column.type in oids.INTEGERS:
        return int.from_bytes(data, signed=True)
    return UUID(bytes=data) if column.type == oids.UUID else Binary(column.type, data)


def as_type(value: object, oid: int) -> object:
    """For what `returned_value` gave. An int would be bound by its size, and None with no type at all."""
    if type(value) is int:
        return Typed(oid, str(value))
    return Binary(oid, None) if value is None else value
