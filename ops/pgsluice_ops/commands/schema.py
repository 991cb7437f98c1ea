"""`pgsluice schema`."""

from typing import Annotated

import typer

from pgsluice_ops.commands.options import InstallationName
from pgsluice_ops.errors import CommandError, explained


def schema(
    installed: Annotated[
        int,
        typer.Option("--from", min=0, metavar="VERSION", help="The format that is installed; 0 for none."),
    ] = 0,
    name: InstallationName = "pgsluice",
) -> None:
    """Print the SQL that creates or migrates the service's tables."""
    from pgsluice.names import installation_name
    from pgsluice_writer.ledger.schema import VERSION, migration_sql

    if installed > VERSION:
        raise CommandError(f"this release knows formats up to {VERSION}: upgrade it, or lower --from")
    with explained():
        typer.echo(f"begin;\n\n{migration_sql(installation_name(name), installed)}\ncommit;")
