"""A Pydantic model, which SQLModel's are too."""

from typing import Any


def unset_fields(record: Any) -> set[str]:
    """It is empty for anything but a Pydantic model."""
    if not hasattr(type(record), "model_fields_set"):
        return set()
    names = type(record).model_fields.keys() - record.model_fields_set
    return {name for name in names if not _was_changed_in_place(record, name)}


def _was_changed_in_place(record: Any, name: str) -> bool:
    """Pydantic does not see `page.tags.append(…)`."""
    value, field = vars(record).get(name), type(record).model_fields[name]
    if hasattr(type(value), "model_fields_set"):
        is_filled_in = field.default_factory is type(value)  # Its own defaults may differ each time.
        if is_filled_in:
            return len(unset_fields(value)) < len(type(value).model_fields)
    elif not isinstance(value, list | dict | set | bytearray):
        return False
    return bool(value != field.get_default(call_default_factory=True, validated_data=vars(record)))
