import re
from pathlib import Path
from random import Random

import psycopg
import pytest

from pgsluice_ops import demo
from pgsluice_ops.demo.measure import DemoError, check_tables
from pgsluice_ops.demo.scenes import carts


def test_the_demo_checks_and_times_each_scene_on_servers_of_its_own(stack):
    temporary = stack.folder / "tmp"
    temporary.mkdir()
    stack.env["TMPDIR"] = str(temporary)

    output = stack.cli("demo", "--scale", "0.01").stdout

    assert output.count("the tables match what was sent") == 5
    assert len(re.findall(r"[\d,]+ +[\d,]+ +\d+\.\dx", output)) == 5
    assert "Only the like of post 0 waited" in output
    assert "products_stock_check" in output
    assert list(temporary.iterdir()) == []
    # The environment names this stack's servers, as a user's would name real ones.
    assert stack.redis.client.dbsize() == 0
    assert stack.value("select count(*) from pg_stat_user_tables") == 0


def test_the_demos_check_notices_one_wrong_row(stack):
    stack.sql(Path(demo.__file__).with_name("schema.sql").read_text())
    scene = carts(Random(0), 30)
    with psycopg.connect(stack.database_url) as connection:
        for action in scene.actions:
            for statement in scene.statements(action):
                connection.execute(*statement)
        check_tables(scene, connection)

        connection.execute(
            "update carts set total = total + 1 where customer_id = (select min(customer_id) from carts)"
        )
        with pytest.raises(DemoError, match="lacks 1 of the rows sent, and has 1 others"):
            check_tables(scene, connection)
