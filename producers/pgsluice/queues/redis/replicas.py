"""Which replicas must have a write before it counts as accepted, where Sentinel may promote any of them. No I/O.

In a planned failover Sentinel promotes a replica, and tells the old primary only some ten seconds later. Until then
the old one takes writes, which it then drops. All that it sees of the failover is that a replica has gone.

So a write counts once every replica that keeps up has it, and only if those are still the replicas that the primary
had when we connected. If they have changed, we connect afresh. That is when each replica which Sentinel knows, and the
primary lacks, is asked whether it has been promoted.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

from pgsluice.queues.redis.address import Node

Info = dict[str, str]

# Sentinel promotes no replica that has been silent for this long, so nobody need wait for one.
SILENT_SECONDS = 5


class Replicas(NamedTuple):
    keeping_up: frozenset[Node]
    history: tuple[str | None, ...]
    """It changes whenever a replica comes or goes, even one that does both between two looks."""

    @classmethod
    def of(cls, info: Info) -> Self:
        lines = [info[f"slave{number}"] for number in range(int(info.get("connected_slaves", 0)))]
        replicas = [dict(pair.split("=", 1) for pair in line.split(",")) for line in lines]
        live = [each for each in replicas if each["state"] == "online" and int(each["lag"]) <= SILENT_SECONDS]
        history = tuple(map(info.get, ("role", "connected_slaves", "sync_full", "sync_partial_ok")))
        return cls(frozenset((each["ip"], int(each["port"])) for each in live), history)


def parse_info(reply: bytes) -> Info:
    return dict(line.split(":", 1) for line in reply.decode(errors="replace").splitlines() if ":" in line)


def may_be_promoted(replica: Mapping[str, str]) -> bool:
    """`replica` is one entry of SENTINEL REPLICAS."""
    return int(replica["last-ok-ping-reply"]) <= SILENT_SECONDS * 1000


def has_succeeded(replica: Info, primary: Info) -> bool:
    """A former primary may also take itself for the primary, but it does not continue this one's history."""
    return replica.get("role") == "master" and replica.get("master_replid2") == primary.get("master_replid")
