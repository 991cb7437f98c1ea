"""What release 0.1.0 stored opens whole under this service, with its backlog in place, on both queues."""

import json

import anyio
import pytest

from faults.planting import plant
from formats.bodies import format_1, format_2
from formats.released import restore, text_of, unmigrated
from pgsluice_coordinator.service import Service
from support import QUEUES
from support.twins import contents, drain_here, installation_of


@pytest.fixture(params=QUEUES)
def old(request, postgres):
    with unmigrated(postgres, request.param) as stack:
        yield stack


def upgrade(stack):
    """Start the service, and drain. A stored Redis queue names another database, so it must be adopted."""

    async def run():
        await Service(installation_of(stack), until_empty=True, adopt_queue=True).run()

    anyio.run(run)


def failed_writes(stack):
    return json.loads(stack.cli("failed", "list", "--each", "--json").stdout)


def test_messages_marks_keys_failed_writes_and_configuration_open_whole(old):
    """Redis's backlog starts with messages that were applied, and both repeat an idempotency key that was used."""
    stored = restore(old, f"{old.queue}.json")
    upgrade(old)
    [failed] = failed_writes(old)
    assert (failed["sqlstate"], failed["payload"]) == ("42703", {"values": {"id": 99, "added": "later"}})

    old.sql("alter table things add added text")
    old.cli("failed", "retry", "--all", "--yes", check=False)
    assert old.sql("select retry_sqlstate from pgsluice.failed") == [("SL104",)]  # No followers were kept for it.
    old.cli("failed", "retry", "--all", "--yes", "--overwrite")
    old.producer().insert("log", {"n": -2}, idempotency_key="once")
    drain_here(old)
    with old.connect() as connection:
        assert contents(connection) == stored["expected"]
    status = old.status()
    assert (status["lanes"]["row"]["max"], status["failed"], status["room"]["losses"]) == (5, 0, 0)


def test_joined_calls_each_run_from_the_backlog_and_from_the_failed_table(old):
    restore(old, f"{old.queue}_joined_calls.json")
    old.sql("alter table log add id serial")
    upgrade(old)
    assert old.value("select array_agg(n order by id) from log") == [4, 5, 6]
    assert [(each["operation"], each["sqlstate"]) for each in failed_writes(old)] == [("call", "22P03")]

    old.cli("failed", "retry", "--all", "--yes")
    drain_here(old)
    assert old.value("select array_agg(n order by id) from log") == [4, 5, 6, 1, 2, 3]
    assert old.sql("table pgsluice.failed") == []


def test_both_formats_keep_their_order_in_one_stream(old):
    old.sql(text_of("schema.sql") + "create table log (id serial, n int unique)")
    drain_here(old)
    current = old.producer()
    for n in range(0, 30, 3):
        plant(old.sql, old.redis, "log", format_1("insert", "log", ["n"], [[-n - 1]]))
        current.update("log", {"n": n}, where={"n": -n - 1})
        plant(old.sql, old.redis, "log", format_2("insert", "log", ["n"], [[-n - 2]]))
        plant(old.sql, old.redis, "log", format_1("update", "log", ["n"], [[n + 1, -n - 2]], where=["n"]))
        current.insert("log", {"n": n + 2})
    drain_here(old)
    assert old.value("select array_agg(n order by id) from log") == list(range(30))
