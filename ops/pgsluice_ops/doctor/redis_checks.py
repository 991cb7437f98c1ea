"""Whether Redis can be trusted with writes that exist nowhere else."""

from collections.abc import Iterator

from redis.exceptions import RedisError

from pgsluice.queues.redis.address import RedisAddress
from pgsluice.queues.redis.connection import Info, RedisConnection
from pgsluice.queues.redis.link import durability_problem, too_old
from pgsluice.queues.runtime import Asyncio
from pgsluice_ops.doctor.finding import Finding
from pgsluice_ops.target import ANSWER_SECONDS, answering
from pgsluice_ops.text import byte_size
from pgsluice_writer.errors import Cause

# Of maxmemory. Beyond it, the next burst is likely to be refused.
FULL_SHARE = 0.9


async def check_redis(address: RedisAddress, name: str) -> list[Finding]:
    redis = RedisConnection(address, name, Asyncio(), ANSWER_SECONDS)
    try:
        async with answering(f"Redis at {address}", Cause.QUEUE):
            await redis.open()
            try:
                [(_, fsync)] = await redis.execute(("CONFIG", "GET", "appendfsync"))
            except (RedisError, ValueError):  # Managed services block CONFIG, or answer it with nothing.
                fsync = b""
    finally:
        await redis.close()
    return list(judge_redis(address, redis.info, fsync.decode()))


def judge_redis(address: RedisAddress, info: Info, fsync: str) -> Iterator[Finding]:
    if problem := too_old(info):
        yield Finding("redis", "problem", problem)
        return
    yield Finding("redis", "ok", f"Redis {info['redis_version']} at {address}")
    yield _persistence(address, info, fsync)
    yield _eviction(address, info)
    replicas = int(info.get("connected_slaves", 0))
    if replicas < address.replicas:
        text = f"the URL asks for {address.replicas}, and Redis has {replicas}: attach more, or lower ?replicas="
        yield Finding("replicas", "problem", text)


def _persistence(address: RedisAddress, info: Info, fsync: str) -> Finding:
    if danger := _danger("persistence", address, info | {"maxmemory_policy": ""}):
        return danger
    if info.get("aof_last_write_status", "ok") != "ok":
        return Finding("persistence", "problem", "Redis cannot write its append-only file: free space on its disk")
    if fsync == "always":
        return Finding("persistence", "ok", "every write is synced to the append-only file")
    state = f"is {fsync}" if fsync else "cannot be read"
    text = f"appendfsync {state}, so a power cut may lose accepted writes: set `appendfsync always`"
    return Finding("persistence", "warning", text)


def _eviction(address: RedisAddress, info: Info) -> Finding:
    if danger := _danger("eviction", address, info | {"aof_enabled": "1"}):
        return danger
    policy, used, limit = (
        info.get("maxmemory_policy"),
        int(info.get("used_memory", 0)),
        int(info.get("maxmemory", 0)),
    )
    if limit and used > FULL_SHARE * limit:
        text = f"Redis uses {byte_size(used)} of its {byte_size(limit)}, and refuses writes when full: raise maxmemory"
        return Finding("eviction", "warning", text)
    if policy != "noeviction":
        text = f"the policy {policy} may evict what receipts need: set `maxmemory-policy noeviction`"
        return Finding("eviction", "warning", text)
    return Finding("eviction", "ok", "Redis evicts nothing")


def _danger(check: str, address: RedisAddress, info: Info) -> Finding | None:
    """The producers' own rule. It names one danger at a time, so callers hide the other from it."""
    if not (problem := durability_problem(info)):
        return None
    if address.check_durability:
        return Finding(check, "problem", problem)
    return Finding(check, "warning", problem.partition(" or, if")[0])
