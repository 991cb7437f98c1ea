"""What the tests share."""

from support.optional import require, require_extension, require_program
from support.stack import COMMAND, QUEUES, Stack, free_port, new_database
from support.waiting import eventually

__all__ = [
    "COMMAND",
    "QUEUES",
    "Stack",
    "eventually",
    "free_port",
    "new_database",
    "require",
    "require_extension",
    "require_program",
]
