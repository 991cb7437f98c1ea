from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def prepare(monkeypatch):
    """Give a stack the examples' tables, and make the examples importable and pointed at its queue."""

    def prepare(stack):
        stack.sql((EXAMPLES / "schema.sql").read_text())
        stack.env["PYTHONPATH"] = str(EXAMPLES)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setenv("PGSLUICE_QUEUE_URL", stack.queue_url)

    return prepare
