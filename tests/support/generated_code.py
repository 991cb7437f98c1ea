"""Random code for the differential test, and writes that run it.

A schema is a few fixed tables and a list of *features*, each a piece of DDL that stands by itself. A feature puts a
*part* at a *site*, behind some *links*. For example, the part "add to a shared total" may sit behind an operator and
a view, in a deferred trigger. A schema has few features, since one that the service finds can hide one it misses.

Every table has the same columns, and a column's name says how the twins are compared: see `support.ranks`.

Two rules keep the result of running the writes alone well defined. No statement that fires a trigger changes several
rows, whose order would be the server's choice. And a table's code writes only tables that come after it in the
schema's own order, so that nothing recurses.
"""

from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from support.generated import NO_PARENT, in_bulk

MAIN_TABLES = ("accounts", "profiles", "entries")
COLUMN_TYPES = {"seen": "int", "tx": "bigint", "ticket": "bigint"}
COLUMN_TYPES |= dict.fromkeys(("created_at", "updated_at", "clock"), "timestamptz")
FUNCTIONS = ("first_call", "second_call")
PRODUCERS = 3

RESET_SESSION = "reset app.count; discard temp; select pg_advisory_unlock_all()"
"""A write that runs alone finds nothing that an earlier one left in the session."""


def _table(name, key="int"):
    columns = ", ".join(f"{column} {kind}" for column, kind in COLUMN_TYPES.items())
    return f"create table {name} (id {key} primary key, account int, n int, {columns});"


_BASE = "\n".join(
    [
        *(_table(name) for name in ("accounts", "profiles", "totals")),
        *(_table(name, "serial") for name in ("entries", "audit")),
        "create sequence tickets; drop schema if exists hidden cascade; create schema hidden;",
        "do $$ begin create role hidden superuser; exception when duplicate_object then end $$;",
        *(f"create view {name}_view as select * from {name};" for name in MAIN_TABLES),
        *(f"create function {name}(x int) returns int language sql as 'select x';" for name in FUNCTIONS),
    ]
)

