"""Routine things around the database that must not stop the service, or fail a good write."""

import os
import subprocess
from datetime import date

import pytest

from faults import topologies
from faults.counting import LOG, assert_each_once, enqueue, logged
from faults.test_database_connections import point_at
from pgsluice_coordinator import health
from pgsluice_coordinator.election import heartbeat
from pgsluice_coordinator.queues.postgres.unseen import MAX_GAPS
from pgsluice_ops.servers import postgres_program
from support import QUEUES, QUEUES_BY_LENGTH, Stack, eventually, free_port
from support.code import function, trigger
from support.scraping import scrape
from support.twins import drain_here, serve_here


@pytest.mark.parametrize("queue", QUEUES)
def test_thousands_of_audited_writes_through_pgbouncer(postgres, queue):
    """From 1.24 it tracks named statements, and cuts off a client that uses one which it has forgotten."""
    audit = trigger("after insert", "log", "insert into audit values (new.n, txid_current()); return null")
    ddl = f"{LOG}; create table audit (n int, transaction_id bigint); {audit}"
    with Stack(postgres, ddl, queue=queue) as stack, topologies.pgbouncer(postgres) as port:
        point_at(stack, f"postgresql://postgres@127.0.0.1:{port}/{stack.database}")
        enqueue(stack.producer(), range(4000))
        assert "tried again" not in stack.drain().stderr
        assert_each_once(stack, range(4000))
        assert stack.value("select count(distinct transaction_id) from audit") == 4000


@pytest.mark.long
def test_a_long_statement_with_much_data_behind_it_runs_once(stack):
    work = "perform nextval('starts'), pg_sleep(seconds)"
    stack.sql("create sequence starts;" + function("work(seconds int, padding text)", work))
    db = stack.producer()
    with serve_here(stack):
        db.call("work", [0, ""]).wait(30)
        stack.cli("pause", "work")
        db.call("work", [17, ""])
        for _ in range(10):
            db.call("work", [0, "x" * 40_000])
        stack.cli("resume", "work")
        db.flush(60)
    assert stack.value("select last_value from starts") == 12


def test_a_lock_on_the_services_own_table_leaks_no_connections(stack, monkeypatch):
    monkeypatch.setattr(heartbeat, "ANSWER_SECONDS", 0.3)
    waiting = "select pid from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"
    seen = set()
    with serve_here(stack), stack.connect() as holder:
        holder.execute("lock pgsluice.processes")
        eventually(lambda: seen.update(stack.sql(waiting)) or len(seen) >= 4, "the heartbeat has tried four times")
        assert len(stack.sql(waiting)) <= 2


@pytest.mark.long
@pytest.mark.parametrize("first", ["a load", "a call"])
def test_thousands_of_producers_each_left_a_row_write_behind(stack, first):
    stack.sql(
        "create table t (id int, n int); create index on t (id);" + function("f(k int)", "insert into t values (k, 1)")
    )
    for n in range(2000):
        with stack.producer() as db:
            if first == "a load":
                db.insert_many("t", [{"id": n, "n": 1}])
            else:
                db.call("f", [n])
            db.increment("t", {"n": 1}, where={"id": n})
    assert "lease" not in stack.drain().stderr
    assert stack.sql("select n, count(*) from t group by 1 order by 1") == [(2, 2000)]


def test_a_write_in_a_long_transaction_is_found_among_many_that_rolled_back(postgres):
    with Stack(postgres, LOG, queue="postgres") as stack, stack.connect() as slow, stack.connect() as quick:
        db, count = stack.producer(), 3 * MAX_GAPS
        with serve_here(stack):
            late = db.using(slow).insert("log", {"n": count})
            for n in range(count):
                db.using(quick).insert("log", {"n": -1})
                quick.rollback()
                receipt = db.insert("log", {"n": n}, priority="high")
                if n % 8 == 0:
                    receipt.wait(30)
            db.flush(30)
            slow.commit()
            late.wait(30)
        assert_each_once(stack, range(count + 1))


@pytest.mark.long
def test_writes_wait_while_the_server_has_no_multixact_ids():
    ddl = """create table parent (id int primary key); insert into parent values (1);
             create table child (id int references parent)"""
    with topologies.own_postgres(max_prepared_transactions=1) as server, Stack(server, ddl) as stack:
        drain_here(stack)
        stack.sql("create table unvacuumed ()")
        with stack.connect(autocommit=True) as holder:  # Or autovacuum would end the outage at once.
            holder.execute("begin; lock unvacuumed; prepare transaction 'held'")
        use_up_multixacts(server)
        with stack.connect() as other, serve_here(stack) as recorder:
            other.execute("select from parent for key share")  # A second locker of the row needs a multixact.
            receipt = stack.producer().insert("child", {"id": 1})
            eventually(lambda: recorder.retries["resources"], "the write meets the outage")
            other.rollback()
            receipt.wait(30)
        with stack.connect(autocommit=True) as holder:
            holder.execute("rollback prepared 'held'")


