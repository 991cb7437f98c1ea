"""What a message's application, settings and tags may be. The producer checks them, and the service checks again."""

import re
from collections.abc import Mapping

from pgsluice.errors import InvalidWrite
from pgsluice.wire.message import Tag

MAX_APPLICATION_LENGTH = 128
# Each travels with every message. There is room for a token's claims, but not for a document.
MAX_SETTINGS, MAX_SETTINGS_BYTES = 32, 8 << 10
MAX_TAGS_BYTES = 2 << 10

# PostgreSQL takes two or more of its identifiers, with dots between them.
_PART = r"[A-Za-z_\x80-\ud7ff\ue000-\U0010ffff][A-Za-z0-9_$\x80-\ud7ff\ue000-\U0010ffff]*"
_SETTING_NAME = re.compile(rf"{_PART}(\.{_PART})+")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def is_application(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and len(name) <= MAX_APPLICATION_LENGTH


def check_settings(settings: Mapping[str, str]) -> None:
    for name in settings:
        if not _SETTING_NAME.fullmatch(name):
            raise InvalidWrite(
                f"with_settings takes only an application's own settings, whose names are words joined by a dot, "
                f"such as \"app.tenant\", and not {name[:80]!r}: set the server's own on the service's database role"
            )
    if len(settings) > MAX_SETTINGS or size_of(settings, "setting") > MAX_SETTINGS_BYTES:
        raise InvalidWrite(
            f"a write can have {MAX_SETTINGS} settings, of {MAX_SETTINGS_BYTES >> 10} KiB in all: put the rest in a row"
        )


def check_tags(tags: Mapping[str, Tag]) -> None:
    if size_of(tags, "tag") > MAX_TAGS_BYTES:
        raise InvalidWrite(f"a write's tags can take {MAX_TAGS_BYTES >> 10} KiB in all: tag it with ids, not with data")


def size_of(pairs: Mapping[str, Tag], role: str) -> int:
    """In bytes. Raises InvalidWrite for text that PostgreSQL could not hold."""
    size = 0
    for name, value in pairs.items():
        if _UNSTORABLE.search(text := f"{name}{value}"):
            raise InvalidWrite(f"the {role} {name[:80]!r} holds NUL or a lone surrogate, which PostgreSQL refuses")
        size += len(text.encode())
    return size
