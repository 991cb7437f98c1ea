"""Finds which of a batch's queries have yet to be parsed, and remembers those that have been.

Each parse leaves a few dead rows in the catalog. A program that puts its values into its texts would need one for every
write. So once a *family* of texts, which differ only in their constants, has had many parses, the rest borrow one. That
says what they may reach, and no more: they run as they are, with no row key.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from msgspec import structs

from pgsluice.wire.queries import cached_by_text
from pgsluice.wire.shape import Shape
from pgsluice_writer.batch import Part
from pgsluice_writer.catalog.model import Destinations, Table, keys_of_shape
from pgsluice_writer.commit.parser import Server, describe_types, parse, with_canonical, with_text_casts
from pgsluice_writer.decode.runs import Run, StandIn, runs_of
from pgsluice_writer.errors import NO_COLUMN, NO_TABLE, Failed, Failure
from pgsluice_writer.forms.reference import Binder
from pgsluice_writer.forms.returned import Binary
from pgsluice_writer.query.parse import Parse, Signature, signature_of
from pgsluice_writer.query.text import names_in, skeleton_of, with_names
from pgsluice_writer.statement.binding import tables_of
from pgsluice_writer.statement.query import Bound, Query, bound, unparsed

log = logging.getLogger("pgsluice")

# This leaves room for an application's few constants, and for a few sizes of each of a few integers.
MAX_PARSES_IN_A_FAMILY = 64
MAX_REMEMBERED_SIGNATURES = 256


@dataclass
class _Family:
    parses: int = 0
    lender: Parse | Failure | None = None
    has_been_told: bool = False


@dataclass
class _Known:
    """Of one shape, for one description of its tables."""

    shape: Shape
    tables: tuple[Table, ...]
    parses: dict[Signature, Parse | Failure] = field(default_factory=dict)
    free: frozenset[int] | None = None
    bound: dict[frozenset[Signature], Bound] = field(default_factory=dict)
    """The last that was used comes last."""

    def forget(self) -> None:
        self.parses, self.bound = {}, {}


async def with_parses(destinations: Destinations, parts: Sequence[Part], server: Server) -> Destinations:
    """The tables, and the queries among the parts. It is the same mapping if there are none. Raises Setback."""
    shapes = {shape for content in {part.message.content for part in parts} for shape in content.shapes if shape.query}
    if not shapes:
        return destinations
    parts = [part for part in parts if part.rows and not shapes.isdisjoint(part.message.content.shapes)]
    known = {shape: _known(shape.query, shape, tables_of(shape, destinations)) for shape in shapes}
    found = {shape: dict(each.parses) for shape, each in known.items()}
    result = dict(destinations)
    result.update((shape, [*each.bound.values()][-1]) for shape, each in known.items() if each.bound)
    # A first parse shows which types do not matter, and the types that later writes of its transaction take from it.
    while True:
        wanted, has_parsed = _signatures(_runs_of(parts, result), known), False
        for shape, signatures in wanted.items():
            has_parsed |= await _parse_missing(server, known[shape], signatures, found[shape])
            result[shape] = _bound(
                known[shape], {each: found[shape][each] for each in signatures if each in found[shape]}
            )
        if not has_parsed:
            return result


async def parsed_without_values(server: Server, shape: Shape) -> Query:
    """For a tool that has only a text. The server infers every type."""
    tables, types = tables_of(shape, await server.describe(keys_of_shape(shape))), (0,) * shape.parameters
    result = (await parse(server, unparsed(shape, tables), shape.query, types)).result
    return bound(shape, tables, {types: result}, result.outline.free if isinstance(result, Parse) else ()).statement


def forget_parses(destinations: Destinations, shapes: Iterable[Shape], backslash_escapes: bool) -> None:
    """After the catalog has changed. A parse may rest on more than its tables' descriptions do."""
    for shape in (each for each in shapes if each.query):
        known = _known(shape.query, shape, tables_of(shape, destinations))
        known.forget()
        _family_of(known, backslash_escapes).lender = None


@cached_by_text
def _known(text: str, shape: Shape, tables: tuple[Table, ...]) -> _Known:
    return _Known(shape, tables)


@cached_by_text
def _family(skeleton: str, blank: Shape, tables: tuple[Table, ...]) -> _Family:
    return _Family()


def _family_of(known: _Known, backslash_escapes: bool) -> _Family:
    skeleton = skeleton_of(known.shape.query, backslash_escapes)
    return _family(skeleton, structs.replace(known.shape, query=""), known.tables)


def _runs_of(parts: Sequence[Part], destinations: Destinations) -> list[Run]:
    with suppress(Failed):
        return runs_of(parts, destinations)
    runs = []
    for part in parts:
        with suppress(Failed):  # It fails without being run.
            runs += runs_of([part], destinations)
    return runs


