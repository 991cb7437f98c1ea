"""What psycopg, psycopg2 and asyncpg each make of a statement and its values."""

from typing import Any

from sqlalchemy import Connection, exc

from pgsluice._queued.binding import Bound, with_adapters, with_constants
from pgsluice._queued.sending import IN_ERROR
from pgsluice._send.placeholders import template_of
from pgsluice.errors import InvalidWrite
from pgsluice.sqlalchemy.asyncpg_values import with_asyncpg_values
from pgsluice.sqlalchemy.recording import Statement


def bound(statement: Statement) -> Bound:
    sql, params, connection = statement
    dialect, driver = connection.dialect, connection.connection.driver_connection
    if dialect.name != "postgresql" or dialect.driver not in _BINDERS:
        raise InvalidWrite(f"queued works on psycopg, psycopg2 and asyncpg, and not on {dialect.driver}")
    ready = _BINDERS[dialect.driver](sql, params, driver)
    table = template_of(ready.query, "row", ready.values is not None).layout.shape.table
    if table.schema is None and dialect.default_schema_name != "public":
        raise InvalidWrite(
            f"{table}: this connection looks for it in the schema {dialect.default_schema_name!r}, and the service "
            "may not: give the table its schema, or use schema_translate_map"
        )
    return ready


def _for_psycopg(sql: str, params: Any, driver: Any) -> Bound:
    return with_adapters(sql, params, driver.info.parameter_status("TimeZone"), lambda: driver)


def _for_psycopg2(sql: str, params: Any, driver: Any) -> Bound:
    def quote(value: Any) -> str:
        with driver.cursor() as cursor:
            return str(cursor.mogrify("%s", [value]), "utf-8")

    return with_constants(sql, params, driver.get_parameter_status("TimeZone"), quote)


def has_failed(connection: Connection) -> bool:
    """Whether its transaction has met an error. PostgreSQL then takes a COMMIT for a ROLLBACK, and says nothing."""
    driver: Any = connection.connection.driver_connection
    if connection.dialect.driver != "asyncpg":
        return bool(driver.info.transaction_status == IN_ERROR)
    try:
        return bool(driver.is_in_transaction() and not connection.exec_driver_sql("select true").scalar())
    except exc.DBAPIError:
        return True


_BINDERS = {"psycopg": _for_psycopg, "psycopg2": _for_psycopg2, "asyncpg": with_asyncpg_values}
