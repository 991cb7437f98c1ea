"""Everything that pgsluice raises at its users."""


class SluiceError(Exception):
    """The root of every pgsluice error."""

    accepted: int = 0
    """From a `*_many` call or a buffer: how many rows were accepted before this error."""


class InvalidSetting(SluiceError, ValueError):
    """A URL, name or other setting cannot be used."""


class InvalidWrite(SluiceError, ValueError):
    """The write cannot be sent as given. It was not accepted."""


class QueueFull(SluiceError):
    """The queue had no room for the whole timeout. The write was not accepted."""


class QueueUnavailable(SluiceError):
    """The queue cannot be reached, or cannot be trusted. The write was not accepted."""


class OutcomeUnknown(SluiceError):
    """The write may or may not have been accepted, or committed."""


class WaitTimeout(SluiceError, TimeoutError):
    """The write was not yet committed when the wait ended. It is still queued."""


class WriteFailed(SluiceError):
    """The database refused the write. It is kept in the failed table."""

    def __init__(self, message: str, sqlstate: str = "", row: int | None = None, failed: int = 1) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate
        self.row = row
        """From a `*_many` call's receipt: the index of the first row that failed, counted from 0."""
        self.failed = failed
        """From a `*_many` call's receipt: how many of its rows failed."""


class ValuesUnavailable(SluiceError):
    """The write is committed, but the values that `returning` asked for cannot be given."""
