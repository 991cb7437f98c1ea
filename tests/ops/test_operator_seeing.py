"""An operator can see what is queued, how it runs, and whether it is gaining."""

import io
import json
import logging

import pytest
from rich.console import Console

from pgsluice import __version__
from pgsluice_coordinator.queues import Overview
from pgsluice_coordinator.report import ChannelReport, Report
from pgsluice_coordinator.schedule.backlog import StreamState
from pgsluice_coordinator.schedule.meter import Meter
from pgsluice_coordinator.settings import Settings
from pgsluice_ops.status.model import Facts, status_of
from pgsluice_ops.status.screen import screen
from pgsluice_ops.telemetry.logs import JsonFormatter
from support import QUEUES, eventually
from support.code import function, trigger


@pytest.mark.parametrize("queue", QUEUES)
def test_queue_show_gives_the_oldest_unapplied_writes_of_every_lane_and_spelling(operate, queue):
    op = operate("create table t (n int); create table u (n int)", queue=queue)
    db = op.stack.producer(application="billing")
    db.insert("u", {"n": -1})
    db.with_tags({"request": "\x1b[2J"}).insert("public.t", {"n": 0})
    db.insert_many("t", [{"n": 1}, {"n": 2}])
    for n in range(3, 30):
        db.insert("t", {"n": n})
    writes = op.json("queue", "show", "t")
    assert [each["payload"]["values"]["n"] for each in writes] == list(range(20))
    assert (writes[0]["application"], writes[0]["tags"], writes[1]["lane"]) == (
        "billing",
        {"request": "\x1b[2J"},
        "bulk",
    )
    assert op("queue", "show", "t", "--limit", 2).stdout.replace("\n", "").isprintable()
    op.drain()
    assert "Nothing is queued" in op("queue", "show", "t").stdout


def test_explain_names_the_trigger_index_or_policy_and_what_is_waited_for(operate):
    op = operate(
        """create table orders (id int primary key, code text constraint one_code unique, n int);
           create table items (id serial primary key, order_id int references orders, at timestamptz default now());"""
        + function("shout()", "perform pg_notify('a', '')")
        + function("relay()", "perform shout(); return null", "trigger")
        + "create trigger tell_all after delete on orders for each row execute function relay()"
    )
    orders = {each["operation"]: each for each in op.json("explain", "orders")["operations"]}
    assert orders["update by id of n"]["because"] is None and orders["update by id of n"]["merges_repeats"]
    assert "one_code" in orders["update by id of code"]["because"]
    assert "the trigger tell_all" in orders["delete by id"]["because"]
    assert "transaction for each" in orders["delete by id"]["runs_as"]
    assert "Waits for older writes to orders" in (items := op("explain", "items").stdout) and "tell_all" not in items
    assert "call" in op("explain", "shout").stdout
    assert 'did you mean "orders"' in op.refusal("explain", "ordrs")


def with_a_role(op, grants):
    role, url = op.stack.service_role()
    op.sql(f"grant {grants} to {role}")
    op.stack.cli("serve", "--until-empty", "--database-url", url)


def findings(op, *args, code):
    return {each["check"]: (each["level"], each["text"]) for each in op.json("doctor", *args, code=code)}


@pytest.mark.parametrize(
    ("policy", "is_problem"),
    [("", True), ("n < 0", True), ("n > 0", False), ("n = current_setting('app.n', true)::int", False)],
)
def test_doctor_finds_policies_that_hide_every_row_from_the_service(operate, policy, is_problem):
    op = operate("create table t (n int); insert into t values (1); alter table t enable row level security")
    if policy:
        op.sql(f"create policy mine on t using ({policy})")
    with_a_role(op, "all on t")
    found = findings(op, code=1)
    assert ("policies" in found, "role" in found) == (is_problem, False)


