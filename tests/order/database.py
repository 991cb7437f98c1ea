"""A few tables in memory, which behave as PostgreSQL's do at READ COMMITTED.

A transaction sees what is committed and its own changes. It cannot see a row that another has inserted, so it
does not wait for one either: an update misses it, and a foreign key is violated. It does wait for a row that
another has changed or deleted, and then looks again.

Each row also has a `history` of the values that were assigned to it. Two writes that swap places therefore show
in the final tables even if a third overwrites both. Increments leave no history, because they commute.
A stamp that is older than the one which it replaces goes in the history too.

The application only locks rows. A transaction that meets such a lock times out at once, unless it is patient.
"""

from order.schema import COLUMNS, TRIGGERED, UNIQUE_COLUMNS
from order.tasks import Pause

DUPLICATE, BROKEN_REFERENCE, LOCK_TIMEOUT = "23505", "23503", "55P03"

# These are PostgreSQL's FOR KEY SHARE, FOR NO KEY UPDATE and FOR UPDATE, each with the modes that block it.
_BLOCKED_BY = {"refer": {"delete"}, "change": {"change", "delete"}, "delete": {"refer", "change", "delete"}}


class Violation(Exception):
    is_of_parent = False

    def __init__(self, sqlstate, missing_parent=None):
        super().__init__(sqlstate)
        self.sqlstate, self.missing_parent = sqlstate, missing_parent


class Database:
    def __init__(self, inserts, foreign_keys):
        self.foreign_keys = list(foreign_keys)
        self.clock = self._last_value = 0
        """The clock counts microseconds. All tables share one sequence."""
        self.rows = {(write.table, write.id): _new_row(write) for write in inserts}
        """The committed rows, by table and id."""
        self.open_transactions = []
        self.failures = {}
        """The SQLSTATE of each failed write, by its message and its index in that."""
        self.marks, self.keys, self.aside = {}, set(), {}
        self.held = set()
        """The application's locks, each a place and a mode."""
        self.may_look_first = True
        """False if the service lacks the grants to ask which rows are locked."""
        self.settled = []
        """A message is added each time that some of its writes are committed, or recorded as failed."""
        self.overlaps = 0
        """How often two open transactions, neither of them a call, have used `totals`, one through a trigger."""

    def read_clock(self):
        self.clock += 1
        return self.clock

    def next_value(self):
        self._last_value += 1
        return self._last_value

    def begin(self):
        self.open_transactions.append(Transaction(self))
        return self.open_transactions[-1]

    def try_to_hold(self, place, mode):
        """The application locks a row, unless it would have to wait."""
        if place in self.rows and Transaction(self)._is_free(place, mode):
            self.held.add((place, mode))

    def try_to_add(self, key):
        """Add a foreign key, unless ALTER TABLE would have to wait for a transaction that uses either table."""
        if not any(transaction.uses(key.child, key.parent) for transaction in self.open_transactions):
            self.foreign_keys.append(key)


