"""Decides, from what the queue remembers, what became of some writes. No I/O."""

import time

from pgsluice.errors import OutcomeUnknown, SluiceError, WriteFailed
from pgsluice.wire.message import EXPIRED, LOST, RECEIPT_SECONDS, Result
from pgsluice.wire.sends import Progress, Span


class Expired(OutcomeUnknown):
    """The outcome is older than the queue remembers."""

    def __init__(self, through: int) -> None:
        super().__init__("the outcome is more than a day old: any failure is in `pgsluice failed list`")
        self.through = through


def is_expired(accepted_at: float) -> bool:
    """Whether the queue may have forgotten by right. The margin covers the two machines' clocks running apart."""
    return time.time() - accepted_at > RECEIPT_SECONDS * 0.99


def first_problem(spans: list[Span], answers: list[Progress]) -> SluiceError | None:
    """For the settled spans of one receipt, which are in the order of its rows."""
    rows_before = 0
    for span, progress in zip(spans, answers, strict=True):
        problem, result = problem_with(span, progress), progress.result
        if isinstance(problem, WriteFailed) and result and progress.failed:
            row, failed = rows_before + max(0, result.first - span.first), sum(each.failed for each in answers)
            if span.first <= progress.forgotten:
                count = f"more than {failed:,} rows failed, and the first that is still known is"
            else:
                count = f"{failed:,} of the rows failed, and the first is"
            return WriteFailed(f"{count} at index {row}: {problem}", problem.sqlstate, row, failed)
        if problem:
            return problem
        rows_before += span.last - span.first + 1
    return None


def problem_with(span: Span, progress: Progress) -> SluiceError | None:
    """None only if every write in a settled span committed."""
    result = progress.result
    if span.transaction_id is not None and progress.transaction != "committed":
        if is_expired(span.accepted_at):
            return Expired(span.last)
        return WriteFailed("the transaction that held this write was rolled back", "40000")
    if result is None and span.transaction_id is None and progress.sent < span.last:
        result = Result(progress.sent + 1, span.last, EXPIRED if is_expired(span.accepted_at) else LOST, "")
    if result is not None:
        return error_for(result)
    if span.first <= progress.forgotten:
        return OutcomeUnknown("too many writes have failed to tell them all apart: see `pgsluice failed list`")
    return None


def error_for(result: Result) -> SluiceError:
    if result.sqlstate == EXPIRED:
        return Expired(result.last)
    if result.sqlstate == LOST:
        return OutcomeUnknown(
            "the queue was emptied, trimmed, restored or failed over after it accepted this write, "
            "which is lost unless it had already committed"
        )
    return write_failed(result.sqlstate, result.message)


def write_failed(sqlstate: str, message: str) -> WriteFailed:
    return WriteFailed(f"{message} (SQLSTATE {sqlstate})", sqlstate)
