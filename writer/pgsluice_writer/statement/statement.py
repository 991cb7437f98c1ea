"""What every write of one shape does to one table, and how such writes may be run.

A `Statement` answers two questions, from the catalog alone and without seeing any value.

1. What can its writes notice of each other? That is `effects`, which `statement.effects` compares.
2. How closely may they be packed? That is `need`: many in a statement, a statement each, or a transaction each.

For example, take `update orders set status = $1 where id = $2` on a table with a unique `code`. Its row key is `id`,
and it changes no unique column, so writes to different ids commute and go in one `UPDATE … FROM unnest`. If it set
`code` instead, write 2 might take the code that write 1 frees. They would then keep their order, a statement each.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

from msgspec import structs

from pgsluice.wire.names import Name
from pgsluice.wire.shape import Shape
from pgsluice_writer.catalog.closure import Closure, Need, Packing, Remedy
from pgsluice_writer.catalog.model import Column, ConflictTarget, Table, UniqueIndex, Use, Verb
from pgsluice_writer.errors import Failure
from pgsluice_writer.statement.effects import Effects, must_follow
from pgsluice_writer.statement.rules import Rule

Positions = tuple[int, ...]
"""Indexes into a row's values."""

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_INDEX_COLUMNS = 32
_INSERT_AND_UPDATE: tuple[Verb, Verb] = ("insert", "update")
_PRIVILEGES = {
    "insert": frozenset({"insert"}),
    "upsert": frozenset({"insert", "update", "select"}),
    "update": frozenset({"update", "select"}),
    "delete": frozenset({"delete", "select"}),
    "call": frozenset[str](),
}


