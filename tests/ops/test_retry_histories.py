"""On generated histories, each row that a default retry restores is as it would have been had its insert never failed.

A twin database runs the same writes alone, and lacks the constraint that fails them. Each history has a schema of its
own, so that many share one run of the service. RETRY_HISTORIES=2000 makes it the long run, and RETRY_SEED varies it.
"""

import os
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from ipaddress import ip_address
from random import Random
from uuid import UUID

import pytest

from pgsluice_writer.catalog.aliases import Alias
from support import QUEUES, Stack
from support.alone import Alone
from support.code import trigger
from support.twins import configure

HISTORIES, SEED = int(os.environ.get("RETRY_HISTORIES", 60)), int(os.environ.get("RETRY_SEED", 1))
HISTORIES_A_RUN = 100
_START = datetime(2030, 1, 1, tzinfo=UTC)

# Each type of key has several ways to spell the key with a given number.
KEYS = {
    "int": [int, int, str, " {}".format],
    "text": ["k{}".format],
    "char(4)": ["k{}".format, "k{} ".format],
    "citext": ["k{}".format, "K{}".format],
    "numeric": [int, lambda n: Decimal(f"{n}.00"), str],
    "float8": [float, int],
    "uuid": [lambda n: UUID(int=n), lambda n: str(UUID(int=n)), lambda n: f"{{{UUID(int=n)}}}"],
    "inet": [lambda n: ip_address(f"192.0.2.{n}"), "192.0.2.{}/32".format],
    "date": [lambda n: (_START + timedelta(n)).date(), lambda n: f"2030-1-{n + 1}"],
    "timestamptz": [
        lambda n: _START + timedelta(n),
        lambda n: (_START + timedelta(n)).astimezone(timezone(timedelta(hours=2))),
        lambda n: f"2030-01-{n + 1} 01:00+01",
    ],
}


class History:
    def __init__(self, number):
        self.random = random = Random(f"{SEED} {number}")
        self.schema, self.key_type = f"h{number}", random.choice(list(KEYS))
        self.spellings = KEYS[self.key_type][: random.choice([1, 9])]
        self.renamed = random.choice([None, None, None, "id", "state"])
        self.ddl = self._ddl()
        rare = random.sample(["change a key", "by code", "parent", "upsert", "insert"], random.choice([0, 1, 1, 2]))
        self.kinds = ["broken"] * 3 + ["by key"] * 5 + ["wide"] * 3 + rare
        self.halves = [[self._write(step + half) for step in range(random.randint(2, 9))] for half in (0, 100)]

    def _ddl(self):
        choose, t = self.random.choice, f"{self.schema}.t"
        action = choose(["", "on delete cascade", "on delete set null", "deferrable initially deferred"])
        code = [
            ("before insert", t, "new.n := new.n + 1; return new"),
            ("before insert", t, "new.code := 'c' || new.born % 3; return new"),
            ("before update", t, "new.usr := (old.usr + 1) % 3; return new"),
            ("after insert", t, f"update {t} set state = 'old' where usr = new.usr and born < new.born; return null"),
            ("after insert", f"{self.schema}.p", f"update {t} set n = n + 100 where parent = new.id; return null"),
        ]
        function = f"{self.schema}_code"
        return f"""create schema {self.schema};
            create table {self.schema}.p (id int primary key); insert into {self.schema}.p values (0), (1);
            create table {t} (
                id {self.key_type} primary key, code text unique {choose(["", "", "", "default 'c0'"])}, born int,
                usr int {choose(["", "default 1"])}, state text default 'queued', n int default 0,
                parent int references {self.schema}.p {action}, is_broken bool);
            {trigger(*choose(code), function) if self.random.random() < 0.35 else ""}"""

    def _write(self, born):
        random, choose, t = self.random, self.random.choice, f"{self.schema}.t"
        key, code = {"id": choose(self.spellings)(random.randrange(5))}, {"code": f"c{random.randrange(3)}"}
        values = {"usr": choose([0, 1, 2, None]), "state": choose(["queued", "done", "x"]), "n": random.randrange(3)}
        some = dict(random.sample(sorted(values.items()), choose([1, 1, 2])))
        row = key | some | {"born": born, "parent": choose([0, 1, None])} | choose([{}, {}, code])
        change = choose([("update", dict([choose(sorted(values.items()))])), ("increment", {"n": 10}), ("delete",)])
        match choose(self.kinds):
            case "broken":
                return choose(["insert", "insert", "upsert", "transaction"]), t, row | {"is_broken": True}
            case "insert" | "upsert" as method:
                return method, t, row if method == "insert" else key | some
            case "by key":
                return change[0], t, *change[1:], key | choose([{}, {}, some])
            case "wide":
                return change[0], t, *change[1:], some
            case "by code":
                return change[0], t, *change[1:], code
            case "change a key":
                return "update", t, choose([code, {"id": self.spellings[0](random.randrange(5))}]), key
        return choose(["insert", "delete"]), f"{self.schema}.p", {"id": random.randrange(2)}


