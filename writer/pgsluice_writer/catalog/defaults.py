"""What a column's default runs, and whether the service can supply its value instead. No I/O."""

import re
from typing import Literal

from msgspec.structs import replace

from pgsluice.wire.text_forms import FIRST_USER_OID
from pgsluice_writer import oids
from pgsluice_writer.catalog.builtins import NEVER_REPEAT
from pgsluice_writer.catalog.closure import Closure
from pgsluice_writer.catalog.facts import Attribute, Facts, Relation
from pgsluice_writer.catalog.fingerprint import Basis
from pgsluice_writer.catalog.model import Column
from pgsluice_writer.catalog.trees import read_tree
from pgsluice_writer.catalog.walk import closure_of

_INTEGER_CASTS = {"int2", "int4", "int8"}
# Built-in functions keep their OIDs. These are now and transaction_timestamp; the casts that round
# each kind of timestamp; the casts between the two kinds; and `timezone(text, timestamptz)`.
_NOW, _ROUNDING, _TO_LOCAL, _FROM_LOCAL, _AT_TIME_ZONE = {1299, 2647}, {1961, 1967}, 2027, 2028, 1159
# The outermost call comes first.
_CALLS = re.compile(r":funcid (\d+)")
_INTEGER = re.compile(r":consttype 23 [^}]*:constvalue 4 \[ (-?\d+) ")
_ONLY_CALLS = {"FUNCEXPR", "CONST", "SQLVALUEFUNCTION", "COERCETODOMAIN", "RELABELTYPE"}
# A text constant is stored as its bytes, after four that give its length.
_UTC = re.compile(r":constvalue 7 \[ (?:-?\d+ ){4}(?:117 116 99|85 84 67) \]")
# These are CURRENT_TIMESTAMP and LOCALTIMESTAMP, with the precision that each was given.
_TIMESTAMP_KEYWORD = re.compile(r"\{SQLVALUEFUNCTION :op [3478] :type \d+ :typmod (-?\d+)")


def with_default(attribute: Attribute, relation: Relation, facts: Facts, basis: Basis) -> Column:
    text = attribute.default
    has_default = text is not None or attribute.is_identity
    column = replace(attribute.column, has_default=has_default, is_short_of_values=attribute.is_short_of_values)
    # Through a view or a rule, a supplied value might not end where the default would have.
    may_supply = attribute.may_insert and relation.kind in "rp" and not relation.has_rules
    sequence = (attribute.sequence or 0) if may_supply and column.type in oids.INTEGERS else 0
    if attribute.is_identity:
        return replace(column, default_code=Closure(draws=True), is_fresh=True, sequence=sequence)
    if text is None or column.generated:
        return column
    where, is_a_date = f"the default of {relation.name}.{column.name}", column.type == oids.DATE
    code = closure_of(facts, basis, lambda walk: walk.expression(text, where, may_read_clock=is_a_date))
    tree = read_tree(text)
    routines = list(filter(None, map(facts.routine, tree.routines)))
    names = {routine.name for routine in routines}
    is_simple = tree.nodes <= _ONLY_CALLS and all(routine.oid < FIRST_USER_OID for routine in routines)
    # A supplied time is a little before the transaction's own, which a check could tell.
    is_compared = column.is_domain or (column.name in relation.checked and _checks_read_clock(relation))
    may_choose = any(node.startswith(("CASE", "SQLVALUE")) for node in tree.nodes)
    return replace(
        column,
        default_code=code,
        is_fresh=not may_choose and NEVER_REPEAT >= names - _INTEGER_CASTS > set(),
        sequence=sequence if is_simple and names - _INTEGER_CASTS == {"nextval"} else 0,
        supplied_time=_time_of(text, column, relation) if is_simple and may_supply and not is_compared else None,
    )


def _checks_read_clock(relation: Relation) -> bool:
    """A user's function is taken to."""
    trees = [read_tree(each.tree) for each in relation.expressions if each.kind == "check"]
    return any(each.reads_clock or any(oid in _NOW or oid >= FIRST_USER_OID for oid in each.routines) for each in trees)


def _time_of(text: str, column: Column, relation: Relation) -> Literal["now", "utc"] | None:
    keyword, calls = _TIMESTAMP_KEYWORD.search(text), [int(oid) for oid in _CALLS.findall(text)]
    if column.type not in (oids.TIMESTAMP, oids.TIMESTAMPTZ) or not (keyword or _NOW.intersection(calls)):
        return None
    precisions = [*_INTEGER.findall(text), *([keyword[1]] if keyword else [])]
    if not {-1, 6, column.modifier}.issuperset(map(int, precisions)):
        return None  # It rounds the time more than the column does.
    if column.modifier not in (-1, 6) and any(each.unique and column.name in each.columns for each in relation.indexes):
        return None  # Supplied times are closer together than real ones, and would be rounded into duplicates.
    conversions = [oid for oid in calls if oid not in _NOW | _ROUNDING]
    if conversions in ([], [_TO_LOCAL], [_FROM_LOCAL]):
        return "now"
    is_in_utc = conversions in ([_AT_TIME_ZONE], [_FROM_LOCAL, _AT_TIME_ZONE]) and _UTC.search(text)
    return "utc" if is_in_utc else None
