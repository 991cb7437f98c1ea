"""The flags that the operator's commands share, and how such a command is run."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer

from pgsluice_ops.errors import explained
from pgsluice_ops.text import printable

_PANEL = "Installation"

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Reason = Annotated[
    str | None,
    # Bytes that are not text could not be stored.
    typer.Option(metavar="TEXT", help="Why, for `config history`.", callback=lambda text: text and printable(text)),
]
DatabaseUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="PGSLUICE_DATABASE_URL", help="The database.", rich_help_panel=_PANEL),
]
QueueUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="PGSLUICE_QUEUE_URL",
        help="Redis, or the database for a queue inside it.",
        rich_help_panel=_PANEL,
    ),
]
InstallationName = Annotated[
    str,
    typer.Option(
        "--name",
        metavar="NAME",
        envvar="PGSLUICE_NAME",
        help="Its schema and key prefix.",
        rich_help_panel=_PANEL,
    ),
]


def on_target(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Make a command of a coroutine whose first parameter is a Target. Three flags take that one's place."""

    def run(
        *,
        database_url: DatabaseUrl = None,
        queue_url: QueueUrl = None,
        name: InstallationName = "pgsluice",
        **arguments: Any,
    ) -> None:
        import anyio

        from pgsluice_ops.target import Target

        with explained():
            target = Target.named(database_url, queue_url, name)
            anyio.run(lambda: command(target, **arguments))

    _, *own = inspect.signature(command).parameters.values()
    *shared, _ = inspect.signature(run).parameters.values()
    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run
