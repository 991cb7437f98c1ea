"""`pgsluice config`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pgsluice_ops.commands.options import AsJson, Reason, Yes, on_target
from pgsluice_ops.terminal import say, say_json, warn
from pgsluice_ops.text import moment

if TYPE_CHECKING:
    from pgsluice_ops.target import Target

app = typer.Typer(no_args_is_help=True, help="Show, audit, undo, export or import the configuration.")


@app.command()
@on_target
async def show(target: "Target", as_json: AsJson = False) -> None:
    """Show the settings in force."""
    from msgspec.structs import asdict

    from pgsluice_ops.config.change import read_settings
    from pgsluice_ops.config.presets import described

    version, settings = await read_settings(target)
    if as_json:
        say_json({"version": version} | asdict(settings))
    else:
        lines = {"version": str(version or "0 (the defaults)")} | described(settings)
        say(*(f"{key:<{max(map(len, lines))}}  {value}" for key, value in lines.items()))


@app.command()
@on_target
async def history(
    target: "Target",
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the latest N.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, when, from where and why. The latest is last."""
    from pgsluice_ops.config.trail import read_trail

    async with target.reading() as (connection, installed):
        records = (await read_trail(target, connection) if installed else [])[-(limit or 0) :]
    if as_json:
        say_json(records)
        return
    if not records:
        say("Nothing has been changed: the defaults, version 0, are in force.")
    for record in records:
        who = f"{record.changed_by}@{record.host}, as {record.database_user}"
        details = [f"{moment(record.changed_at)}  {who}", *record.changes]
        details += [f"reason: {record.reason}"] if record.reason else []
        say(f"{record.version:<4} {record.action}", *(f"     {line}" for line in details))


@app.command()
@on_target
async def rollback(
    target: "Target",
    version: Annotated[
        int | None, typer.Argument(min=0, metavar="VERSION", help="From `config history`; 0 is the defaults.")
    ] = None,
    yes: Yes = False,
    reason: Reason = None,
) -> None:
    """Undo the last change, or return to a version. Pauses stay as they are, and it asks before an alias goes."""
    from pgsluice_ops.config.change import announce
    from pgsluice_ops.config.trail import roll_back

    async with target.changing() as connection:
        restored, change = await roll_back(target, connection, version, yes, reason)
        say(f"Returning to the settings of version {restored}.")
        await announce(target, connection, *change)


@app.command()
@on_target
async def export(
    target: "Target",
    path: Annotated[Path | None, typer.Argument(metavar="PATH", help="Write this file instead.")] = None,
) -> None:
    """Print the settings as TOML, without the pauses."""
    from pgsluice_ops.config.change import read_settings
    from pgsluice_ops.config.file import to_toml, write_file

    version, settings = await read_settings(target)
    if path is None:
        typer.echo(to_toml(settings), nl=False)
    else:
        write_file(path, to_toml(settings))
        say(f"Wrote version {version} to {path}.")


@app.command("import")
@on_target
async def import_file(
    target: "Target",
    path: Annotated[Path, typer.Argument(metavar="PATH", help="TOML, as `config export` prints it.")],
    yes: Yes = False,
    reason: Reason = None,
) -> None:
    """Replace the settings with a file's. Pauses stay as they are, and it asks before an alias goes."""
    from pgsluice_ops.config.change import apply
    from pgsluice_ops.config.file import read_file
    from pgsluice_ops.config.presets import CUSTOM, with_pauses_of

    settings, named = read_file(path)
    if named not in (None, CUSTOM, settings.preset):
        warn(f"the file's values are not those of the preset {named}, and they win: remove them to get the preset")
    await apply(target, lambda present: with_pauses_of(settings, present), f"config import {path.name!a}", reason, yes)
