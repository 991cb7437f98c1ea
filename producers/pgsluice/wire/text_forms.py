"""The type and the text of a value that has no form of its own on the wire.

psycopg is asked, since it is what the service imitates. An application on psycopg2 may not have it, and must not be
made to: Django switches to it as soon as it is installed. So the few values that it has are known here.
"""

from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from pgsluice.errors import InvalidWrite

UNKNOWN_OID, INT8_OID, FLOAT8_OID, NUMERIC_OID, JSONB_OID = 0, 20, 701, 1700, 3802
BYTEA_OID, CIDR_OID, INET_OID = 17, 650, 869
# Objects that came with the server have lower OIDs, which are the same in every database.
FIRST_USER_OID = 16_384


class TextForm(NamedTuple):
    oid: int
    """It is 0 for text whose type the server is left to infer."""
    text: str | None


@cache
def has_psycopg() -> bool:
    return find_spec("psycopg") is not None


def text_form_of(value: Any, connection: Any = None) -> TextForm | None:
    """None if it has none. A psycopg connection may have adapters of its own. Raises InvalidWrite."""
    try:
        if form := _of_psycopg2_wrapper(value):
            return form
        return _by_psycopg(value, connection) if has_psycopg() else _without_psycopg(value)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidWrite(f"cannot be stored: {error}") from None


def range_text(bounds: Any, convert: Callable[[Any], Any] = str) -> str:
    """For the drivers' ranges and SQLAlchemy's, which all have the same attributes."""
    if bounds.isempty:
        return "empty"
    lower, upper = ("" if each is None else f'"{convert(each)}"' for each in (bounds.lower, bounds.upper))
    return f"{'[' if bounds.lower_inc else '('}{lower},{upper}{']' if bounds.upper_inc else ')'}"


def _by_psycopg(value: Any, connection: Any) -> TextForm | None:
    import psycopg  # Most programs never come here, and it is slow to import.
    from psycopg.adapt import PyFormat, Transformer

    try:
        dumper = Transformer(connection).get_dumper(value, PyFormat.TEXT)
        if connection is None and (dumper.oid == BYTEA_OID or isinstance(value, tuple)):
            dumper = Transformer(_with_hex_bytes()).get_dumper(value, PyFormat.TEXT)
        data = dumper.dump(value)
    except psycopg.ProgrammingError:
        return None
    except psycopg.DataError as error:
        raise ValueError(error) from None
    return TextForm(dumper.oid, None if data is None else bytes(data).decode())


def _with_hex_bytes() -> Any:
    """With no connection, libpq escapes bytes for a quoted constant, and so doubles each quote."""
    import psycopg

    class HexDumper(psycopg.adapt.Dumper):
        oid = BYTEA_OID

        def dump(self, obj: Any) -> bytes:
            return _hex(obj.obj if isinstance(obj, psycopg.Binary) else obj).encode()

    adapters = psycopg.adapt.AdaptersMap(psycopg.adapters)
    for kind in (bytes, bytearray, memoryview, psycopg.Binary):
        adapters.register_dumper(kind, HexDumper)
    return adapters


def _hex(data: Any) -> str:
    return f"\\x{bytes(data).hex()}"


def _of_psycopg2_wrapper(value: Any) -> TextForm | None:
    names = {kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("psycopg2.")}
    if "Json" in names:  # Django's subclass adds the cast.
        return TextForm(JSONB_OID if type(value).__name__ == "Jsonb" else UNKNOWN_OID, value.dumps(value.adapted))
    if "Binary" in names:
        return TextForm(BYTEA_OID, _hex(value.adapted))
    if "Inet" in names:
        return TextForm(INET_OID, str(value.addr))
    return TextForm(UNKNOWN_OID, range_text(value)) if "Range" in names else None


def _without_psycopg(value: Any) -> TextForm | None:
    """An enum that is also a str or an int stands for its value, and any other for its name."""
    if isinstance(value, str):
        return TextForm(UNKNOWN_OID, str.__str__(value))
    for kind, oid in ((int, INT8_OID), (float, FLOAT8_OID), (Decimal, NUMERIC_OID)):
        if isinstance(value, kind):
            return TextForm(oid, str(kind(value)))
    if isinstance(value, Enum):
        return TextForm(UNKNOWN_OID, value.name)
    if type(value).__module__ == "ipaddress":
        return TextForm(CIDR_OID if hasattr(value, "network_address") else INET_OID, str(value))
    return None
