import secrets
from contextlib import ExitStack

import pytest
from anyio.from_thread import start_blocking_portal

from pgsluice_coordinator.installation import Installation
from queues.ends import Queue
from support import QUEUES, Stack


@pytest.fixture(scope="package")
def servers(postgres):
    with Stack(postgres) as stack, start_blocking_portal() as portal:
        yield stack, portal


@pytest.fixture(params=QUEUES)
def queue(request, servers):
    """An empty queue with a leader attached. Tests share the servers, and each has an installation of its own."""
    stack, portal = servers
    url = stack.queue_url if request.param == "redis" else stack.database_url
    with ExitStack() as cleanup:
        yield Queue(Installation.of(stack.database_url, url, f"q{secrets.token_hex(4)}"), portal, cleanup)
