"""The example site, under the servers that such a site really runs in."""

import re
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from pgsluice_ops.servers import PrivateRedis
from support import QUEUES, Stack, free_port
from support.waiting import eventually

ROOT = Path(__file__).parents[2]
SITE = ROOT / "examples" / "django_site"
# It is shorter than a producer's own timeout, which a request that waited for Redis would use up.
STALL_SECONDS = 20


class Site:
    def __init__(self, stack, python, cleanup):
        self._stack, self._python, self._cleanup = stack, python, cleanup
        self.port, self.sent, self._log = free_port(), Counter(), stack.folder / "site.log"
        (folder := stack.folder / "broker").mkdir()
        broker = cleanup.enter_context(PrivateRedis(folder, port=free_port()))
        database = {"PGHOST": "127.0.0.1", "PGPORT": str(stack.postgres.port), "PGUSER": "postgres"}
        stack.env |= database | {"PGDATABASE": stack.database, "BROKER_URL": broker.url, "PYTHONPATH": str(SITE)}
        self.manage("migrate", "--run-syncdb")
        stack.sql("insert into shop_product values (1, 0, 0)")

    @property
    def log(self):
        return self._log.read_text()

    def manage(self, *arguments):
        return self._stack.run(self._python, SITE / "manage.py", *arguments)

    def start(self, *command):
        log = self._cleanup.enter_context(self._log.open("a"))
        options = {"env": self._stack.env, "cwd": self._stack.folder, "stdout": log, "stderr": log}
        process = self._cleanup.enter_context(subprocess.Popen([self._python, "-m", *command], **options))
        self._cleanup.callback(process.terminate)
        return process

    def start_web(self, *command):
        process = self.start(*command)
        eventually(self._is_listening, "the site listens")
        return process

    def get(self, path):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self.port}{path}", timeout=STALL_SECONDS) as reply:
            assert reply.status == 200

    def visit(self, times):
        for _ in range(times):
            for path in ("/products/1", "/products/1/buy", "/products/1/buy?declined"):
                self.get(path)
            self.sent += Counter(views=1, sold=1, events=1)

    def arrived(self):
        [counts] = self._stack.sql("select views, sold, (select count(*) from shop_event) from shop_product")
        return Counter(dict(zip(("views", "sold", "events"), counts, strict=True)))

    def restart_workers(self, gunicorn):
        ended = self.log.count("Worker exiting")
        gunicorn.send_signal(signal.SIGHUP)
        eventually(lambda: self.log.count("Worker exiting") >= ended + 2, "the old workers end")

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def site_on(postgres, queue="redis", python=sys.executable):
    with Stack(postgres, queue=queue) as stack, ExitStack() as cleanup:
        site = Site(stack, python, cleanup)
        cleanup.callback(lambda: print(site.log))
        yield stack, site


def run_through_restarts_and_an_outage(stack, site):
    stack.serve()
    # Each of Celery's children ends with os._exit, after a few tasks.
    celery = site.start("celery", "--app=shop.tasks", "worker", "--concurrency=1", "--max-tasks-per-child=3", "-linfo")
    gunicorn = site.start_web("gunicorn", "shop.servers:wsgi", "--workers=2", f"--bind=127.0.0.1:{site.port}")
    site.visit(5)
    site.restart_workers(gunicorn)
    site.visit(5)
    eventually(lambda: site.arrived() == site.sent, "every write arrives")
    if stack.redis:
        stack.redis.crash()
        site.visit(1)
        site.restart_workers(gunicorn)
        site.visit(1)
        stack.redis.start()
    site.visit(2)
    eventually(lambda: site.log.count("succeeded in") == site.sent["sold"], "every task has run")
    for process in (gunicorn, celery):
        process.terminate()
        assert process.wait(60) == 0
    eventually(lambda: not any(each["depth"] for each in stack.status()["queues"]), "the queue is empty")
    reported = sum(map(int, re.findall(r"(\d+) background writes could not be sent", site.log)))
    assert site.arrived().total() + reported == site.sent.total(), site.log
    assert bool(reported) == bool(stack.redis)
    assert stack.sql("table pgsluice.failed") == []


@pytest.mark.long
@pytest.mark.parametrize("queue", QUEUES)
def test_each_write_arrives_or_is_reported_and_no_request_stalls(postgres, queue):
    with site_on(postgres, queue) as (stack, site):
        run_through_restarts_and_an_outage(stack, site)


def test_its_own_tests_reach_no_queue_and_uvicorn_sends_what_it_holds_as_it_ends(postgres):
    with site_on(postgres) as (stack, site):
        assert "Ran 2 tests" in site.manage("test", "shop").stderr
        assert stack.redis.client.keys() == []
        uvicorn = site.start_web("uvicorn", "shop.servers:asgi", f"--port={site.port}")
        stack.redis.crash()
        site.get("/products/1")
        uvicorn.terminate()
        uvicorn.wait(60)
        assert "1 background writes could not be sent" in site.log


@pytest.mark.long
@pytest.mark.timeout(600)
def test_it_runs_on_psycopg2_with_only_the_producer_installed(postgres, tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    shutil.copytree(ROOT / "producers", tmp_path / "source" / "producers", ignore=shutil.ignore_patterns("*.pyc"))
    for step in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-m", "a"]):
        run("git", "-C", "source", *step)
    run(sys.executable, "-m", "venv", "venv")
    python = str(tmp_path / "venv" / "bin" / "python")
    pip = [python, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "source/producers/")
    run(*pip, "install", "--no-compile", "django", "celery", "packaging", "gunicorn", "psycopg2-binary")
    for source in (*tmp_path.glob("*.whl"), f"git+{(tmp_path / 'source').as_uri()}#subdirectory=producers"):
        run(*pip, "uninstall", "--yes", "pgsluice-producer")
        run(*pip, "install", "--no-compile", source)
        installed = set(re.findall(r"^[\w-]+", run(*pip, "list", "--format=freeze").lower(), re.MULTILINE))
        assert "pgsluice-producer" in installed and not installed & {"psycopg", "typer", "rich", "pgsluice"}
        with site_on(postgres, python=python) as (stack, site):
            assert "Ran 2 tests" in site.manage("test", "shop").stderr
            run_through_restarts_and_an_outage(stack, site)
