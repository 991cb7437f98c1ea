"""Finds a closure, by following everything that a write can run to everything that it in turn can run. No I/O.

For example, an insert into `sales` fires the trigger `charge`. Its source names the view `catalogue`, whose tree
calls `price_of`, whose source names the table `prices`. So the closure reads `prices`, and a sale must follow an
earlier change of price. None of those pieces can tell one transaction from another, so sales get a statement each.

The walk fails closed. Whatever it cannot read, and any table that it cannot find, may do anything.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from pgsluice.wire.names import Name
from pgsluice.wire.sql.table_names import EVENTS, Change
from pgsluice.wire.text_forms import FIRST_USER_OID
from pgsluice_writer.catalog.builtins import Behaviour, kind_of
from pgsluice_writer.catalog.closure import Closure, Need, Packing, Remedy
from pgsluice_writer.catalog.facts import Facts, Meaning, Relation, Routine, Trigger
from pgsluice_writer.catalog.fingerprint import ANY_SCHEMA, Basis
from pgsluice_writer.catalog.graph import MAX_DESCENDANTS
from pgsluice_writer.catalog.reach import reach_of
from pgsluice_writer.catalog.source import Reading, read_source, schemas_in
from pgsluice_writer.catalog.trees import Tree, read_tree
from pgsluice_writer.catalog.triggers import may_see, stamping_of

_READABLE = ("sql", "plpgsql")
# The service's own statements use these.
_OWN_OPERATORS = ("=", "+", "<", "||")


def closure_of(facts: Facts, basis: Basis, start: Callable[["Walk"], None]) -> Closure:
    """`start` tells a walk where to begin. What the closure rests on is added to `basis`."""
    schemas: set[str | None] = {None}
    # A search path that one function sets is in force in all that it calls, wherever the walk met those first.
    while not (walk := Walk(facts, basis, schemas).run(start)).schemas_in_use <= schemas:
        schemas |= walk.schemas_in_use
    return Closure.union(walk.findings)


class Walk:
    def __init__(self, facts: Facts, basis: Basis, schemas: set[str | None]) -> None:
        """`schemas` are where a name with no schema of its own is looked for."""
        self._facts, self._basis, self._schemas = facts, basis, schemas
        self._seen: set[Hashable] = set()
        self._pending: deque[tuple[Callable[[], None], str]] = deque()
        self._origin = ""
        """The trigger, policy or check of the table's own that has led to what is being visited."""
        self._local_tables: set[str] = set()
        """The transition tables and temporary tables that have been met. The catalog does not have these."""
        self.findings: list[Closure] = []
        self.schemas_in_use: set[str | None] = set()
        """The schemas that the code has been seen to put on its search path."""

    def run(self, start: Callable[["Walk"], None]) -> "Walk":
        start(self)
        while self._pending:
            visit, origin = self._pending.popleft()
            with self._by_way_of(origin):
                visit()
        return self

    # Where a walk can begin.

    def own_write(self, relation: Relation, event: str) -> None:
        """A producer's own write. Only here may a trigger prove to compute nothing but its row."""
        is_rewritten = relation.has_rules or relation.kind == "v"
        self._note_indirect(relation)
        for trigger in relation.triggers:
            with self._by_way_of(f"the trigger {trigger.name}"):
                if is_rewritten:
                    self._trigger(trigger)
                elif event in trigger.events:
                    self._own_trigger(trigger, relation, event)
        self._expressions(relation, with_policies=relation.has_active_policies or is_rewritten)

    def cascades_from(self, relation: int) -> None:
        """The cascade's own changes are among a statement's effects. This finds the code that they run."""
        graph = self._facts.graph
        if graph.is_hub(relation):
            self._unbounded(f"over {MAX_DESCENDANTS} tables refer to a table whose keys it may remove", Remedy.NONE)
            return
        self._basis.referred |= graph.members(relation) | graph.descendants(graph.families([relation]))
        for child in graph.swept_by(relation):
            self._once(("cascade", child), partial(self._cascade_to, child))

    def call(self, routine: int) -> None:
        self._once(("routine", routine), lambda: self._routine(routine))

    def expression(self, text: str, where: str, may_read_clock: bool = False) -> None:
        self.tree(read_tree(text), where, may_read_clock)

    def read(self, relation: int) -> None:
        self._use(relation, "a statement")

    def tree(self, tree: Tree, where: str, may_read_clock: bool = False) -> None:
        if unknown := tree.unknown_nodes:
            self._unbounded(f"{where} uses {unknown[0]}, which is not known to be harmless", Remedy.NONE)
        if tree.reads_system_column:
            self._alone(f"{where} reads a system column")
        if tree.reads_clock:
            self._clock(where, may_read_clock)
        if "NOTIFYSTMT" in tree.nodes:
            self._alone(f"{where} uses NOTIFY")
        if "NEXTVALUEEXPR" in tree.nodes:
            self.findings.append(Closure(draws=True))
        for routine in filter(None, map(self._facts.routine, tree.routines)):
            if not (routine.is_compiled and kind_of(routine) == Behaviour.CLOCK):
                self.call(routine.oid)
            else:
                self._clock(where, may_read_clock)
        for oid in tree.relations:
            self._use(oid, where)
        for change in tree.changes:
            assert isinstance(change.table, int)
            self._use(change.table, where, change)
        self._types(tree.types)

    # Relations.

    def _use(self, oid: int, by: str, change: Change | None = None) -> None:
        if oid < FIRST_USER_OID:
            self._alone(f"{by} reads the server's own catalog or statistics")
        elif change:
            self._once((oid, change.event, change.columns), partial(self._write, oid, change, by))
        else:
            self._once(("read", oid), partial(self._read, oid, by))

    def _use_in_any_way(self, oid: int, by: str) -> None:
        for event in EVENTS:
            self._use(oid, by, Change(oid, event))

    def _read(self, oid: int, by: str) -> None:
        if relation := self._relation(oid, by):
            need = Need(Packing.STATEMENT_EACH, f"{by} uses {relation.name}", Remedy.MOVE_OUT)
            self.findings.append(Closure(need, reads=self._facts.graph.families([oid])))
            for each in relation.expressions:
                if each.kind in ("view", "policy"):
                    self.expression(each.tree, f"the {each.kind} {each.name}")
            self._types(relation.member_types)

    def _write(self, oid: int, change: Change, by: str) -> None:
        if (relation := self._relation(oid, by)) is None:
            return
        graph, reach = self._facts.graph, reach_of(change, relation, self._facts)
        writes = families = graph.families([oid])
        reads = graph.ancestors(families)
        self._basis.referring |= reads
        if reach.may_remove_keys:
            reads, writes = reads | graph.needed_by_cascades(families), writes | graph.descendants(families)
            self.cascades_from(oid)
        elif change.event == "update" and not graph.is_hub(oid):
            self._basis.referred |= graph.members(oid)  # A new foreign key could make it remove one.
        need = Need(Packing.STATEMENT_EACH, f"{by} uses {relation.name}", Remedy.MOVE_OUT)
        self.findings.append(Closure(need, reads, writes))
        for trigger in reach.triggers:
            self._trigger(trigger)
        self._expressions(relation, with_policies=True)
        self._defaults(relation, reach.defaults)

    def _cascade_to(self, oid: int) -> None:
        if relation := self._relation(oid, "a cascade"):
            for trigger in relation.triggers:
                # A row that moves to another partition is inserted there.
                if trigger.events != ["insert"] or relation.partition_columns:
                    self._trigger(trigger)
            self._expressions(relation, with_policies=False)
            self._defaults(relation, self._facts.graph.columns_set_to_default(oid))

    def _defaults(self, relation: Relation, columns: Collection[str]) -> None:
        for attribute in (each for each in relation.attributes if each.column.name in columns):
            self.findings.append(Closure(draws=attribute.is_identity))
            if attribute.default:
                self.expression(attribute.default, f"the default of {relation.name}.{attribute.column.name}")

    def _expressions(self, relation: Relation, with_policies: bool) -> None:
        for each in relation.expressions:
            if each.kind != "policy" or with_policies:
                # A check stores nothing, so it is as right with a batch's time as with any other.
                with self._by_way_of(where := f"the {each.kind} {each.name}"):
                    self.expression(each.tree, where, may_read_clock=each.kind == "check")
        if relation.has_rules:
            self.findings.append(Closure(draws=True))  # A table below it may have an identity column.
        self._types(relation.member_types)

    def _note_indirect(self, relation: Relation) -> None:
        self._note_foreign(relation)
        if relation.kind == "v":
            self._need(Packing.STATEMENT_EACH, f"{relation.name} is a view", Remedy.WRITE_TABLE)
        elif relation.has_rules:
            self._need(Packing.STATEMENT_EACH, f"{relation.name} has rules", Remedy.MOVE_OUT)
        elif self._facts.has_plain_heirs(relation):
            self._need(Packing.STATEMENT_EACH, f"{relation.name} has tables that inherit from it", Remedy.WRITE_TABLE)

    def _note_foreign(self, relation: Relation) -> None:
        if relation.has_foreign_member:
            self._alone(f"{relation.name} is a foreign table, or is made of one", Remedy.WRITE_TABLE)

    def _relation(self, oid: int, by: str) -> Relation | None:
        self._basis.relations |= self._facts.graph.members(oid)
        if relation := self._facts.relation(oid):
            self._note_foreign(relation)
            if relation.kind == "S":  # Any table may draw from it, and a batch draws ahead of its writes.
                self._unbounded(f"{by} reads the sequence {relation.name}", Remedy.MOVE_OUT)
        return relation

    # Triggers.

    def _own_trigger(self, trigger: Trigger, relation: Relation, event: str) -> None:
        routine = self._facts.routine(trigger.routine)
        if routine is None or not trigger.is_before_row:
            self._trigger(trigger)
            return
        self._basis.routines.add(routine.oid)
        stamps, may_fire_once = stamping_of(trigger, routine, relation)
        if stamps and event == "update" and not relation.may_read_versions:
            self._alone(f"{trigger.name} stamps rows, and the service may not select their xmin", Remedy.GRANT_SELECT)
        for other in (each for each in relation.triggers if stamps and each != trigger and event in each.events):
            its_routine = self._facts.routine(other.routine)
            if its_routine is None or may_see(other, its_routine, stamps, fires_later=other.name > trigger.name):
                self._alone(f"the trigger {other.name} may use the time that {trigger.name} sets", Remedy.SEND_TIME)
        notices_each_write = trigger.condition is not None or not may_fire_once
        self.findings.append(Closure(stamps=stamps, has_triggers=True, notices_each_write=notices_each_write))
        if trigger.condition:
            self.expression(trigger.condition, f"the trigger {trigger.name}")
        if not (stamps and routine.is_compiled):
            self._routine(routine.oid, may_read_clock=bool(stamps))

    def _trigger(self, trigger: Trigger) -> None:
        name = f"the trigger {trigger.name}"
        self._local_tables.update(trigger.transition_tables)
        self.findings.append(Closure(has_triggers=True, notices_each_write=True))
        if trigger.deferrable:
            self._alone(f"{name} can be deferred to the end of the transaction")
        else:
            self._need(Packing.STATEMENT_EACH, f"{name} could see the other rows of a statement")
        if trigger.condition:
            self.expression(trigger.condition, name)
        self.call(trigger.routine)

    # Functions.

    def _routine(self, oid: int, may_read_clock: bool = False) -> None:
        if oid >= FIRST_USER_OID:
            self._basis.routines.add(oid)
        if (routine := self._facts.routine(oid)) is None:
            return
        for part in routine.calls:
            self.call(part)
        self.findings.append(Closure(calls_functions=oid >= FIRST_USER_OID or routine.volatility != "i"))
        if routine.volatility == "i" and not routine.is_trigger:
            return  # A function that is declared IMMUTABLE is believed.
        where = f"the function {routine.name}"
        if routine.search_path is not None:
            named = schemas_in(routine.search_path, routine.definer)
            self.schemas_in_use |= {ANY_SCHEMA} if named is None else named
        self._types(routine.types)
        for tree in routine.trees:
            self.expression(tree, where)
        if routine.is_compiled:
            self._compiled(routine, where)
        elif routine.language in _READABLE:
            self._source(routine, read_source(routine.source, routine.language), may_read_clock)
        else:
            self._unreadable(routine, f"{where} is written in {routine.language}")

    def _compiled(self, routine: Routine, where: str) -> None:
        match kind_of(routine):
            case Behaviour.DRAWS:
                self.findings.append(Closure(draws=True))
            case Behaviour.RUNNING_CLOCK:
                self.findings.append(Closure(draws=True, reads_running_clock=True))
            case Behaviour.STATEMENT_CLOCK:
                need = Need(Packing.STATEMENT_EACH, f"{where} reads the statement's time", Remedy.SEND_TIME)
                self.findings.append(Closure(need, draws=True, reads_running_clock=True))
            case Behaviour.READS_SETTING:
                self.findings.append(Closure(reads_settings=True))
            case Behaviour.CLOCK:
                self._alone(f"{where} reads the transaction's time", Remedy.SEND_TIME)
            case Behaviour.SEES_TRANSACTION:
                self._alone(f"{where} may depend on the transaction")
            case Behaviour.LEAVES_STATE:
                self.schemas_in_use.add(ANY_SCHEMA)
                need = Need(Packing.TRANSACTION_EACH, f"{where} changes the session", Remedy.MOVE_OUT)
                self.findings.append(Closure(need, leaves_state=True))
            case Behaviour.UNKNOWN:
                self._unreadable(routine, f"{where} is not known to be harmless")

    def _source(self, routine: Routine, reading: Reading, may_read_clock: bool) -> None:
        where = f"the function {routine.name}"
        if reading.is_unbounded:
            self._unreadable(routine, f"{where} uses {reading.unlisted}")
        elif reading.unlisted:
            if reading.leaves_state:
                self.schemas_in_use.add(ANY_SCHEMA)
            need = Need(Packing.TRANSACTION_EACH, f"{where} uses {reading.unlisted}", Remedy.MOVE_OUT)
            self.findings.append(
                Closure(need, catches_errors=reading.catches_errors, leaves_state=reading.leaves_state)
            )
        self.findings.append(Closure(catches_cancel="query_canceled" in reading.words))
        if reading.reads_clock and not may_read_clock:
            remedy = Remedy.STAMP_APART if routine.is_trigger else Remedy.SEND_TIME
            self._alone(f"{where} reads the transaction's time", remedy)
        self._tables_named(routine, reading)
        words = [Name(schema, word) for schema in self._schemas for word in reading.words | reading.fields]
        for word in sorted([*words, *map(Name._make, reading.qualified)], key=str):
            for meaning in self._meanings(word):
                self._named(meaning, reading, where)
        for hidden in self._facts.hidden_calls:
            # Between two built-in types, any expression might use a cast.
            is_between_built_ins = hidden.operator is None and max(hidden.types) < FIRST_USER_OID
            if is_between_built_ins or any(hidden.operator in each for each in reading.operators if hidden.operator):
                self.call(hidden.routine)

    def _tables_named(self, routine: Routine, reading: Reading) -> None:
        where = f"the function {routine.name}"
        self._local_tables |= reading.temporary_tables
        uses = [*((name, None) for name in reading.tables), *((change.table, change) for change in reading.changes)]
        for name, change in sorted(uses, key=str):
            assert isinstance(name, Name)
            spellings = [name] if name.schema else [Name(schema, name.name) for schema in self._schemas]
            found = [each.oid for word in spellings for each in self._meanings(word) if each.kind == "relation"]
            for oid in found:
                self._use(oid, where, change)
            if name.name in self._local_tables:
                self._need(Packing.STATEMENT_EACH, f"{where} uses {name}")
            elif not found:
                self._unreadable(routine, f"{where} uses the table {name}, which cannot be found", Remedy.NAME_TABLE)

    def _named(self, meaning: Meaning, reading: Reading, by: str) -> None:
        word = meaning.word.name
        if meaning.kind == "type":
            self._types([meaning.oid])
        elif meaning.kind == "relation" and word in reading.maybe_written:
            self._use_in_any_way(meaning.oid, by)
        elif meaning.kind == "relation" and word in reading.maybe_read:
            self._use(meaning.oid, by)
        elif meaning.kind != "relation" and (word in reading.calls or meaning.kind == "row function"):
            routine = self._facts.routine(meaning.oid)
            # The reading has judged the clock already, since it knows where the time goes.
            if routine and not (meaning.oid < FIRST_USER_OID and kind_of(routine) == Behaviour.CLOCK):
                self.call(meaning.oid)

    def _unreadable(self, routine: Routine, reason: str, remedy: Remedy = Remedy.LIST_TABLES) -> None:
        """It may do anything to the session. It may also reach any table, unless the configuration lists them."""
        reaches = self._facts.reaches
        listed = reaches.get(Name(routine.schema, routine.name), reaches.get(Name(None, routine.name)))
        self._unbounded(reason, remedy if listed is None else Remedy.MOVE_OUT, reaches_any_table=listed is None)
        for name in listed or ():
            for meaning in self._meanings(Name(name.schema or ANY_SCHEMA, name.name)):
                if meaning.kind == "relation":
                    self._use_in_any_way(meaning.oid, f"the function {routine.name}")

    def _unbounded(self, reason: str, remedy: Remedy, reaches_any_table: bool = True) -> None:
        need = Need(Packing.TRANSACTION_EACH, reason, remedy)
        self.findings.append(Closure(need, unbounded=reaches_any_table, catches_errors=True, leaves_state=True))

    def _meanings(self, word: Name) -> list[Meaning]:
        self._basis.words.add(word)
        return self._facts.meanings_of(word)

    # Types.

    def _types(self, oids: Collection[int]) -> None:
        for oid in oids:
            if oid >= FIRST_USER_OID or self._facts.hidden_calls:
                self._once(("type", oid), partial(self._type, oid))

    def _type(self, oid: int) -> None:
        for hidden in self._facts.hidden_calls:
            is_rare = oid >= FIRST_USER_OID or max(hidden.types) < FIRST_USER_OID
            if is_rare and oid in hidden.types and (hidden.operator is None or hidden.operator in _OWN_OPERATORS):
                self.call(hidden.routine)
        if oid >= FIRST_USER_OID:
            self._basis.types.add(oid)
            if found := self._facts.type(oid):
                self._types(found.inner_types)
                for tree in found.checks:
                    self.expression(tree, f"the domain {found.name}", may_read_clock=True)

    def _clock(self, where: str, is_allowed: bool) -> None:
        if is_allowed:
            self.findings.append(Closure(checks_clock=True))
        else:
            self._alone(f"{where} reads the transaction's time", Remedy.SEND_TIME)

    def _need(self, packing: Packing, reason: str, remedy: Remedy = Remedy.MOVE_OUT) -> None:
        self.findings.append(Closure(Need(packing, reason, remedy)))

    def _alone(self, reason: str, remedy: Remedy = Remedy.MOVE_OUT) -> None:
        self._need(Packing.TRANSACTION_EACH, reason, remedy)

    def _once(self, key: Hashable, visit: Callable[[], None]) -> None:
        if key not in self._seen:
            self._seen.add(key)
            self._pending.append((visit, self._origin))

    @contextmanager
    def _by_way_of(self, origin: str) -> Iterator[None]:
        """Have the reasons that are found meanwhile name their origin, which is what an operator can change."""
        outer, first = self._origin, len(self.findings)
        self._origin = outer or origin
        yield
        for at, each in enumerate(self.findings[first:], first) if origin and not outer else ():
            if (reason := each.need.reason) and origin not in reason:
                self.findings[at] = replace(each, need=each.need._replace(reason=f"{reason}, by way of {origin}"))
        self._origin = outer
