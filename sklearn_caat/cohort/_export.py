"""Export of a cohort's contents as DataFrames."""

import numpy as np
import pandas as pd

from sklearn_caat._io import CohortData
from sklearn_caat._parsing import find_informative_strings
from sklearn_caat._records import STATIC_TIME, USER_MISSING_CODE, DenseSequences, normalize_name
from sklearn_caat.cohort._alignment import make_sample_index


def export_events(X: CohortData) -> pd.DataFrame:
    """Return the timed events and dense values as a long table. Implements `Cohort.to_events`."""
    tables = [_tabulate_events(X, static=False), *map(_tabulate_block, X.blocks.values())]
    non_empty_tables = [table for table in tables if len(table)]
    table = pd.concat(non_empty_tables or tables[:1])
    table = table.sort_values(["sample", "time"], kind="stable", ignore_index=True)
    table["time"] = X.clock.to_index(table["time"].to_numpy())
    subject_column = X.subjects.name or "subject"
    sample_index = make_sample_index(X)
    names = subject_column if sample_index.nlevels == 1 else [subject_column, "prediction_time"]
    labels = sample_index[table.pop("sample")].to_frame(index=False, name=names)
    return labels.join(table)


def export_static_covariates(X: CohortData) -> pd.DataFrame:
    """Return a row per sample and a column per covariate. Implements `Cohort.to_static`."""
    keys = ["sample", "variable"]
    rows = _tabulate_events(X, static=True)
    is_code = rows["variable"].isin(X.variables.name[X.variables.kind == "code"])
    if is_code.any():
        rows["value"] = rows["value"].astype(object).mask(is_code, True)
    rows = rows.drop_duplicates([*keys, "value"])  # such as 58 and 58.0
    is_multivalued = rows.duplicated(keys, keep=False)  # MEDS allows this
    if is_multivalued.any():
        texts = rows["value"][is_multivalued].map(lambda v: normalize_name(v, keep_case=True))
        joined_texts = texts.groupby([rows[key] for key in keys]).transform("; ".join)
        rows = rows.assign(value=rows["value"].astype(object).mask(is_multivalued, joined_texts))
    table = rows.drop_duplicates(keys).pivot(index="sample", columns="variable", values="value")
    table = table.reindex(index=range(len(X)), columns=X.variables.name[X.variables.static])
    return table.infer_objects().set_axis(make_sample_index(X)).rename_axis(columns=None)


def export_steps(X: CohortData, block: DenseSequences) -> pd.DataFrame:
    """Return the contiguous ``block`` with a row per step. Implements `Cohort.to_frame`."""
    sample_index = make_sample_index(X)
    labels = sample_index[block.get_sample_indices()].to_frame(index=False)
    labels.insert(labels.shape[1], "step_time", X.clock.to_index(block.time))
    index = pd.MultiIndex.from_frame(labels, names=[*sample_index.names, "step_time"])
    return pd.DataFrame(block.values, index=index, columns=block.names)


def _tabulate_events(X: CohortData, static: bool) -> pd.DataFrame:
    """List the static or the timed events. A value that a number cannot represent is text."""
    events = X.events
    rows = np.r_[events.get_row_indices()]  # expands a slice
    is_static = events.time[rows] == STATIC_TIME
    selected_mask = (is_static == static) & (events.token[rows] != USER_MISSING_CODE)
    rows = rows[selected_mask]
    values = events.value[rows]
    string_indices = events.token[rows]
    is_numeric = (X.variables.kind == "numeric")[events.variable[rows]]
    needs_text = find_informative_strings(X.strings)[string_indices]
    is_text = np.where(is_numeric, needs_text, string_indices >= 0)
    if is_text.any():
        # As floats beside text, the categories 250 and "250.0" would be written alike.
        is_integer = ~is_numeric & ~is_text & (values % 1 == 0)
        integers = values[is_integer].astype(np.int64)
        values = values.astype(object)
        values[is_integer] = integers.astype(object)
        values[is_text] = X.strings[string_indices[is_text]]
    return pd.DataFrame(
        {
            "sample": events.get_sample_indices()[selected_mask],
            "time": events.time[rows],
            "variable": X.variables.name[events.variable[rows]],
            "value": values,
        }
    )


def _tabulate_block(block: DenseSequences) -> pd.DataFrame:
    """List the observed values of ``block``, with the columns of `_tabulate_events`."""
    rows = block.get_row_indices()
    values = block.values[rows]
    row_indices, feature_indices = np.nonzero(~np.isnan(values))
    return pd.DataFrame(
        {
            "sample": block.get_sample_indices()[row_indices],
            "time": block.time[rows][row_indices],
            "variable": block.names[feature_indices],
            "value": values[row_indices, feature_indices],
        }
    )
