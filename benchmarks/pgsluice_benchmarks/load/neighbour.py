"""Runs pgbench directly, while increments of the same rows arrive beside it."""

import math
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.errors import BenchError, Skipped
from pgsluice_benchmarks.figures import IN_ALL, Baseline, Reading, Target, percentile
from pgsluice_benchmarks.load.cost import sending
from pgsluice_benchmarks.load.undisturbed import until_undisturbed
from pgsluice_benchmarks.scratch import Address
from pgsluice_benchmarks.servers import Queue, on_queue
from pgsluice_benchmarks.workloads.bank import Bank

INCREMENTS_PER_SECOND = 300
# The increments begin this much earlier, by when the service has looked their tables up.
WARM_UP_SECONDS = 1


class Application(NamedTuple):
    name: str
    clients: int
    seconds: int
    rate: int | None = None
    """In transactions a second. Without it the clients never pause, which is pgbench's default."""

    @property
    def work(self) -> str:
        pace = f"at {self.rate} a second" if self.rate else "flat out"
        return f"pgbench's {self.clients} clients {pace}, beside increments of their rows"


APPLICATIONS = [
    Application("beside-pgbench", clients=2, seconds=5),
    Application("beside-crowded-pgbench", clients=16, seconds=5),
    Application("beside-paced-pgbench", clients=2, seconds=15, rate=200),
]


class Experience(NamedTuple):
    """What the application's clients saw."""

    milliseconds: list[float]
    deadlocks: int


def beside_pgbench(application: Application, bench: Bench) -> Iterator[Reading]:
    direct, *_ = until_undisturbed(bench, partial(_run, bench, application, None))
    p99 = Baseline("beside direct increments", percentile(direct.milliseconds, 99))
    count = Baseline("beside direct increments", len(direct.milliseconds))
    for queue in bench.queues:
        work = on_queue(application.work, queue)
        runs = until_undisturbed(bench, partial(_run, bench, application, queue))
        seen, deadlocks = runs[0], sum(run.deadlocks for run in runs)
        yield Reading(f"{work}: p99", percentile(seen.milliseconds, 99), "ms", p99, Target(2, at_most=True))
        yield Reading(f"{work}: deadlocks", deadlocks, IN_ALL, target=Target(0, at_most=True))
        if not application.rate:
            yield Reading(f"{work}: transactions", len(seen.milliseconds), "in a run", count)


def _run(bench: Bench, application: Application, queue: Queue | None) -> Experience:
    if (pgbench := bench.servers.pgbench) is None:
        raise Skipped("pgbench runs only on private servers, and comes with PostgreSQL's own programs")
    seconds = math.ceil(bench.scaled_seconds(application.seconds))
    # The increments also go on a little longer than pgbench does, so that all of its transactions run beside them.
    workload = Bank(INCREMENTS_PER_SECOND * (seconds + 2 * WARM_UP_SECONDS))
    with sending(bench, workload, INCREMENTS_PER_SECOND, queue) as (scratch, team, _):
        team.begin(None)
        time.sleep(WARM_UP_SECONDS)
        seen = _run_pgbench(pgbench, scratch.address, application._replace(seconds=seconds))
        team.finish()
    return seen


def _run_pgbench(program: Path, address: Address, application: Application) -> Experience:
    options = ["--no-vacuum", "--protocol=prepared", "--log"]
    options += [f"--client={application.clients}", f"--time={application.seconds}"]
    options += [f"--rate={application.rate}"] if application.rate else []
    environment = os.environ | {"PGOPTIONS": f"-c search_path={address.schema}"}
    with tempfile.TemporaryDirectory() as folder:
        command = [str(program), *options, address.database_url]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise BenchError(f"pgbench failed: {done.stderr.strip()}")
        # A line's third field is the transaction's time in microseconds, or a word if a deadlock ended it.
        times = [line.split()[2] for log in Path(folder).iterdir() for line in log.read_text().splitlines()]
    milliseconds = [int(each) / 1000 for each in times if each.isdigit()]
    return Experience(milliseconds, deadlocks=len(times) - len(milliseconds))
