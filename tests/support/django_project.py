"""Django, set up once in a test's own process. Its databases are pointed at each test's in turn."""

import os
import secrets
import sys
from contextlib import contextmanager
from unittest.mock import patch

import django
from django.apps.registry import Apps
from django.conf import settings

if os.environ.get("DJANGO_DRIVER") == "psycopg2":
    with patch.dict(sys.modules, psycopg=None):
        import django.db.backends.postgresql.base

        imported = dict(sys.modules)
    sys.modules.update({name: module for name, module in imported.items() if module})

ALIASES = ("default", "other")
settings.configure(
    DATABASES={alias: {"ENGINE": "django.db.backends.postgresql", "NAME": "unset"} for alias in ALIASES},
    INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.postgres", "pgsluice.django"],
    USE_TZ=True,
    TIME_ZONE="UTC",
    DEFAULT_AUTO_FIELD="django.db.models.AutoField",
)
django.setup()


@contextmanager
def project(stack, other=None, options=None, queue=None, **overrides):
    """The database "default" is the stack's, and has its queue. "other" has none, and is named by `other`."""
    from django.db import connections
    from django.test import override_settings

    from pgsluice.django import producer_for

    for alias, name in zip(ALIASES, (stack.database, other or stack.database), strict=True):
        server = {"HOST": "127.0.0.1", "PORT": stack.postgres.port, "USER": "postgres", "OPTIONS": dict(options or {})}
        settings.DATABASES[alias].update(server, NAME=name)
        connections[alias] = connections.create_connection(alias)
    with override_settings(PGSLUICE={"default": queue or stack.queue_url}, **overrides):
        try:
            yield
        finally:
            connections.close_all()
            producer_for().close()


class Registry(Apps):
    """Its models belong to no installed application."""

    def __init__(self):
        super().__init__([])

    def get_models(self, **_):
        return [model for models in self.all_models.values() for model in models.values()]

    def clear_cache(self):
        for model in self.get_models():
            model._meta._expire_cache()


def new_model(table, /, *bases, registry=None, meta=None, **members):
    """Models see one another only within a registry."""
    from django.db import models

    options = {"app_label": f"app_{secrets.token_hex(4)}", "db_table": table, "apps": registry or Registry()}
    members |= {"__module__": __name__, "Meta": type("Meta", (), options | (meta or {}))}
    return type(table.title(), bases or (models.Model,), members)


def create_tables(*models, alias="default"):
    from django.db import connections

    with connections[alias].schema_editor() as editor:
        for model in models:
            editor.create_model(model)
