"""The planner never loses a write, and never swaps two that conflict."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pgsluice.wire.message import batch_limit
from pgsluice.wire.names import Name
from pgsluice.wire.shape import Shape
from pgsluice_writer import oids
from pgsluice_writer.block import Block
from pgsluice_writer.catalog.closure import Closure, Need, Packing
from pgsluice_writer.catalog.model import Column, Table, UniqueIndex
from pgsluice_writer.decode.runs import Run
from pgsluice_writer.order.plan import plan
from pgsluice_writer.order.rounds import rounds
from pgsluice_writer.statement import effects
from pgsluice_writer.statement.binding import bind

COLUMNS = {name: Column(name, oids.INT4, 1007) for name in ["id", "code", "n", "tag"]}
KEY = UniqueIndex(("id",), primary=True)
PARENT = Table(
    Name("s", "p"),
    families=frozenset("p"),
    descendants=frozenset("c"),
    columns=COLUMNS,
    unique=(KEY,),
    referenced=frozenset(["id"]),
)
CHILD = Table(
    Name("s", "c"),
    families=frozenset("c"),
    ancestors=frozenset("p"),
    columns=COLUMNS,
    unique=(KEY, UniqueIndex(("code",))),
    referencing=frozenset(["n"]),
)
# The last value of every row is a tag that tells it from all others.
SHAPES = [
    ("insert", ("id", "code", "n", "tag"), ()),
    ("upsert", ("id", "n", "tag"), ()),
    ("update", ("n",), ("id", "tag")),
    ("update", ("code",), ("id", "tag")),
    ("update", ("id",), ("code", "tag")),
    ("delete", (), ("id", "tag")),
]
STATEMENTS = [bind(Shape(op, table.name, *names), table) for table in (PARENT, CHILD) for op, *names in SHAPES]
writes = st.lists(
    st.tuples(
        st.sampled_from(STATEMENTS), st.lists(st.sampled_from([0, 1, 2, "1", 1.0, None]), min_size=1, max_size=4)
    ),
    max_size=14,
)
seeded = settings(derandomize=True, max_examples=300, deadline=None)


def runs_from(drawn, first_tag=0):
    tags = iter(range(first_tag, first_tag + 1000))
    return [
        Run(statement, Block([(*[key] * (len(statement.columns) - 1), next(tags)) for key in keys]))
        for statement, keys in drawn
    ]


def must_follow(newer, older):
    """Said in terms of what SQL does, without the planner's effects."""
    (statement, row), (older_statement, older_row) = newer, older

    def finds_by(each):
        return each.shape.where[0] if each.shape.where else "id"

    def sets(each, column):
        return each.verb == "update" and column in each.shape.columns

    if statement.table is older_statement.table:
        one_row = None in (row[0], older_row[0]) or float(row[0]) == float(older_row[0])
        compete = statement.table is CHILD and all(
            each.verb in ("insert", "delete") or sets(each, "code") for each in (statement, older_statement)
        )
        moves = sets(statement, "id") or sets(older_statement, "id")
        return one_row or compete or moves or finds_by(statement) != finds_by(older_statement)
    parent, child = (statement, older_statement) if statement.table is PARENT else (older_statement, statement)
    refers = child.inserts or sets(child, "n")
    return parent.verb == "delete" or sets(parent, "id") or (parent is older_statement and parent.inserts and refers)


def flatten(runs):
    return [(run.statement, row) for run in runs for row in run.block.rows]


@seeded
@given(writes)
def test_each_write_runs_once_and_after_all_that_it_conflicts_with(drawn):
    runs = runs_from(drawn)
    sent, planned = flatten(runs), plan(runs)
    order = [row[-1] for step in planned.early for row in step.block.rows]
    assert sorted(order) == list(range(len(sent))) and not planned.late
    for at, newer in enumerate(sent):
        for earlier, older in enumerate(sent[:at]):
            assert not must_follow(newer, older) or order.index(earlier) < order.index(at)


@seeded
@given(writes, writes)
def test_nothing_runs_early_that_conflicts_with_an_uncommitted_batch_or_a_late_write(first, second):
    before, runs = runs_from(first, 1000), runs_from(second)
    planned = plan(runs, [plan(before).touched])
    early = {row[-1] for step in planned.early for row in step.block.rows}
    waiting = flatten(before)
    for write in flatten(runs):
        if write[1][-1] in early:
            assert not any(must_follow(write, older) for older in waiting)
        else:
            waiting.append(write)
    assert len(early) + sum(len(step.block) for step in planned.late) == len(flatten(runs))


families = st.frozensets(st.sampled_from("abcdefgh"), max_size=1)
any_effects = st.builds(
    effects.Effects,
    unbounded=st.sampled_from([False, False, False, True]),
    **{name: families for name, default in effects.Effects._field_defaults.items() if default == frozenset()},
)


@seeded
@given(any_effects, any_effects)
def test_the_quick_proof_that_two_are_unrelated_agrees_with_the_full_rule(older, newer):
    assert not (effects.are_unrelated(older.concerns, newer.concerns) and effects.must_follow(older, newer))


def test_tables_that_only_code_joins_keep_their_order():
    def insert_into(name, **reach):
        code = {"insert": Closure(Need(Packing.STATEMENT_EACH), **reach)}
        table = Table(Name("s", name), families=frozenset(name), columns=COLUMNS, code=code)
        return bind(Shape("insert", table.name, ("id", "tag")), table)

    plain = insert_into("a")
    for reach in ({"reads": frozenset("a")}, {"writes": frozenset("a")}, {"unbounded": True}):
        with_code = insert_into("b", **reach)
        steps = plan(runs_from([(plain, [1]), (with_code, [1]), (plain, [2])])).early
        assert [step.statement for step in steps] == [plain, with_code, plain]


def test_only_the_shared_rows_wait_for_an_earlier_batch():
    update = STATEMENTS[2]
    earlier = plan([Run(update, Block([(0, key, 0) for key in range(100)]))]).touched
    planned = plan([Run(update, Block([(0, key, 0) for key in range(98, 200)]))], [earlier])
    assert [row[1] for step in planned.late for row in step.block.rows] == [98, 99]


def test_interleaved_shapes_regroup_into_one_step_each():
    runs = [Run(STATEMENTS[at], Block([(key,) * len(STATEMENTS[at].columns)])) for key in range(50) for at in (0, 6, 2)]
    assert [step.statement for step in plan(runs).early] == [STATEMENTS[at] for at in (0, 6, 2)]


def test_statements_are_cut_to_the_parameter_limit_from_the_real_width():
    block = Block([(key, 0, 0, 0) for key in range(40_000)])
    assert list(map(len, rounds(STATEMENTS[0], block, range(40_000)))) == [16_383, 16_383, 7234]
    assert [batch_limit(width) for width in (0, 3, 18)] == [65_535, 21_845, 3640]
