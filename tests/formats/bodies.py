"""Message bodies built from plain lists and maps, as docs/internals/wire-format.md describes them."""

from msgspec.msgpack import encode


def format_1(operation, table, columns, rows, *, where=(), key=None):
    shape = [operation, [None, table], columns, where, [], False, False, None]
    return encode([1, "normal", key, False, [[shape, rows]]])


def format_2(operation, table, columns, rows, *, options=None, **fields):
    return encode([2, options or {}, [[shape_2(operation, table, columns, **fields), rows]]])


def shape_2(operation, table, columns, **fields):
    return {"operation": operation, "table": [None, table], "columns": columns, **fields}
