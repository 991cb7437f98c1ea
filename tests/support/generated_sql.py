"""Makes up tables, and writes to them that are mostly statements, from one seeded generator."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

from psycopg.types.json import Jsonb
from psycopg.types.numeric import Int4, Int8

from pgsluice import Add, Greatest, Least, Merge, OnInsert

START = datetime(2030, 1, 1, tzinfo=UTC)
KEYS = 6

# Each kind of column has its possible types, and the expressions that its next value can be, with {c} for the column.
TYPES = {
    "n": ["int", "smallint", "bigint", "amount"],
    "f": ["float8", "float4"],
    "d": ["numeric(6, 2)", "numeric"],
    "s": ["text", "varchar(5)", "char(4)"],
    "at": ["timestamptz", "timestamp", "timestamp(0)"],
    "doc": ["jsonb"],
    "tags": ["int[]"],
}
EXPRESSIONS = {
    "n": [
        "{v}",
        "{c} + {v}",
        "greatest({c} - {v}, 0)",
        "coalesce({c}, 0) * {v}",
        "100 / {v}",
        "{c} / {v}",
        "{v} * {v}",
    ],
    "f": ["{v}", "{c} + {v}", "coalesce({c}, 1) * {v} / 3", "least({c}, {v})", "{t}.n / 7.0"],
    "d": ["{v}", "coalesce({c}, 0) + {v}", "{c} * {v}", "{t}.f", "case when {t}.n > 2 then {v} else {c} end"],
    "s": ["{v}", "right({c} || {v}, 6)", "coalesce({c}, {v})", "{t}.n", "'100%% -- $1'"],
    "at": ["{v}", "greatest({c}, {v})", "{c} + interval '1.4 s'"],
    "doc": ["{v}", "coalesce({c}, '{{}}') || {v}", "jsonb_build_object('n', {t}.n)"],
    "tags": ["{v}", "({c} || {v}::int[])[2:]", "array[{t}.n]"],
}
CONDITIONS = {
    "n": ["{c} >= {v}", "{c} is distinct from {v}", "{c} = {v}", "{c} is null or {c} < {v}"],
    "at": ["{c} is null or {c} < {v}", "{c} is null or {c} < {v} - interval '5 s'"],
    "s": ["{c} is distinct from {v}"],
}
CONSTRAINTS = [
    "alter table a add check (n >= 0)",
    "alter table a add check (d < 50 or n > 3)",
    "alter table a add check (f < 40) not valid",
    "alter table a alter n set not null",
    "alter table a alter s set default 'x'",
    "alter table a add unique (n) deferrable initially deferred",
    "create unique index on a (code)",
    "create index on a (s)",
    "create index on a ((10 / nullif(n + 1, 4)))",
    "alter table a add twice bigint generated always as (n * 2) stored",
    "alter table a add next bigint generated always as (id + 1) stored",
    "alter table b add foreign key (a) references a on delete cascade",
    "alter table b add unique (a, n)",
    """create function count_b() returns trigger language plpgsql as
       'begin update a set n = n + 1 where id = new.a; return null; end';
       create trigger count_b after insert on b for each row execute function count_b()""",
]


class Case:
    def __init__(self, rng, has_merge, length=120, is_hot=False):
        """With `is_hot`, it has long runs of one kind of write, as merging needs."""
        self._rng, self._has_merge = rng, has_merge
        self._trouble = rng.choice([0, 0, 0.01, 0.1])
        columns = ", ".join(f"{name} {rng.choice(types)}" for name, types in TYPES.items())
        self.ddl = f"""
            create domain amount as int check (value < 500);
            create table a (id int primary key, code text, {columns});
            create table b (a int, n int, note text default 'new');
            create function score(int) returns bigint language sql stable as 'select count(*) from b where a = $1';
            insert into a (id, code, n, f, d) select g, 'c' || g, g, g, g from generate_series(0, {KEYS - 2}) g;
            {"; ".join(rng.sample(CONSTRAINTS, rng.randrange(4)))}"""
        hot = [self._update, self._upsert, self._by_rules]
        others = [self._lookup, self._insert, self._delete, self._with_subquery, self._with_cte, self._plain]
        makers = hot if is_hot else [*hot, *others, *([self._merge] if has_merge else [])]
        self._kinds = [rng.choice(makers)() for _ in range(rng.choice([1, 1, 2] if is_hot else [1, 2, 4, 8]))]
        self.writes = []
        while len(self.writes) < length:
            kind = rng.choice(self._kinds)
            if not is_hot and rng.random() < 0.1:
                self.writes.append([rng.choice(self._kinds)() for _ in range(rng.randrange(1, 4))])
            else:
                self.writes += [kind() for _ in range(rng.choice([60] if is_hot else [1, 1, 3, 25]))]

    def __repr__(self):
        return "\n".join([self.ddl, *map(repr, self.writes)])

    def send(self, db):
        for write in self.writes:
            if isinstance(write, list):
                with db.transaction() as tx:
                    for method, arguments, options in write:
                        getattr(tx, method)(*arguments, **options)
            else:
                getattr(db, write[0])(*write[1], **write[2])

    def _value(self, kind):
        rng = self._rng
        if rng.random() < self._trouble:
            return rng.choice([None, "nonsense", "7", 0, 40_000, 1 << 40, 2.5, True, "a text that is too long"])
        match kind:
            case "id":
                return rng.choice([int, int, int, int, str, Int4])(rng.randrange(KEYS))
            case "code":
                return f"c{rng.randrange(KEYS)}"
            case "n":
                return rng.choice([1, 1, 1, 2, -1, 3, Int8(2)])
            case "f":
                return rng.choice([rng.random(), rng.random() * 3, 1])
            case "d":
                return Decimal(rng.randrange(-500, 2000)) / 1000
            case "s":
                return rng.choice(["a", "b ", "é", "it's", 'q"\\', "NULL"])
            case "at":
                return START + timedelta(seconds=rng.random() * 100)
            case "doc":
                return Jsonb({rng.choice("xyz"): rng.randrange(3)})
        return [rng.randrange(9) for _ in range(rng.randrange(3))]

    def _statement(self, text, kinds):
        """Each {} in the text is a parameter. Its placeholders go by position or by name."""
        is_named = self._rng.random() < 0.5
        text = text.format(*(f"%(p{at})s" if is_named else "%s" for at in range(len(kinds))))

        def write():
            values = list(map(self._value, kinds))
            return "execute", (text, {f"p{at}": each for at, each in enumerate(values)} if is_named else values), {}

        return write

    def _filled(self, choices, column, kinds, table="a"):
        template = self._rng.choice(choices[column]).replace("{{}}", "<empty>")
        kinds += [column] * template.count("{v}")
        return template.format(c=f"{table}.{column}", t=table, v="{}").replace("<empty>", "{{}}")

    def _changes(self, kinds):
        columns = self._rng.sample(list(TYPES), self._rng.randrange(1, 4))
        return ", ".join(f"{column} = {self._filled(EXPRESSIONS, column, kinds)}" for column in columns)

    def _condition(self, kinds, prefix):
        column = self._rng.choice([*CONDITIONS, None, None, None])
        return f" {prefix} ({self._filled(CONDITIONS, column, kinds)})" if column else ""

    def _returning(self):
        return self._rng.choice(["", "", "", "", "", " returning id, n + 1 as next_n, at, doc, f"])

    def _update(self):
        kinds, key = [], self._rng.choice(["id", "id", "id", "code"])
        changes = self._changes(kinds)
        kinds.append(key)
        return self._statement(
            f"update a set {changes} where {key} = {{}}{self._condition(kinds, 'and')}{self._returning()}", kinds
        )

    def _upsert(self):
        kinds, key = ["id", "n", "d"], self._rng.choice(["{}", "{}", "{} + 1", "{} %% 3"])
        changes = self._rng.choice(["n = a.n + excluded.n, d = excluded.d", None]) or self._changes(kinds)
        text = f"insert into a (id, n, d) values ({key}, {{}}, {{}}) on conflict (id) do update set {changes}"
        return self._statement(text + self._condition(kinds, "where") + self._returning(), kinds)

    def _insert(self):
        ending = self._rng.choice(["", " on conflict do nothing", ";  -- done"])
        if self._rng.random() < 0.3:
            return self._statement(
                f"insert into b values ({{}}, {{}}, default), (1, {{}}, 'x'){ending}", ["id", "n", "n"]
            )
        return self._statement(f"insert into b (a, n) values ({{}}, {{}}){ending}", ["id", "n"])

    def _lookup(self):
        return self._statement(
            "insert into b (a, n) select id, n + {} from a where code = {} order by id", ["n", "code"]
        )

    def _delete(self):
        return self._rng.choice(
            [
                self._statement("delete from a where id = {} and n > {}", ["id", "n"]),
                self._statement("delete from b using a where a.id = b.a and a.n > {} + 3", ["n"]),
            ]
        )

    def _with_subquery(self):
        value = self._rng.choice(["(select sum(n) from b where b.a = a.id)", "score(id)", "(select max(n) + 1 from a)"])
        return self._statement(f"update a set n = {value} where id = {{}}", ["id"])

    def _with_cte(self):
        text = """with gone as (delete from b where a = {} returning n)
                  update a set d = (select sum(n) from gone) where id = {}"""
        return self._statement(text + self._returning(), ["id", "id"])

    def _merge(self):
        text = """merge into a using (select {}::int as id, {}::int as n) s on a.id = s.id
                  when matched and a.n > 6 then delete when matched then update set n = a.n + s.n
                  when not matched then insert (id, n) values (s.id, s.n)"""
        return self._statement(text, ["id", "n"])

    def _plain(self):
        return self._rng.choice(
            [
                lambda: ("insert", ("a", {"id": self._value("id"), "n": 1, "code": self._value("code")}), {}),
                lambda: ("insert", ("b", {"a": self._value("id"), "n": self._value("n")}), {}),
                lambda: ("delete", ("a", {"id": self._rng.randrange(KEYS)}), {}),
            ]
        )

    def _by_rules(self):
        rng, upserts = self._rng, self._rng.random() < 0.5
        choices = {
            "n": [Add, Greatest],
            "f": [Add, Least],
            "d": [Add],
            "s": [],
            "at": [Greatest],
            "doc": [Merge],
            "tags": [],
        }
        rules = {name: rng.choice([*choices[name], None]) for name in rng.sample(list(choices), rng.randrange(1, 4))}
        options = rng.choice([{}, {}, {"skip_unchanged": True}, {"if_newer": "at"}])
        rules |= {"at": None} if "if_newer" in options else {}
        also_by = not upserts and rng.random() < 0.2

        def write():
            values = {name: self._value(name) for name in rules}
            values = {
                name: rules[name](each) if rules[name] and each is not None else each for name, each in values.items()
            }
            values = {name: values[name] for name in rules if rules[name] is None or values[name] is not None} or {
                "n": 1
            }
            if upserts:
                key = rng.randrange(KEYS)
                return "upsert", ("a", {"id": key, "code": OnInsert(f"c{key}"), **values}), options
            where = {"id": rng.randrange(KEYS)} | ({"s": rng.choice([None, "a"])} if also_by else {})
            return "update", ("a", values, where), options

        return write
