"""A closure is all the code that a write can run, and what that code can do. No I/O.

A write runs more than its own statement: triggers, defaults, checks, policies, rules and cascades, and then the
functions, views, types and tables that those name, and so on. `walk` follows all of it. Nothing is batched unless
every piece is shown to be harmless, just as PostgreSQL takes a function for unsafe in parallel until it is marked.

| The closure | Its writes get | Example |
| --- | --- | --- |
| Has no code, or only computes its own row | Set statements | `new.updated_at := now()` |
| Cannot tell one transaction from another | A statement each | A trigger that updates a total |
| Anything else | A transaction each | An audit row with `now()`, NOTIFY, or an exception handler |

The last row is right by construction, so a mistake in recognising code only makes a table slow.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import NamedTuple


class Packing(IntEnum):
    SET_STATEMENT = 1
    STATEMENT_EACH = 2
    TRANSACTION_EACH = 3


class Remedy(StrEnum):
    """Each ends the sentence "to make it quicker, …"."""

    NONE = ""
    SEND_TIME = "use clock_timestamp() there, or have the application send the time"
    STAMP_APART = "set the time in a trigger that does nothing else, or use clock_timestamp()"
    ONE_CLOCK = "take all of the row's times from defaults, or all from one trigger"
    MOVE_OUT = "move that work out of the write, into a write or a call of its own"
    WRITE_TABLE = "write the underlying table itself"
    LIST_TABLES = "list the function's tables under `reaches`, which at least frees other tables' writes"
    NAME_TABLE = "create the table, or name it with its schema"
    GRANT_SELECT = "grant the service SELECT on the whole table"
    GRANT_DRAWING = "grant the service INSERT on the whole table, and USAGE on the sequence"
    USE_PARAMETERS = "pass its values as parameters, and write now() for the time"
    USE_KEY = "find the row by a unique key, which the write does not change"


class Need(NamedTuple):
    """How closely some writes may be packed."""

    packing: Packing = Packing.SET_STATEMENT
    reason: str = ""
    """Why not more closely, naming the trigger, default, column or function."""
    remedy: Remedy = Remedy.NONE


NO_NEED = Need()


@dataclass(frozen=True)
class Closure:
    need: Need = NO_NEED
    reads: frozenset[Hashable] = frozenset()
    writes: frozenset[Hashable] = frozenset()
    unbounded: bool = False
    """Some of it cannot be read, so it may reach any table."""
    draws: bool = False
    """It draws values that rise as they are drawn, as `nextval` does."""
    reads_running_clock: bool = False
    """It reads a time that moves on within a transaction."""
    reads_settings: bool = False
    checks_clock: bool = False
    """A check reads the transaction's time, and could tell that from one which the service has supplied."""
    stamps: frozenset[str] = frozenset()
    """The columns of its own row that a trigger sets from the transaction's time."""
    calls_functions: bool = False
    """It calls more than the server's own immutable functions, so nothing says how long a row takes."""
    has_triggers: bool = False
    notices_each_write: bool = False
    """A trigger does more than stamp its row, so it must fire for every write."""
    catches_errors: bool = False
    """It may have an exception handler, which would swallow a lock timeout of ours."""
    catches_cancel: bool = False
    """A handler names `query_canceled`, which is the only way to catch a cancel."""
    leaves_state: bool = False
    """It may leave a setting, a temporary table or an advisory lock in the session."""

    @property
    def may_be_cancelled(self) -> bool:
        """Whether a long wait for a lock is ended by a cancel, since a lock timeout would not do."""
        return self.catches_errors and not self.catches_cancel

    @classmethod
    def union(cls, closures: Iterable["Closure"]) -> "Closure":
        many = [NO_CODE, *(each for each in closures if each is not NO_CODE)]
        if len(many) <= 2:
            return many[-1]
        return cls(
            need=max(many, key=lambda each: (each.need.packing, each.unbounded)).need,
            reads=frozenset().union(*(each.reads for each in many)),
            writes=frozenset().union(*(each.writes for each in many)),
            unbounded=any(each.unbounded for each in many),
            draws=any(each.draws for each in many),
            reads_running_clock=any(each.reads_running_clock for each in many),
            reads_settings=any(each.reads_settings for each in many),
            checks_clock=any(each.checks_clock for each in many),
            stamps=frozenset().union(*(each.stamps for each in many)),
            calls_functions=any(each.calls_functions for each in many),
            has_triggers=any(each.has_triggers for each in many),
            notices_each_write=any(each.notices_each_write for each in many),
            catches_errors=any(each.catches_errors for each in many),
            catches_cancel=any(each.catches_cancel for each in many),
            leaves_state=any(each.leaves_state for each in many),
        )


NO_CODE = Closure()
