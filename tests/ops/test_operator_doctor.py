import secrets

import pytest

from support import free_port


def findings(op, *args, code=0):
    return {each["check"]: (each["level"], each["text"]) for each in op.json("doctor", *args, code=code)}


def as_new_role(op, options=""):
    role = f"role_{secrets.token_hex(4)}"
    op.sql(f"create role {role} login {options}")
    return role, ("--database-url", op.stack.postgres.url_for(op.stack.database, role))


def test_sound_servers_have_no_problem(operate):
    op = operate(redis_options=["--maxmemory", "1gb"])
    with op.serving():
        found, lines = findings(op), op("doctor").stdout.splitlines()
    assert {check for check, (level, _) in found.items() if level != "ok"} == {"fsync", "role"}
    assert {
        "database",
        "redis",
        "persistence",
        "eviction",
        "connections",
        "grants",
        "indexes",
    } <= found.keys()
    assert len(lines) == len(found)


def test_a_redis_that_forgets_is_a_problem_unless_that_was_accepted(operate):
    op = operate(redis_options=["--appendonly", "no", "--maxmemory-policy", "allkeys-lru"])
    found = findings(op, code=1)
    assert "appendonly yes" in found["persistence"][1]
    assert "noeviction" in found["eviction"][1]
    found = findings(op, "--queue-url", f"{op.stack.queue_url}?durability=unchecked&eviction=unchecked")
    assert found["persistence"][0] == found["eviction"][0] == "warning"


@pytest.mark.parametrize(
    ("options", "level"),
    [
        (["--appendfsync", "everysec"], "warning"),
        (["--no-appendfsync-on-rewrite", "yes"], "warning"),
        (["--rename-command", "CONFIG", ""], "note"),
    ],
)
def test_a_late_sync_is_a_warning_and_an_unknown_one_a_note(operate, options, level):
    assert findings(operate(redis_options=options))["persistence"][0] == level


def test_each_server_is_checked_though_the_other_is_down(operate):
    op, place = operate(), f"me:hunter2@127.0.0.1:{free_port()}"
    found = findings(op, "--database-url", f"postgresql://{place}/db", code=1)
    assert (found["database"][0], found["redis"][0]) == ("problem", "ok")
    other = findings(op, "--queue-url", f"redis://{place}/0", code=1)
    assert (other["database"][0], other["redis"][0]) == ("ok", "problem")
    assert "hunter2" not in str([found, other])


def test_a_role_with_no_rights_is_set_up_by_the_printed_schema(operate):
    op = operate("create table t (id int)")
    role, as_role = as_new_role(op, "connection limit 10")
    assert "cannot create" in findings(op, *as_role, code=1)["schema"][1]
    op.sql(op("schema", "--owner", role).stdout + f"grant insert on t to {role}")
    assert "the role's CONNECTION LIMIT" in findings(op, *as_role, code=1)["connections"][1]
    op.stack.producer().insert("t", {"id": 1})
    op.stack.cli("serve", "--until-empty", *as_role)
    assert op.sql("table t") == [(1,)]
    op.sql(f"revoke insert on t from {role}")
    assert "GRANT INSERT ON t" in findings(op, *as_role, code=1)["grants"][1]


def test_an_update_key_with_no_index_is_found_and_the_fix_works(operate):
    op = operate('create table t (id int primary key, "E-mail" text, n int)')
    db = op.stack.producer()
    db.update("t", {"n": 1}, where={"id": 1})
    db.update("t", {"n": 1}, where={"E-mail": "a"})
    op.drain()
    level, text = findings(op, code=1)["indexes"]
    assert level == "warning"
    op.sql(text[text.index("CREATE INDEX") :])
    assert findings(op, code=1)["indexes"][0] == "ok"


def test_writes_in_the_queue_that_is_not_read_are_found(operate):
    op = operate()
    op.drain()
    op.stack.producer(op.stack.database_url).insert("t", {"id": 1})
    assert findings(op, code=1)["other queue"][0] == "warning"
