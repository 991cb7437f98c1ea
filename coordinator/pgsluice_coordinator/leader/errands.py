"""Sends the writes that are aside to workers, and keeps the leader's record of them in step with the table."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from pgsluice.wire.names import StreamName
from pgsluice_coordinator.aside import choosing, stored
from pgsluice_coordinator.database import Database
from pgsluice_coordinator.leader.telling import tell_errand
from pgsluice_coordinator.queues import AsideSpan, Source
from pgsluice_coordinator.schedule.backlog import Backlog
from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_coordinator.shared import Shared
from pgsluice_coordinator.workers import Job, Pool, Worker
from pgsluice_writer.api.committing import Turn
from pgsluice_writer.api.messages import Entry
from pgsluice_writer.api.tables import keys_of
from pgsluice_writer.batch import Batch, Caution, Message, Outcome, Part

MAX_WAITING = 3
# A connection for waiting is closed once it has had no use for this long.
IDLE_SECONDS = 5.0
# Choosing looks at every write, so its share of the leader's time is bounded.
CHOOSE_SECONDS, CHOOSING_SHARE = 0.05, 0.1
# A sweep can leave nothing aside only if no batch adds followers meanwhile. It waits this long for such a moment,
# and keeps new batches back for as long.
CLEAR_MOMENT_SECONDS = 0.1


@dataclass(eq=False)
class Errand:
    batch: Batch
    entries: list[Entry]
    started: float
    worker: Worker | None = None

    @property
    def channels(self) -> set[str]:
        return {entry.write.message.channel for entry in self.entries}


class Errands:
    def __init__(self, shared: Shared, backlog: Backlog, pools: tuple[Pool, Pool], wake: Callable[[], None]) -> None:
        """A sweep borrows a worker from the first pool. The second is for waiting."""
        self._shared, self._backlog, self._aside, self._wake = shared, backlog, backlog.aside, wake
        self._sweeping, self._waiting = pools
        self.running: list[Errand] = []
        self._finished: list[tuple[Errand, Outcome]] = []
        self._choose_at = self._needed_at = -math.inf
        self._wanted_connections, self._round_began = 0, math.inf
        self.is_unsure = True
        """The table may differ from the record, since a commit can go unreported, and an operator can evict."""
        self._has_loaded = False

    @property
    def is_over_paused(self) -> bool:
        """Whether an errand has writes that are paused, or may be."""
        if not self._aside.is_described:
            return bool(self.running)
        return any(not each.channels.isdisjoint(self._backlog.paused_aside) for each in self.running)

    def waiting_sessions(self) -> Iterator[tuple[str, int]]:
        """The channel and the server's process of each errand that waits for a lock."""
        for errand in self.running:
            if errand.batch.is_patient and errand.worker and errand.worker.session:
                yield errand.entries[0].write.message.channel, errand.worker.session.backend

    async def reload(self, database: Database, source: Source) -> None:
        self.is_unsure, aside = False, self._aside
        known = [entry for entry in aside if not entry.is_taken]
        numbers = await stored.numbers(database)
        for write in await stored.numbered(database, numbers - aside.entries.keys()):
            aside.add(write, None, time.monotonic())
        gone = [entry.write for entry in known if entry.write.number not in numbers]
        for write in gone:
            aside.remove(write.number)
        left = [AsideSpan.of(each.message) for each in gone]
        if not self._has_loaded:
            left += [each for each in await source.told_aside() if (each.producer, each.first) not in numbers]
        self._has_loaded = True
        await source.release_aside(left)

    def take_untold(self) -> list[Message]:
        """Their receipts must be told before the queue lets go of their messages."""
        return [entry.write.message for entry in self._aside.take_untold()]

    def settle(self, queue_now: float) -> Iterator[Outcome]:
        finished, self._finished, now = self._finished, [], time.monotonic()
        for errand, outcome in finished:
            del self._shared.at_work[errand.batch.tag]
            self.running.remove(errand)
            tell_errand(errand.entries, outcome, self._shared.observer, now - errand.started, queue_now)
            for entry in errand.entries:
                entry.is_taken, entry.tried_at = False, now
                self._aside.note_parses(entry, outcome.batch.destinations)
                entry.setback = outcome.troubles.get(entry.write.number, outcome.setback)
            for part in outcome.batch.parts:
                self._aside.remove(part.number_of_message)
            self.is_unsure |= outcome.setback is not None
            yield outcome

    def recall(self) -> None:
        """Have errands stop waiting for locks, if the service is stopping, or their writes are paused or unparsed."""
        for errand in self.running:
            is_unparsed = errand.batch.is_patient and errand.entries[0].awaits_parse
            is_unwanted = self._shared.stopping or not errand.channels.isdisjoint(self._backlog.paused_aside)
            is_unwanted = is_unwanted or is_unparsed
            if is_unwanted and errand.worker and errand.worker.session:
                errand.worker.session.cancel_after_lock_seconds = 0

    def dispatch(self, flights: Sequence[Flight], now: float) -> float:
        """Returns when there may be more to do."""
        self.recall()
        if not (sweep := self._sweep) or now - sweep.started > CLEAR_MOMENT_SECONDS:
            self._backlog.being_swept = set()
        if now - self._needed_at > IDLE_SECONDS or self._waiting.cannot_connect:
            self._wanted_connections, self._waiting.cannot_connect = self._count_waiting(), None
        if self._aside and self._aside.is_described and now >= self._choose_at and self._is_good_moment(flights, now):
            self._start_waits(now)
            self._start_sweep(now)
            self._choose_at = now + max(CHOOSE_SECONDS, (time.monotonic() - now) / CHOOSING_SHARE)
        self._waiting.resize(self._wanted_connections)
        if not self._aside:
            return math.inf
        return self._choose_at if self._choose_at > now else now + CHOOSE_SECONDS

    def _count_waiting(self) -> int:
        return sum(each.batch.is_patient for each in self.running)

    def _start_waits(self, now: float) -> None:
        while (count := self._count_waiting()) < MAX_WAITING:
            if not (entries := choosing.to_wait_for(self._aside, self._backlog.paused_aside, now)):
                return
            self._wanted_connections, self._needed_at = max(self._wanted_connections, count + 1), now
            if not self._waiting.idle:
                return
            for entry in entries:
                entry.waited_at = now
            self._start(entries, self._waiting, now)

    def _is_good_moment(self, flights: Sequence[Flight], now: float) -> bool:
        in_flight = {channel.name.channel for flight in flights for channel in flight.channels}
        return in_flight.isdisjoint(self._aside.by_channel) or now - self._choose_at > CLEAR_MOMENT_SECONDS

    def _start_sweep(self, now: float) -> None:
        if self._sweep or not self._sweeping.idle:
            return
        entries = choosing.to_sweep(self._aside, self._backlog.paused_aside, self._round_began, now)
        self._round_began = min(self._round_began, now) if len(entries) == choosing.MAX_ERRAND else math.inf
        if entries:
            self._backlog.being_swept = self._start(entries, self._sweeping, now).channels

    @property
    def _sweep(self) -> Errand | None:
        return next((each for each in self.running if not each.batch.is_patient), None)

    def _start(self, entries: Sequence[Entry], pool: Pool, now: float) -> Errand:
        messages, tables = [entry.write.message for entry in entries], self._aside.tables
        keys = {key for channel in {each.channel for each in messages} for key in keys_of(StreamName.parse(channel))}
        batch = Batch(
            tag=next(self._shared.tags),
            parts=[Part(each, 0, each.rows) for each in messages],
            by_stream={},
            destinations={key: tables[key] for key in keys},
            bystanders={key: table for key, table in tables.items() if key not in keys},
            declared=self._shared.settings.of_catalog,
            caution=Caution.LOOK_FIRST,
            from_aside={entry.write.number: entry.write.drawn for entry in entries},
            is_patient=pool is self._waiting,
        )
        for entry in entries:
            entry.is_taken = True
        self.running.append(errand := Errand(batch, list(entries), now))
        job = Job(batch, Turn(self._aside), partial(self._on_finished, errand))
        errand.worker = self._shared.at_work[batch.tag] = pool.give(job)
        return errand

    def _on_finished(self, errand: Errand, outcome: Outcome) -> None:
        self._finished.append((errand, outcome))
        self._wake()
