"""How long a transaction may wait for a lock, so that the application never pays for our batching. No I/O.

Alone, a write that waits for a row holds no other. A batch holds thousands, and the application may want one of those.
If the application also has the row that the batch wants, they are in a deadlock that no single write could have caused.
Even a batch of plain inserts can be in one, with an application that upserts the same keys.

A session that waits looks for a deadlock just once, after `deadlock_timeout`, and is itself the victim if it finds one.
So a batch *yields*: it waits only for a small part of that time, and then rolls back. It then finds the write that met
the lock, and sets it aside. A batch that has held its locks for long may be blocking a session whose look is about to
come. Then it does not wait at all. One that waits for an earlier batch yields too, as soon as it is in anyone's way.
"""

from pgsluice_writer.forms.command import Command

# For a write that cannot go aside. A locked table must not pin workers.
LOCK_SECONDS = 1.0
# For a call, which loses more if it is restarted, and for a write that waits on a connection of its own.
PATIENT_SECONDS = 30.0
# Trying again, or going aside, costs next to nothing. This is still long enough for a short transaction to finish.
BRIEF_SECONDS = 0.005
# Both are shares of `deadlock_timeout`.
YIELD_SHARE, HELD_LONG_SHARE = 0.05, 0.5
# While a batch holds rows and waits for its turn, it asks this often whether someone wants them.
ASK_SECONDS = 0.1

_BLOCKED = b"from pg_locks where not granted and pg_backend_pid() = any(pg_blocking_pids(pid)) limit 1"
FIND_BLOCKED = Command(b"select pid " + _BLOCKED, wants_reply=True)
# A session that only starts to wait after this will not look for a deadlock before the batch is over.
STOP_WAITING = Command(b"select set_config('lock_timeout', '1ms', true) " + _BLOCKED)
# Counting takes every lock of the server's lock table for a moment, so small batches go without.
MIN_COUNTED_ROWS = 16
COUNT_LOCKS = Command(
    b"""select count(*)::float8 / current_setting('max_locks_per_transaction')::int
            / current_setting('max_connections')::int
        from pg_locks where pid = pg_backend_pid()""",
    wants_reply=True,
)


def lock_seconds(has_calls: bool) -> float:
    """For a write that holds only what it would hold alone."""
    return PATIENT_SECONDS if has_calls else LOCK_SECONDS


def yielding_seconds(deadlock_seconds: float, is_brief: bool) -> float:
    return max(0.001, min(BRIEF_SECONDS if is_brief else LOCK_SECONDS, deadlock_seconds * YIELD_SHARE))
