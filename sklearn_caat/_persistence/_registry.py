"""Versioned plain data for everything that users store.

Stored state holds built-in types and NumPy arrays only, so that it outlives changes to private
modules and upgrades of torch. Private classes take part by registering under a lasting name.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from sklearn_caat._persistence._migration import migrate_attributes
from sklearn_caat._persistence._stored_records import CLASS_KEY, Fields, map_elements, stored

FORMAT_VERSION = 3

_CONSTRUCTORS: dict[str, Callable[..., object]] = {}
_REGISTERED_NAMES: dict[type, str] = {}


def register_storable[T: type](name: str) -> Callable[[T], T]:
    """Register a dataclass, or a class with ``to_state`` and ``from_state``, under ``name``."""

    def register_class(cls: T) -> T:
        _CONSTRUCTORS[name] = getattr(cls, "from_state", cls)
        _REGISTERED_NAMES[cls] = name
        return cls

    return register_class


def pack_state(attributes: Fields) -> Fields:
    """Convert an object's attributes to versioned plain data."""
    return {"format_version": FORMAT_VERSION, "attributes": _serialize_item(attributes)}


def unpack_state(state: Fields) -> Fields:
    """Rebuild the attributes that `pack_state` converted, in this release or an earlier one."""
    version_error = get_version_error(state)
    if version_error:
        raise ValueError(version_error)
    return _deserialize_fields(migrate_attributes(state["attributes"], state["format_version"]))


def get_version_error(state: Fields) -> str:
    """Return why this release cannot read ``state``, or an empty string if it can."""
    if state["format_version"] <= FORMAT_VERSION:
        return ""
    return (
        f"This was saved in format {state['format_version']} by a newer sklearn-caat; this one "
        f"reads formats up to {FORMAT_VERSION}. Upgrade sklearn-caat."
    )


def _serialize_item(item: Any) -> object:
    if type(item) not in _REGISTERED_NAMES:
        return map_elements(_serialize_item, item)
    if hasattr(item, "to_state"):
        fields = item.to_state()
    else:
        fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    serialized_fields = {name: _serialize_item(value) for name, value in fields.items()}
    return stored(_REGISTERED_NAMES[type(item)], **serialized_fields)


def _deserialize_item(item: object) -> object:
    if type(item) is dict and CLASS_KEY in item:
        return _CONSTRUCTORS[item[CLASS_KEY]](**_deserialize_fields(item["fields"]))
    return map_elements(_deserialize_item, item)


def _deserialize_fields(fields: Fields) -> Fields:
    return {name: _deserialize_item(value) for name, value in fields.items()}
