"""The values of pandas, NumPy and Pydantic, as the built-in ones that they stand for. None of those is imported."""

from datetime import date, datetime, timedelta
from typing import Any

from pgsluice.errors import InvalidWrite

_MISSING = ("NAType", "NaTType")
_NUMPY_TIMES = ("datetime64", "timedelta64")
_FINER_THAN_MICROSECONDS = ("[ns]", "[ps]", "[fs]", "[as]")


def is_missing(value: Any) -> bool:
    """Whether it will be sent as NULL."""
    name = type(value).__name__
    return value is None or name in _MISSING or (name in _NUMPY_TIMES and str(value) == "NaT")


def built_in(value: Any) -> Any:
    """The same object, if it stands for no other. Nanoseconds are cut off, as psycopg cuts them, and never rounded."""
    if is_missing(value):
        return None
    if isinstance(value, datetime) and type(value) is not datetime:
        return datetime.combine(datetime.date(value), datetime.timetz(value))
    if isinstance(value, timedelta) and type(value) is not timedelta:
        return timedelta(value.days, value.seconds, value.microseconds)
    if type(value).__name__ in _NUMPY_TIMES:
        return _numpy_time(value)
    if hasattr(type(value), "unicode_string"):
        return str(value)  # It is one of Pydantic's URLs.
    if isinstance(value, set | frozenset):
        return _in_order(value)
    return value


def items_of(array: Any) -> Any:
    """A NumPy or pandas array as a list. NumPy's own `tolist` turns nanoseconds into integers."""
    has_times = getattr(getattr(array, "dtype", None), "kind", None) in ("M", "m")
    return list(array) if has_times and array.ndim else array.tolist()


def _numpy_time(value: Any) -> date | timedelta:
    kind = str(value.dtype)
    plain = (value.astype(kind[:-4] + "[us]") if kind.endswith(_FINER_THAN_MICROSECONDS) else value).item()
    if not isinstance(plain, date | timedelta):
        raise InvalidWrite(f"is the {kind} {value}, which Python's own times cannot hold: pass its text form")
    return plain


def _in_order(members: set[Any] | frozenset[Any]) -> list[Any]:
    """A set's own order differs from one process to the next, so the same set would be stored as different arrays."""
    try:
        return sorted(members)
    except TypeError:
        return sorted(members, key=repr)
