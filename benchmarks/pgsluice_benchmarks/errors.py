"""Why a run gave no figure."""


class BenchError(Exception):
    """A run cannot go on. The message is one line, with the cause and the fix."""


class BadInput(BenchError):
    """An option, or the SLO's file, has to change."""


class WrongResult(BenchError):
    """The tables do not hold what was sent, so the run's speed means nothing."""


class Skipped(BenchError):
    """A workload cannot run here. The report says so, and the others go on."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
