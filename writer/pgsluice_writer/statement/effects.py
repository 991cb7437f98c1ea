"""The one rule that says when a newer write must follow an older one.

Tables must end as if each write had run alone, in the order accepted. Running writes in another order is safe only
if neither can notice the other. `Effects` is what can be known of a statement without its values, and `must_follow`
compares two of them. When in doubt it keeps the order, which costs speed and never data.

| The older write | The newer write | Must follow, because |
| --- | --- | --- |
| `update orders where code = …` | `update orders where id = …` | They may be the same row |
| `insert users (id, email)` | `insert users (id, email)` | Different ids may want the same email |
| `insert orders` | `insert items`, which refers to orders | The item may need that order |
| `insert members` | `update projects`, which cascades to tasks | A task that moves may need that member |
| `delete orders` | Any write to items | The delete cascades to items, or is refused by one |
| `delete accounts` | `delete products`, where orders refer to both | One may remove the order that blocks the other |
| `insert sales`, whose trigger writes stock | Anything that reads or writes stock | Their code shares a table |
| `insert log`, where the server draws the id | Another such insert | Ids must rise in the order accepted |

Two statements that find their rows by the same key, and meet none of these, are compared row by row: `row_keys`
gives each write's key, and only equal keys keep their order. A child that is sent before its parent is the one case
that is left free, since the contract lets it find that parent.

The same rule orders channels and batches. Their effects are the union of their statements', and a union has no row
key. So whatever must keep its order between two statements also keeps it between the channels that hold them.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from pgsluice.wire.names import StreamName
from pgsluice_writer.catalog.model import Destinations, Family, Table, keys_of

Families = frozenset[Family]
_NONE: Families = frozenset()


class Effects(NamedTuple):
    tables: Families = _NONE
    """The tables that the statement itself writes."""
    keyed_by: Hashable | None = None
    """The table and the columns by which it finds its rows. None means that it may touch any row."""
    contends_on_unique: bool = False
    """It takes or frees entries in a unique index that its row key does not cover."""
    draws_in_order: bool = False
    """The server draws values for it that must rise in the order accepted."""
    creates_keys: Families = _NONE
    needs_keys: Families = _NONE
    """The tables that its rows refer to, directly or through others."""
    cascades_to: Families = _NONE
    """The tables that refer to keys which it may remove, directly or through others."""
    code_reads: Families = _NONE
    code_writes: Families = _NONE
    """The tables that its triggers, policies and functions may read, and may write."""
    unbounded: bool = False
    """It may read or write any table."""

    @property
    def changes(self) -> Families:
        return self.tables | self.cascades_to | self.code_writes

    @property
    def concerns(self) -> Families | None:
        """Every table that it names. None stands for all tables."""
        return None if self.unbounded else self.changes | self.creates_keys | self.needs_keys | self.code_reads


EVERYTHING = Effects(unbounded=True)


class Reason(StrEnum):
    """Each ends the sentence "it waits, because …"."""

    UNBOUNDED = "one of them runs code that may reach any table"
    SHARED_CODE = "code that one of them runs uses a table that the other uses"
    SAME_ROWS = "they may write the same rows"
    SAME_UNIQUE_VALUE = "they may want the same value in a unique index"
    DRAWS_IN_ORDER = "their generated values must rise in order"
    NEEDS_KEY = "it may refer to a row that they create"
    REMOVES_KEY = "one of them may remove a row that the other's rows refer to"
    COMMON_DESCENDANT = "both may remove rows that one table refers to"
    OWN_CALL = "a call follows all of its producer's earlier writes"
    ASIDE = "those are aside, waiting for a locked row"


def must_follow(older: Effects, newer: Effects) -> Reason | None:
    """Why every write of `newer` must follow every write of `older`, whatever their values. None if it need not."""
    if reason := code_conflict(older, newer):
        return reason
    if not older.tables.isdisjoint(newer.tables):
        if newer.keyed_by is None or older.keyed_by != newer.keyed_by:
            return Reason.SAME_ROWS
        if older.contends_on_unique and newer.contends_on_unique:
            return Reason.SAME_UNIQUE_VALUE
        if older.draws_in_order and newer.draws_in_order:
            return Reason.DRAWS_IN_ORDER
    if not older.creates_keys.isdisjoint(newer.needs_keys):
        return Reason.NEEDS_KEY
    if not (older.cascades_to.isdisjoint(newer.tables) and newer.cascades_to.isdisjoint(older.tables)):
        return Reason.REMOVES_KEY
    if not older.cascades_to.isdisjoint(newer.cascades_to):
        return Reason.COMMON_DESCENDANT
    return None


def are_unrelated(one: Families | None, other: Families | None) -> bool:
    """From the `concerns` of two, a quick proof that neither must follow the other."""
    return one is not None and other is not None and one.isdisjoint(other)


def code_conflict(one: Effects, other: Effects) -> Reason | None:
    """The part of `must_follow` that users' code causes. Such writes may never run at once, in either order."""
    if one.unbounded or other.unbounded:
        return Reason.UNBOUNDED
    if _code_meets(one, other) or _code_meets(other, one):
        return Reason.SHARED_CODE
    return None


