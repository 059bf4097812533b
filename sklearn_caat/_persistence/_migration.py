"""Stored state of earlier formats is upgraded as plain data, one format at a time, when loaded."""

from sklearn_caat._persistence._format1 import upgrade_format1
from sklearn_caat._persistence._format2 import upgrade_format2
from sklearn_caat._persistence._stored_records import Fields

_UPGRADES = [upgrade_format1, upgrade_format2]


def migrate_attributes(attributes: Fields, version: int) -> Fields:
    """Return the attributes of a cohort or an estimator in the current format."""
    for upgrade in _UPGRADES[version - 1 :]:
        attributes = upgrade(attributes)
    return attributes
