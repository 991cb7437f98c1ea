"""`pgsluice bench` at tiny sizes. Whether targets are met is for a real run to say."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pgsluice_benchmarks.configuration import row_bounds
from pgsluice_coordinator.settings import Bounds
from pgsluice_ops.cli import app
from pgsluice_writer.schema import migration_sql
from support import COMMAND, eventually

TINY = ("--scale", "0.002", "--repeat", "1")


@pytest.mark.long
def test_both_queues_on_own_servers(own_servers):
    options = ["--own-servers", "--only", "buffered-updates", "--queue", "both", "--markdown", *TINY]
    done = own_servers.cli("bench", *options, "--output", "run.json", "--plot", "run.svg")
    report = json.loads((own_servers.folder / "run.json").read_text())
    on_redis, on_postgres = report["figures"]
    assert on_redis["baseline"]["name"] == "binary unnest"
    assert on_postgres["ratio"] == pytest.approx(on_postgres["value"] / on_redis["value"])
    assert on_postgres["target"]["limit"] == 0.5
    assert on_redis["end_to_end"] != on_redis["value"]
    assert report["hardware"]["private_servers"] is False
    assert "| Drain buffered updates, PostgreSQL queue |" in done.stdout
    assert "against binary unnest" in (own_servers.folder / "run.svg").read_text()


def test_private_servers_by_default_whatever_the_variables_say(own_servers):
    connections = own_servers.redis.client.info()["total_connections_received"]
    options = ["--only", "steady", "--json", *TINY]
    report = json.loads(own_servers.cli("bench", "tuning", *options).stdout)
    assert report["hardware"]["private_servers"] is True
    assert [figure["unit"] for figure in report["figures"]] == ["rows", "ms"]
    assert own_servers.redis.client.info()["total_connections_received"] == connections


@pytest.mark.long
def test_tables_with_code_are_measured_on_private_servers(own_servers):
    options = ["--only", "stamped-inserts", "--only", "audited", "--only", "function-calls", "--json", *TINY]
    report = json.loads(own_servers.cli("bench", *options).stdout)
    assert [figure["target"]["limit"] for figure in report["figures"]] == [0.7, 1.2, 1]


@pytest.mark.long
def test_metering_and_tenants_are_measured_and_leave_no_role_behind(own_servers):
    options = ["--own-servers", "--only", "metering", "--only", "tenants", "--json", *TINY]
    report = json.loads(own_servers.cli("bench", *options).stdout)
    assert [figure["target"]["limit"] for figure in report["figures"]] == [30, 3]
    assert own_servers.sql("select 1 from pg_roles where rolname like 'pgsluice_bench%'") == []


@pytest.mark.long
def test_the_load_suite_measures_the_database_beside_direct_statements(own_servers):
    options = ["--only", "500-over-40", "--only", "beside-pgbench", "--json", *TINY]
    cpu, wal, commits, _, deadlocks, _ = json.loads(own_servers.cli("bench", "load", *options).stdout)["figures"]
    assert cpu["baseline"]["value"] > 0 and wal["baseline"]["value"] > 100
    assert commits["baseline"]["value"] == pytest.approx(1, abs=0.1) and deadlocks["value"] == 0


@pytest.mark.long
def test_the_sweep_stores_its_knee_in_the_audited_configuration(own_servers):
    own_servers.sql(migration_sql("pgsluice"))
    options = ["--own-servers", "--apply", "--max-workers", "2", "--producers", "1", "--json", *TINY]
    report = json.loads(own_servers.cli("bench", "sweep", *options, "--plot", "sweep.png").stdout)
    assert [step["workers"] for step in report["sweep"]] == [1, 2]
    assert all(step["buffer_hit_share"] > 0.5 for step in report["sweep"])
    assert row_bounds(own_servers.database_url, "pgsluice") == Bounds(1, report["knee"])
    assert own_servers.sql("select action from pgsluice.history") == [("bench sweep",)]
    assert (own_servers.folder / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_that_is_stopped_cleans_up(own_servers):
    command = [*COMMAND, "bench", "tuning", "--own-servers", "--only", "steady"]
    with subprocess.Popen(command, env=own_servers.env, stderr=subprocess.PIPE, text=True) as run:
        eventually(lambda: own_servers.redis.client.keys("*bench*producer*"), "writes are queued")
        run.send_signal(signal.SIGTERM)
        _, errors = run.communicate()
    assert run.returncode == 130
    assert errors.endswith("Stopped.\n")


def test_a_wrong_result_gives_no_figure(own_servers):
    own_servers.sql("""
        create function forget() returns trigger language plpgsql as
            'begin return case when new.id <> 7 then new end; end';
        create function sabotage() returns event_trigger language plpgsql as $$ declare t text; begin
            for t in select object_identity from pg_event_trigger_ddl_commands()
                     where object_identity like '%data.readings' and command_tag = 'CREATE TABLE'
                         -- The first table is the baseline's.
                         and nextval('created') > 1 loop
                execute format('create trigger f before insert on %s for each row execute function forget()', t);
            end loop; end $$;
        create sequence created;
        create event trigger sabotage on ddl_command_end execute function sabotage()""")
    done = own_servers.cli("bench", "--own-servers", "--only", "insert-many", "--json", *TINY, check=False)
    assert done.returncode == 1
    assert json.loads(done.stdout)["figures"] == []
    assert "insert-many: wrong result for rows" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "inserts"], "no workload 'inserts': choose from insert-many"),
        (["--scale", "0"], "--scale must be above 0"),
        (["--scale", "nan"], "--scale must be above 0"),
        (["--apply"], "belong to `pgsluice bench sweep`"),
        (["sweep", "--apply"], "add --own-servers"),
        (["tuning", "--queue", "both"], "once for each queue"),
        (["--plot", "run.doc"], "end the name in .png"),
        (["--output", "nowhere/run.json"], "cannot write nowhere/run.json"),
        (["--peers", "nowhere"], "not a virtual environment"),
        (["--own-servers"], "no database is given"),
        (["--queue-url", "unix:///nowhere"], "need a database"),
        (["--database-url", "postgresql://me:se%cret@/x?host=/nowhere"], "URL is malformed"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(arguments, message):
    result = CliRunner().invoke(app, ["bench", *arguments])
    [refusal] = result.stderr.splitlines()
    assert result.exit_code == 2
    assert message in refusal
    assert "cret" not in refusal


def test_apply_needs_an_installation_before_the_sweep_begins(own_servers):
    arguments = ["bench", "sweep", "--apply", "--database-url", own_servers.database_url]
    assert "no installation 'pgsluice'" in CliRunner().invoke(app, arguments).stderr


def test_the_micro_benchmarks_still_run():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "benchmarks",
        "--benchmark-disable",
        "-q",
        "-pno:cacheprovider",
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
