"""The types of a stored model, and the keys of the ``metadata_`` that the commands save with it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # importing these loads torch
    from sklearn_caat import CAATClassifier, CAATEmbedder, CAATRegressor, CAATSurvival

type Predictor = CAATClassifier | CAATRegressor | CAATSurvival
type Model = CAATEmbedder | Predictor
type Metadata = dict[str, object]

# Model files contain these strings, so they cannot change.
READ_OPTIONS_KEY = "reading"  # of a single table
TABLE_OPTIONS_KEY = "reading_tables"  # of each of several tables
TABLE_FORMATS_KEY = "table_formats"  # the decimal mark and date order of each of several tables
PREDICTION_TIME_KEY = "prediction_time_column"
LABEL_KEY = "label_column"
EVENT_KEY = "event_class"
CLASS_NAMES_KEY = "class_names"  # the labels that a binary model encodes as 0 and 1
