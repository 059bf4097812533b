"""The `Cohort` class. This layer and those below it never import torch."""

from sklearn_caat.cohort._selection import check_held_out
from sklearn_caat.cohort._truncation import format_window
from sklearn_caat.cohort._window import apply_window
from sklearn_caat.cohort.core import Cohort

__all__ = ["Cohort", "apply_window", "check_held_out", "format_window"]
