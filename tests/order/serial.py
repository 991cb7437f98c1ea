"""The oracle: each write alone, in a transaction of its own, in the order accepted."""

from order.database import Database, Violation
from order.schema import FOREIGN_KEYS
from order.tasks import run_alone


class SerialRun:
    def __init__(self, inserts, messages):
        self.database = Database(inserts, FOREIGN_KEYS)
        self.missing_parents = []
        """Each message that failed for want of a parent, with that parent's table and id."""
        self.replaced_keys = 0
        """How often a repeat took the place of a failed write under the same idempotency key."""
        self._key_has_committed = {}
        for message in messages:
            self._run(message)

    def _run(self, message):
        operation = message.kind if message.kind in ("transaction", "call") else message.writes[0].operation
        scoped_key = (operation, message.tables, message.key)
        if self._key_has_committed.get(scoped_key):
            return
        for index, writes in message.units.items():
            committed = self._try(message, index, writes)
            if message.key:
                self.replaced_keys += committed and scoped_key in self._key_has_committed
                self._key_has_committed[scoped_key] = committed

    def _try(self, message, index, writes):
        transaction = self.database.begin()
        try:
            for write in writes:
                run_alone(transaction.apply(write))
        except Violation as violation:
            transaction.close()
            self.database.failures[message, index] = violation.sqlstate
            if violation.missing_parent:
                self.missing_parents.append((message, violation.missing_parent))
            return False
        transaction.commit()
        return True
