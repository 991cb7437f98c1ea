"""The Python on a write's path, stage by stage, for one full batch. Run `pytest benchmarks`."""

import math
import tempfile

import anyio
import psycopg
import pytest

from pgsluice._send.drafts import Draft, number
from pgsluice._send.encode import layout_of
from pgsluice.wire.message import batch_limit
from pgsluice.wire.names import parse_target
from pgsluice_benchmarks.workloads.readings import COLUMNS, Readings
from pgsluice_coordinator.schedule.backlog import Backlog, StreamState
from pgsluice_coordinator.schedule.cut import Cut, cut
from pgsluice_coordinator.schedule.room import Room
from pgsluice_coordinator.schedule.sizing import Costs
from pgsluice_coordinator.schedule.window import Chunk
from pgsluice_ops.servers import PrivatePostgres
from pgsluice_writer.batch import Message, Part
from pgsluice_writer.catalog.facts import Declared
from pgsluice_writer.catalog.load import load_for_tool
from pgsluice_writer.decode.body import ContentReader
from pgsluice_writer.decode.runs import runs_of
from pgsluice_writer.forms.arrays import unnest_command
from pgsluice_writer.forms.binary_copy import copy_data
from pgsluice_writer.order.plan import plan

WIDTH = 5
ROWS = batch_limit(WIDTH)
TABLE = parse_target("readings")
# This batch, and an earlier one that is still uncommitted.
WRITES = list(Readings("upsert", "buffered", 2 * ROWS, table_rows=1_000_000).writes())
EARLIER, BATCH = WRITES[:ROWS], WRITES[ROWS:]

each_message_size = pytest.mark.parametrize("rows_a_message", [1, 4096])


@pytest.fixture(scope="module")
def database_url():
    with tempfile.TemporaryDirectory(prefix="pgsluice-") as folder, PrivatePostgres(folder) as server:
        yield server.url


@pytest.fixture(scope="module")
def tables(database_url):
    """The table as the service would see it. The server is needed for nothing that is timed."""

    async def load():
        async with await psycopg.AsyncConnection.connect(database_url, autocommit=True) as connection:
            await connection.execute(f"create table readings ({COLUMNS}, primary key (id))")
            return await load_for_tool(connection, [TABLE], Declared())

    return anyio.run(load)


def encode(rows, rows_a_message, operation="upsert"):
    layout = layout_of("row", operation, "readings", tuple(rows[0]))
    messages = []
    for start in range(0, len(rows), rows_a_message):
        draft = Draft(layout.channel, "normal", None)
        for row in rows[start : start + rows_a_message]:
            draft.add(layout, layout.encode(tuple(row.values())))
        messages += number([draft], start + 1)
    return messages


def opened(envelopes):
    content_of, parts = ContentReader(envelopes[0].channel).content_of, []
    for position, each in enumerate(envelopes, 1):
        content, size = content_of(each.body, each.rows), len(each.body)
        message = Message("producer", each.first, each.rows, each.body, content, each.channel, position, size=size)
        parts.append(Part(message, 0, each.rows))
    return parts


def decode(envelopes, tables):
    return runs_of(opened(envelopes), tables)


@pytest.mark.benchmark(group="encode")
@each_message_size
def test_encode(benchmark, rows_a_message):
    assert sum(message.rows for message in benchmark(encode, BATCH, rows_a_message)) == ROWS


@pytest.mark.benchmark(group="decode")
@each_message_size
def test_decode(benchmark, tables, rows_a_message):
    [run] = benchmark(decode, encode(BATCH, rows_a_message), tables)
    assert run.block.rows == [tuple(row.values()) for row in BATCH]


@pytest.mark.benchmark(group="cut")
@each_message_size
def test_cut(benchmark, tables, rows_a_message):
    messages = encode(WRITES, rows_a_message)

    def full_window():
        """A cut takes what it cuts, so each round needs its own."""
        parts, backlog, costs, name = opened(messages), Backlog(), Costs(), messages[0].channel
        state = StreamState(name, len(WRITES), sum(part.message.size for part in parts), 1, len(parts), WIDTH, 0)
        backlog.update([state], [], now=0, replayed=False)
        backlog.describe(backlog.channels[name], tables)
        backlog.streams[name].take_in(Chunk(parts, through=len(parts)))
        costs.learn({parts[0].message.content.work: ROWS}, seconds=0.01)
        cuts.append(Cut(Room(costs)))
        return (backlog, backlog.channels[name], cuts[-1], 1.0, math.inf), {}

    cuts = []
    benchmark.pedantic(cut, setup=full_window, rounds=20)
    assert sum(part.rows for part in cuts[-1].parts) == ROWS


@pytest.mark.benchmark(group="plan")
@pytest.mark.parametrize("beside_another_batch", [False, True])
def test_plan(benchmark, tables, beside_another_batch):
    busy = [plan(decode(encode(EARLIER, ROWS), tables)).touched] if beside_another_batch else []
    planned = benchmark(plan, decode(encode(BATCH, ROWS), tables), busy)
    assert sum(len(step.block) for step in planned.early + planned.late) == ROWS
    assert bool(planned.late) == beside_another_batch


@pytest.mark.benchmark(group="render")
def test_render_unnest(benchmark, tables):
    [run] = decode(encode(BATCH, ROWS), tables)
    command = benchmark(lambda: unnest_command(run.statement, run.block, False))
    assert b"unnest" in command.sql


@pytest.mark.benchmark(group="render")
def test_render_copy(benchmark, tables, database_url):
    [run] = decode(encode(BATCH, ROWS, "insert"), tables)
    with psycopg.connect(database_url) as connection:
        data = benchmark(lambda: copy_data(connection, run.statement, run.block))
    assert bytes(data).count(b"reading ") == ROWS
