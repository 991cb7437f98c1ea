"""The checker must see each way of breaking a promise, and excuse only what Redis lost."""

from collections import Counter

import pytest

from faults.harness.checker import check
from faults.harness.history import (
    BAD_INSERT_EVERY,
    UPSERT_STRIDE,
    Answer,
    Found,
    Kind,
    Outcome,
    Send,
    Span,
    Write,
)

ACCEPTED, REFUSED, UNKNOWN = Outcome
GOOD, BAD = Write(Kind.INSERT, 0, 0), Write(Kind.INSERT, 0, BAD_INSERT_EVERY - 1)
SENT = Span(10, 11)
BEFORE, DURING, AFTER = Span(8, 9), Span(10.5, 12), Span(12, 13)


def sent(write, outcome=ACCEPTED, answer=Answer.NOT_ASKED, answered_at=11.5):
    numbers = range(write.number, write.number + 1)
    return Send(write.kind, write.producer, numbers, outcome, SENT, answer, answered_at)


def applied(*writes, **others):
    return Found(applied=Counter(writes), **others)


def rules(sends, found, **options):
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
    verdict = check([sent(GOOD, answer=Answer.FAILED)], Found(), losses=[DURING])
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
