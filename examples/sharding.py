"""Several databases: one installation for each, on one Redis Cluster."""

from zlib import crc32

from pgsluice import Producer

shards = [Producer(name=f"shard_{number}") for number in range(2)]


def shard_of(account: str) -> Producer:
    return shards[crc32(account.encode()) % len(shards)]  # Python's hash() differs between processes.


def record_usage(account: str, size: int) -> None:
    shard_of(account).increment("usage", {"bytes": size}, where={"account": account}, create=True)
