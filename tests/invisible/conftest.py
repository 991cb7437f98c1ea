import pytest

from support.twins import Twins, start_at_full_size


@pytest.fixture(scope="module")
def _twins(postgres):
    with Twins(postgres, "redis") as shared:
        yield shared


@pytest.fixture
def twins(_twins, monkeypatch):
    """Batches start at full size, so that a few hundred rows reach the fast forms."""
    start_at_full_size(monkeypatch)
    return _twins
