"""Values for receipts, tokens, and many callers that wait at once."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgsluice import AsyncProducer, InvalidSetting, OutcomeUnknown, ValuesUnavailable, WaitTimeout, WriteFailed
from pgsluice._send.polling import Poller
from pgsluice._send.tokens import Token
from pgsluice_coordinator.queues.redis import source
from pgsluice_writer.commit import session
from pgsluice_writer.errors import Cause, Setback
from support import Stack, eventually
from support.twins import drain_here, serve_here

TABLE = "create table t (id serial primary key, n int check (n >= 0), note text);"
OWN_TRANSACTIONS = """create function tell() returns trigger language plpgsql as $$ begin notify x; return null; end $$;
    create trigger tell after insert on t for each row execute function tell();"""
TYPES = """create type mood as enum ('ok'); create type pair as (a int, b text); create domain day as date;
    create table v (
        a bool default true, b numeric default 1.50, c float8 default 0.1::float8 + 0.2, d float4 default 0.1,
        e timestamptz default '2030-01-02 03:04:05.678901+02', f day default '2030-01-02',
        g interval default '-1 mon 2 s', h timestamp[] default '{2030-01-02}', i tstzrange default '[2030-01-02,)',
        j bytea default '\\x00ff', k jsonb default '{"é": [1]}', l uuid default gen_random_uuid(), m mood default 'ok',
        n pair default (null, null), o inet default '10.0.0.1', p char(3) default 'é', q text,
        r int[] default '{{1,NULL}}', s timetz default '01:02+03')"""


def test_values_are_what_psycopg_would_load_whatever_the_services_settings(any_stack):
    any_stack.sql(TYPES)
    names = list("abcdefghijklmnopqrs")
    receipt = any_stack.producer().insert("v", {}, returning=names)
    for setting in (
        "DateStyle = 'SQL, DMY'",
        "IntervalStyle = iso_8601",
        "extra_float_digits = 0",
        "bytea_output = escape",
    ):
        any_stack.sql(f"alter database {any_stack.database} set {setting}")
    drain_here(any_stack)
    any_stack.sql(f"alter database {any_stack.database} reset all")
    [stored], [returned] = any_stack.sql("table v"), receipt.wait(5)
    assert [(type(value), value) for value in returned.values()] == [(type(value), value) for value in stored]


@pytest.mark.parametrize("code", ["", OWN_TRANSACTIONS], ids=["shared", "a transaction each"])
def test_each_receipt_gets_its_own_rows_beside_failures_and_repeats(any_stack, code):
    any_stack.sql(TABLE + code)
    with any_stack.producer().buffered() as buffer:
        inserts = {n: buffer.insert("t", {"n": n}, returning="id") for n in [*range(40), -1, *range(40, 80)]}
        first, repeat = (buffer.insert("t", {"n": 99}, returning=["n"], idempotency_key="k") for _ in range(2))
        plain = buffer.insert("t", {"n": 99})
        several = buffer.increment("t", {"n": 1}, where={"n": 99}, returning=["n"])
        with buffer.transaction() as tx:
            parent = tx.insert("t", {"n": 500}, returning=["n"])
            tx.insert("t", {"n": 501, "note": parent["id"]})
            tx.delete("t", where={"n": 501}, returning=["note"])
    drain_here(any_stack)
    ids = dict(any_stack.sql("select n, id from t"))
    with pytest.raises(WriteFailed):
        inserts.pop(-1).wait(5)
    assert {n: receipt.wait(5) for n, receipt in inserts.items()} == {n: [{"id": ids[n]}] for n in range(80)}
    assert [each.wait(5) for each in (first, repeat, plain, several)] == [[{"n": 99}], [], None, [{"n": 100}] * 2]
    assert tx.receipt.wait(5) == tx.receipt.wait(0) == [{"n": 500}, {"note": str(ids[500])}]


def test_values_are_the_same_after_a_crash_between_commit_and_acknowledgement(stack, monkeypatch):
    stack.sql(TABLE)
    receipts = [stack.producer().insert("t", {"n": n}, returning=["id", "n"]) for n in range(3)]

    async def crash(*_):
        monkeypatch.undo()
        raise Setback(Cause.QUEUE, "the acknowledgement was lost")

    monkeypatch.setattr(source.RedisSource, "acknowledge", crash)
    drain_here(stack)
    assert [tuple(each.wait(5)[0].values()) for each in receipts] == stack.sql("select id, n from t order by n")


def test_values_that_cannot_be_given_do_not_pass_for_a_failure(any_stack):
    any_stack.sql(TABLE + "alter table t add at date default 'infinity'")
    db = any_stack.producer()
    large, endless = db.insert("t", {"note": "x" * 300_000}, returning=["note"]), db.insert("t", {}, returning=["at"])
    misspelled = db.insert("t", {}, returning=["nte"])
    drain_here(any_stack)
    for receipt, reason in [(large, "over 256 KiB"), (endless, "Python cannot hold")]:
        with pytest.raises(ValuesUnavailable, match=f"is committed.*{reason}"):
            receipt.wait(5)
    with pytest.raises(WriteFailed, match='did you mean "note"'):
        misspelled.wait(5)
    assert any_stack.value("select count(*) from t") == 2


def test_a_write_of_very_many_rows_changes_them_all_and_the_service_reads_only_some(stack, monkeypatch):
    stack.sql("create table t as select 1 as n, null::text as note from generate_series(1, 200000)")
    counts, reply_of = [], session.reply_of
    monkeypatch.setattr(session, "reply_of", lambda c, result: counts.append(result.ntuples) or reply_of(c, result))
    receipt = stack.producer().update("t", {"n": 2}, where={"n": 1}, returning=["note"])
    drain_here(stack)
    with pytest.raises(ValuesUnavailable, match="over 256 KiB"):
        receipt.wait(5)
    assert max(counts) < stack.value("select count(*) from t where n = 2") == 200_000


def test_redis_keeps_a_bounded_amount_of_values(stack, monkeypatch):
    monkeypatch.setattr(source, "RECEIPTS_SHARE", 50_000 / source.default_queue_bytes(stack.redis.client.info()))
    stack.sql(TABLE)
    db, receipts = stack.producer(), []
    with serve_here(stack):
        for _ in range(20):
            receipts.append(db.insert("t", {"note": "x" * 10_000}, returning=["note"]))
            db.flush(10)
    assert stack.redis.client.memory_usage("{pgsluice}:returned", samples=0) < 60_000
    assert receipts[-1].wait(5) == [{"note": "x" * 10_000}]
    with pytest.raises(ValuesUnavailable, match="no longer kept"):
        receipts[0].wait(5)


def test_a_token_stands_for_its_receipt_in_another_producer(any_stack):
    any_stack.sql(TABLE)
    db, other = any_stack.producer(), any_stack.producer()
    rows = [{"n": -1 if n in (9000, 9001, 19_999) else n} for n in range(20_000)]
    good, bad, empty = db.insert("t", {"n": 1}, returning=["n"]), db.insert_many("t", rows), db.insert_many("t", [])
    db.insert_many("t", [{"n": -1}])
    assert max(len(good.token), len(bad.token)) < 160
    with pytest.raises(WaitTimeout):
        other.receipt(good.token).wait(0)
    drain_here(any_stack)
    assert (other.receipt(good.token).wait(5), other.receipt(empty.token).wait(5)) == ([{"n": 1}], None)
    with pytest.raises(WriteFailed, match="3 of the rows failed, and the first is at index 9000") as caught:
        other.receipt(bad.token).wait(5)
    assert (caught.value.row, caught.value.failed, caught.value.sqlstate) == (9000, 3, "23514")
    for broken in ("", good.token[:-9], "é", None):
        with pytest.raises(InvalidSetting, match="not a receipt's token"):
            other.receipt(broken)


def edited(token, like):
    """The signature of one token, with the writes of another: what a client gets by changing a number in its own."""
    return Token.parse(like)._replace(signature=Token.parse(token).signature).text


def test_a_token_that_is_changed_to_name_another_write_tells_nothing_of_it(any_stack):
    any_stack.sql(TABLE)
    db, other = any_stack.producer(), any_stack.producer()
    mine, *theirs = (db.insert("t", {"n": n}, returning=["n"]).token for n in (1, 2, -1))
    if any_stack.queue == "postgres":
        with any_stack.connect() as connection:
            theirs.append(db.using(connection).insert("t", {"n": 3}, returning=["n"]).token)
    drain_here(any_stack)
    for token in theirs:
        with pytest.raises(InvalidSetting, match="not a receipt's token"):
            other.receipt(edited(mine, like=token)).wait(5)
    script = f"from pgsluice import Producer; r = Producer().receipt({mine!r}); print(r.wait(5), r.token)"
    assert any_stack.run(sys.executable, "-c", script).stdout == f"[{{'n': 1}}] {mine}\n"


def test_a_token_tells_nothing_once_the_queue_has_no_key_to_check_it_by(any_stack):
    any_stack.sql(TABLE)
    token = any_stack.producer().insert("t", {"n": 1}, returning=["n"]).token
    drain_here(any_stack)
    if any_stack.redis:
        any_stack.redis.client.hdel(*any_stack.redis.client.keys("*producer*"), "token")
    else:
        any_stack.sql("update pgsluice.producers set token = null")
    with pytest.raises(OutcomeUnknown):
        any_stack.producer().receipt(token).wait(5)


def test_a_write_in_the_applications_transaction_returns_values_and_has_a_token(postgres):
    with Stack(postgres, TABLE, queue="postgres") as stack:
        with stack.connect() as connection:
            token = stack.producer().using(connection).insert("t", {"n": 5}, returning=["n"]).token
        drain_here(stack)
        assert stack.producer().receipt(token).wait(5) == [{"n": 5}]


@pytest.fixture
def questions(monkeypatch):
    """How many spans each question to the queue was about."""
    sizes, answer = [], Poller._answer
    monkeypatch.setattr(
        Poller, "_answer", lambda self, spans, allowed: sizes.append(len(spans)) or answer(self, spans, allowed)
    )
    return sizes


def test_threads_share_their_questions_and_keep_their_own_timeouts(any_stack, questions):
    any_stack.sql(TABLE)
    db = any_stack.producer()
    receipts = [db.insert("t", {"n": n}, returning=["n"]) for n in range(50)]
    with ThreadPoolExecutor(50) as pool:
        waits = [pool.submit(receipt.wait, 60) for receipt in receipts]
        eventually(lambda: 50 in questions, "one question covers every waiter")
        with pytest.raises(WaitTimeout):
            receipts[0].wait(0.05)
        drain_here(any_stack)
        assert [wait.result() for wait in waits] == [[{"n": n}] for n in range(50)]


def test_tasks_share_their_questions_and_outlive_one_that_is_cancelled(any_stack, questions):
    any_stack.sql(TABLE)

    async def run():
        async with AsyncProducer(any_stack.queue_url) as db:
            async with db.buffered() as buffer:
                receipts = [await buffer.insert("t", {"n": n}, returning=["n"]) for n in range(700)]
            first, *waits = [asyncio.create_task(receipt.wait(60)) for receipt in receipts]
            await asyncio.sleep(0)
            first.cancel()
            await asyncio.to_thread(drain_here, any_stack)
            return await asyncio.gather(*waits)

    assert asyncio.run(run()) == [[{"n": n}] for n in range(1, 700)]
    assert len(questions) < 700
