"""`pgsluice explain`."""

from typing import TYPE_CHECKING, Annotated

import typer

from pgsluice_ops.commands.options import AsJson, on_target
from pgsluice_ops.terminal import say, say_json

if TYPE_CHECKING:
    from pgsluice_ops.target import Target


@on_target
async def explain(
    target: "Target",
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A table or function: name, or schema.name.")],
    as_json: AsJson = False,
) -> None:
    """Say how a table's writes have run, what they wait for, and which trigger, index or policy is why."""
    from pgsluice.wire.names import parse_destination
    from pgsluice_ops.explain.ask import explain_destination
    from pgsluice_ops.explain.operations import lines_of

    explanation = await explain_destination(target, parse_destination(table))
    if as_json:
        say_json(explanation)
    else:
        say(*lines_of(explanation))
