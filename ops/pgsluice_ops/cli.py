"""The `pgsluice` command. Each subcommand is a module in `commands`, registered here."""

import typer

from pgsluice_ops.commands import bench, demo, dev, fit, serve, status

# Typer's own tracebacks can show local variables, and a URL among them may hold a password.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def pgsluice() -> None:
    """A self-tuning batched write service for PostgreSQL."""


app.command()(demo.demo)
app.command()(dev.dev)
app.command()(serve.serve)
app.command()(status.status)
app.command()(bench.bench)
app.command()(fit.fit)


def main() -> None:
    app(prog_name="pgsluice")
