"""The service's log, as text or JSON lines, on standard error."""

import json
import logging
from datetime import UTC, datetime

from pgsluice_ops.text import printable, without_passwords

# A JSON line has each of these that its record has.
FIELDS = ("destination", "sqlstate", "cause", "writes", "failed_id", "application", "tags")


def configure_logs(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    # Libraries' own debugging lines can quote commands and their values.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("pgsluice").setLevel(level.upper())
    # It warns of each query that is cancelled, as some are at every stop.
    logging.getLogger("psycopg").setLevel(logging.ERROR)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Further lines are indented, so that no name can pass for a record of its own.
        message = "\n    ".join(map(printable, without_passwords(super().format(record)).split("\n")))
        return f"{_time(record)} {record.levelname:<7} {message}"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = without_passwords(super().format(record))
        fields = {name: value for name in FIELDS if (value := getattr(record, name, None)) is not None}
        return json.dumps({"time": _time(record), "level": record.levelname.lower(), "message": message} | fields)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
