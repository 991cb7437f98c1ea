"""Generated models and calls, beside Django itself on a twin database."""

import os
import random
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest

from support.django_project import create_tables, project  # isort: skip

from django.core.exceptions import FieldError
from django.db import DatabaseError, connection, transaction

from pgsluice import InvalidWrite
from pgsluice.django import flush, producer_for, queued
from support.generated_django import IDS, Generated

SETUPS = {
    "as Django comes": ("redis", {}),
    "in local time": ("postgres", {"USE_TZ": False, "TIME_ZONE": "Europe/Oslo"}),
    "bound by the server": ("redis", {"options": {"server_side_binding": True}, "TIME_ZONE": "Asia/Tokyo"}),
}
each_setup = pytest.mark.parametrize(("twins", "setup"), SETUPS.values(), ids=SETUPS, indirect=["twins"])


def new_case(seed):
    case = Generated(random.Random(seed))
    for alias in ("default", "other"):
        create_tables(case.model, alias=alias)
    return case


def outcome_of(call, alias, in_transaction=False, rolls_back=False):
    """The SQLSTATE of what the database refuses, and the class of what Django itself does."""
    try:
        with transaction.atomic(alias) if in_transaction else nullcontext():
            call()
            if in_transaction and rolls_back:
                transaction.set_rollback(True, alias)
    except DatabaseError as error:
        return getattr(error.__cause__, "sqlstate", None) or error.__cause__.pgcode
    except (FieldError, ValueError, TypeError) as error:
        return type(error)


@each_setup
def test_queued_leaves_the_tables_as_django_does(twins, setup):
    def run(seed):
        case, failures = new_case(seed), []
        for _ in range(40):
            call, objects = case.call(), case.model.objects
            in_transaction, rolls_back, background = (case.random.random() < share for share in (0.4, 0.2, 0.5))
            own = outcome_of(partial(call, objects.using("other"), lambda it: it), "other", in_transaction, rolls_back)
            wrap = partial(queued, background=background)
            ours = outcome_of(partial(call, objects, wrap), "default", in_transaction, rolls_back)
            assert ours == (None if isinstance(own, str) else own)
            failures += [own] if isinstance(own, str) and not (in_transaction and rolls_back) else []
        flush(60, check=False)
        twins.assert_agree(failures)
        return Counter(failures=len(failures), rows=case.model.objects.count())

    with project(twins.stack, twins.alone.info.dbname, **setup):
        assert connection.Database.__name__ == os.environ.get("DJANGO_DRIVER", "psycopg")
        counts = twins.each_seed(run, offset=len(setup))
    assert counts["failures"] and counts["rows"] and twins.recorder.rows


@each_setup
def test_an_instance_is_stored_as_django_stores_it_or_refused(twins, setup):
    def ways(case, db):
        """Each is pgsluice's call and then Django's, on an instance."""
        model, changes, key = case.model, case.values(), case.random.choice(IDS)

        def changed(alias):
            instance = model.objects.using(alias).filter(pk=key).first() or model(pk=key)
            vars(instance).update(changes)
            return instance

        def new(alias):
            return model(pk=key, **changes)

        def save_if_there(instance):
            return model.objects.using("other").filter(pk=key).exists() and instance.save(using="other")

        return case.random.choice(
            [
                (new, partial(db.insert, model), lambda it: it.save(using="other", force_insert=True)),
                (changed, partial(db.upsert, model), lambda it: it.save(using="other")),
                (changed, lambda it: db.update(model, it, where=it), save_if_there),
                (changed, lambda it: db.update_many(model, [it]), save_if_there),
                (new, partial(db.delete, model), lambda it: it.delete(using="other")),
            ]
        )

    def run(seed):
        case, failures, counts = new_case(seed), [], Counter()
        for _ in range(20):
            make, ours, own = ways(case, producer_for())
            try:
                ours(make("default"))
            except InvalidWrite:
                counts["refused"] += 1
                continue
            counts["stored"] += 1
            failures += filter(None, [outcome_of(partial(own, make("other")), "other")])
            flush(60, check=False)
        twins.assert_agree(failures)
        return counts

    with project(twins.stack, twins.alone.info.dbname, **setup):
        counts = twins.each_seed(run, offset=len(setup))
    assert counts["stored"] > counts["refused"] > 0


@pytest.mark.long
def test_both_hold_on_psycopg2():
    """Django chooses its driver once in a process."""
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", __file__, "-k", "comes"]
    done = subprocess.run(command, env=os.environ | {"DJANGO_DRIVER": "psycopg2"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
