"""A value's fate depends on neither its neighbours nor the statement form."""

import enum
import ipaddress
import math
import uuid
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy
import pytest
from psycopg.types.json import Json, Jsonb
from psycopg.types.multirange import Multirange
from psycopg.types.numeric import Float4, Int2
from psycopg.types.range import Range

from pgsluice import Producer
from pgsluice.wire.json_text import to_json
from pgsluice_writer.commit import execute
from support import require_extension
from support.alone import Alone

Mood = enum.Enum("Mood", "sad glad")
Level = enum.IntEnum("Level", "low high")
Word = enum.StrEnum("Word", {"SAD": "glad"})
NAIVE = datetime(2031, 3, 30, 2, 30, 0, 7)
AWARE = NAIVE.replace(tzinfo=timezone(timedelta(hours=-9, minutes=-30)))
TEXTS = ["", " a ", "NULL", "null", 'q"\\', "{a,b}", "\t\n\r", "\\N", "é😀", "%s $1", "\0", "\ud800", "');--"]
NUMBERS = [0, -7, 40_000, 2**31, 2**63, -(2**70), 2.5, 0.1, 1e300, float("nan"), float("-inf"), True, "12", " 3 ", "x"]
DECIMALS = [
    Decimal(text) for text in ["1.10", "0.005", "999.995", "1E+3", "NaN", "Infinity", "1e-30", "-0", "1e200000"]
]
TIMES = [
    NAIVE,
    AWARE,
    datetime.min,
    datetime.max.replace(tzinfo=UTC),
    datetime.min.replace(tzinfo=ZoneInfo("Asia/Tokyo")),
]
TIMES += [date(2031, 1, 2), "2031-01-02 03:04:05+02", "infinity", "never"]
DOCUMENTS = [
    {"a": [1, None, 2**80, 1.0, 1e-7]},
    {1: "é", None: True},
    {"a": "\0"},
    {"a": float("nan")},
    {"a": "\ud800"},
]
DOCUMENTS += ['{"b":1,  "a":2}', "{", Json([1]), Jsonb("text"), 5]

CASES = {
    "int2": [*NUMBERS, Decimal("2.5"), Level.high, numpy.int64(5), numpy.uint64(2**63 + 1), Int2(3)],
    "int8": NUMBERS,
    "real": [*NUMBERS, numpy.float32(0.1), Float4(0.1), 16777217],
    "float8": [*NUMBERS, *DECIMALS, numpy.float32(0.1), numpy.float64(0.1), 2**53 + 1, 10**400],
    "numeric": [*NUMBERS, *DECIMALS],
    "numeric(5, 2)": [*NUMBERS, *DECIMALS, 999, 1000],
    "money": [5, 70_000, Decimal("1.239"), "$3.00", 1.5],
    "bool": [True, False, "false", "yes", "maybe", 1, numpy.bool_(True)],
    "text": [*TEXTS, 5, 1.5, NAIVE, AWARE, uuid.UUID(int=1), {"a": 1}, b"x", Mood.sad, Word.SAD],
    "varchar(3)": [*TEXTS, "abc   ", "abcd", 1234],
    "char(3)": ["a", "abc ", "abcd"],
    "brief": ["abc", "abcd", "b", 12],
    "bytea": [b"", b"\0\\\xff", bytearray(b"a"), memoryview(b"m"), "\\x00ff", "plain"],
    "bit(3)": ["101", "1", "1010"],
    "uuid": [uuid.UUID(int=7), str(uuid.UUID(int=0xA)).upper(), "{" + "a" * 32 + "}", "nope"],
    "date": TIMES,
    "timestamp": TIMES,
    "timestamptz": TIMES,
    "timestamptz(0)": TIMES,
    "time": [time(1, 2, 3, 4), time(1, tzinfo=UTC), "24:00", "25:00"],
    "timetz": [time(1, 2), time(1, tzinfo=timezone(timedelta(seconds=3601))), "01:00+05"],
    "interval": [timedelta(days=-1, seconds=5, microseconds=6), timedelta.max, timedelta(0), "1 month"],
    "interval year": ["1", "14 months", timedelta(days=400)],
    "jsonb": DOCUMENTS,
    "json": DOCUMENTS,
    "inet": [
        ipaddress.ip_address("::1"),
        ipaddress.ip_interface("10.1.2.3/8"),
        ipaddress.ip_network("10.0.0.0/8"),
        "x",
    ],
    "cidr": [ipaddress.ip_interface("10.1.2.3/8"), "10.1.2.3/8", "10.0.0.0/8"],
    "macaddr": ["08:00:2b:01:02:03", "x"],
    "mood": [Mood.glad, Word.SAD, "sad", "angry"],
    "pair": [(1, 'a,"b'), "(2,)", "(x,y)"],
    "box": ["(1,1),(0,0)"],
    "point": ["(1,2)", (1, 2)],
    "xml": ["<a/>", "<a>"],
    "tsvector": ["a:1 b:2"],
    "int4range": [Range(1, 5), "[1,2]", "[3,1]", Range(empty=True)],
    "tstzrange": [Range(AWARE, None)],
    "datemultirange": [Multirange([Range(date(2031, 1, 1), date(2031, 2, 1))]), "{}"],
    "int4[]": [[], [1, None], [[1], [2]], [2**40], [1, 2.5], [[1], 2], "{1}", "{x", ["3"]],
    "text[]": [TEXTS[:10], ["\0"], [Mood.sad]],
    "timestamptz[]": [[AWARE, None], [NAIVE], [NAIVE, AWARE]],
    "numeric(3, 1)[]": [[Decimal("1.25")], [100]],
    "inet[]": [[ipaddress.ip_address("::1")]],
    "mood[]": [[Mood.sad, Mood.glad]],
    "citext": ["Ann", 5],
}
TYPES = """create type mood as enum ('sad', 'glad'); create type pair as (n int, s text);
           create domain brief as varchar(3) check (value <> 'b');"""


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    monkeypatch.setattr(execute, "MIN_UNNEST_ROWS", 2)
    monkeypatch.setattr(execute, "MIN_COPY_ROWS", 2)


