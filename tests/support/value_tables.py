"""Round-trip one variable's values through a table and its summary features."""

import numpy as np
import pandas as pd

from sklearn_caat import SummaryFeatures

NUMBERS = [str(101 + 3 * i) for i in range(24)]


def make_value_table(values, name="x"):
    """Return a long table in which each subject has two consecutive values."""
    row_indices = np.arange(len(values))
    return pd.DataFrame(
        {"id": row_indices // 2, "t": row_indices % 2, "name": name, "value": values}
    )


def compute_summary(X, train=None):
    model = SummaryFeatures().set_output(transform="pandas").fit(X if train is None else train)
    return model.transform(X)


def extract_values(table, name="x"):
    """Return the values passed to `make_value_table`, from its summary features."""
    return table[[f"{name}_first", f"{name}_last"]].to_numpy().ravel()
