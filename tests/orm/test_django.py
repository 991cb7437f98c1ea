"""`queued` for Django: its transactions, its refusals and its setting."""

import asyncio
from contextlib import suppress

import pytest

from support.django_project import Registry, create_tables, new_model, project  # isort: skip

from django.contrib.postgres.search import SearchQuery, SearchVector
from django.core import checks
from django.db import DataError, connection, connections, models, router, transaction
from django.db.models import F, signals
from django.db.models.expressions import RawSQL
from django.test import override_settings, utils

from pgsluice import InvalidSetting, InvalidWrite, QueueFull, QueueUnavailable, SluiceError, WriteFailed
from pgsluice._queued import session_settings
from pgsluice.django import flush, producer_for, queued
from support import free_port
from support.twins import configure, drain_here, serve_here

SHOP = Registry()
Account = new_model("account", registry=SHOP, hits=models.PositiveIntegerField(default=0), note=models.TextField())
Event = new_model("event", registry=SHOP, account=models.ForeignKey(Account, models.CASCADE, related_name="events"))


def opened(stack):
    with project(stack):
        create_tables(Account, Event)
        Account.objects.create(pk=1)
        yield stack


@pytest.fixture
def shop(any_stack):
    yield from opened(any_stack)


@pytest.fixture
def redis_shop(stack):
    yield from opened(stack)


def hit(amount=1, **options):
    return queued(Account.objects.filter(pk=1), **options).update(hits=F("hits") + amount)


def hits_after_draining(stack):
    with suppress(TimeoutError):
        flush(0)
    drain_here(stack)
    return stack.value("select hits from account where id = 1")


@pytest.mark.parametrize("background", [False, True])
def test_a_write_follows_its_transaction_and_its_savepoints(shop, background):
    with transaction.atomic():
        account = Account.objects.create(pk=2)
        queued(account.events, background=background).create()
        hit(1, background=background)
        with suppress(ZeroDivisionError), transaction.atomic():
            undone = hit(10, background=background)
            with transaction.atomic():
                hit(100, background=background)
            raise ZeroDivisionError
        kept = hit(1000, background=background)
        with pytest.raises(SluiceError, match="commit"):
            kept.wait(5)
    with transaction.atomic():
        hit(10_000, background=background)
        transaction.set_rollback(True)
    assert hits_after_draining(shop) == 1001
    assert shop.sql("select account_id from event") == [(2,)]
    assert kept.wait(5) is None
    with pytest.raises(SluiceError, match=r"commit|rolled back"):
        undone.wait(5)


def test_the_applications_own_hooks_come_after_the_send_and_cannot_stop_it(redis_shop):
    depths = []
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: depths.append(redis_shop.status()["queues"][0]["depth"]))
        transaction.on_commit(lambda: 1 / 0)
        hit(background=True), hit(), hit()
    assert depths == [3]


def test_nothing_is_sent_if_a_swallowed_error_turns_the_commit_into_a_rollback(shop):
    with transaction.atomic():
        hit()
        with suppress(DataError):
            connection.cursor().execute("select 1 / 0")
    with transaction.atomic():
        hit(10)
    assert hits_after_draining(shop) == 10


def test_a_connections_own_settings_go_with_its_writes_or_are_refused(shop, monkeypatch):
    monkeypatch.setattr(session_settings, "_seen", {})
    note = RawSQL("concat(current_setting('app.who'), current_setting('app.role'), timestamptz '2030-01-01Z')", [])
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("set local app.who = 'ann '; SET LOCAL timezone = 'Asia/Tokyo'")
        cursor.execute("select set_config(%s, %s, true)", ["app.role", "admin "])
        queued(Account.objects).update(note=note)
        cursor.execute("set local search_path = tenant, public")
        with pytest.raises(InvalidWrite, match="search_path"):
            hit()
    hit()
    assert hits_after_draining(shop) == 1
    assert Account.objects.get().note == "ann admin 2030-01-01 09:00:00+09"


def test_text_search_and_trigram_lookups(redis_shop):
    redis_shop.sql("create extension pg_trgm; update account set note = 'batching writes'")
    found = Account.objects.annotate(words=SearchVector("note", config="english"))
    queued(found.filter(words=SearchQuery("batch", config="english"))).update(hits=F("hits") + 1)
    queued(Account.objects.filter(note__trigram_similar="batching write")).update(hits=F("hits") + 10)
    assert hits_after_draining(redis_shop) == 11, redis_shop.sql("select message from pgsluice.failed")


