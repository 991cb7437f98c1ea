"""`pgsluice demo`."""

from typing import Annotated

import typer


def demo(
    scale: Annotated[float, typer.Option(min=0.001, max=10, help="Multiplies the number of writes.")] = 1.0,
) -> None:
    """Send a shop's writes through private servers, check the tables, and compare with plain SQL."""
    from pgsluice import SluiceError
    from pgsluice_ops.demo.measure import DemoError
    from pgsluice_ops.demo.show import run
    from pgsluice_ops.servers import ServerError

    try:
        run(scale)
    except (DemoError, ServerError, SluiceError) as error:
        raise SystemExit(f"error: {error}") from None
