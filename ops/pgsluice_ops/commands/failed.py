"""`pgsluice failed`."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pgsluice_ops.commands.options import AsJson, Reason, Yes, on_target
from pgsluice_ops.errors import CommandError
from pgsluice_ops.terminal import say, say_json
from pgsluice_ops.text import counted

if TYPE_CHECKING:
    from pgsluice_ops.failed.selection import Selection
    from pgsluice_ops.target import Target
    from pgsluice_writer.api.retrying import Mode

app = typer.Typer(no_args_is_help=True, help="List, show, retry or discard failed writes.")

DEFAULT_LINES = 20

Everything = Annotated[bool, typer.Option("--all", help="Every failed write.")]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="At most N.", show_default="20, or all as JSON")]


def _filter(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Filters")


def _correction(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Corrections, each of which may be repeated")


def _filters(
    *,
    ids: Annotated[list[str] | None, typer.Argument(metavar="ID", help="Or a range, such as 10-20.")] = None,
    group: Annotated[str | None, _filter("CODE", "A group of `failed list`.")] = None,
    destination: Annotated[str | None, _filter("NAME", "A table or function.")] = None,
    operation: Annotated[str | None, _filter("NAME", "Such as update, increment or transaction.")] = None,
    column: Annotated[list[str] | None, _filter("NAME", "A column that they name.")] = None,
    sqlstate: Annotated[str | None, _filter("CODE", "Such as 23505, or the class 23.")] = None,
    application: Annotated[str | None, _filter("NAME", "The application that sent them.")] = None,
    tag: Annotated[list[str] | None, _filter("KEY=VALUE", "A tag that they have.")] = None,
    since: Annotated[str | None, _filter("TIME", "An age such as 15m, or a UTC time.")] = None,
    until: Annotated[str | None, _filter("TIME", "Failed before this.")] = None,
) -> None:
    """Its signature has an option for each field of a Selection."""


def _choosing(command: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    """The filters take the place of the command's second parameter, which is a Selection."""
    filters = inspect.signature(_filters).parameters

    async def run(target: "Target", **arguments: Any) -> None:
        from pgsluice_ops.failed.selection import Selection

        given = {name: value for name in filters if (value := arguments.pop(name)) not in (None, [])}
        await command(target, Selection(**given), **arguments)

    target, _, *own = inspect.signature(command).parameters.values()
    run.__signature__ = inspect.Signature([target, *own, *filters.values()])  # type: ignore[attr-defined]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run


@app.command("list")
@on_target
@_choosing
async def list_failed(
    target: "Target",
    selection: "Selection",
    each: Annotated[bool, typer.Option("--each", help="One line a write, instead of groups.")] = False,
    limit: Limit = None,
    as_json: AsJson = False,
) -> None:
    """List failed writes, grouped by cause."""
    from pgsluice_ops.failed import listing

    shown = limit or DEFAULT_LINES
    async with target.reading() as (connection, installed):
        groups, writes = [], []
        if installed:
            where = await selection.condition(target, connection)
            groups = await listing.groups(target, connection, where, selection.options)
            writes = await listing.writes(target, connection, where, limit if as_json else shown) if each else []
    total = sum(group.writes for group in groups)
    if as_json:
        say_json(writes if each else groups[:limit])
    elif not total:
        say("No failed write matches." if selection.options or selection.group else "There are no failed writes.")
    elif each:
        say(*map(listing.write_line, writes), f"The latest {len(writes):,} of {counted(total, 'write')}.")
    else:
        ending = f"{counted(total, 'write')} in all. Next: `pgsluice failed show ID`."
        say(*listing.group_lines(groups, shown, with_filters=True), ending)


@app.command()
@on_target
@_choosing
async def show(
    target: "Target", selection: "Selection", everything: Everything = False, as_json: AsJson = False
) -> None:
    """Show failed writes in full, with their values."""
    from pgsluice_ops.failed import listing
    from pgsluice_ops.failed.selection import among

    selection.require(everything)
    async with target.reading() as (connection, installed):
        if selection.ids and not installed:
            raise CommandError(f"no service has run here as {target.name}, so nothing has failed: check --name")
        chosen = await selection.fixed(target, connection) if installed else []
        if writes := await listing.writes(target, connection, among(chosen), None) if chosen else []:
            await listing.add_details(target, connection, writes)
    if as_json:
        say_json(writes)
        return
    lines = [line for write in writes for line in ["", *listing.write_in_full(write)]]
    say(*lines[1:] or ["No failed write matches."])


@app.command()
@on_target
@_choosing
async def retry(
    target: "Target",
    selection: "Selection",
    everything: Everything = False,
    renames: Annotated[list[str] | None, _correction("--rename", "OLD=NEW", "Rename a column.")] = None,
    drops: Annotated[list[str] | None, _correction("--drop", "COLUMN", "Leave a column out.")] = None,
    values: Annotated[list[str] | None, _correction("--set", "COLUMN=VALUE", "Replace or add a value.")] = None,
    tables: Annotated[list[str] | None, _correction("--table", "OLD=NEW", "Write another table.")] = None,
    counters: Annotated[
        bool, typer.Option("--counters", help="Apply those that only add or take an extreme, even to a changed row.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Apply even those that undo a later change.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Try them on the real tables, and roll back.")] = False,
    yes: Yes = False,
    reason: Reason = None,
) -> None:
    """Apply failed writes again, in order. One whose row has changed or gone since is kept back."""
    from pgsluice_ops.failed.actions import corrections_of, retry_writes

    corrections = corrections_of(renames or [], drops or [], values or [], tables or [])
    selection.require(everything)
    mode: Mode = "overwrite" if overwrite else "counters" if counters else "safe"
    await retry_writes(target, selection, corrections, mode=mode, dry_run=dry_run, yes=yes, reason=reason)


@app.command()
@on_target
@_choosing
async def discard(
    target: "Target", selection: "Selection", everything: Everything = False, yes: Yes = False, reason: Reason = None
) -> None:
    """Delete failed writes for good."""
    from pgsluice_ops.failed.actions import discard_writes

    selection.require(everything)
    await discard_writes(target, selection, yes, reason)


@app.command()
@on_target
async def overwritten(target: "Target", limit: Limit = None, as_json: AsJson = False) -> None:
    """Show what rows held before `retry --overwrite` changed them."""
    from pgsluice_ops.failed import listing

    async with target.reading() as (connection, installed):
        most = limit if as_json else limit or DEFAULT_LINES
        rows = await listing.overwritten(target, connection, most) if installed else []
    if as_json:
        say_json(rows)
    else:
        say(*map(listing.overwritten_line, rows) if rows else ["No retry has overwritten a row lately."])
