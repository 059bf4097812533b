"""One-versus-others attention, a supervised method of multimodal fusion."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from torch import nn

from sklearn_caat._networks import OvONetwork, SequenceDataset
from sklearn_caat._records import Layout
from sklearn_caat._validation import (
    CLASS_WEIGHT,
    FRACTION,
    Constraint,
    check_heads_divide_width,
    require_integer,
)
from sklearn_caat.cohort import Cohort
from sklearn_caat.estimators._labels import LogitClassifierMixin
from sklearn_caat.estimators._skorch import SupervisedSkorchEstimator
from sklearn_caat.estimators._types import ClassWeight


@dataclass(eq=False, repr=False)
class OvOClassifier(LogitClassifierMixin, SupervisedSkorchEstimator):
    """OvO: an LSTM for each modality, fused by attention against the mean of the others.

    A cohort needs at least two modalities; static covariates count as one. An array cannot name
    any, so it is a single modality that attends to itself. Other parameters are those of
    `LSTMClassifier`, without its layer sizes.

    Parameters
    ----------
    width : int, default=64
        The width of each modality's encoder.
    n_heads : int, default=4
        The number of parts that an encoding is split into. Attention runs across them, so it must
        be at least 2.

    Examples
    --------
    >>> from sklearn_caat.datasets import make_cohort
    >>> simulated = make_cohort(20, random_state=0)
    >>> model = OvOClassifier(max_epochs=1).fit(simulated.data, simulated.outcomes["died"])
    >>> model.predict_proba(simulated.data).shape
    (20, 2)
    """

    _constraints: ClassVar[dict[str, Constraint]] = SupervisedSkorchEstimator._constraints | {
        "dropout": FRACTION,
        "width": require_integer(2),
        "n_heads": require_integer(2),
        "class_weight": CLASS_WEIGHT,
    }

    width: int = 64
    _: KW_ONLY
    n_heads: int = 4
    dropout: float = 0.2
    class_weight: ClassWeight = None

    def _fit_preprocessor(self, X: Cohort, seed: int) -> SequenceDataset:
        check_heads_divide_width(self.width, self.n_heads)
        dataset = super()._fit_preprocessor(X, seed)
        if len(self.input_.modality_widths) < 2 and X.schema.layout != Layout.BARE:
            raise ValueError(
                "OvO compares modalities, but this cohort has one. Divide its variables with "
                "modalities= when building it, or use LSTMClassifier."
            )
        return dataset

    def _build_network(self) -> nn.Module:
        return OvONetwork(
            self.input_.modality_widths,
            int(self.width),
            int(self.n_heads),
            self._get_output_count(),
            float(self.dropout),
        )
