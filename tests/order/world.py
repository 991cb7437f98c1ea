"""A database, a queue and the service between them, with the moves that a test can make."""

from contextlib import contextmanager

from order.database import Database
from order.driver import Service
from order.message_queue import Queue
from order.schema import FOREIGN_KEYS, TENANT_STRIDE
from order.serial import SerialRun

# A moment is shorter than any backoff after a setback, and a long while is longer than all of them.
MOMENT_SECONDS, LONG_WHILE_SECONDS = 0.02, 10.0
# A run that needs more moves than this has stopped making progress.
MAX_MOVES = 20_000


@contextmanager
def open_world(inserts, foreign_keys=FOREIGN_KEYS, batch_rows=100, row_workers=4, bulk_workers=4, read_messages=100):
    """`inserts` make the rows that the tables start with. One read of a stream returns `read_messages` at most."""
    workers = {"row": row_workers, "bulk": bulk_workers}
    with Service(Database(inserts, foreign_keys), Queue(), batch_rows, workers, read_messages) as service:
        yield World(inserts, service)


class World:
    def __init__(self, inserts, service):
        self._inserts = inserts
        self.service, self.database, self.queue = service, service.database, service.queue
        self.deadlocks = 0

    @property
    def running(self):
        """The batches that have not ended, oldest first."""
        return [batch for batch in (*self.service.batches.values(), *self.service.errand_tasks) if not batch.is_done]

    @property
    def is_drained(self):
        return not (self.queue.unfinished or self.database.aside or self.running)

    @property
    def ready(self):
        """The running batches that are not waiting for a lock or for another batch."""
        return [batch for batch in self.running if batch.can_step]

    def send(self, *messages):
        """Append the messages, and let the service cut what it can. Returns the new batches, which have not begun."""
        for message in messages:
            self.queue.append(message)
        before = self.running
        self.service.lead(MOMENT_SECONDS)
        return [batch for batch in self.running if batch not in before]

    def run(self, batch):
        """Run one batch until it ends or has to wait."""
        while batch.can_step:
            batch.step()

    def run_until_it_uses(self, batch, table):
        while not any(transaction.uses(table) for transaction in self.database.open_transactions):
            batch.step()

    def drain(self):
        """Finish all queued work. The newest batch that can move always does, so whatever may overtake will."""
        for _ in range(MAX_MOVES):
            if self.is_drained:
                return
            if ready := self.ready:
                ready[-1].step()
            else:
                self.wait()
        raise AssertionError("the queue does not drain")

    def run_all_that_can(self):
        """While the application holds its locks."""
        for _ in range(10):
            while ready := self.ready:
                ready[-1].step()
            self.service.lead(LONG_WHILE_SECONDS)

    def wait(self):
        """Let time pass when no batch can move. A batch that waits for a lock then is in a deadlock, and gives up."""
        if locked := [batch for batch in self.running if batch.pause.is_for_a_lock]:
            # A row batch may overtake a bulk batch, and then one of them has to yield.
            lanes = {flight.lane for flight, batch in self.service.batches.items() if batch in locked}
            self.deadlocks += len(lanes) < 2
            self.service.time_out(locked[-1])
        self.service.lead(LONG_WHILE_SECONDS)

    def assert_serial(self):
        """Compare the tables and the failed writes with those of serial execution, and return that run."""
        serial = SerialRun(self._inserts, self.queue.accepted)
        _assert_same("tables", _with_ranks(self.database.rows), _with_ranks(serial.database.rows))
        _assert_same("failures", self.database.failures, serial.database.failures)
        self._assert_calls_followed_their_producers()
        assert not self.database.overlaps, "code that shares a table ran in two batches at once"
        return serial

    def _assert_calls_followed_their_producers(self):
        """The tables cannot show this where the earlier write is to a table that the function does not use."""
        accepted, settled_at = self.queue.accepted, {message: at for at, message in enumerate(self.database.settled)}
        for index, call in enumerate(accepted):
            for older in accepted[:index] if call.kind == "call" else ():
                assert older.producer != call.producer or settled_at[older] < settled_at[call], f"{call} passed {older}"


def _with_ranks(rows):
    """Drawn values and times have gaps, so each becomes its rank among its tenant's. Stamps are left out."""

    def rank(table, id, column):
        alike = [row for (t, i), row in rows.items() if t == table and i // TENANT_STRIDE == id // TENANT_STRIDE]
        return sorted({row[column] for row in alike}).index(rows[table, id][column])

    return {
        place: {name: rank(*place, name) if name in ("serial", "at") else row[name] for name in row if name != "stamp"}
        for place, row in rows.items()
    }


def _assert_same(what, found, expected):
    differences = [
        f"{key}: {found.get(key)}, but serially {expected.get(key)}"
        for key in found | expected
        if found.get(key) != expected.get(key)
    ]
    assert not differences, "\n".join([f"the {what} differ:", *differences])
