"""A Redis before 7.0 is refused at once and by name. Set OLD_REDIS_SERVER to the path of such a `redis-server`."""

import os

import pytest

from pgsluice import QueueUnavailable
from pgsluice.queues.redis.dangers import too_old
from support import Stack

OLD_REDIS = os.environ.get("OLD_REDIS_SERVER")


def test_the_major_version_decides():
    assert too_old({"redis_version": "6.2.14"}) == "Redis 6.2.14 is too old: use 7.0 or later"
    assert [too_old({"redis_version": version}) for version in ("7.0.0", "10.0.1")] == [None, None]


@pytest.mark.skipif(not OLD_REDIS, reason="OLD_REDIS_SERVER names no Redis 6")
def test_producers_the_service_and_the_doctor_all_say_that_it_is_too_old(postgres, monkeypatch):
    monkeypatch.setattr("pgsluice_ops.servers.redis.redis_program", lambda: OLD_REDIS)
    with Stack(postgres) as stack:
        # The producer's timeout is beyond the test's own, so a producer that kept trying would fail it.
        with pytest.raises(QueueUnavailable, match=r"Redis 6\.[\d.]+ is too old"):
            stack.producer(timeout=3600).insert("t", {"n": 1})
        for command in ("serve", "doctor"):
            done = stack.cli(command, check=False)
            assert done.returncode and "is too old: use 7.0 or later" in done.stdout + done.stderr
