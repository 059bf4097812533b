"""Constraints on the values of parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np


@dataclass(frozen=True)
class Constraint:
    """A predicate on a parameter's value, and the text that completes "... must be"."""

    is_valid: Callable[[object], bool]
    description: str


def require_integer(minimum: int) -> Constraint:
    """Return the constraint of an integer, but not a bool, of at least ``minimum``."""

    def is_valid(value: object) -> bool:
        is_bool = isinstance(value, bool)
        return isinstance(value, Integral) and not is_bool and int(value) >= minimum

    return Constraint(is_valid, f"a whole number of at least {minimum}")


def require_one_of(*choices: object) -> Constraint:
    """Return the constraint of a scalar that equals one of ``choices``."""

    def is_valid(value: object) -> bool:
        is_scalar = np.asarray(value).ndim == 0  # an array would be compared elementwise
        return is_scalar and value in choices

    return Constraint(is_valid, " or ".join(map(repr, choices)))


def require_any(*constraints: Constraint) -> Constraint:
    """Return the union of ``constraints``."""

    def is_valid(value: object) -> bool:
        return any(constraint.is_valid(value) for constraint in constraints)

    return Constraint(is_valid, " or ".join(constraint.description for constraint in constraints))


def _is_positive_number(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < np.inf


def _is_fraction(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < 1


def _is_class_weight(value: object) -> bool:
    if isinstance(value, str):
        return value == "balanced"
    return value is None or isinstance(value, Mapping)


POSITIVE_NUMBER = Constraint(_is_positive_number, "a positive number")
FRACTION = Constraint(_is_fraction, "at least 0 and below 1")
BOOLEAN = require_one_of(True, False)
CLASS_WEIGHT = Constraint(_is_class_weight, "None, 'balanced' or a dict of weights by class")


def check_arguments(constraint: Constraint, **arguments: object) -> None:
    """Raise ``ValueError`` for the first of a function's ``arguments`` that is invalid."""
    for name, value in arguments.items():
        if not constraint.is_valid(value):
            raise ValueError(f"{name} must be {constraint.description}. Got {value!r} instead.")


def check_heads_divide_width(width: int, n_heads: int) -> None:
    """Raise ``ValueError`` unless ``width`` splits evenly into ``n_heads`` attention heads."""
    if width % n_heads:
        raise ValueError(f"width={width} must be a multiple of n_heads={n_heads}.")
