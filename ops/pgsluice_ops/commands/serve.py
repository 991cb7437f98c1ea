"""`pgsluice serve`: runs the service."""

import logging
import os
import signal

import typer


def serve(until_empty: bool = False, adopt_queue: bool = False) -> None:
    """Run the service."""
    import anyio

    from pgsluice_coordinator.installation import Installation
    from pgsluice_coordinator.service import Service

    logging.basicConfig(level=os.environ.get("PGSLUICE_LOG_LEVEL", "INFO"), format="%(asctime)s %(message)s")
    installation = Installation.of(
        os.environ.get("PGSLUICE_DATABASE_URL"), os.environ.get("PGSLUICE_QUEUE_URL")
    )

    async def run() -> bool:
        import asyncio

        service = Service(installation, None, until_empty, adopt_queue)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, service.stop)
        await service.run()
        return service.drained

    raise typer.Exit(0 if anyio.run(run) else 4)
