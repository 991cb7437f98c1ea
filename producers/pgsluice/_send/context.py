"""What a writer adds to each of its writes: the application's name, settings and tags. No I/O."""

import sys
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import cast

import msgspec

from pgsluice.errors import InvalidSetting, InvalidWrite
from pgsluice.wire.json_text import to_json
from pgsluice.wire.message import Tag
from pgsluice.wire.names import plain_str
from pgsluice.wire.options import (
    MAX_APPLICATION_LENGTH,
    MAX_TAGS_BYTES,
    check_settings,
    check_tags,
    is_application,
    size_of,
)
from pgsluice.wire.scalars import is_missing


class Context(msgspec.Struct, frozen=True):
    application: str = ""
    settings: dict[str, str] = {}
    tags: dict[str, Tag] = {}
    size: int = 0
    """The bytes of its settings and tags, which count towards the size of a send."""

    @classmethod
    def of_application(cls, application: str | None) -> "Context":
        if application is None:
            return cls(ascii(_program_name())[1:-1][:MAX_APPLICATION_LENGTH])
        if not is_application(application):
            raise InvalidSetting(f"application is a printable str of up to {MAX_APPLICATION_LENGTH} characters")
        return cls(plain_str(application))

    def with_settings(self, settings: Mapping[str, object]) -> "Context":
        # PostgreSQL ignores the case of ASCII letters in a name, so two spellings are one setting.
        added = {
            name.encode(errors="surrogatepass").lower().decode(errors="surrogatepass"): _setting(name, value)
            for name, value in _pairs(settings, "with_settings")
        }
        check_settings(combined := self.settings | added)
        return Context(self.application, combined, self.tags, self.size + size_of(added, "setting"))

    def with_tags(self, tags: Mapping[str, object]) -> "Context":
        added = {name: _tag(value) for name, value in _pairs(tags, "with_tags")}
        combined, size = self.tags | added, self.size + size_of(added, "tag")
        if size > MAX_TAGS_BYTES:
            check_tags(combined)
        return Context(self.application, self.settings, combined, size)


NO_CONTEXT = Context()


def _program_name() -> str:
    """The module that `python -m` was given, or else the script."""
    if spec := getattr(sys.modules.get("__main__"), "__spec__", None):
        return str(spec.name).removesuffix(".__main__")
    script = sys.argv[0] if sys.argv else ""
    return "python" if script in ("", "-", "-c") else Path(script).name


def _pairs(given: object, method: str) -> list[tuple[str, object]]:
    if type(given) is dict and set(map(type, given)) == {str}:
        return list(given.items())
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InvalidWrite(f"{method} takes a dict whose keys are strings")
    return [(plain_str(name), value) for name, value in given.items()]


def _setting(name: str, value: object) -> str:
    if is_missing(value):
        raise InvalidWrite(f'the setting {name[:80]!r} has no value: leave it out, or pass ""')
    return _text(value)


def _tag(value: object) -> Tag:
    if value is None or type(value) in (str, bool) or (type(value) is int and value.bit_length() < 64):
        return cast(Tag, value)
    return _text(value)


def _text(value: object) -> str:
    if isinstance(value, Enum):
        return _text(value.value)
    if not isinstance(value, Mapping | list):
        return plain_str(value if isinstance(value, str) else str(value))
    try:
        return to_json(value)
    except InvalidWrite as error:
        raise InvalidWrite(f"a setting or a tag {error}") from None
