"""What a Django update costs the application: queued in the background, against Django's own call."""

import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from psycopg.conninfo import conninfo_to_dict

from pgsluice_benchmarks.bench import Bench
from pgsluice_benchmarks.configuration import install
from pgsluice_benchmarks.errors import Skipped
from pgsluice_benchmarks.figures import Baseline, Reading, Target
from pgsluice_benchmarks.producer_processes import ProducerProcesses, Steps
from pgsluice_benchmarks.scratch import Address, scratch_space
from pgsluice_benchmarks.servers import on_queue
from pgsluice_benchmarks.service import running_service

CALLS, ROWS = 5_000, 100


def django_update(bench: Bench) -> Iterator[Reading]:
    if find_spec("django") is None:
        raise Skipped("it needs Django: install django")
    calls = bench.scaled(CALLS)
    for queue in bench.queues:
        bench.progress.doing(on_queue("Django", queue))
        processes = ProducerProcesses()  # Django is set up once in a process, so each run needs a new one.
        with scratch_space(bench.servers, queue) as scratch:
            scratch.connection.execute(
                f"""create table {scratch.schema}.posts (id integer primary key, likes integer not null);
                    insert into {scratch.schema}.posts select generate_series(0, {ROWS - 1}), 0"""
            )
            install(scratch)
            try:
                with running_service(scratch) as service, processes.hire(_update, [(scratch.address, calls)]) as team:
                    [(own, queued)] = team.step(watch=service.check_alive)
            finally:
                processes.close()
            scratch.expect("the likes", f"select sum(likes) from {scratch.schema}.posts", (2 * (calls + 1),))
        work, baseline = (
            on_queue("A queued Django update's CPU in the application", queue),
            Baseline("Django's own", own),
        )
        yield Reading(work, queued, "µs", baseline, Target(1, at_most=True))


def _update(address: Address, calls: int) -> Steps:
    posts = _set_up_django(address)
    from django.db.models import F

    from pgsluice.django import flush, queued

    def microseconds_each(wrap: Callable[[Any], Any]) -> float:
        for count in (1, calls):  # The first connects.
            started_at = time.process_time()
            for number in range(count):
                wrap(posts.filter(pk=number % ROWS)).update(likes=F("likes") + 1)
            flush()
        return (time.process_time() - started_at) / calls * 1e6

    yield None
    yield microseconds_each(lambda rows: rows), microseconds_each(lambda rows: queued(rows, background=True))


def _set_up_django(address: Address) -> Any:
    import django
    from django.conf import settings
    from django.db import models

    options = conninfo_to_dict(address.database_url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": options.pop("dbname", "postgres"),
        "OPTIONS": options,
    }
    queue = {"url": address.queue_url, "name": address.name}
    settings.configure(DATABASES={"default": database}, PGSLUICE={"default": queue})
    django.setup()

    class Post(models.Model):  # type: ignore[misc]
        id, likes = models.IntegerField(primary_key=True), models.IntegerField()

        class Meta:
            app_label, db_table = "bench", f'"{address.schema}"."posts"'

    return Post.objects
