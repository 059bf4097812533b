"""Compare systems by cross-validation grouped by patient, and report on one fitted model."""

from sklearn_caat.evaluation._baselines import BASELINE_NAME as BASELINE_NAME
from sklearn_caat.evaluation._baselines import make_boosting, make_linear, make_probe
from sklearn_caat.evaluation._baselines import make_default_systems as make_default_systems
from sklearn_caat.evaluation._comparison import compare
from sklearn_caat.evaluation._predictions import make_prediction_table as make_prediction_table
from sklearn_caat.evaluation._report import Report, report
from sklearn_caat.evaluation._report import check_options as check_options
from sklearn_caat.evaluation._summary import summarize

__all__ = ["Report", "compare", "make_boosting", "make_linear", "make_probe", "report", "summarize"]
