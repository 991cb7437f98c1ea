"""`pgsluice fit`: is the queue inside the database enough?"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
from pgsluice_ops.errors import CommandError

if TYPE_CHECKING:
    from pgsluice_benchmarks.fit.slo import Slo
    from pgsluice_benchmarks.fit.verdict import Evidence, Judgement
    from pgsluice_benchmarks.hardware import Hardware

SLO = "The SLO"


def fit(
    file: Annotated[Path | None, typer.Argument(help="The SLO, as TOML. Flags override it.")] = None,
    writes_per_second: Annotated[
        float | None, typer.Option(help="Sustained single writes.", rich_help_panel=SLO)
    ] = None,
    p99_ms: Annotated[float | None, typer.Option(help="From call to commit.", rich_help_panel=SLO)] = None,
    headroom_percent: Annotated[
        float | None, typer.Option(help="The SLO must also hold at this much more load.", rich_help_panel=SLO)
    ] = None,
    query_slowdown_percent: Annotated[
        float | None, typer.Option(help="How much longer your queries may take.", rich_help_panel=SLO)
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long each load lasts.")] = 30,
    producers: Annotated[
        int | None, typer.Option(min=1, max=256, help="Producer processes. One for each 500 writes a second.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    database_url: DatabaseUrl = None,
    queue_url: QueueUrl = None,
    own_servers: OwnServers = False,
) -> None:
    """Run your SLO's load on the PostgreSQL queue, and on Redis if there is one, and give a verdict."""
    from pgsluice_benchmarks.fit.slo import KEYS, read_slo
    from pgsluice_benchmarks.fit.trial import gather_evidence
    from pgsluice_benchmarks.fit.verdict import Evidence, judge
    from pgsluice_benchmarks.hardware import describe

    if not (math.isfinite(seconds) and seconds > 0):
        raise CommandError("--seconds must be above 0")
    flags = (writes_per_second, p99_ms, headroom_percent, query_slowdown_percent)
    with one_line_errors():
        slo = read_slo(file, dict(zip(KEYS, flags, strict=True)))
        urls = own_urls(database_url, queue_url, own_servers)
        evidence, hardware = Evidence((), seconds, own_servers=bool(urls)), None
        if slo.writes_per_second:
            with open_bench(urls, "postgres" if urls and not urls.redis else "both") as opened:
                hardware = describe(opened.servers)
                evidence = gather_evidence(opened, slo, seconds, producers)
    judgement = judge(slo, evidence)
    if json:
        typer.echo(as_json({**vars(judgement), "slo": slo, "evidence": evidence, "hardware": hardware}))
    else:
        _print(slo, evidence, hardware, judgement)


def _print(slo: "Slo", evidence: "Evidence", hardware: "Hardware | None", judgement: "Judgement") -> None:
    from pgsluice_benchmarks.fit.report import crash_notes, evidence_table
    from pgsluice_benchmarks.terminal import print_table

    if evidence.trials:
        print_table(evidence_table(slo, evidence))
        typer.echo("\n".join(["", *crash_notes(evidence), str(hardware), ""]))
    typer.echo("\n".join(["Not proven:", *(f"- {item}" for item in judgement.not_proven), ""]))
    typer.secho(judgement.verdict, bold=True)
    typer.echo("\n".join(judgement.reasons))
