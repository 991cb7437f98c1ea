"""Reads the trees in which the catalog stores expressions. No I/O.

The trees name everything by OID, so nothing has to be resolved. Asking for their SQL would wait for a locked table.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from pgsluice.wire.sql.table_names import Change, Event

# These do nothing but what the functions, relations and types that they name do. PostgreSQL 15 added EXPR to some
# names, so that ending is left off. A kind that is not here may do anything.
_KNOWN_NODES = re.compile(
    r"""(VAR|CONST|PARAM|FUNC|NAMEDARG|OP|DISTINCT|NULLIF|SCALARARRAYOP|BOOL|SUBLINK|SUBSCRIPTINGREF|FIELDSELECT
    | FIELDSTORE|RELABELTYPE|COERCEVIAIO|ARRAYCOERCE|CONVERTROWTYPE|COLLATE|CASE|WHEN|CASEWHEN|CASETEST|ARRAY|ROW
    | ROWCOMPARE|COALESCE|MINMAX|SQLVALUEFUNCTION|XML|NULLTEST|BOOLEANTEST|COERCETODOMAIN|COERCETODOMAINVALUE
    | SETTODEFAULT|NEXTVALUE|AGGREF|GROUPINGFUNC|GROUPINGSET|WINDOWFUNC|WINDOWCLAUSE|SORTGROUPCLAUSE|ROWMARKCLAUSE
    | QUERY|ALIAS|RTE|RANGETBLENTRY|RTEPERMISSIONINFO|RANGETBLREF|RANGETBLFUNCTION|TABLEFUNC|TARGETENTRY|FROM|JOIN
    | COMMONTABLE|CTESEARCHCLAUSE|CTECYCLECLAUSE|SETOPERATIONSTMT|ONCONFLICT|INFERENCEELEM|MERGEACTION|NOTIFYSTMT
    | RETURNING
    | MERGESUPPORTFUNC|JSON|JSONFORMAT|JSONRETURNING|JSONVALUE|JSONCONSTRUCTOR|JSONISPREDICATE|JSONBEHAVIOR
    | JSONTABLEPATH|JSONTABLEPATHSCAN|JSONTABLESIBLINGJOIN)(EXPR)?""",
    re.VERBOSE,
)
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
_TOKEN = re.compile(r"[(){}]|(?:\\.|[^\s(){}\\])+", re.DOTALL)
UPDATE, INSERT, DELETE = "2", "3", "4"
EVENTS_BY_COMMAND: dict[str, Event] = {UPDATE: "update", INSERT: "insert", DELETE: "delete"}

Node = dict[str, Any]
"""Its kind is under "", and each field's first value under the field's name, such as ":relid"."""


class Tree(NamedTuple):
    nodes: frozenset[str]
    routines: frozenset[int]
    relations: frozenset[int]
    types: frozenset[int]
    reads_clock: bool
    reads_system_column: bool
    changes: frozenset[Change]

    @property
    def unknown_nodes(self) -> list[str]:
        return sorted(node for node in self.nodes if not _KNOWN_NODES.fullmatch(node))


@lru_cache(maxsize=4096)
def read_tree(text: str) -> Tree:
    nodes = nodes_of(text) if _NOT_A_SELECT.search(text) else []
    return tree_of(text, changes_of(nodes, "{SETTODEFAULT" in text))


def tree_of(text: str, changes: Iterable[Change]) -> Tree:
    return Tree(
        nodes=frozenset(_NODES.findall(text)),
        routines=frozenset(map(int, _ROUTINES.findall(text))),
        relations=frozenset(map(int, _RELATIONS.findall(text))),
        types=frozenset(map(int, _TYPES.findall(text))),
        reads_clock=bool(_CLOCK.search(text) or ("{COERCEVIAIO" in text and _NOW_AS_TEXT.search(text))),
        reads_system_column=bool(_SYSTEM_COLUMN.search(text)),
        changes=frozenset(changes),
    )


def changes_of(nodes: Iterable[Node], has_defaults: bool) -> Iterator[Change]:
    """`has_defaults` says that DEFAULT stands for some value, so that the columns which are named say nothing."""
    for query in (node for node in nodes if node[""] == "QUERY" and node[":resultRelation"] != "0"):
        table = int(target_of(query)[":relid"])
        actions = [(each[":commandType"], each[":targetList"]) for each in query.get(":mergeActionList") or [query]]
        if (conflict := query[":onConflict"]) and conflict[":onConflictSet"]:
            actions.append((UPDATE, conflict[":onConflictSet"]))
        for command, targets in actions:
            if event := EVENTS_BY_COMMAND.get(command):  # MERGE can also do nothing.
                yield Change(table, event, None if has_defaults else numbers_of(targets))


def target_of(query: Node) -> Node:
    target: Node = query[":rtable"][int(query[":resultRelation"]) - 1]
    return target


def numbers_of(targets: list[Node] | None) -> frozenset[int]:
    return frozenset(int(target[":resno"]) for target in targets or ())


def nodes_of(text: str) -> list[Node]:
    """Every node, with the top one last. An absent value is None, and any other that is no node or list is text."""
    nodes, open_items = list[Node](), list[list[Any]]([[]])
    for token in _TOKEN.findall(text):
        if token in ("(", "{"):
            open_items.append([])
        elif token in (")", "}"):
            items = open_items.pop()
            nodes += [_node(items)] if token == "}" else []
            open_items[-1].append(nodes[-1] if token == "}" else items)
        else:
            open_items[-1].append(None if token == "<>" else token)
    return nodes


def _node(items: list[Any]) -> Node:
    node, rest = {"": items[0]}, iter(items[1:])
    for item in rest:
        if isinstance(item, str) and item.startswith(":"):
            node[item] = next(rest, None)  # This may be a name that starts with a colon too.
    return node
