"""Tells a message that a newer producer wrote from one that is simply broken.

The first is held until the service is upgraded, and the second goes to the failed table. Values are not looked at,
so a release that adds a type of value must also add a field to the shapes that use it.
"""

from typing import Any, get_args

import msgspec

from pgsluice.wire.message import VERSION, Options, Priority
from pgsluice.wire.shape import Operation, Shape, misplaced_fields
from pgsluice.wire.values import UNDECODABLE
from pgsluice_writer.statement.rules import RULES

# A producer's text is shown to operators, so it is cut short.
MAX_SHOWN = 40

_decode_items = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode_map = msgspec.msgpack.Decoder(dict[str, Any]).decode


def version_of(body: bytes) -> int:
    """0 if it has none."""
    try:
        return msgspec.msgpack.decode(_decode_items(body)[0], type=int)
    except (*UNDECODABLE, IndexError):
        return 0


def unknown_in(body: bytes) -> str | None:
    """The first thing in the body that this release does not know, if there is one."""
    if (version := version_of(body)) != VERSION:
        return f"format {version}" if version > VERSION else None
    try:
        _, options, runs, *more = _decode_items(body)
        found = _unknown_in_map(_decode_map(options), Options.__struct_fields__, "priority", get_args(Priority))
        for run in _decode_items(runs):
            encoded_shape, _, *more_in_run = _decode_items(run)
            shape, more = _decode_map(encoded_shape), more + more_in_run
            found += _unknown_in_map(shape, Shape.__struct_fields__, "operation", get_args(Operation))
            rules = msgspec.convert(shape.get("rules", []), list[str])
            found += [f"the rule {rule[:MAX_SHOWN]!r}" for rule in rules if rule not in RULES]
            if not found:
                known = msgspec.convert(shape, Shape)
                found += [f"{name!r} on the operation {known.operation!r}" for name in misplaced_fields(known)]
    except UNDECODABLE:
        return None
    return found[0] if found else "an extra part" if more else None


def _unknown_in_map(fields: dict[str, Any], known: tuple[str, ...], choice: str, choices: tuple[str, ...]) -> list[str]:
    found = [f"the field {name[:MAX_SHOWN]!r}" for name in fields if name not in known]
    if isinstance(chosen := fields.get(choice), str) and chosen not in choices:
        found.append(f"the {choice} {chosen[:MAX_SHOWN]!r}")
    return found
