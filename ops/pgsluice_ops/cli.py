"""The `pgsluice` command. Each subcommand is a module in `commands`, registered here.

Those modules import their work only when it runs, so that one command does not pay for loading the others.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from pgsluice_ops.commands import (
    advise,
    alias,
    bench,
    config,
    demo,
    dev,
    doctor,
    explain,
    failed,
    fit,
    losses,
    pause,
    queue,
    scaling,
    schema,
    serve,
    status,
)
from pgsluice_ops.errors import CommandError
from pgsluice_ops.terminal import report_error


@contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        report_error(str(error))
        raise typer.Exit(error.code) from None
    except Exception as error:
        # The class of a usage error is Click's or Typer's own, depending on Typer's version.
        if not (hasattr(error, "format_message") and hasattr(error, "exit_code")):
            raise
        if not (message := " ".join(error.format_message().split())):
            raise  # With no arguments, the help has been printed instead.
        command = getattr(getattr(error, "ctx", None), "command_path", "pgsluice")
        report_error(f"{message.rstrip('.')}; see `{command} --help`")
        raise typer.Exit(error.exit_code) from None


class _Commands(TyperGroup):
    """Typer's own usage errors take a box, and would repeat a misplaced URL with its password."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _in_one_line():
            return super().invoke(ctx)


# Typer's own tracebacks can show local variables, and a URL among them may hold a password.
app = typer.Typer(cls=_Commands, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        from pgsluice import __version__

        typer.echo(f"pgsluice {__version__}")
        raise typer.Exit


@app.callback()
def pgsluice(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A self-tuning batched write service for PostgreSQL."""


app.command()(serve.serve)
app.command()(status.status)
app.command()(scaling.bounds)
app.command()(scaling.preset)
app.command()(pause.pause)
app.command()(pause.resume)
app.command()(pause.evict)
app.command()(alias.alias)
app.command()(explain.explain)
app.command()(advise.advise)
app.add_typer(queue.app, name="queue")
app.add_typer(config.app, name="config")
app.add_typer(failed.app, name="failed")
app.add_typer(losses.app, name="losses")
app.command()(doctor.doctor)
app.command()(schema.schema)
app.command()(demo.demo)
app.command()(dev.dev)
app.command()(bench.bench)
app.command()(fit.fit)


def main() -> None:
    app(prog_name="pgsluice")
