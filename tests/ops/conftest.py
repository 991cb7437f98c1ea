import json
from contextlib import ExitStack, contextmanager

import anyio
import pytest
from anyio.from_thread import start_blocking_portal
from typer.testing import CliRunner

from pgsluice_coordinator.installation import Installation
from pgsluice_coordinator.service import Service
from pgsluice_ops.cli import app
from support import Stack, eventually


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
        async def run():
            await self._service(until_empty=True).run()

        anyio.run(run)

    @contextmanager
    def serving(self):
        with start_blocking_portal() as portal:
            service = portal.call(self._service)
            running = portal.start_task_soon(service.run)
            try:
                eventually(lambda: self.json("status")["running"], "the service runs")
                yield
            finally:
                portal.call(service.stop)
                running.result()

    def _service(self, **options):
        return Service(Installation.of(self.stack.database_url, self.stack.queue_url), **options)


@pytest.fixture
def operate(postgres):
    """Makes an Operator on a new installation. It takes what Stack takes."""
    with ExitStack() as cleanup:
        yield lambda *args, **options: Operator(cleanup.enter_context(Stack(postgres, *args, **options)))
