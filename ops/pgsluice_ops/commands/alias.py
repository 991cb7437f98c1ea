"""`pgsluice alias`."""

from typing import TYPE_CHECKING, Annotated

import typer

from pgsluice_ops.commands.options import Reason, Yes, on_target

if TYPE_CHECKING:
    from pgsluice_ops.target import Target


@on_target
async def alias(
    target: "Target",
    table: Annotated[str, typer.Argument(metavar="TABLE", help="Its name, or schema.name, before the change.")],
    columns: Annotated[
        list[str] | None, typer.Option("--column", metavar="OLD=NEW", help="A renamed column. May be repeated.")
    ] = None,
    drops: Annotated[
        list[str] | None, typer.Option("--drop", metavar="COLUMN", help="A dropped column. May be repeated.")
    ] = None,
    new_name: Annotated[str | None, typer.Option("--table", metavar="NEW", help="The table's new name.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the aliases given, or all of the table's.")] = False,
    yes: Yes = False,
    reason: Reason = None,
) -> None:
    """Let queued and later writes go on through a rename, or without a dropped column.

    An alias counts only where the name that a write uses is missing, so declare it before the migration.
    """
    from pgsluice.wire.names import parse_destination
    from pgsluice_ops.actions.alias import change_alias, parse_alias

    await change_alias(
        target, parse_destination(table), parse_alias(new_name, columns or [], drops or []), remove, yes, reason
    )