class Transaction:
    def __init__(self, database):
        self._database = database
        self._changes = {}
        """A deleted row is None."""
        self._locks, self._used = set(), set()
        self.began_at, self._records, self._marks = database.read_clock(), [], {}
        self.is_call = self.guards_stamps = self.is_patient = False

    def record(self, function, argument):
        """Call the function if the transaction commits."""
        self._records.append((function, argument))

    async def move_mark(self, mark, first, last):
        """False if the mark has already passed `first`."""
        await self._lock(("marks", mark), "change")
        before, self._marks[mark] = (self._database.marks | self._marks).get(mark, 0), last
        return before < first

    async def claim_key(self, digest):
        await self._lock(("keys", digest), "change")
        if digest in self._database.keys:
            raise Violation(DUPLICATE)
        self.record(self._database.keys.add, digest)

    async def claim_aside(self, number):
        await self._lock(("aside", number), "change")
        self.record(self._database.aside.pop, number)
        return number in self._database.aside

    async def is_locked(self, place, mode, waits):
        """As SKIP LOCKED does, it takes the lock if it can."""
        if self._read(place) is not None and (waits or self._is_free(place, mode)):
            await self._lock(place, mode, is_use=False)
            return False
        return self._read(place) is not None

    def commit(self):
        rows = self._database.rows | self._changes
        self._database.rows = {place: row for place, row in rows.items() if row is not None}
        self._database.marks |= self._marks
        for function, argument in self._records:
            function(argument)
        self.close()

    def close(self):
        self._database.open_transactions.remove(self)

    def abort(self):
        """A server undoes a transaction at its first error, and so releases its locks."""
        self._changes, self._locks, self._used = {}, set(), set()

    def uses(self, *tables):
        return any(place[0] in tables for place, _ in self._locks)

    async def apply(self, write, supplied=None):
        """`supplied` replaces an insert's defaults. Raises Violation, after which the caller must roll back."""
        place = (write.table, write.id)
        if write.table == "totals":
            self._note_overlap("trigger")
        if write.operation == "delete":
            await self._delete(place)
        elif write.operation in ("insert", "upsert"):
            await self._insert(place, write, self._defaults(write.table) | (supplied or {}))
        elif await self._find_and_lock(place, "change"):
            await self._update(place, write)

    def _defaults(self, table):
        defaults = {"serial": self._database.next_value(), "at": self.began_at, "stamp": self.began_at}
        return {column: value for column, value in defaults.items() if column in COLUMNS[table]}

    async def _insert(self, place, write, defaults):
        await self._lock(place, "change")
        if self._read(place) is None:
            await self._store(place, _new_row(write) | defaults)
            if write.table in TRIGGERED:
                await self._run_trigger(write)
        elif write.operation == "upsert":
            await self._update(place, write)
        else:
            raise Violation(DUPLICATE)

    async def _update(self, place, write):
        old = self._read(place)
        if write.operation == "increment":
            values = {name: (old[name] or 0) + amount for name, amount in write.values.items()}
        else:
            values = write.values | {"history": (*old["history"], write.values)}
        if "stamp" in old:
            values["stamp"] = self.began_at
            if self.began_at < (old["stamp"] or 0):
                if self.guards_stamps:
                    raise Violation("22012")
                values["history"] = (*values.get("history", old["history"]), "time ran backwards")
        await self._store(place, old | values)

    async def _delete(self, place):
        if not await self._find_and_lock(place, "delete"):
            return
        table, id = place
        for column in UNIQUE_COLUMNS.get(table, ()):
            await self._lock((table, column, self._read(place)[column]), "change")
        self._changes[place] = None
        for key in [key for key in self._database.foreign_keys if key.parent == table]:
            for child in self._search(key.child, key.column, id):
                found = await self._find_and_lock(child, "delete" if key.cascades else "refer")
                if not found or found[key.column] != id:
                    continue
                if not key.cascades:
                    raise Violation(BROKEN_REFERENCE)
                await self._delete(child)

    async def _store(self, place, new):
        table, old = place[0], self._read(place) or {}
        changed = [column for column in new if new[column] != old.get(column)]
        for column in UNIQUE_COLUMNS.get(table, ()):
            if column in changed:
                await self._take_unique(table, column, old.get(column), new[column])
        self._changes[place] = new
        for key in self._database.foreign_keys:
            if key.child == table and key.column in changed and new[key.column] is not None:
                parent = (key.parent, new[key.column])
                if not await self._find_parent(parent):
                    raise Violation(BROKEN_REFERENCE, missing_parent=parent)

    async def _find_parent(self, place):
        try:
            return await self._find_and_lock(place, "refer")
        except Violation as violation:
            violation.is_of_parent = True
            raise

    async def _take_unique(self, table, column, old, new):
        for value in (old, new):
            if value is not None:
                await self._lock((table, column, value), "change")
        if new is not None and self._search(table, column, new):
            raise Violation(DUPLICATE)

    async def _run_trigger(self, write):
        """It reads without a lock, so two transactions that run it at once lose an update."""
        place = ("totals", write.values["shop"])
        self._note_overlap("trigger", "totals")
        await self._lock(("trigger",), "refer")
        seen = self._read(place)
        await Pause()
        if seen and (total := await self._find_and_lock(place, "change")):
            self._changes[place] = total | {"n": seen["n"] * 2 + write.values["n"]}

    def _note_overlap(self, *uses):
        others = [other for other in self._database.open_transactions if other is not self and not other.is_call]
        if not self.is_call and any(other._used.intersection(uses) for other in others):
            self._database.overlaps += 1

    def _read(self, place):
        return self._changes.get(place, self._database.rows.get(place))

    def _search(self, table, column, value):
        visible = self._database.rows | self._changes
        return sorted(place for place, row in visible.items() if row and place[0] == table and row[column] == value)

    async def _find_and_lock(self, place, mode):
        """Returns the row as it is once the lock is held, or None if there is no such row."""
        if self._read(place) is None:
            return None
        await self._lock(place, mode)
        return self._read(place)

    def _is_free(self, place, mode):
        others = [other._locks for other in self._database.open_transactions if other is not self]
        return not any((place, held) in each for each in (self._database.held, *others) for held in _BLOCKED_BY[mode])

    async def _lock(self, place, mode, is_use=True):
        if not self.is_patient and any((place, held) in self._database.held for held in _BLOCKED_BY[mode]):
            raise Violation(LOCK_TIMEOUT)
        if not self._is_free(place, mode):
            await Pause(lambda: self._is_free(place, mode), is_for_a_lock=True)
        self._locks.add((place, mode))
        self._used.update(place[:1] if is_use else ())


def _new_row(write):
    return dict.fromkeys(COLUMNS[write.table]) | write.values | {"id": write.id, "history": ()}
