"""`pgsluice doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

from pgsluice_ops.commands.options import AsJson, on_target
from pgsluice_ops.errors import ExitCode
from pgsluice_ops.terminal import say_json, show, styled, table

if TYPE_CHECKING:
    from pgsluice_ops.target import Target

_COLOURS = {"ok": "green", "note": "cyan", "warning": "yellow", "problem": "red"}


@on_target
async def doctor(
    target: "Target",
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 for a warning too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check the servers and the service, and name the fix for each finding. It exits with 1 if there is a problem."""
    from pgsluice_ops.doctor.examine import examine

    findings = await examine(target)
    if as_json:
        say_json(findings)
    else:
        show(table(["", "", "~"], [(styled(f.level, _COLOURS[f.level]), f.check, f.text) for f in findings]))
    if any(finding.level == "problem" or (strict and finding.level == "warning") for finding in findings):
        raise typer.Exit(ExitCode.INCOMPLETE)
