"""What a private PostgreSQL server has spent so far, in all of its processes."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pgsluice_benchmarks.errors import Skipped
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_benchmarks.servers import Servers

_COUNTERS = """select pg_backend_pid(), (pg_current_wal_insert_lsn() - '0/0')::int8,
                   pg_snapshot_xmax(pg_current_snapshot())::text::int8"""


class Usage(NamedTuple):
    cpu_seconds: float
    wal_bytes: float
    commits: float
    """Only transactions that wrote something are counted."""

    def since(self, earlier: "Usage", writes: int) -> "Usage":
        """For each write."""
        return Usage(*((now - then) / writes for now, then in zip(self, earlier, strict=True)))


def require_usage(servers: Servers) -> None:
    if not (servers.private and Path("/proc/self/schedstat").exists()):
        raise Skipped("the database's CPU time can be read only for a private server, on Linux")


def usage_of(scratch: Scratch) -> Usage:
    backend, wal_bytes, commits = scratch.row(_COUNTERS)
    return Usage(_cpu_seconds(postmaster=int(_stat(backend)[1])), wal_bytes, commits)


def _cpu_seconds(postmaster: int) -> float:
    """The kernel adds the time of a child that has exited to its parent's account."""
    children_user_ticks, children_system_ticks = _stat(postmaster)[13:15]
    seconds = (int(children_user_ticks) + int(children_system_ticks)) / os.sysconf("SC_CLK_TCK")
    for pid in [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit()]:
        with suppress(FileNotFoundError, ProcessLookupError):
            if postmaster in (pid, int(_stat(pid)[1])):
                seconds += int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
    return seconds


def _stat(pid: int) -> list[str]:
    """The fields after the program's name. The second is the parent's id."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
