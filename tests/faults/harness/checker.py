"""Judges a run. Pure: no server, no clock."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from faults.harness.history import ROWS_PER_TRANSACTION, Answer, Kind, Outcome, Span


class Violation(NamedTuple):
    rule: str
    subject: object


@dataclass
class Verdict:
    violations: list[Violation] = field(default_factory=list)
    excused: int = 0  # Accepted writes that went missing with data that Redis lost.

    @property
    def broken_rules(self):
        return Counter(violation.rule for violation in self.violations)


def check(sends, found, *, losses=(), garbage=0):
    """`losses` are the spans whose appends Redis was made to forget; `garbage` counts planted junk.

    A loss excuses one thing: the absence of a write that was sent during it and got no good receipt.
    """
    verdict = Verdict()
    last_upserts = {(write.producer, write.key): write.number for write in found.last_upserts}
    unclaimed = {*found.applied, *found.failed, *found.last_upserts}
    for send in sends:
        writes = send.writes
        unclaimed.difference_update(writes)
        missing = [write for write in writes if _is_missing(write, found, last_upserts)]
        if send.outcome == Outcome.ACCEPTED and any(send.span.overlaps(loss) for loss in losses):
            verdict.excused += len(missing)
        elif send.outcome == Outcome.ACCEPTED:
            verdict.violations += [Violation(_absence(write, last_upserts), write) for write in missing]
        if send.outcome == Outcome.REFUSED:
            present = [write for write in writes if _left_a_trace(write, found, last_upserts)]
            verdict.violations += [Violation("refused, yet written", write) for write in present]
        if rule := _judge_receipt(send, missing, losses):
            verdict.violations.append(Violation(rule, send))
    verdict.violations += [Violation("never sent", write) for write in sorted(unclaimed)]
    verdict.violations += [*_duplicates(found), *_reorderings(found), *_torn(found)]
    verdict.violations += _wrong_failures(found, garbage)
    return verdict


def _is_missing(write, found, last_upserts):
    if write.kind == Kind.UPSERT:
        return last_upserts.get((write.producer, write.key), -1) < write.number
    return write not in found.applied and write not in found.failed


def _absence(write, last_upserts):
    overwritten = write.kind == Kind.UPSERT and (write.producer, write.key) in last_upserts
    return "lost or reordered" if overwritten else "lost"


def _left_a_trace(write, found, last_upserts):
    if write.kind == Kind.UPSERT:
        return last_upserts.get((write.producer, write.key)) == write.number
    return write in found.applied or write in found.failed


def _judge_receipt(send, missing, losses):
    has_bad_write = any(write.is_bad for write in send.writes)
    match send.answer:
        case Answer.EARLY:
            return "false receipt"
        case Answer.COMMITTED if missing or has_bad_write:
            return "false receipt"
        case Answer.FAILED if not missing and not has_bad_write:
            # A later upsert hides the loss of an earlier one.
            hidden_loss = send.kind == Kind.UPSERT and any(send.span.overlaps(loss) for loss in losses)
            return None if hidden_loss else "false receipt"
        case Answer.PENDING | Answer.CANNOT_TELL:
            # Outcomes travel through Redis too, so a loss may take one that was still awaited.
            awaited = Span(send.span.start, send.answered_at)
            return None if any(awaited.overlaps(loss) for loss in losses) else "unanswered receipt"
    return None


def _duplicates(found):
    for write, times in (found.applied + found.failed).items():
        if times > 1:
            yield Violation("duplicated", write)


def _reorderings(found):
    highest = {}
    for write in found.updates_in_order:
        row = (write.producer, write.key)
        if write.number < highest.setdefault(row, write.number):
            yield Violation("reordered", write)
        highest[row] = max(highest[row], write.number)


def _torn(found):
    for write, database_transactions in found.transaction_rows.items():
        if any(rows % ROWS_PER_TRANSACTION for rows in Counter(database_transactions).values()):
            yield Violation("half written", write)


def _wrong_failures(found, garbage):
    wrong = [Violation("good write failed", write) for write in found.failed if not write.is_bad]
    if len(found.other_failures) != garbage:
        wrong.append(Violation("unexplained failures", (f"{garbage} planted", found.other_failures[:5])))
    return wrong
