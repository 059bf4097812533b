"""The calibrated SVM head of the default systems."""

from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.calibration import CalibratedClassifierCV


class RareClassCalibratedClassifier(CalibratedClassifierCV):
    """Exclude a class with one training sample, which cannot be in both calibration folds."""

    def fit(self, X: NDArray, y: ArrayLike) -> Self:
        labels = np.asarray(y)
        sample_mask = pd.Series(labels).duplicated(keep=False).to_numpy()
        super().fit(X[sample_mask], labels[sample_mask])
        return self
