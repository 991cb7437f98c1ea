import signal
import socket

import pytest

from pgsluice.wire.names import Name
from pgsluice_coordinator.lease import Process
from pgsluice_coordinator.queues import Overview
from pgsluice_coordinator.report import ChannelReport, LaneReport, Report
from pgsluice_coordinator.schedule.backlog import StreamState
from pgsluice_coordinator.settings import Settings
from pgsluice_ops import target, terminal
from pgsluice_ops.status.model import Facts, status_of
from pgsluice_ops.status.screen import screen
from pgsluice_ops.terminal import console
from support import QUEUES, eventually

HOSTILE = "\x1b[2J[bold]x\n:bomb:\u202e"


@pytest.fixture
def silent_port(monkeypatch):
    """Accepts connections, and never answers."""
    monkeypatch.setattr(target, "ANSWER_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize("queue", QUEUES)
def test_depth_is_summed_over_producers_with_no_service(operate, queue):
    op = operate("create table t (a int, b int)", queue=queue)
    for producer in (op.stack.producer(), op.stack.producer()):
        producer.insert_many("t", [{"a": 1, "b": 2}] * 10)
    op.stack.producer().insert("t", {"a": 1})
    status = op.json("status")
    fields = ("destination", "lane", "depth", "width", "batch_limit", "batch_rows")
    assert [tuple(map(each.get, fields)) for each in status["queues"]] == [
        ("t", "bulk", 20, 2, 32767, None),
        ("t", "row", 1, 1, 65535, None),
    ]
    assert (status["running"], status["failed"], status["problems"]) == (False, 0, [])
    assert 0 < status["room"]["used_bytes"] < status["room"]["limit_bytes"]


def test_reading_commands_create_nothing(operate):
    op = operate()
    for command in [
        "status",
        "bounds",
        "config show",
        "config history",
        "config export",
        "failed list",
        "doctor",
    ]:
        assert op(*command.split()).stdout
    op("failed", "retry", "--all", "--dry-run")
    assert op.value("select to_regnamespace('pgsluice')") is None
    assert op.stack.redis.client.keys() == []


def test_the_queue_is_shown_while_the_database_hangs(operate, silent_port):
    op = operate()
    op.stack.producer().insert("t", {"a": 1})
    status = op.json("status", "--database-url", f"postgresql://me:hunter2@127.0.0.1:{silent_port}/db")
    assert (status["running"], status["failed"], status["queues"][0]["depth"]) == (None, None, 1)
    [problem] = status["problems"]
    assert "database did not answer" in problem


def test_the_settings_are_shown_while_redis_hangs(operate, silent_port):
    op = operate()
    op("preset", "high-scale")
    op.stack.redis.process.send_signal(signal.SIGSTOP)
    text = op("status").stdout
    assert "high-scale" in text
    assert "queue did not answer" in text
    assert "Nothing is queued" not in text


def test_a_read_only_database_can_still_be_looked_at(operate):
    op = operate(queue="postgres")
    op.sql(f"alter database {op.stack.database} set default_transaction_read_only = on")
    status = op.json("status")
    assert (status["running"], status["preset"], status["failed"]) == (None, "normal", 0)
    assert "read-only" in status["problems"][0]
    assert "read-only" in op("doctor", code=1).stdout
    assert "read-only" in op.refusal("preset", "high-scale", code=3)


def test_a_missing_table_is_shown_as_held_with_the_reason(operate):
    op = operate("create table t (a int)")
    db = op.stack.producer()
    with op.serving():
        db.insert("t", {"a": 1}).wait(10)
        op.sql("drop table t")
        db.insert("t", {"a": 2})
        eventually(lambda: "t (row) is held: the table t was written before" in op("status").stdout, "it is held")


def test_a_shell_without_the_queue_url_is_told_so(operate):
    op = operate("create table t (a int)")
    op.stack.producer().insert("t", {"a": "bad"})
    op.drain()
    del op.stack.env["PGSLUICE_QUEUE_URL"]
    assert "PGSLUICE_QUEUE_URL" in op.json("status")["problems"][0]
    assert "PGSLUICE_QUEUE_URL" in op.refusal("queue", "show", "t")
    assert op.value("select count(*) from pgsluice.failed") == 1


def busy_facts(names):
    channels = [f"row:{Name(None, name).escaped}" for name in names]
    report = Report(
        lanes={"row": LaneReport(7, 8, 7, 40, "40 batches to run; the maximum is 8")},
        channels={each: ChannelReport(5, 9.0, 13107, "width", None, None, 250_000.0, 1, None) for each in channels},
    )
    streams = [StreamState(each, 25_000_000, 1, 1, 1, 5, 100.0) for each in channels]
    process = Process("a", "host", 1, 60.0, 0.1, True, report)
    return Facts(settings=Settings(), processes=[process], failed={"t": 3}, overview=Overview(streams, 190.0, 1, 2))


def test_time_to_drain_is_depth_over_rate():
    [queue] = status_of(busy_facts(["t"]), "pgsluice", "redis").queues
    assert (queue.depth, queue.oldest_seconds, queue.drain_seconds) == (25_000_000, 90, 100)


def test_without_the_queue_the_leaders_own_count_is_shown():
    facts = busy_facts(["t"])
    facts.overview = None
    assert [queue.depth for queue in status_of(facts, "pgsluice", "redis").queues] == [5]


def test_the_screen_keeps_its_numbers_whole_at_80_columns_and_obeys_no_name():
    output = console()
    output.width = 80
    with output.capture() as captured:
        output.print(screen(status_of(busy_facts(["a" * 63, HOSTILE, "z"]), "pgsluice", "redis"), 2, 80))
    text = captured.get()
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("25,000,000") == 3
    assert "and 1 more" in text
    assert r"\x1b[2J[bold]x" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("width", [40, 80])
def test_a_command_to_paste_is_never_broken(width, capsys, monkeypatch):
    command = f"`pgsluice alias orders --column {'total' * 6}={'amount' * 5}`"
    status = status_of(busy_facts(["orders"]), "pgsluice", "redis")
    status.queues[0].held = f"a column was used before, and is now missing: if it was renamed, run {command} and wait"
    status.problems.append(f"something could not be read: run {command}")
    monkeypatch.setattr(terminal, "PIPE_COLUMNS", width)
    terminal.show(screen(status, None, width))
    lines = capsys.readouterr().out.splitlines()
    assert [line.strip() for line in lines if len(line) > width + 1] == [command, command]
    assert "if it was renamed, run" in " ".join(lines)
