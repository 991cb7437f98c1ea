"""Keeps large writes from filling the service's memory together.

A batch is small, unless it is one large write or transaction, which cannot be divided. A worker needs up to ten times
its *weight* to apply it. So the large writes that are in flight together may weigh no more than the largest one can.
"""

from pgsluice.wire.counting import MAX_VALUES
from pgsluice.wire.message import MAX_MESSAGE_BYTES
from pgsluice_coordinator.schedule.sizing import MAX_BATCH_BYTES
from pgsluice_writer.batch import Message

_VALUE_BYTES = MAX_MESSAGE_BYTES // MAX_VALUES


def weight_of(message: Message) -> int:
    """0 unless it is large."""
    content = message.content
    weight = max(message.size, message.rows * content.width * _VALUE_BYTES) if content.is_indivisible else message.size
    return weight if weight > MAX_BATCH_BYTES else 0


def must_wait(weight: int, weight_in_flight: int) -> bool:
    return weight > 0 and weight_in_flight > 0 and weight + weight_in_flight > MAX_MESSAGE_BYTES
