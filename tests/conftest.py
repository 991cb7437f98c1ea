import os
import tempfile

import pytest

from pgsluice_ops.servers import PrivatePostgres
from support import QUEUES_BY_LENGTH, Stack, free_port, new_database
from support.stack import create_queue

# A developer's own PGSLUICE_ and libpq variables must never lead a test to a real server.
for variable in [name for name in os.environ if name.startswith("PG")]:
    del os.environ[variable]
# Containers often set this. Each of the hundreds of commands that the tests start would compile pgsluice again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session")
def postgres():
    """One server for each test process. A test that stops or reconfigures a server starts its own."""
    # Without fsync a commit still survives a crash of the server, though not of the machine.
    settings = {"fsync": "off", "full_page_writes": "off", "timezone": "UTC", "max_connections": 200}
    with (
        tempfile.TemporaryDirectory(prefix="pgsluice-") as folder,
        PrivatePostgres(folder, port=free_port(), settings=settings) as server,
    ):
        server.queue_template = new_database(server)  # Copying it is quicker than creating the tables.
        create_queue(server.url_for(server.queue_template))
        yield server


@pytest.fixture
def stack(postgres):
    with Stack(postgres) as installation:
        yield installation


@pytest.fixture(params=QUEUES_BY_LENGTH)
def any_stack(request, postgres):
    with Stack(postgres, queue=request.param) as installation:
        yield installation
