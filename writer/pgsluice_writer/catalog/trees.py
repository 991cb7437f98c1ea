"""Reads the trees in which the catalog stores expressions. No I/O.

The trees name everything by OID, so nothing has to be resolved. Asking for their SQL would wait for a locked table.
"""

import re
from functools import lru_cache
from typing import NamedTuple

_NODES = re.compile(r"\{([A-Z_]+)")
_ROUTINES = re.compile(r":(?:funcid|opfuncid|aggfnoid|winfnoid) ([1-9]\d*)")
_RELATIONS = re.compile(r":relid ([1-9]\d*)")
_TYPES = re.compile(r":(?:resulttype|row_typeid) (\d+)")
# CURRENT_TIME, CURRENT_TIMESTAMP, LOCALTIME and LOCALTIMESTAMP, each with or without a precision.
_CLOCK = re.compile(r"\{SQLVALUEFUNCTION :op [1-8] ")
# Old dumps have the default `'now'::text::timestamp`. Text is stored as its bytes, after four for its length.
_NOW_AS_TEXT = re.compile(r":constvalue 7 \[ (?:-?\d+ ){4}(?:110|78) (?:111|79) (?:119|87) \]")
# A negative number is a system column. The first, ctid, and the last, tableoid, are -1 and -6.
_SYSTEM_COLUMN = re.compile(r":varattno -[1-5] ")
_NOT_A_SELECT = re.compile(r":commandType [2-9] ")


class Tree(NamedTuple):
    nodes: frozenset[str]
    routines: frozenset[int]
    relations: frozenset[int]
    types: frozenset[int]
    reads_clock: bool
    reads_system_column: bool
    changes_rows: bool


@lru_cache(maxsize=4096)
def read_tree(text: str) -> Tree:
    return Tree(
        nodes=frozenset(_NODES.findall(text)),
        routines=frozenset(map(int, _ROUTINES.findall(text))),
        relations=frozenset(map(int, _RELATIONS.findall(text))),
        types=frozenset(map(int, _TYPES.findall(text))),
        reads_clock=bool(_CLOCK.search(text) or ("{COERCEVIAIO" in text and _NOW_AS_TEXT.search(text))),
        reads_system_column=bool(_SYSTEM_COLUMN.search(text)),
        changes_rows=bool(_NOT_A_SELECT.search(text)),
    )