def test_doctor_is_a_health_check(operate, tmp_path):
    op = operate(redis_options=["--maxmemory", "100mb"])
    with op.serving():
        assert "superuser" in findings(op, code=0)["role"][1]
        op("doctor", "--strict", code=1)
        (path := tmp_path / "settings.toml").write_text("queue_bytes = 200_000_000")
        op("config", "import", path)
        assert findings(op, code=1)["queue"][0] == "problem"
        op("config", "rollback")
    assert findings(op, code=1)["service"][0] == "problem"


def test_doctor_points_to_explain_for_a_busy_table_on_a_slow_path(operate):
    tables = "create table slow (n int); create table quick (n int);"
    op = operate(tables + trigger("after insert", "slow", "perform pg_notify('a', ''); return null"))
    for table in ("slow", "quick"):
        op.stack.producer().insert_many(table, [{"n": 1}] * 1000)
    op.drain()
    [advice] = eventually(
        lambda: [each for each in op.json("doctor", code=1) if each["check"] == "speed"], "it is seen"
    )
    assert "pgsluice explain public.slow" in advice["text"]


def status_with(depth, rate, arrival_rate):
    channel = ChannelReport(depth, 1.0, 21845, "width", None, None, rate, 1, None, arrival_rate=arrival_rate)
    overview = Overview([StreamState("row:measurements", depth, 1, 1, 1, 3, 0.0)], 10.0, 1, 100)
    facts = Facts(settings=Settings(), overview=overview, last_report=Report(channels={"row:measurements": channel}))
    return status_of(facts, "pgsluice", "redis")


def test_the_time_to_drain_allows_for_arrivals():
    assert [status_with(700, 100, rate).queues[0].drain_seconds for rate in (0, 30, 100, 150)] == [7, 10, None, None]
    meter = Meter()
    meter.count(1_000_000, now=100.5)
    assert meter.rate(101) > 100_000 and meter.rate(107) == 0


@pytest.mark.parametrize("width", [24, 40, 50, 60, 80])
def test_a_narrow_screen_drops_columns_and_never_digits(width):
    console = Console(file=io.StringIO(), width=width)
    console.print(screen(status_with(123_456, 654_321, 987_654), None, width))
    words = console.file.getvalue().split()
    assert "123,456" in words
    assert {word for word in words if word.startswith(("654", "987", "21,"))} <= {"654,321", "987,654", "21,845"}


def test_rows_that_have_failed_are_not_depth_while_their_batch_is_still_running(operate):
    gate = "if new.n = 2 then perform pg_advisory_xact_lock(7); end if; perform txid_current(); return new"
    op = operate("create table t (n int check (n > 0));" + trigger("before insert", "t", gate))
    op.stack.producer().insert_many("t", [{"n": n} for n in (-1, -1, 1, 2, 3)])
    with op.stack.connect() as holder:
        holder.execute("select pg_advisory_xact_lock(7)")
        service = op.stack.serve(ready=False)
        eventually(lambda: op.sql("select 1 from pg_locks where not granted"), "the batch is at the gate")
        service.kill()
        status = op.json("status")
    assert (status["failed"], status["queues"][0]["depth"], status["processes"][0]["pid"]) == (2, 2, service.pid)


def test_each_process_gives_its_version_and_json_logs_have_fields(operate, caplog):
    op = operate("create table t (n int)")
    with caplog.at_level(logging.WARNING, "pgsluice"), op.serving():
        db = op.stack.producer()
        db.insert("t", {"n": "x"})
        db.flush(20, check=False)
        assert op.json("status")["processes"][0]["version"] == __version__
    [line] = [json.loads(JsonFormatter().format(record)) for record in caplog.records]
    assert (line["destination"], line["sqlstate"], line["writes"]) == ("t", "22P02", 1)


def test_the_shell_completes_commands(operate):
    stack = operate().stack
    stack.env |= {"_PGSLUICE_COMPLETE": "complete_bash", "COMP_WORDS": "pgsluice failed re", "COMP_CWORD": "2"}
    assert stack.cli().stdout.split() == ["retry"]
