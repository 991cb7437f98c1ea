"""The SLO's file, as editors save it and as people mistype it."""

import pytest

from pgsluice_benchmarks.errors import BadInput
from pgsluice_benchmarks.fit.slo import Slo, read_slo

TEXT = """# Café orders
writes_per_second = 2_000
p99_ms = 99.5
headroom_percent = 50
query_slowdown_percent = 0
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "slo.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_any_editor(file, encoding, newline):
    file.write_text(TEXT, encoding=encoding, newline=newline)
    slo = read_slo(file, {})
    assert slo == Slo(2000, 99.5, 50, 0)
    assert slo.peak_writes_per_second == 3000


def test_a_flag_overrides_the_file(file):
    file.write_text(TEXT, encoding="utf-8")
    assert read_slo(file, {"p99_ms": 20, "headroom_percent": 0, "writes_per_second": None}) == Slo(2000, 20, 0, 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"p99 = 100", "unknown key 'p99': did you mean \"p99_ms\""),
        (b"[slo]\np99_ms = 100", "unknown key 'slo': the keys are writes_per_second"),
        (b'"\\u001b[2J" = 1', r"unknown key '\x1b[2J'"),
        (b'p99_ms = "100ms"', "p99_ms must be a number"),
        (b"p99_ms = true", "p99_ms must be a number"),
        (b"p99_ms = nan", "p99_ms must be a number"),
        (b"writes_per_second = 0", "writes_per_second must be above 0"),
        (b"headroom_percent = -1", "headroom_percent must be 0 or more"),
        (b"writes_per_second = 2,000", "is not TOML"),
        (TEXT.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_by_name(file, content, message):
    file.write_bytes(content)
    with pytest.raises(BadInput) as refusal:
        read_slo(file, {})
    assert message in str(refusal.value)
    assert str(file) in str(refusal.value)


def test_a_missing_file_and_a_bad_flag(file):
    with pytest.raises(BadInput, match=r"cannot read .*slo\.toml"):
        read_slo(file, {})
    with pytest.raises(BadInput, match="--p99-ms must be above 0"):
        read_slo(None, {"p99_ms": -1})
