"""Which of the writes that are aside to try next. No I/O.

They go in *errands*: batches that come from no stream. There are two kinds.

- A *sweep* takes all that are due, applies those whose rows are free, and waits for none.
- Polling never wins a row that is always wanted. So a *wait* takes the writes for one row, and stands in PostgreSQL's
  own queue for its lock, holding nothing else.

Either kind takes a write only with all the earlier ones that it must follow. A query counts as touching any row until
an errand that parsed it has ended, and a wait can last long. So only sweeps serve a channel that has such a query.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import islice
from operator import attrgetter

from pgsluice_writer.api.messages import Aside, Entry, Footprints

MAX_ERRAND = 2000
# A lock that has lasted is likely to last, so a write rests between tries for this share of its time aside.
REST_SHARE, MAX_REST_SECONDS = 0.25, 1.0
# Most locks are gone by then, and are not worth a connection.
WAIT_AFTER_SECONDS = 0.25


def to_sweep(aside: Aside, paused: Collection[str], round_began: float, now: float) -> list[Entry]:
    """More than one sweep can take are swept in a *round*, in which none is tried twice."""

    def is_due(entry: Entry) -> bool:
        rest_seconds = min(MAX_REST_SECONDS, (now - entry.since) * REST_SHARE)
        return entry.tried_at <= min(round_began, now - rest_seconds)

    return list(islice(_in_order(aside, lambda each: _is_free(each, paused) and is_due(each)), MAX_ERRAND))


def to_wait_for(aside: Aside, paused: Collection[str], now: float) -> list[Entry]:
    """The first of them waits for its lock. When there are more rows than connections, the rows take turns."""
    before, heads, paused = Footprints(), list[Entry](), {*paused, *awaiting_parse(aside)}
    for entry in aside:
        if now - entry.since < WAIT_AFTER_SECONDS:
            break
        if _is_free(entry, paused) and not entry.setback and not before.hold_back(entry.footprint):
            heads.append(entry)
        before.add(entry.footprint)
    # Children of one parent need not follow each other, and one connection serves them all.
    awaited = {each.footprint.wanted for each in aside if each.is_taken}
    if not (heads := [each for each in heads if each.footprint.wanted not in awaited]):
        return []
    head = min(heads, key=attrgetter("waited_at"))
    wanted = head.footprint.wanted
    alike = _in_order(aside, lambda each: each is head or (_is_free(each, paused) and each.footprint.wanted == wanted))
    return list(islice(alike, MAX_ERRAND))


def awaiting_parse(aside: Aside) -> set[str]:
    """The channels that have such a query within a sweep's reach."""
    return {each.write.message.channel for each in islice(aside, MAX_ERRAND) if each.awaits_parse and not each.held}


def needs_operator(aside: Aside, paused: Collection[str]) -> bool:
    """Whether none of them could be applied, even if every lock were freed."""
    return not any(_in_order(aside, lambda each: each.is_taken or (_is_free(each, paused) and not each.is_broken)))


def _is_free(entry: Entry, paused: Collection[str]) -> bool:
    return not (entry.is_taken or entry.held or entry.write.message.channel in paused)


def _in_order(aside: Aside, is_wanted: Callable[[Entry], bool]) -> Iterator[Entry]:
    """Those that are wanted, and need follow none that is not."""
    staying = Footprints()
    for entry in aside:
        if is_wanted(entry) and not staying.hold_back(entry.footprint):
            yield entry
        else:
            staying.add(entry.footprint)