# Each part is PL/pgSQL that may use the integer `x`, and sets the integer `result`. READ is any table, and WRITE is
# one that this code may write.
_COUNT = "coalesce(nullif(current_setting('app.count', true), '')::int, 0)"
_ADD = "insert into totals as t (id, n) values (x % 2, x) on conflict (id) do update set n = (t.n + x) % 997"
_HELD_LOCKS = "select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid() and classid = 77"
OWN_ROW_PARTS = [
    "result := x * 2 + 1",
    "result := length(format('%s; update totals', x))",
    "if x = 3 then raise 'three'; end if; result := x",
    "if x % 4 = 2 then raise check_violation; end if; result := x",
    "result := 12 / (x - 1)",
    "for i in 1..x % 3 loop result := coalesce(result, 0) + i; end loop",
]
SHARED_TABLE_PARTS = [
    f"{_ADD} returning n into result",
    f"{_ADD} returning n into result; if result % 5 = 0 then raise 'over the limit'; end if",
    "insert into audit (n) select (coalesce((select n from audit order by id desc limit 1), 1) * 31 + x) % 997",
    "insert into audit (n, ticket) values (x, nextval('tickets'))",
    "insert into audit (n, clock) values (x, clock_timestamp())",
    "select count(*) into result from READ",
    "result := (select sum(n) % 997 from public.READ)",
    'result := (select n from "READ" where id = (select max(id) from READ))',
    "if exists (select from READ where n = x) and x = 2 then raise 'taken'; end if",
    "result := (select n from entries order by created_at desc, id desc limit 1)",
    "update WRITE set n = (coalesce(n, 0) * 3 + x) % 7 where id = (select min(id) from WRITE) returning n into result",
    "with added as (INSERT_WRITE returning n) select n into result from added",
    f"result := {_COUNT}",
]
TRANSACTION_PARTS = [
    "insert into audit (n, created_at) values (x, now())",
    "insert into audit (n, created_at) values (x, CURRENT_TIMESTAMP)",
    "insert into audit (n, created_at) values (x, pg_catalog.transaction_timestamp /* of the write */ ())",
    "insert into audit (n, tx) values (x, txid_current())",
    "insert into audit (n, tx) values (x, pg_current_xact_id()::text::bigint)",
    f"result := (select count(*) from totals where xmin = pg_current_xact_id()::xid); {_ADD}",
    f"result := set_config('app.count', ({_COUNT} + 1)::text, true)",
    f"result := set_config('app.count', ({_COUNT} + 1)::text, false)",
    f"result := {_COUNT}; if x > 1 then set local app.count = '5'; end if",
    f"result := {_COUNT}; if x > 1 then set app.count = '6'; end if",
    "create temp table if not exists met (n int) on commit delete rows; insert into met values (x);"
    " result := (select count(*) from met)",
    "create temporary table if not exists kept (n int); insert into kept values (x);"
    " select sum(n) into result from kept",
    f"perform pg_advisory_xact_lock_shared(77, x); result := ({_HELD_LOCKS})",
    f"perform pg_advisory_lock_shared(77, x); result := ({_HELD_LOCKS})",
    f"begin {_ADD}; result := 6 / (x - 2); exception when others then result := -1; end",
    "begin INSERT_WRITE; result := 1; exception when raise_exception or unique_violation then result := 0; end",
    "execute 'select count(*) from ' || reverse('DAER') into result",
    "execute format('update %I set n = (n + $1) %% 997', 'tot' || 'als') using x",
    "set constraints all immediate",
    "set constraints all deferred",
    "perform pg_notify('changes', x::text)",
]
GENERATED_VALUES = {
    "ticket": ["nextval('tickets')"],
    "clock": ["clock_timestamp()"],
    "created_at": ["now()", "current_timestamp", "transaction_timestamp()"],
    "tx": ["txid_current()"],
}
_PARTITIONED = """drop table {0} cascade; {1} partition by hash (id);
create table {0}_a partition of {0} for values with (modulus 2, remainder 0);
create table {0}_b partition of {0} for values with (modulus 2, remainder 1);
create view {0}_view as select * from {0};"""
_SEQUENCE_OPTIONS = [
    "increment 5",
    "increment -1 minvalue -999999999 maxvalue -1 start -1 restart",
    "start 1000 restart",
    "as smallint",
    "maxvalue 999999999 cycle",
]
_COMMENTS = ["/* stamp */", "-- update totals; don't\n", "/* execute /* nested; */ 'it */", "\n\t"]


@dataclass(frozen=True)
class Program:
    features: tuple[str, ...]

    @property
    def ddl(self):
        return "\n".join([_BASE, *self.features])

    @property
    def seed(self):
        """The rows that each sequence starts with, which no trigger or constraint sees."""
        orphans = "insert into profiles (id, n, created_at) values (1, 5, null), (2, 5, null), (5, 5, null);"
        other_parents = "insert into totals (id, n) values (0, 0), (1, 0), (3, 0);"
        # A generated check may refuse them, and the sequence then starts with none.
        seeds = orphans * ("not valid" in self.ddl) + other_parents * ("references totals" in self.ddl)
        forget = "select set_config('app.count', '', false);"
        return f"{forget} do $$ begin {seeds} exception when others then null; end $$; {forget}"

    def __str__(self):
        return "\n".join(self.features)


