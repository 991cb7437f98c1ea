"""Puts a write's own settings in force for just that write. No I/O.

They are set as by SET LOCAL. In a transaction of its own, that is all there is to it. In a shared one, the settings
change between one write and the next, and what the next write does not name goes back to the session's own value.
A statement whose code cannot read a setting is left out of all this, and keeps its fast forms. But any
statement may depend on the time zone, which is one more setting for those that an ORM compiled.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from msgspec.structs import replace

from pgsluice_writer.batch import Content, Part
from pgsluice_writer.decode.runs import TIME_ZONE
from pgsluice_writer.errors import Failure
from pgsluice_writer.forms.command import Command, Reply
from pgsluice_writer.statement.statement import Statement

# An extension defines its settings only once its library is loaded, so the libraries' names count too.
FIND_RESERVED_PREFIXES = Command(
    b"""select lower(split_part(name, '.', 1)) from pg_catalog.pg_settings where strpos(name, '.') > 0
        union select lower(substring(probin from '([[:alnum:]_]+)[^/]*$')) from pg_catalog.pg_proc
        where probin is not null""",
    wants_reply=True,
)
RESERVED_PREFIXES_SECONDS = 60.0


class SettingsInForce:
    """Follows the commands that one `Execution` sends."""

    def __init__(self, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._settings: Mapping[str, str] = {}
        self._write: int | None = None

    def matter_to(self, statement: Statement) -> bool:
        return statement.sees_settings or bool(statement.shape.time_zone) or TIME_ZONE in self._settings

    def change_to(self, settings: Mapping[str, str], write: int | None) -> Command | None:
        if write != self._write and not self._is_shared:
            self._settings = {}  # They ended with the last write's transaction.
        before, self._settings, self._write = self._settings, settings, write
        return None if settings == before else set_local(dict.fromkeys(before) | dict(settings), write)


def set_local(settings: Mapping[str, str | None], write: int | None) -> Command:
    """None stands for the session's own value."""
    values = [None if text is None else text.encode() for pair in settings.items() for text in pair]
    return Command(_set_local_sql(len(settings)), values, write=write, is_kept=True)


def prefixes_in(reply: Reply) -> set[str]:
    return {(prefix or b"").decode() for (prefix,) in reply.rows}


def failing_reserved_settings(parts: Sequence[Part], reserved_prefixes: Collection[str]) -> list[Part]:
    """The same parts, except that those which would change the server's or an extension's setting now fail."""
    contents = {part.message.content for part in parts}
    failing = {
        each: replace(each, failure=failure) for each in contents if (failure := _failure_of(each, reserved_prefixes))
    }
    return [
        replace(part, message=replace(part.message, content=failing[part.message.content]))
        if part.message.content in failing
        else part
        for part in parts
    ]


def _failure_of(content: Content, reserved_prefixes: Collection[str]) -> Failure | None:
    for name in content.options.settings:
        if name.partition(".")[0].lower() in reserved_prefixes:
            fix = 'with_settings takes only an application\'s own names, such as "app.tenant"'
            return Failure("42501", f'the setting "{name}" belongs to the server or to an extension: {fix}')
    return None


@lru_cache(maxsize=128)
def _set_local_sql(count: int) -> bytes:
    calls = (f"pg_catalog.set_config(${2 * at + 1}, ${2 * at + 2}, true)" for at in range(count))
    return f"select {', '.join(calls)}".encode()
