"""Gives each flight a turn, by which its worker waits for the flights that it must follow."""

from collections.abc import Mapping

from pgsluice_coordinator.schedule.flight import Flight
from pgsluice_writer.api.committing import Turn
from pgsluice_writer.api.messages import Aside


def turn_for(flight: Flight, earlier: Mapping[Flight, Turn], aside: Aside) -> Turn:
    turn = Turn(aside)
    for other in flight.after:
        turn.follow(earlier[other], is_trusted=not other.outdated)
    for other in flight.apart_from:
        turn.keep_apart_from(earlier[other], other.is_call)
    return turn
