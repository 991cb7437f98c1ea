"""All that the operator's commands print or ask. Every line is made printable here, and none is markup."""

import json
import re
import signal
import textwrap
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import typer

from pgsluice_ops.errors import CommandError, ExitCode
from pgsluice_ops.text import printable, without_passwords

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table
    from rich.text import Text

# In a pipe, a row stays on one line for grep.
PIPE_COLUMNS = 10_000


def say(*lines: str) -> None:
    for line in lines:
        typer.echo(printable(line))


def say_aside(line: str) -> None:
    """For progress, which is no part of a command's output."""
    typer.echo(printable(line), err=True)


def warn(message: str) -> None:
    _complain("warning", "yellow", message)


def report_error(message: str) -> None:
    _complain("error", "red", message)


def _complain(word: str, colour: str, message: str) -> None:
    typer.echo(f"{typer.style(f'{word}:', fg=colour)} {printable(without_passwords(message))}", err=True)


def say_json(value: object) -> None:
    import msgspec

    # Unlike msgspec, this escapes every character that a terminal could act on.
    typer.echo(json.dumps(msgspec.to_builtins(value)))


def confirm(question: str) -> None:
    """Returns only if the answer is yes."""
    # The event loop's own handler would leave the prompt waiting after Ctrl-C.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        agreed = typer.confirm(printable(question), err=True)
    except typer.Abort:
        typer.echo(err=True)
        agreed = False
    finally:
        signal.signal(signal.SIGINT, handler)
    if not agreed:
        raise CommandError("nothing was changed; answer y, or pass --yes, to go ahead", ExitCode.INCOMPLETE)


def console() -> "Console":
    from rich.console import Console

    screen = Console(markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = PIPE_COLUMNS
    return screen


def show(content: "RenderableType") -> None:
    screen = console()
    with screen.capture() as captured:
        screen.print(content, crop=False)
    # Rich pads each line of a table to its width.
    typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), color=True)


def styled(text: str, style: str = "") -> "Text":
    from rich.text import Text

    return Text(printable(text), style)


def lines_of(text: "Text", width: int) -> list["Text"]:
    """It is wrapped between words, but never inside `a command`, which must be fit to paste."""
    masked = re.sub(r"`[^`]*`", lambda command: "x" * len(command[0]), text.plain)
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False, "drop_whitespace": False}
    lengths = map(len, textwrap.wrap(masked, max(width, 1), **options)[:-1])
    lines = [line[1:] if line.plain.startswith(" ") else line for line in text.divide(accumulate(lengths))]
    return [line for line in lines if line.plain]


def table(headings: Sequence[str], rows: Iterable[Sequence["str | Text"]]) -> "Table":
    """A heading that starts with > is set to the right, and one that starts with ~ may wrap."""
    from rich.table import Table

    titles = [heading.lstrip(">~") for heading in headings]
    result = Table(box=None, pad_edge=False, header_style="bold", show_header=any(titles))
    for heading, title in zip(headings, titles, strict=True):
        justify_right, wraps = heading.startswith(">"), heading.startswith("~")
        result.add_column(title, justify="right" if justify_right else "left", no_wrap=not wraps, overflow="fold")
    for row in rows:
        result.add_row(*(styled(cell) if isinstance(cell, str) else cell for cell in row))
    return result
