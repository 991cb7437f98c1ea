"""Multi-host URLs, PgBouncer and timeouts, as docs/availability.md describes them."""

import psycopg
import pytest

from faults import topologies
from faults.counting import LOG, assert_each_once, enqueue
from faults.harness.proxy import Proxy
from pgsluice import OutcomeUnknown
from support import QUEUES, Stack, eventually
from support.code import trigger


def point_at(stack, database_url):
    stack.env["PGSLUICE_DATABASE_URL"] = database_url
    if stack.queue == "postgres":
        stack.env["PGSLUICE_QUEUE_URL"] = stack.queue_url = database_url


@pytest.mark.parametrize("queue", QUEUES)
def test_a_multi_host_url_follows_a_promoted_standby(queue):
    with (
        topologies.own_postgres() as primary,
        Stack(primary, LOG, queue=queue) as stack,
        topologies.postgres_copy(primary, "--write-recovery-conf") as standby,
    ):
        standby.start()
        stack.sql("alter system set synchronous_standby_names = '*'")
        stack.sql("select pg_reload_conf()")
        replication = "select sync_state from pg_stat_replication"
        eventually(lambda: stack.sql(replication) == [("sync",)], "the standby is synchronous")
        # The standby comes first, and nothing in the URL says to pass it over.
        hosts = f"127.0.0.1:{standby.port},127.0.0.1:{primary.port}"
        point_at(stack, f"postgresql://postgres@{hosts}/{stack.database}")
        stack.serve(ready=False)
        producer = stack.producer()
        enqueue(producer, range(100))
        producer.flush(timeout=30)
        enqueue(producer, range(100, 200))
        primary.crash()
        stack.database_url = standby.url_for(stack.database)
        stack.sql("select pg_promote()")
        enqueue(producer, range(200, 300))
        producer.flush(timeout=30)
        assert_each_once(stack, range(300))


@pytest.mark.parametrize("queue", QUEUES)
def test_pgbouncer_in_transaction_mode(postgres, queue):
    tables = f"{LOG}; create table totals (id int primary key, total int check (total < 1000))"
    with Stack(postgres, tables, queue=queue) as stack, topologies.pgbouncer(postgres) as port:
        point_at(stack, f"postgresql://postgres@127.0.0.1:{port}/{stack.database}")
        open_server_connections(stack.env["PGSLUICE_DATABASE_URL"], 4)
        stack.serve()
        producer = stack.producer()
        # More rounds than psycopg needs before it prepares a statement.
        for turn in range(8):
            producer.insert_many("log", ({"n": n} for n in range(turn * 500, (turn + 1) * 500)))
            producer.upsert_many("totals", ({"id": n, "total": turn} for n in range(500)))
            with producer.transaction() as tx:
                row = tx.insert("totals", {"id": 500 + turn, "total": 0})
                tx.increment("totals", {"total": 7}, where={"id": row["id"]})
            producer.flush(timeout=30)
        assert_each_once(stack, range(4000))
        producer.insert("totals", {"id": -1, "total": 1000})
        producer.flush(timeout=30, check=False)
        assert stack.sql("select total, count(*) from totals group by 1") == [(7, 508)]
        assert stack.status()["failed"] == 1


def test_resetting_a_session_behind_pgbouncer_keeps_its_encoding_and_time_zone(postgres):
    body = "perform set_config('timezone', 'Asia/Tokyo', false); assert new.n % 9 > 0; return new"
    with Stack(postgres) as stack, topologies.pgbouncer(postgres) as port:
        stack.sql("create table t (n int, label text, at timestamptz);" + trigger("before insert", "t", body))
        stack.sql(f"alter database {stack.database} set client_encoding = 'latin1'")
        point_at(stack, f"postgresql://postgres@127.0.0.1:{port}/{stack.database}")
        stack.producer().insert_many("t", [{"n": n, "label": "é猫", "at": "2031-01-01 00:00"} for n in range(90)])
        stack.drain()
        found = "select count(*), length(label), at = '2031-01-01 00:00+00' from t group by 2, 3"
        assert stack.sql(found) == [(80, 2, True)]


@pytest.mark.parametrize("queue", QUEUES)
def test_an_error_at_commit_fails_its_write_though_pgbouncer_then_changes_backends(postgres, queue):
    tables = """create table p (id int primary key); insert into p values (1);
                create table t (p int references p initially deferred, at bigint default txid_current())"""
    with Stack(postgres, tables, queue=queue) as stack, topologies.pgbouncer(postgres) as port:
        point_at(stack, f"postgresql://postgres@127.0.0.1:{port}/{stack.database}")
        open_server_connections(stack.env["PGSLUICE_DATABASE_URL"], 4)
        stack.producer().insert_many("t", [{"p": 1 + (n % 5 == 4)} for n in range(20)])
        stack.drain(timeout=30)
        assert stack.sql("select (select count(*) from t), count(*) from pgsluice.failed") == [(16, 4)]


def test_a_producer_gives_up_on_a_database_that_has_stopped_answering(postgres):
    with Stack(postgres, LOG, queue="postgres") as stack, Proxy("postgres", postgres.port) as link:
        producer = stack.producer(f"postgresql://postgres@127.0.0.1:{link.port}/{stack.database}", timeout=0)
        producer.insert("log", {"n": 0})
        with link.stalled(), pytest.raises(OutcomeUnknown):
            producer.insert("log", {"n": 1})


def open_server_connections(url, count):
    connections = [psycopg.connect(url) for _ in range(count)]
    for connection in connections:
        connection.execute("select")
    for connection in connections:
        connection.commit()
        connection.close()
