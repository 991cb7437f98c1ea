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
    owner: Annotated[
        str | None, typer.Option(metavar="ROLE", help="The service's role, if another will run the SQL.")
    ] = None,
    name: InstallationName = "pgsluice",
) -> None:
    """Print the SQL that creates or migrates the service's tables."""
    from pgsluice.wire.names import check_identifier, installation_name, quote_identifier
    from pgsluice_writer.schema import VERSION, migration_sql

    if installed > VERSION:
        raise CommandError(f"this release knows formats up to {VERSION}: upgrade it, or lower --from")
    with explained():
        name, opening = installation_name(name), "begin;\n"
        if owner is not None:
            check_identifier(owner, "the role")
            role = quote_identifier(owner)
            opening += f"create schema if not exists {quote_identifier(name)} authorization {role};\n"
            opening += f"set local role {role};\n"
    typer.echo(f"{opening}\n{migration_sql(name, installed)}\ncommit;")
