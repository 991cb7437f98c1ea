"""The text of the loop that merges. For `update t set n = n + $1 where id = $2`, with a check, it is in short:

    for each row that some write has the key of, locked:
        declare n := the row's n
        for each of those writes, in order:
            n := n + its amount
            fail unless the check holds
        update the row

Each column is a variable of its own type, in a block that is labelled as the table is. So the statement's expressions,
and the table's checks, run as they are written, and each assignment rounds and fails as storing would. An upsert first
runs the first write for each key as it stands, after which the row exists. Each later write fills a block labelled
`excluded`, and tests that too.

Values arrive as text, and are given the types that psycopg would have bound. Writes whose types differ get a branch
each. It may fail where no write would have, since the batch is then taken in order.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

from pgsluice.wire.names import quote_identifier as quoted
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.forms.recipes import Recipe, key_of_update, only_stored
from pgsluice_writer.forms.sql import stamp_guard
from pgsluice_writer.query.text import names_in, with_own_parameters
from pgsluice_writer.statement.statement import Statement

SETTING = "pgsluice.merge_"
"""A DO block takes no parameters, so its arrays, and its count of writes that found no row, are in such settings."""
# Even a wide index of such values stays below a B-tree's 2,704 bytes an entry. A longer one is stored, to find out.
MAX_INDEXED_BYTES = 80


def merge_sql(statement: Statement, recipes: Sequence[Recipe]) -> bytes:
    body = _Loop(statement, recipes).text()
    tag = "$merge$"
    while tag[:-1] in body:
        tag = f"{tag[:-1]}_$"
    return f"do {tag}\n{body}\n{tag}".encode()


class _Loop:
    """Every variable of its own starts with `pgsluice_`, which leaves all other names to the table's columns."""

    def __init__(self, statement: Statement, recipes: Sequence[Recipe]) -> None:
        self._statement, self._table, self._recipes = statement, statement.table, recipes
        self._alias, self._assigned = recipes[0].alias, list(recipes[0].assigned)
        self._key = list(statement.conflict_target if statement.inserts else key_of_update(statement))
        self._checks = [each for each in self._table.checks if not statement.updated.isdisjoint(each.columns)]
        texts = [text for each in recipes for text in (each.condition, *each.assigned.values())]
        used = names_in(" ".join(texts)).union(self._assigned, *(each.columns for each in self._checks))
        self._read = [name for name in self._table.columns if name in used]

    def text(self) -> str:
        return f"""#variable_conflict use_column
            <<pgsluice>> declare
                {self._declarations()}
            begin
                for pgsluice_at in 1 .. pgsluice_count loop {self._for_each_signature(self._noting_key)} end loop;
                {self._first_upserts() if self._statement.inserts else ""}
                for pgsluice_row in {self._locking()} loop {self._merging()} end loop;
                {self._ending()}
            end"""

    def _declarations(self) -> str:
        values = range(len(self._statement.columns))
        return " ".join(
            [
                *(f"pgsluice_values{at} text[] := current_setting('{SETTING}{at}');" for at in values),
                f"pgsluice_signatures int[] := current_setting('{SETTING}signatures');",
                "pgsluice_count int := cardinality(pgsluice_signatures);",
                "pgsluice_has_run bool[] := array_fill(false, array[pgsluice_count]);",
                *(f"pgsluice_keys{at} {self._table.columns[name].type_sql}[];" for at, name in enumerate(self._key)),
                "pgsluice_at int; pgsluice_row record; pgsluice_place tid; pgsluice_is_changed bool;",
            ]
        )

    def _for_each_signature(self, text_for: Callable[[Recipe], str], converts_all: bool = False) -> str:
        """The text may use $1, $2 and so on, for the write at `pgsluice_at`."""
        branches = [_with_values(recipe, text_for(recipe), converts_all) for recipe in self._recipes]
        if len(branches) == 1:
            return branches[0]
        cases = (f"pgsluice_signatures[pgsluice_at] = {at} then {branch}" for at, branch in enumerate(branches))
        return f"if {' elsif '.join(cases)} end if;"

    def _noting_key(self, recipe: Recipe) -> str:
        if not self._statement.inserts:
            positions = key_of_update(self._statement).values()
            return " ".join(f"pgsluice_keys{at}[pgsluice_at] := ${own + 1};" for at, own in enumerate(positions))
        stored = {f"pgsluice_key{at}": (name, recipe.proposed[name]) for at, name in enumerate(self._key)}
        noted = " ".join(f"pgsluice_keys{at}[pgsluice_at] := pgsluice_key{at};" for at in range(len(self._key)))
        return f"declare {self._variables(stored)} begin {noted} end;"

    def _groups(self) -> str:
        """A key with NULL in it is equal to no other. A subquery hides the count, so the planner looks keys up."""
        arrays = ", ".join(f"(select pgsluice.pgsluice_keys{at})" for at in range(len(self._key)))
        keys = ", ".join(f"k{at}" for at in range(len(self._key)))
        return f"""(select {keys}, array_agg(at::int order by at) as writes
                    from unnest({arrays}) with ordinality keyed({keys}, at)
                    group by {keys}, case when num_nulls({keys}) > 0 then at end) pgsluice_group"""

    def _first_upserts(self) -> str:
        running = self._for_each_signature(lambda recipe: f"{recipe.statement};", converts_all=True)
        return f"""for pgsluice_at in select writes[1] from {self._groups()} order by 1 loop
                       {running} pgsluice_has_run[pgsluice_at] := true;
                   end loop;"""

    def _locking(self) -> str:
        columns = [f"t.{quoted(name)} as c{at}" for at, name in enumerate(self._read)]
        columns += [f"t.{quoted(name)} as k{at}" for at, name in enumerate(self._key)]
        columns += [stamp_guard() + " as is_older"] if self._statement.guards_stamps else []
        equal = " and ".join(f"t.{quoted(name)} = pgsluice_group.k{at}" for at, name in enumerate(self._key))
        is_upsert = self._statement.inserts
        return f"""select pgsluice_group.writes{"[2:]" if is_upsert else ""} as writes, t.ctid as place,
                       t.tableoid as relation, {", ".join(columns)}
                   from {self._groups()} join {self._table.name.sql} t on {equal}
                   {"where cardinality(pgsluice_group.writes) > 1" if is_upsert else ""} for no key update of t"""

    def _merging(self) -> str:
        held = {quoted(name): (name, f"pgsluice_row.c{at}") for at, name in enumerate(self._read)}
        indexed = (quoted(name) for name in self._assigned if self._table.columns[name].indexed)
        is_long = " or ".join(f"pg_column_size({name}) > {MAX_INDEXED_BYTES}" for name in indexed)
        return f"""<<{self._alias}>> declare {self._variables(held)} begin
                       pgsluice_place := pgsluice_row.place; pgsluice_is_changed := false;
                       foreach pgsluice_at in array pgsluice_row.writes loop
                           {self._for_each_signature(self._applying, converts_all=True)}
                           {is_long and f"if pgsluice_is_changed and ({is_long}) then {self._storing()} end if;"}
                       end loop;
                       if pgsluice_is_changed then {self._storing()} end if;
                   end;"""

    def _applying(self, recipe: Recipe) -> str:
        """All of a SET's expressions see the row as it was."""
        fresh = {f"pgsluice_new{at}": (name, recipe.assigned[name]) for at, name in enumerate(self._assigned)}
        assigning = " ".join(f"{self._alias}.{quoted(name)} := {variable};" for variable, (name, _) in fresh.items())
        noting = "" if self._statement.inserts else "pgsluice_has_run[pgsluice_at] := true;"
        changing = f"declare {self._variables(fresh)} begin {assigning} pgsluice_is_changed := true; {noting} end;"
        if recipe.condition:
            changing = f"if ({recipe.condition}) then {changing} end if;"
        if self._statement.inserts:
            changing = self._proposing(recipe, changing)
        tests = self._tests(self._assigned)
        return f"{changing} {tests and f'if pgsluice_is_changed then {tests} end if;'}"

    def _proposing(self, recipe: Recipe, then: str) -> str:
        varying = [name for name in recipe.proposed if name not in self._key]
        checked = {
            name for each in self._table.checks if not set(varying).isdisjoint(each.columns) for name in each.columns
        }
        names = sorted(checked.union(recipe.proposed, self._statement.read_from_proposed))
        proposed = {quoted(name): (name, recipe.proposed.get(name, "null")) for name in names}
        return f"""<<excluded>> declare {self._variables(proposed)} begin
                       {self._tests(varying)} pgsluice_has_run[pgsluice_at] := true; {then}
                   end;"""

    def _tests(self, changed: Collection[str]) -> str:
        """Of the variables in the innermost block, which the checks name without any label."""
        checks = (each for each in self._table.checks if not set(changed).isdisjoint(each.columns))
        failures = [f"not ({self._table.definitions[each.oid]})" for each in checks]
        failures += [f"num_nulls({quoted(name)}) = 1" for name in changed if self._table.columns[name].not_null]
        return f"if {' or '.join(failures)} then raise check_violation; end if;" if failures else ""

    def _storing(self) -> str:
        assignments = ", ".join(f"{quoted(name)} = {self._alias}.{quoted(name)}" for name in self._assigned)
        where = ["pgsluice_own.ctid = pgsluice.pgsluice_place"]
        if self._table.partitions:
            where += ["pgsluice_own.tableoid = pgsluice_row.relation"]
            where += [f"pgsluice_own.{quoted(name)} = pgsluice_row.k{at}" for at, name in enumerate(self._key)]
        return f"""update {self._table.name.sql} pgsluice_own set {assignments} where {" and ".join(where)}
                   returning pgsluice_own.ctid into strict pgsluice_place; pgsluice_is_changed := false;"""

    def _ending(self) -> str:
        """Alone, a write fails for a value that cannot be stored even if it finds no row. An upsert has one."""
        stored = {f"pgsluice_new{at}": (column, f"${at + 1}") for at, column in only_stored(self._statement).items()}
        converting = " ".join(
            f"{name} {self._type_of(column)} := {value};" for name, (column, value) in stored.items() if column.number
        )
        missed = self._for_each_signature(lambda _: f"declare {converting} begin end;", converts_all=True)
        unrun = "array_positions(pgsluice_has_run, false)"
        return f"""foreach pgsluice_at in array {unrun} loop
                       {"raise no_data_found;" if self._statement.inserts else missed}
                   end loop;
                   perform set_config('{SETTING}missed', cardinality({unrun})::text, true);"""

    def _variables(self, variables: Mapping[str, tuple[str, str]]) -> str:
        """Each has the type of a column, and a first value."""
        columns = self._table.columns
        return " ".join(
            f"{name} {self._type_of(columns[column])} := ({value});" for name, (column, value) in variables.items()
        )

    def _type_of(self, column: Column) -> str:
        [name] = [name for name, each in self._table.columns.items() if each.number == column.number]
        return f"{self._table.name.sql}.{quoted(name)}%type"


def _with_values(recipe: Recipe, text: str, converts_all: bool) -> str:
    """Alone, every value is read, even one that the statement turns out not to need."""
    used = set(range(len(recipe.types)) if converts_all else ())

    def variable(at: int) -> str:
        used.add(at)
        return f"pgsluice_value{at}"

    text = with_own_parameters(text, variable)
    values = (
        f"pgsluice_value{at} {recipe.types[at]} := pgsluice_values{at}[pgsluice_at]::{recipe.types[at]};"
        for at in sorted(used)
    )
    return f"declare {' '.join(values)} begin {text} end;"
