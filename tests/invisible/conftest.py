import pytest

from pgsluice_coordinator.schedule import sizing
from support.twins import Twins


@pytest.fixture(scope="module")
def _twins(postgres):
    with Twins(postgres, "redis") as shared:
        yield shared


@pytest.fixture
def twins(_twins, monkeypatch):
    """Batches start at full size, so that a few hundred rows reach the fast forms."""
    monkeypatch.setattr(sizing, "FIRST_ROWS", 65_535)
    return _twins
