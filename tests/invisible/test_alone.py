"""Only a write that ran alone is condemned, and the service stands in for the server only where that cannot show."""

from datetime import UTC, datetime

import pytest

from pgsluice_coordinator.schedule import sizing
from support import eventually
from support.code import function, trigger
from support.twins import configure, drain_here, serve_here, start_at_full_size

ROWS = 200


def stamp(events, body="new.at := now()"):
    return trigger(f"before {events}", "t", f"{body}; return new", "stamp")


@pytest.fixture(autouse=True)
def full_batches(monkeypatch):
    start_at_full_size(monkeypatch)


def drained(stack, ddl, writes, query):
    stack.sql(ddl)
    with stack.producer().buffered() as buffer:
        writes(buffer)
    drain_here(stack)
    assert stack.sql("select sqlstate, message from pgsluice.failed") == []
    return stack.sql(query)


def test_a_row_with_an_unvalidated_foreign_key_can_be_updated_twice(twins):
    ddl = f"""create table p (id int primary key); create table c (id int primary key, p int, n int check (n > 0));
              insert into c select generate_series(1, {ROWS}), 9;
              alter table c add foreign key (p) references p not valid"""
    assert twins.check(ddl, lambda db: db.update_many("c", [{"id": 1 + n % 70, "n": 1 + n} for n in range(ROWS)])) == []


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("timestamptz", "now"),
        ("timestamp", " NOW "),
        ("timestamptz[]", "{now}"),
        ("tstzrange", "[now,)"),
        ("moment", "now()"),
    ],
)
def test_the_text_now_is_a_later_time_for_each_write(any_stack, kind, text):
    def writes(db):
        db.upsert_many("t", [{"id": 1, "v": n, "at": text} for n in range(ROWS)], if_newer="at")

    ddl = f"create domain moment as timestamptz; create table t (id int primary key, v int, at {kind})"
    assert drained(any_stack, ddl, writes, "select v from t") == [(ROWS - 1,)]


def test_the_word_now_in_other_text_costs_nothing(stack):
    stack.sql("create table t (note text, at timestamptz)")
    stack.producer().insert_many("t", [{"note": "now", "at": "2030-01-01"}] * ROWS)
    assert set(drain_here(stack).forms) == {"unnest"}


@pytest.mark.parametrize(
    "ddl",
    [
        "create table t (id int, born timestamptz default now(), at timestamptz);" + stamp("insert"),
        "create table t (id int, born timestamptz default now(), at timestamptz default current_timestamp)",
    ],
)
def test_a_write_sees_one_time_and_the_next_a_later_one(stack, ddl):
    query = "select count(distinct at) from t where at = born"
    assert drained(stack, ddl, lambda db: db.insert_many("t", [{"id": 1}] * ROWS), query) == [(ROWS,)]


def test_a_transaction_sees_one_time_in_its_stamps_and_its_defaults(stack):
    def writes(db):
        for n in range(ROWS):
            with db.transaction() as tx:
                tx.update("t", {"id": n}, where={"id": n})
                tx.insert("log", {"id": n})

    ddl = f"""create table t (id int primary key, at timestamptz); insert into t select generate_series(0, {ROWS});
              create table log (id int, at timestamptz default now());{stamp("update")}"""
    assert drained(stack, ddl, writes, "select count(distinct at) from t join log using (id, at)") == [(ROWS,)]


def test_a_statements_time_moves_within_a_transaction(stack):
    def writes(db):
        for n in range(ROWS):
            with db.transaction() as tx:
                tx.insert("t", {"id": n}), tx.insert("t", {"id": n})

    ddl = "create table t (id int, at timestamptz default statement_timestamp(), unique (id, at))"
    assert drained(stack, ddl, writes, "select count(*) from t") == [(2 * ROWS,)]


def test_a_comparison_of_whole_rows_sees_each_stamp(stack):
    counting = "new.at := now(); if new is distinct from old then new.version := old.version + 1; end if"
    ddl = "create table t (id int primary key, v int, version int, at timestamptz); insert into t values (1, 1, 0);"
    writes = [{"id": 1, "v": 1}] * ROWS
    assert drained(
        stack, ddl + stamp("update", counting), lambda db: db.update_many("t", writes), "select version from t"
    ) == [(ROWS,)]


def test_a_table_with_an_id_default_times_and_an_update_stamp_stays_quick(stack):
    stack.sql(
        """create table t (id bigserial primary key, code int unique, n int,
                                 born timestamptz default now(), at timestamptz default now());"""
        + stamp("update")
    )
    db = stack.producer()
    db.insert_many("t", [{"code": n} for n in range(ROWS)])
    db.update_many("t", [{"id": 1 + n % 10, "n": n} for n in range(5 * ROWS)])
    assert drain_here(stack).forms == {"unnest": ROWS, "merged": 5 * ROWS}


def test_ids_are_drawn_under_the_tables_lock(stack):
    stack.sql(f"create table t (id serial primary key, n int); insert into t (n) select generate_series(1, {ROWS})")
    db = stack.producer()
    with serve_here(stack), stack.connect() as job:
        job.execute("lock table t")
        receipt = db.insert_many("t", [{"n": 0}] * ROWS)
        eventually(lambda: stack.sql("select 1 from pg_locks where not granted"), "the inserts wait")
        job.execute(
            f"insert into t select generate_series({ROWS + 1}, {3 * ROWS}); select setval('t_id_seq', {3 * ROWS})"
        )
        job.commit()
        receipt.wait(20)
    assert stack.value("select min(id) from t where n = 0") > 3 * ROWS


