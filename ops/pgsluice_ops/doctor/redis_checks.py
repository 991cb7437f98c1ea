"""Whether Redis can be trusted with writes that exist nowhere else."""

from collections.abc import Iterator

from pgsluice.queues.deadline import Deadline
from pgsluice.queues.redis.address import RedisAddress
from pgsluice.queues.redis.connection import RedisConnection, RedisFailure
from pgsluice.queues.redis.dangers import Danger, dangers, too_old
from pgsluice.queues.redis.replicas import Info
from pgsluice.queues.runtime import Asyncio
from pgsluice_ops.doctor.finding import Finding
from pgsluice_ops.target import answering
from pgsluice_ops.text import byte_size
from pgsluice_writer.errors import Cause, Setback

# Of maxmemory. Beyond it, the next burst is likely to be refused.
FULL_SHARE = 0.9


async def check_redis(address: RedisAddress, name: str) -> list[Finding]:
    redis, deadline = RedisConnection(address, name), Deadline(Asyncio())
    try:
        async with answering(f"Redis at {address}", Cause.QUEUE):
            await redis.open(deadline)
            fsync = await redis.setting(deadline, "appendfsync")
            skips_syncs = await redis.setting(deadline, "no-appendfsync-on-rewrite") == "yes"
            [run_with_file] = await redis.execute(deadline, ("HGET", redis.prefix + "queue", "durable_run"))
    except RedisFailure as error:
        raise Setback(Cause.QUEUE, f"Redis failed: {error}") from None
    finally:
        redis.close()
    had_file = run_with_file == redis.info.get("run_id", "").encode()
    return list(judge_redis(address, redis.info, fsync, skips_syncs, had_file))


def judge_redis(
    address: RedisAddress, info: Info, fsync: str | None, skips_syncs: bool, had_file: bool
) -> Iterator[Finding]:
    if problem := too_old(info):
        yield Finding("redis", "problem", problem)
        return
    yield Finding("redis", "ok", f"Redis {info['redis_version']} at {address}")
    found = {danger.kind: danger for danger in dangers(info, fsync, had_file)}
    yield _danger("persistence", address, found.get("durability")) or _persistence(info, fsync, skips_syncs)
    yield _danger("eviction", address, found.get("eviction")) or _eviction(info)
    if not int(info.get("maxmemory", 0)):
        text = (
            "Redis has no maxmemory, so it may be killed instead of refusing writes: set it to half the host's memory"
        )
        yield Finding("memory", "warning", text)
    replicas = int(info.get("connected_slaves", 0))
    if replicas < address.replicas:
        text = f"the URL asks for {address.replicas}, and Redis has {replicas}: attach more, or lower ?replicas="
        yield Finding("replicas", "problem", text)


def _persistence(info: Info, fsync: str | None, skips_syncs: bool) -> Finding:
    if info.get("aof_last_write_status", "ok") != "ok":
        return Finding("persistence", "problem", "Redis cannot write its append-only file: free space on its disk")
    if fsync is None:
        text = "this user may not read `appendfsync`: to check it, run this once with an administrator's queue URL"
        return Finding("persistence", "note", text)
    if fsync != "always":
        text = f"appendfsync is {fsync}, so even a killed Redis may lose accepted writes: set `appendfsync always`"
        return Finding("persistence", "warning", text)
    if skips_syncs:
        text = "nothing is synced while Redis saves or rewrites its file: set `no-appendfsync-on-rewrite no`"
        return Finding("persistence", "warning", text)
    return Finding("persistence", "ok", "every write is synced to the append-only file")


def _eviction(info: Info) -> Finding:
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


def _danger(check: str, address: RedisAddress, danger: Danger | None) -> Finding | None:
    """What producers refuse is a problem, unless the URL has waived it."""
    if danger is None:
        return None
    if danger.kind in address.unchecked:
        return Finding(check, "warning", danger.text)
    return Finding(check, "problem", str(danger))
