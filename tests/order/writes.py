"""What producers send, in the model's own terms."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Write(NamedTuple):
    """One statement, on the row with this id."""

    operation: Literal["insert", "upsert", "update", "increment", "delete"]
    table: str
    id: int
    values: dict

    def __repr__(self):
        arguments = [repr(self.table), str(self.id), *(f"{name}={value}" for name, value in self.values.items())]
        return f"{self.operation}({', '.join(arguments)})"


@dataclass(frozen=True, eq=False)
class Message:
    """A call stands for a function that makes the message's one write."""

    producer: str
    kind: Literal["row", "bulk", "transaction", "call"]
    writes: tuple[Write, ...]
    key: str | None = None

    @property
    def units(self):
        """The groups of writes that succeed or fail together, each under the index of its first write."""
        if self.kind == "transaction":
            return {0: self.writes}
        return {index: (write,) for index, write in enumerate(self.writes)}

    @property
    def is_row_lane(self):
        return self.kind in ("row", "transaction")

    @property
    def tables(self):
        return tuple(sorted({write.table for write in self.writes}))


def insert(table, id, **values):
    return Write("insert", table, id, values)


def update(table, id, **values):
    return Write("update", table, id, values)


def increment(table, id, **values):
    return Write("increment", table, id, values)


def delete(table, id):
    return Write("delete", table, id, {})


def row(producer, write, key=None):
    return Message(producer, "row", (write,), key)


def bulk(producer, *writes):
    return Message(producer, "bulk", writes)


def transaction(producer, *writes, key=None):
    return Message(producer, "transaction", writes, key)


def call(producer, write):
    return Message(producer, "call", (write,))
