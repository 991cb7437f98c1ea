import json
import logging
import re
import signal
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
import yaml
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from pgsluice import WriteFailed
from pgsluice_coordinator.report import BatchReport, DestinationReport
from pgsluice_ops.errors import CommandError
from pgsluice_ops.telemetry import endpoint
from pgsluice_ops.telemetry.counters import MAX_DESTINATIONS, Counters
from pgsluice_ops.telemetry.logs import TextFormatter
from pgsluice_writer.batch import Batch, Outcome
from support import Stack, eventually, free_port, require_program
from support.scraping import get, samples

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def run(postgres):
    """One life of a real service: some writes of each fate, a scrape, and SIGTERM."""
    with Stack(postgres, "create table t (id int primary key); create table held (id int)") as stack:
        address, db = f"127.0.0.1:{free_port()}", stack.producer()
        stack.cli("pause", "held")
        flags = ("--metrics-address", address, "--log-format", "json", "--log-level", "DEBUG")
        service = stack.serve(*flags, ready=False, stderr=subprocess.PIPE, text=True)
        db.insert("held", {"id": 1})
        for _ in range(2):
            db.insert("t", {"id": 1}, idempotency_key="once")
        db.delete("t", where={"id": 2})
        last = [db.insert("t", {"id": "a secret value"}), db.insert("no\x1b[2Jtable", {"id": 1})]
        for receipt in last:
            with pytest.raises(WriteFailed):
                receipt.wait(30)
        settled = {(("pgsluice_leader",), 1), (("pgsluice_failed_writes",), 2)}
        eventually(lambda: settled <= samples(get(address, "/metrics")[1]).items(), "the gauges catch up")
        metrics = get(address, "/metrics")[1]
        service.send_signal(signal.SIGTERM)
        log = service.communicate(timeout=30)[1]
        return SimpleNamespace(metrics=metrics, log=log, code=service.returncode)


def test_rows_are_counted_by_their_fate(run):
    found = samples(run.metrics)
    fates = ["committed", "failed", "deduplicated", "unmatched"]
    assert [found[f"pgsluice_rows_{fate}_total", "t", "row"] for fate in fates] == [2, 1, 1, 1]
    assert found["pgsluice_rows_failed_total", "(other)", "row"] == 1
    assert found["pgsluice_failures_total", "22P02"] == 1
    assert found["pgsluice_queue_depth_rows", "held", "row"] == found["pgsluice_queue_paused", "held", "row"] == 1


def test_the_log_is_json_and_holds_no_value(run):
    messages = [json.loads(line)["message"] for line in run.log.splitlines()]
    assert any("22P02" in message for message in messages)
    assert (messages[-1], run.code) == ("stopped", 0)
    assert "secret" not in run.log


@pytest.mark.parametrize("path", ["ops/alerts.yaml", "ops/dashboard.json", "docs/metrics.md", "docs/runbook.md"])
def test_every_metric_that_is_named_exists(run, path):
    families = list(text_string_to_metric_families(run.metrics))
    known = {each.name for family in families for each in [family, *family.samples]}
    named = set(re.findall(r"\bpgsluice_[a-z_]+", (ROOT / path).read_text()))
    assert named
    assert named - known == set()


def test_every_metric_is_in_the_reference(run):
    reference = (ROOT / "docs/metrics.md").read_text()
    assert [name for name in re.findall(r"# TYPE (pgsluice\w+)", run.metrics) if f"`{name}`" not in reference] == []


