"""The SQL that is kept in files, and the schema that it runs in."""

from functools import cache
from importlib.resources import files

from pgsluice.wire.names import quote_identifier


@cache
def read_text(package: str, filename: str) -> str:
    return files(package).joinpath(filename).read_text("utf-8")


def own_sql(sql: str, name: str) -> str:
    """Fill in an installation's schema. Its name has been checked to need no escaping."""
    return sql.replace("{schema}", quote_identifier(name)).replace("{name}", name)
