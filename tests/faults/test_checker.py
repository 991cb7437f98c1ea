"""The checker must see each way of breaking a promise, and excuse only what a server lost and the service reported."""

from collections import Counter

import pytest

from faults.harness.checker import check
from faults.harness.history import (
    BAD_INSERT_EVERY,
    UPSERT_STRIDE,
    Answer,
    Found,
    Kind,
    Loss,
    LossReport,
    Outcome,
    Send,
    Server,
    Span,
    Write,
)

ACCEPTED, REFUSED, UNKNOWN = Outcome
GOOD, BAD = Write(Kind.INSERT, 0, 0), Write(Kind.INSERT, 0, BAD_INSERT_EVERY - 1)
SENT = Span(10, 11)
BEFORE = Loss(Server.QUEUE, Span(8, 9), round=1)
DURING = Loss(Server.QUEUE, Span(10.5, 12), round=2)
AFTER = Loss(Server.QUEUE, Span(12, 13), round=3)
IN_DATABASE = DURING._replace(server=Server.DATABASE)


def sent(write, outcome=ACCEPTED, answer=Answer.NOT_ASKED, answered_at=11.5, enlisted=False):
    numbers = range(write.number, write.number + 1)
    return Send(write.kind, write.producer, numbers, outcome, SENT, answer, answered_at, enlisted)


def applied(*writes, **others):
    return Found(applied=Counter(writes), **others)


def report_of(loss):
    return LossReport(loss.server, "it came back with less", loss.round)


def rules(sends, found, **options):
    """Every loss is reported, unless the test says otherwise."""
    options.setdefault("reports", [report_of(loss) for loss in options.get("losses", ())])
    return set(check(sends, found, **options).broken_rules)


@pytest.mark.parametrize(
    ("outcome", "times", "expected"),
    [
        (ACCEPTED, 0, {"lost"}),
        (ACCEPTED, 1, set()),
        (ACCEPTED, 2, {"duplicated"}),
        (REFUSED, 0, set()),
        (REFUSED, 1, {"refused, yet written"}),
        (UNKNOWN, 0, set()),
        (UNKNOWN, 1, set()),
        (UNKNOWN, 2, {"duplicated"}),
    ],
)
def test_how_often_a_write_may_appear(outcome, times, expected):
    assert rules([sent(GOOD, outcome)], applied(*[GOOD] * times)) == expected


def test_a_row_that_nobody_sent():
    assert rules([], applied(GOOD)) == {"never sent"}


def test_the_failed_table_holds_each_bad_write_once_and_nothing_else():
    assert rules([sent(BAD)], Found(failed=Counter([BAD]))) == set()
    assert rules([sent(BAD)], Found()) == {"lost"}
    assert rules([sent(BAD)], Found(failed=Counter([BAD, BAD]))) == {"duplicated"}
    assert rules([sent(BAD, REFUSED)], Found(failed=Counter([BAD]))) == {"refused, yet written"}
    assert rules([sent(GOOD)], Found(failed=Counter([GOOD]))) == {"good write failed"}


def test_other_failures_must_match_the_garbage_planted():
    assert rules([], Found(other_failures=["junk"]), garbage=1) == set()
    assert rules([], Found(other_failures=["junk"])) == {"unexplained failures"}
    assert rules([], Found(), garbage=1) == {"unexplained failures"}


@pytest.mark.parametrize(("numbers", "expected"), [((0, 4), set()), ((1, 0), set()), ((4, 0), {"reordered"})])
def test_updates_keep_their_order_within_a_key_even_across_a_loss(numbers, expected):
    updates = [Write(Kind.UPDATE, 0, number) for number in numbers]
    found = applied(*updates, updates_in_order=updates)
    assert rules([sent(update) for update in updates], found, losses=[DURING]) == expected


@pytest.mark.parametrize(
    ("second_outcome", "survivor", "expected"),
    [
        (ACCEPTED, 1, set()),
        (ACCEPTED, 0, {"lost or reordered"}),
        (UNKNOWN, 0, set()),
        (UNKNOWN, 1, set()),
        (REFUSED, 0, set()),
        (REFUSED, 1, {"refused, yet written"}),
    ],
)
def test_the_last_upsert_of_a_key_wins(second_outcome, survivor, expected):
    upserts = [Write(Kind.UPSERT, 0, 0), Write(Kind.UPSERT, 0, UPSERT_STRIDE)]
    sends = [sent(upserts[0]), sent(upserts[1], second_outcome)]
    assert rules(sends, Found(last_upserts=[upserts[survivor]])) == expected


@pytest.mark.parametrize(
    ("writers", "expected"), [([7, 7, 7], set()), ([7, 7], {"half written"}), ([7, 7, 8], {"half written"})]
)
def test_a_transaction_is_written_whole_by_one_commit(writers, expected):
    write = Write(Kind.TRANSACTION, 0, 0)
    assert rules([sent(write)], applied(write, transaction_rows={write: writers})) == expected


