"""Events become feature columns, then steps, then network inputs. Start at `_preprocessor`."""

from sklearn_caat._features._binning import Step
from sklearn_caat._features._channels import (
    PAPER_MAX_STEPS,
    RECONSTRUCTED_CHANNELS,
    Channels,
    Recipe,
    StepArrays,
    get_reconstructed_context_indices,
)
from sklearn_caat._features._checks import find_shifted_variables
from sklearn_caat._features._classified_values import is_wide_block, list_variables
from sklearn_caat._features._column_fitting import MAX_FIT_ROWS
from sklearn_caat._features._column_map import ColumnMap
from sklearn_caat._features._decomposition import compute_svd_components, make_incidence_matrix
from sklearn_caat._features._hashing import MIN_PATIENTS
from sklearn_caat._features._notes import TextEncoder
from sklearn_caat._features._observations import (
    EventBatch,
    SparseObservations,
    factorize_categories,
)
from sklearn_caat._features._prefixes import PrefixGroups, select_longest_prefixes
from sklearn_caat._features._preprocessor import (
    PreprocessedCohort,
    Preprocessor,
    apply_preprocessors,
)
from sklearn_caat._features._profile import InputProfile
from sklearn_caat._features._scaling import ColumnScaler, Moments
from sklearn_caat._features._step_table import StepTable
from sklearn_caat._features._table_scaling import WORD_NAME_PATTERN, TableScaler
from sklearn_caat._features._variable_table import VariableKind

__all__ = [
    "MAX_FIT_ROWS",
    "MIN_PATIENTS",
    "PAPER_MAX_STEPS",
    "RECONSTRUCTED_CHANNELS",
    "WORD_NAME_PATTERN",
    "Channels",
    "ColumnMap",
    "ColumnScaler",
    "EventBatch",
    "InputProfile",
    "Moments",
    "PrefixGroups",
    "PreprocessedCohort",
    "Preprocessor",
    "Recipe",
    "SparseObservations",
    "Step",
    "StepArrays",
    "StepTable",
    "TableScaler",
    "TextEncoder",
    "VariableKind",
    "apply_preprocessors",
    "compute_svd_components",
    "factorize_categories",
    "find_shifted_variables",
    "get_reconstructed_context_indices",
    "is_wide_block",
    "list_variables",
    "make_incidence_matrix",
    "select_longest_prefixes",
]