def test_an_outage_after_the_commit_raises_nothing_and_loses_nothing(stack, caplog):
    with project(stack, queue={"url": stack.queue_url, "timeout": 0.2}):
        create_tables(Account)
        Account.objects.create(pk=1)
        stack.redis.crash()
        with pytest.raises(QueueUnavailable):
            hit(10)
        with transaction.atomic():
            hit()
        assert "held in memory" in caplog.text
        stack.redis.start()
        assert hits_after_draining(stack) == 1


def test_a_background_write_to_a_full_queue_is_dropped_and_its_transaction_commits(shop, caplog):
    drain_here(shop)
    configure(shop, queue_bytes=1 << 20)
    drain_here(shop)
    with override_settings(PGSLUICE={"default": {"url": shop.queue_url, "timeout": 0}}):
        with pytest.raises(QueueFull):
            for _ in range(1000):
                queued(Account.objects.filter(pk=1)).update(note="x" * 50_000)
        with transaction.atomic():
            Account.objects.create(pk=2)
            dropped = queued(Account.objects.filter(pk=1), background=True).update(note="y" * 500_000)
        with pytest.raises(QueueFull):
            dropped.wait(5)
    assert "1 background writes could not be sent" in caplog.text
    assert Account.objects.count() == 2


def test_the_async_forms(shop):
    async def write():
        await queued(Account.objects).acreate(pk=2)
        await queued(Account.objects).abulk_create([Account(pk=3)])
        await queued(Account.objects).abulk_update([Account(pk=3, hits=5)], ["hits"])
        await queued(Event.objects).acreate(account_id=1)
        await queued(Event.objects.all()).adelete()
        failing = await queued(Account.objects.filter(pk=2), background=True).aupdate(hits=-1)
        with pytest.raises(WriteFailed):
            await failing.wait(20)
        assert producer_for().receipt(failing.token).rows == 1

    with serve_here(shop):
        asyncio.run(write())
        flush(20, check=False)
    assert shop.sql("select id, hits from account order by id") == [(1, 0), (2, 0), (3, 5)]
    assert shop.sql("table event") == []


def test_increments_merge_and_open_no_connection(redis_shop):
    connection.close()
    for _ in range(300):
        hit(background=True, tags={"request": "r-17"})
    assert connection.connection is None
    with suppress(TimeoutError):
        flush(0)
    assert "r-17" in redis_shop.cli("queue", "show", "account").stdout
    assert drain_here(redis_shop).forms["merged"] > 250
    assert Account.objects.get().hits == 300


@pytest.mark.parametrize(
    ("sql", "values", "note"),
    [
        ("(interval %s)::text", ["1 day"], "1 day"),
        ("'%s%%'", [5], "5%"),
        ("(true is %s)::text", [True], "true"),
        ("(select 1 + %s from account group by 1 + %s)", [1, 1], "2"),
        ("concat(%s, %s)", ["a", None], "a"),
        ("concat(%s * %s, ' ', %s + %s, ' ', %s)", [300, 300, 0.1, 0.2, -0.0], "90000 0.3 0.0"),
        ("to_char(timestamptz '2030-01-01 12:00' at time zone %s, 'HH24')", ["Asia/Tokyo"], "21"),
    ],
)
def test_a_value_means_what_its_constant_would(redis_shop, sql, values, note):
    queued(Account.objects).update(note=RawSQL(sql, values))
    drain_here(redis_shop)
    assert Account.objects.get().note == note, redis_shop.sql("select message from pgsluice.failed")


def test_a_bulk_call_that_is_too_long_for_one_statement_is_still_one_transaction(redis_shop):
    def accounts(hits):
        return [Account(pk=key, hits=models.Value(key) + hits, note="é") for key in range(2, 1500)]

    queued(Account.objects).bulk_create(accounts(0))
    queued(Account.objects).bulk_update(accounts(1), ["hits"])
    queued(Account.objects).bulk_update([*accounts(2), Account(pk=1, hits=-1)], ["hits"])
    with pytest.raises(InvalidWrite, match="two objects for one row"):
        queued(Account.objects).bulk_update(accounts(3) * 2, ["hits"])
    drain_here(redis_shop)
    assert redis_shop.sql("select count(*) from account where hits = id + 1") == [(1498,)]
    assert redis_shop.sql("select sqlstate from pgsluice.failed") == [("23514",)]


class Softly(models.QuerySet):
    def delete(self):
        return self.update(gone=True)


def heard(signal):
    model = new_model("heard")
    signal.connect(lambda **_: model, sender=model, weak=False)  # It keeps the model, whose id must not be reused.
    return model.objects


