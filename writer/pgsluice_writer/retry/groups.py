"""Which writes share a retry's transaction. No I/O.

A failed insert commits together with its followers, so that nobody sees the row in between. Another failed write to
that row may belong among them. It is then brought forward, since at its own turn it would undo the later followers.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter

from pgsluice_writer.retry.stored import Stored


def group_of(head: Stored, may_join: Callable[[Stored], bool]) -> list[Stored]:
    """The head comes first, and the last is a follower unless the head is alone."""
    members, frontier, seen_kin = {head}, [head], set[int]()
    while frontier:
        write = frontier.pop()
        fresh_kin = [kin for kin in write.kin if id(kin) not in seen_kin]
        seen_kin.update(map(id, fresh_kin))
        for each in [*write.followers, *(other for kin in fresh_kin for other in kin)]:
            if each not in members and each.place > head.place and may_join(each):
                members.add(each)
                frontier.append(each)
    ordered = sorted(members, key=attrgetter("place"))
    while len(ordered) > 1 and not ordered[-1].is_follower:
        ordered.pop()
    return ordered


def left_behind(group: Sequence[Stored]) -> set[Stored]:
    """The other failed inserts of its rows. They are in doubt once it commits, since a follower must not run twice."""
    kin = {id(each): each for write in group for each in write.kin}.values() if len(group) > 1 else ()
    return {each for some in kin for each in some if each.creates_in and each.place < group[-1].place} - set(group)
