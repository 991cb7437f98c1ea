"""The SQL that is kept in files."""

from functools import cache
from importlib.resources import files


@cache
def read_text(package: str, filename: str) -> str:
    return files(package).joinpath(filename).read_text("utf-8")
