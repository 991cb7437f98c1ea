"""`pgsluice fit`, from the command line to the verdict."""

import json

from typer.testing import CliRunner

from pgsluice_ops.cli import app


def test_no_slo_runs_nothing():
    result = CliRunner().invoke(app, ["fit", "--p99-ms", "100"])
    assert result.exit_code == 0
    assert "NOT_PROVEN\nNothing was run" in result.stdout


def test_a_short_run_through_a_crash_is_never_verified(own_servers):
    slo = "writes_per_second = 20\np99_ms = 60_000\nheadroom_percent = 50\nquery_slowdown_percent = 1e9\n"
    (own_servers.folder / "slo.toml").write_text(slo, encoding="utf-8-sig", newline="\r\n")
    options = ["--database-url", own_servers.database_url, "--seconds", "0.2", "--json"]
    report = json.loads(own_servers.cli("fit", "slo.toml", *options).stdout)
    assert report["verdict"] in ("PARTIAL", "NOT_PROVEN")  # The second on a host that stalls.
    assert report["not_proven"][:2] == [
        "that the rate can be sustained: pass --seconds 10 or more",
        "the Redis queue: it was not run",
    ]
    [trial] = report["evidence"]["trials"]
    assert (trial["queue"], trial["peak"]["asked_per_second"]) == ("postgres", 30)
    assert trial["crash"]["problem"] is None
    # The write that was due at the kill had to wait for another process to start.
    assert trial["crash"]["longest_wait_seconds"] > 0.1