@dataclass(frozen=True, eq=False)
class Statement:
    shape: Shape
    table: Table
    verb: Verb
    """The verb of its SQL. An increment is an update or an upsert whose rules all add."""
    columns: tuple[Column, ...] = ()
    """There is one for each value in a row."""
    matched: Positions = ()
    """The values that the WHERE compares, or that an upsert conflicts on."""
    rules: Mapping[int, Rule] = field(default_factory=dict)
    """For each value that the SET uses, how it is combined with the old one."""
    conflict_target: tuple[str, ...] = ()
    """For an upsert. It may include columns that the row leaves out."""
    defined_target: ConflictTarget | None = None
    """For an upsert on a partial or expression index."""
    failure: Failure | None = None
    """Set if every write of this shape must fail."""
    supplied: tuple[Column, ...] = ()
    """The last of `columns`, if the service supplies their defaults itself."""
    has_row_keys: bool = True
    """False in the variant for rows whose key cannot be told from their values."""
    guards_stamps: bool = False
    """True in the variant that refuses a row which a later transaction has written."""
    condition: str = ""
    afterwards: str = ""
    """In a retry's variant, SQL that is asked of each row before the write changes it, and SQL that is run after.

    In both, {row} stands for the table's alias.
    """
    sent_shape: Shape | None = None
    """The shape as its producer sent it, if an alias has changed it."""
    kept: Positions | None = None
    """If an alias leaves some values out, the positions of the others in the rows that were sent."""

    @property
    def inserts(self) -> bool:
        return self.verb in ("insert", "upsert")

    @property
    def changes_rows(self) -> bool:
        """Whether it may change a row that exists. An upsert that sets nothing is an insert that ignores a conflict."""
        return self.verb in ("update", "delete") or (self.verb == "upsert" and bool(self.rules))

    @property
    def sets_columns(self) -> bool:
        return bool(self.rules)

    @cached_property
    def updated(self) -> frozenset[str]:
        """The columns of its SET."""
        return frozenset(self.columns[at].name for at in self.rules)

    @cached_property
    def inserted(self) -> frozenset[str]:
        """The columns that it gives a new row, including those that the service supplies."""
        left_out = {each.name for each in self.omitted if each not in self.supplied}
        return frozenset(self.table.columns.keys() - left_out if self.inserts else ())

    @cached_property
    def read_from_proposed(self) -> frozenset[str]:
        """The columns that an upsert reads from `excluded`."""
        return self.updated.union(self.shape.newer_by)

    @property
    def computes_rising_values(self) -> bool:
        """Something other than a default draws them."""
        return any(each.draws for each in self._code_beside_defaults)

    @property
    def takes_conditions(self) -> bool:
        """Whether the service can add to its SQL."""
        return True

    @property
    def can_be_judged(self) -> bool:
        """Whether a retry can see every row that it changes."""
        return True

    @property
    def can_be_run_again(self) -> bool:
        """Whether it could follow a retried insert, and do to that row just what it would have done at first."""
        return True

    @property
    def reads_statement_clock(self) -> bool:
        return False

    @property
    def only_counts(self) -> bool:
        return bool(self.rules) and all(rule.counts for rule in self.rules.values()) and not self.shape.if_newer

    @property
    def privileges(self) -> frozenset[str]:
        does_nothing_on_conflict = self.verb == "upsert" and not self.rules
        own = _PRIVILEGES["insert" if does_nothing_on_conflict else self.verb]
        return own | {"select"} if self.shape.returning else own

    @property
    def counts_misses(self) -> bool:
        """Whether a write that changes no row is worth an operator's notice. With a condition, that is its purpose."""
        shape = self.shape
        return self.verb in ("update", "delete") and not (shape.if_newer or shape.skip_unchanged or shape.guard)

    def column_returned(self, name: str, types: Sequence[int] = ()) -> Column | None:
        """For a later write of its transaction. Here and below, `types` are those that one write was bound with."""
        return self.table.columns.get(name)

    def columns_for_receipt(self, types: Sequence[int] = ()) -> Sequence[Column]:
        names = zip(self.shape.returning, (self.sent_shape or self.shape).returning, strict=True)
        return [structs.replace(self.table.columns[name], name=as_sent) for name, as_sent in names]

    @cached_property
    def memory(self) -> dict[Hashable, Any]:
        """What `remembered` keeps."""
        return {}

    @cached_property
    def uses_by_table(self) -> dict[Table, frozenset[Use]]:
        shape, compared = self.shape, self._compared
        columns = {
            "insert": shape.columns + shape.where,
            "update": [self.columns[at].name for at in self.rules],
            "select": (*compared, *shape.newer_by, *shape.returning),
        }
        uses = {(privilege, name) for privilege in self.privileges for name in ("", *columns.get(privilege, ()))}
        uses.update(("sequence", each.name) for each in self.omitted if each.default_code.draws)
        return {self.table: frozenset(uses)}

    @cached_property
    def search(self) -> tuple[str, ...]:
        """The columns that it finds its rows by, unless a unique index covers them. They may lack any index."""
        is_keyed = any(index.is_plain and self._compared.issuperset(index.columns) for index in self.table.unique)
        return () if self.inserts or is_keyed else tuple(sorted(self._compared)[:MAX_INDEX_COLUMNS])

    @cached_property
    def aliases_needed(self) -> frozenset[tuple[Name, str]]:
        """Each name that it uses, and that only an alias makes good. The column is empty for the table's own name."""
        spelled, table = self.shape.table, self.table
        columns = [name for name in (self.sent_shape or self.shape).column_names if name in table.column_aliases]
        is_renamed = table.exists and not spelled.may_be(table.name)
        return frozenset((spelled, column) for column in ([*columns, ""] if is_renamed else columns))

    @cached_property
    def omitted(self) -> list[Column]:
        """The columns whose defaults an insert uses, including those that the service supplies."""
        given = {*self.shape.columns, *self.shape.where}
        return [column for column in self.table.columns.values() if self.inserts and column.name not in given]

    @cached_property
    def code(self) -> Closure:
        """All the code that a write can run. A time that the service can supply runs none."""
        if self.failure:
            return Closure()
        defaults = [column.default_code for column in self.omitted if not column.supplied_time]
        return Closure.union(self._code_beside_defaults + defaults)

    # Ids and times.

    @cached_property
    def suppliable_ids(self) -> tuple[Column, ...]:
        # To supply an id that is GENERATED ALWAYS, the statement overrides that for every column.
        overrides_users_value = any(each.always_identity for each in self.columns if each not in self.supplied)
        return () if overrides_users_value else tuple(column for column in self.omitted if column.sequence)

    @cached_property
    def suppliable_times(self) -> tuple[Column, ...]:
        return tuple(column for column in self.omitted if column.supplied_time)

    @cached_property
    def draws_other_values(self) -> bool:
        """Whether the server would still draw rising values for it, even if the service supplied all that it can."""
        drawing = [column for column in self.omitted if column.default_code.draws and not column.supplied_time]
        return len(drawing) > len(self.suppliable_ids) or self.computes_rising_values

    @cached_property
    def with_times(self) -> "Statement":
        return self._supplying(self.suppliable_times)

    @cached_property
    def with_ids_and_times(self) -> "Statement":
        return self._supplying(self.suppliable_ids + self.suppliable_times)

    @cached_property
    def has_fresh_default(self) -> bool:
        return any(column.is_fresh and column not in self.supplied for column in self.omitted)

    # What its writes can notice of each other.

    @cached_property
    def without_row_keys(self) -> "Statement":
        return replace(self, has_row_keys=False)

    @cached_property
    def key_positions(self) -> Positions | None:
        """The values that tell its rows from others. It is empty if every row is new, and None if nothing tells."""
        if self.failure or not self.has_row_keys or self.verb == "call" or self._may_touch_other_rows:
            return None
        given = range(len(self.columns) - len(self.supplied)) if self.verb == "insert" else self.matched
        positions = {self.columns[at].name: at for at in given}
        usable = positions.keys() - self.altered
        for index in self.table.unique:
            is_target = self.verb != "upsert" or set(index.columns) == set(self.conflict_target)
            if index.is_plain and is_target and usable.issuperset(index.columns):
                return tuple(positions[name] for name in index.columns)
        if (target := self.defined_target) and target.equates_columns and usable.issuperset(target.built_on):
            return tuple(positions[name] for name in target.built_on)
        if self.verb == "insert":
            return ()
        if self.verb == "upsert" or not usable:
            return None
        return tuple(positions[name] for name in sorted(usable))

    @cached_property
    def finds_one_row(self) -> bool:
        return any(index.is_plain and set(self._key_columns).issuperset(index.columns) for index in self.table.unique)

    @cached_property
    def altered(self) -> frozenset[str]:
        """The columns that it sets in a row which exists, and those that may end with another value than was sent."""
        if self.verb == "delete":
            return frozenset()
        on_insert, on_update = (self.table.computed.get(verb, frozenset()) for verb in _INSERT_AND_UPDATE)
        if self.verb == "insert":
            return on_insert
        altered = on_update.union(self.columns[at].name for at in self.rules)
        may_insert = self.verb == "upsert" or not altered.isdisjoint(self.table.partition_columns)
        return altered | on_insert if may_insert else altered

    @cached_property
    def removes_keys(self) -> bool:
        """Whether it may take away a key that other rows refer to."""
        if self.verb == "delete" or self.table.is_indirect:
            return bool(self.table.descendants)
        return self.verb != "insert" and not self.altered.isdisjoint(self.table.referenced)

    @property
    def contended_indexes(self) -> list[str]:
        return [index.name for index in self.table.unique if self._contends_in(index)]

    @cached_property
    def effects(self) -> Effects:
        table, code, nothing = self.table, self.code, frozenset[object]()
        creates = self.inserts or table.is_indirect
        refers = creates or not self.altered.isdisjoint(table.referencing)
        needed_by_cascades = table.needed_by_cascades if self.removes_keys else nothing
        has_supplied_ids = set(self.supplied).issuperset(self.suppliable_ids)
        return Effects(
            tables=table.families,
            keyed_by=None if self.key_positions is None else (table.name, self._key_columns),
            contends_on_unique=bool(self.contended_indexes),
            draws_in_order=self.draws_other_values or not has_supplied_ids,
            creates_keys=table.families if creates else nothing,
            needs_keys=(table.ancestors if refers else nothing) | needed_by_cascades,
            cascades_to=table.descendants if self.removes_keys else nothing,
            code_reads=code.reads,
            code_writes=code.writes,
            unbounded=code.unbounded,
        )

    @cached_property
    def commutes(self) -> bool:
        """Whether its writes to different rows may run in any order."""
        return must_follow(self.effects, self.effects) is None

    # How they may be run.

    @cached_property
    def in_shared_transaction(self) -> "Statement":
        """A stamp is the time at which its transaction began. Alone, that is a moment before the row is reached.

        A batch may reach a row long after it began, when another session has given the row a later time. So its
        statements raise an error at such a row, and that write gets a transaction of its own.
        """
        return replace(self, guards_stamps=True) if self.code.stamps and self.sets_columns else self

    @cached_property
    def sees_settings(self) -> bool:
        """Other statements need not carry their writes' settings."""
        return self.code.reads_settings or self.code.need.packing > Packing.SET_STATEMENT

    @cached_property
    def picks_partition(self) -> bool:
        """Whether the server can tell from a write's values that it concerns only some of the partitions."""
        return self.table.partitions > 0 and (
            self.inserts or not self._compared.isdisjoint(self.table.partition_columns)
        )

    @cached_property
    def is_plain(self) -> bool:
        """It runs no function and scans no table, so it is sure to be quick."""
        defaults = [each.default_code for each in self.omitted if not (each.supplied_time or each.is_fresh)]
        if any(each.calls_functions or each.has_triggers for each in [*self._code_beside_defaults, *defaults]):
            return False
        return self.is_simple and not self.removes_keys and (self.inserts or self.finds_one_row)

    @property
    def is_simple(self) -> bool:
        return self.shares_statements

    @property
    def may_scan(self) -> bool:
        """Whether many writes could share one scan of the table, where no index serves."""
        return bool(self.search) and self.shares_statements

    @cached_property
    def has_one_plan(self) -> bool:
        """The same plan suits all values: it needs no search, or only one by a unique key in a single table."""
        return self.inserts or (self.is_plain and not self.table.partitions)

    @cached_property
    def need(self) -> Need:
        if self.code.need.packing == Packing.TRANSACTION_EACH:
            return self.code.need
        if why := self._why_times_could_show() or self._why_ids_could_run_out():
            return Need(Packing.TRANSACTION_EACH, *why)
        if self.code.need.packing == Packing.SET_STATEMENT and (why := self._why_rows_cannot_share_a_statement()):
            return Need(Packing.STATEMENT_EACH, *why)
        return self.code.need

    @cached_property
    def shares_statements(self) -> bool:
        return self.need.packing == Packing.SET_STATEMENT

    def needs_own_transaction(self, default_is_strict: bool) -> bool:
        """Shared transactions are READ COMMITTED. Where the database's default is stricter, code could tell."""
        return self.need.packing == Packing.TRANSACTION_EACH or (default_is_strict and self.sees_settings)

    def _why_rows_cannot_share_a_statement(self) -> tuple[str, Remedy] | None:
        if self.failure or not self.columns:
            return "it has no values to put in an array", Remedy.NONE
        if self.verb == "insert":
            return None
        if self.key_positions is None:
            return "no key tells which rows its writes touch", Remedy.USE_KEY
        if self.removes_keys and not (self.verb == "delete" and self.table.deletes_commute):
            return "one write's cascade could change what another finds", Remedy.NONE
        if self.verb == "upsert":
            # A deferrable index is checked only when the statement ends, by when a later row may have made way.
            deferrable = [index.name for index in self.table.unique if index.deferrable]
            return (f"the unique index {deferrable[0]} is deferrable", Remedy.NONE) if deferrable else None
        # UPDATE … FROM takes rows in any order, and a unique index is checked after each.
        if self.code.draws:
            return "its code draws values that must rise in order", Remedy.MOVE_OUT
        changed = [index.name for index in self.table.unique if not self.altered.isdisjoint(index.columns)]
        return (f"it changes a column of the unique index {changed[0]}", Remedy.USE_KEY) if changed else None

    def _also_runs(self, verb: Verb) -> bool:
        """A row that moves to another partition is deleted from one and inserted into the other."""
        if self.verb == "upsert":
            return verb in ("insert", "update")
        return self.verb == "update" and not self.altered.isdisjoint(self.table.partition_columns)

    @cached_property
    def _code_beside_defaults(self) -> list[Closure]:
        own = [code for verb, code in self.table.code.items() if verb == self.verb or self._also_runs(verb)]
        return [*own, self.table.cascade_code] if self.removes_keys else own

    @property
    def _may_touch_other_rows(self) -> bool:
        code = self.code
        return self.table.is_indirect or code.unbounded or not self.table.families.isdisjoint(code.reads | code.writes)

    def _why_times_could_show(self) -> tuple[str, Remedy] | None:
        """In a shared transaction all stamps are equal, and supplied times come just before them."""
        table, stamps, supplied = self.table, self.code.stamps, [column.name for column in self.suppliable_times]
        if (stamps or supplied) and table.all_code.reads_running_clock:
            return (
                f"{min([*stamps, *supplied])} gets the transaction's time, beside a time that moves",
                Remedy.ONE_CLOCK,
            )
        if not stamps:
            return None
        if self.code.need.packing == Packing.STATEMENT_EACH:
            return f"a trigger stamps its rows, and {self.code.need.reason}", Remedy.SEND_TIME
        if supplied and table.code["insert"].stamps:
            return f"a trigger stamps a new row, and its {supplied[0]} defaults to the same time", Remedy.ONE_CLOCK
        if compared := stamps & table.constrained or stamps.union(supplied).intersection(self.shape.newer_by):
            return f"a trigger stamps its rows, and the time in {min(compared)} is compared", Remedy.SEND_TIME
        return None

    def _why_ids_could_run_out(self) -> tuple[str, Remedy] | None:
        """The service checks for room only where it may draw. Elsewhere a batch that rolled back could use it all."""
        if short := [each.name for each in self.omitted if each.is_short_of_values and each not in self.suppliable_ids]:
            return (
                f"the sequence of {short[0]} is short, and the service cannot tell what is left",
                Remedy.GRANT_DRAWING,
            )
        return None

    @cached_property
    def _compared(self) -> frozenset[str]:
        return frozenset(self.columns[at].name for at in self.matched)

    @cached_property
    def _key_columns(self) -> tuple[str, ...]:
        return tuple(self.columns[at].name for at in self.key_positions or ())

    def _contends_in(self, index: UniqueIndex) -> bool:
        """Whether two rows with different row keys could want, or free, the same entry in the index."""
        if index.is_plain and self._key_columns and set(index.columns).issuperset(self._key_columns):
            return False
        if self.verb == "delete" or not self.altered.isdisjoint(index.columns):
            return True
        is_always_new = index.is_plain and any(each.is_fresh and each.name in index.columns for each in self.omitted)
        return self.inserts and not is_always_new

    def _supplying(self, columns: tuple[Column, ...]) -> "Statement":
        return replace(self, columns=self.columns + columns, supplied=columns) if columns else self


def remembered(function: Function) -> Function:
    """Keeps a function's results for as long as the statement that is its first argument lives."""

    @wraps(function)
    def with_memory(statement: Statement, *others: Hashable) -> Any:
        try:
            return statement.memory[function, others]
        except KeyError:
            return statement.memory.setdefault((function, others), function(statement, *others))

    return cast(Function, with_memory)
