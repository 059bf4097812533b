"""The task directories that mimic3-benchmarks writes."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.utils import Bunch

from sklearn_caat.datasets import _mimic3
from sklearn_caat.datasets._download import PathLike, concatenate_text_tables
from sklearn_caat.datasets._mimic3 import CATEGORICAL_ITEMS, CONTINUOUS_ITEMS, HOUR, VARIABLE_DTYPE

_FILES_PER_BATCH = 2_000
_MORTALITY_HOURS = 48

_DESCRIPTION = """A task of mimic3-benchmarks: 12 continuous and 5 categorical ICU variables.

Times are hours since ICU admission. Entry errors remain.

Harutyunyan et al., Scientific Data 2019;6:96. Johnson et al., Scientific Data 2016;3:160035.
"""


def read_mimic3_benchmark(
    path: PathLike, *, root: PathLike | None = None, notes: PathLike | None = None
) -> Bunch:
    """Read a task directory of mimic3-benchmarks, a sample per row of its list files.

    Where they have a ``period_length``, a sample sees its stay only up to that hour.

    Parameters
    ----------
    path : path
        The task's directory, such as ``in-hospital-mortality``, with ``train`` and ``test``.
    root : path, optional
        The benchmark's directory with ``all_stays.csv``. It adds the outcomes ``length_of_stay``
        (ICU days) and ``long_stay`` (over seven days).
    notes : path, optional
        MIMIC-III's NOTEEVENTS file, to add the modality ``notes``. It needs ``root``.

    Returns
    -------
    sklearn.utils.Bunch
        ``data`` is a `Cohort` with the variables of `read_mimic3`, whose groups are the patients.
        ``outcomes`` has the list files' labels (``y_true``) and ``split``: train, val or test.

    Examples
    --------
    >>> task = read_mimic3_benchmark("data/in-hospital-mortality")  # doctest: +SKIP
    >>> X, y = task.data, task.outcomes["y_true"]  # doctest: +SKIP
    """
    if notes is not None and root is None:
        raise ValueError(
            "notes= needs root=, the directory whose all_stays.csv has the stay times."
        )
    directory = Path(path)
    labels = _read_list_files(directory)
    stays = _tabulate_stays(labels, directory)
    is_hourly = "period_length" in labels
    if root is not None:
        stays = _add_stay_times(stays, Path(root))
        stays["end"] = stays["outtime"] if is_hourly else stays["intime"] + _MORTALITY_HOURS * HOUR
        labels = labels.join(_mimic3.compute_stay_outcomes(stays), on="stay")

    event_tables: list[pd.DataFrame] = []
    if notes is not None:
        event_tables += _mimic3.iter_notes(Path(notes), stays)
    for start in range(0, len(stays), _FILES_PER_BATCH):
        subdirectories = stays["subdirectory"].iloc[start : start + _FILES_PER_BATCH]
        event_tables += _iter_time_series_events(directory, subdirectories)
    data = _mimic3.build_icu_cohort(event_tables, stays, static_names=[])
    if is_hourly:
        prediction_times = _round_to_seconds(labels.pop("period_length"))
        data = data.at(labels["stay"].to_numpy(), prediction_times.to_numpy())
    else:
        data = data.take(data.subjects.get_indexer(labels["stay"]))
    outcomes = labels.drop(columns=["stay", "subdirectory"]).set_axis(data.index)
    return Bunch(data=data, outcomes=outcomes, DESCR=_DESCRIPTION)


def _tabulate_stays(labels: pd.DataFrame, directory: Path) -> pd.DataFrame:
    """Return each stay's ``subdirectory``, ``subject_id`` and ``episode``, indexed by file name."""
    stays = labels[["stay", "subdirectory"]].drop_duplicates("stay").set_index("stay")
    ids = stays.index.str.extract(r"^(\d+)_episode(\d+)_timeseries\.csv$").set_axis(stays.index)
    invalid_count = ids[0].isna().sum()
    if invalid_count:
        raise ValueError(
            f"The list files in {directory} name {invalid_count} stay(s) that are not of the form "
            "<SUBJECT_ID>_episode<N>_timeseries.csv. Use them as mimic3-benchmarks wrote them."
        )
    stays[["subject_id", "episode"]] = ids.astype(np.int64)
    return stays