def _signatures(runs: Iterable[Run], known: dict[Shape, _Known]) -> dict[Shape, set[Signature]]:
    found, binder = defaultdict[Shape, set[Signature]](set), Binder()
    for run in (each for each in runs if isinstance(each.statement, Query)):
        shape = run.statement.sent_shape or run.statement.shape
        rows, free = _without_stand_ins(run) if run.awaits else run.block.rows, known[shape].free
        if free and len(free) == shape.parameters:
            found[shape].add((0,) * len(free))
            continue
        for types in set(map(binder.suited_to(run.statement).types_of, rows)):
            if len(types) == shape.parameters:
                found[shape].add(signature_of(types, free or ()))
    return found


def _without_stand_ins(run: Run) -> Iterator[tuple[object, ...]]:
    for row in run.block.rows:
        yield tuple(Binary(value.type, None) if type(value) is StandIn else value for value in row)


async def _parse_missing(
    server: Server, known: _Known, signatures: set[Signature], found: dict[Signature, Parse | Failure]
) -> bool:
    """Returns whether any was missing."""
    missing = sorted(signatures - found.keys())
    for types in missing:
        result, lasts = await _parse_or_borrow(server, known, types)
        if is_first := isinstance(result, Parse) and known.free is None:
            assert isinstance(result, Parse)
            known.free = result.outline.free
            types = signature_of(types, known.free)
        found[types] = result
        if len(known.parses) >= MAX_REMEMBERED_SIGNATURES:
            known.forget()
        if lasts:
            known.parses[types] = result
        if is_first:
            break  # The others may now turn out to be the same.
    return bool(missing)


async def _parse_or_borrow(server: Server, known: _Known, types: Signature) -> tuple[Parse | Failure, bool]:
    """Also returns whether the result lasts."""
    query, family = unparsed(known.shape, known.tables), _family_of(known, server.backslash_escapes)
    if family.lender and family.parses >= MAX_PARSES_IN_A_FAMILY:
        _tell_once(family, known.shape)
        borrowed = await _borrow(server, query, family.lender, types)
        return borrowed, isinstance(borrowed, Parse)
    result, serves_relatives, lasts = await parse(server, query, known.shape.query, types)
    if isinstance(result, Failure) and result.sqlstate in (NO_TABLE, NO_COLUMN) and (renamed := _renamed(query)):
        result, serves_relatives, lasts = await parse(server, query, with_names(known.shape.query, renamed), types)
        result = _as_sent(result, renamed) if isinstance(result, Parse) else result
    family.parses += lasts
    if serves_relatives:
        family.lender = result
    return result, lasts


async def _borrow(server: Server, query: Query, lender: Parse | Failure, types: Signature) -> Parse | Failure:
    if isinstance(lender, Failure):
        return lender
    text = with_names(query.shape.query, lender.renamed) if lender.renamed else query.shape.query
    text = with_text_casts(text, lender.cast_to_text, types)
    borrowed = replace(lender, text=text, canonical="")
    if lender.returned:  # Their types may depend on its constants.
        if isinstance(described := await describe_types(server, query, text, types), Failure):
            return described
        borrowed = _as_sent(replace(borrowed, returned=described.returned), lender.renamed)
    return with_canonical(borrowed, "", types)


def _renamed(query: Query) -> dict[str, str]:
    """The new name for each of its names that an alias covers, and that can mean nothing else in it."""
    spelled, tables = names_in(query.shape.query), dict(query.tables)
    renamed = {name.name: table.name.name for name, table in tables.items() if name.name != table.name.name}
    renamed |= {old: new for table in tables.values() for old, new in table.column_aliases.items() if new}
    taken = {name for table in tables.values() for name in (table.name.name, *table.columns)}
    return {old: new for old, new in renamed.items() if old in spelled and old not in taken}


def _as_sent(parse: Parse, renamed: Mapping[str, str]) -> Parse:
    old_names = {new: old for old, new in renamed.items()}
    returned = tuple(structs.replace(each, name=old_names.get(each.name, each.name)) for each in parse.returned)
    return replace(parse, returned=returned, renamed=renamed)


def _bound(known: _Known, parses: dict[Signature, Parse | Failure]) -> Bound:
    """The same parses give the same statement, whose SQL and plans can then be kept."""
    key, lasts = frozenset(parses), all(known.parses.get(types) is each for types, each in parses.items())
    result = known.bound.pop(key, None) if lasts else None
    result = result or bound(known.shape, known.tables, parses, known.free or ())
    if lasts:
        known.bound = dict([*known.bound.items(), (key, result)][-16:])
    return result


def _tell_once(family: _Family, shape: Shape) -> None:
    if not family.has_been_told:
        family.has_been_told = True
        log.warning(
            "%r: a statement is slow, because its text or its values' types differ each time: "
            "pass its values as parameters, and see `pgsluice explain`",
            str(shape.table),
        )
