"""Decides, from what the queue remembers, what became of some writes. No I/O."""

from typing import NamedTuple

from pgsluice.errors import OutcomeUnknown, SluiceError, WriteFailed
from pgsluice.wire.message import EXPIRED, LOST, Verdict


class Span(NamedTuple):
    """A producer's sequence numbers `first` to `last`, in one channel or in all."""

    producer: str
    channel: str | None
    first: int
    last: int
    transaction_id: int | None = None


class Progress(NamedTuple):
    """The queue's answer about a span."""

    sent: int
    """The last sequence number that it remembers accepting from this producer."""
    pending: bool
    forgotten: int
    """Verdicts up to this sequence number were dropped to bound their number."""
    verdict: Verdict | None
    """The span's first."""
    transaction: str | None = None
    """For a span in the caller's transaction, its `pg_xact_status`."""


class Expired(OutcomeUnknown):
    """The outcome is older than the queue remembers."""

    through = 0


def problem_with(span: Span, progress: Progress, accepted: int, idle: bool) -> SluiceError | None:
    """None only if every write in a settled span committed. `accepted` is the last that the queue took."""
    verdict = progress.verdict
    if verdict is None and progress.sent < accepted:
        verdict = Verdict(progress.sent + 1, accepted, EXPIRED if idle else LOST, "")
    if span.transaction_id is not None and progress.transaction != "committed":
        if progress.transaction == "aborted":
            return WriteFailed("the transaction that held this write was rolled back", "40000")
        return OutcomeUnknown("the database no longer knows the transaction that held this write")
    if verdict is None:
        if span.first > progress.forgotten:
            return None
        return OutcomeUnknown("this producer has too many failures to tell them apart: see `pgsluice failed list`")
    if verdict.sqlstate == EXPIRED:
        expired = Expired("the outcome is more than a day old: any failure is in `pgsluice failed list`")
        expired.through = verdict.last
        return expired
    if verdict.sqlstate == LOST:
        return OutcomeUnknown(
            "the queue was emptied, restored or failed over after it accepted this write, "
            "which is lost unless it had already committed"
        )
    return write_failed(verdict.sqlstate, verdict.message)


def write_failed(sqlstate: str, message: str) -> WriteFailed:
    return WriteFailed(f"{message} (SQLSTATE {sqlstate})", sqlstate)