def as_meant(kind, value):
    """What psycopg must be given, in the two cases where the same value would mean something else to it."""
    if kind in ("int2", "int8") and isinstance(value, float) and math.isnan(value):
        return None
    return to_json(value) if kind == "json" and isinstance(value, dict) else value


def check_each_form(twins, ddl, values, kind=None):
    """Each value goes with copies of itself, so that a bad neighbour cannot send it to the reference form."""
    twins.create(ddl + "insert into v select generate_series(0, 400)")
    reference = Alone(twins.alone)
    with Producer(twins.stack.queue_url) as producer:
        for number, sent in enumerate([*values, None]):
            ids = [number * 10 + offset for offset in range(8)]
            for target, value in [(reference, as_meant(kind, sent)), (producer, sent)]:
                with target.buffered() as db:
                    db.insert_many("t", [{"id": n, "x": value} for n in ids[:2]])
                    db.upsert_many("u", [{"id": n, "x": value} for n in ids[:2] * 2])
                    db.update_many("v", [{"id": n, "x": value} for n in ids[:2] * 2])
                    db.update_many("nothing", [{"id": n, "x": value} for n in ids])
            producer.flush(timeout=30, check=False)
    twins.assert_same(reference.failures)


def tables_of(kind):
    return "".join(f"create table {name} (id int primary key, x {kind});" for name in ["t", "u", "v", "nothing"])


@pytest.mark.parametrize("kind", CASES)
def test_each_type_in_each_form(twins, kind):
    check_each_form(twins, TYPES + tables_of(kind), CASES[kind], kind)


def test_an_extension_type_goes_by_its_text(twins):
    require_extension(twins.stack.database_url, "postgis")
    for connection in (twins.batched, twins.alone):
        connection.execute("create extension if not exists postgis schema extensions")
    values = ["SRID=4326;POINT(1 2)", "SRID=4326;LINESTRING(0 0, 1 1)", "SRID=3857;POINT(1 2)", "POINT(1"]
    check_each_form(twins, tables_of("geometry(point, 4326)"), values)


def test_mixed_values_in_one_column(twins):
    rows = [{"id": n, "x": value} for n, value in enumerate([NAIVE, AWARE, "2031-01-01", None, date(2031, 1, 1)] * 50)]
    assert twins.check(tables_of("timestamptz"), lambda db: db.insert_many("t", rows)) == []


def test_strings_from_a_csv_reader_still_batch(twins):
    rows = [{"id": str(n), "x": "2031-01-02 03:04"} for n in range(300)]
    assert twins.check(tables_of("timestamptz"), lambda db: db.upsert_many("t", rows)) == []
    assert twins.recorder.forms == {"unnest": 300}


def test_the_databases_own_time_zone_applies(stack):
    stack.sql(f"alter database {stack.database} set timezone = 'Asia/Tokyo'")
    stack.sql("create table t (id int primary key, zoned timestamptz, local timestamp)")
    noon = datetime(2031, 1, 1, 12)
    for count in (1, 300):
        rows = [{"id": count + n, "zoned": noon, "local": noon.replace(tzinfo=UTC)} for n in range(count)]
        stack.producer().insert_many("t", rows)
        stack.drain()
    assert stack.sql("select distinct zoned, local from t") == [
        (noon.replace(hour=3, tzinfo=UTC), noon.replace(hour=21))
    ]


def test_a_list_is_json_for_a_json_column(twins):
    twins.create("create table t (id int primary key, j jsonb, many jsonb[])")
    when = datetime(2031, 1, 2, tzinfo=timezone(timedelta(hours=2)))
    document = {"d": Decimal("0.10000000000000000001"), "at": when, "id": uuid.UUID(int=1), "e": Mood.glad}
    with Producer(twins.stack.queue_url) as db:
        db.insert("t", {"id": 1, "j": [1, "a", None, [2.5], {"k": []}, when, Decimal("1.50")], "many": [{"a": 1}]})
        db.insert("t", {"id": 2, "j": [], "many": []})
        db.insert("t", {"id": 3, "j": document | {"n": numpy.int32(4), "v": numpy.array([1.5])}})
        db.flush(timeout=30)
    assert twins.batched.execute("select j::text, many::text from t order by id").fetchall() == [
        ('[1, "a", null, [2.5], {"k": []}, "2031-01-02T00:00:00+02:00", 1.50]', '{"{\\"a\\": 1}"}'),
        ("[]", "{}"),
        (
            '{"d": 0.10000000000000000001, "e": 2, "n": 4, "v": [1.5], "at": "2031-01-02T00:00:00+02:00", '
            '"id": "00000000-0000-0000-0000-000000000001"}',
            None,
        ),
    ]
