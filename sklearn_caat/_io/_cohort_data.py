"""The typed contents of a cohort, which this package builds and `Cohort` wraps."""

from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._model_selection import SplitProvenance
from sklearn_caat._parsing import TimeAxis
from sklearn_caat._ragged import Floats
from sklearn_caat._records import DenseSequences, Events, Records, Schema, StaticTimes, Variables


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CohortData:
    """The fields of `Cohort`. Their names are stored in pickles."""

    subjects: pd.Index  # the subject id of each sample
    groups: np.ndarray  # the patient id of each sample
    schema: Schema
    events: Events
    variables: Variables = field(default_factory=Variables.make_empty)
    # The string table that events index.
    strings: NDArray[np.object_] = field(default_factory=lambda: np.empty(0, dtype=object))
    blocks: dict[str, DenseSequences] = field(default_factory=dict)  # by dense modality
    clock: TimeAxis = field(default_factory=TimeAxis)
    cutoffs: Floats | None = None  # each sample's truncation time, or NaN
    moments: Floats | None = None  # the prediction times of `Cohort.at`
    selection: SplitProvenance | None = None  # detects a split that divides a patient
    left_out: dict[str, int] = field(default_factory=dict)  # excluded row counts, by reason
    splits: NDArray[np.object_] | None = None  # each sample's MEDS split; "" if it has none
    held_out_selected: bool = False  # whether `Cohort.select_split` named the held-out split
    static_times: StaticTimes | None = None  # when static covariates were first recorded
    # The records before `Cohort.first` truncated them, so that a model can apply its own window.
    before_first: Records | None = None

    def __post_init__(self) -> None:
        for array in (self.groups, self.strings, self.cutoffs, self.moments, self.splits):
            if array is not None:
                array.flags.writeable = False

    @classmethod
    def from_data(cls, data: "CohortData") -> Self:
        """Wrap the fields of ``data`` in this class, without copying arrays."""
        return cls(**{item.name: vars(data)[item.name] for item in fields(CohortData)})

    def __len__(self) -> int:
        return len(self.subjects)
