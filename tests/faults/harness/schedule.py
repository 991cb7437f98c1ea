"""Which faults strike, and which together. Pure: the seed decides."""

from faults.harness import database_failovers, slot_moves
from faults.harness import database_faults as database
from faults.harness import process_faults as process
from faults.harness import queue_faults as queue

# A mix takes at most one fault from each group, in this order, since each needs more of the system
# alive than the next: flowing writes, then servers that answer, then nothing.
BLOWS = [
    process.kill_before_commit,
    process.kill_before_acknowledgement,
    process.frozen_leader,
    process.lost_commit_reply,
    process.late_commit,
    process.lost_append_reply,
    process.lost_keyed_reply,
    process.late_append,
    database.deadlock,
    database.crash_under_using,
    database_failovers.lost_standby,
    database_failovers.restored_database,
    slot_moves.redis_slot_move,
    queue.flushed_redis,
    queue.restored_redis,
    queue.redis_failover,
    queue.planned_redis_failover,
    queue.slow_redis_restart,
    queue.erased_redis_entries,
    queue.garbage,
]
CONDITIONS = [
    process.second_service,
    process.half_open_producers,
    process.half_open_database,
    process.half_open_redis,
    database.read_only_database,
    database.no_free_connections,
    database.long_lock,
    database.altered_table,
    database.dropped_table,
    queue.full_redis,
    queue.newer_message,
]
CRASHES = [database.database_crash, queue.redis_crash]
# The short pass has no time for these.
LONG_MODE_ONLY = [database_failovers.restored_database, queue.planned_redis_failover]


def groups(queue_kind, leave_out=()):
    """A fault that names Redis needs that queue, and one that names `using()` needs the other."""
    foreign = "using" if queue_kind == "redis" else "redis"
    return [
        [fault for fault in group if foreign not in fault.__name__ and fault not in leave_out]
        for group in (BLOWS, CONDITIONS, CRASHES)
    ]


def every_fault_once(queue_kind, random, leave_out=()):
    """The fewest rounds that hold every fault."""
    shuffled = [random.sample(group, len(group)) for group in groups(queue_kind, leave_out)]
    rounds = [[group[n] for group in shuffled if n < len(group)] for n in range(max(map(len, shuffled)))]
    return random.sample(rounds, len(rounds))


def endless(queue_kind, random):
    """Every fault alone, then every fault in mixes, again and again."""
    faults = [fault for group in groups(queue_kind) for fault in group]
    while True:
        yield from ([fault] for fault in random.sample(faults, len(faults)))
        for _ in range(3):
            yield from every_fault_once(queue_kind, random)
