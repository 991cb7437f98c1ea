"""Carries what an application has SET on its own connection over to its queued writes.

A policy or a trigger may read such a setting, and a search path decides which table a name means. The server lists no
custom settings, so the application's statements are watched for the names that they set. Only in a process that has set
one does a queued call ask its connection for their values.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pgsluice.errors import InvalidWrite

Ask = Callable[[str], Any]
"""Runs a query that has no parameters on the application's connection, and returns its one row."""

# An application has a handful. The bound is for one that makes names up.
MAX_NAMES = 32

_NAME = r"[a-z_]\w*(?:\.[a-z_]\w*)+|search_path|role"
_SET = re.compile(rf"""(?:^|;|\*/|\n)\s*set\s+(?:local\s+|session\s+)?"?({_NAME}|schema)\b""", re.ASCII)
_SET_CONFIG = re.compile(rf"set_config\s*\(\s*(?:'({_NAME})')?", re.ASCII)
_IS_CHANGED = {
    "search_path": "(select setting <> reset_val from pg_settings where name = 'search_path')",
    "role": "current_setting('role') <> 'none'",
}

_seen: dict[str, None] = {}
_is_servers = dict.fromkeys(_IS_CHANGED, True)
"""An extension's settings have dots too, and no write may carry those."""


def note_statement(sql: str, params: Any) -> None:
    text = sql.lower()
    if "set" not in text or not ("set_config" in text or _SET.search(text)):
        return
    names = [*_SET.findall(text), *_SET_CONFIG.findall(text)]
    if "" in names:  # The name is a parameter. A value that only looks like one reads as NULL, and is left out.
        given = params.values() if isinstance(params, Mapping) else params or ()
        first = next((each for each in given if isinstance(each, str)), "")
        names += [first.lower()] if re.fullmatch(_NAME, first.lower(), re.ASCII) else []
    for name in filter(None, names):
        if len(_seen) < MAX_NAMES:
            _seen["search_path" if name == "schema" else name] = None


def settings_in_force(ask: Ask, given: Mapping[str, str]) -> dict[str, str]:
    """The application's own, apart from those that are given. Raises InvalidWrite for what the service cannot copy."""
    if not (names := [name for name in list(_seen) if name not in given]):
        return {}
    for name in (each for each in names if each not in _is_servers):
        [_is_servers[name]] = ask(f"select exists (select from pg_settings where name = '{name}')")
    own = [name for name in names if not _is_servers[name]]
    changed = [name for name in names if name in _IS_CHANGED]
    columns = [*(f"current_setting('{name}', true)" for name in own), *map(_IS_CHANGED.__getitem__, changed)]
    row = ask(f"select {', '.join(columns)}") if columns else ()
    for name, is_changed in zip(changed, row[len(own) :], strict=True):
        if is_changed:
            raise InvalidWrite(f"this connection has set its {name}, which the service cannot: write directly")
    return {name: value for name, value in zip(own, row, strict=False) if value}
