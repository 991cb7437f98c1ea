"""Progress bars on standard error, and tables on standard output."""

from collections.abc import Iterator
from contextlib import contextmanager

import rich.box
import rich.progress
import rich.table
from rich.console import Console

from pgsluice_benchmarks.report import Table

# Each redraw takes CPU from what is being measured.
REFRESHES_PER_SECOND = 1
# A file or a pipe has no width to wrap at.
UNLIMITED_COLUMNS = 240


class Bars:
    """A bar for each workload. With no terminal, a line for each."""

    def __init__(self, display: rich.progress.Progress) -> None:
        self._display = display

    def start(self, name: str, steps: int) -> None:
        self._task = self._display.add_task(name, total=steps, stage="")
        if self._display.disable:
            self._display.console.print(f"Running {name}")

    def doing(self, stage: str) -> None:
        self._display.update(self._task, stage=stage)

    def advance(self) -> None:
        self._display.update(self._task, advance=1, stage="")


@contextmanager
def progress_bars() -> Iterator[Bars]:
    console = Console(stderr=True, markup=False, highlight=False)
    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.fields[stage]}"),
        console=console,
        refresh_per_second=REFRESHES_PER_SECOND,
        transient=True,
        disable=not console.is_terminal,
    ) as display:
        yield Bars(display)


def print_table(rows: Table) -> None:
    heading, *body = rows
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in heading:
        grid.add_column(title, overflow="fold")
    for row in body:
        grid.add_row(*row, style="red" if any("MISSED" in cell for cell in row) else None)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = UNLIMITED_COLUMNS
    console.print(grid)
