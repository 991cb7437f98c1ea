"""How a database's tables are joined: by inheritance, views and rules, and foreign keys. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec

# A table with more descendants is a *hub*, as the shared parent of a schema for each tenant is. Following them all
# would take seconds, and would have to be done again for each new tenant.
MAX_DESCENDANTS = 500


class ForeignKey(msgspec.Struct, array_like=True, frozen=True):
    child: int
    parent: int
    on_delete: str
    on_update: str
    referencing: tuple[str, ...]
    referenced: tuple[str, ...]


class Edges(msgspec.Struct):
    """As graph.sql returns them."""

    inherits: set[tuple[int, int]] = set()
    rewrites: set[tuple[int, int]] = set()
    foreign_keys: set[ForeignKey] = set()
    triggered: set[int] = set()

    def __or__(self, other: "Edges") -> "Edges":
        return Edges(*map(set.union, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))


def reachable(starts: Iterable[int], edges: Mapping[int, set[int]]) -> frozenset[int]:
    """Everything one or more steps away."""
    found: set[int] = set()
    frontier = list(starts)
    while frontier:
        fresh = edges.get(frontier.pop(), set()) - found
        found |= fresh
        frontier += fresh
    return frozenset(found)


def _groups(pairs: Iterable[tuple[int, int]]) -> dict[int, frozenset[int]]:
    neighbours = _index(edge for one, other in pairs for edge in ((one, other), (other, one)))
    groups: dict[int, frozenset[int]] = {}
    for node in neighbours:
        if node not in groups:
            group = reachable([node], neighbours)
            groups |= dict.fromkeys(group, group)
    return groups


def _index(pairs: Iterable[tuple[int, int]]) -> dict[int, set[int]]:
    index = defaultdict(set)
    for key, value in pairs:
        index[key].add(value)
    return dict(index)


class Graph:
    """Relations go by their OIDs, and a family by the lowest OID in it."""

    def __init__(self, edges: Edges) -> None:
        self.edges, self._kin = edges, _groups(edges.inherits)
        self._roots = {member: min(group) for group in set(self._kin.values()) for member in group}
        self._heirs = {parent for _, parent in edges.inherits}
        self._below = _index([*edges.rewrites, *((parent, child) for child, parent in edges.inherits)])
        links = [(self.family(key.child), self.family(key.parent)) for key in edges.foreign_keys]
        self._parents, self._children = _index(links), _index((parent, child) for child, parent in links)
        self._triggered = {self.family(relation) for relation in edges.triggered}
        self.keys_from: dict[int, list[ForeignKey]] = defaultdict(list)
        self.keys_to: dict[int, list[ForeignKey]] = defaultdict(list)
        for key, (child, parent) in zip(edges.foreign_keys, links, strict=True):
            self.keys_from[child].append(key)
            self.keys_to[parent].append(key)

    def family(self, relation: int) -> int:
        return self._roots.get(relation, relation)

    def has_heirs(self, relation: int) -> bool:
        return relation in self._heirs

    def members(self, relation: int) -> frozenset[int]:
        """The relation, and all that a write to it can land in: partitions, heirs and a view's tables."""
        return reachable([relation], self._below) | {relation}

    def families(self, relations: Iterable[int]) -> frozenset[int]:
        return frozenset(self.family(member) for relation in relations for member in self.members(relation))

    def ancestors(self, families: Iterable[int]) -> frozenset[int]:
        return reachable(families, self._parents)

    def descendants(self, families: Iterable[int]) -> frozenset[int]:
        return reachable(families, self._children)

    def is_hub(self, relation: int) -> bool:
        return len(self.descendants(self.families([relation]))) > MAX_DESCENDANTS

    def columns_set_to_default(self, relation: int) -> set[str]:
        keys = self.keys_from[self.family(relation)]
        return {name for key in keys if "d" in (key.on_delete, key.on_update) for name in key.referencing}

    def needed_by_cascades(self, families: frozenset[int]) -> frozenset[int]:
        """A cascade may rewrite a child's column that is in another foreign key too. These are that key's parents."""
        keys = (key for parent in families | self.descendants(families) for key in self.keys_to[parent])
        return frozenset(
            self.family(other.parent)
            for key in keys
            if key.on_update in "cd" or key.on_delete == "d"
            for other in self.keys_from[self.family(key.child)]
            if other != key and not set(other.referencing).isdisjoint(key.referencing)
        )

    def swept_by(self, relation: int) -> frozenset[int]:
        """The relations that a cascade from this one can write."""
        families = self.families([relation])
        if all(key.on_delete in "ar" and key.on_update in "ar" for each in families for key in self.keys_to[each]):
            return frozenset()
        return frozenset().union(*(self._kin.get(each, [each]) for each in self.descendants(families)))

    def deletes_commute(self, family: int) -> bool:
        """Not if one delete can remove what would have blocked another, or a trigger can watch the cascade."""
        descendants = self.descendants([family])
        if family in descendants:
            return False
        if all(key.on_delete in "ar" for key in self.keys_to[family]):
            return True
        actions = {key.on_delete for parent in (family, *descendants) for key in self.keys_to[parent]}
        return actions == {"c"} and self._triggered.isdisjoint(descendants)
