"""Plays one workload in rounds, and lets a seeded generator choose what happens in each.

In a round the producers send a few messages, the leader cuts what it can, and the batches in flight take a few
steps. In some mixes the application also locks and frees rows. The rounds are short and the batches are of very
different speeds, so that many batches overlap and a later one often has time to finish before an earlier one starts.
"""

from collections import deque

from order.schema import CONNECTED, FOREIGN_KEYS, ORDERS_TO_PRODUCTS
from order.workload import must_wait
from order.world import MOMENT_SECONDS, open_world

# A run that needs more rounds than this has stopped making progress.
MAX_ROUNDS = 3000
SPEEDS = (1, 30, 1000)
SLOW_CATALOG_CHANCE = 0.2
LOCK_CHANCE, FREE_CHANCE, MAX_HELD = 0.6, 0.15, 3


def play(workload, random):
    """Returns the World, once its queue has drained."""
    mix = workload.mix
    with open_world(
        workload.inserts,
        [key for key in FOREIGN_KEYS if not (mix.migrates and key == ORDERS_TO_PRODUCTS)],
        batch_rows=random.choice(mix.batch_rows),
        row_workers=random.choice([1, 3, 8, 8]),
        bulk_workers=random.choice([1, 3, 8, 8]),
        read_messages=random.choice([2, 100, 100]),
    ) as world:
        _Player(world, workload, random).run()
    return world


class _Player:
    def __init__(self, world, workload, random):
        self._world, self._workload, self._random = world, workload, random
        self._unsent = deque(workload.messages)
        self._tables = sorted({table for message in workload.messages for table in message.tables})
        self._lockable = set(self._tables).union(*(group for group in CONNECTED if group.intersection(self._tables)))
        if workload.mix.locks_rows:
            world.database.may_look_first = random.random() < 0.7
        self._speeds = {}
        self._most_sends = random.choice([1, 2, 4, 8])
        self._setback_chance = random.choice(workload.mix.trouble_chances)
        self._pause_chance = random.choice(workload.mix.trouble_chances)

    def run(self):
        world, random = self._world, self._random
        for _ in range(MAX_ROUNDS):
            if not self._unsent and world.is_drained:
                return
            if self._workload.mix.locks_rows:
                self._lock_or_free()
            if random.random() < self._workload.mix.send_chance:
                for _ in range(random.randint(1, self._most_sends)):
                    self._send()
            if random.random() < self._pause_chance:
                world.service.pause(random.choice([[], [random.choice(self._tables)]]))
            world.service.catalog_is_slow = random.random() < SLOW_CATALOG_CHANCE
            world.service.lead(MOMENT_SECONDS)
            if not world.ready:
                world.wait()
            if world.running and random.random() < self._setback_chance:
                world.service.set_back(random.choice(world.running))
            for _ in range(random.choice([0, 2, 8, 30])):
                self._step()
        raise AssertionError("the queue does not drain")

    def _lock_or_free(self):
        database, random = self._world.database, self._random
        if database.held and random.random() < FREE_CHANCE:
            database.held.remove(random.choice(sorted(database.held)))
        used = [place for place in sorted(database.rows) if place[0] in self._lockable]
        if self._unsent and used and len(database.held) < MAX_HELD and random.random() < LOCK_CHANCE:
            database.try_to_hold(random.choice(used), random.choice(["change", "delete"]))

    def _send(self):
        world = self._world
        if not self._unsent:
            return
        message = self._unsent[0]
        if ORDERS_TO_PRODUCTS not in world.database.foreign_keys and message not in self._workload.before_migration:
            world.database.try_to_add(ORDERS_TO_PRODUCTS)
        elif not must_wait(message, [queued.message for queued in world.queue.unfinished.values()]):
            world.queue.append(self._unsent.popleft())

    def _step(self):
        if ready := self._world.ready:
            speeds = [self._speeds.setdefault(batch, self._random.choice(SPEEDS)) for batch in ready]
            [batch] = self._random.choices(ready, speeds)
            batch.step()
