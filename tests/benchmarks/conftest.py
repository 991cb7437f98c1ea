import pytest

from support import Stack

USER_TABLES = """create table readings (id int primary key, n int); insert into readings values (1, 1);
                 create table steady as select * from readings"""


@pytest.fixture
def own_servers(postgres):
    """Servers that are in use. Their tables have the benchmark's names, and must end as they began."""
    with Stack(postgres, USER_TABLES) as stack:
        stack.redis.client.set("{pgsluice}:theirs", "kept")
        yield stack
        assert stack.sql("table readings union all table steady") == [(1, 1), (1, 1)]
        assert stack.sql("select nspname from pg_namespace where nspname like '%bench%'") == []
        assert stack.redis.client.keys() == [b"{pgsluice}:theirs"]
        assert stack.redis.client.info("commandstats").keys().isdisjoint({"cmdstat_config|set"})
