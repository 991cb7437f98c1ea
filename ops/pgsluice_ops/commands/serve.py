"""`pgsluice serve`: runs the service."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from pgsluice_ops.commands.options import on_target
from pgsluice_ops.errors import CommandError, explained

if TYPE_CHECKING:
    from pgsluice_ops.target import Target


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


@on_target
async def serve(
    target: "Target",
    until_empty: Annotated[
        bool,
        typer.Option("--until-empty", help="Exit when the queue is drained, or only held writes remain."),
    ] = False,
    adopt_queue: Annotated[
        bool, typer.Option("--adopt-queue", help="Take over a Redis queue that fed another database.")
    ] = False,
    metrics_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            envvar="PGSLUICE_METRICS_ADDRESS",
            help="For /metrics, /livez and /readyz; off for none.",
            show_default="127.0.0.1:9737",
        ),
    ] = None,
    log_level: Annotated[
        LogLevel,
        typer.Option(
            metavar="LEVEL",
            envvar="PGSLUICE_LOG_LEVEL",
            case_sensitive=False,
            help="debug, info, warning or error.",
        ),
    ] = LogLevel.INFO,
    log_format: Annotated[
        LogFormat,
        typer.Option(metavar="FORMAT", envvar="PGSLUICE_LOG_FORMAT", case_sensitive=False, help="text or json."),
    ] = LogFormat.TEXT,
) -> None:
    """Run the service. A second one stands by."""
    import gc
    import logging

    from pgsluice_ops.serving import run_service
    from pgsluice_ops.telemetry.logs import configure_logs

    configure_logs(log_level, log_format == LogFormat.JSON)
    # A batch is tens of thousands of short-lived tuples. By default, collecting them takes a third of the time.
    gc.freeze()
    gc.set_threshold(200_000)
    try:
        with explained():
            await run_service(target, metrics_address, until_empty, adopt_queue)
    except CommandError as error:
        logging.getLogger("pgsluice").error("%s", error)
        raise typer.Exit(error.code) from None
