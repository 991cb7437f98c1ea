import sys

# The process ends with no clean-up, as when the platform discards it.
INVOCATION = """
import os, sys
from function_handler import handler

for event_id in sys.argv[1:]:
    handler({"id": event_id, "account": "acme", "bytes": 100}, None)
os._exit(0)
"""


def test_each_event_counts_once_though_processes_vanish_and_deliveries_repeat(stack, prepare):
    prepare(stack)
    stack.run(sys.executable, "-c", INVOCATION, "first", "second")
    stack.run(sys.executable, "-c", INVOCATION, "second", "third")
    stack.drain()
    assert stack.sql("table usage") == [("acme", 300)]