def use_up_multixacts(server):
    data, first = server.home / "data", 2**31 - 1_000_000
    owner = data.stat()
    server.stop()
    server.home.parent.chmod(0o755)
    subprocess.run(
        [postgres_program("pg_resetwal"), "-m", f"{first},1", data],
        check=True,
        stdout=subprocess.DEVNULL,
        user=owner.st_uid,
        cwd="/",
    )
    segment = data / "pg_multixact" / "offsets" / f"{first // 65536:04X}"
    segment.write_bytes(bytes(32 * 8192))
    os.chown(segment, owner.st_uid, owner.st_gid)
    server.start()


def with_password(stack):
    role, url = stack.service_role()
    stack.sql(f"alter role {role} password 'first'; grant insert on log to {role}")
    rules = f"host all {role} 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\nlocal all all trust\n"
    (stack.postgres.home / "data" / "pg_hba.conf").write_text(rules)
    stack.sql("select pg_reload_conf()")
    return role, url


def end_sessions_of(stack, role):
    stack.sql("select pg_terminate_backend(pid) from pg_stat_activity where usename = %s", [role])


@pytest.mark.long
def test_when_its_password_expires_the_service_keeps_its_metrics_and_then_exits():
    with topologies.own_postgres() as server, Stack(server, LOG) as stack:
        (role, url), address = with_password(stack), f"127.0.0.1:{free_port()}"
        service = stack.serve("--database-url", f"{url}?password=first", "--metrics-address", address)
        stack.producer().insert("log", {"n": "bad"})
        eventually(lambda: scrape(address).get(("pgsluice_failed_writes",)), "the failure is counted")
        stack.sql(f"alter role {role} valid until 'yesterday'")
        eventually(lambda: scrape(address)["pgsluice_database_readable",] == 0, "the alert can fire")
        assert (scrape(address)["pgsluice_failed_writes",], scrape(address)["pgsluice_queue_losses",]) == (1, 0)
        end_sessions_of(stack, role)
        assert service.wait(health.REFUSED_SECONDS + 20) != 0


def test_a_password_file_is_read_again():
    with topologies.own_postgres() as server, Stack(server, LOG) as stack:
        (role, url), file = with_password(stack), stack.folder / "pgpass"
        file.touch(0o600)
        file.write_text("*:*:*:*:first")
        stack.serve("--database-url", url, env={"PGPASSFILE": str(file)})
        stack.sql(f"alter role {role} password 'second'")
        file.write_text("*:*:*:*:second")
        end_sessions_of(stack, role)
        stack.producer().insert("log", {"n": 0}).wait(30)
        assert logged(stack) == [0]


@pytest.mark.parametrize("queue", QUEUES_BY_LENGTH)
def test_the_documented_fewest_connections_are_enough(postgres, queue):
    with Stack(postgres, LOG, queue=queue) as stack:
        stack.sql("drop schema if exists pgsluice cascade")
        role, url = stack.service_role()
        stack.sql(f"alter role {role} connection limit {4 if stack.redis else 5}; grant insert on log to {role}")
        with serve_here(stack, url):
            db = stack.producer()
            db.insert_many("log", ({"n": n} for n in range(100_000)))
            enqueue(stack.producer(), range(100_000, 110_000))
            eventually(lambda: stack.value("select count(*) from log") == 110_000, "both lanes drain", 60)


@pytest.mark.parametrize("setting", ["standard_conforming_strings", "array_nulls"])
def test_old_settings_of_the_server_change_nothing(any_stack, setting):
    stack = any_stack
    stack.sql("create table t (id int primary key check (id > 0), body text, day date); create table u (id int)")
    stack.sql(trigger("after insert", "u", "update t set day = null where id = new.id; return null"))
    stack.sql(f"alter database {stack.database} set {setting} = off")
    rows = [(n, [None, "NULL", "a\\b'"][n % 3], date(2030, 1, 1) if n % 2 else None) for n in range(1, 30)]
    db = stack.producer()
    with db.buffered() as buffer:
        for row in rows:
            buffer.upsert("t", dict(zip(("id", "body", "day"), row, strict=True)), priority="high")
        buffer.insert("u", {"id": 2}, priority="high")
        buffer.upsert("t", {"id": -1, "body": None, "day": None})
        buffer.update("t", {"body": None}, where={"id": -1})
        buffer.delete("t", where={"id": 29})
        buffer.insert("missing", {"id": 2})
    stack.drain(timeout=30)
    db.flush(5, check=False)
    assert stack.sql("table t order by id") == rows[:-1]
    stack.sql("alter table t drop constraint t_id_check; create table missing (id int)")
    for command in (["failed", "list"], ["explain", "t"], ["failed", "retry", "--all", "--yes"], ["status"]):
        stack.cli(*command)
    assert stack.value("select count(*) from t") == 29
