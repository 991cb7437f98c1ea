"""What keeps a whole service from working: how it is recognised, and said once."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from pgsluice_coordinator.report import Observer
from pgsluice_writer.connection import lost_connection
from pgsluice_writer.errors import Cause, Setback

log = logging.getLogger("pgsluice")

# A run that should end by itself gives up on a server that it has never reached.
FIRST_CONTACT_SECONDS = 10.0
# A process cannot reread its environment. So when its password is refused for this long it exits, to be started anew.
REFUSED_SECONDS = 10.0


class Unreachable(Exception):
    """A server refuses the password or, with `until_empty`, could not be reached even once."""


class Health:
    """By the part of the service that has them."""

    def __init__(self, observer: Observer, gives_up: bool) -> None:
        self._observer, self._gives_up, self._started_at = observer, gives_up, time.monotonic()
        self._reasons: dict[str, str] = {}
        self._refused_since: dict[str, float] = {}
        self.has_worked: set[str] = set()

    @property
    def first(self) -> str | None:
        return next(iter(self._reasons.values()), None)

    def note(self, part: str, error: Exception) -> None:
        setback = error if isinstance(error, Setback) else lost_connection(error)
        self._observer.retry(setback.cause)
        if (
            self._gives_up
            and part not in self.has_worked
            and time.monotonic() - self._started_at > FIRST_CONTACT_SECONDS
        ):
            raise Unreachable(setback.reason)
        if setback.cause != Cause.SIGN_IN:
            self._refused_since.pop(part, None)
        elif time.monotonic() - self._refused_since.setdefault(part, time.monotonic()) > REFUSED_SECONDS:
            raise Unreachable(f"{setback.reason}: start the service again with a password that is valid")
        if setback.reason not in self._reasons.values():
            log.warning("writes wait: %s", setback.reason)
        self._reasons[part] = setback.reason

    def clear(self, part: str) -> None:
        self.has_worked.add(part)
        self._refused_since.pop(part, None)
        if self._reasons.pop(part, None) and not self._reasons:
            log.info("working again")

    def forget(self, part: str) -> None:
        self._refused_since.pop(part, None)
        self._reasons.pop(part, None)


@contextmanager
def answered_within(seconds: float) -> Iterator[None]:
    with anyio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise Setback(Cause.CONNECTION, "the database or the queue stopped answering")


@contextmanager
def first_error() -> Iterator[None]:
    """A task group raises a group. Its first error is the cause, and any others follow from that."""
    try:
        yield
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
