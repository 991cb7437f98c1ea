"""Judges a run. Pure: no server, no clock."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from faults.harness.history import ROWS_PER_TRANSACTION, Answer, Kind, Outcome, Server, Span


class Violation(NamedTuple):
    rule: str
    subject: object


@dataclass
class Verdict:
    violations: list[Violation] = field(default_factory=list)
    excused: int = 0  # Accepted writes that went missing with data that a server was made to lose.

    @property
    def broken_rules(self):
        return Counter(violation.rule for violation in self.violations)


def check(sends, found, *, losses=(), reports=(), garbage=0):
    """`losses` are what the servers were made to forget, and `reports` what the service recorded of that.

    A loss excuses the absence of a write that was sent during it, and then it must have been reported. The service
    could always know, because every producer sends again in the same round. Only a loss in the database also excuses
    a good receipt. `garbage` counts planted junk.
    """
    verdict = Verdict()
    last_upserts = {(write.producer, write.key): write.number for write in found.last_upserts}
    unclaimed = {*found.applied, *found.failed, *found.last_upserts}
    harmful_losses = set()
    for send in sends:
        writes, outcome = send.writes, _outcome(send, found)
        unclaimed.difference_update(writes)
        missing = [write for write in writes if _is_missing(write, found, last_upserts)]
        if outcome == Outcome.ACCEPTED and missing:
            if excuses := _during(send.span, losses):
                verdict.excused += len(missing)
                harmful_losses.add(excuses[-1])
            else:
                verdict.violations += [Violation(_absence(write, last_upserts), write) for write in missing]
        if outcome == Outcome.REFUSED:
            present = [write for write in writes if _left_a_trace(write, found, last_upserts)]
            verdict.violations += [Violation("refused, yet written", write) for write in present]
        if rule := _judge_receipt(send, missing, losses):
            verdict.violations.append(Violation(rule, send))
    verdict.violations += _misreported(losses, harmful_losses, reports)
    verdict.violations += [Violation("never sent", write) for write in sorted(unclaimed)]
    verdict.violations += [*_duplicates(found), *_reorderings(found), *_torn(found)]
    verdict.violations += _wrong_failures(found, garbage)
    return verdict


def _outcome(send, found):
    """The application's own row tells whether a transaction that was cut off had committed."""
    if send.enlisted and send.outcome == Outcome.UNKNOWN:
        return Outcome.ACCEPTED if found.witnessed.issuperset(send.writes) else Outcome.REFUSED
    return send.outcome


def _during(span, losses):
    return [loss for loss in losses if span.overlaps(loss.span)]


def _misreported(losses, harmful_losses, reports):
    """A fault that could have lost writes may be reported though it lost none."""
    caused, reported = ({(each.server, each.round) for each in events} for events in (losses, reports))
    for loss in sorted(harmful_losses):
        if (loss.server, loss.round) not in reported:
            yield Violation("unreported loss", loss)
    for report in reports:
        if (report.server, report.round) not in caused:
            yield Violation("false report of a loss", report)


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
    servers_that_lost = {loss.server for loss in _during(send.span, losses)}
    match send.answer:
        case Answer.COMMITTED | Answer.EARLY if Server.DATABASE in servers_that_lost:
            # The receipt may have been true until the database went back, unless the write could never commit.
            return "false receipt" if has_bad_write or send.outcome == Outcome.REFUSED else None
        case Answer.EARLY:
            return "false receipt"
        case Answer.COMMITTED if missing or has_bad_write:
            return "false receipt"
        case Answer.FAILED if not missing and not has_bad_write:
            # A later upsert hides the loss of an earlier one.
            hidden_loss = send.kind == Kind.UPSERT and servers_that_lost
            return None if hidden_loss else "false receipt"
        case Answer.PENDING | Answer.CANNOT_TELL:
            # Outcomes travel through the queue too, so a loss may take one that was still awaited.
            awaited = Span(send.span.start, send.answered_at)
            return None if _during(awaited, losses) else "unanswered receipt"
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
