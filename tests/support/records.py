"""Convert a cohort's contents to hashes and plain lists, for comparison."""

import joblib
import numpy as np

from sklearn_caat._parsing import find_informative_strings


def hash_contents(X):
    """Hash a cohort's contents, ignoring the format of its source."""
    events = {name: np.array(array) for name, array in vars(X.events).items()}
    # A text file also keeps the spelling 12.0, which matters only if it is a category.
    tokens = events["token"]
    is_numeric = (X.variables.kind == "numeric")[events["variable"]]
    tokens[is_numeric & (tokens >= 0) & ~find_informative_strings(X.strings)[tokens]] = -1
    used_tokens, tokens[tokens >= 0] = np.unique(tokens[tokens >= 0], return_inverse=True)
    strings = X.strings[used_tokens].tolist()
    variables = [
        X.variables.name.tolist(),
        X.variables.kind.tolist(),
        X.variables.modality.tolist(),
    ]
    ids = X.subjects.tolist(), X.groups.tolist()
    return joblib.hash(repr((ids, variables, strings, X.clock))), joblib.hash(events)


def list_events(X, sample):
    """List a sample's (time, variable, value): None for a static time or a code's value."""
    events = X.events
    rows = []
    for row in range(events.start[sample], events.stop[sample]):
        if events.token[row] >= 0:
            value = X.strings[events.token[row]]
        elif np.isnan(events.value[row]):
            value = None
        else:
            value = round(events.value[row], 4)
        time = None
        if np.isfinite(events.time[row]):
            time = X.clock.to_index(np.array([events.time[row]]))[0]
        rows.append((time, X.variables.name[events.variable[row]], value))
    return rows
