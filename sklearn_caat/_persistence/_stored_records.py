"""A registered class is stored as a record: a dict of its registered name and its fields."""

from collections.abc import Callable, Mapping
from typing import Any

Fields = dict[str, Any]
Upgrade = Callable[[Fields], Fields]
CLASS_KEY = "__class__"


def stored(name: str, /, **fields: object) -> Fields:
    """Return the record of the class that is registered as ``name``."""
    return {CLASS_KEY: name, "fields": fields}


def map_elements(function: Callable[[object], object], item: object) -> object:
    """Apply ``function`` to each element of a dict, list or tuple. Return other items unchanged."""
    if type(item) is dict:
        return {key: function(value) for key, value in item.items()}
    if type(item) is list or type(item) is tuple:
        return type(item)(map(function, item))
    return item


def upgrade_records(attributes: Fields, upgrades: Mapping[str, Upgrade]) -> Fields:
    """Replace each nested record, innermost first, by its class's function of its fields."""

    def upgrade_item(item: object) -> object:
        item = map_elements(upgrade_item, item)
        if type(item) is dict and item.get(CLASS_KEY) in upgrades:
            return upgrades[item[CLASS_KEY]](item["fields"])
        return item

    return {name: upgrade_item(value) for name, value in attributes.items()}


def rename_fields(fields: Fields, new_names: Mapping[str, str]) -> Fields:
    return {new_names.get(name, name): value for name, value in fields.items()}
