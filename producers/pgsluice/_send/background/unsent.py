"""Accounts for the background writes that will never be sent: in the log, and to the next `flush()`.

A full table can cost thousands of writes a second, so neither the log nor this record may grow with each one.
"""

import math
from collections import Counter, deque
from collections.abc import Collection
from contextlib import suppress
from time import monotonic

from pgsluice.errors import SluiceError

LOG_SECONDS = 1.0


class Unsent:
    def __init__(self) -> None:
        self._failures: dict[tuple[int, int], SluiceError] = {}
        """By the numbers of the tray and of its parcel. Several callers may note the same one, even after a flush."""
        self._reported = (-1, 0)
        self._turned_away: dict[None, SluiceError] = {}
        self._unlogged: deque[tuple[int, Collection[str], str]] = deque()
        self._logged_at = -math.inf

    def note_failure(self, number: tuple[int, int], error: SluiceError) -> None:
        if number > self._reported:
            self._failures.setdefault(number, error)
        # A flush raises the first, and learns from the last how far it has got.
        for between in sorted(self._failures.copy())[1:-1]:
            self._failures.pop(between, None)

    def note_turned_away(self, error: SluiceError) -> None:
        """For a write that was never held."""
        self._turned_away.setdefault(None, error)

    def unreported_failure(self) -> SluiceError | None:
        """The first since this was last asked."""
        failures, turned_away = self._failures.copy(), self._turned_away.pop(None, None)
        news = sorted(number for number in failures if number > self._reported)
        self._reported = max(news, default=self._reported)
        for number in failures:
            self._failures.pop(number, None)
        return failures[news[0]] if news else turned_away

    def count(self, rows: int, channels: Collection[str], cause: SluiceError) -> None:
        self._unlogged.append((rows, channels, str(cause)))
        self.log_if_due()

    @property
    def has_more_to_log(self) -> bool:
        return bool(self._unlogged)

    def log_if_due(self) -> None:
        if monotonic() - self._logged_at >= LOG_SECONDS:
            self.log()

    def log(self) -> None:
        rows, channels = Counter[str](), dict[str, set[str]]()
        with suppress(IndexError):  # Each entry is taken in one step, so two callers never count the same one.
            while True:
                count, names, cause = self._unlogged.popleft()
                rows[cause] += count
                channels.setdefault(cause, set()).update(names)
        for cause, count in rows.items():
            self._logged_at = monotonic()
            log("error", "%s (to %r)", could_not_be_sent(count, cause), sorted(channels[cause]))


def could_not_be_sent(rows: int, cause: object) -> str:
    return f"{rows:,} background writes could not be sent: {cause}"


def log(level: str, *message: object) -> None:
    import logging  # It is slow to import, and most programs never come here.

    getattr(logging.getLogger("pgsluice"), level)(*message)
