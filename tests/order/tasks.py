"""Coroutines that move only when a test steps them, so that the test chooses every interleaving."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Pause:
    """Awaiting this hands control back to the test, which may resume the task once `is_over` returns True."""

    is_over: Callable[[], bool] = lambda: True
    is_for_a_lock: bool = False

    def __await__(self):
        yield self


class Event:
    """Takes the place of `anyio.Event`."""

    def __init__(self):
        self._is_set = False

    def set(self):
        self._is_set = True

    def is_set(self):
        return self._is_set

    async def wait(self):
        if not self._is_set:
            await Pause(self.is_set)


class Task:
    def __init__(self, coroutine):
        self._coroutine = coroutine
        self.pause = Pause()
        self.is_done = False
        self.result = None

    @property
    def can_step(self):
        return not self.is_done and self.pause.is_over()

    def step(self, error=None):
        """Run to the next pause. An `error` is raised at the pause where the task now stands."""
        try:
            self.pause = self._coroutine.throw(error) if error else self._coroutine.send(None)
        except StopIteration as stop:
            self.is_done, self.result = True, stop.value


def run_alone(coroutine):
    """Run a coroutine that has nothing to wait for, and return its result."""
    task = Task(coroutine)
    while not task.is_done:
        assert task.can_step, "it waits for something, though nothing else is running"
        task.step()
    return task.result