def send(db, method, *arguments):
    if method == "transaction":
        with db.transaction() as tx:
            tx.insert(*arguments)
    elif method in ("insert", "upsert"):
        getattr(db, method)(*arguments)
    else:
        getattr(db, method)(*arguments[:-1], where=arguments[-1])


def run_alone(twin, histories, applied):
    """Of the broken writes it runs those that were applied, and returns those that create a row.

    One of them may clash here with a row that has since gone. It would then have failed anyway, so its history says
    nothing.
    """
    created, contradictory = set(), set()
    with twin.connect(autocommit=True) as connection:
        for history in histories:
            rows = f"select count(*) from {history.schema}.t"
            for write in (each for half in history.halves for each in half):
                if "is_broken" in write[2] and (history.schema, write[2]["born"]) not in applied:
                    continue
                before = connection.execute(rows).fetchone()
                send(alone := Alone(connection), *write)
                if alone.failures and "is_broken" in write[2]:
                    contradictory.add(history.schema)
                if "is_broken" in write[2] and connection.execute(rows).fetchone() > before:
                    created.add((history.schema, write[2]["born"]))
    return {(schema, born) for schema, born in created if schema not in contradictory}


def run_and_retry(op, histories):
    """Returns the broken writes that failed, and those that the retry applied, by their schemas and `born`."""
    aliases = {f"{each.schema}.t": Alias(columns={each.renamed: "renamed"}) for each in histories if each.renamed}
    configure(op.stack, aliases=aliases)
    op.sql("".join(f"alter table {each.schema}.t add constraint broken check (not is_broken);" for each in histories))
    for half in (0, 1):
        with op.stack.producer().buffered() as buffer:
            for write in (write for each in histories for write in each.halves[half]):
                send(buffer, *write)
        op.drain()
        for each in (each for each in histories if each.renamed and not half and " function " not in each.ddl):
            op.sql(f"alter table {each.schema}.t rename {each.renamed} to renamed")
    op.sql("".join(f"alter table {each.schema}.t drop constraint broken;" for each in histories))
    failed = """select split_part(destination, '.', 1), jsonb_path_query_first(payload, '$.**.born')::int
                from pgsluice.failed where message like '%"broken"'"""
    before = set(op.sql(failed))
    op.stack.cli("failed", "retry", "--yes", "--sqlstate", "23514", check=False)
    return before, before - set(op.sql(failed))


@pytest.mark.timeout(120 + HISTORIES)
def test_a_restored_row_is_as_if_its_insert_had_never_failed(postgres, operate):
    seen = Counter()
    for first in range(0, HISTORIES, HISTORIES_A_RUN):
        histories = [History(number) for number in range(first, min(HISTORIES, first + HISTORIES_A_RUN))]
        op = operate("create extension citext", queue=QUEUES[first // HISTORIES_A_RUN % 2])
        with Stack(postgres, "create extension citext") as twin:
            for history in histories:
                twin.sql(history.ddl), op.sql(history.ddl)
            failed, applied = run_and_retry(op, histories)
            by_schema = {each.schema: each for each in histories}
            for schema, born in sorted(run_alone(twin, histories, applied)):
                ours, theirs = (side.sql(f"select t::text from {schema}.t where born = {born}") for side in (op, twin))
                story = [by_schema[schema].ddl, *(write for half in by_schema[schema].halves for write in half)]
                assert ours == theirs, "\n".join(map(str, [f"the row born {born} differs:", *story]))
                seen["restored" if ours else "restored and deleted again"] += 1
        seen.update({"failed": len(failed), "not applied": len(failed - applied)})
        op.stack.close()
    print(dict(seen))
    assert seen["restored"] > seen["failed"] / 10 and seen["restored and deleted again"] and seen["not applied"]