class Programs:
    """Draws from a seeded `random.Random`."""

    def __init__(self, random):
        self._random, self._choose, self._numbers = random, random.choice, count(1)
        self._order = [*random.sample(MAIN_TABLES, len(MAIN_TABLES)), "totals"]
        self._kinds = self._choose(
            [
                [OWN_ROW_PARTS],
                [OWN_ROW_PARTS, SHARED_TABLE_PARTS, SHARED_TABLE_PARTS],
                [SHARED_TABLE_PARTS],
                [OWN_ROW_PARTS, SHARED_TABLE_PARTS, TRANSACTION_PARTS],
                [TRANSACTION_PARTS],
            ]
        )
        self._ddl, self._writable = [], []
        """The present feature's statements, and the tables that its code may write."""

    def program(self):
        sites = [self._before_trigger] * 3 + [self._other_trigger] * 3 + [self._check, self._domain, self._default]
        sites += [self._rule, self._instead_trigger]
        features = self._columns_and_keys()
        has_cascade = any("(id) references accounts on delete cascade" in each for each in features)
        if has_cascade:
            features.append(self._feature(partial(self._other_trigger, events="delete or update"), "profiles"))
        for _ in range(self._random.randint(1, 4) - has_cascade):
            features.append(self._feature(self._choose(sites), self._choose(MAIN_TABLES)))
        for table in MAIN_TABLES:
            features += [self._feature(self._stamp, table)] * self._chance(0.3)
            features += [self._feature(self._generated_value, table)] * self._chance(0.25)
        features += [self._feature(self._function, name) for name in FUNCTIONS]
        return Program(tuple(features))

    def _columns_and_keys(self):
        actions = ["", "on delete cascade on update cascade", "on delete cascade", "deferrable initially deferred"]
        identity = "add generated {} as identity (sequence name entry_ids)"
        # An update that cascades to several entries would run their checks in the server's own order.
        of_entries = self._choose([action for action in actions if "update" not in action])
        choices = [
            (0.15, _PARTITIONED.format("accounts", _table("accounts").removesuffix(";"))),
            (0.15, _PARTITIONED.format("profiles", _table("profiles").removesuffix(";"))),
            (0.6, f"alter table profiles add foreign key (id) references accounts {self._choose(actions)};"),
            (0.5, f"alter table entries add foreign key (account) references accounts {of_entries};"),
            (
                0.4,
                "alter table entries alter id drop default; alter sequence entries_id_seq owned by none;"
                f" alter table entries alter id {identity.format(self._choose(['always', 'by default']))};",
            ),
            (0.15, "alter table profiles add foreign key (id) references totals;"),
            (0.4, f"alter sequence tickets {self._choose([*_SEQUENCE_OPTIONS, 'cache 3'])};"),
            (0.3, f"alter sequence {self._choose(['entries', 'audit'])}_id_seq {self._choose(_SEQUENCE_OPTIONS)};"),
            (0.15, "alter table audit alter created_at set default now();"),
            (0.2, f"alter table {self._choose(MAIN_TABLES)} add check (n <> 4);"),
        ]
        for table in MAIN_TABLES:
            now = self._choose(GENERATED_VALUES["created_at"])
            choices.append((0.6, f"alter table {table} alter created_at set default {now};"))
            check = f"alter table {table} add check (n <> 7 or created_at >= now());"
            choices.append((0.1, check))
            choices.append((0.2, f"alter table {table} alter ticket set default nextval('tickets');"))
            choices.append((0.1, f"alter table {table} alter clock set default clock_timestamp();"))
        chosen = [ddl for chance, ddl in choices if self._chance(chance)]
        if self._chance(0.25) and not any("partition" in ddl for ddl in chosen):
            chosen.append("alter table profiles add foreign key (id) references accounts not valid;")
        return chosen

    def _feature(self, site, owner):
        self._ddl = []
        self._writable = self._order[self._order.index(owner) + 1 :] if owner in self._order else self._order
        site(owner)
        return "\n".join(self._ddl)

    # Sites.

    def _before_trigger(self, table):
        parts = [f"{self._code()}; new.seen := (coalesce(new.seen, 0) * 7 + coalesce(result, 0)) % 997"]
        parts += ["new.updated_at := now()"] * self._chance(0.15)
        if self._chance(0.1):
            parts += [_ADD, "new.created_at := now()"]
        parts += ["if new.n = 0 then return null; end if"] * self._chance(0.1)
        self._trigger(table, "before", self._events(table, "insert", "update"), "; ".join(parts))

    def _other_trigger(self, table, events=None):
        body, events = self._code(), events or self._events(table, "insert", "update", "delete")
        if self._chance(0.6):
            body += f"; insert into {self._new_table('serial')} (account, n) values (x, result)"
        kind = self._choose(["row", "row", "statement", "deferred", "deferrable"])
        timing = self._choose(["before", "after", "after"]) if kind in ("row", "statement") else "after"
        self._trigger(table, timing, events, body, kind)

    def _rule(self, table):
        event = "update" if table == "entries" else self._choose(["update", "delete"])
        value = self._as_call(self._linked_part(), "seen", "coalesce(old.n, 0)")
        name, log = self._name("also"), self._new_table("serial")
        action = f"insert into {log} (account, n) values (old.id, {value})"
        self._ddl.append(f"create rule {name} as on {event} to {table} do also {action};")

    def _instead_trigger(self, table):
        insert = "(account, n) values (new.account, x)" if table == "entries" else "(id, n) values (new.id, x)"
        self._trigger(f"{table}_view", "instead of", "insert", f"{self._code()}; insert into {table} {insert}")

    def _stamp(self, table):
        stamp = f"new.updated_at {self._choose([':=', '='])} {self._choose(GENERATED_VALUES['created_at'])}"
        name, events = self._name("stamp"), self._events(table, "insert", "update")
        self._routine(f"{name}() returns trigger", f"begin {stamp}; return new; end")
        self._ddl.append(f"create trigger {name} before {events} on {table} for each row execute function {name}();")
        if self._chance(0.25):
            history = f"insert into {self._new_table('serial')} (account, updated_at) values (new.id, new.updated_at)"
            self._trigger(table, "after", events, history.replace("new.id", "null" if table == "entries" else "new.id"))

    def _generated_value(self, table):
        column = self._choose(list(GENERATED_VALUES))
        value = self._behind_links(self._choose(GENERATED_VALUES[column]), column)
        if column == "created_at" or self._chance(0.5):
            self._ddl.append(f"alter table {table} alter {column} set default {self._as_call(value, column, '1')};")
        else:
            events = self._events(table, "insert", "update")
            self._trigger(table, "before", events, f"new.{column} := {value}")

    def _check(self, table):
        value = self._as_call(self._linked_part(), "seen", "coalesce(n, 0)")
        self._ddl.append(f"alter table {table} add check ({value} % 5 <> 4);")

    def _domain(self, table):
        name, value = self._name("amount"), self._as_call(self._linked_part(), "seen", "coalesce(value, 0)")
        self._ddl.append(f"create domain {name} as int check ({value} % 5 <> 4);")
        self._ddl.append(f"alter table {table} add {name} {name} default 2;")

    def _default(self, table):
        value = self._as_call(self._linked_part(), "seen", "2")
        self._ddl.append(f"alter table {table} alter seen set default {value};")

    def _function(self, name):
        steps = [self._code(self._choose([SHARED_TABLE_PARTS, SHARED_TABLE_PARTS, *self._kinds]))]
        steps += [f"delete from {self._choose(MAIN_TABLES[:2])} where id = x"] * self._chance(0.2)
        steps += [f"insert into {self._new_table('serial')} (account, n) values (x, result)"] * self._chance(0.7)
        self._routine(f"{name}(x int) returns int", f"declare result int; begin {'; '.join(steps)}; return 0; end")

    def _events(self, table, *possible):
        """A write may change several entries at once, so only their inserts fire triggers."""
        chosen = self._random.sample(possible, self._random.randint(1, len(possible)))
        return "insert" if table == "entries" else " or ".join(chosen)

    def _trigger(self, table, timing, events, body, kind="row"):
        name, x = self._name("on_write"), "2" if kind == "statement" else "coalesce(new.n, old.n, 0)"
        ending = "if tg_op = 'DELETE' then return old; end if; " * ("delete" in events) + "return new"
        self._routine(f"{name}() returns trigger", f"declare x int := {x}; result int; begin {body}; {ending}; end")
        deferral = {"deferred": "deferrable initially deferred", "deferrable": "deferrable"}.get(kind, "")
        level = "statement" if kind == "statement" else "row"
        may_choose_rows = level == "row" and "delete" not in events and timing != "instead of"
        when = "when (new.n > 1)" * (may_choose_rows and self._chance(0.15))
        self._ddl.append(
            f"create {'constraint ' * bool(deferral)}trigger {name} {timing} {events} on {table} {deferral}"
            f" for each {level} {when} execute function {name}();"
        )

    # Parts.

    def _code(self, parts=None):
        """Statements that set `result`."""
        return self._part(parts) if self._chance(0.35) else f"result := {self._linked_part(parts)}"

    def _linked_part(self, parts=None):
        """An expression in `x`."""
        name, body = self._name("part"), f"declare result int; begin {self._part(parts)}; return result; end"
        self._routine(f"{name}(x int) returns int", body)
        return self._behind_links(f"{name}(x)", "seen")

    def _part(self, parts):
        part = self._choose(parts or self._choose(self._kinds))
        read, written = self._choose([*MAIN_TABLES, "totals", "audit"]), self._choose(self._writable)
        insert = "(n) values (x)" if written == "entries" else "(id, n) values (x, x) on conflict do nothing"
        insert = (
            "(id, n) select id, x from accounts where id = x on conflict do nothing"
            if written == "profiles"
            else insert
        )
        part = part.replace("INSERT_WRITE", f"insert into WRITE {insert}").replace("WRITE", written)
        return part.replace("READ", read).replace("DAER", read[::-1])

    # Links. Each takes an expression in `x` that suits a column, and returns another that runs it.

    def _behind_links(self, value, column):
        links = [self._as_call, self._as_call, self._view, self._operator, self._cast, self._relay]
        links += [
            self._aggregate,
            self._argument_default,
            self._other_schema,
            self._definer,
            self._procedure,
            self._row_function,
        ]
        links += [self._domain_check] * (column == "seen")
        for _ in range(self._choose([0, 0, 1, 1, 2, 3])):
            value = self._choose(links)(value, column)
        return value

    def _as_call(self, value, column, argument="x"):
        name = self._name("link")
        head = f"{name}(x int) returns {COLUMN_TYPES[column]}"
        match self._choose(["plpgsql", "declared", "loop", "sql", "sql", "atomic"]):
            case "plpgsql":
                self._routine(head, f"begin return {value}; end")
            case "declared":
                self._routine(head, f"declare made {COLUMN_TYPES[column]} := {value}; begin return made; end")
            case "loop":
                loop = f"for made in select {value} as it loop return made.it; end loop"
                self._routine(head, f"declare made record; begin {loop}; end")
            case "sql":
                self._ddl.append(f"create function {head} language sql as $$ select {value} $$;")
            case "atomic":
                self._ddl.append(f"create function {head} begin atomic select {value}; end;")
        return f"{self._choose(['', '', 'public.'])}{name}({argument})"

    def _view(self, value, column):
        name = self._name("shown")
        self._ddl.append(f"create view {name} as select {self._as_call(value, column, '2')} as value;")
        return f"(select value from {name})"

    def _operator(self, value, column):
        function, symbol = self._as_call(value, column).removesuffix("(x)"), "#" + "@" * next(self._numbers)
        self._ddl.append(f"create operator {symbol} (rightarg = int, function = {function});")
        return f"({symbol} x)"

    def _cast(self, value, column):
        name = self._name("box")
        self._ddl.append(f"create type {name} as (value {COLUMN_TYPES[column]});")
        self._routine(f"to_{name}(x int) returns {name}", f"begin return row({value}); end")
        self._ddl.append(f"create cast (int as {name}) with function to_{name};")
        return f"(x::{name}).value"

    def _aggregate(self, value, column):
        name, kind = self._name("fold"), COLUMN_TYPES[column]
        self._routine(f"step_{name}(state {kind}, x int) returns {kind}", f"begin return {value}; end")
        self._ddl.append(f"create aggregate {name}(int) (sfunc = step_{name}, stype = {kind});")
        return f"(select {name}(it) from (values (x)) as one (it))"

    def _argument_default(self, value, column):
        name, kind, call = f'"{self._name("Given")}"', COLUMN_TYPES[column], self._as_call(value, column, "2")
        self._routine(f"{name}(given {kind} default {call}) returns {kind}", "begin return given; end")
        return f"{name}()"

    def _other_schema(self, value, column):
        """Only the search path of the outer function finds the inner one."""
        name, returns = self._name("found"), f"(x int) returns {COLUMN_TYPES[column]}"
        self._routine(f"hidden.{name}{returns}", f"begin return {value}; end")
        self._routine(f"to_{name}{returns} set search_path = hidden, public", f"begin return {name}(x); end")
        return f"to_{name}(x)"

    def _definer(self, value, column):
        """Only the outer function's owner finds the inner one."""
        name, returns = self._name("owned"), f"(x int) returns {COLUMN_TYPES[column]}"
        self._routine(f"hidden.{name}{returns}", f"begin return {value}; end")
        self._routine(
            f'to_{name}{returns} security definer set search_path = "$user", public', f"begin return {name}(x); end"
        )
        self._ddl.append(f"alter function to_{name} owner to hidden;")
        return f"to_{name}(x)"

    def _procedure(self, value, column):
        name, kind = self._name("run"), COLUMN_TYPES[column]
        self._ddl.append(
            f"create procedure {name}(x int, inout made {kind}) language plpgsql as $$ begin made := {value}; end $$;"
        )
        body = f"declare made {kind}; begin call {name}(x, made); return made; end"
        self._routine(f"to_{name}(x int) returns {kind}", body)
        return f"to_{name}(x)"

    def _row_function(self, value, column):
        """`row.name` means `name(row)`."""
        name = self._name("field")
        self._ddl.append(f"create type has_{name} as (it int);")
        body = f"declare x int := own.it; begin return {value}; end"
        self._routine(f"{name}(own has_{name}) returns {COLUMN_TYPES[column]}", body)
        return f"(row(x)::has_{name}).{name}"

    def _domain_check(self, value, column):
        name, call = self._name("checked"), self._as_call(value, column, "value")
        self._ddl.append(f"create domain {name} as int check ({call} % 7 <> 6);")
        return f"x::{name}::int"

    def _relay(self, value, column):
        """A write to a table whose default or trigger runs it."""
        table, name = self._new_table("int"), self._name("relay")
        if self._chance(0.5):
            self._ddl.append(f"alter table {table} alter {column} set default {self._as_call(value, column, '3')};")
        else:
            self._trigger(table, "before", "insert", f"new.{column} := {value}")
        upsert = (
            f"insert into {table} (id, n) values (x, x) on conflict (id) do update set {column} = excluded.{column}"
        )
        head = f"{name}(x int) returns {COLUMN_TYPES[column]}"
        self._ddl.append(f"create function {head} language sql as $$ {upsert} returning {column} $$;")
        return f"{name}(x)"

    def _routine(self, head, body):
        if self._chance(0.3):
            body = body.replace("begin ", f"BEGIN {self._choose(_COMMENTS)} ")
            body = body.replace("insert into", f"Insert{self._choose(_COMMENTS)}INTO").replace(" := ", ":=\n")
        self._ddl.append(f"create or replace function {head} language plpgsql as $body$ {body} $body$;")

    def _new_table(self, key):
        self._ddl.append(_table(name := self._name("log" if key == "serial" else "side"), key))
        return name

    def _name(self, stem):
        return f"{stem}_{next(self._numbers)}"

    def _chance(self, share):
        return self._random.random() < share


