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
    ValuesUnavailable,
    WaitTimeout,
    WriteFailed,
)
from pgsluice.transaction import Transaction
from pgsluice.wire.names import Index
from pgsluice.wire.rules import Add, Greatest, Least, Merge, OnInsert

__version__ = "0.3.0"

__all__ = [
    "Add",
    "AsyncBuffer",
    "AsyncProducer",
    "AsyncReceipt",
    "AsyncWriter",
    "Buffer",
    "Greatest",
    "Index",
    "InvalidSetting",
    "InvalidWrite",
    "Least",
    "Merge",
    "OnInsert",
    "OutcomeUnknown",
    "Producer",
    "QueueFull",
    "QueueUnavailable",
    "Receipt",
    "SluiceError",
    "Transaction",
    "ValuesUnavailable",
    "WaitTimeout",
    "WriteFailed",
    "Writer",
]
