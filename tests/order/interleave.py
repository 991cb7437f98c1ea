"""Plays one workload in rounds, and lets a seeded generator choose what happens in each.

In a round the producers send a few messages, the leader cuts what it can, and the batches in flight take a few
steps. The rounds are short and the batches are of very different speeds, so that many batches overlap and a later
one often has time to finish before an earlier one starts.
"""

from collections import deque

from order.schema import FOREIGN_KEYS, ORDERS_TO_PRODUCTS
from order.workload import must_wait
from order.world import MOMENT_SECONDS, open_world

# A run that needs more rounds than this has stopped making progress.
MAX_ROUNDS = 3000
SPEEDS = (1, 30, 1000)
SLOW_CATALOG_CHANCE = 0.2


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
        self._speeds = {}
        self._most_sends = random.choice([1, 2, 4, 8])
        self._setback_chance = random.choice(workload.mix.trouble_chances)
        self._pause_chance = random.choice(workload.mix.trouble_chances)

    def run(self):
        world, random = self._world, self._random
        for _ in range(MAX_ROUNDS):
            if not (self._unsent or world.queue.unfinished):
                return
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
