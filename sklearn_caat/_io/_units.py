"""The units that values name in their text, as in "70 kg". A numeric variable may have only one."""

import re
from collections.abc import Iterable

from sklearn_caat._records import format_names

UNIT_SEPARATOR = ", "  # between the units of a non-numeric variable, in `Variables.unit`
# Suffixes are spelled as `parse_quantities` returns them: in lower case, and without a plural s
# or a degree sign.
_ABNORMAL_FLAGS = {"h", "l", "hh", "ll", "hi", "lo", "high", "low"}
_VOLUME_UNIT = r"[mudcnf]l|cc|(?:milli|micro|deci|centi)?lit[er]{2}"
_TIME_UNIT = r"m?s|m?sec|second|min|minute|hr|hour|d|day|wk|week|mo|mth|month|y|yr|year"
_KNOWN_UNIT = re.compile(
    rf"{_VOLUME_UNIT}|{_TIME_UNIT}|[%‰$€£].*|.*(?:/|per).*|[cfk]|[kmunp]?g|mcg|gm|gr|.*gram|kilo"
    r"|lb|pound|oz|ounce|st|[kcmun]?m|.*met[er]{2}|in|inch|inche|ft|feet|[mun]?mol|meq|[mk]?i?u"
    r"|unit|k?pa|torr|psi|atm|m?bar|[cm]m(?:hg|h2o)|k?cal|k?j|bpm|lpm|hz|m?v|c?gy|usd|eur|gbp"
)
# "L" and "H" mean litre and hour only beside another unit of the same dimension.
_DIMENSIONS_BY_AMBIGUOUS_FLAG = {"l": _VOLUME_UNIT, "h": _TIME_UNIT}


def select_known_units(suffixes: set[str]) -> set[str]:
    """Return the ``suffixes`` that are units rather than remarks or abnormal flags."""
    units = set(filter(_KNOWN_UNIT.fullmatch, suffixes))
    for flag, pattern in _DIMENSIONS_BY_AMBIGUOUS_FLAG.items():
        if flag in suffixes and any(re.fullmatch(pattern, unit) for unit in units):
            units.add(flag)
    return units


def has_several_units(suffixes: set[str]) -> bool:
    """Return whether there are several ``suffixes``, other than a laboratory's abnormal flags."""
    return len(suffixes) > 1 and not suffixes <= _ABNORMAL_FLAGS


def resolve_unit(variable_name: str, unit_lists: Iterable[str]) -> str:
    """Return the single unit in ``unit_lists``, or "". Raise if there are several.

    Each of ``unit_lists`` is one unit, or several joined by `UNIT_SEPARATOR`.
    """
    units = {unit for unit_list in unit_lists for unit in unit_list.split(UNIT_SEPARATOR)} - {""}
    if has_several_units(units):
        raise ValueError(
            f"{variable_name!r} has values in several units: {format_names(sorted(units))}. "
            "Convert them to one or, if they are labels, name it in categorical=."
        )
    return min(units, default="")
