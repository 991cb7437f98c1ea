"""Reads a query's tree: what it writes, by which key, and what else it reaches.

A query is taken as one write to its own table, with a trigger that does all the rest. Whatever is not recognised here
only leaves it without a row key or a fast form.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from pgsluice_writer import oids
from pgsluice_writer.catalog.trees import (
    EVENTS_BY_COMMAND,
    INSERT,
    Node,
    Tree,
    changes_of,
    nodes_of,
    numbers_of,
    target_of,
    tree_of,
)

# Built-in functions and operators keep their OIDs. The first are now, transaction_timestamp and statement_timestamp.
_CLOCKS, _STATEMENT_CLOCK, _NEXTVAL = {1299, 2647, 2648}, 2648, "1574"
# These casts lose nothing and cannot fail: from each integer to every wider number, and between the kinds of time.
_WIDENING = {"313", "754", "481", "1782", "1740", "1781", "235", "316", "482", "311"}
_BETWEEN_TIMES = {"2027", "2028", "2024", "1174"}
# These cannot fail either: `||`, lower, upper, btrim and md5.
_OF_TEXT = {"1258", "2003", "2004", "870", "871", "885", "2311"}
_TIME_PLUS_OR_MINUS = {"1189", "1190", "2032", "2033"}
_INTEGER_EQUALITY = {"94", "96", "410", "532", "533", "15", "416", "1862", "1868"}
EQUALITIES: dict[int, set[str]] = {
    **dict.fromkeys(oids.INTEGERS, _INTEGER_EQUALITY),
    oids.TEXT: {"98"},
    oids.VARCHAR: {"98"},
    oids.BPCHAR: {"1054"},
    oids.NUMERIC: {"1752"},
    oids.UUID: {"2972"},
    oids.BOOL: {"91"},
    oids.BYTEA: {"1955"},
    oids.DATE: {"1093"},
    oids.TIMESTAMP: {"2060"},
    oids.TIMESTAMPTZ: {"1320"},
    oids.ANY_ENUM: {"3516"},
}
"""For each type of column, the operators that find a row as its unique index would."""
# These are regclass and its relatives, with their arrays. A cast to one looks a name up in the catalog. Those of text
# search are left out, since they name only languages.
_NAMING_TYPES = {str(oid) for oid in (24, 1008, *range(2202, 2212), 4089, 4090, 4096, 4097)}
_PRIVILEGES = {"insert": (1, ":insertedCols"), "select": (2, ":selectedCols"), "update": (4, ":updatedCols")}
# A set of columns holds each one's number plus this, which leaves room for the system's own.
_COLUMN_OFFSET = 7
_IMPLICIT_CAST, _EXPLICIT_CAST = "2", "1"


class Outline(NamedTuple):
    """Parameters go by their position from 0, and columns by their numbers."""

    target: int
    verb: Literal["insert", "upsert", "update", "delete", "merge"]
    rest: Tree
    """All of it but the write to its target, and its own clock."""
    source: Literal["row", "rows", "query"] | None
    """What an insert takes its values from."""
    inserted: frozenset[int]
    updated: frozenset[int]
    defaulted: frozenset[int]
    """The columns to which it may give DEFAULT."""
    new_row: Mapping[int, int]
    """For an insert of one row, the column that gets each parameter's value as it stands."""
    assigned: Mapping[int, int]
    """The same for the SET, where that is all that a parameter is used for."""
    free: frozenset[int]
    """The parameters that are only stored. Their types affect nothing else."""
    compared: Mapping[int, tuple[int, str]]
    """The column that each parameter must equal, and by which operator."""
    conflict: frozenset[int]
    """The columns of its ON CONFLICT, if that names nothing but columns."""
    uses: Mapping[int, set[tuple[str, int | None]]]
    """For each relation, the privileges that it needs on which columns. None is the table, and 0 its whole row."""
    read_from_proposed: frozenset[int]
    """The columns of `excluded` that it uses."""
    key_inputs: frozenset[int]
    """The parameters from which an upsert computes the columns of its ON CONFLICT."""
    uses_whole_row: bool
    sets_part_of_a_column: bool
    clocks: int
    """How often it reads the transaction's time, or the statement's."""
    reads_statement_clock: bool
    overrides: bool
    ignores_any_conflict: bool
    is_simple: bool
    """It has no subquery and no other table."""
    is_plain_insert: bool
    """It does nothing but insert its parameters as one row."""
    may_fail_when_planned: bool
    """It computes something from parameters alone, which a plan that is reused would put off until it has a row."""
    names_objects: bool
    """It has a constant such as `'orders_id_seq'::regclass`."""


