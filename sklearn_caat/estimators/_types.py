"""The types of the arguments that several estimators share."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sklearn_caat.cohort import Cohort

type CohortLike = Cohort | pd.DataFrame | ArrayLike  # the inputs of `to_cohort`
type ClassWeight = Mapping[Hashable, float] | str | None
type RandomStateLike = int | np.random.RandomState | None
type Window = dict[str, float | None]  # as in `Schema.window`
