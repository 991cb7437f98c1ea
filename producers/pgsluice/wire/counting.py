"""Counts encoded values without decoding them. Decoded, a value that travels in one byte can take hundreds."""

from collections.abc import Iterable, Iterator

import msgspec

from pgsluice.wire.columns import Columns, Packed, holds_columns

# With the limit on its bytes, this keeps the service within 1 GiB for any one write or transaction.
MAX_VALUES = 1_000_000

Encoded = bytes | msgspec.Raw
_SHORT_ARRAYS, _LONG_ARRAYS = range(0x90, 0xA0), {0xDC: 2, 0xDD: 4}
"""MessagePack's first bytes for an array: those that hold its length, and those that so many bytes of length follow."""
_decode_items = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode_columns = msgspec.msgpack.Decoder(Columns).decode


def count_in_rows(rows: Iterable[Encoded], most: int = MAX_VALUES) -> int:
    """Each item of a list counts, and so does the list. The count stops soon after `most`."""
    count, arrays = 0, list(rows)
    while arrays:
        count += _length_of(array := arrays.pop())
        if count > most:
            break
        arrays += filter(_length_of, _decode_items(array))
    return count


def count_in_columns(columns: Iterable[Packed], most: int = MAX_VALUES) -> int:
    return sum(count for column in columns for count in _counts_in(column, most))


def count_in_run(run: Encoded, most: int) -> int:
    if holds_columns(run):
        return count_in_columns(_decode_columns(run).columns, most)
    return rows if (rows := _length_of(run)) > most else count_in_rows(_decode_items(run), most)


def _counts_in(column: Packed, most: int) -> Iterator[int]:
    yield count_in_rows([column.data], most) if column.kind == "values" else abs(column.count)
    # The first child of lists or bytes only holds their lengths.
    for child in column.children if column.kind == "record" else column.children[1:]:
        yield from _counts_in(child, most)


def _length_of(encoded: Encoded) -> int:
    """0 for anything but an array."""
    head = memoryview(encoded)[:5]
    if not head:
        return 0
    if head[0] in _SHORT_ARRAYS:
        return _SHORT_ARRAYS.index(head[0])
    return int.from_bytes(head[1 : 1 + _LONG_ARRAYS.get(head[0], 0)])
