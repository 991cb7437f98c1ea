"""Release 0.1.0, which had format 1: its stored installations. version_1/README.md has more."""

import json
from contextlib import contextmanager
from pathlib import Path

from support import Stack

FOLDER = Path(__file__).with_name("version_1")


def text_of(name):
    return (FOLDER / name).read_text()


@contextmanager
def unmigrated(postgres, queue, ddl=""):
    """A stack in which no service has run. `Stack(queue="postgres")` would create this release's tables."""
    with Stack(postgres, ddl) as stack:
        if queue == "postgres":
            stack.queue, stack.redis = queue, None
            stack.queue_url = stack.env["PGSLUICE_QUEUE_URL"] = stack.database_url
        yield stack


def restore(stack, fixture):
    """Put back a stored installation, and return all that the fixture holds."""
    stored = json.loads(text_of(fixture))
    stack.sql(text_of("schema.sql") + stored["sql"])
    for key, dump in stored["redis"].items():
        stack.redis.client.restore(key, 0, bytes.fromhex(dump))
    return stored
