"""A channel's states, as its batches commit and are set back."""

from pgsluice_coordinator.schedule.standing import LATELY_SECONDS, MAX_BACKOFF_SECONDS, Standing, State
from pgsluice_writer.errors import Cause, Setback

LOCKED, HELD = Setback(Cause.LOCKED, ""), Setback(Cause.HELD, "")


def test_it_backs_off_for_longer_each_time_and_is_then_held():
    standing, waits = Standing(), []
    while standing.state != State.HELD:
        assert standing.at(100) in (State.FLOWING, State.TRYING)
        standing.note_setback(LOCKED, 0)
        waits.append(standing.until)
    assert waits[:-1] == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6] and standing.must_wait(1e9)


def test_it_flows_again_by_way_of_a_try_and_a_while_apart():
    (standing := Standing()).note_setback(HELD, 0)
    standing.note_commit(1)  # An earlier batch's commit says nothing of the trouble.
    assert (standing.at(1), standing.setback) == (State.HELD, HELD)
    standing.note_turn()
    standing.note_commit(2)
    assert (standing.at(2), standing.setback) == (State.APART, None)
    assert standing.at(2 + MAX_BACKOFF_SECONDS) == State.FLOWING


def test_the_channel_that_disturbed_a_commit_stays_apart_for_longer_than_its_company():
    culprit, other = Standing(), Standing()
    culprit.note_disturbance(0, is_to_blame=True)
    other.note_disturbance(0, is_to_blame=False)
    assert [each.at(LATELY_SECONDS / 2) for each in (culprit, other)] == [State.APART, State.FLOWING]
    assert culprit.at(LATELY_SECONDS) == State.FLOWING
