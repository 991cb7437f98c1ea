"""Strikes at a chosen line of the library, as a signal handler could."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pgsluice

LIBRARY = str(Path(pgsluice.__file__).parent)


class Interrupted(BaseException):
    """Stands for KeyboardInterrupt, which would stop pytest."""


@contextmanager
def on_each_line(action, is_ours=lambda: True):
    """Call `action` with (file, line) before each line of the library that this thread runs."""

    def on_line(frame, event, _):
        if event == "line" and is_ours():
            action((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(LIBRARY) else None)
    try:
        yield
    finally:
        sys.settrace(before)


class Strike:
    """An action for `on_each_line`, which runs `handler` the nth time that one line is reached."""

    def __init__(self, line, nth, handler):
        self._line, self._remaining, self._handler = line, nth, handler
        self.landed = False

    def __call__(self, line):
        if line == self._line:
            self._remaining -= 1
            if self._remaining == 0:
                self.landed = True
                self._handler()


def strikes_for(lines: Counter, random, handler):
    """For each line, one strike the first time that it runs, and one at a later time if it runs again."""
    for line, times in sorted(lines.items()):
        yield Strike(line, 1, handler)
        if times > 1:
            yield Strike(line, random.randint(2, times), handler)
