"""Gives a compiled statement's values the meaning that the ORM's own driver would have given them. No I/O.

psycopg2 writes each value into the text as a constant, and so does psycopg as Django uses it. A constant is not quite a
parameter: `n * 1.1` is numeric arithmetic, where a float parameter would make it double precision. But a text with its
values in it is new each time, so the service could neither keep its parse nor merge its writes.

So each value travels as the parameter that means what its constant would. For a value whose constant only the driver
knows, the driver is asked, and the strings and numbers are lifted out of its answer: `ARRAY[1, 2]` becomes
`ARRAY[%s, %s]`. Only where SQL allows no parameter, as in `interval %s`, are the constants left in the text.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

from pgsluice._send.placeholders import PLACEHOLDER, Compiled, Parameters
from pgsluice.errors import InvalidWrite
from pgsluice.wire.names import plain_str
from pgsluice.wire.queries import cached_by_text
from pgsluice.wire.sql.tokens import Token, Unreadable, index_of, tokens_of
from pgsluice.wire.text_forms import FIRST_USER_OID, text_form_of
from pgsluice.wire.values import JSONB_OID, OWN_CLASSES, Typed

Quote = Callable[[Any], str]
"""Gives the constant that the driver would write for a value."""

_SAME_AS_CONSTANTS = frozenset({NoneType, bool, int, str, bytes, UUID, date, time, datetime, timedelta})
# These say what they are by themselves, so they need no connection to be opened.
_WRAPPERS = frozenset({"Json", "Jsonb", "Binary", "Inet", "IPv4Address", "IPv6Address"})
_CONSTANT = re.compile(
    r"""(?<![\w$])E'(?P<escaped>(?:[^'\\]|''|\\\\)*)'(?!') | E'(?:[^'\\]|''|\\.)*' | '(?P<string>(?:[^']|'')*)'
    | "(?:[^"]|"")*" | [A-Za-z_][\w$]* | (?P<number>\d+(?:\.\d*)?(?:[eE][-+]?\d+)?) | %""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
# After any other word, such as `interval`, `is` or `order by`, only a constant may do.
_BEFORE_A_VALUE = {"and", "between", "both", "case", "else", "escape", "for", "from", "having", "ilike", "in"}
_BEFORE_A_VALUE |= {"leading", "like", "limit", "not", "offset", "on", "or", "placing", "returning", "select", "then"}
_BEFORE_A_VALUE |= {"to", "trailing", "when", "where"}


class Bound(NamedTuple):
    """The arguments of `execute`."""

    query: Compiled
    values: Parameters | None


def with_constants(text: str, given: Parameters | None, time_zone: str, quote: Quote) -> Bound:
    """For a driver that writes values into the text."""
    if given is None:
        return Bound(Compiled(text, time_zone, True), None)
    gaps, names = _split(text)
    values = [given[name] for name in names] if isinstance(given, Mapping) else given
    if len(values) != len(names):
        raise InvalidWrite(f"the statement has {len(names)} placeholders, but {len(values)} values were given")
    if values is given and _SAME_AS_CONSTANTS.issuperset(map(type, values)) and _takes_parameters(text):
        return Bound(Compiled(text, time_zone, True), values)
    parameters: list[Any] = []
    lifted = _joined(gaps, [_lifted(value, quote, parameters) for value in values])
    if _takes_parameters(lifted):
        return Bound(Compiled(lifted, time_zone, True), parameters)
    inline = _joined([gap.replace("%%", "%") for gap in gaps], list(map(quote, values)))
    return Bound(Compiled(inline, time_zone, True), None)


def with_adapters(text: str, given: Parameters | None, time_zone: str, connect: Callable[[], Any]) -> Bound:
    """For psycopg's own binding, on a connection that may have adapters of its own."""

    def adapted(value: Any) -> Any:
        items = value if type(value) is list else [value]
        if OWN_CLASSES.issuperset(map(type, items)) or (form := text_form_of(value, connect())) is None:
            return value
        if form.text is None or not 0 < form.oid < FIRST_USER_OID:
            return form.text
        return Typed(form.oid, form.text, is_declared=form.oid == JSONB_OID)

    query = Compiled(text, time_zone, False)
    if isinstance(given, Mapping):
        return Bound(query, {name: adapted(value) for name, value in given.items()})
    return Bound(query, None if given is None else list(map(adapted, given)))


@cached_by_text
def _split(text: str) -> tuple[list[str], list[str]]:
    """The text between its placeholders, and the name of each of those."""
    gaps, names, start = [], [], 0
    for match in PLACEHOLDER.finditer(text):
        if match[0] != "%%":
            gaps.append(text[start : match.start()])
            names.append(match[1] or "")
            start = match.end()
    return [*gaps, text[start:]], names


def _joined(gaps: Sequence[str], fillings: Sequence[str]) -> str:
    return "".join(map(str.__add__, gaps, fillings)) + gaps[-1]


def _lifted(value: Any, quote: Quote, parameters: list[Any]) -> str:
    """The SQL that stands for the value. Its parameters are added to the list."""

    def placeholder_for(parameter: Any) -> str:
        parameters.append(parameter)
        return "%s"

    def lift(match: re.Match[str]) -> str:
        if match["number"]:
            return placeholder_for(_number(match["number"]))
        if match["string"] is not None:
            return placeholder_for(match["string"].replace("''", "'"))
        if match["escaped"] is not None:
            return placeholder_for(match["escaped"].replace("''", "'").replace("\\\\", "\\"))
        return match[0].replace("%", "%%")

    kind = type(value)
    if kind in _SAME_AS_CONSTANTS or kind.__name__ in _WRAPPERS:
        return placeholder_for(value)
    if isinstance(value, str | int):
        return placeholder_for(plain_str(value) if isinstance(value, str) else int(value))
    if kind in (float, Decimal) and Decimal(value).is_finite():
        return placeholder_for(_number(str(value)))
    return _CONSTANT.sub(lift, quote(value))


def _number(constant: str) -> int | Decimal:
    """A constant with neither a point nor an exponent is an integer, and any other is numeric."""
    return int(constant) if constant.lstrip("-").isdigit() else Decimal(constant)


@cached_by_text
def _takes_parameters(text: str) -> bool:
    gaps, names = _split(text)
    try:
        tokens = list(tokens_of(_joined(gaps, ["$1"] * len(names))))
    except Unreadable:
        return False
    places = [at for at, token in enumerate(tokens) if token.keyword == "$"]
    # A placeholder that is inside quotes is no token.
    return len(places) == len(names) and all(_may_follow(tokens, at) for at in places) and not _groups_by_value(tokens)


def _may_follow(tokens: list[Token], at: int) -> bool:
    if [token.keyword for token in tokens[max(0, at - 3) : at]] == ["at", "time", "zone"]:
        return True
    return tokens[at - 1].kind == "symbol" or tokens[at - 1].keyword in _BEFORE_A_VALUE


def _groups_by_value(tokens: list[Token]) -> bool:
    """The server matches what is grouped with what is selected, and two parameters never match."""
    keywords = [token.keyword for token in tokens]
    starts = [at for at in range(len(keywords)) if keywords[at : at + 2] in (["group", "by"], ["distinct", "on"])]
    return any("$" in keywords[start : index_of(tokens, (")",), start)] for start in starts)
