"""`pgsluice demo`."""

from typing import Annotated

import typer

from pgsluice_ops.errors import CommandError, ExitCode, explained


def demo(
    scale: Annotated[float, typer.Option(min=0.001, max=10, help="Multiplies the number of writes.")] = 1.0,
) -> None:
    """Send a shop's writes through private servers, check the tables, and compare with plain SQL."""
    from pgsluice_ops.demo.show import run
    from pgsluice_ops.servers import ServerError

    try:
        with explained():
            run(scale)
    except ServerError as error:
        raise CommandError(str(error), ExitCode.SERVER) from None
