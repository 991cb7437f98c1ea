"""`pgsluice losses`."""

from typing import TYPE_CHECKING, Annotated

import typer

from pgsluice_ops.commands.options import AsJson, Reason, on_target
from pgsluice_ops.errors import CommandError
from pgsluice_ops.terminal import say, say_json

if TYPE_CHECKING:
    from pgsluice_ops.target import Target

app = typer.Typer(no_args_is_help=True, help="List or acknowledge the times that a server lost writes.")


@app.command("list")
@on_target
async def list_losses(
    target: "Target",
    everything: Annotated[bool, typer.Option("--all", help="Also those already acknowledged.")] = False,
    as_json: AsJson = False,
) -> None:
    """List each loss, with its period and the destinations known to be affected."""
    from pgsluice_ops.actions.losses import find_losses, loss_line

    async with target.reading() as (connection, installed):
        losses = await find_losses(target, connection, everything) if installed else []
    if as_json:
        say_json(losses)
    else:
        say(*map(loss_line, losses) if losses else ["No loss is waiting to be acknowledged."])


@app.command()
@on_target
async def acknowledge(
    target: "Target",
    ids: Annotated[list[int] | None, typer.Argument(metavar="ID", help="From `losses list`.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every recorded loss.")] = False,
    reason: Reason = None,
) -> None:
    """Say that a loss has been dealt with, which ends its alert."""
    from pgsluice_ops.actions.losses import acknowledge_losses

    if everything == bool(ids):
        raise CommandError("give either ids or --all")
    count = await acknowledge_losses(target, ids or None, reason)
    say(f"Acknowledged {count:,} {'loss' if count == 1 else 'losses'}.")
