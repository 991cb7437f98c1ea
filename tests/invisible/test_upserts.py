"""Which index an upsert means, and the conditions under which a row is left alone."""

from decimal import Decimal

import pytest

from pgsluice import Index, InvalidWrite, Merge, WriteFailed
from pgsluice.testing import RecordingProducer
from support.twins import drain_here, serve_here

USERS = "create table u (email text, name text, gone bool not null default false);"
AUDITED = """create table audit (id int);
    create function note() returns trigger language plpgsql as $$
        begin insert into audit values (new.id); return null; end $$;
    create trigger note after update on t for each row execute function note();"""


def people(db, key):
    for n in range(300):
        db.upsert("u", {"email": "aAbcdefghi"[n % 10], "name": str(n), "gone": n % 7 == 0}, key=key)


@pytest.mark.parametrize("key", ["email", Index("it's odd")], ids=["columns", "name"])
@pytest.mark.parametrize(
    "index", ["(email)", "(email) where not gone", "(lower(email))", "(lower(email)) where name <> '%s'"]
)
def test_an_upsert_finds_its_index(twins, index, key):
    ddl = USERS + f"""create unique index "it's odd" on u {index}"""
    twins.check(ddl, lambda db: people(db, key if hasattr(db, "with_tags") else "email"))
    [(usual_form, _)] = twins.recorder.forms.most_common(1)
    assert usual_form == ("reference" if "lower" in index else "unnest" if "where" in index else "merged")


def test_an_ambiguous_or_missing_index_fails_with_the_candidates(any_stack):
    any_stack.sql(
        USERS + "create unique index live on u (email) where not gone; create unique index folded on u (lower(email))"
    )
    db = any_stack.producer()
    ambiguous, missing, named = (
        db.upsert("u", {"email": "a"}, key=key) for key in ("email", Index("x"), Index("live"))
    )
    drain_here(any_stack)
    for receipt, sqlstate in [(ambiguous, "42P10"), (missing, "42704")]:
        with pytest.raises(WriteFailed, match=rf'"live", "folded".*{sqlstate}'):
            receipt.wait(5)
    assert named.wait(5) is None


def test_an_index_that_is_replaced_under_its_name_is_followed(stack):
    stack.sql(USERS + "create unique index live on u (email) where not gone")
    db = stack.producer()
    with serve_here(stack):
        db.upsert("u", {"email": "a", "name": "first"}, key=Index("live")).wait(10)
        stack.sql("create unique index next on u (lower(email)); drop index live")
        db.upsert("u", {"email": "A", "name": "second"}, key=Index("next")).wait(10)
        stack.sql("alter index next rename to live")
        db.upsert("u", {"email": "A", "name": "third"}, key=Index("live")).wait(10)
    assert stack.sql("select email, name from u") == [("a", "third")]


def test_a_document_that_holds_its_own_key_is_still_written(stack):
    stack.sql("create table d (doc jsonb); create unique index by_id on d ((doc ->> 'id'))")
    db = stack.producer()
    for doc in ({"id": 1, "a": 1}, {"id": 1, "b": 2}, Merge({"id": 1, "c": 3})):
        db.upsert("d", {"doc": doc}, key=Index("by_id"))
    drain_here(stack)
    assert stack.sql("table d") == [({"id": 1, "b": 2, "c": 3},)]


@pytest.mark.parametrize("method", ["upsert_many", "update_many"])
@pytest.mark.parametrize(
    ("kind", "stored", "same", "changed"),
    [
        ("json", {"b": 1, "a": 2}, {"b": 1, "a": 2}, {"a": 2, "b": 1}),
        ("numeric(5, 2)", Decimal("1.5"), Decimal("1.504"), Decimal("1.51")),
        ("char(4)", "a", "a ", "b"),
        ("citext", "a", "a", "A"),
        ("point", "(1,2)", "(1.0,2)", None),
        ("int[]", None, None, []),
    ],
)
@pytest.mark.parametrize("audit", ["", AUDITED], ids=["set statements", "a statement each"])
def test_only_a_change_to_what_is_stored_makes_a_new_row_version(twins, method, kind, stored, same, changed, audit):
    twins.create(f"create table t (id int primary key, v {kind});" + audit)
    db, versions = twins.stack.producer(), "select xmin::text from t order by id"
    db.insert_many("t", [{"id": n, "v": stored} for n in range(8)]).wait(10)
    before = twins.batched.execute(versions).fetchall()
    getattr(db, method)("t", [{"id": n, "v": changed if n == 7 else same} for n in range(8)], skip_unchanged=True).wait(
        10
    )
    after = twins.batched.execute(versions).fetchall()
    assert after[:7] == before[:7] and after[7] != before[7]
    assert not audit or twins.batched.execute("table audit").fetchall() == [(7,)]


def test_text_that_is_too_long_does_not_pass_for_unchanged(twins):
    ddl = "create table t (id int primary key, v varchar(3)); insert into t values (1, 'abc')"
    assert twins.check(ddl, lambda db: db.update("t", {"v": "abcd"}, where={"id": 1}, skip_unchanged=True)) == ["22001"]


def test_a_stale_update_is_not_counted_as_one_that_found_no_row(twins):
    def writes(db):
        rows = [{"id": n % 8, "at": n * 7 % 5, "seq": n * 3 % 11} for n in range(200)]
        db.update_many("t", rows, if_newer=("at", "seq"))

    twins.check(
        "create table t (id int primary key, at int, seq int); insert into t select generate_series(0, 7)", writes
    )
    assert twins.recorder.forms["merged"] > 100
    assert not any(batch.outcome.unmatched for batch in twins.recorder.batches)


@pytest.mark.parametrize(
    ("write", "fix"),
    [
        (lambda db: db.update("t", {"n": 1}, where={"id": 1}, if_newer="at"), "must set it"),
        (lambda db: db.update_many("t", [{"id": 1, "n": 1}], key=Index("i")), "name the key's columns"),
        (lambda db: db.upsert("t", {"id": 1}, key=Index("")), "index name"),
        (lambda db: db.upsert("t", {"id": 1}, if_newer=()), "list of names"),
        (lambda db: db.upsert("t", {"id": 1}, guard=True), "inside `with db.transaction"),
        (lambda db: db.upsert("t", {"id": 1}, returning="*"), "list them"),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(write, fix):
    with pytest.raises(InvalidWrite, match=fix):
        write(RecordingProducer())
