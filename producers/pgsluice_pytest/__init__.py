"""pytest fixtures for applications. pytest loads this at every start, so it imports nothing until one is used."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pgsluice.testing import AsyncRecordingProducer, ImmediateProducer, RecordingProducer


@pytest.fixture
def recording_producer() -> "RecordingProducer":
    """A producer that keeps its validated writes in `.writes`, with no server."""
    from pgsluice.testing import RecordingProducer

    return RecordingProducer()


@pytest.fixture
def async_recording_producer() -> "AsyncRecordingProducer":
    """As `recording_producer`, for code that awaits its writes."""
    from pgsluice.testing import AsyncRecordingProducer

    return AsyncRecordingProducer()


@pytest.fixture
def immediate_producer() -> Iterator[Callable[[Any], "ImmediateProducer"]]:
    """Call it with a psycopg connection. A failed write that no `flush` has reported fails the test."""
    from pgsluice.testing import ImmediateProducer

    producers: list[ImmediateProducer] = []

    def create(connection: Any) -> ImmediateProducer:
        producers.append(ImmediateProducer(connection))
        return producers[-1]

    yield create
    for producer in producers:
        producer.flush()
