"""The result of one check."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec

from pgsluice_ops.errors import CommandError, explained
from pgsluice_ops.text import without_passwords


class Finding(msgspec.Struct):
    check: str
    level: Literal["ok", "note", "warning", "problem"]
    """A note says what could not be checked."""
    text: str
    """Unless all is well, it ends with the fix."""


@contextmanager
def checking(findings: list[Finding], check: str) -> Iterator[None]:
    """A check that cannot be made is itself a problem, and the others go on."""
    try:
        with explained():
            yield
    except CommandError as error:
        findings.append(Finding(check, "problem", without_passwords(str(error))))
