"""A *trait* is a number that stands for one value of one unique key. No I/O.

Rows that are equal in that key have the same trait, so two different traits are certain to mean different rows. A value
whose equality is not certain has none: `order.row_keys` says which those are. A key goes by its columns' names and
types, and by its table's OID, so no trait from before a change of those is taken for one from after it.
"""

import hashlib
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Any

from pgsluice_writer.block import Block, Row
from pgsluice_writer.catalog.model import Table
from pgsluice_writer.order.row_keys import key_in, keys_in
from pgsluice_writer.statement.finding import search_of
from pgsluice_writer.statement.statement import Statement

UNFINDABLE = object()
"""Stands for NULL, or for a default that never repeats. No write that has a key can have looked for either."""

_MODULUS, _MULTIPLIER = (1 << 61) - 1, 1_000_000_007


@lru_cache(maxsize=4096)
def key_id(table: Table, key: tuple[str, ...]) -> int:
    columns = [table.columns[name] for name in key]
    described = ascii([table.root, *((each.name, each.type, each.modifier, each.deterministic) for each in columns)])
    return int.from_bytes(hashlib.blake2b(described.encode(), digest_size=7).digest())


def keys_by_id(table: Table) -> dict[int, tuple[str, ...]]:
    return {key_id(table, index.columns): index.columns for index in table.unique if index.is_plain}


def tells(table: Table, key: tuple[str, ...]) -> list[str]:
    """Those of its columns that can tell two rows apart."""
    return [name for name in key if keys_in(table.columns[name], []) is not None]


def traits_sought(statement: Statement, block: Block) -> Sequence[int | None]:
    """For each write, the trait of the one row that it can find. None if it may find any."""
    search, table = search_of(statement), statement.table
    if not (search and search.key) or (statement.inserts and not _computed(table).isdisjoint(search.key)):
        return [None] * len(block)
    columns = [keys_in(table.columns[name], block.column(search.compared[name])) for name in search.key]
    return _traits(key_id(table, search.key), [each for each in columns if each is not None]) or [None] * len(block)


def traits_created(statement: Statement, row: Row) -> Iterator[int]:
    """Those of the row that an insert or an upsert would create."""
    known = known_values(statement, row)
    for key in keys_by_id(statement.table).values():
        if isinstance(trait := trait_of(statement.table, key, known), int):
            yield trait


def known_values(statement: Statement, row: Row) -> dict[str, Hashable]:
    """The key of each value that a new row is certain to have, or UNFINDABLE."""
    table, known = statement.table, dict[str, Hashable]()
    given = dict(zip(statement.shape.columns + statement.shape.where, row, strict=False))
    for name, column in table.columns.items():
        if name in _computed(table):
            continue
        if given.get(name) is not None:
            if (key := key_in(column, given[name])) is not None:
                known[name] = key
        elif name in given or column.is_fresh or not column.has_default:
            known[name] = UNFINDABLE
    return known


def trait_of(table: Table, key: tuple[str, ...], known: Mapping[str, Hashable]) -> object:
    """A trait, UNFINDABLE, or None if the row's value of that key is not certain."""
    if any(known.get(name) is UNFINDABLE for name in key):
        return UNFINDABLE
    return next(iter(_traits(key_id(table, key), [[known.get(name)] for name in tells(table, key)])), None)


def _computed(table: Table) -> frozenset[str]:
    return table.computed.get("insert", frozenset())


def _traits(start: int, columns: Sequence[Sequence[Any]]) -> list[int | None]:
    traits: list[int | None] = [start] * len(columns[0]) if columns else []
    for keys in columns:
        traits = [
            None if trait is None or key is None else (trait * _MULTIPLIER + _number(key)) % _MODULUS
            for trait, key in zip(traits, keys, strict=True)
        ]
    return traits


def _number(key: Any) -> int:
    """It is the same in every process, which Python's `hash` is only for numbers."""
    if type(key) is int:
        return hash(key)
    if isinstance(key, str | bytes):
        return zlib.crc32(key.encode(errors="surrogatepass") if isinstance(key, str) else key)
    if isinstance(key, datetime):
        return (key.replace(tzinfo=None) - datetime.min - (key.utcoffset() or timedelta())) // timedelta.resolution
    return key.toordinal() if isinstance(key, date) else hash(key)