def inherited():
    registry = Registry()
    return new_model("child", new_model("parent", registry=registry), registry=registry).objects


def owner_of_numbered():
    owner = new_model("owner", registry=(registry := Registry()))
    manager = type("Numbering", (models.Manager,), {"create": lambda self: None})()
    key = models.ForeignKey(owner, models.CASCADE, related_name="numbered")
    new_model("numbered", registry=registry, owner=key, objects=manager)
    return owner(pk=1)


REFUSED = {
    "post_save signal": lambda: queued(heard(signals.post_save)).create(),
    "pre_delete signal": lambda: queued(heard(signals.pre_delete).all()).delete(),
    r"save\(\) of its own": lambda: queued(new_model("own", save=lambda self: None).objects).create(),
    r"delete\(\) of its own": lambda: queued(new_model("own", objects=Softly.as_manager()).objects.all()).delete(),
    r"create\(\) of its own": lambda: queued(owner_of_numbered().numbered).create(),
    "on_delete to Event": lambda: queued(Account.objects.all()).delete(),
    "inherits": lambda: queued(inherited()).update(),
    "a manager or a queryset": lambda: queued(Account(pk=1)),
    "priority": lambda: hit(priority="urgent"),
}


@pytest.mark.parametrize("has_queue", [True, False])
def test_what_django_would_do_in_python_is_refused_with_or_without_a_queue(redis_shop, has_queue):
    with override_settings(PGSLUICE={"default": redis_shop.queue_url if has_queue else ""}):
        for reason, call in REFUSED.items():
            with pytest.raises(InvalidWrite, match=reason):
                call()
        transaction.set_autocommit(False)
        with pytest.raises(InvalidWrite, match="autocommit off"):
            hit()
    assert (redis_shop.status()["queues"], Account.objects.get().hits) == ([], 0)


def test_a_default_may_read_other_tables_but_not_its_own(redis_shop):
    def numbered_by(default):
        return new_model("ticket", number=models.IntegerField(default=default))

    create_tables(ticket := numbered_by(Account.objects.count))
    queued(ticket.objects).create()
    with pytest.raises(InvalidWrite, match="on its own table"):
        queued(numbered_by(ticket.objects.count).objects).create()
    with pytest.raises(InvalidWrite, match="writes another table"):
        queued(numbered_by(lambda: Account.objects.create().pk).objects).create()
    drain_here(redis_shop)
    assert (ticket.objects.get().number, Account.objects.count()) == (1, 1)


def test_a_routed_database_with_no_queue_is_written_directly(redis_shop, monkeypatch):
    class ToOther:
        def db_for_write(self, model, **hints):
            return "other"

    monkeypatch.setattr(router, "routers", [ToOther()])
    with transaction.atomic("other"):
        assert hit().wait(0) is None
    queued(Account.objects.using("default")).update(hits=F("hits") + 10)
    assert (Account.objects.get().hits, hits_after_draining(redis_shop)) == (1, 11)


def test_tests_never_reach_the_queue(redis_shop, monkeypatch):
    utils.setup_test_environment()
    try:
        hit()
    finally:
        utils.teardown_test_environment()
    with monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict["TEST"], "NAME", redis_shop.database)
        hit()
    assert (Account.objects.get().hits, redis_shop.status()["queues"]) == (2, [])


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("redis://localhost", "is a dict"),
        ({"main": "redis://localhost"}, "names no database"),
        ({"default": 6379}, "is a URL"),
        ({"default": "http://localhost"}, r"PGSLUICE\['default'\]: "),
        ({"default": {"url": "redis://localhost", "batch_size": 5}}, "has 'batch_size'"),
        ({"default": {"url": "redis://localhost", "timeout": "5"}}, "timeout"),
    ],
)
def test_a_wrong_setting_is_reported_by_the_system_check_and_at_the_call(setting, problem):
    with override_settings(PGSLUICE=setting):
        [error] = [each for each in checks.run_checks() if each.id.startswith("pgsluice")]
        with pytest.raises(InvalidSetting, match=problem) as raised:
            producer_for("main" if "main" in setting else "default")
    assert error.msg == str(raised.value)


def test_a_search_path_that_the_service_cannot_see_is_refused(monkeypatch):
    monkeypatch.setitem(connections["default"].settings_dict, "OPTIONS", {"options": "-c search_path=tenant"})
    with override_settings(PGSLUICE={"default": f"redis://127.0.0.1:{free_port()}"}):
        assert "ALTER DATABASE" in checks.run_checks()[-1].msg
