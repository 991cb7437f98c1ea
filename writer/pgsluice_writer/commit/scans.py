"""Asks the planner whether a statement has to scan a large table to find one write's rows. No I/O.

Such a statement takes about as long for thousands of writes as for one. So its batches go whole, and one at a time.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from pgsluice_writer.forms.command import Command, Reply

# In the planner's units, this is a scan of some 300,000 narrow rows, which takes tens of milliseconds.
MIN_SCAN_COST = 5000
# An index that has to be read from end to end costs at least this much for each row that it finds.
MIN_FRUITLESS_COST = 100


def explaining(command: Command) -> Command:
    sql = b"explain (format json) " + command.sql
    return replace(command, sql=sql, wants_reply=True, has_binary_reply=False, replan=True, is_kept=False)


def shows_a_scan(reply: Reply) -> bool:
    [explained] = msgspec.json.decode(reply.rows[0][0] or b"")
    return sum(_scan_costs(explained["Plan"])) >= MIN_SCAN_COST


def _scan_costs(node: dict[str, Any]) -> Iterator[float]:
    for below in node.get("Plans", ()):
        yield from _scan_costs(below)
    is_fruitless = node["Total Cost"] > MIN_FRUITLESS_COST * node["Plan Rows"]
    if "Plans" not in node and (node["Node Type"] == "Seq Scan" or is_fruitless):
        yield node["Total Cost"]
