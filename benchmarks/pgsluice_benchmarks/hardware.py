"""What a figure was measured on."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, cast

import redis

from pgsluice_benchmarks.errors import BadInput
from pgsluice_benchmarks.servers import ONE_REDIS, Servers


@dataclass(frozen=True)
class Hardware:
    processor: str
    cores: int
    memory_gib: int
    system: str
    software: str
    postgres: str
    redis: str | None
    private_servers: bool

    def __str__(self) -> str:
        place = "Private servers on this host" if self.private_servers else "Your own servers"
        servers = " and ".join(filter(None, [self.postgres, self.redis]))
        return (
            f"{self.cores} cores ({self.processor}), {self.memory_gib} GiB, {self.system}, {self.software}. "
            f"{place}: {servers}."
        )


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe(servers: Servers) -> Hardware:
    return Hardware(
        processor=_processor(),
        cores=usable_cores(),
        memory_gib=round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
        system=f"{platform.system()} {platform.machine()}",
        software=f"Python {platform.python_version()}, pgsluice {version('pgsluice')}",
        postgres=_postgres(servers),
        redis=_redis(servers) if servers.redis_url else None,
        private_servers=servers.private,
    )


def _processor() -> str:
    # On ARM, /proc/cpuinfo has only a part number, and lscpu knows its name.
    if shutil.which("lscpu"):
        listing = subprocess.run(["lscpu"], env=os.environ | {"LC_ALL": "C"}, capture_output=True, text=True)
        if model := re.search(r"Model name:\s*(.+)", listing.stdout):
            return model[1]
    return platform.processor() or platform.machine()


def _postgres(servers: Servers) -> str:
    with servers.connect() as connection:
        [(release, buffers, fsync, commit)] = connection.execute(
            "select split_part(current_setting('server_version'), ' ', 1), current_setting('shared_buffers'),"
            " current_setting('fsync'), current_setting('synchronous_commit')"
        )
    return f"PostgreSQL {release} (shared_buffers {buffers}, fsync {fsync}, synchronous_commit {commit})"


def _redis(servers: Servers) -> str:
    with servers.connect_to_redis() as client:
        info = cast(dict[str, Any], client.info())
        if info.get("cluster_enabled"):
            raise BadInput(ONE_REDIS)
        return f"Redis {info['redis_version']} ({_fsync(client) if info['aof_enabled'] else 'appendonly no'})"


def _fsync(client: redis.Redis) -> str:
    try:
        return f"appendfsync {client.config_get('appendfsync')['appendfsync']!s}"
    except redis.ResponseError:  # Managed services block CONFIG.
        return "appendonly yes"
