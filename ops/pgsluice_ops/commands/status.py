"""`pgsluice status`."""

import os

import typer


def status(json: bool = False) -> None:
    """Show whether the service runs."""
    import anyio
    import msgspec

    from pgsluice_coordinator.installation import Installation
    from pgsluice_coordinator.lease import running_processes
    from pgsluice_writer.ledger.schema import installed_version

    installation = Installation.of(
        os.environ.get("PGSLUICE_DATABASE_URL"), os.environ.get("PGSLUICE_QUEUE_URL")
    )

    async def look() -> dict[str, object]:
        async with await installation.connect() as connection:
            installed = await installed_version(connection, installation.name)
            processes = await running_processes(installation, connection) if installed else []
        leader = next((process for process in processes if process.leader), None)
        return {"running": leader is not None, "lanes": leader and leader.report.lanes}

    typer.echo(msgspec.json.encode(anyio.run(look)))
