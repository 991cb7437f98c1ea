import json
from contextlib import ExitStack, contextmanager

import pytest
from anyio.from_thread import start_blocking_portal
from typer.testing import CliRunner

from pgsluice_coordinator.service import Service
from pgsluice_ops.cli import app
from support import Stack, eventually
from support.twins import drain_here, installation_of


class Operator:
    """Runs commands, and the service, inside this process: starting Python would be most of a test's time."""

    def __init__(self, stack):
        self.stack, self.sql, self.value = stack, stack.sql, stack.value

    def __call__(self, *args, code=0, input=""):
        result = CliRunner().invoke(app, list(map(str, args)), input, self.stack.env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def refusal(self, *args, code=2, **options):
        [line] = self(*args, code=code, **options).stderr.splitlines()
        assert line.startswith("error: ")
        return line

    def drain(self):
        drain_here(self.stack)

    @contextmanager
    def serving(self):
        with start_blocking_portal() as portal:
            service = portal.call(Service, installation_of(self.stack))
            running = portal.start_task_soon(service.run)
            try:
                eventually(lambda: self.json("status")["running"], "the service runs")
                yield
            finally:
                portal.call(service.stop)
                running.result()


@pytest.fixture
def operate(postgres):
    """Makes an Operator on a new installation. It takes what Stack takes."""
    with ExitStack() as cleanup:
        yield lambda *args, **options: Operator(cleanup.enter_context(Stack(postgres, *args, **options)))
