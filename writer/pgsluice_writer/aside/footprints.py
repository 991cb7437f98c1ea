"""What a write may touch, and what all the writes that are aside may."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

from pgsluice_writer.aside.meetings import meetings_of
from pgsluice_writer.aside.tokens import Profile, Role, Token, writes_of
from pgsluice_writer.catalog.model import Family
from pgsluice_writer.decode.runs import Unit
from pgsluice_writer.statement.effects import must_follow
from pgsluice_writer.statement.statement import Statement


class Footprint(NamedTuple):
    """That of a single write, or of a whole transaction."""

    writes: tuple[tuple[Profile, tuple[Token, ...]], ...]
    digest: str | None

    @property
    def is_narrow(self) -> bool:
        """Whether writes like it, to other rows, can pass it, and so can those to other tables."""
        uses_code = any(each.effects.code_reads or each.effects.unbounded for each, _ in self.writes)
        return not uses_code and all(meetings_of(each, each) is not None for each, _ in self.writes)

    @property
    def wanted(self) -> Hashable:
        """Writes for which this is equal wait for the same locks. For an insert, those are on its parents."""
        if len(self.writes) != 1 or any(role is not Role.CREATES for role, _ in self.writes[0][0].uncertain):
            return object()
        profile, tokens = self.writes[0]
        roles = (Role.REFERS_TO,) if profile.verb == "insert" else (Role.TOUCHES, Role.REFERS_TO)
        return frozenset(each for each in tokens if each[0] in roles) or object()


def footprint_of(unit: Unit, even_if_failing: bool = False) -> Footprint:
    """One that is known to fail touches nothing."""
    runs = [] if unit.failure and not even_if_failing else unit.runs
    new_rows = {run.returned: run for run in runs if run.returned and run.statement.verb == "insert"}
    return Footprint(tuple(each for run in runs for each in writes_of(run, new_rows)), unit.digest)


class Footprints:
    """Those of the writes that are aside."""

    def __init__(self) -> None:
        self._tokens = defaultdict[Profile, Counter[Token | None]](Counter)
        """None counts the writes themselves."""
        self._digests = Counter[str]()

    def __bool__(self) -> bool:
        return bool(self._tokens or self._digests)

    def add(self, footprint: Footprint) -> None:
        for profile, tokens in footprint.writes:
            self._tokens[profile].update((None, *tokens))
        if footprint.digest:
            self._digests[footprint.digest] += 1

    def remove(self, footprint: Footprint) -> None:
        for profile, tokens in footprint.writes:
            _count_down(self._tokens[profile], (None, *tokens))
            if not self._tokens[profile]:
                del self._tokens[profile]
        _count_down(self._digests, filter(None, [footprint.digest]))

    def hold_back(self, newer: Footprint) -> bool:
        """Whether it must follow any of these."""
        if newer.digest in self._digests:
            return True
        for profile, tokens in newer.writes:
            for older, held in self._tokens.items():
                if (meetings := meetings_of(older, profile)) is None:
                    return True
                for theirs, own, space in meetings:
                    if any((theirs, space, key) in held for role, of, key in tokens if role is own and of == space):
                        return True
        return False

    def may_hold_back(self, statements: Iterable[Statement], has_keys: bool) -> bool:
        """A quick answer for a whole batch. `has_keys` says that some of its writes have idempotency keys."""
        pairs = ((older.effects, each.effects) for each in statements for older in self._tokens)
        is_related = any(
            must_follow(older, newer) or not older.tables.isdisjoint(newer.tables) for older, newer in pairs
        )
        return is_related or (has_keys and bool(self._digests))

    def have_yet_to_draw(self, tables: Collection[Family]) -> bool:
        return any(each.has_yet_to_draw and not each.table.families.isdisjoint(tables) for each in self._tokens)


def _count_down(counts: Counter[Any], keys: Iterable[Hashable]) -> None:
    for key in keys:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]
