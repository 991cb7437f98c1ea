"""Both queues belong to one database and one leader, and a leader records what they have lost."""

import dataclasses

import psycopg
import pytest

from pgsluice import InvalidSetting
from pgsluice_coordinator.queues import Leadership
from pgsluice_writer.errors import Setback
from pgsluice_writer.schema import migration_sql
from support import new_database


def losses(queue):
    return len(queue.sql("table {schema}.losses"))


def test_a_queue_is_refused_to_another_database(queue, postgres):
    url = postgres.url_for(new_database(postgres))
    with psycopg.connect(url) as connection:
        connection.execute(migration_sql(queue.installation.name))
    stranger = queue.unattached(dataclasses.replace(queue.installation, database_url=url))
    for leadership in (None, Leadership("stranger")):
        with pytest.raises(InvalidSetting, match="database"):
            stranger.attach(leadership)
    assert queue.leader.streams() == {}


def test_a_leader_that_has_been_replaced_cannot_survey(queue):
    sender = queue.sender("a")
    queue.leader.survey()
    sender.append("row:t")
    queue.successor().survey()
    with pytest.raises(Setback if queue.is_redis else psycopg.Error):  # The service starts afresh after either.
        queue.leader.survey()


def test_a_clean_stop_loses_nothing(queue):
    queue.sender("a").append("row:t", "row:u")
    queue.settle({"row:t": queue.leader.parts()["row:t"]})
    queue.leader.store_high_water()
    queue.leader.detach()
    queue.leader.close()
    assert queue.unattached().unrecorded_losses() == []
    assert queue.successor().streams().keys() == {"row:u"}
    assert losses(queue) == 0


def test_a_leader_records_a_loss_once_and_a_tool_never(queue):
    queue.sender("a").append("row:t")
    queue.settle(queue.leader.parts())
    queue.leader.store_high_water()
    queue.lose_everything()

    # The queue inside the database goes back together with any mark, so only the leader's memory shows its loss.
    assert len(queue.attached().unrecorded_losses()) == (1 if queue.is_redis else 0)
    assert losses(queue) == 0
    for _ in range(2):
        queue.attached(queue.leadership)
        assert losses(queue) == 1
    assert queue.unattached().unrecorded_losses() == []
