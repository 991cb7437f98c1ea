"""What the ORMs have in common: names for columns, defaults, and a way to prepare each value.

A row travels as plain values, with no SQL. That gives what the ORM would only for a model that has nothing else to it.
So whatever else is found is refused, and the error names a way that works.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, NoReturn

from pgsluice._send.stand_in import StandIn
from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import Index, Name
from pgsluice.wire.rules import ColumnRule

Purpose = Literal["insert", "upsert", "update", "increment", "where", "delete"]
"""The last two find rows, and "delete" also removes them."""
FINDING = ("where", "delete")


class Use(NamedTuple):
    """What a write does with a row."""

    purpose: Purpose
    key: tuple[str, ...] | Index | None = None
    """The attributes that find the row. None means the primary key, and an empty tuple that a `where` does."""
    if_newer: tuple[str, ...] | None = None
    skip_unchanged: bool = False


INSERT, UPSERT, UPDATE = Use("insert"), Use("upsert"), Use("update", key=())
INCREMENT, WHERE, DELETE = Use("increment"), Use("where"), Use("delete")


class Fields(NamedTuple):
    given: Mapping[str, Any]
    defaults: Mapping[str, Any]
    """For a new row, the values of columns that nobody set. None of them is None."""


class Unchanged(InvalidWrite):
    """A loaded instance has nothing to update."""


class Model(ABC):
    table: Name
    columns: dict[str, str]
    """The column of each attribute."""
    primary_key: list[str]

    @abstractmethod
    def check(self, purpose: Purpose, instance: Any | None) -> None:
        """Refuse if the ORM would do more for this write than store its values."""

    @abstractmethod
    def key_of(self, instance: Any) -> list[Any]:
        """The values of its primary key."""

    @abstractmethod
    def set_in(self, instance: Any, purpose: Purpose, needed: Collection[str]) -> Fields:
        """By column, what somebody set and what else a new row would get. The `needed` columns count as set."""

    @abstractmethod
    def defaults_beside(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What the ORM would put in the other columns of a new row."""

    @abstractmethod
    def refreshed_beside(self, given: Mapping[str, Any], purpose: Purpose) -> dict[str, Any]:
        """What the ORM would put in the other columns at each update, such as the time."""

    @abstractmethod
    def prepare(self, column: str, value: Any, purpose: Purpose) -> Any:
        """What the ORM would hand to its driver."""

    def column_of(self, name: str) -> str:
        return self.columns.get(name, name)

    def refuse(self, reason: str, way: str = "use `queued`, or the ORM itself") -> NoReturn:
        raise InvalidWrite(f"{self.table}: {reason}: {way}")

    def fields_of_instance(self, instance: Any, use: Use, is_own_table: bool = True) -> Fields:
        """Another table has none of its values yet, whichever of them were changed."""
        self.check(use.purpose, instance)
        if use.purpose in FINDING:
            key = self.key_of(instance)
            if any(value is None for value in key):
                raise InvalidWrite(f"{self.table}: an instance finds its row by its primary key, which is not set")
            return self._completed(dict(zip(self.primary_key, key, strict=True)), {}, use)
        finding = self._finding(use)
        needed = {*finding, *map(self.column_of, use.if_newer or ())} if is_own_table else self.columns.values()
        given, defaults = map(dict, self.set_in(instance, use.purpose, needed))
        # A row that is found by other columns keeps its primary key.
        for column in given.keys() & set(self.primary_key) - set(finding) if use.purpose != "insert" else ():
            defaults[column] = given.pop(column)
        if use.purpose == "update" and given.keys() <= set(finding):
            raise Unchanged(f"{self.table}: this instance has no change to write: leave it out")
        return self._completed(given, defaults, use)

    def fields_of_mapping(self, fields: Fields, use: Use) -> Fields:
        self.check(use.purpose, None)
        given, defaults = ({self.column_of(name): value for name, value in each.items()} for each in fields)
        if len(given) < len(fields.given):
            raise InvalidWrite(f"{self.table}: a row names one column twice, as an attribute and as a column")
        if lookups := [name for name in given if "__" in name and name not in self.columns.values()]:
            self.refuse(f"{lookups[0]!r} is a lookup, and only equality on a column can be sent", "use `queued`")
        return self._completed(given, defaults, use)

    def _finding(self, use: Use) -> list[str]:
        if use.key is None:
            return self.primary_key
        return [] if isinstance(use.key, Index) else list(map(self.column_of, use.key))

    def _completed(self, given: dict[str, Any], defaults: dict[str, Any], use: Use) -> Fields:
        purpose = use.purpose
        is_change = purpose == "update" or (purpose == "upsert" and bool(given.keys() - self._finding(use)))
        if refreshed := self.refreshed_beside(given, purpose) if is_change else {}:
            if use.skip_unchanged:
                self.refuse(f"{min(refreshed)!r} changes with every update, so skip_unchanged could skip nothing")
            given |= refreshed
        defaults = defaults | self.defaults_beside(given | defaults) if purpose in ("insert", "upsert") else {}
        return Fields(
            {column: self._prepared(column, value, purpose) for column, value in given.items()},
            {
                column: self._prepared(column, value, purpose)
                for column, value in defaults.items()
                if value is not None and column not in given
            },
        )

    def _prepared(self, column: str, value: Any, purpose: Purpose) -> Any:
        if isinstance(value, ColumnRule):
            return type(value)(self._prepared(column, value.value, purpose))
        if isinstance(value, StandIn) or (value is None and purpose in FINDING):
            return value
        try:
            return self.prepare(column, value, purpose)
        except Exception as error:  # A field's own code may raise anything.
            raise InvalidWrite(f"{self.table}: the value of {column!r} cannot be stored: {error}") from error
