"""The planner never loses a write, and never swaps two that conflict."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pgsluice.wire.message import Shape, batch_limit
from pgsluice.wire.names import Name
from pgsluice_writer import oids
from pgsluice_writer.catalog.model import Column, Reach, Table, UniqueIndex
from pgsluice_writer.order.plan import Run, plan
from pgsluice_writer.order.rounds import rounds
from pgsluice_writer.statement.statement import bind

COLUMNS = {name: Column(name, oids.INT4, 1007) for name in ["id", "code", "n", "tag"]}
KEY = UniqueIndex(("id",), primary=True)
PARENT = Table(
    Name("s", "p"),
    Reach(frozenset("p"), descendants=frozenset("c")),
    columns=COLUMNS,
    unique=(KEY,),
    referenced=frozenset(["id"]),
)
CHILD = Table(
    Name("s", "c"),
    Reach(frozenset("c"), ancestors=frozenset("p")),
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
TEMPLATES = [bind(Shape(op, table.name, *names), table) for table in (PARENT, CHILD) for op, *names in SHAPES]
writes = st.lists(
    st.tuples(st.sampled_from(TEMPLATES), st.lists(st.sampled_from([0, 1, 2, "1", 1.0, None]), min_size=1, max_size=4)),
    max_size=14,
)
seeded = settings(derandomize=True, max_examples=300, deadline=None)


def runs_from(drawn, first_tag=0):
    tags = iter(range(first_tag, first_tag + 1000))
    return [
        Run(statement, [(*[key] * (len(statement.columns) - 1), next(tags)) for key in keys])
        for statement, keys in drawn
    ]


def must_follow(newer, older):
    """Said in terms of what SQL does, without the planner's footprints."""
    (statement, row), (older_template, older_row) = newer, older

    def finds_by(each):
        return each.shape.where[0] if each.shape.where else "id"

    def sets(each, column):
        return each.verb == "update" and column in each.shape.columns

    if statement.table is older_template.table:
        one_row = None in (row[0], older_row[0]) or float(row[0]) == float(older_row[0])
        compete = statement.table is CHILD and all(
            each.verb in ("insert", "delete") or sets(each, "code") for each in (statement, older_template)
        )
        moves = sets(statement, "id") or sets(older_template, "id")
        return one_row or compete or moves or finds_by(statement) != finds_by(older_template)
    parent, child = (statement, older_template) if statement.table is PARENT else (older_template, statement)
    refers = child.inserts or sets(child, "n")
    return parent.verb == "delete" or sets(parent, "id") or (parent is older_template and parent.inserts and refers)


def flatten(runs):
    return [(run.statement, row) for run in runs for row in run.rows]


@seeded
@given(writes)
def test_each_write_runs_once_and_after_all_that_it_conflicts_with(drawn):
    runs = runs_from(drawn)
    sent, planned = flatten(runs), plan(runs)
    order = [row[-1] for step in planned.early for row in step.rows]
    assert sorted(order) == list(range(len(sent))) and not planned.late
    for at, newer in enumerate(sent):
        for earlier, older in enumerate(sent[:at]):
            assert not must_follow(newer, older) or order.index(earlier) < order.index(at)


@seeded
@given(writes, writes)
def test_nothing_runs_early_that_conflicts_with_an_uncommitted_batch_or_a_late_write(first, second):
    before, runs = runs_from(first, 1000), runs_from(second)
    planned = plan(runs, [plan(before).touched])
    early = {row[-1] for step in planned.early for row in step.rows}
    waiting = flatten(before)
    for write in flatten(runs):
        if write[1][-1] in early:
            assert not any(must_follow(write, older) for older in waiting)
        else:
            waiting.append(write)
    assert len(early) + sum(len(step.rows) for step in planned.late) == len(flatten(runs))


def test_only_the_shared_rows_wait_for_an_earlier_batch():
    update = TEMPLATES[2]
    earlier = plan([Run(update, [(0, key, 0) for key in range(100)])]).touched
    planned = plan([Run(update, [(0, key, 0) for key in range(98, 200)])], [earlier])
    assert [row[1] for step in planned.late for row in step.rows] == [98, 99]


def test_interleaved_shapes_regroup_into_one_step_each():
    runs = [Run(TEMPLATES[at], [(key,) * len(TEMPLATES[at].columns)]) for key in range(50) for at in (0, 6, 2)]
    assert [step.statement for step in plan(runs).early] == [TEMPLATES[at] for at in (0, 6, 2)]


@seeded
@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 3)), min_size=1, max_size=40))
def test_merged_increments_reach_the_same_total_and_the_same_extremes(rows):
    statement = bind(Shape("increment", PARENT.name, ("n",), ("id",)), PARENT)
    statements = list(rounds(statement, rows, [key for _, key in rows]))

    def history(increments, key):
        totals = [0]
        for amount, _ in filter(lambda row: row[1] == key, increments):
            totals.append(totals[-1] + amount)
        return totals[-1], max(totals), min(totals)

    assert len(statements) <= 3
    assert all(len({key for _, key in each.rows}) == len(each.rows) for each in statements)
    for key in range(4):
        assert history([row for each in statements for row in each.rows], key) == history(rows, key)


def test_statements_are_cut_to_the_parameter_limit_from_the_real_width():
    rows = [(key, 0, 0, 0) for key in range(40_000)]
    assert [len(each.rows) for each in rounds(TEMPLATES[0], rows, range(40_000))] == [16_383, 16_383, 7234]
    assert [batch_limit(width) for width in (0, 3, 18)] == [65_535, 21_845, 3640]