def test_promtool_accepts_the_metrics_the_alerts_and_the_dashboard(run, tmp_path):
    promtool = require_program("promtool")
    panels = json.loads((ROOT / "ops/dashboard.json").read_text())["panels"]
    queries = [each["expr"].replace("$__rate_interval", "1m") for panel in panels for each in panel["targets"]]
    rules = [{"record": f"query_{at}", "expr": query} for at, query in enumerate(queries)]
    (tmp_path / "queries.yaml").write_text(yaml.dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    for arguments in [
        ["check", "metrics"],
        ["check", "rules", ROOT / "ops/alerts.yaml", tmp_path / "queries.yaml"],
        ["test", "rules", Path(__file__).with_name("alerts_test.yaml")],
    ]:
        done = subprocess.run([promtool, *arguments], input=run.metrics, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_labels_stay_bounded():
    counters = Counters(registry := CollectorRegistry())
    for number in range(3 * MAX_DESTINATIONS):
        destination = DestinationReport(f"t{number}", True, 1, 0, 0, 0)
        counters.batch(BatchReport("row", [destination], 1, "age", "", 0.1, [], Outcome(Batch("", [], {}, {}))))
    [committed] = [family.samples for family in registry.collect() if family.name == "pgsluice_rows_committed"]
    totals = [sample for sample in committed if sample.name.endswith("_total")]
    assert len({sample.labels["destination"] for sample in totals}) == MAX_DESTINATIONS + 1
    assert sum(sample.value for sample in totals) == 3 * MAX_DESTINATIONS


def test_without_its_database_it_is_alive_and_not_ready_and_still_reports_the_backlog(stack):
    address, url = f"127.0.0.1:{free_port()}", f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db"
    stack.producer().insert("t", {"id": 1})
    flags = ("--metrics-address", address, "--database-url", url)
    service = stack.serve(*flags, ready=False, stderr=subprocess.PIPE, text=True)
    eventually(lambda: "refused" in get(address, "/readyz")[1], "it has tried")
    assert [get(address, path)[0] for path in ("/livez", "/readyz", "/other")] == [200, 503, 404]
    assert samples(get(address, "/metrics")[1])["pgsluice_queue_depth_rows", "(other)", "row"] == 1
    service.send_signal(signal.SIGINT)
    assert "hunter2" not in service.communicate(timeout=30)[1]
    assert service.returncode == 0


def test_a_stalled_service_is_not_alive():
    assert endpoint.probe("/livez", None, endpoint.STALLED_SECONDS + 1)[0] == 503


def test_a_chosen_address_must_be_free_and_the_default_is_waited_for(monkeypatch, caplog):
    monkeypatch.setattr(endpoint, "RETRY_BIND_SECONDS", 0.01)

    async def take_over(ours):
        async with anyio.create_task_group() as group:
            group.start_soon(ours.listen_once_free, address)
            await anyio.wait_all_tasks_blocked()
            leaders.close()

    with (
        socket.create_server(("127.0.0.1", 0)) as leaders,
        endpoint.Endpoint(None, CollectorRegistry()) as ours,
    ):
        address = f"127.0.0.1:{leaders.getsockname()[1]}"
        with pytest.raises(CommandError, match="--metrics-address"):
            ours.listen(address)
        anyio.run(take_over, ours)
        assert get(address, "/metrics")[0] == 200
    assert "trying again" in caplog.text


@pytest.mark.parametrize("text", ["9737", ":9737", "host", "host:0", "host:70000", "http://host:1", "::1:9737"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(CommandError, match="host:port"):
        endpoint.parse_address(text)


def test_until_empty_says_what_remains_and_why(operate):
    op = operate("create table t (id int)")
    db = op.stack.producer()
    db.insert("t", {"id": 1})
    op.drain()
    op.sql("drop table t")
    db.insert("t", {"id": 2})
    done = op.stack.cli("serve", "--until-empty", check=False)
    assert done.returncode == 4
    assert "'t' has 1 row in the row lane, held: the table t was written before" in done.stderr


def test_a_name_cannot_forge_a_line_of_the_log():
    record = logging.makeLogRecord({"msg": "a\x1b[2J\rb\nERROR redis://:hunter2@host", "levelname": "INFO"})
    first, second = TextFormatter().format(record).splitlines()
    assert first.endswith(r"a\x1b[2J\rb")
    assert second == "    ERROR redis://:***@host"
