"""Writes the fixtures for the current format. Run it once, when a format is released: from `tests`,
`python -m formats.make_fixtures [FOLDER]`. A released format's folder never changes.
"""

import ipaddress
import json
import shutil
import socket
import sys
import tempfile
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from importlib.resources import files
from pathlib import Path

from pgsluice import Add
from pgsluice_coordinator.settings import Bounds
from pgsluice_ops.servers import PrivatePostgres
from pgsluice_writer.schema import VERSION, migration_sql
from support import QUEUES, Stack, free_port
from support.twins import configure, contents, drain_here

DDL = """create table things (id int primary key, text text, n numeric, list int[], doc jsonb);
         create table log (n int, thing int references things);
         create function note(n int) returns void language sql as 'insert into log values (n)';"""
VALUES = [Decimal("1.10"), uuid.UUID(int=7), date(2031, 1, 2), time(3, 4), datetime(2031, 1, 2, 3), 2**70, 0.5, True]
VALUES += [datetime(2031, 1, 2, tzinfo=UTC), timedelta(days=1), ipaddress.ip_address("::1"), b"\0", "é", None]
TABLES = ["things", "log", *(f"pgsluice.{name}" for name in ["marks", "idempotency_keys", "failed", "verdicts"])]
TABLES += [f"pgsluice.{name}" for name in ["written", "history", "queue", "producers", "installation"]]
TABLES += [f"pgsluice.{name}" for name in ["placed", "enlisted", "unconfirmed", "high_water", "losses"]]
NUMBERED_TABLES = ("failed", "queue", "unconfirmed", "losses")


def stopped_in_mid_work(stack):
    """Returns Redis's keys, among them messages that were applied but are not acknowledged."""
    db = stack.producer()
    configure(stack, row=Bounds(1, 5))
    db.insert("log", {"n": 1}, idempotency_key="once")
    db.insert("things", {"id": 99, "added": "later"})
    unacknowledged = snapshot(stack)
    drain_here(stack)
    for key, dump in unacknowledged.items():
        stack.redis.client.restore(key, 0, bytes.fromhex(dump), replace=True)
    stack.sql("delete from pgsluice.high_water")  # Or Redis would seem to have lost writes.
    db.insert("log", {"n": -1}, idempotency_key="once")
    db.insert_many("things", [{"id": n, "text": value} for n, value in enumerate(VALUES)], on_conflict="ignore")
    db.upsert("things", {"id": 1, "n": 5, "list": [1, None], "doc": {"a": [1]}}, if_newer="n", priority="high")
    db.increment("things", {"n": 2}, where={"id": 50}, create=True)
    db.update_many("things", [{"id": 2, "n": 3}])
    db.update("things", {"n": Add(1)}, where={"id": 2})
    db.delete("things", where={"id": 3})
    with db.transaction() as tx:
        tx.insert("log", {"n": 2, "thing": tx.insert("things", {"id": 60})["id"]})
    with db.buffered() as buffer:
        buffer.call("note", {"n": 3})
        buffer.call("note", {"n": 4})
    return snapshot(stack)


def snapshot(stack):
    keys = stack.redis.client.scan_iter() if stack.redis else []
    return {key.decode(): stack.redis.client.dump(key).hex() for key in keys}


def rows_as_sql(stack):
    statements = [DDL, "delete from pgsluice.installation;"]
    stack.sql("update pgsluice.history set host = 'localhost', changed_by = 'operator', database_user = 'operator'")
    for table in TABLES:
        for (row,) in stack.sql(f"select quote_literal(r) from {table} r"):
            statements.append(f"insert into {table} overriding system value select ({row}::{table}).*;")
    statements += [f"alter table pgsluice.{table} alter id restart 1000;" for table in NUMBERED_TABLES]
    return "\n".join(statements)


def main():
    socket.gethostname = lambda: "localhost"
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name(f"version_{VERSION}")
    folder.mkdir()
    (folder / "schema.sql").write_text(migration_sql("pgsluice"))
    for script in ("keys.lua", "append.lua", "progress.lua"):
        shutil.copy(files("pgsluice.queues.redis") / script, folder)
    with (
        tempfile.TemporaryDirectory() as data,
        PrivatePostgres(data, port=free_port(), settings={"timezone": "UTC"}) as postgres,
    ):
        for queue in QUEUES:
            with Stack(postgres, DDL, queue=queue) as stack:
                stored = {"redis": stopped_in_mid_work(stack), "sql": rows_as_sql(stack)}
                drain_here(stack)
                stack.sql("alter table things add added text")
                stack.cli("failed", "retry", "--all", "--yes")
                drain_here(stack)
                with stack.connect() as connection:
                    stored["expected"] = contents(connection)
                (folder / f"{queue}.json").write_text(json.dumps(stored, indent=1) + "\n")


if __name__ == "__main__":
    main()
