"""How a command ends when it cannot do what was asked."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum


class ExitCode(IntEnum):
    INCOMPLETE = 1
    MISTAKE = 2
    SERVER = 3
    WRITES_REMAIN = 4


class CommandError(Exception):
    """One line, which names the cause and the fix."""

    def __init__(self, message: str, code: ExitCode = ExitCode.MISTAKE) -> None:
        super().__init__(message)
        self.code = code


@contextmanager
def explained() -> Iterator[None]:
    """Turn each error that is not a bug into a CommandError."""
    import psycopg

    from pgsluice.errors import InvalidSetting, InvalidWrite, SluiceError
    from pgsluice_writer.errors import Cause, Setback

    try:
        yield
    except (InvalidSetting, InvalidWrite) as error:
        raise CommandError(str(error)) from None
    except SluiceError as error:
        raise CommandError(str(error), ExitCode.SERVER) from None
    except Setback as error:
        variable = "PGSLUICE_QUEUE_URL" if error.cause == Cause.QUEUE else "PGSLUICE_DATABASE_URL"
        check = "the password" if error.cause == Cause.SIGN_IN else f"that server, and {variable}"
        message = f"{error.reason.rstrip('.')}; check {check}"
        raise CommandError(message, ExitCode.SERVER) from None
    except psycopg.Error as error:
        fix = "use the service's role" if error.sqlstate == "42501" else "see the server's log"
        raise CommandError(f"the database failed: {first_line(error)}; {fix}", ExitCode.SERVER) from None


def first_line(error: Exception) -> str:
    return " ".join(str(error).partition("\n")[0].split())
