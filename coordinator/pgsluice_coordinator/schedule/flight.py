"""A batch between dispatch and outcome, and which earlier batches it must commit after."""

from collections.abc import Iterable
from functools import reduce
from operator import or_

from pgsluice_coordinator.schedule.cut import Batch
from pgsluice_coordinator.schedule.pace import Trigger
from pgsluice_writer.catalog.model import Reach


class Flight:
    def __init__(self, number: int, batch: Batch, trigger: Trigger, others: Iterable["Flight"], now: float) -> None:
        self.number, self.batch, self.trigger, self.started = number, batch, trigger, now
        self.lane, self.is_call = batch.lead.name.lane, batch.lead.name.kind == "call"
        self.rows = batch.rows.total()
        self.channels = {stream.channel for stream in batch.by_stream}
        self.reach = reduce(or_, [channel.reach or Reach() for channel in self.channels])
        self.producers = {part.entry.producer for part in batch.parts}
        self.outdated = False
        """The catalog has changed since it was cut, so its reach cannot be trusted."""
        self.company = 1
        """The most table batches that its lane has run at once beside it, itself included."""
        self.after: list[Flight] = []
        self.beside: list[Flight] = []
        """Other producers' bulk batches on its tables. It overtakes them unless they share a row."""
        removes = any(channel.removes for channel in self.channels)
        for other in () if self.is_call else others:
            if other.outdated:
                self.after.append(other)
            elif not self.channels.isdisjoint(other.channels) or self.reach.follows(other.reach, removes):
                (self.beside if self._overtakes(other) else self.after).append(other)

    def _overtakes(self, other: "Flight") -> bool:
        apart = self.producers.isdisjoint(other.producers) and self.batch.by_stream.keys().isdisjoint(
            other.batch.by_stream
        )
        return (self.lane, other.lane) == ("row", "bulk") and apart
