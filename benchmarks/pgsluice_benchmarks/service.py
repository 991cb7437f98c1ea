"""`pgsluice serve` on a scratch installation, watched from outside."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from pgsluice_benchmarks.errors import BenchError, Skipped
from pgsluice_benchmarks.scratch import Address, Scratch
from pgsluice_benchmarks.waiting import when_flushed

# Start-up takes under a second. This allows for a crowded host.
START_SECONDS = 60
# A service that is told to stop finishes its batches, which are sized to take half a second.
STOP_SECONDS = 10
POLL_SECONDS = 0.005


class Service:
    def __init__(self, scratch: Scratch, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self._scratch, self._process, self._log = scratch, process, log
        self.connected_at = self._wait_for_first_connection()

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            self._log.seek(0)
            last_words = " ".join(self._log.read().decode(errors="replace").strip().splitlines()[-3:])
            raise BenchError(f"the service exited with {self._process.returncode}: {last_words}")

    def wait_until_serving(self) -> None:
        """Return once a write of its own has gone all the way through."""
        table = f"{self._scratch.schema}.ready"
        self._scratch.connection.execute(f"create table if not exists {table} (n integer)")
        with self._scratch.address.producer() as db:
            db.insert(table, {"n": 1})
            when_flushed(db, self.check_alive)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def peak_memory_mib(self) -> float:
        [kib] = re.findall(r"VmHWM:\s*(\d+)", self._kernel_file("status"))
        return int(kib) / 1024

    def cpu_seconds(self) -> float:
        user_ticks, system_ticks = self._kernel_file("stat").rpartition(")")[2].split()[11:13]
        return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")

    def _kernel_file(self, name: str) -> str:
        return Path("/proc", str(self._process.pid), name).read_text()

    def _wait_for_first_connection(self) -> float:
        """When Python had started and imported everything, and the service's own work began."""
        query = f"select extract(epoch from clock_timestamp() - min(backend_start)) {sessions(self._scratch)}"
        deadline = time.monotonic() + START_SECONDS
        while True:
            asked_at = time.monotonic()
            (age_seconds,) = self._scratch.row(query)
            if age_seconds is not None:
                return asked_at - float(age_seconds)
            self.check_alive()
            if asked_at > deadline:
                raise BenchError(f"the service did not connect in {START_SECONDS} s: run `pgsluice doctor`")
            time.sleep(POLL_SECONDS)


@contextmanager
def running_service(scratch: Scratch) -> Iterator[Service]:
    command = [*scratch.servers.command, "serve"]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, env=_environment(scratch.address), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            yield Service(scratch, process, log)
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def sessions(scratch: Scratch) -> str:
    """The end of a query for the service's connections."""
    return f"from pg_stat_activity where strpos(application_name, '{scratch.address.name}') > 0"


def require_process_figures() -> None:
    if not Path("/proc/self/status").exists():
        raise Skipped("a process's memory and CPU time are read from Linux's /proc")


def _environment(address: Address) -> dict[str, str]:
    # The user's own variables describe their real installation.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PGSLUICE_")}
    named_url = f"{address.database_url}{'&' if '?' in address.database_url else '?'}application_name={address.name}"
    return inherited | {
        "PGSLUICE_DATABASE_URL": named_url,
        "PGSLUICE_QUEUE_URL": named_url if address.queue_url == address.database_url else address.queue_url,
        "PGSLUICE_NAME": address.name,
        "PGSLUICE_METRICS_ADDRESS": "off",
    }
