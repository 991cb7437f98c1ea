"""`pgsluice dev`: a local stack that keeps its data."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from pgsluice_ops.commands.options import InstallationName
from pgsluice_ops.errors import CommandError, ExitCode, explained


def dev(
    folder: Annotated[Path, typer.Option(help="Where the servers keep their data.")] = Path(".pgsluice"),
    name: InstallationName = "pgsluice",
    metrics_address: Annotated[
        str, typer.Option(envvar="PGSLUICE_METRICS_ADDRESS", help="host:port for metrics and probes, or off.")
    ] = "off",
) -> None:
    """Run a private PostgreSQL, a private Redis and the service until Ctrl-C. The data is kept."""
    from pgsluice.wire.names import installation_name
    from pgsluice_ops.servers import ServerError, private_servers
    from pgsluice_ops.servers.service import running_service

    with explained():
        name = installation_name(name)
    try:
        _create(folder)
        with (
            private_servers(folder) as urls,
            running_service(urls, name=name, metrics_address=metrics_address) as service,
        ):
            variables = urls.variables | {"PGSLUICE_NAME": name}
            exports = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in variables.items())
            (folder / "env").write_text(exports)
            typer.echo(exports, nl=False)
            typer.echo(f"# Or: source {shlex.quote(str(folder.resolve() / 'env'))}\n# Ctrl-C stops everything.")
            raise typer.Exit(service.wait())
    except KeyboardInterrupt:
        typer.echo(f"# Stopped. The data stays in {folder}.")
    except ServerError as error:
        raise CommandError(str(error), ExitCode.SERVER) from None
    except OSError as error:
        raise CommandError(f"{error}; choose a writable folder with --folder") from None


def _create(folder: Path) -> None:
    if not folder.exists():
        folder.mkdir(mode=0o700, parents=True)
        (folder / ".gitignore").write_text("*\n")
