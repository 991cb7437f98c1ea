"""The configuration as TOML."""

import difflib
import os
import re
import secrets
import shutil
import tomllib
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from msgspec.structs import asdict, replace

from pgsluice.errors import InvalidSetting, InvalidWrite
from pgsluice.wire.names import parse_destination
from pgsluice_coordinator.settings import Settings
from pgsluice_ops.config.presets import CUSTOM, FLUSH, PRESETS, relabelled, with_preset
from pgsluice_writer.api.tables import Alias

_TYPES: dict[str, type] = {
    "preset": str,
    "wait_for_partial_batches": bool,
    "queue_bytes": int,
    "row.min": int,
    "row.max": int,
    "bulk.min": int,
    "bulk.max": int,
}
_TYPE_WORDS = {str: "a name in quotes", bool: "true or false, unquoted", int: "a whole number, unquoted"}


def to_toml(settings: Settings) -> str:
    document = asdict(settings) | {"row": asdict(settings.row), "bulk": asdict(settings.bulk)}
    document["aliases"] = msgspec.to_builtins(settings.aliases)
    return tomli_w.dumps({k: v for k, v in document.items() if v not in (None, {}, ()) and not k.startswith("paused")})


def from_toml(text: str) -> tuple[Settings, str | None]:
    """Returns the settings, and the preset that the file names. That preset fills in what is left out."""
    try:
        document = tomllib.loads(text)
        aliases, merged = document.pop("aliases", {}), document.pop("merge_published", None)
        reaches, values = _flattened({"reaches": document.pop("reaches", {})}), _flattened(document)
    except (ValueError, RecursionError) as error:
        raise InvalidSetting(f"this is not TOML: {error}; `pgsluice config export` prints an example") from None
    if not (values or reaches or aliases or merged is not None):
        raise InvalidSetting('there are no settings in it; for the defaults, write preset = "normal"')
    for key, value in values.items():
        _check(key, value)
    preset, settings = values.get("preset"), Settings()
    if preset in PRESETS:
        # This preset starts from the maximums, which the file may give.
        settings = with_preset(_overlaid(settings, values) if preset == FLUSH else settings, preset)
    elif preset not in (None, CUSTOM):
        raise InvalidSetting(f"there is no preset {preset!r}: use {', '.join(PRESETS)} or {CUSTOM}")
    settings = replace(_overlaid(settings, values), reaches=_reaches(reaches), aliases=_aliases(aliases))
    settings = relabelled(replace(settings, merge_published=_merge_published([] if merged is None else merged)))
    settings.check()
    return settings, preset


def read_file(path: Path) -> tuple[Settings, str | None]:
    try:
        return from_toml(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InvalidSetting(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidSetting(f"{path} is not UTF-8, which TOML must be: save it as UTF-8") from None
    except InvalidSetting as error:
        raise InvalidSetting(f"{path}: {error}") from None


def write_file(path: Path, text: str) -> None:
    """A reader, or a crash, finds the old file or the new one, and never a part."""
    real = Path(os.path.realpath(path))
    draft = real.parent / f".pgsluice-{secrets.token_hex(4)}"
    if real.exists() and not real.is_file():
        raise InvalidSetting(f"{path} is not an ordinary file: name one, or leave the path out to print")
    try:
        with draft.open("x", encoding="utf-8") as file:
            try:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
                if real.exists():
                    shutil.copymode(real, draft)
                draft.replace(real)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidSetting(f"cannot write {path}: {error.strerror}") from None


def _flattened(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in table.items():
        is_section = isinstance(value, dict) and (value or prefix + key in ("row", "bulk", "reaches"))
        result |= _flattened(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
    return result


def _reaches(values: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    for key, tables in values.items():
        if key == "reaches.merge_published":
            raise InvalidSetting(_advice(key))
        if "." not in key or not isinstance(tables, list) or not all(isinstance(table, str) for table in tables):
            raise InvalidSetting(f'{key} must list tables under a function\'s name, as in [reaches] audit = ["log"]')
    return {key.removeprefix("reaches."): tuple(tables) for key, tables in values.items()}


def _merge_published(tables: object) -> tuple[str, ...]:
    try:
        return msgspec.convert(tables, tuple[str, ...])
    except msgspec.ValidationError:
        raise InvalidSetting('merge_published must list tables, as in merge_published = ["views"]') from None


def _aliases(document: object) -> dict[str, Alias]:
    try:
        return {
            str(parse_destination(name)): each for name, each in msgspec.convert(document, dict[str, Alias]).items()
        }
    except (msgspec.ValidationError, InvalidWrite) as error:
        example = (
            '[aliases."sales.orders"] with table = "purchases", columns = {total = "amount"} or dropped = ["note"]'
        )
        raise InvalidSetting(f"aliases: {error}; write {example}") from None


def _check(key: str, value: object) -> None:
    if key not in _TYPES:
        raise InvalidSetting(f"unknown key {key}: {_advice(key)}")
    if type(value) is not _TYPES[key]:
        raise InvalidSetting(f"{key} must be {_TYPE_WORDS[_TYPES[key]]}, not {value!r}")


def _advice(key: str) -> str:
    section, _, last = key.rpartition(".")
    if section and last in (*_TYPES, "merge_published"):
        return f"move {last} above the first [section]"
    if last.startswith("paused"):
        return "a file holds no pauses; use `pgsluice pause`"
    if re.search("batch|chunk", key, re.IGNORECASE) and not re.search("wait|partial", key, re.IGNORECASE):
        return "nobody sets a batch size, since it follows from each write's width and measured cost; remove it"
    close = difflib.get_close_matches(key.lower(), [*_TYPES, "merge_published"], 1, cutoff=0.75)
    return (
        f"did you mean {close[0]}?"
        if close
        else f"the keys are {', '.join(_TYPES)}, merge_published, reaches and aliases"
    )


def _overlaid(settings: Settings, values: dict[str, Any]) -> Settings:
    for key, value in values.items():
        lane, _, bound = key.partition(".")
        settings = replace(settings, **{lane: replace(getattr(settings, lane), **{bound: value}) if bound else value})
    return settings
