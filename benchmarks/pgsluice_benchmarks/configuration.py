"""Reads and changes an installation's settings, through the same audited history as `pgsluice bounds`."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
from msgspec.structs import replace

from pgsluice_benchmarks.errors import BadInput, BenchError
from pgsluice_benchmarks.scratch import Scratch
from pgsluice_coordinator.history import change_settings, current_settings
from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.lease import running_processes
from pgsluice_coordinator.settings import Bounds, Settings
from pgsluice_writer.connection import Connection
from pgsluice_writer.errors import Setback
from pgsluice_writer.schema import create_if_missing, installed_version

Result = TypeVar("Result")


def install(scratch: Scratch, workers: int | None = None) -> None:
    """Create the scratch installation's tables. `workers` fixes the size of the row lane's pool."""
    url, name = scratch.address.database_url, scratch.address.name
    _call(url, lambda connection: create_if_missing(connection, name))
    if workers:
        _change_row_bounds(url, name, lambda _: Bounds(workers, workers), None)


def row_bounds(database_url: str, name: str) -> Bounds:
    if not _call(database_url, lambda connection: installed_version(connection, name)):
        raise BadInput(f"this database has no installation {name!r}: run `pgsluice serve` once, or pass --name")
    _, settings = _call(database_url, lambda connection: current_settings(connection, name))
    return settings.row


def store_knee(database_url: str, name: str, knee: int) -> tuple[int, Settings, Settings]:
    """Returns the configuration's version, and the settings before and after."""
    reason = f"the rate levels off at {knee} workers"
    return _change_row_bounds(database_url, name, lambda row: Bounds(min(row.min, knee), knee), reason)


def row_workers(scratch: Scratch) -> int:
    """As `pgsluice status` has it, which can be half a second behind."""
    url = scratch.address.database_url
    installation = Installation.of(url, None, scratch.address.name)
    processes = _call(url, lambda connection: running_processes(installation, connection))
    return sum(process.report.lanes["row"].workers for process in processes if process.report.lanes)


def _change_row_bounds(
    database_url: str, name: str, change: Callable[[Bounds], Bounds], reason: str | None
) -> tuple[int, Settings, Settings]:
    def changed(settings: Settings) -> Settings:
        return replace(settings, row=change(settings.row))

    return _call(database_url, lambda connection: change_settings(connection, name, changed, "bench sweep", reason))


def _call(database_url: str, work: Callable[[Connection], Awaitable[Result]]) -> Result:
    async def run() -> Result:
        async with await Installation.of(database_url, None, "pgsluice").connect() as connection:
            return await work(connection)

    try:
        return anyio.run(run)
    except Setback as setback:
        raise BenchError(f"PostgreSQL: {setback.reason} (check the server, and its URL)") from None
