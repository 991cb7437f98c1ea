"""Ways to send with `using()`, inside the application's own transaction.

With each write the transaction stores a witness row. If a crash cuts the transaction off, the application does not
learn whether it committed, but the witness still tells the checker whether the write must be there or must not.
"""

from contextlib import closing

import psycopg

from faults.harness import workload
from faults.harness.history import Outcome
from faults.harness.ways import SEND_ERRORS, Part


def committed(caller, writes):
    return _transact(caller, writes, undone=[], commit=True)


def rolled_back(caller, writes):
    return _transact(caller, writes, undone=[], commit=False)


def partly_rolled_back(caller, writes):
    return _transact(caller, writes, undone=[caller.random.choice(writes)], commit=True)


def _transact(caller, writes, undone, commit):
    """Each write in `undone` is rolled back to a savepoint."""
    receipts, notices = {}, []
    try:
        with closing(caller.connect()) as connection:
            connection.isolation_level = caller.random.choice(list(psycopg.IsolationLevel))
            connection.add_notice_handler(lambda notice: notices.append(notice.source_function))
            for write in writes:
                receipts[write] = _enlist(caller.producer, connection, write, write in undone)
            if commit:
                connection.commit()
            else:
                connection.rollback()
        # A COMMIT whose wait for the standby is cancelled succeeds with a warning, and may not survive a promotion.
        outcome = Outcome.UNKNOWN if "SyncRepWaitForLSN" in notices else Outcome.ACCEPTED
    except (psycopg.OperationalError, psycopg.InternalError, *SEND_ERRORS):
        outcome = Outcome.UNKNOWN
    return [
        Part([write], outcome if commit and write not in undone else Outcome.REFUSED, receipts.get(write), True)
        for write in writes
    ]


def _enlist(producer, connection, write, undo):
    if undo:
        connection.execute("savepoint before_write")
    connection.execute("insert into witnesses values (%s, %s, %s)", [write.kind.value, write.producer, write.number])
    receipt = workload.send_one(producer.using(connection), write)
    if undo:
        connection.execute("rollback to before_write")
    return receipt
