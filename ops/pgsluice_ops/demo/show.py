"""The demo from start to end, as the user sees it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files

import psycopg
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from pgsluice import Producer, WriteFailed
from pgsluice_ops.demo import measure
from pgsluice_ops.demo.scenes import FULL_STOCK, LIKE, LOCKED_POST, POSTS, PRODUCTS, Row, Scene, scenes
from pgsluice_ops.servers import ServerUrls, private_servers
from pgsluice_ops.servers.service import running_service

FOOTNOTE = f"""\
pgsluice: one producer, timed from its first call to the last commit.
Likes, checkouts and page views are single calls through db.background(), as a
request would make them. Carts are sent in a buffer.
One statement per write: one connection, for up to {measure.SAMPLE_SECONDS:g} s of the same writes.

The servers are stopped and their data is removed. Next, try: pgsluice dev"""

console = Console(markup=False, highlight=False)


def run(scale: float) -> None:
    # The user's own PGSLUICE_ and libpq variables describe real servers, which the demo must not touch.
    for variable in [name for name in os.environ if name.startswith("PG")]:
        del os.environ[variable]
    console.print("Starting a private PostgreSQL, a private Redis and the service.")
    with (
        private_servers() as urls,
        _shop(urls, "public") as shop,
        _shop(urls, "plain") as plain_shop,
        _quiet_service(urls) as service,
        Producer(urls.queue_url) as db,
    ):
        db.update("products", {"stock": FULL_STOCK}, where={"id": 0})  # Commits once the service is up.
        measure.wait_for_commits(db, service)
        results = _results_table()
        likes, *others = scenes(scale)
        console.print(f"Queueing an application's own SQL, while it keeps post {LOCKED_POST} locked:\n  {LIKE}")
        with _beside_a_locked_row(urls, shop):
            results.add_row(*_compare(likes, db, service, shop, plain_shop))
        for scene in others:
            results.add_row(*_compare(scene, db, service, shop, plain_shop))
        _send_a_bad_write(db)
    console.print(results)
    console.print(FOOTNOTE)


@contextmanager
def _shop(urls: ServerUrls, schema: str) -> Iterator[psycopg.Connection[Row]]:
    with psycopg.connect(urls.database_url, autocommit=True, options=f"-c search_path={schema}") as connection:
        connection.execute(f"create schema if not exists {schema}")
        connection.execute(files(__package__).joinpath("schema.sql").read_bytes())
        connection.execute("insert into products select generate_series(0, %s::int), %s", [PRODUCTS - 1, FULL_STOCK])
        connection.execute("insert into posts select generate_series(0, %s::int)", [POSTS - 1])
        yield connection


@contextmanager
def _quiet_service(urls: ServerUrls) -> Iterator[subprocess.Popen[bytes]]:
    """The service, with its log shown only if something goes wrong."""
    with tempfile.TemporaryFile() as log:
        try:
            with running_service(urls, name="pgsluice", metrics_address="off", log=log) as service:
                yield service
        except measure.DemoError:
            log.seek(0)
            sys.stderr.buffer.write(log.read())
            raise


@contextmanager
def _beside_a_locked_row(urls: ServerUrls, shop: psycopg.Connection[Row]) -> Iterator[None]:
    """One write needs the locked row. The block's own tables show that it has not been applied by then."""
    with Producer(urls.queue_url) as db:
        with psycopg.connect(urls.database_url) as holder:
            holder.execute("select from posts where id = %s for update", [LOCKED_POST])
            receipt = db.execute(LIKE, [1, LOCKED_POST])
            yield
        receipt.wait(timeout=measure.COMMIT_SECONDS)
    if shop.execute("select likes from posts where id = %s", [LOCKED_POST]).fetchall() != [(1,)]:
        raise measure.DemoError("the write to the locked row was not applied once")
    console.print(f"Only the like of post {LOCKED_POST} waited. It committed when the lock was released.")


def _compare(
    scene: Scene,
    db: Producer,
    service: subprocess.Popen[bytes],
    shop: psycopg.Connection[Row],
    plain_shop: psycopg.Connection[Row],
) -> list[str]:
    """Returns its row of the results."""
    # First, so that the disk is not still busy with the scene's much larger load.
    plain_rate = measure.rate_of_plain_statements(scene, plain_shop)
    rate = _play(scene, db, service)
    measure.check_tables(scene, shop)
    writes = len(scene.actions) * scene.writes_per_action
    console.print(f"{scene.title}: {writes:,} writes committed, and the tables match what was sent.")
    return [scene.title, scene.method, f"{rate:,.0f}", f"{plain_rate:,.0f}", f"{rate / plain_rate:.1f}x"]


def _play(scene: Scene, db: Producer, service: subprocess.Popen[bytes]) -> float:
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        actions = progress.track(scene.actions, description=scene.title)
        return measure.rate_through_service(scene, actions, db, service)


def _send_a_bad_write(db: Producer) -> None:
    try:
        db.update("products", {"stock": -1}, where={"id": 0}).wait(timeout=measure.COMMIT_SECONDS)
    except WriteFailed as failure:
        console.print(f"A write that breaks a rule on purpose is kept in pgsluice.failed:\n  {failure}", soft_wrap=True)
    else:
        raise measure.DemoError("a write that breaks a check constraint was reported as committed")


def _results_table() -> Table:
    rates = [Column(title, justify="right") for title in ("pgsluice", "One statement\nper write", "Ratio")]
    return Table("Writes a second", "Sent by", *rates, box=box.SIMPLE_HEAD)
