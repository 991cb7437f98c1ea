"""The meaning of promise 3: each write run at once, by itself, as one parameterised statement.

It shares no code with the product.
"""

import re
from contextlib import contextmanager

import psycopg
from psycopg.types.json import Jsonb

# The SQL of each column rule, by the name of its class.
RULES = {
    "Add": "coalesce({old}, 0) + {new}",
    "Greatest": "greatest({old}, {new})",
    "Least": "least({old}, {new})",
    "Merge": "coalesce({old}, '{{}}') || {new}",
    "OnInsert": None,
}
_COMPARED_AS = """select case when atttypid = 'bpchar'::regtype then 'bpchar' when typcategory = 'S' then 'text'
                      else format_type(atttypid, atttypmod) end
                  from pg_attribute join pg_type t on t.oid = atttypid where attrelid = $1::regclass and attname = $2"""
_UNIQUE_INDEXES = """select indexrelid::regclass::text, pg_get_indexdef(indexrelid),
                         array(select attname::text from pg_attribute where attrelid = indrelid)
                     from pg_index where indrelid = to_regclass($1) and indisunique"""


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def qualified(table):
    return ".".join(map(quoted, table.split(".") if isinstance(table, str) else table))


class Alone:
    """Has the producer's methods. Writes are numbered from 1.

    `failures` has each error by its write's number, and `returned` the rows of each write that asked for some.
    """

    def __init__(self, connection):
        self.cursor, self.failures, self.returned, self.count = psycopg.RawCursor(connection), {}, {}, 0
        self._atomic, self._is_stopped, self._settings = False, False, {}

    def with_settings(self, settings):
        """Unlike a producer's, these hold until the next call."""
        for name, value in (dict.fromkeys(self._settings) | settings).items():
            self.cursor.execute("select set_config($1, $2, false)", [name, value])
        self._settings = settings
        return self

    def insert(self, table, row, on_conflict=None, **wishes):
        return self._insert(table, row, "on conflict do nothing" if on_conflict else "", **wishes)

    def upsert(self, table, row, key=None, if_newer=None, skip_unchanged=False, **wishes):
        key, target = self._target(table, key)
        proposed = {name: f"excluded.{quoted(name)}" for name in row}
        values = {name: value for name, value in row.items() if name not in key}
        changes, tests = self._changes(table, values, proposed, if_newer, skip_unchanged)
        action = f"update set {changes} where {' and '.join(tests) or 'true'}" if changes else "nothing"
        return self._insert(table, row, f"on conflict {target} do {action}", **wishes)

    def update(self, table, values, where, if_newer=None, skip_unchanged=False, **wishes):
        parameters = {name: f"${at}" for at, name in enumerate(values, 1)}
        changes, tests = self._changes(table, values, parameters, if_newer, skip_unchanged)
        return self._where(f"update {qualified(table)} as x set {changes}", values, where, tests, **wishes)

    def delete(self, table, where, **wishes):
        return self._where(f"delete from {qualified(table)}", {}, where, **wishes)

    def increment(self, table, amounts, where, create=False, **wishes):
        names = list(map(quoted, amounts))
        if create:
            changes = ", ".join(f"{name} = coalesce(x.{name}, 0) + excluded.{name}" for name in names)
            conflict = f"on conflict {self._target(table, list(where))[1]} do update set {changes}"
            return self._insert(table, amounts | where, conflict, **wishes)
        changes = ", ".join(f"{name} = coalesce({name}, 0) + ${at}" for at, name in enumerate(names, 1))
        return self._where(f"update {qualified(table)} set {changes}", amounts, where, **wishes)

    def insert_many(self, table, rows, on_conflict=None):
        for row in rows:
            self.insert(table, row, on_conflict)

    def upsert_many(self, table, rows, key=None, if_newer=None, **options):
        key = key or self._key(table, None)
        for row in rows:
            self.upsert(table, row, key, if_newer, **options)

    def update_many(self, table, rows, key=None, **options):
        key = self._key(table, key)
        for row in rows:
            self.update(table, {n: v for n, v in row.items() if n not in key}, {n: row[n] for n in key}, **options)

    def delete_many(self, table, keys):
        for where in keys:
            self.delete(table, where)

    def execute(self, query, params=None, guard=False):
        """psycopg's own cursor takes the placeholders."""
        returning = ["*"] if re.search(r"returning[^()]*(\([^()]*\)[^()]*)*$", query) else ()
        return self._run(query, params, guard=guard, returning=returning, is_raw=False)

    def execute_many(self, query, rows):
        for params in rows:
            self._run(query, params, is_raw=False)

    def call(self, function, args=()):
        self._run(f"select {qualified(function)}({', '.join(f'${n + 1}' for n in range(len(args)))})", args)

    @contextmanager
    def buffered(self):
        yield self

    @contextmanager
    def transaction(self):
        """A failure is recorded under the number of the first write. The rest are still counted."""
        first, self._atomic, self._error = self.count + 1, True, None
        self._first = first
        try:
            with self.cursor.connection.transaction():
                yield self
                if self._error:
                    raise self._error
        except (psycopg.Error, UnicodeError) as error:
            self.failures[first] = error
            self.returned.pop(first, None)
        finally:
            self._atomic = self._is_stopped = False

    def _insert(self, table, row, conflict, **wishes):
        marks = ", ".join(f"${at + 1}" for at in range(len(row)))
        values = f"({', '.join(map(quoted, row))}) values ({marks})" if row else "default values"
        statement = f"insert into {qualified(table)} as x {values} {conflict}"
        return self._run(statement, row.values(), gives_row=self._atomic, **wishes)

    def _where(self, statement, values, where, conditions=(), **wishes):
        bound, tests = list(values.values()), []
        for name, value in where.items():
            bound += [] if value is None else [value]
            tests.append(f"{quoted(name)} is null" if value is None else f"{quoted(name)} = ${len(bound)}")
        self._run(f"{statement} where {' and '.join([*tests, *conditions])}", bound, **wishes)

    def _changes(self, table, values, new, if_newer, skip_unchanged):
        """The SET list, and the conditions. `new` has the SQL for each value."""
        rules = {name: RULES.get(type(value).__name__, "{new}") for name, value in values.items()}
        results = {name: rule.format(old=f"x.{quoted(name)}", new=new[name]) for name, rule in rules.items() if rule}
        tests = []
        if stamps := [if_newer] if isinstance(if_newer, str) else if_newer:
            olds = [f"x.{quoted(name)}" for name in stamps]
            news = [new.get(name, f"excluded.{quoted(name)}") for name in stamps]
            tests.append(f"({olds[0]} is null or ({', '.join(olds)}) < ({', '.join(news)}))")
        if skip_unchanged:
            types = {name: (self._ask(_COMPARED_AS, qualified(table), name) or [["text"]])[0][0] for name in results}
            differs = [f"x.{quoted(n)}::text is distinct from ({results[n]})::{types[n]}::text" for n in results]
            tests.append(f"({' or '.join(differs)})")
        return ", ".join(f"{quoted(name)} = {result}" for name, result in results.items()), tests

    def _key(self, table, key):
        if key:
            return [key] if isinstance(key, str) else list(key)
        query = """select attname from pg_constraint join pg_attribute on attrelid = conrelid and attnum = any(conkey)
                   where conrelid = $1::regclass and contype = 'p'"""
        return [name for (name,) in self._ask(query, qualified(table))]

    def _target(self, table, key):
        """The key's columns, and what ON CONFLICT is to say."""
        name = getattr(key, "name", None)
        columns, found = None if name else self._key(table, key), []
        for index, definition, names in self._ask(_UNIQUE_INDEXES, qualified(table)) if key else ():
            target = definition.partition(" USING btree ")[2]
            built_on = set(re.findall(r"\w+", target.partition(" WHERE ")[0])) & set(names)
            if index == name or built_on == set(columns or ()):
                found.append((built_on, target))
        return found[0] if len(found) == 1 else (columns or [], f"({', '.join(map(quoted, columns or []))})")

    def _ask(self, query, *values):
        return [] if self._atomic and self._error else self.cursor.execute(query, values).fetchall()

    def _run(self, statement, values, gives_row=False, guard=False, returning=(), is_raw=True):
        self.count += 1
        receipt = self._first if self._atomic else self.count
        cursor = self.cursor if is_raw else psycopg.Cursor(self.cursor.connection)
        if is_raw:
            values = [value.value if type(value).__name__ in RULES else value for value in values]
            values = [Jsonb(value) if isinstance(value, dict) else value for value in values]
        if returning:
            self.returned.setdefault(receipt, [])
        if self._atomic and (self._error or self._is_stopped):
            return _Anything()
        statement += " returning *" if is_raw and (gives_row or returning) else ""
        try:
            cursor.execute(statement, values, prepare=False)
        except (psycopg.Error, UnicodeError) as error:
            if self._atomic:
                self._error = error
            else:
                self.failures[self.count] = error
                self.returned.pop(receipt, None)
            return _Anything()
        self._is_stopped = guard and not cursor.rowcount
        names = [column.name for column in cursor.description or ()]
        rows = [dict(zip(names, row, strict=True)) for row in (cursor.fetchall() if names else ())]
        if returning:
            self.returned[receipt] += [{name: row[name] for name in returning} if is_raw else row for row in rows]
        return rows[0] if rows else _Anything() if self._is_stopped else None


class _Anything:
    def __getitem__(self, _):
        return None
