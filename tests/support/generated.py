"""Random schemas and writes for the differential test. Keys are few, so that writes collide."""

import uuid
from dataclasses import dataclass
from decimal import Decimal

from hypothesis import strategies as st

from pgsluice import Add, Greatest, Index, Least, Merge, OnInsert

NO_PARENT = 99
"""A key that no write ever gives a parent."""

# For each type of key, ways to spell the nth. Some are equal only in the database.
KEYS = {
    "int": [int, int, str, float],
    "bigint": [lambda n: n + 2**40],
    "text": [lambda n: f"k{n}"],
    "citext": [lambda n: f"k{n}", lambda n: f"K{n}"],
    "char(4)": [lambda n: f"k{n}", lambda n: f"k{n} "],
    "numeric": [int, Decimal, lambda n: Decimal(f"{n}.0")],
    "numeric(6, 1)": [int, lambda n: Decimal(f"{n}.04")],
    "uuid": [lambda n: uuid.UUID(int=n + 0xAB00), lambda n: str(uuid.UUID(int=n + 0xAB00)).upper()],
}
SECOND_INDEXES = [
    "",
    "",
    "create unique index other on p (code);",
    "create unique index other on p (code) where n > 0;",
    "create unique index other on p (abs(code));",
    "create unique index other on p (id, code);",
    "alter table p add unique (code) deferrable initially deferred;",
    "alter table p add exclude (code with =);",
]


def _trigger(when, table, body, level="row"):
    return f"""create function f() returns trigger language plpgsql as $$ begin {body}; return new; end $$;
               create trigger f {when} on {table} for each {level} execute function f();"""


ACTOR = "nullif(current_setting('app.actor', true), '')::int"
RULES = {"n": [Add, Greatest, Least], "v": [Greatest, Least], "j": [Merge]}
TRIGGERS = [
    *[""] * 7,
    _trigger("before insert or update", "p", f"new.touched := {ACTOR}"),
    _trigger("after insert or update or delete", "p", f"insert into log values ({ACTOR}, txid_current() * 0)"),
    f"alter table c alter n set default {ACTOR}; alter table p add check (code <> {ACTOR});",
    _trigger("before update", "p", "new.touched := coalesce(old.touched, 0) + 1"),
    _trigger("before insert or update", "p", "new.code := abs(new.code)"),
    _trigger("before insert or update", "p", "if new.n = 3 then raise 'three'; end if"),
    _trigger("before insert", "p", "new.touched := (select count(*) from p)"),
    _trigger("after insert or update", "p", "insert into log select count(*), sum(n) from p"),
    _trigger("after insert or update or delete", "p", "insert into log select count(*), 0 from log", "statement"),
    _trigger("after insert", "c", "update p set n = n + 1 where id = new.pid"),
    _trigger("after delete", "c", "insert into log select count(*), 1 from p"),
]
FOREIGN_KEYS = [
    "",
    "references p",
    "references p on delete cascade on update cascade",
    "references p on delete set null",
    "references p deferrable initially deferred",
]


@dataclass(frozen=True)
class Schema:
    key: str
    partitioned: bool
    second_index: str
    number: str
    text: str
    trigger: str
    foreign_key: str
    tree: str

    @property
    def ddl(self):
        partitions = "".join(
            f"create table p{n} partition of p for values with (modulus 2, remainder {n});" for n in range(2)
        )
        return f"""
            create domain short as varchar(3) check (value <> 'b');
            create table p (id {self.key} primary key, code int, n {self.number}, v {self.text}, j jsonb,
                            touched int, up {self.key} {self.tree}) {"partition by hash (id)" * self.partitioned};
            {partitions if self.partitioned else self.second_index}
            create view pv as select * from p;
            create table c (id int primary key, pid {self.key} {self.foreign_key}, n int default 5);
            create table g (cid int references c on delete cascade, n int);
            create table log (a bigint, b numeric);
            {self.trigger}"""