def outline_of(text: str) -> Outline | str:
    """A `str` says why producers may not send it."""
    nodes = nodes_of(text)
    if not nodes or (query := nodes[-1]).get(":resultRelation", "0") == "0":
        return "it is not an INSERT, UPDATE, DELETE or MERGE"
    if any(map(_looks_up_a_name, nodes)):
        return "it looks a name up in the catalog"
    conflict, inserts = query[":onConflict"] or {}, query[":commandType"] == INSERT
    assigned = (conflict.get(":onConflictSet") if inserts else query[":targetList"]) or []
    verb: Any = "upsert" if inserts and assigned else EVENTS_BY_COMMAND.get(query[":commandType"], "merge")
    source, new_values = _new_values(query) if inserts else (None, [])
    set_values = [(int(each[":resno"]), each[":expr"]) for each in assigned]
    uses_of = Counter(int(node[":paramid"]) - 1 for node in nodes if _is_parameter(node))
    stores = [(_stored_parameter(value), column, value) for column, value in [*new_values, *set_values]]
    free = frozenset(at for at, _, _ in stores if at is not None and uses_of[at] == 1)
    in_new_row = stores[: len(new_values)] if source == "row" else []
    in_set = [each for each in stores[len(new_values) :] if each[0] in free]
    ignores_any_conflict = bool(conflict) and not (assigned or conflict[":arbiterElems"] or _constraint_of(conflict))
    is_simple = sum(node[""] == "QUERY" for node in nodes) == 1 and len(query[":rtable"]) == 1 + (verb == "upsert")
    calls = [int(node[":funcid"]) for node in nodes if node[""] == "FUNCEXPR"]
    keywords = [node for node in nodes if node[""] == "SQLVALUEFUNCTION" and 1 <= int(node[":op"]) <= 8]
    always_evaluated = [value for _, _, value in (*in_new_row, *in_set)]
    conditions = filter(None, [query[":jointree"][":quals"], conflict.get(":onConflictWhere")])
    read = [each for top in (*assigned, *conditions) for each in _within(top) if each[""] == "VAR"]
    excluded, key = conflict.get(":exclRelIndex"), _conflict_columns(conflict)
    in_key = (each for column, value in new_values if column in key for each in _within(value))
    return Outline(
        target=int(target_of(query)[":relid"]),
        verb=verb,
        rest=_rest_of(text, nodes, is_merge=verb == "merge"),
        source=source,
        inserted=numbers_of(query[":targetList"]) if inserts else frozenset(),
        updated=numbers_of(assigned),
        defaulted=frozenset(column for _, column, value in stores if value[""] == "SETTODEFAULT"),
        new_row={at: column for at, column, _ in reversed(in_new_row) if at is not None},
        assigned={at: column for at, column, _ in in_set if at is not None},
        free=free,
        compared={} if inserts or verb == "merge" else dict(_equalities(query)),
        conflict=key,
        uses=_uses(nodes),
        read_from_proposed=frozenset(int(each[":varattno"]) for each in read if each[":varno"] == excluded),
        key_inputs=frozenset(int(each[":paramid"]) - 1 for each in in_key if _is_parameter(each)),
        uses_whole_row=any(int(each[":varattno"]) <= 0 for each in read),
        sets_part_of_a_column=any(node[""] == "FIELDSTORE" or node.get(":refassgnexpr") for node in nodes),
        clocks=len(keywords) + sum(each in _CLOCKS for each in calls),
        reads_statement_clock=_STATEMENT_CLOCK in calls,
        overrides=query[":override"] != "0",
        ignores_any_conflict=ignores_any_conflict,
        is_simple=is_simple,
        is_plain_insert=source == "row"
        and (ignores_any_conflict or not conflict)
        and len(free) == len(new_values) == len(uses_of) > 0,
        may_fail_when_planned=_may_fail_when_planned(nodes, always_evaluated),
        names_objects=any(node.get(":consttype") in _NAMING_TYPES for node in nodes),
    )


def _looks_up_a_name(node: Node) -> bool:
    if node.get(":funcid") == _NEXTVAL:
        return bool(node[":args"][0][""] != "CONST")
    return not _NAMING_TYPES.isdisjoint([node.get(":resulttype"), node.get(":paramtype"), node.get(":funcresulttype")])


def _rest_of(text: str, nodes: list[Node], is_merge: bool) -> Tree:
    """MERGE reads its target and may do anything to it, so all of that is left in."""
    query = nodes[-1]
    excluded = int((query[":onConflict"] or {}).get(":exclRelIndex", 0))
    own = [] if is_merge else [target_of(query), *query[":rtable"][excluded - 1 : excluded]]
    others = (node for node in nodes if node.get(":rtekind") == "0" and not any(node is each for each in own))
    tree = tree_of(text, changes_of(nodes if is_merge else nodes[:-1], "{SETTODEFAULT" in text))
    relations = frozenset(int(node[":relid"]) for node in others)
    return tree._replace(relations=relations, routines=tree.routines - _CLOCKS, reads_clock=False)


def _new_values(query: Node) -> tuple[Literal["row", "rows", "query"], list[tuple[int, Node]]]:
    """Each column with each expression that VALUES has for it."""
    targets, sources = query[":targetList"] or [], query[":jointree"][":fromlist"]
    if not sources and query[":hasTargetSRFs"] == "false":
        return "row", [(int(each[":resno"]), each[":expr"]) for each in targets]
    rows = sources and query[":rtable"][int(sources[0][":rtindex"]) - 1].get(":values_lists")
    if not rows:
        return "query", []
    return "rows", [(int(each[":resno"]), value) for row in rows for each, value in zip(targets, row, strict=True)]