def code_writes_what_is_used(writer: Effects, other: Effects) -> bool:
    """Whether `writer` runs code that writes a table which `other` uses."""
    used = other.changes | other.code_reads
    if writer.unbounded:
        return bool(used) or other.unbounded
    return bool(writer.code_writes) and (other.unbounded or not writer.code_writes.isdisjoint(used))


def _code_meets(code: Effects, other: Effects) -> bool:
    if not (code.code_reads or code.code_writes):
        return False
    changes = other.changes
    return not (code.code_reads.isdisjoint(changes) and code.code_writes.isdisjoint(changes | other.needs_keys))


def union(many: Iterable[Effects]) -> Effects:
    total = Effects()
    for effects in many:
        total = Effects(
            tables=total.tables | effects.tables,
            creates_keys=total.creates_keys | effects.creates_keys,
            needs_keys=total.needs_keys | effects.needs_keys,
            cascades_to=total.cascades_to | effects.cascades_to,
            code_reads=total.code_reads | effects.code_reads,
            code_writes=total.code_writes | effects.code_writes,
            unbounded=total.unbounded or effects.unbounded,
        )
    return total


def possible_effects(table: Table) -> Effects:
    """The most that any write to a table can do. It stands for messages that have not been read yet."""
    code, own = table.all_code, table.families
    return Effects(
        tables=own,
        creates_keys=own,
        needs_keys=table.ancestors | table.needed_by_cascades,
        cascades_to=table.descendants,
        code_reads=code.reads,
        code_writes=code.writes,
        unbounded=code.unbounded,
    )


def mentioned_effects(use: str, table: Table) -> Effects:
    """The most that a statement can do by naming a table or a function."""
    if use == "write":
        return possible_effects(table)
    code = table.read_code if use == "read" else table.all_code
    reads = code.reads | table.families if use == "read" else code.reads
    return Effects(code_reads=reads, code_writes=code.writes, unbounded=code.unbounded)


def channel_effects(channel: StreamName, tables: Destinations) -> Effects:
    """The most that any message in it can do."""
    uses = ["write"] * len(channel.names) + ["read"] * len(channel.reads) + ["call"] * len(channel.calls)
    return union(mentioned_effects(use, tables[key]) for use, key in zip(uses, keys_of(channel), strict=True))


@dataclass
class Touched:
    """All that one uncommitted batch may touch. Later batches start early only on what does not meet it."""

    effects: set[Effects] = field(default_factory=set)
    rows: Mapping[Hashable, Mapping[Hashable, int]] = field(default_factory=dict)
    """The keys of its rows, for each `Effects.keyed_by`."""
    began_at: float = -math.inf
    """If it uses the clock, its transaction had begun by this moment."""
    is_withdrawn: bool = False
    """The batch has since given this plan up, along with the ids and times that it drew."""

    @classmethod
    def everything(cls) -> "Touched":
        return cls({EVERYTHING})

    @property
    def is_everything(self) -> bool:
        return EVERYTHING in self.effects
