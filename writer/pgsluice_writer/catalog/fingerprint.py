"""How the service notices that a table is no longer as it was described. No I/O.

A description rests on some objects in the catalog: its *basis*. The function `versions`, in the service's schema, gives
each object a number that changes whenever the object does. A table's *fingerprint* is its basis with those numbers, as
they were in the snapshot that it was described from. Every commit asks for them again.

The basis is kept narrow, since each object in it costs time at every commit, and each change costs a batch. A table
that refers to `plans` depends on what `plans` refers to, but not on what else refers to `plans`. So a new tenant's
tables change no other tenant's fingerprint.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from pgsluice.wire.names import Name

ANY_SCHEMA = ""
"""In a word, it stands for every schema. None stands for those on the search path."""
# The text of an array cannot hold NULL where `array_nulls` is off. No schema can have this name.
_ON_PATH = "pg_(search path)"


class Basis(msgspec.Struct):
    """The fields are in the order of the parameters of `versions`."""

    names: set[Name] = set()
    """Which relation each name finds, and what the service may do to it."""
    relations: set[int] = set()
    """Their columns, indexes, constraints, triggers, rules, policies and heirs."""
    referring: set[int] = set()
    """Only the foreign keys that these relations have."""
    referred: set[int] = set()
    """The foreign keys that point to these relations, and their triggers."""
    routines: set[int] = set()
    types: set[int] = set()
    words: set[Name] = set()
    """The names in its code, which may come to mean something else."""


class Watched(NamedTuple):
    kind: str
    """The field of `Basis` that has it."""
    target: int | Name


Fingerprint = frozenset[tuple[Watched, int]]


def watched_in(basis: Basis) -> list[Watched]:
    return [Watched(kind, target) for kind in Basis.__struct_fields__ for target in getattr(basis, kind)]


def rank_of(watched: Watched) -> int:
    """`versions` answers kind by kind, so objects are asked for in this order."""
    return Basis.__struct_fields__.index(watched.kind)


def arguments_of(watched: Sequence[Watched]) -> list[list[Any]]:
    """The arrays that `versions` takes. Names come as two: their schemas, and the rest."""
    targets: dict[str, list[Any]] = {kind: [] for kind in Basis.__struct_fields__}
    for kind, target in watched:
        targets[kind].append(target)
    names, *oids, words = targets.values()
    return [*name_arrays(names), *oids, *name_arrays(words)]


def name_arrays(names: Sequence[Name]) -> list[list[Any]]:
    """Read the first with `schemas_sql`."""
    return [[_ON_PATH if name.schema is None else name.schema for name in names], [name.name for name in names]]


def schemas_sql(parameter: str) -> str:
    return f"pg_catalog.array_replace({parameter}::name[], '{_ON_PATH}', null)"
