"""What a PostgreSQL URL says, with the defaults that every connection of ours needs. No I/O."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pgsluice.errors import InvalidSetting

CONNECTION_DEFAULTS = {
    "connect_timeout": "5",
    # Without these, a connection whose peer has vanished looks alive for hours. `tcp_user_timeout` is not among
    # them, since it also ends a healthy connection whose server is too busy with one statement to read the next.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "target_session_attrs": "read-write",
    "fallback_application_name": "pgsluice",
}


def connection_options(url: str) -> dict[str, Any]:
    # libpq would take the rest of such a password for the host, and repeat it in its errors.
    if re.match(r"\w+://[^/?@]*(@[^/?]*|:[^/?@]*/[^?]*)@", url.strip()):
        raise InvalidSetting("the PostgreSQL URL is ambiguous: percent-encode @ as %40, and / as %2F")
    try:
        return CONNECTION_DEFAULTS | conninfo_to_dict(url.strip()) | {"client_encoding": "UTF8"}
    except psycopg.Error:
        # libpq's own message can quote the password.
        raise InvalidSetting(
            "the PostgreSQL URL is malformed: use postgresql://user:password@host/database, percent-encoded"
        ) from None
