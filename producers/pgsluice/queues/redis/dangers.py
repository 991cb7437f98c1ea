"""The ways in which a Redis could lose writes that it has accepted."""

from typing import Literal, NamedTuple

from pgsluice.queues.deadline import Deadline
from pgsluice.queues.redis.connection import RedisConnection, Script
from pgsluice.queues.redis.replicas import Info

INSPECT = Script(__package__, "inspect.lua")
# The default of the second is `everysec`, under which a slow disk delays even the write, so a killed process loses it.
DURABLE_SETTINGS = ("appendonly yes", "appendfsync always")


class Danger(NamedTuple):
    kind: Literal["durability", "eviction"]
    """The option in the queue URL that waives it."""
    text: str
    passing: bool = False
    """It ends by itself."""

    def __str__(self) -> str:
        excuse = "throwaway or durable by other means" if self.kind == "durability" else "throwaway"
        return f"{self.text} or, if it is {excuse}, add ?{self.kind}=unchecked to the queue URL"


async def find_dangers(redis: RedisConnection, deadline: Deadline) -> list[Danger]:
    """Raises RedisFailure or QueueUnavailable."""
    info = redis.info
    has_file = info.get("aof_enabled") == "1" and not _may_be_writing_first_file(info)
    had_file, may_read_settings = await redis.run(deadline, INSPECT, info.get("run_id", ""), int(has_file))
    fsync = await redis.setting(deadline, "appendfsync") if may_read_settings else None
    return dangers(info, fsync, bool(had_file))


def dangers(info: Info, fsync: str | None, had_file: bool) -> list[Danger]:
    """`had_file` says that this server process was seen with a complete append-only file before."""
    found = []
    if info.get("aof_enabled") != "1":
        found.append(_misconfigured("durability", "forget writes when it restarts", *DURABLE_SETTINGS))
    elif fsync == "no":
        found.append(_misconfigured("durability", "leave writes in memory for half a minute", "appendfsync always"))
    elif _may_be_writing_first_file(info) and not had_file:
        text = "this Redis has not finished its first append-only file, and would forget writes: wait for that"
        found.append(Danger("durability", text, passing=True))
    if info.get("maxmemory_policy", "").startswith("allkeys"):
        found.append(_misconfigured("eviction", "evict queued writes", "maxmemory-policy noeviction"))
    return found


def too_old(info: Info) -> str | None:
    version = info.get("redis_version", "0")
    return f"Redis {version} is too old: use 7.0 or later" if int(version.partition(".")[0]) < 7 else None


def _may_be_writing_first_file(info: Info) -> bool:
    """`aof_enabled` is 1 from the moment of `appendonly yes`, but nothing is kept until a rewrite has finished."""
    rewriting = "1" in (info.get("aof_rewrite_in_progress"), info.get("aof_rewrite_scheduled"))
    return info.get("aof_base_size") == "0" and (rewriting or info.get("aof_last_bgrewrite_status") == "err")


def _misconfigured(kind: Literal["durability", "eviction"], harm: str, *settings: str) -> Danger:
    fix = " and ".join(f"`{setting}`" for setting in settings)
    return Danger(kind, f"this Redis would {harm}: set {fix} in its configuration")
