"""What the tests share."""

from support.optional import require, require_extension, require_program
from support.stack import COMMAND, QUEUES, QUEUES_BY_LENGTH, Stack, free_port, new_database
from support.waiting import eventually

__all__ = [
    "COMMAND",
    "QUEUES",
    "QUEUES_BY_LENGTH",
    "Stack",
    "eventually",
    "free_port",
    "new_database",
    "require",
    "require_extension",
    "require_program",
]
