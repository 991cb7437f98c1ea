"""An application that holds rows throughout a run, so that every fault meets writes that are aside."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from random import Random
from threading import Event

import psycopg

# The last is a duplicate of a counter that is about to be created. Every one of them is rolled back.
LOCKS = [
    "select from registers order by random() limit 1 for update",
    "select from latest order by random() limit 1 for update",
    "select from latest order by random() limit 3 for update",
    "insert into counters select max(id) + 2, 0 from counters",
]


@contextmanager
def holding_rows(connect, seed, most_seconds):
    """Yields a set, which gains each write that is seen aside."""
    seen, is_over = set(), Event()

    def keep_holding(lock):
        random = Random(f"{seed} {lock}")
        # The pause lets the faults that alter a table have it.
        while not is_over.wait(random.uniform(0, most_seconds / 2)):
            with suppress(psycopg.Error), closing(connect()) as connection:
                connection.execute(f"begin; set local lock_timeout = '50ms'; {lock}")
                is_over.wait(random.uniform(0, most_seconds))
                seen.update(connection.execute("select producer, first from pgsluice.aside"))

    with ThreadPoolExecutor(len(LOCKS)) as pool:
        holders = [pool.submit(keep_holding, lock) for lock in LOCKS]
        try:
            yield seen
        finally:
            is_over.set()
    for holder in holders:
        holder.result()
