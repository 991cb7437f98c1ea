"""Which spellings name the same destination, by the rule that the service applies to a pause."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from pgsluice.wire.names import Name, StreamName
from pgsluice_ops.target import Connection, Target
from pgsluice_writer.api.records import load_for_tool
from pgsluice_writer.api.tables import Destinations


@dataclass
class Spellings:
    tables: Destinations

    @classmethod
    async def load(
        cls,
        target: Target,
        connection: Connection,
        names: Collection[Name],
        streams: Collection[StreamName] = (),
    ) -> Self:
        wanted = {*names, *(name for stream in streams for name in stream.names)}
        return cls(await load_for_tool(connection, wanted, (await target.settings(connection)).of_catalog))

    def overlap(self, one: Name, other: Name) -> bool:
        """Partitions and views count as their tables."""
        first, second = self.tables[one], self.tables[other]
        if first.exists and second.exists:
            return not first.families.isdisjoint(second.families)
        return self.same(one, other)

    def same(self, one: Name, other: Name) -> bool:
        first, second = self.tables[one], self.tables[other]
        if first.exists or second.exists:
            return first.name == second.name
        return one.may_be(other)

    def covers(self, name: Name, stream: StreamName) -> bool:
        if stream.kind == "call":
            return name.may_be(stream.names[0])
        return any(self.tables[name].families & self.tables[each].families for each in stream.names)
