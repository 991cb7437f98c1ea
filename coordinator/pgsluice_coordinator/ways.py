"""The record of how each kind of write has really run, which `pgsluice explain` shows."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from datetime import datetime
from typing import NamedTuple, get_args

import msgspec

from pgsluice_coordinator.database import Database
from pgsluice_writer.api.tables import Table, Way, way_of
from pgsluice_writer.batch import Form, Outcome

FORMS: tuple[Form, ...] = get_args(Form)
# Counts are stored this seldom, so that the record costs the database next to nothing. A new kind goes at once.
STORE_SECONDS = 10.0
# Producers choose the shapes, so both what waits here and what is stored for one table need a bound.
MAX_UNSTORED, MAX_FOR_A_TABLE = 2000, 100

_ADDING = (f"{form} = excluded.{form} + case when w.way = excluded.way then w.{form} else 0 end" for form in FORMS)
_STORE = f"""
    insert into {{schema}}.ways as w (destination, digest, way, {", ".join(FORMS)})
    select given.* from set_config('synchronous_commit', 'off', true), json_to_recordset(%s::json)
        given(destination text, digest uuid, way text, {", ".join(f"{each} int8" for each in FORMS)})
    on conflict (destination, digest) do update set way = excluded.way, {", ".join(_ADDING)}, last_at = now(),
        since = case when w.way = excluded.way then w.since else now() end"""
_READ = f"""select way, since, last_at, {", ".join(FORMS)} from {{schema}}.ways where destination = %s
            order by {" + ".join(FORMS)} desc limit {MAX_FOR_A_TABLE}"""
IS_SURPLUS = f"""last_at < now() - interval '7 days' or (destination, digest) in (
    select destination, digest from (
        select *, row_number() over (partition by destination order by last_at desc) from {{schema}}.ways) ranked
    where row_number > {MAX_FOR_A_TABLE})"""


class Record(NamedTuple):
    way: Way
    since: datetime
    last_at: datetime
    writes: dict[Form, int]


class Ways:
    """What the leader has yet to store."""

    def __init__(self, default_is_strict: bool) -> None:
        self._default_is_strict, self._stored_at = default_is_strict, -math.inf
        self._counts = defaultdict[tuple[str, Way], Counter[Form]](Counter)
        self._stored: set[tuple[str, Way]] = set()

    def note(self, outcome: Outcome) -> None:
        for (statement, form), writes in outcome.ran.items():
            if statement.table.exists and not statement.failure:
                kind = _destination(statement.table), way_of(statement, self._default_is_strict)
                if kind in self._counts or len(self._counts) < MAX_UNSTORED:
                    self._counts[kind][form] += writes

    async def store(self, database: Database, now: float = math.inf) -> None:
        if not self._counts or (now < self._stored_at + STORE_SECONDS and self._stored.issuperset(self._counts)):
            return
        counts, self._counts, self._stored_at = self._counts, defaultdict(Counter), now
        self._stored = set(counts).union(self._stored if len(self._stored) < MAX_UNSTORED else ())
        # A kind whose way has just changed is stored with its later one.
        rows = {(destination, way.operation): _row(destination, way, own) for (destination, way), own in counts.items()}
        await database.fetch(_STORE, json.dumps(list(rows.values())))


async def recorded_ways(database: Database, table: Table) -> list[Record]:
    return [
        Record(msgspec.json.decode(way, type=Way), since, last_at, dict(zip(FORMS, counts, strict=True)))
        for way, since, last_at, *counts in await database.fetch(_READ, _destination(table))
    ]


def _destination(table: Table) -> str:
    """It is ASCII, as all that is stored here is, since the database's encoding may lack other characters."""
    return table.name.escaped + ("()" if table.overloads else "")


def _row(destination: str, way: Way, counts: Counter[Form]) -> dict[str, object]:
    digest = hashlib.blake2b(way.operation.encode(), digest_size=16).hexdigest()
    row: dict[str, object] = {"destination": destination, "digest": digest, "way": json.dumps(msgspec.to_builtins(way))}
    row.update((form, counts[form]) for form in FORMS)
    return row
