"""Drain the same writes with each peer.

Every doubt goes their way: Redis does not sync, the clock starts only when they have read their first
entries, and it stops at the last commit, before they acknowledge it.
"""

import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.figures import Baseline
from pgsluice_benchmarks.peers import setups
from pgsluice_benchmarks.scratch import scratch_space
from pgsluice_benchmarks.waiting import when
from pgsluice_benchmarks.workloads.readings import Readings

# The share of pgsluice's backlog that each drains in a few seconds.
PEERS: dict[str, tuple[setups.Setup, float]] = {
    "FastStream": (setups.faststream, 0.5),
    "DataYoga": (setups.datayoga, 0.125),
}
# Several batches, or a peer could finish between two looks at it.
MIN_WRITES = 4000


def race(bench: Bench, environment: Path, workload: Readings) -> list[Baseline]:
    return [Baseline(name, _drain_rate(bench, environment, name, workload)) for name in PEERS]


def _drain_rate(bench: Bench, environment: Path, name: str, workload: Readings) -> float:
    setup, share = PEERS[name]
    workload = replace(workload, count=max(MIN_WRITES, round(workload.count * share)))
    bench.progress.doing(name)
    with (
        scratch_space(bench.servers, "redis") as scratch,
        tempfile.TemporaryDirectory(prefix="pgsluice-") as folder,
        bench.servers.redis_without_fsync(),
    ):
        workload.create(scratch)
        job = setups.Job(scratch, workload, f"{scratch.address.name}:peer", environment, Path(folder))
        seconds = _time(name, job, setup(job))
        workload.check(scratch)
    return workload.count / seconds


def _time(name: str, job: setups.Job, launch: setups.Launch) -> float:
    *_, last = job.workload.writes()
    last_write = f"select count(*) from {job.scratch.schema}.readings where id = {last['id']} and n = {last['n']}"
    job.scratch.settle()
    log = job.folder / "log"
    with (
        log.open("wb") as output,
        job.scratch.servers.connect_to_redis() as client,
        subprocess.Popen(launch.command, env=os.environ | launch.variables, stdout=output, stderr=output) as peer,
    ):

        def check_alive() -> None:
            if peer.poll():
                raise setups.peer_failure(name, log.read_bytes())

        def has_read() -> bool:
            return any(group["last-delivered-id"] != b"0-0" for group in client.xinfo_groups(job.stream))

        try:
            started_at = when(has_read, check_alive)
            return when(lambda: job.scratch.row(last_write)[0], check_alive) - started_at
        finally:
            peer.kill()
