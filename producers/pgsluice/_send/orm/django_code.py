"""Finds what Django would do in Python, or on its own connection, around a statement. The service could do none of it.

Each function gives the reason, or an empty string if there is nothing.
"""

from functools import lru_cache
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import DO_NOTHING, signals
from django.db.models.deletion import Collector, get_candidate_relations_to_delete


@lru_cache(maxsize=4096)
def why_overridden(kinds: tuple[type, ...], *methods: str) -> str:
    """A related manager is Django's own subclass of the model's manager."""
    for kind in (base for each in kinds for base in each.__mro__):
        for method in methods:
            if not is_djangos(vars(kind).get(method)):
                return f"{kind.__name__} has a {method}() of its own"
    return ""


def is_djangos(code: object) -> bool:
    return code is None or str(getattr(code, "__module__", "")).startswith("django.")


def why_spread_out(model: Any) -> str:
    return "it inherits from a model with a table of its own" if model._meta.concrete_model._meta.parents else ""


def why_inserting_reads(model: Any) -> str:
    return "order_with_respect_to reads the table for each new row" if model._meta.order_with_respect_to else ""


def why_saving_needs_python(model: Any) -> str:
    overridden = why_overridden((model,), "save", "save_base")
    return overridden or _why_heard(model, "pre_save", "post_save") or why_inserting_reads(model)


def why_deleting_needs_python(model: Any) -> str:
    if Collector(using="default").can_fast_delete(model._base_manager.none()):
        return ""
    relations = get_candidate_relations_to_delete(model._meta)
    children = [each.related_model.__name__ for each in relations if each.on_delete is not DO_NOTHING]
    cascade = f"Django itself applies on_delete to {children[0] if children else 'its related rows'}"
    return _why_heard(model, "pre_delete", "post_delete") or cascade


def why_tables_are_hidden(connection: Any) -> str:
    """The same name may then mean one table to the application, and another to the service."""
    if type(connection)._cursor is not BaseDatabaseWrapper._cursor:
        return f"the backend {connection.settings_dict['ENGINE']} prepares each cursor, perhaps to choose a schema"
    if "search_path" in str(connection.settings_dict["OPTIONS"].get("options", "")):
        return "OPTIONS sets a search_path that the service cannot see: set it with ALTER DATABASE instead"
    return ""


def _why_heard(model: Any, *names: str) -> str:
    heard = [name for name in names if getattr(signals, name).has_listeners(model)]
    return f"its {heard[0]} signal has a receiver" if heard else ""
