"""Stands in for the application's own queries, which share the database with the writes."""

import random
import time
from statistics import fmean

import psycopg

from pgsluice_benchmarks.producer_processes import Steps
from pgsluice_benchmarks.scratch import Address, Scratch
from pgsluice_benchmarks.workloads.readings import create_table

TABLE_ROWS = 100_000
# About a millisecond of work. A quicker query would mostly time the wake-up of an idle core.
RANGE_ROWS = 5_000
# With it, the queries take about a tenth of a core.
PAUSE_SECONDS = 0.01


def create_foreground(scratch: Scratch) -> None:
    create_table(scratch, "foreground", TABLE_ROWS)


def run_queries(address: Address) -> Steps:
    """Each step is given its length in seconds, and yields the queries' mean time."""
    generator = random.Random(1)
    query = f"select count(*), sum(value) from {address.schema}.foreground where id between %s and %s"
    with psycopg.connect(address.database_url, autocommit=True) as connection:

        def timed_query() -> float:
            time.sleep(PAUSE_SECONDS)
            first = generator.randrange(TABLE_ROWS - RANGE_ROWS)
            asked_at = time.monotonic()
            connection.execute(query, [first, first + RANGE_ROWS]).fetchall()
            return time.monotonic() - asked_at

        seconds = yield timed_query()
        while True:
            end, times = time.monotonic() + seconds, [timed_query()]
            while time.monotonic() < end:
                times.append(timed_query())
            seconds = yield fmean(times)
