"""What a trigger's or default's source says that it can do. No I/O.

A routine cannot reach a table without naming it, naming a function, or using EXECUTE. Words in comments and
strings count too: a false alarm costs speed, never data.
"""

import re
from collections.abc import Iterable

import msgspec

_QUOTED = re.compile(r'(?="((?:[^"]|""){1,126})")')
_WORD = re.compile(r"[^\W\d][\w$]*")
# These run SQL that is given as text, or depend on what the session did before.
_DYNAMIC = re.compile(r"execute|\w+_to_xml\w*|ts_stat|ts_rewrite|dblink\w*|crosstab\w*|connectby|currval|lastval")
_CLOCKS = {"now", "current_timestamp", "localtimestamp", "transaction_timestamp", "statement_timestamp"}
_SEES_TRANSACTION = re.compile(r"\b(?:set_config|xmin|set\s+local|set\s+role)\b", re.IGNORECASE)
# Well-known C triggers, which read only their own row.
_ROW_LOCAL = {"moddatetime", "tsvector_update_trigger", "suppress_redundant_updates_trigger"}
_STAMPED_TYPES = {"moddatetime": {1114, 1184}, "tsvector_update_trigger": {3614}}
_ASSIGNMENT = re.compile(r'\bnew\s*\.\s*("(?:[^"]|"")+"|[\w$]+)\s*(?::=|=|\[|\.)', re.IGNORECASE)
_SETS_ANYTHING = re.compile(
    r'\b(?:into|for|foreach|alias|diagnostics|call)\b|"new"|u&"|/\*'  # Other ways to assign, or to hide it.
    r"|\bnew\b(?!\s*[.;),])|\breturn\b(?!\s+(?:new|null)\s*;)|\bnew\s*\.\s*(?:\S+\s*)?--",
    re.IGNORECASE,
)


class Routine(msgspec.Struct, frozen=True):
    oid: int
    name: str
    language: str
    source: str
    immutable: bool = False
    cascaded: bool = False
    """It belongs to another table, and runs only when a foreign key cascades to that."""

    @property
    def compiled(self) -> bool:
        return self.language in ("c", "internal")

    @property
    def words(self) -> set[str]:
        """Everything that could be the name of a table or function, as the server would fold and cut it."""
        if self.immutable or self.compiled:
            return set()
        bare = (word.encode().lower() for word in _WORD.findall(self.source))
        quoted = (name.replace('""', '"').encode() for name in _QUOTED.findall(self.source))
        return {word[:63].decode(errors="ignore") for word in (*bare, *quoted)}

    @property
    def reads_clock(self) -> bool:
        return self.name == "moddatetime" or not _CLOCKS.isdisjoint(self.words)

    @property
    def sees_transaction(self) -> bool:
        """It leaves settings for the rest of its transaction, or asks which transaction wrote a row."""
        return not self.compiled and _SEES_TRANSACTION.search(self.source) is not None

    def is_legible(self, is_trigger: bool) -> bool:
        """Whether `words` is all that it can reach."""
        if self.immutable:
            return True
        if self.compiled:
            return self.name in _ROW_LOCAL or not is_trigger
        readable = self.language in ("plpgsql", "sql") and bool(self.source) and 'u&"' not in self.source.lower()
        return readable and not any(map(_DYNAMIC.fullmatch, self.words))

    def assigned(self, columns: Iterable[tuple[str, int]]) -> set[str]:
        """Of these (name, type) columns, those that it may set as a BEFORE row trigger."""
        if self.name in _ROW_LOCAL and self.compiled:
            return {name for name, kind in columns if kind in _STAMPED_TYPES.get(self.name, ())}
        if self.language != "plpgsql" or _SETS_ANYTHING.search(self.source):
            return {name for name, _ in columns}
        found = {name.strip('"').replace('""', '"').lower() for name in _ASSIGNMENT.findall(self.source)}
        return {name for name, _ in columns if name.lower() in found}
