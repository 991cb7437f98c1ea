"""Takes a statement and its values as psycopg does, with `%s` or `%(name)s`, and numbers the placeholders."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pgsluice._send.encode import Layout, Rows, RowSplitter
from pgsluice._send.orm.model import WHERE
from pgsluice._send.stand_in import StandIn
from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import Kind, plain_str
from pgsluice.wire.queries import cached_by_text, shape_of
from pgsluice.wire.shape import check_query
from pgsluice.wire.values import OWN_CLASSES, TEXT_OID, Typed, with_its_type


class Composable(Protocol):
    """What `psycopg.sql` builds."""

    def as_string(self, context: None) -> str: ...


class Compiled(NamedTuple):
    """What an ORM built, and how its own connection would have run it."""

    text: str
    time_zone: str
    has_literals: bool


Query = str | bytes | Composable | Compiled
Parameters = Sequence[Any] | Mapping[str, Any]

PLACEHOLDER = re.compile(r"%(?:\(([^)]+)\))?(.?)", re.DOTALL)
_AS_THEY_ARE = OWN_CLASSES | {StandIn}


class Template(NamedTuple):
    layout: Layout
    names: tuple[str, ...]
    """The name of each parameter. It is empty if they go by position."""
    binary: tuple[int, ...]
    """The parameters that `%b` stands for."""

    def values_from(self, given: Parameters | None) -> tuple[Any, ...]:
        values = self._in_order(() if given is None else given)
        if self.binary:  # In binary form, psycopg gives a str a type.
            values = tuple(
                Typed(TEXT_OID, each) if at in self.binary and type(each) is str else each
                for at, each in enumerate(values)
            )
        if _AS_THEY_ARE.issuperset(map(type, values)):
            return values
        return tuple([each if type(each) in _AS_THEY_ARE else with_its_type(each) for each in values])

    def _in_order(self, given: Parameters) -> tuple[Any, ...]:
        table, width = self.layout.shape.table, self.layout.width
        if type(given) not in (list, tuple) and isinstance(given, Mapping):
            if width and not self.names:
                raise InvalidWrite(f"{table}: %s takes its values from a list or a tuple, and not from a dict")
            try:
                return tuple([given[name] for name in self.names])
            except KeyError as missing:
                raise InvalidWrite(f"{table}: there is no value for the placeholder {missing}") from None
        if isinstance(given, str | bytes) or not isinstance(given, Sequence):
            raise InvalidWrite(f"{table}: the values go in a list, a tuple or a dict, and not a {type(given).__name__}")
        if self.names:
            raise InvalidWrite(f"{table}: %({self.names[0]})s takes its value from a dict, and not from a sequence")
        if len(given) != width:
            raise InvalidWrite(f"{table}: the statement has {width} placeholders, but {len(given)} values were given")
        return tuple(given)


class ParameterSplitter(RowSplitter):
    """For the rows of `execute_many`."""

    def __init__(self, template: Template, rows: Rows) -> None:
        super().__init__(template.layout.shape.table, lambda *_: template.layout, rows, WHERE)
        self._template, self.takes_columns = template, False

    def split(self, row: Any) -> tuple[Layout, tuple[object, ...]]:
        return self._template.layout, self._template.values_from(row)


def template_of(query: Query, kind: Kind, has_values: bool, guard: bool = False) -> Template:
    """As in psycopg, a statement that is given no values has no placeholders, and its `%` stands for itself."""
    if type(query) is Compiled:
        return _template(query.text, kind, has_values, guard, query.time_zone, query.has_literals)
    return _template(query if type(query) is str else _text_of(query), kind, has_values, guard)


def _text_of(query: object) -> str:
    if isinstance(query, bytes):
        return query.decode(errors="surrogateescape")
    if hasattr(query, "as_string"):
        query = query.as_string(None)
    if not isinstance(query, str):
        raise InvalidWrite(f"a statement is a str, or is built with psycopg.sql, and not a {type(query).__name__}")
    return plain_str(query)


@cached_by_text
def _template(
    text: str, kind: Kind, has_values: bool, guard: bool, time_zone: str = "", has_literals: bool = False
) -> Template:
    numbers, binary = dict[str | int, int](), set[int]()

    def numbered(match: re.Match[str]) -> str:
        name, form = match.groups()
        if match[0] == "%%":
            return "%"
        if form not in ("s", "b", "t"):
            raise InvalidWrite(f"{match[0][:40]!r} is no placeholder: write %s or %(name)s, and %% for a per cent sign")
        at = numbers.setdefault(name or len(numbers), len(numbers))
        if form == "b":
            binary.add(at)
        return f"${at + 1}"

    check_query(text)
    query = PLACEHOLDER.sub(numbered, text) if has_values else text
    names = tuple(each for each in numbers if isinstance(each, str))
    if 0 < len(names) < len(numbers):
        raise InvalidWrite("a statement cannot have both %s and %(name)s: use one kind")
    shape = shape_of(query, len(numbers), kind == "row", guard, time_zone, has_literals)
    return Template(Layout(kind, shape), names, tuple(binary))