schemas = st.builds(
    Schema,
    key=st.sampled_from(["int", *KEYS]),
    partitioned=st.sampled_from([False, False, False, True]),
    second_index=st.sampled_from(SECOND_INDEXES),
    number=st.sampled_from(["int", "int2", "int check (n >= 0)", "numeric(6, 2)", "int not null default 1", "float8"]),
    text=st.sampled_from(["text", "varchar(3)", "short", "text not null default 'd'"]),
    trigger=st.sampled_from(TRIGGERS),
    foreign_key=st.sampled_from(FOREIGN_KEYS),
    tree=st.sampled_from(["", "", "", "references p", "references p on delete cascade"]),
)


class Keywords(dict):
    """As the last of a write's arguments, it holds those that go by name. `settings` go to `with_settings`."""


class Writes:
    """Draws from a seeded `random.Random`. A write is (method, arguments); a transaction holds a list of them."""

    def __init__(self, schema, random):
        self._schema, self._random = schema, random
        self._keys = random.choice([3, 6, 20])
        self._odd = random.choice([0, 0, 0.03, 0.2])
        """How often a value is unusual or bad. Without any, the fast forms run undisturbed."""
        self._makers = [self._maker() for _ in range(random.randint(1, 6))]

    def sequence(self):
        result = self._population()
        for _ in range(self._random.randint(1, 25)):
            make, roll = self._random.choice(self._makers), self._random.random()
            if roll < 0.15:
                result.append(
                    ("transaction", [self._maybe_guard(self._random.choice(self._makers)()) for _ in range(3)])
                )
            else:
                writes = [make() for _ in range(self._random.choice([1, 1, 2, 8]))]
                result += [in_bulk(*write) for write in writes] if roll < 0.35 else writes
        return list(map(self._with_settings, result)) if "app.actor" in self._schema.trigger else result

    def _maybe_guard(self, write):
        method, arguments = write
        return (method, _with_keywords(arguments, guard=True)) if self._random.random() < 0.3 else write

    def _with_settings(self, write):
        actor = self._random.choice([None, "1", "1", "2"])
        return write[0], _with_keywords(write[1], settings={"app.actor": actor} if actor else {})

    def _population(self):
        """Rows for the other writes to find."""
        spell, count = KEYS[self._schema.key][0], self._random.randint(0, self._keys)
        parents = [
            {"id": spell(n), "code": n, "n": self._value("p", "n"), "v": self._value("p", "v")} for n in range(count)
        ]
        children = [{"id": n, "pid": spell(n // 2)} for n in range(self._random.randint(0, count))]
        return [("insert", ("p", row)) for row in parents] + [("insert", ("c", row)) for row in children]

    def _maker(self):
        """Writes of one shape."""
        choose = self._random.choice
        table = choose(["p", "p", "p", "public.p", "pv", "c", "c", "g"])
        own = {"c": ["pid", "n"], "g": ["cid", "n"]}.get(table, ["code", "n", "v", "j", "up"])
        key = "cid" if table == "g" else "id"
        columns = self._random.sample(own, self._random.randint(1, min(3, len(own))))
        where = choose([[key], [key], [key], [own[0]], [key, own[0]]])
        changed = columns + [key] * (self._random.random() < 0.1)
        stamps = tuple(name for name in ("n", "code") if name in columns)
        newer = choose([None, None, None, stamps[:1] or None, stamps or None])
        rules = {name: choose([None, *RULES.get(name, [])]) for name in columns if choose([True, False])}
        inserted = {name: OnInsert for name in columns if self._random.random() < 0.15}
        skips = {"skip_unchanged": True} if self._random.random() < 0.2 else {}
        returns = {"returning": [key, *columns]} if self._random.random() < 0.2 else {}
        targets = ["code", Index("other")] if "other" in self._schema.ddl and table.endswith("p") else []
        target = choose([key, key, *targets]) if "code" in columns else key
        conflict, create = choose([None, "ignore"]), choose([True, False])

        def row(names):
            return {name: self._value(table, name) for name in names}

        def ruled(names, rules):
            values = row(names).items()
            return {
                name: rules[name](value) if rules.get(name) and value is not None else value for name, value in values
            }

        def amount():
            odd = self._random.random() < self._odd
            return {"n": choose([Decimal("0.004"), 32000, -32000, 0.5, "2"] if odd else [1, 2, -1])}

        insert = lambda: ("insert", (table, row([key, *columns]), conflict, Keywords(returns)))  # noqa: E731

        def upsert():
            return "upsert", (table, ruled([key, *columns], rules | inserted), target, newer, Keywords(skips | returns))

        def update():
            return "update", (table, ruled(changed, rules), row(where), Keywords(skips | returns, if_newer=newer))

        return choose(
            [
                insert,
                insert,
                upsert,
                upsert,
                update,
                update,
                lambda: ("delete", (table, row(where), Keywords(returns))),
                lambda: ("increment", (table, amount(), row([key]), create, Keywords(returns))),
            ]
        )

    def _value(self, table, name):
        choose, odd = self._random.choice, self._random.random() < self._odd
        number = self._random.randrange(self._keys)
        if name == "cid" or (name, table) == ("id", "c"):
            return choose([str(number), None]) if odd else number
        if name in ("id", "pid", "up"):
            spellings = KEYS[self._schema.key]
            if name != "id" and (odd or self._random.random() < 0.2):
                return choose([None, spellings[0](NO_PARENT) if odd else None])
            return choose(spellings)(number) if self._odd else spellings[0](number)
        usual = {
            "code": [number, -number, number],
            "n": [0, 1, 2, 3],
            "v": ["a", "abc", 'q"\\'],
            "j": [{"a": number}, {f"k{number}": [1]}, {"a": {"b": 1.50}}],
        }
        unusual = {
            "code": [None, "1", "x"],
            "n": [None, -1, 70000, "2", 2.5, Decimal("1.005"), 2**70, True],
            "v": [None, "b", "abcdef", "abc   ", "\0", 7, "NULL"],
            "j": [None, "[1]", "{", {"a": "\0"}, {"a": float("nan")}],
        }
        return choose((unusual if odd else usual)[name])


def _parted(arguments):
    if arguments and isinstance(arguments[-1], Keywords):
        return arguments[:-1], dict(arguments[-1])
    return arguments, {}


def _with_keywords(arguments, **more):
    positional, keywords = _parted(arguments)
    return (*positional, Keywords(keywords | more))


def in_bulk(method, arguments):
    (table, row, *rest), keywords = _parted(arguments)
    if "returning" in keywords:
        return method, arguments
    if method == "update" and row.keys().isdisjoint(rest[0]):
        return "update_many", (table, [row | rest[0]], tuple(rest[0]), Keywords(keywords))
    if method in ("insert", "upsert", "delete"):
        return f"{method}_many", (table, [row], *rest, Keywords(keywords))
    return method, arguments


def apply(target, writes):
    """Returns the receipts of the writes and transactions that ask for values."""
    receipts = []
    for method, arguments in writes:
        positional, keywords = _parted(arguments)
        writer = target.with_settings(keywords.pop("settings")) if "settings" in keywords else target
        if method == "transaction":
            with writer.transaction() as transaction:
                asks = apply(transaction, positional)
            receipt = getattr(transaction, "receipt", None)
        else:
            receipt, asks = getattr(writer, method)(*positional, **keywords), "returning" in keywords
        receipts += [receipt] if asks else []
    return receipts


def apply_unless_early_child(reference, write):
    """Run it alone. A child sent before its parent may still find it, so such a write is left out: returns False."""
    before = reference.count
    apply(reference, [write])
    error = reference.failures.get(before + 1)
    detail = getattr(getattr(error, "diag", None), "message_detail", None) or ""
    if "is not present" in detail and f"=({NO_PARENT})" not in detail:
        del reference.failures[before + 1]
        reference.count = before
        return False
    return True