@pytest.mark.parametrize(
    "sequence", ["int generated always as identity (maxvalue 90)", "smallint default nextval('wide')"]
)
def test_the_last_ids_of_a_sequence_are_all_used(stack, sequence):
    stack.sql(f"create sequence wide start {32767 - 89}; create table t (id {sequence}, n int)")
    stack.producer().insert_many("t", [{"n": n} for n in range(100)])
    drain_here(stack)
    assert stack.sql("select count(*), max(n) from t") == [(90, 89)]


def test_a_sequences_cache_is_not_thrown_away(stack, monkeypatch):
    monkeypatch.setattr(sizing, "size_for", lambda cost, width, guess: sizing.Size(2, "time", 1e-6))
    ddl = "create table t (id int generated always as identity (cache 1000), n int)"
    assert drained(stack, ddl, lambda db: db.insert_many("t", [{"n": 1}] * ROWS), "select max(id) < 10000 from t") == [
        (True,)
    ]


def test_code_that_reads_a_sequence_sees_its_own_writes_id(stack):
    ddl = "create table t (id serial, n int, seen int);" + stamp(
        "insert", "new.seen := (select last_value from t_id_seq)"
    )
    query = "select count(*) from t where seen = id"
    assert drained(stack, ddl, lambda db: db.insert_many("t", [{"n": 1}] * ROWS), query) == [(ROWS,)]


def test_time_ordered_uuids_rise_in_the_order_accepted(stack):
    if stack.value("select to_regprocedure('uuidv7()') is null"):
        pytest.skip("uuidv7() came with PostgreSQL 18")

    def writes(db):
        for n in range(5 * ROWS):
            db.insert("t", {"n": n, "note": "x"} if n % 3 else {"n": n})

    ddl = "create table t (id uuid primary key default uuidv7(), n int, note text)"
    assert drained(stack, ddl, writes, "select n from t order by id") == [(n,) for n in range(5 * ROWS)]


@pytest.mark.parametrize("place", ["old", "new", "$user"])
def test_code_finds_its_table_wherever_the_server_would(stack, place):
    schema = f"owner_{stack.database}" if place == "$user" else place
    ddl = f"create table t (id int); create schema {schema}; create table {schema}.log (at timestamptz default now());"
    ddl += trigger(
        "after insert", "t", f"insert into {'' if place == '$user' else f'{place}.'}log default values; return null"
    )
    if place == "$user":
        ddl += f"create role {schema} superuser; alter function f security definer; alter function f owner to {schema}"
    query = f"select count(distinct at) from {schema}.log"
    assert drained(stack, ddl, lambda db: db.insert_many("t", [{"id": 1}] * ROWS), query) == [(ROWS,)]


def test_a_cascade_follows_the_insert_of_the_childs_other_parent(twins):
    def writes(db):
        db.insert_many("members", [{"team": 2, "person": n} for n in range(3000, 0, -1)])
        db.update("projects", {"team": 2}, where={"id": 1})

    ddl = """create table members (team int, person int, primary key (team, person)); insert into members values (1, 1);
             create table projects (id int primary key, team int, unique (id, team)); insert into projects values (1,
             1); create table tasks (project int, team int, person int, foreign key (team, person) references members,
                                 foreign key (project, team) references projects (id, team) on update cascade);
             insert into tasks values (1, 1, 1)"""
    assert twins.check(ddl, writes) == []


def test_a_condition_compares_a_value_before_its_domain_rounds_it(twins):
    ddl = f"""create domain whole as timestamptz(0); create table t (id int primary key, v int, at whole);
              insert into t select generate_series(1, {ROWS}), 0, '2030-01-01Z'"""
    rows = [{"id": n, "v": 1, "at": datetime(2030, 1, 1, 0, 0, 0, 300_000, UTC)} for n in range(ROWS)]
    assert twins.check(ddl, lambda db: db.update_many("t", rows, if_newer="at")) == []


@pytest.mark.parametrize("publication", ["for table t", "for all tables"])
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_published_table_is_merged_only_if_the_configuration_lists_it(stack, publication, is_listed):
    stack.sql(
        f"create table t (id int primary key, n int); insert into t values (1); create publication p {publication}"
    )
    configure(stack, merge_published=("t",) * is_listed)
    stack.producer().update_many("t", [{"id": 1, "n": n} for n in range(ROWS)])
    assert ("merged" in drain_here(stack).forms) == is_listed
    assert ("merge_published" in stack.cli("explain", "t").stdout) != is_listed


@pytest.mark.parametrize(
    ("body", "is_quick"),
    [
        ("update posts set n = n + 1", True),
        ("perform from posts", True),
        ("insert into posts (n, at) values (1, null)", True),
        ("insert into posts (n) values (1)", False),
        ("update posts set at = default", False),
        ("update posts set title = 'x'", False),
    ],
)
def test_code_is_charged_only_with_what_its_own_verb_and_columns_run(stack, body, is_quick):
    stack.sql(
        "create table posts (n int, title text, at timestamptz default now()); create table t (id int);"
        + trigger("after update of title", "posts", "notify titles; return null", "retitled")
        + trigger("after insert", "t", f"{body}; return null")
    )
    explained = stack.cli("explain", "t").stdout
    assert ("a transaction for each write" not in explained) == is_quick
    assert is_quick or (("posts.at" in explained or "retitled" in explained) and "To make it quicker" in explained)


def test_a_table_that_code_names_and_that_cannot_be_found_may_be_any(stack):
    stack.sql(
        "create table t (id int);"
        + function("g()", "perform from nowhere")
        + trigger("after insert", "t", "perform g(); return null")
    )
    explained = stack.cli("explain", "t").stdout
    assert "nowhere, which cannot be found" in explained and "every table" in explained
