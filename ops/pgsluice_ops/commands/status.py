"""`pgsluice status`."""

from typing import TYPE_CHECKING, Annotated

import typer

from pgsluice_ops.commands.options import AsJson, on_target
from pgsluice_ops.terminal import console, say_json, show

if TYPE_CHECKING:
    from pgsluice_ops.target import Target

WATCH_SECONDS = 1.0
# What the screen needs besides its rows of destinations.
OTHER_LINES, MIN_ROWS = 16, 5


@on_target
async def status(
    target: "Target",
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
) -> None:
    """Show the workers, the backlog, and what is held and why."""
    import anyio

    if watch and not as_json and console().is_terminal:
        await _watch_in_place(target)
    await _print(target, as_json)
    while watch:
        await anyio.sleep(WATCH_SECONDS)
        if not as_json:
            typer.echo()
        await _print(target, as_json)


async def _print(target: "Target", as_json: bool) -> None:
    from pgsluice_ops.status.look import look

    if as_json:
        say_json(await look(target))
        return
    from pgsluice_ops.status.screen import screen

    output = console()
    show(screen(await look(target), _rows_that_fit(output.height) if output.is_terminal else None, output.width))


async def _watch_in_place(target: "Target") -> None:
    import anyio
    from rich.live import Live

    from pgsluice_ops.status.look import look
    from pgsluice_ops.status.screen import screen

    with Live(console=console(), auto_refresh=False) as live:
        while True:
            width, height = live.console.size
            live.update(screen(await look(target), _rows_that_fit(height), width, is_live=True), refresh=True)
            await anyio.sleep(WATCH_SECONDS)


def _rows_that_fit(height: int) -> int:
    return max(MIN_ROWS, height - OTHER_LINES)
