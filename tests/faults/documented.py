"""An installation as docs/deployment.md sets it up, with a producer that keeps writing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import redis

from faults import manual
from faults.counting import LOG
from pgsluice import OutcomeUnknown, QueueUnavailable
from support import Stack, eventually

TABLES = f"create table orders (id serial primary key, total int check (total >= 0)); {LOG}"


class Documented:
    """`stack.sql` is the administrator's. Commands and producers have the documented roles and users."""

    def __init__(self, stack):
        self.stack, self.service = stack, None
        stack.sql(
            manual.block("deployment.md", "create role pgsluice_service") + "grant insert on log to pgsluice_service"
        )
        stack.sql(manual.block("deployment.md", "create role pgsluice_backup"))
        self.use_database(stack.database)
        if stack.redis:
            (users := stack.folder / "users.acl").write_text(manual.block("deployment.md", "user default off"))
            stack.redis.options += ("--aclfile", str(users))
            self.restart_redis()
            stack.env |= {
                "PGSLUICE_QUEUE_URL": self.redis_url("pgsluice_service"),
                "REDIS_URL": f"redis://127.0.0.1:{stack.redis.port}/1",
                "BACKUP_REDIS_PASSWORD": "PASSWORD",
                "ADMIN_REDIS_PASSWORD": "PASSWORD",
                "REDIS_FOLDER": str(stack.redis.home),
            }
        manual.run_block(stack, "deployment.md", "pgsluice schema")
        stack.sql(manual.block("deployment.md", "create role pgsluice_producer"))

    def use_database(self, name):
        stack = self.stack
        stack.database_url = stack.postgres.url_for(name)
        stack.env |= {
            "ADMIN_URL": stack.database_url,
            "PGSLUICE_DATABASE_URL": stack.postgres.url_for(name, "pgsluice_service"),
            "BACKUP_DATABASE_URL": stack.postgres.url_for(name, "pgsluice_backup"),
        }
        self.database_producer_url = stack.postgres.url_for(name, "pgsluice_producer")
        if not stack.redis:
            stack.env["PGSLUICE_QUEUE_URL"] = stack.env["PGSLUICE_DATABASE_URL"]

    def redis_url(self, user):
        return f"redis://{user}:PASSWORD@127.0.0.1:{self.stack.redis.port}/1"

    def producer(self, **options):
        url = self.redis_url("pgsluice_producer") if self.stack.redis else self.database_producer_url
        return self.stack.producer(url, **options)

    def restart_redis(self):
        self.stack.redis.crash()
        self.stack.redis.start()
        self.stack.redis.client = redis.Redis.from_url(self.redis_url("admin"))
        eventually(self._redis_has_loaded, "Redis has loaded its data")

    def start(self):
        self.service = self.stack.serve()

    def stop(self):
        self.service.terminate()
        self.service.wait(30)

    def run(self, page, containing, **variables):
        return manual.run_block(self.stack, page, containing, **variables)

    @contextmanager
    def under_load(self):
        """Yields the numbers that have been accepted for the table `log`, as a list that keeps growing."""
        db, accepted, stop = self.producer(timeout=0.5), [], threading.Event()

        def keep_writing():
            while not stop.wait(0.01):
                try:
                    db.insert("log", {"n": len(accepted)}, idempotency_key=str(len(accepted)))
                    accepted.append(len(accepted))
                except (QueueUnavailable, OutcomeUnknown):
                    continue

        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(keep_writing)
            try:
                eventually(lambda: len(accepted) > 10 or writing.done(), "the load has begun")
                yield accepted
                so_far = len(accepted)
                eventually(lambda: len(accepted) > so_far or writing.done(), "the load goes on")
            finally:
                stop.set()
            writing.result()

    def _redis_has_loaded(self):
        return not self.stack.redis.client.info("persistence")["loading"]


@contextmanager
def documented(postgres, queue="redis", ddl=""):
    """Roles belong to the whole server, so `postgres` must be the test's own."""
    options = ("--maxmemory", "16gb", "--repl-diskless-sync-delay", "0")
    with Stack(postgres, f"{TABLES}; {ddl}", redis_options=options) as stack:
        if queue == "postgres":
            stack.redis.crash()
            stack.redis = None
        yield Documented(stack)
