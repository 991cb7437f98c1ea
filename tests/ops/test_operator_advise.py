"""`pgsluice advise`, and `pgsluice explain` for the writes that a table really got."""

import json
import tempfile

import pytest

from pgsluice import Add
from pgsluice_ops.servers import PrivatePostgres
from support import Stack, free_port
from support.twins import drain_here

TABLES = """create table posts (id int primary key, code text unique, likes int, at timestamptz);
            insert into posts select g, g, 0 from generate_series(0, 9) g"""
TOUCH = "update posts set likes = likes + 1, at = now() - interval '1 day' where id = %s"


@pytest.fixture
def counting_postgres():
    settings = {"fsync": "off", "shared_preload_libraries": "pg_stat_statements"}
    with (
        tempfile.TemporaryDirectory(prefix="pgsluice-") as folder,
        PrivatePostgres(folder, port=free_port(), settings=settings) as server,
    ):
        yield server


def test_advise_judges_the_databases_own_writes_and_changes_nothing(counting_postgres):
    with Stack(counting_postgres, TABLES + "; create extension pg_stat_statements") as stack:
        with stack.connect(autocommit=True) as app:
            for n in range(400):
                app.execute(TOUCH, [n % 10])
            app.execute("update posts set code = code || 'x' where id = 1")
            app.execute("update posts set likes = 1 + 2 * likes + (3 + 4) where id = 1")
            app.execute("update posts set code = pg_backend_pid() where id = 1")
            app.execute("select * from posts")
        advice = json.loads(stack.cli("advise", "--json").stdout)
        assert (advice[0]["calls"], advice[0]["merges_repeats"]) == (400, True)
        reasons = " ".join(each["reason"] for each in advice)
        assert all(words in reasons for words in ("they change code", "cannot be parsed", "producers may not")), reasons
        assert not any(each["query"].startswith("select") for each in advice)
        assert "400 calls" in stack.cli("advise").stdout
        assert stack.value("select to_regnamespace('pgsluice')") is None


def test_advise_says_how_to_get_the_extension(stack):
    assert "CREATE EXTENSION pg_stat_statements" in stack.cli("advise", check=False).stderr
    stack.sql("create extension pg_stat_statements")
    assert "has not loaded" in stack.cli("advise", check=False).stderr


def test_explain_reports_the_writes_that_a_table_really_got(stack):
    stack.sql(TABLES)
    assert "These are examples" in stack.cli("explain", "posts").stdout
    with stack.producer().buffered() as buffer:
        for n in range(200):
            buffer.update("posts", {"likes": Add(1)}, where={"id": n % 3})
        for n in range(30):
            buffer.execute("update posts set code = %s where id = %s", [f"new {n}", 1])
    drain_here(stack)
    counter, renaming = json.loads(stack.cli("explain", "posts", "--json").stdout)["operations"]
    assert (counter["operation"], sum(counter["writes"].values())) == ("update by id of Add(likes)", 200)
    assert counter["writes"]["merged"] > 100
    assert renaming["operation"] == "update posts set code = $1 where id = $2"
    assert renaming["writes"] == {"reference": 30}
    assert "not merged, because they change code" in stack.cli("explain", "posts").stdout
