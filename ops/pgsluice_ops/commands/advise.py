"""`pgsluice advise`."""

from typing import TYPE_CHECKING, Annotated

import typer

from pgsluice_ops.commands.options import AsJson, on_target
from pgsluice_ops.terminal import say, say_json, warn

if TYPE_CHECKING:
    from pgsluice_ops.target import Target


@on_target
async def advise(
    target: "Target",
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many statements to judge.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Rank the database's own writes by their cost, and say how pgsluice would run each. It changes nothing."""
    from pgsluice_ops.explain.advice import advice_for, lines_of

    advice, some_are_hidden = await advice_for(target, limit)
    if some_are_hidden:
        warn("other roles' statements are hidden from this one: grant it pg_read_all_stats")
    if as_json:
        say_json(advice)
    else:
        say(*lines_of(advice))
