"""A batch between its dispatch and its outcome, and how it stands to the batches that were dispatched before it.

A batch may start while earlier ones are still open, but it commits after each one that it must follow. The exception
is a row batch, which may overtake the bulk lane. `cut` has made sure that nothing in it waits for its own producer's
bulk writes, and that no batch has to follow a call.
"""

from collections.abc import Iterable

from pgsluice_coordinator.schedule.channel import Channel
from pgsluice_coordinator.schedule.cut import Cut
from pgsluice_coordinator.schedule.pace import Occasion
from pgsluice_coordinator.schedule.weight import weight_of
from pgsluice_writer.api.tables import code_conflict, must_follow, union
from pgsluice_writer.batch import Batch


class Flight:
    def __init__(self, batch: Batch, leads: list[Channel], cut: Cut, occasion: Occasion, now: float) -> None:
        self.batch, self.occasion, self.started = batch, occasion, now
        self.leads, self.lead = leads, leads[0]
        """The channels that it was cut for. There are several if they share its commit."""
        self.by_stream, self.rows_by_work, self.limit = cut.by_stream, cut.room.rows_by_work, cut.limit
        self.lane, self.is_call, self.rows = self.lead.lane, self.lead.name.kind == "call", self.rows_by_work.total()
        self.channels = {stream.channel for stream in cut.by_stream}
        self.effects = union(channel.effects for channel in self.channels)
        self.weight = weight_of(cut.parts[0].message)
        """A large write is always the first of its batch."""
        self.checks_until = 0
        """Once it has committed, the descriptions have been checked for all writes up to this position."""
        self.outdated = False
        """The catalog has changed since it was cut, so nothing that it says of itself can be trusted."""
        self.is_doomed = False
        """A batch that it must follow has been set back, so it will roll back too."""
        self.company = 1
        """The most table batches that its lane has run at once beside it, itself included."""
        self.after: list[Flight] = []
        """It commits after these, and does not commit unless they do."""
        self.apart_from: list[Flight] = []
        """It overtakes these bulk batches and calls, but waits for them, because code in the two uses one table."""

    def place_among(self, earlier: Iterable["Flight"]) -> None:
        for other in earlier:
            if other.is_doomed:
                continue  # Following it would doom this one, and then each would doom the other's next try.
            must_be_last = other.outdated or (self.is_call and self._shares_a_producer_with(other))
            if other.is_call or ((self.lane, other.lane) == ("row", "bulk") and not must_be_last):
                if code_conflict(other.effects, self.effects):
                    self.apart_from.append(other)
            elif must_be_last or must_follow(other.effects, self.effects):
                self.after.append(other)

    @property
    def is_shared(self) -> bool:
        return self.batch.is_shared

    def forget_earlier(self) -> None:
        """Or each flight would keep all before it alive."""
        self.after, self.apart_from = [], []

    def _shares_a_producer_with(self, other: "Flight") -> bool:
        producers = {stream.owner for stream in self.by_stream}
        return any(part.message.producer in producers for part in other.batch.parts)
