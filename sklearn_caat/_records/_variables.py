"""The table of a cohort's variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sklearn_caat._persistence import register_storable
from sklearn_caat._ragged import Mask


@register_storable("variables")
@dataclass(frozen=True, eq=False)
class Variables:
    """A row per variable, which `Events.variable` indexes. All text columns have dtype object."""

    name: np.ndarray
    kind: np.ndarray  # "numeric", "categorical", "text" or "code" (no values)
    modality: np.ndarray  # "static" for a static covariate
    unit: np.ndarray  # as written in the values, or ""
    given: NDArray[np.integer]  # the number of values in the input
    repeated: NDArray[np.integer]  # of those, the exact duplicates, which are not stored
    empty: NDArray[np.integer]  # of those, the nulls that are not stored

    def __post_init__(self) -> None:
        for array in vars(self).values():
            array.flags.writeable = False

    @classmethod
    def from_numeric_names(cls, names: np.ndarray, modality: str) -> Self:
        """Build numeric variables of one ``modality``, without units or input counts."""
        count = len(names)
        return cls(
            names,
            np.full(count, "numeric", dtype=object),
            np.full(count, modality, dtype=object),
            np.full(count, "", dtype=object),
            *np.zeros((3, count), dtype=np.int64),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(column_parts) for column_parts in columns))

    @classmethod
    def make_empty(cls) -> Self:
        return cls.from_numeric_names(np.empty(0, dtype=object), "")

    @property
    def static(self) -> Mask:
        """A mask of the static covariates."""
        return self.modality == "static"
