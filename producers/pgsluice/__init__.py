"""Hand writes to PostgreSQL and move on."""

from pgsluice.async_client import AsyncBuffer, AsyncProducer, AsyncReceipt, AsyncWriter
from pgsluice.client import Buffer, Producer, Receipt, Writer
from pgsluice.errors import (
    InvalidSetting,
    InvalidWrite,
    OutcomeUnknown,
    QueueFull,
    QueueUnavailable,
    SluiceError,
    WaitTimeout,
    WriteFailed,
)
from pgsluice.transaction import Transaction
from pgsluice.wire.rules import Add

__all__ = [
    "Add",
    "AsyncBuffer",
    "AsyncProducer",
    "AsyncReceipt",
    "AsyncWriter",
    "Buffer",
    "InvalidSetting",
    "InvalidWrite",
    "OutcomeUnknown",
    "Producer",
    "QueueFull",
    "QueueUnavailable",
    "Receipt",
    "SluiceError",
    "Transaction",
    "WaitTimeout",
    "WriteFailed",
    "Writer",
]