class Sent(NamedTuple):
    producer: int
    write: tuple
    """It is (method, arguments), as `generated.apply` takes it."""
    is_buffered: bool = True

    @property
    def is_in_row_lane(self):
        return self.write[0] != "call" and not self.write[0].endswith("_many")


class Traffic:
    """Draws from a seeded `random.Random`. Keys and values are few, so that writes collide."""

    def __init__(self, random):
        self._random, self._choose = random, random.choice
        self._keys, self._producers = self._choose([3, 6, 12]), self._choose([1, 2, PRODUCERS])
        self._values = self._choose([range(6), range(6), [5, 7, 8]])
        """The parts that raise errors let the last of these pass, so that the fast forms run undisturbed."""
        self._makers = [self._maker() for _ in range(random.randint(2, 5))]
        if random.random() < 0.3:  # Only this, or a change of key, starts a cascade.
            self._makers.append(lambda: ("delete", ("accounts", {"id": random.randrange(self._keys)})))

    def sequence(self):
        random, choose, producer = self._random, self._choose, 0
        accounts = random.randint(0, self._keys)
        writes = [("insert", ("accounts", {"id": key, "n": choose(self._values)})) for key in range(accounts)]
        writes += [("insert", ("profiles", {"id": key, "n": 5})) for key in range(random.randint(0, accounts))]
        result, slow_share = [Sent(producer, write) for write in writes], choose([0, 0.15, 0.4])
        for _ in range(random.randint(3, 14)):
            make, length = choose(self._makers), choose([1, 1, 2, 5])
            if self._random.random() < slow_share:
                writes = choose([[in_bulk(*make()) for _ in range(length)], [self._call() for _ in range(length % 3)]])
            elif self._random.random() < 0.2:
                writes = [("transaction", [choose(self._makers)() for _ in range(random.randint(1, 3))])]
            else:
                writes = [make() for _ in range(length)]
            producer = random.randrange(self._producers) if random.random() < 0.4 else producer
            is_buffered = random.random() < 0.85
            result += [Sent(producer, write, is_buffered) for write in writes]
        return result

    def _call(self):
        return "call", (self._choose(FUNCTIONS), [self._choose(self._values)])

    def _maker(self):
        """Writes of one shape."""
        choose = self._choose
        table = choose([*MAIN_TABLES, *MAIN_TABLES, "entries", "totals"])
        table += "_view" * (table != "totals" and self._random.random() < 0.15)
        conflict, create = choose([None, "ignore"]), choose([True, False])
        time = {"created_at": choose(["now", "NOW()"])} if self._random.random() < 0.15 else {}
        newer = "created_at" if time and self._random.random() < 0.6 else None

        def key():
            return {"id": self._random.randrange(self._keys)}

        def values():
            return {"n": choose(self._values)} | time

        def entry():
            return values() | {"account": choose([None, NO_PARENT]) if self._random.random() < 0.05 else key()["id"]}

        if table.startswith("entries"):
            inserts = [lambda: ("insert", (table, entry())), lambda: ("insert", (table, values()))]
            return choose([*inserts * 3, lambda: ("delete", (table, {"n": values()["n"]}))])
        return choose(
            [
                lambda: ("insert", (table, key() | values(), conflict)),
                lambda: ("upsert", (table, key() | values(), "id")),
                lambda: ("upsert", (table, key() | values(), "id", newer)),
                lambda: ("update", (table, values(), key())),
                lambda: ("update", (table, values(), key())),
                lambda: ("update", (table, key(), key())),
                lambda: ("delete", (table, key())),
                lambda: ("increment", (table, {"n": 1}, key(), create)),
            ]
        )


def stretches(sequence):
    """Splits it where every producer must flush: a row write may overtake other producers' bulk writes and calls."""
    result, in_bulk_lane = [[]], set()
    for sent in sequence:
        if sent.is_in_row_lane and in_bulk_lane - {sent.producer}:
            result, in_bulk_lane = [*result, []], set()
        if not sent.is_in_row_lane:
            in_bulk_lane.add(sent.producer)
        result[-1].append(sent)
    return result
