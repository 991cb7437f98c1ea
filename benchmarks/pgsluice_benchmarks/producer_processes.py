"""Producers in processes of their own, which start once and serve many runs.

A job is a generator function. Each `step` runs it to its next `yield`, so that the caller decides when
sending starts, and can keep preparation out of the timing. `time.monotonic` is one clock for them all.
"""

import multiprocessing
import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from pgsluice_benchmarks.errors import BenchError, one_line

Steps = Generator[Any, Any, None]

# Often enough for `watch` to take samples. A reply ends the wait at once.
WATCH_SECONDS = 0.05


class _Member:
    def __init__(self) -> None:
        # A forked child would inherit open connections, and the locks of the progress bar's thread.
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end,), daemon=True)
        self.process.start()
        far_end.close()

    def reply(self) -> Any:
        try:
            reply = self.pipe.recv()
        except (EOFError, OSError):
            raise BenchError("a producer process died: if memory ran out, lower --scale") from None
        if isinstance(reply, BenchError):
            raise reply
        return reply

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Team:
    """The processes that run one job."""

    def __init__(self, members: list[_Member]) -> None:
        self._members = members

    def begin_step(self, value: object = None) -> None:
        """`value` is what the job's last `yield` gives it."""
        for member in self._members:
            member.pipe.send(("step", value))

    def step_is_done(self) -> bool:
        return all(member.pipe.poll() for member in self._members)

    def results(self, watch: Callable[[], None] = lambda: None) -> list[Any]:
        """What each process yielded. `watch` raises if there is no use in waiting."""
        for member in self._members:
            while not member.pipe.poll(WATCH_SECONDS):
                watch()
        return [member.reply() for member in self._members]

    def step(self, value: object = None, watch: Callable[[], None] = lambda: None) -> list[Any]:
        self.begin_step(value)
        return self.results(watch)


class ProducerProcesses:
    def __init__(self) -> None:
        self._idle: list[_Member] = []

    @contextmanager
    def hire(self, job: Callable[..., Steps], arguments: Iterable[tuple[object, ...]]) -> Iterator[Team]:
        """One process for each tuple of arguments, already run to the job's first `yield`."""
        members: list[_Member] = []
        try:
            for own in arguments:
                members.append(self._idle.pop() if self._idle else _Member())
                members[-1].pipe.send(("start", (job, own)))
            team = Team(members)
            team.results()
            yield team
            for member in members:
                member.pipe.send(("close", None))
            team.results()
        except BaseException:
            for member in members:
                member.kill()
            raise
        self._idle += members

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which ends this process.
    with suppress(EOFError, OSError):
        while True:
            order, value = pipe.recv()
            try:
                if order == "start":
                    job, arguments = value
                    steps = job(*arguments)
                    reply = next(steps)
                else:
                    reply = steps.send(value) if order == "step" else steps.close()
            except Exception as error:
                reply = BenchError(f"a producer failed with {type(error).__name__}: {one_line(error)}")
            pipe.send(reply)