def _is_parameter(node: Node) -> bool:
    return bool(node[""] == "PARAM" and node[":paramkind"] == "0")


def _stored_parameter(node: Node) -> int | None:
    """It looks through the casts that storing adds, and through one more that changes only a value's type."""
    while (inner := _cast_from(node, _IMPLICIT_CAST)) is not None:
        if _cast_from(inner, _EXPLICIT_CAST) and node[""] != "COERCETODOMAIN" and len(node.get(":args") or ()) < 2:
            return None  # It is cast to another type than its column's.
        node = inner
    if (inner := _cast_from(node, _EXPLICIT_CAST)) is not None and len(node.get(":args") or ()) < 2:
        node = inner
    return int(node[":paramid"]) - 1 if _is_parameter(node) else None


def _cast_from(node: Node, form: str) -> Node | None:
    forms = (node.get(":relabelformat"), node.get(":coerceformat"), node.get(":funcformat"))
    is_to_domain = form == _IMPLICIT_CAST and node.get(":coercionformat") == form
    if form not in forms and not is_to_domain:
        return None
    inner: Node = node.get(":arg") or node[":args"][0]
    return inner


def _equalities(query: Node) -> Iterator[tuple[int, tuple[int, str]]]:
    conditions = list(filter(None, [query[":jointree"][":quals"]]))
    while conditions:
        node = conditions.pop()
        if node.get(":boolop") == "and":
            conditions += node[":args"]
        elif node[""] == "OPEXPR" and len(sides := list(map(_unwidened, node[":args"]))) == 2:
            for column, value in (sides, sides[::-1]):
                is_own = column[""] == "VAR" and column[":varno"] == query[":resultRelation"]
                if is_own and _is_parameter(value):
                    yield int(value[":paramid"]) - 1, (int(column[":varattno"]), node[":opno"])


def _unwidened(node: Node) -> Node:
    while node[""] == "RELABELTYPE" or node.get(":funcid") in _WIDENING:
        node = node.get(":arg") or node[":args"][0]
    return node


def _constraint_of(conflict: Node) -> bool:
    return bool(conflict[":constraint"] != "0")


def _conflict_columns(conflict: Node) -> frozenset[int]:
    elements = conflict.get(":arbiterElems") or []
    is_plain = all(
        each[":expr"][""] == "VAR" and each[":infercollid"] == each[":inferopclass"] == "0" for each in elements
    )
    return frozenset(int(each[":expr"][":varattno"]) for each in elements if is_plain and not conflict[":arbiterWhere"])


def _uses(nodes: list[Node]) -> dict[int, set[tuple[str, int | None]]]:
    uses = defaultdict[int, set[tuple[str, int | None]]](set)
    for node in (each for each in nodes if each.get(":requiredPerms", "0") != "0"):
        needed, own = int(node[":requiredPerms"]), uses[int(node[":relid"])]
        own.update([("delete", None)] if needed & 8 else [])
        for privilege, (bit, field) in _PRIVILEGES.items():
            if needed & bit:
                own.update([(privilege, None), *((privilege, int(each) - _COLUMN_OFFSET) for each in node[field][1:])])
    return uses


def _may_fail_when_planned(nodes: list[Node], judged_elsewhere: list[Node]) -> bool:
    """A node comes after all that are inside it, so one pass finds those that depend only on parameters."""
    exempt = {id(each) for value in judged_elsewhere for each in _within(value)}
    constants, from_parameters = set[int](), set[int]()
    for node in nodes:
        inner = list(_children(node))
        if _is_parameter(node):
            from_parameters.add(id(node))
        elif node[""] == "CONST" or (inner and all(id(each) in constants for each in inner)):
            constants.add(id(node))
        elif inner and all(id(each) in constants or id(each) in from_parameters for each in inner):
            from_parameters.add(id(node))
            if id(node) not in exempt and _can_fail(node, constants):
                return True
    return False


def _can_fail(node: Node, constants: set[int]) -> bool:
    if node[""] == "OPEXPR":
        moves_a_time = node[":opfuncid"] in _TIME_PLUS_OR_MINUS and id(node[":args"][1]) in constants
        return not moves_a_time and node[":opfuncid"] not in _OF_TEXT and node[":opresulttype"] != str(oids.BOOL)
    if node[""] == "FUNCEXPR":
        return node[":funcid"] not in _WIDENING | _BETWEEN_TIMES | _OF_TEXT
    if node[""] == "COERCEVIAIO":
        return int(node[":resulttype"]) not in oids.TEXTS
    return node[""].startswith("ARRAYCOERCE") and not _keeps_elements(node)


def _keeps_elements(node: Node) -> bool:
    return bool(_unwidened(node[":elemexpr"])[""].startswith("CASETEST"))


def _children(node: Node) -> Iterator[Node]:
    for field, value in node.items():
        values = [] if field == ":elemexpr" else value if isinstance(value, list) else [value]
        yield from (each for each in values if isinstance(each, dict))


def _within(node: Node) -> Iterator[Node]:
    frontier = [node]
    while frontier:
        yield (each := frontier.pop())
        frontier += _children(each)
