"""What the ORMs have in common: names for columns, defaults, and a way to prepare each value."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pgsluice._send.stand_in import StandIn
from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import Name
from pgsluice.wire.rules import ColumnRule

Purpose = Literal["insert", "upsert", "update", "increment", "where"]


class Fields(NamedTuple):
    given: Mapping[str, Any]
    defaults: Mapping[str, Any]
    """For a new row, the values of columns that nobody set. None of them is None."""


class Model(ABC):
    table: Name
    columns: dict[str, str]
    """The column of each attribute."""
    primary_key: list[str]

    @abstractmethod
    def given_by(self, instance: Any, purpose: Purpose) -> dict[str, Any]:
        """By column, the values that somebody set or that were loaded."""

    @abstractmethod
    def defaults_beside(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What the ORM would put in the other columns of a new row."""

    @abstractmethod
    def refreshed_beside(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What the ORM would put in the other columns at each update, such as the time."""

    @abstractmethod
    def prepare(self, column: str, value: Any) -> Any:
        """What the ORM would hand to psycopg."""

    def column_of(self, name: str) -> str:
        return self.columns.get(name, name)

    def fields_of_instance(self, instance: Any, purpose: Purpose) -> Fields:
        given = self.given_by(instance, purpose)
        if purpose == "where":
            given = {column: given.get(column) for column in self.primary_key}
            if any(value is None for value in given.values()):
                raise InvalidWrite(f"{self.table}: an instance finds its row by its primary key, which is not set")
        return self._completed(given, {}, purpose)

    def fields_of_mapping(self, fields: Fields, purpose: Purpose) -> Fields:
        given, defaults = ({self.column_of(name): value for name, value in each.items()} for each in fields)
        if len(given) < len(fields.given):
            raise InvalidWrite(f"{self.table}: a row names one column twice, as an attribute and as a column")
        return self._completed(given, defaults, purpose)

    def _completed(self, given: dict[str, Any], defaults: dict[str, Any], purpose: Purpose) -> Fields:
        if purpose in ("update", "upsert"):
            given |= self.refreshed_beside(given)
        if purpose in ("insert", "upsert"):
            defaults |= self.defaults_beside(given | defaults)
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
        if isinstance(value, StandIn) or (value is None and purpose == "where"):
            return value
        try:
            return self.prepare(column, value)
        except Exception as error:  # A field's own code may raise anything.
            raise InvalidWrite(f"{self.table}: the value of {column!r} cannot be stored: {error}") from error
