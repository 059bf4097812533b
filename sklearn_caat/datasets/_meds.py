"""Data sets in the Medical Event Data Standard (MEDS)."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
from sklearn.utils import Bunch

from sklearn_caat._io import (
    HELD_OUT_SPLIT,
    MEDS_DEATH,
    MEDS_ROLES,
    MEDS_SPLITS_PATH,
    CohortBuilder,
    check_split_names,
    find_shards,
    iter_meds_batches,
    iter_meds_tables,
    match_meds_code,
    read_directory,
    read_splits,
)
from sklearn_caat._parsing import find_id_indices
from sklearn_caat._records import TEXT_DTYPE, Schema, to_list
from sklearn_caat.cohort import Cohort
from sklearn_caat.datasets._download import PathLike

_LABEL_KEY_COLUMNS = ["subject_id", "prediction_time"]
_LABEL_VALUE_COLUMNS = ["boolean_value", "integer_value", "float_value", "categorical_value"]

_DESCRIPTION = """A data set in the Medical Event Data Standard (MEDS).

Each code is a variable, and rows without a time or at birth are static. MEDS_BIRTH becomes the
variable age, in whole years. MEDS_DEATH is not a feature, but other codes may reveal it.
"""


def read_meds(
    path: PathLike,
    labels: PathLike | pd.DataFrame | None = None,
    *,
    split: str | list[str] | None = None,
    schema: Schema | None = None,
    **options: object,
) -> Bunch:
    """Read a MEDS directory: a sample per subject, or per row of a task's labels.

    Parameters
    ----------
    path : path
        The directory that holds ``data/`` and ``metadata/``.
    labels : path or DataFrame, optional
        A Parquet file, or a directory of them, with ``subject_id``, ``prediction_time`` and a
        value column. Each sample then sees events up to and including its prediction time.
    split : str or list of str, optional
        Keep these splits of ``metadata/subject_splits.parquet``, such as ``"train"``. By default
        all are read, and ``fit`` raises ``ValueError`` for samples of ``"held_out"``.
    schema : Schema, optional
        A fitted model's ``schema_``, to read new records as its training records were read. See
        `Cohort.read`.
    **options
        As in `Cohort.from_long`, naming codes.

    Returns
    -------
    sklearn.utils.Bunch
        ``data`` is a `Cohort`. With ``labels``, ``outcomes`` has those of ``boolean_value``,
        ``integer_value``, ``float_value`` and ``categorical_value`` that are filled; without,
        ``died`` and ``death_time``. It also has ``split`` if the data set defines splits.

    Examples
    --------
    >>> task = read_meds("my_meds", "my_meds/tasks/mortality")  # doctest: +SKIP
    >>> X, y = task.data, task.outcomes["boolean_value"]  # doctest: +SKIP
    """
    root = Path(path)
    label_table = None if labels is None else _read_label_table(labels)
    split_names = to_list(split)
    tables = _read_shards(root, split_names)
    subject_splits = read_splits(root)
    data = _build_cohort(tables, schema, options)
    data = replace(data, held_out_selected=HELD_OUT_SPLIT in split_names)

    if label_table is None:
        outcomes = _tabulate_deaths(tables, data.subjects)
    else:
        if subject_splits is not None and split is not None:
            label_splits = label_table["subject_id"].map(subject_splits)
            label_table = label_table[label_splits.isin(split_names)]
        _check_labels_have_records(label_table, data.subjects, root)
        data = data.at(label_table["subject_id"], label_table["prediction_time"])
        outcomes = label_table.drop(columns=_LABEL_KEY_COLUMNS).set_axis(data.index)
    if subject_splits is not None:
        outcomes["split"] = subject_splits.reindex(data.subjects).astype(TEXT_DTYPE).array
    return Bunch(data=data, outcomes=outcomes, DESCR=_DESCRIPTION)


def _read_shards(root: Path, split_names: list[str]) -> list[pd.DataFrame]:
    """Return a table per shard, with only the subjects of ``split_names`` unless it is empty."""
    shards = find_shards(root / "data", "Pass the MEDS directory that holds data/ and metadata/.")
    tables = iter_meds_tables(root, shards)
    if not split_names:
        return list(tables)
    subject_splits = read_splits(root)
    if subject_splits is None:
        raise FileNotFoundError(f"split= needs {root / MEDS_SPLITS_PATH}. Omit split=.")
    check_split_names(split_names, subject_splits)
    return [table[table["split"].isin(split_names)] for table in tables]


def _build_cohort(
    tables: list[pd.DataFrame], schema: Schema | None, options: dict[str, object]
) -> Cohort:
    format_defaults = {}
    if schema is not None:
        options = schema.get_default_options() | options
        format_defaults = schema.get_format_defaults()
    builder = CohortBuilder(options, **MEDS_ROLES, **format_defaults)
    data = builder.build_from_batches(lambda: iter_meds_batches(tables, builder.schema))
    return Cohort.from_data(data)


def _tabulate_deaths(tables: list[pd.DataFrame], subjects: pd.Index) -> pd.DataFrame:
    death_events = pd.concat(
        table.loc[match_meds_code(table["code"], MEDS_DEATH), ["subject_id", "time"]]
        for table in tables
    )
    death_times = death_events.groupby("subject_id")["time"].min()
    died = subjects.isin(death_times.index).astype(int)
    return pd.DataFrame({"died": died, "death_time": death_times}, index=subjects)


def _read_label_table(labels: PathLike | pd.DataFrame) -> pd.DataFrame:
    """Return the key columns of a task's labels, and the value columns that are not empty."""
    if isinstance(labels, pd.DataFrame):
        table = labels
    else:
        table = read_directory(Path(labels), "Pass one task's file or directory.")
    for name in _LABEL_KEY_COLUMNS:
        if name not in table:
            raise ValueError(
                f"The labels have no column {name!r}. MEDS labels need {_LABEL_KEY_COLUMNS}."
            )
    value_columns = [
        name for name in _LABEL_VALUE_COLUMNS if name in table and table[name].notna().any()
    ]
    return table[_LABEL_KEY_COLUMNS + value_columns].reset_index(drop=True)


def _check_labels_have_records(label_table: pd.DataFrame, subjects: pd.Index, root: Path) -> None:
    unmatched_count = (find_id_indices(subjects, label_table["subject_id"], "labels") < 0).sum()
    if unmatched_count:
        raise ValueError(
            f"{unmatched_count} of {len(label_table)} labels are for subjects with no rows under "
            f"{root / 'data'}. Use the labels of this data set, or remove those rows."
        )