def _read_list_files(directory: Path) -> pd.DataFrame:
    candidates = (directory / name / "listfile.csv" for name in ("train", "test"))
    files = [path for path in candidates if path.exists()]
    if not files:
        raise FileNotFoundError(
            f"There is no train/listfile.csv or test/listfile.csv in {directory}. Pass the "
            "directory of one task, such as in-hospital-mortality."
        )
    tables = [pd.read_csv(file).assign(subdirectory=file.parent.name) for file in files]
    labels = pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
    if "stay" not in labels or labels.empty:
        raise ValueError(
            f"{files[0]} has no rows with a column 'stay'. Use the directory of the mortality, "
            "length-of-stay, decompensation or phenotyping task."
        )
    labels["split"] = labels["subdirectory"]
    validation_path = directory / "val_listfile.csv"
    if validation_path.exists():
        labels.loc[labels["stay"].isin(pd.read_csv(validation_path)["stay"]), "split"] = "val"
    return labels


def _add_stay_times(stays: pd.DataFrame, root: Path) -> pd.DataFrame:
    """Look up each stay's times: its episode number is its rank among its patient's stays."""
    all_stays = _mimic3.read_table(root, "all_stays", ["subject_id", "intime", "outtime"])
    chronological_stays = all_stays.sort_values(["intime", "outtime"])
    all_stays["episode"] = chronological_stays.groupby("subject_id").cumcount() + 1
    keys = ["subject_id", "episode"]
    stays = stays.join(all_stays.set_index(keys), on=keys)
    absent_count = stays["intime"].isna().sum()
    if absent_count:
        raise ValueError(
            f"all_stays in {root} lacks {absent_count} stay(s). Pass the root that the task was "
            "made from."
        )
    return stays


def _iter_time_series_events(directory: Path, subdirectories: pd.Series) -> Iterator[pd.DataFrame]:
    """Yield a long table per variable. ``subdirectories`` is indexed by the stays' file names."""
    try:
        contents = [(directory / name / stay).read_bytes() for stay, name in subdirectories.items()]
    except FileNotFoundError:
        raise FileNotFoundError(
            f"The list files in {directory} name time series that are not beside them. Copy the "
            "whole task directory."
        ) from None
    text, row_counts = concatenate_text_tables(contents, directory)
    names = [*CATEGORICAL_ITEMS, *CONTINUOUS_ITEMS]
    types = dict.fromkeys(names, "category")
    # "None" is a response of the coma scale.
    table = pd.read_csv(io.BytesIO(text), dtype=types, keep_default_na=False, na_values=[""])
    for name in ["Hours", *names]:
        if name not in table:
            raise ValueError(
                f"The time series in {directory} have no column {name!r}. Regenerate them."
            )
    hour = _round_to_seconds(table["Hours"])
    timestamps = pd.DataFrame({"stay": subdirectories.index.repeat(row_counts), "hour": hour})
    for name in names:
        raw_values = table[name].dropna()
        variable = pd.Series(name, index=raw_values.index, dtype=VARIABLE_DTYPE)
        value = _mimic3.parse_measurements(variable, raw_values)
        if name == "Fraction inspired oxygen":
            # The benchmark divides by 100 even those values that were fractions already.
            value = np.where(value <= 0.01, value * 100, value)
        yield timestamps.loc[raw_values.index].assign(variable=variable, value=value)


def _round_to_seconds(hours: pd.Series) -> pd.Series:
    """Undo decimal rounding, which could put a measurement just after its prediction time."""
    return (hours.astype(float) * 3600).round() / 3600
