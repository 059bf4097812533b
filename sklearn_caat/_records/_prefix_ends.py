"""The link from each prefix's last step to its record. `_features._prefixes` has a diagram."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class PrefixEnds:
    """Where each prefix diverges from its record, with one entry per prefix.

    A prefix consists of the first ``shared_step_count`` steps of its record and one last step.
    Arrays of steps hold all records first, and then the last step of each prefix.
    """

    record_index: NDArray[np.integer]
    shared_step_count: NDArray[np.integer]
    # Whether the last step equals the record's step at that position, whose output can be reused.
    ends_on_step: NDArray[np.bool_]

    @classmethod
    def make_empty(cls) -> Self:
        """Return the value for samples that share no record."""
        indices = np.empty(0, dtype=np.int64)
        return cls(indices, indices, np.empty(0, dtype=bool))

    def __len__(self) -> int:
        return len(self.record_index)

    def take(self, indices: NDArray[np.integer]) -> Self:
        """Select the prefixes at ``indices``."""
        return type(self)(
            self.record_index[indices], self.shared_step_count[indices], self.ends_on_step[indices]
        )
