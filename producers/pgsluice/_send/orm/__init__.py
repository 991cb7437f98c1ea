"""Django's and SQLAlchemy's classes as tables, and their instances as rows. Neither is imported unless it is in use."""

import sys
from functools import lru_cache
from typing import Any

from pgsluice._send.orm.model import Model


def model_of(target: object) -> Model | None:
    """None unless it is an ORM's class or table."""
    return _model_of(target) if isinstance(target, type) or hasattr(type(target), "to_metadata") else None


@lru_cache(maxsize=4096)
def _model_of(target: Any) -> Model | None:
    django, sqlalchemy = sys.modules.get("django.db.models"), sys.modules.get("sqlalchemy")
    if django and isinstance(target, type) and issubclass(target, django.Model):
        from pgsluice._send.orm.django import DjangoModel

        return DjangoModel(target)
    if sqlalchemy and (inspected := sqlalchemy.inspect(target, raiseerr=False)) is not None:
        from pgsluice._send.orm.sqlalchemy import SqlAlchemyModel

        return SqlAlchemyModel(inspected)
    return None
