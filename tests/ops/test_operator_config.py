from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from pgsluice import InvalidSetting
from pgsluice_coordinator.settings import Bounds, Settings
from pgsluice_ops.config.file import from_toml, read_file, to_toml, write_file
from pgsluice_ops.config.presets import PRESETS, with_preset
from support import eventually


@pytest.fixture
def op(operate):
    return operate("create table t (a int)", queue="postgres")


def row_bounds(op):
    shown = op.json("config", "show")
    return shown["preset"], shown["row"]["min"], shown["row"]["max"]


def test_the_preset_is_named_only_while_the_values_are_its_own(op):
    assert "row.max: 8 -> 32" in op("preset", "high-scale").stdout
    op("bounds", "--max", 6)
    assert row_bounds(op) == ("custom", 4, 6)
    op("preset", "emergency-flush")
    assert row_bounds(op) == ("emergency-flush", 6, 6)
    assert op.json("config", "show")["wait_for_partial_batches"] is False
    assert "8 to 8" in op("bounds", "--lane", "bulk").stdout
    assert "Nothing changed" in op("preset", "emergency-flush").stdout


def test_a_running_service_follows_the_bounds(op):
    with op.serving():
        op("bounds", "--min", 3)
        eventually(lambda: op.json("status")["lanes"]["row"]["workers"] == 3, "the pool grows")


def test_impossible_bounds_are_refused_and_leave_no_version(op):
    assert "raise --max" in op.refusal("bounds", "--min", 9)
    assert "pgsluice pause" in op.refusal("bounds", "--min", 0)
    assert "256" in op.refusal("bounds", "--max", 10**30)
    assert op.json("config", "history") == []


def test_bounds_beyond_the_free_connections_are_called_out(op):
    assert op("bounds", "--max", 9).stderr == ""
    assert "max_connections" in op("bounds", "--max", 250).stderr


def test_repeated_rollback_goes_further_back_and_leaves_pauses_alone(op):
    op("preset", "high-scale")
    op("bounds", "--max", 6)
    op("pause", "t")
    op("config", "rollback")
    assert row_bounds(op) == ("high-scale", 4, 32)
    op("config", "rollback")
    assert row_bounds(op) == ("normal", 1, 8)
    assert "no change left" in op.refusal("config", "rollback")
    assert op.json("config", "show")["paused"] == ["t"]
    op("resume", "t")
    op("config", "rollback", 3)
    assert (row_bounds(op), op.json("config", "show")["paused"]) == (("custom", 4, 6), [])
    op("config", "rollback")
    assert row_bounds(op) == ("normal", 1, 8)
    assert "no version 99" in op.refusal("config", "rollback", 99)


def test_history_says_who_what_and_why(op, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "on-call")
    op("bounds", "--max", 9, "--reason", "sale\x1b[2J\udcff")
    [record] = op.json("config", "history")
    assert (record["changed_by"], record["database_user"]) == ("on-call", "postgres")
    assert record["changes"] == ["preset: normal -> custom", "row.max: 8 -> 9"]
    assert r"reason: sale\x1b[2J" in op("config", "history").stdout


def test_two_operators_at_once_lose_neither_change(op):
    waiting = "select count(*) = 2 from pg_locks where relation = 'pgsluice.history'::regclass and not granted"
    with ThreadPoolExecutor() as threads, psycopg.connect(op.stack.database_url) as blocker:
        blocker.execute("lock table pgsluice.history in exclusive mode")
        runs = [threads.submit(op.stack.cli, "bounds", "--lane", lane, "--max", "7") for lane in ("row", "bulk")]
        eventually(lambda: op.value(waiting), "both wait")
    assert [run.result().returncode for run in runs] == [0, 0]
    shown = op.json("config", "show")
    assert (shown["version"], shown["row"]["max"], shown["bulk"]["max"]) == (2, 7, 7)


def test_an_import_restores_an_export_but_not_its_pauses(op, tmp_path):
    op("bounds", "--max", 6)
    op("config", "export", tmp_path / "a.toml")
    op("preset", "high-scale")
    op("pause", "t")
    op("config", "import", tmp_path / "a.toml")
    assert (row_bounds(op), op.json("config", "show")["paused"]) == (("custom", 1, 6), ["t"])


def test_an_import_warns_when_values_override_the_preset_that_it_names(op, tmp_path):
    (tmp_path / "a.toml").write_text(op("config", "export").stdout.replace("normal", "high-scale"))
    assert "they win" in op("config", "import", tmp_path / "a.toml").stderr


@pytest.mark.parametrize("preset", PRESETS)
def test_settings_survive_the_file(preset):
    settings = with_preset(Settings(row=Bounds(2, 5), queue_bytes=1 << 30), preset)
    assert from_toml(to_toml(settings)) == (settings, preset)


def test_a_preset_fills_in_what_the_file_leaves_out():
    assert from_toml('preset = "high-scale"\nrow.max = 9')[0] == Settings("custom", Bounds(4, 9), Bounds(2, 8))
    assert from_toml('preset = "emergency-flush"\nrow.max = 9')[0].row == Bounds(9, 9)


def test_a_file_as_a_windows_editor_saves_it(tmp_path):
    (tmp_path / "a.toml").write_bytes("\ufeff# café\r\n[row]\r\nmax = 5 # for now\r\n".encode())
    assert read_file(tmp_path / "a.toml")[0].row == Bounds(1, 5)
    (tmp_path / "a.toml").write_text("row.max = 5", "utf-16")
    with pytest.raises(InvalidSetting, match="save it as UTF-8"):
        read_file(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("batch_size = 5", "batch_size: nobody sets a batch size"),
        ("[row]\nmaxBatchRows = 5", "row.maxBatchRows: nobody sets"),
        ("[row]\nmaxx = 5", "did you mean row.max"),
        ("wait_for_partial_batch = true", "did you mean wait_for"),
        ("[bulk]\nqueue_bytes = 5", "above the first"),
        ("[colour]", "unknown key colour"),
        ('paused = ["t"]', "pgsluice pause"),
        ("row.max = true", "whole number"),
        ('preset = "fast"', "no preset 'fast'"),
        ("row.min = 9", "above its max"),
        ("row.max = ", "not TOML"),
        ("# nothing", "no settings"),
    ],
)
def test_a_bad_file_is_refused_with_the_fix(text, words):
    with pytest.raises(InvalidSetting, match=words):
        from_toml(text)


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (path := tmp_path / "a.toml").write_text("old")
    with pytest.raises(UnicodeError):
        write_file(path, "new \ud800")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_an_export_keeps_a_link_and_the_files_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    write_file(tmp_path / "link", "new")
    assert ((tmp_path / "real").read_text(), (tmp_path / "real").stat().st_mode & 0o777) == ("new", 0o600)
