"""The meaning of promise 3: each write run at once, by itself, as one parameterised statement.

It shares no code with the product.
"""

from contextlib import contextmanager

import psycopg
from psycopg.types.json import Jsonb

# The SQL of each column rule, by the name of its class.
RULES = {"Add": "coalesce({old}, 0) + {new}"}


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def qualified(table):
    return ".".join(map(quoted, table.split(".") if isinstance(table, str) else table))


class Alone:
    """Has the producer's methods. `failures` maps a write's number, counted from 1, to its error."""

    def __init__(self, connection):
        self.cursor, self.failures, self.count = psycopg.RawCursor(connection), {}, 0
        self._atomic = False

    def insert(self, table, row, on_conflict=None):
        return self._insert(table, row, "on conflict do nothing" if on_conflict else "")

    def upsert(self, table, row, key=None, if_newer=None):
        key = self._key(table, key)
        changes = ", ".join(_change(name, row[name], f"excluded.{quoted(name)}") for name in row if name not in key)
        if changes and if_newer:
            changes += " where x.{0} is null or x.{0} < excluded.{0}".format(quoted(if_newer))
        return self._insert(table, row, _on_conflict(key, changes))

    def update(self, table, values, where):
        changes = ", ".join(_change(name, values[name], f"${at}") for at, name in enumerate(values, 1))
        return self._where(f"update {qualified(table)} as x set {changes}", values, where)

    def delete(self, table, where):
        return self._where(f"delete from {qualified(table)}", {}, where)

    def increment(self, table, amounts, where, create=False):
        names = list(map(quoted, amounts))
        if create:
            changes = ", ".join(f"{name} = coalesce(x.{name}, 0) + excluded.{name}" for name in names)
            return self._insert(table, amounts | where, _on_conflict(where, changes))
        changes = ", ".join(f"{name} = coalesce({name}, 0) + ${at}" for at, name in enumerate(names, 1))
        return self._where(f"update {qualified(table)} set {changes}", amounts, where)

    def insert_many(self, table, rows, on_conflict=None):
        for row in rows:
            self.insert(table, row, on_conflict)

    def upsert_many(self, table, rows, key=None, if_newer=None):
        key = self._key(table, key)
        for row in rows:
            self.upsert(table, row, key, if_newer)

    def update_many(self, table, rows, key=None):
        key = self._key(table, key)
        for row in rows:
            self.update(table, {n: v for n, v in row.items() if n not in key}, {n: row[n] for n in key})

    def delete_many(self, table, keys):
        for where in keys:
            self.delete(table, where)

    def call(self, function, args=()):
        self._run(f"select {qualified(function)}({', '.join(f'${n + 1}' for n in range(len(args)))})", args)

    @contextmanager
    def buffered(self):
        yield self

    @contextmanager
    def transaction(self):
        """A failure is recorded under the number of the first write. The rest are still counted."""
        first, self._atomic, self._error = self.count + 1, True, None
        try:
            with self.cursor.connection.transaction():
                yield self
                if self._error:
                    raise self._error
        except (psycopg.Error, UnicodeError) as error:
            self.failures[first] = error
        finally:
            self._atomic = False

    def _insert(self, table, row, conflict):
        marks = ", ".join(f"${at + 1}" for at in range(len(row)))
        values = f"({', '.join(map(quoted, row))}) values ({marks})" if row else "default values"
        returning = "returning *" if self._atomic else ""
        return self._run(f"insert into {qualified(table)} as x {values} {conflict} {returning}", row.values())

    def _where(self, statement, values, where):
        bound, tests = list(values.values()), []
        for name, value in where.items():
            bound += [] if value is None else [value]
            tests.append(f"{quoted(name)} is null" if value is None else f"{quoted(name)} = ${len(bound)}")
        self._run(f"{statement} where {' and '.join(tests)}", bound)

    def _key(self, table, key):
        if key:
            return [key] if isinstance(key, str) else list(key)
        query = """select attname from pg_constraint join pg_attribute on attrelid = conrelid and attnum = any(conkey)
                   where conrelid = $1::regclass and contype = 'p'"""
        if self._atomic and self._error:
            return []
        return [name for (name,) in self.cursor.execute(query, [qualified(table)])]

    def _run(self, statement, values):
        self.count += 1
        values = [value.value if type(value).__name__ in RULES else value for value in values]
        if self._atomic and self._error:
            return _Anything()
        try:
            self.cursor.execute(statement, [Jsonb(v) if isinstance(v, dict) else v for v in values], prepare=False)
        except (psycopg.Error, UnicodeError) as error:
            if self._atomic:
                self._error = error
            else:
                self.failures[self.count] = error
            return _Anything()
        row = self.cursor.fetchone() if self.cursor.description else None
        return row and {column.name: value for column, value in zip(self.cursor.description, row, strict=True)}


class _Anything:
    def __getitem__(self, _):
        return None


def _change(name, value, new):
    expression = RULES.get(type(value).__name__, "{new}")
    return f"{quoted(name)} = {expression.format(old=f'x.{quoted(name)}', new=new)}"


def _on_conflict(key, changes):
    return f"on conflict ({', '.join(map(quoted, key))}) do {f'update set {changes}' if changes else 'nothing'}"
