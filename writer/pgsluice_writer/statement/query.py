"""Makes a `Statement` of a producer's own SQL.

The query is taken as one write to its table. The columns that it gives expressions count as computed, as if a trigger
had set them, and whatever else it reaches counts as that trigger's code. Every rule about order, times and locks then
holds for it as it stands. Take

    update posts set likes = greatest(likes - $1, 0), seen = now() where id = $2 and not hidden

That is an update by the row key `id`, which alters `likes` and `seen`, and has one time that the service can supply.

Parsing takes locks, so it is left to the batch that needs it. Until then, a query may do all that its names allow.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from msgspec import structs

from pgsluice.wire.names import Name
from pgsluice.wire.queries import cached_by_text
from pgsluice.wire.shape import Shape
from pgsluice_writer import oids
from pgsluice_writer.catalog.closure import Closure, Need, Packing, Remedy
from pgsluice_writer.catalog.model import Column, Table, Use, Verb
from pgsluice_writer.errors import Failure
from pgsluice_writer.query.outline import EQUALITIES, Outline
from pgsluice_writer.query.parse import Parse, Signature, signature_of
from pgsluice_writer.statement.effects import Effects, mentioned_effects, possible_effects, union
from pgsluice_writer.statement.statement import Statement

OWN_TIME = Column("now()", oids.TIMESTAMPTZ, supplied_time="now")
_UNPARSED = Failure("42804", "a value from an earlier write has another type than the statement was parsed for")
_COUNTING = r"\(?(?:COALESCE\({0}, \W*0[^,]*\)|{0}) [-+] \W*\$\d+[^,$]*|(?:GREATEST|LEAST)\({0}, \W*\$\d+[^,$]*"


@dataclass(frozen=True, eq=False, kw_only=True)
class Query(Statement):
    """One that has not been parsed, or that could not be."""

    mentioned: tuple[Table, ...]
    """What each of its shape's mentions stands for."""
    parses: Mapping[Signature, Parse | Failure] = field(default_factory=dict)
    free: Collection[int] = ()

    def parse_for(self, types: Sequence[int]) -> Parse | Failure:
        own = tuple(types[: self.shape.parameters])
        return self.parses.get(own) or self.parses.get(signature_of(own, self.free), _UNPARSED)

    @property
    def tables(self) -> list[tuple[Name, Table]]:
        mentions = zip(self.shape.mentions, self.mentioned, strict=True)
        return [(self.shape.table, self.table), *((name, table) for (use, name), table in mentions if use != "call")]

    @cached_property
    def claim(self) -> Effects:
        """All that its names allow, which its channel has been ordered by."""
        mentions = zip(self.shape.mentions, self.mentioned, strict=True)
        return union([possible_effects(self.table), *(mentioned_effects(use, table) for (use, _), table in mentions)])

    @cached_property
    def effects(self) -> Effects:
        return self.claim._replace(contends_on_unique=True, draws_in_order=True)

    @cached_property
    def code(self) -> Closure:
        return Closure(Need(Packing.STATEMENT_EACH, "it is a statement of the application's own"))

    @cached_property
    def omitted(self) -> list[Column]:
        return []

    @property
    def takes_conditions(self) -> bool:
        return False

    def column_returned(self, name: str, types: Sequence[int] = ()) -> Column | None:
        return Column(name, 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class ParsedQuery(Query):
    lead: Parse
    """One of `parses`. They agree in all that is not about types."""

    code, effects = Statement.code, Statement.effects

    @property
    def changes_rows(self) -> bool:
        return self.verb != "insert"

    @property
    def sets_columns(self) -> bool:
        return self.verb in ("update", "upsert")

    @property
    def outlines(self) -> list[Outline]:
        return [each.outline for each in _parsed(self.parses)]

    @cached_property
    def updated(self) -> frozenset[str]:
        return self._named(self.lead.outline.updated)

    @cached_property
    def read_from_proposed(self) -> frozenset[str]:
        return self._named(self.lead.outline.read_from_proposed)

    def _named(self, numbers: Collection[int]) -> frozenset[str]:
        return frozenset(name for name, column in self.table.columns.items() if column.number in numbers)

    @property
    def takes_conditions(self) -> bool:
        return all(each.clauses for each in self.parses.values() if isinstance(each, Parse))

    @property
    def can_be_judged(self) -> bool:
        return not self.lead.outline.rest.changes and (self.takes_conditions or not self.changes_rows)

    @property
    def can_be_run_again(self) -> bool:
        return self.can_be_judged and self.lead.outline.is_simple and not self.lead.outline.clocks

    @property
    def is_simple(self) -> bool:
        return self.lead.outline.is_simple and self.need.packing < Packing.TRANSACTION_EACH and self.takes_conditions

    @property
    def reads_statement_clock(self) -> bool:
        return self.lead.outline.reads_statement_clock

    @cached_property
    def only_counts(self) -> bool:
        if not (clauses := self.lead.clauses) or not clauses.assignments or not self.lead.outline.is_simple:
            return False
        pairs = (" ".join(each.split()).partition(" = ") for each in clauses.assignments)
        counts = all(
            re.fullmatch(_COUNTING.format(re.escape(f"{clauses.alias}.{name}")), new) for name, _, new in pairs
        )
        return counts and clauses.where.count(f"{clauses.alias}.") == (0 if self.inserts else len(self.matched))

    @cached_property
    def omitted(self) -> list[Column]:
        inserted = self.lead.outline.inserted
        return [column for column in self.table.columns.values() if self.inserts and column.number not in inserted]

    @cached_property
    def suppliable_times(self) -> tuple[Column, ...]:
        has_own = self.lead.outline.clocks and all(each.canonical for each in _parsed(self.parses))
        return (*(column for column in self.omitted if column.supplied_time), *([OWN_TIME] if has_own else []))

    @cached_property
    def uses_by_table(self) -> dict[Table, frozenset[Use]]:
        tables = {table.oid: table for _, table in reversed(self.tables)}
        uses = {tables[oid]: frozenset(_uses(tables[oid], each)) for oid, each in self.lead.outline.uses.items()}
        sequences = {("sequence", each.name) for each in self.omitted if each.default_code.draws}
        return uses | {self.table: uses[self.table] | sequences}

    @cached_property
    def search(self) -> tuple[str, ...]:
        return ()

    @cached_property
    def aliases_needed(self) -> frozenset[tuple[Name, str]]:
        renamed = self.lead.renamed
        columns = {(name, old) for name, table in self.tables for old in table.column_aliases if old in renamed}
        return frozenset(columns).union((name, "") for name, _ in self.tables if name.name in renamed)

    def column_returned(self, name: str, types: Sequence[int] = ()) -> Column | None:
        return {each.name: each for each in self.columns_for_receipt(types)}.get(name)

    def columns_for_receipt(self, types: Sequence[int] = ()) -> Sequence[Column]:
        return (parse if isinstance(parse := self.parse_for(types), Parse) and types else self.lead).returned

    def _why_rows_cannot_share_a_statement(self) -> tuple[str, Remedy] | None:
        if self.lead.outline.is_plain_insert and self.takes_conditions and not self.lead.returned:
            return None
        why_opaque = next((each.why_opaque for each in _parsed(self.parses) if each.why_opaque), None)
        return (why_opaque, Remedy.USE_PARAMETERS) if why_opaque else ("it is the application's own SQL", Remedy.NONE)

    def _why_times_could_show(self) -> tuple[str, Remedy] | None:
        code, reads_clock = self.code, bool(self.lead.outline.clocks)
        if code.stamps and not self.takes_conditions:
            return "a trigger stamps its rows, which this statement cannot be made to check", Remedy.SEND_TIME
        if reads_clock and code.stamps:
            return "it reads the time, and a trigger stamps its rows with the same", Remedy.ONE_CLOCK
        if reads_clock and code.checks_clock:
            return "it reads the time, and so does a check", Remedy.SEND_TIME
        return super()._why_times_could_show()


@dataclass(frozen=True, eq=False, kw_only=True)
class Bound(Table):
    """Stands among a batch's destinations for a query, so that its commit checks what the parse rests on."""

    statement: Query


def unparsed(shape: Shape, tables: tuple[Table, ...]) -> Query:
    """Here and below, `tables` has its own table and then those of its mentions."""
    return _unparsed(shape.query, shape, tables)


@cached_by_text
def _unparsed(text: str, shape: Shape, tables: tuple[Table, ...]) -> Query:
    verb: Verb = "insert" if text.lstrip()[:6].lower() == "insert" and "conflict" not in text.lower() else "update"
    columns = (Column("", 0),) * shape.parameters
    return Query(shape, tables[0], verb, columns, has_row_keys=False, mentioned=tables[1:])


def bound(
    shape: Shape, tables: tuple[Table, ...], parses: Mapping[Signature, Parse | Failure], free: Collection[int]
) -> Bound:
    statement = replace(unparsed(shape, tables), parses=parses, free=free)
    if parsed := _parsed(parses):
        statement = _parsed_query(statement, parsed)
    elif len(failures := {each for each in parses.values() if isinstance(each, Failure)}) == 1:
        statement = replace(statement, failure=failures.pop())
    fingerprint = frozenset().union(*(each.fingerprint for each in parsed))
    return Bound(tables[0].name, fingerprint=fingerprint, statement=statement)


def _parsed(parses: Mapping[Signature, Parse | Failure]) -> list[Parse]:
    return [each for each in parses.values() if isinstance(each, Parse)]


def _parsed_query(query: Query, parses: list[Parse]) -> ParsedQuery:
    lead, shape, by_number = parses[0], query.shape, {each.number: each for each in query.table.columns.values()}
    outline, is_understood = lead.outline, all(each.canonical for each in parses)
    agreed = [dict(_meaningful(each.outline, by_number)) if is_understood else {} for each in parses]
    named = {at: number for at, number in agreed[0].items() if all(each.get(at) == number for each in agreed)}
    table = _as_written(
        query.table, lead, Closure.union({each.code for each in parses}), frozenset(named.values()), is_understood
    )
    columns = tuple(
        table.columns[by_number[named[at]].name] if at in named else _nameless(at, parses, by_number)
        for at in range(shape.parameters)
    )
    key = outline.conflict if outline.verb == "upsert" else set(named.values()) if not outline.source else set()
    matched = tuple(at for at, number in named.items() if number in key)
    derived = structs.replace(
        shape,
        columns=tuple(each.name for each in columns),
        key=tuple(sorted(by_number[number].name for number in key)),
        ignore_conflict=outline.ignores_any_conflict,
        returning=tuple(each.name for each in lead.returned if shape.returning),
    )
    return ParsedQuery(
        derived,
        table,
        "update" if outline.verb == "merge" else outline.verb,
        columns,
        matched,
        conflict_target=derived.key if outline.verb == "upsert" else (),
        sent_shape=shape,
        mentioned=query.mentioned,
        parses=query.parses,
        free=query.free,
        lead=lead,
    )


def _meaningful(outline: Outline, columns: Mapping[int, Column]) -> Iterator[tuple[int, int]]:
    """The parameters whose values are a new row's, or find an old row, each with its column."""
    yield from outline.new_row.items()
    found = {}
    for at, (number, operator) in outline.compared.items():
        column = columns.get(number)
        if column and operator in EQUALITIES.get(oids.ANY_ENUM if column.is_enum else column.type, ()):
            found[number] = at
    yield from ((at, number) for number, at in found.items())


def _nameless(at: int, parses: list[Parse], columns: Mapping[int, Column]) -> Column:
    """It has the type of the column that it is stored in, if that is all that happens to it."""
    outline = parses[0].outline
    if at in outline.assigned:
        return structs.replace(columns[outline.assigned[at]], name="")
    may_hold_time = at in outline.free or any(each.why_opaque or each.parameters[at].may_hold_time for each in parses)
    return Column("", 0, may_hold_time=may_hold_time)


def _as_written(table: Table, lead: Parse, code: Closure, named: frozenset[int], is_understood: bool) -> Table:
    """The table as it would be if a trigger did all that the query does with it."""
    outline, by_number = lead.outline, {each.number: each for each in table.columns.values()}
    own = Closure.union(
        [
            code,
            *(by_number[number].default_code for number in outline.defaulted),
            *_clock_code(table, lead, is_understood),
        ]
    )
    inserted = {by_number[number].name for number in outline.inserted - named}
    updated = {by_number[number].name for number in outline.updated}
    takes_times = is_understood and not outline.overrides
    gives_identity = any(by_number[number].always_identity for number in outline.inserted)
    takes_ids = takes_times and outline.source == "row" and not gives_identity
    return replace(
        table,
        columns={
            name: structs.replace(
                column,
                sequence=column.sequence if takes_ids else 0,
                supplied_time=column.supplied_time if takes_times else None,
            )
            for name, column in table.columns.items()
        },
        computed={"insert": table.computed["insert"] | inserted, "update": table.computed["update"] | updated},
        code={verb: Closure.union([each, own]) for verb, each in table.code.items()},
    )


def _clock_code(table: Table, parse: Parse, is_understood: bool) -> Iterator[Closure]:
    outline, stamps = parse.outline, table.all_code.stamps
    stamped = {0, *(table.columns[name].number for name in stamps)} if stamps else set()
    if any(("select", number) in outline.uses[outline.target] for number in stamped):
        need = Need(Packing.STATEMENT_EACH, "the statement reads a time that a trigger stamps", Remedy.SEND_TIME)
        yield Closure(need, reads=table.families)
    if outline.clocks and not is_understood:
        reason = f"it reads the transaction's time, and {parse.why_opaque or 'its values have many types'}"
        yield Closure(Need(Packing.TRANSACTION_EACH, reason, Remedy.USE_PARAMETERS), draws=True)


def _uses(table: Table, uses: Collection[tuple[str, int | None]]) -> Iterator[Use]:
    names: dict[int | None, str] = {None: "", **{each.number: each.name for each in table.columns.values()}}
    return ((privilege, names[number]) for privilege, number in uses if number in names)