@pytest.mark.parametrize(
    ("write", "answer", "expected"),
    [
        (GOOD, Answer.COMMITTED, set()),
        (GOOD, Answer.EARLY, {"false receipt"}),
        (GOOD, Answer.FAILED, {"false receipt"}),
        (GOOD, Answer.PENDING, {"unanswered receipt"}),
        (GOOD, Answer.CANNOT_TELL, {"unanswered receipt"}),
        (BAD, Answer.FAILED, set()),
        (BAD, Answer.COMMITTED, {"false receipt"}),
    ],
)
def test_a_receipt_tells_what_happened(write, answer, expected):
    found = Found(failed=Counter([write])) if write.is_bad else applied(write)
    assert rules([sent(write, answer=answer)], found) == expected


def test_a_loss_excuses_only_the_writes_sent_during_it():
    verdict = check([sent(GOOD, answer=Answer.FAILED)], Found(), losses=[DURING], reports=[report_of(DURING)])
    assert (verdict.violations, verdict.excused) == ([], 1)
    assert rules([sent(GOOD)], Found(), losses=[BEFORE, AFTER]) == {"lost"}


def test_a_loss_excuses_no_duplicate_and_no_false_receipt():
    assert rules([sent(GOOD)], applied(GOOD, GOOD), losses=[DURING]) == {"duplicated"}
    assert rules([sent(GOOD, answer=Answer.COMMITTED)], Found(), losses=[DURING]) == {"false receipt"}
    assert rules([sent(GOOD, answer=Answer.FAILED)], applied(GOOD), losses=[DURING]) == {"false receipt"}


def test_a_loss_excuses_an_unknown_answer_only_while_it_was_awaited():
    def judged(answered_at):
        return rules([sent(GOOD, ACCEPTED, Answer.CANNOT_TELL, answered_at)], applied(GOOD), losses=[AFTER])

    assert judged(14) == set()
    assert judged(11.5) == {"unanswered receipt"}


@pytest.mark.parametrize("loss", [DURING, IN_DATABASE])
def test_a_loss_that_took_an_accepted_write_must_be_reported(loss):
    assert rules([sent(GOOD)], Found(), losses=[loss], reports=[]) == {"unreported loss"}
    assert rules([sent(GOOD)], Found(), losses=[loss], reports=[report_of(loss)] * 2) == set()


def test_a_fault_that_took_no_accepted_write_may_be_reported_or_not():
    for reports in ([], [report_of(DURING)]):
        assert rules([sent(GOOD)], applied(GOOD), losses=[DURING], reports=reports) == set()
        assert rules([sent(GOOD, UNKNOWN)], Found(), losses=[DURING], reports=reports) == set()


def test_the_report_of_one_loss_does_not_stand_for_another():
    losses = [BEFORE, DURING, AFTER]
    reports = [report_of(BEFORE), report_of(AFTER)]
    assert rules([sent(GOOD)], Found(), losses=losses, reports=reports) == {"unreported loss"}


def test_a_report_needs_a_fault_of_the_same_server_in_the_same_round():
    assert rules([], Found(), reports=[report_of(DURING)]) == {"false report of a loss"}
    assert rules([], Found(), losses=[BEFORE], reports=[report_of(DURING)]) == {"false report of a loss"}
    both = {"unreported loss", "false report of a loss"}
    assert rules([sent(GOOD)], Found(), losses=[DURING], reports=[report_of(IN_DATABASE)]) == both


@pytest.mark.parametrize(
    ("write", "outcome", "expected"),
    [(GOOD, ACCEPTED, set()), (GOOD, REFUSED, {"false receipt"}), (BAD, ACCEPTED, {"false receipt"})],
)
def test_a_database_that_went_back_excuses_a_receipt_that_was_once_true(write, outcome, expected):
    assert rules([sent(write, outcome, Answer.COMMITTED)], Found(), losses=[IN_DATABASE]) == expected


@pytest.mark.parametrize(
    ("witnessed", "times", "answer", "expected"),
    [
        ({GOOD}, 1, Answer.COMMITTED, set()),
        ({GOOD}, 0, Answer.NOT_ASKED, {"lost"}),
        ({GOOD}, 1, Answer.FAILED, {"false receipt"}),
        (set(), 0, Answer.FAILED, set()),
        (set(), 1, Answer.NOT_ASKED, {"refused, yet written"}),
        (set(), 0, Answer.COMMITTED, {"false receipt"}),
    ],
)
def test_a_write_shares_the_fate_of_a_transaction_that_was_cut_off(witnessed, times, answer, expected):
    send = sent(GOOD, UNKNOWN, answer, enlisted=True)
    assert rules([send], applied(*[GOOD] * times, witnessed=witnessed)) == expected
