"""`pgsluice bench`: measure this host."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pgsluice_ops.commands.measuring import (
    DatabaseUrl,
    OwnServers,
    QueueUrl,
    as_json,
    one_line_errors,
    open_bench,
    own_urls,
)
from pgsluice_ops.errors import CommandError, ExitCode
from pgsluice_ops.terminal import report_error

if TYPE_CHECKING:
    from pgsluice_benchmarks.report import Report

SWEEP = "The sweep"


def bench(
    suite: Annotated[
        Literal["speed", "load", "tuning", "sweep"],
        typer.Argument(
            help="speed: beside what you would use instead. load: what the database spends on each write. "
            "tuning: the pool, latency and fairness. sweep: the rate at each size of the pool."
        ),
    ] = "speed",
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run just this workload. May be repeated.")
    ] = None,
    scale: Annotated[float, typer.Option(help="Multiplies every size: 0.1 gives a quick look.")] = 1,
    repeat: Annotated[
        int | None, typer.Option(min=1, help="Runs to take the median of. 3, or 1 for the longest workloads.")
    ] = None,
    queue: Annotated[
        Literal["redis", "postgres", "both"] | None,
        typer.Option(help="Redis, unless your own servers have none. `both` compares the two."),
    ] = None,
    peers: Annotated[
        Path | None, typer.Option(metavar="VENV", help="Also race DataYoga and FastStream, installed there.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the table as Markdown.")] = False,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save the JSON there.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a .png, .svg or .pdf.")] = None,
    database_url: DatabaseUrl = None,
    queue_url: QueueUrl = None,
    own_servers: OwnServers = False,
    max_workers: Annotated[
        int | None, typer.Option(min=1, help="The largest pool to try.", rich_help_panel=SWEEP)
    ] = None,
    producers: Annotated[
        int | None, typer.Option(min=1, max=64, help="Producer processes.", rich_help_panel=SWEEP)
    ] = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Store the knee as the row lane's maximum.", rich_help_panel=SWEEP)
    ] = False,
    name: Annotated[
        str,
        typer.Option(envvar="PGSLUICE_NAME", help="The installation that --apply changes.", rich_help_panel=SWEEP),
    ] = "pgsluice",
) -> None:
    """Measure pgsluice on private servers, or in a scratch schema on your own. Every result is checked."""
    from pgsluice.wire.names import installation_name
    from pgsluice_benchmarks.configuration import row_bounds
    from pgsluice_benchmarks.suites import Plan, cases_of, run_suite

    with one_line_errors():
        urls = own_urls(database_url, queue_url, own_servers)
        _refuse(not (math.isfinite(scale) and scale > 0), "--scale must be above 0, such as 0.1")
        _refuse(json and markdown, "choose --json or --markdown; --output FILE saves the JSON beside either")
        _refuse(suite != "sweep" and (apply or max_workers or producers), SWEEP_OPTIONS)
        _refuse(suite == "sweep" and only, "the sweep is one workload: leave out --only")
        _refuse(suite in ("tuning", "sweep") and queue == "both", f"run `bench {suite}` once for each queue")
        _refuse(apply and not urls, "a private server's knee is not yours: add --own-servers to --apply")
        if peers:
            _refuse(suite != "speed" or urls or queue == "postgres", PEERS_NEED)
            _refuse(not (peers / "bin/python").exists(), f"{peers} is not a virtual environment: {PEERS_HOW}")
        plan = Plan(suite, cases_of(suite, only or []), repeat, max_workers, producers)
        _check_files(output, plot)
        if apply and urls:
            row_bounds(urls.database, installation_name(name))  # Raises now, not after the sweep.
        queue = queue or ("postgres" if urls and not urls.redis else "redis")
        with open_bench(urls, queue, scale=scale, peers=peers) as opened:
            report = run_suite(opened, plan)
        _print(report, json=json, markdown=markdown)
        if apply and urls and report.knee:
            _apply(urls.database, name, report.knee)
        _save(report, output, plot)
    raise typer.Exit(ExitCode.INCOMPLETE if report.errors else 0)


SWEEP_OPTIONS = "--apply, --max-workers and --producers belong to `pgsluice bench sweep`"
PEERS_NEED = "the peers race only in `bench speed`, on private servers with Redis: leave out --peers"
PEERS_HOW = "create it, and install benchmarks/peers.txt there"


def _refuse(condition: object, message: str) -> None:
    if condition:
        raise CommandError(message)


def _check_files(output: Path | None, plot: Path | None) -> None:
    """Before the run, so that minutes of it are not lost to a wrong name."""
    for path in filter(None, [output, plot]):
        writable = path.parent.is_dir() and os.access(path.parent, os.W_OK) and not path.is_dir()
        _refuse(not writable, f"cannot write {path}: name a file in a folder that exists")
    if plot:
        try:
            from pgsluice_benchmarks.plot import check_format
        except ModuleNotFoundError:
            raise CommandError("--plot needs matplotlib: install pgsluice's `plot` extra") from None
        check_format(plot)


def _print(report: "Report", *, json: bool, markdown: bool) -> None:
    from pgsluice_benchmarks import report as text
    from pgsluice_benchmarks.terminal import print_table

    if json:
        typer.echo(as_json(report))
    else:
        if (rows := text.table(report)) and markdown:
            typer.echo(text.markdown(rows))
        elif rows:
            print_table(rows)
        typer.echo("\n".join(["", *text.notes(report)]))
    for workload, error in report.errors.items():
        report_error(f"{workload}: {error}")


def _save(report: "Report", output: Path | None, plot: Path | None) -> None:
    if output:
        output.write_text(as_json(report) + "\n", encoding="utf-8")
    if plot:
        from pgsluice_benchmarks.plot import draw

        draw(report, plot)


def _apply(database_url: str, name: str, knee: int) -> None:
    from pgsluice_benchmarks.configuration import store_knee

    version, before, after = store_knee(database_url, name, knee)
    bounds = f"{after.row.min} to {after.row.max} workers"
    if after == before:
        typer.echo(f"The row lane already has {bounds}.", err=True)
    else:
        was = f"{before.row.min} to {before.row.max}"
        typer.echo(f"The row lane now has {bounds}, not {was}: configuration version {version}.", err=True)
