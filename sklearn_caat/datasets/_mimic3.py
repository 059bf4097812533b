"""MIMIC-III from its raw tables, streamed in blocks, with a sample per ICU stay."""

import warnings
from collections.abc import Iterator
from numbers import Real
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv
from sklearn.utils import Bunch
from tqdm.auto import tqdm

from sklearn_caat._parsing import parse_numbers, strip_strings
from sklearn_caat._records import TEXT_DTYPE
from sklearn_caat.cohort import Cohort
from sklearn_caat.datasets._download import PathLike

# The names, misspelling included, are those of mimic3-benchmarks, so that one fitted model serves
# both readers. Ids from 220000 are MetaVision's, from 50000 the laboratory's, others CareVue's.
CATEGORICAL_ITEMS = {
    "Capillary refill rate": [115, 3348, 8377, 223951, 224308],
    "Glascow coma scale eye opening": [184, 220739],
    "Glascow coma scale motor response": [454, 223901],
    "Glascow coma scale total": [198],
    "Glascow coma scale verbal response": [723, 223900],
}
CONTINUOUS_ITEMS = {
    "Diastolic blood pressure": [8368, 8440, 8441, 8555, 220051, 220180, 224643, 225310, 227242],
    "Fraction inspired oxygen": [189, 190, 727, 3420, 3422, 223835],
    "Glucose": [807, 811, 1529, 50809, 50931, 220621, 225664, 226537],
    "Heart Rate": [211, 220045],
    "Height": [920, 1394, 226707, 226730],
    "Mean blood pressure": [52, 443, 456, 6702, 220052, 220181, 225312],
    "Oxygen saturation": [646, 834, 50817, 220227, 220277],
    "Respiratory rate": [615, 618, 220210, 224690],
    "Systolic blood pressure": [51, 442, 455, 6701, 220050, 220179, 224167, 225309, 227243],
    "Temperature": [676, 677, 678, 679, 223761, 223762],
    "Weight": [762, 763, 224639, 226512, 226531],
    "pH": [780, 860, 1126, 50820, 220274, 223830],
}
_NOTE_VARIABLE = "Note"
VARIABLE_DTYPE = pd.CategoricalDtype([*CATEGORICAL_ITEMS, *CONTINUOUS_ITEMS, _NOTE_VARIABLE])
_VARIABLE_BY_ITEM = pd.Series(
    {
        item: name
        for name, items in (CATEGORICAL_ITEMS | CONTINUOUS_ITEMS).items()
        for item in items
    },
    dtype=VARIABLE_DTYPE,
)
_UNIT_FACTOR_BY_ITEM = {
    920: 2.54,
    1394: 2.54,
    226707: 2.54,
    226531: 0.45359237,
}  # inches and pounds

# The responses for each score of a scale, from 0. CareVue prefixes the score; MetaVision does not.
_RESPONSES_BY_SCORE = [
    ["normal <3 secs", "normal <3 seconds", "brisk", "1.0 et/trach", "no response-ett"],
    ["abnormal >3 secs", "abnormal >3 seconds", "delayed", "none", "no response"],
    ["to pain", "abnormal extension", "incomprehensible sounds"],
    ["to speech", "abnormal flexion", "inappropriate words"],
    ["spontaneously", "flex-withdraws", "confused"],
    ["localizes pain", "oriented"],
    ["obeys commands"],
]
_RESPONSE_SCORES = {
    response: score for score, responses in enumerate(_RESPONSES_BY_SCORE) for response in responses
}

_BLOCK_BYTES = 4 * 2**20
HOUR = pd.Timedelta(1, "h")
_LONG_STAY_DAYS = 7
_MIN_AGE = 18
_MAX_AGE = 90
_MIN_FAHRENHEIT = 79  # a lower temperature is in degrees Celsius

_COLUMN_TYPES = {
    **dict.fromkeys(["subject_id", "hadm_id", "icustay_id", "itemid"], pa.int64()),
    **dict.fromkeys(["charttime", "intime", "outtime", "deathtime", "dob"], pa.timestamp("s")),
    **dict.fromkeys(["valuenum", "error", "iserror"], pa.float64()),
    **dict.fromkeys(["value", "text", "category", "gender"], pa.string()),
    "hospital_expire_flag": pa.int64(),
}

_DESCRIPTION = """Adult MIMIC-III ICU stays: 12 continuous and 5 categorical variables, and notes.

Times are hours since ICU admission. Entry errors remain.

Johnson et al., Scientific Data 2016;3:160035. The variables are those of Harutyunyan et al.,
Scientific Data 2019;6:96.
"""


def read_mimic3(
    path: PathLike, *, hours: float | None = 48, notes: bool = True, demographics: bool = False
) -> Bunch:
    """Read the paper's 17 variables and the notes of each adult ICU stay from the raw tables.

    Parameters
    ----------
    path : path
        The directory with ICUSTAYS, ADMISSIONS, PATIENTS, CHARTEVENTS, LABEVENTS and NOTEEVENTS,
        as ``.csv`` or ``.csv.gz``. Event tables are streamed, so only selected rows take memory.
    hours : float or None, default=48
        Keep the first ``hours`` of stays in which the patient is then alive and in the ICU. With
        None, keep whole stays: these suit pre-training, but their length leaks the outcomes.
    notes : bool, default=True
        Whether to read NOTEEVENTS. Discharge summaries and notes without a time are never read.
    demographics : bool, default=False
        Whether to add the static ``Age`` (at most 90) and ``Gender``, which the paper does not use.

    Returns
    -------
    sklearn.utils.Bunch
        ``data`` is a `Cohort` with the modalities ``continuous``, ``categorical`` and ``notes``,
        whose groups are the patients. ``outcomes`` has ``mortality`` (in hospital),
        ``length_of_stay`` (ICU days) and ``long_stay`` (over seven days).

    Examples
    --------
    >>> icu = read_mimic3("mimic-iii-clinical-database-1.4")  # doctest: +SKIP
    >>> X, y = icu.data, icu.outcomes["mortality"]  # doctest: +SKIP
    """
    if hours is not None and not (isinstance(hours, Real) and 0 < float(hours) < np.inf):
        raise ValueError(f"hours must be a positive number, or None (whole stays), not {hours!r}.")
    directory = Path(path)
    # Find every file first: reading CHARTEVENTS takes minutes.
    chart_path = _find_table_file(directory, "CHARTEVENTS")
    laboratory_path = _find_table_file(directory, "LABEVENTS")
    try:
        notes_path = _find_table_file(directory, "NOTEEVENTS") if notes else None
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error} To omit the notes, pass notes=False.") from None
    stays = _read_stays(directory, hours)

    event_tables = list(_iter_measurements(chart_path, stays, error_columns=["error"]))
    event_tables += _iter_measurements(laboratory_path, stays, error_columns=[])
    if notes_path:
        event_tables += iter_notes(notes_path, stays)
    data = build_icu_cohort(event_tables, stays, ["Age", "Gender"] if demographics else [])
    outcomes = pd.concat([stays["mortality"], compute_stay_outcomes(stays)], axis=1)
    return Bunch(data=data, outcomes=data.align(outcomes), DESCR=_DESCRIPTION)


def _read_stays(directory: Path, hours: float | None) -> pd.DataFrame:
    """Return the eligible stays, each with the ``end`` of its observation window."""
    stay_columns = ["icustay_id", "subject_id", "hadm_id", "intime", "outtime"]
    stays = read_table(directory, "ICUSTAYS", stay_columns)
    admissions = read_table(
        directory, "ADMISSIONS", ["hadm_id", "deathtime", "hospital_expire_flag"]
    )
    patients = read_table(directory, "PATIENTS", ["subject_id", "dob", "gender"])
    stays = stays.merge(admissions, on="hadm_id").merge(patients, on="subject_id")
    stays = stays.rename(columns={"hospital_expire_flag": "mortality", "gender": "Gender"})
    # Ages over 89 are recorded as 300 years, which overflows if divided by a Timedelta.
    age = (stays["intime"] - stays["dob"]).dt.days / 365.25
    stays["Age"] = age.clip(upper=_MAX_AGE)
    stays["end"] = stays["outtime"] if hours is None else stays["intime"] + hours * HOUR
    is_eligible = (age >= _MIN_AGE) & (stays["outtime"] >= stays["end"])
    if hours is not None:
        is_eligible &= ~(
            stays["deathtime"] <= stays["end"]
        )  # the ICU can discharge hours after death
    if not is_eligible.any():
        raise ValueError(f"No adult's ICU stay in {directory} is long enough for hours={hours}.")
    return stays[is_eligible].set_index("icustay_id").sort_index()


def _find_table_file(directory: Path, name: str) -> Path:
    """Return the path of a table as ``.csv`` or ``.csv.gz``, named in either case."""
    for stem in (name, name.lower()):
        for path in (directory / f"{stem}.csv", directory / f"{stem}.csv.gz"):
            if path.is_file():
                return path
    raise FileNotFoundError(
        f"There is no {name}.csv or {name}.csv.gz in {directory}. Pass the directory that holds it."
    )


def _iter_blocks(path: Path, columns: list[str]) -> Iterator[pd.DataFrame]:
    """Stream ``columns`` of a table, whose header may be in either case, in at least one block."""
    header_names = {name.lower(): name for name in pd.read_csv(path, nrows=0).columns}
    for name in columns:
        if name not in header_names:
            raise ValueError(f"{path} has no column {name.upper()}. Use the MIMIC-III original.")
    types = {header_names[name]: _COLUMN_TYPES[name] for name in columns}
    try:
        with csv.open_csv(
            path,
            csv.ReadOptions(block_size=_BLOCK_BYTES),
            csv.ParseOptions(newlines_in_values=True),
            csv.ConvertOptions(column_types=types, include_columns=list(types)),
        ) as reader:
            yield reader.schema.empty_table().rename_columns(columns).to_pandas()
            for batch in tqdm(reader, path.name, unit="block", disable=None, delay=2):
                yield batch.rename_columns(columns).to_pandas()
    except (pa.ArrowInvalid, OSError):
        # Arrow's own message quotes the row, which may hold a note.
        raise ValueError(
            f"{path} is damaged, or its columns do not have MIMIC-III's types. Use the original."
        ) from None


def read_table(directory: Path, name: str, columns: list[str]) -> pd.DataFrame:
    return pd.concat(_iter_blocks(_find_table_file(directory, name), columns), ignore_index=True)


def compute_stay_outcomes(stays: pd.DataFrame) -> pd.DataFrame:
    """Return the outcomes ``length_of_stay``, in days, and ``long_stay``."""
    days = (stays["outtime"] - stays["intime"]) / pd.Timedelta(1, "D")
    return pd.DataFrame({"length_of_stay": days, "long_stay": (days > _LONG_STAY_DAYS).astype(int)})


def _iter_measurements(
    path: Path, windows: pd.DataFrame, error_columns: list[str]
) -> Iterator[pd.DataFrame]:
    """Yield the 17 variables within ``windows``, except rows flagged in ``error_columns``."""
    columns = ["subject_id", "itemid", "charttime", "value", "valuenum", *error_columns]
    for block in _iter_blocks(path, columns):
        rows = block[block["itemid"].isin(_VARIABLE_BY_ITEM.index)]
        is_filled = rows["value"].ne("") | rows["valuenum"].notna()
        is_error = rows[error_columns].eq(1).any(axis=1)
        rows = _assign_rows_to_stays(rows[is_filled & ~is_error], windows)
        variable = _VARIABLE_BY_ITEM[rows["itemid"]].set_axis(rows.index)
        value = parse_measurements(variable, rows["value"])
        value = np.where(np.isnan(value), rows["valuenum"], value)
        value = _convert_to_standard_units(rows["itemid"], value)
        yield rows[["stay", "hour"]].assign(variable=variable, value=value)


def iter_notes(path: Path, windows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield the notes within ``windows``, except discharge summaries, which leak the outcome."""
    for block in _iter_blocks(path, ["subject_id", "charttime", "category", "iserror", "text"]):
        is_summary = block["category"].str.strip().str.lower().eq("discharge summary")
        is_valid = block["iserror"].ne(1) & block["text"].ne("")
        rows = _assign_rows_to_stays(block[is_valid & ~is_summary], windows)
        variable = pd.Series(_NOTE_VARIABLE, index=rows.index, dtype=VARIABLE_DTYPE)
        yield rows[["stay", "hour"]].assign(variable=variable, value=rows["text"])


def _assign_rows_to_stays(rows: pd.DataFrame, windows: pd.DataFrame) -> pd.DataFrame:
    """Keep the rows charted between a stay's ``intime`` and ``end``, and add ``stay`` and ``hour``.

    Rows are matched by patient and time, since many have no stay id and some no admission id.
    """
    rows = rows.dropna(subset=["subject_id", "charttime"]).astype({"subject_id": np.int64})
    stays = windows[["subject_id", "intime", "end"]].reset_index(names="stay")
    rows = rows.sort_values("charttime")
    stays = stays.sort_values("intime")
    rows = pd.merge_asof(rows, stays, left_on="charttime", right_on="intime", by="subject_id")
    rows = rows[rows["charttime"] <= rows["end"]].astype({"stay": windows.index.dtype})
    return rows.assign(hour=(rows["charttime"] - rows["intime"]) / HOUR)


def parse_measurements(variable: pd.Series, text: pd.Series) -> NDArray[np.float64]:
    """Parse numbers, and the responses of scales as scores. An intubated verbal response is 0."""
    codes, distinct = pd.factorize(text.astype(TEXT_DTYPE))
    numbers = np.append(parse_numbers(strip_strings(distinct)), np.nan)[codes]
    is_response = variable.isin(CATEGORICAL_ITEMS).to_numpy() & np.isnan(numbers)
    codes, distinct = pd.factorize(text[is_response].astype(TEXT_DTYPE))
    responses = pd.Series(distinct).str.strip().str.lower()
    prefixed_scores = responses.str.extract(r"^(\d) ")[0].astype(float)
    scores = responses.map(_RESPONSE_SCORES).fillna(prefixed_scores)
    numbers[is_response] = scores.to_numpy(dtype=float)[codes]
    return numbers


def _convert_to_standard_units(
    item_ids: pd.Series, value: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Convert raw values to centimetres, kilograms, degrees Celsius and fractions."""
    value = value * item_ids.map(_UNIT_FACTOR_BY_ITEM).fillna(1).to_numpy()
    # These two are often charted under the other unit's item, but their ranges do not overlap.
    is_fahrenheit = item_ids.isin(CONTINUOUS_ITEMS["Temperature"]).to_numpy() & (
        value >= _MIN_FAHRENHEIT
    )
    is_percent = item_ids.isin(CONTINUOUS_ITEMS["Fraction inspired oxygen"]).to_numpy() & (
        value > 1
    )
    return np.select([is_fahrenheit, is_percent], [(value - 32) / 1.8, value / 100], value)


def build_icu_cohort(
    event_tables: list[pd.DataFrame], stays: pd.DataFrame, static_names: list[str]
) -> Cohort:
    """Build a cohort in the order of ``stays`` from tables of stay, hour, variable and value."""
    event_tables = [table for table in event_tables if len(table)]
    if not event_tables:
        raise ValueError("These stays have no measurements. Check that the files belong together.")
    events = pd.concat(event_tables, ignore_index=True)
    is_unparsed = events["value"].isna()
    if is_unparsed.any():
        counts = events["variable"][is_unparsed].value_counts()
        summary = ", ".join(f"{count} in {name!r}" for name, count in counts[counts > 0].items())
        message = f"Values that cannot be read are treated as missing: {summary}."
        warnings.warn(message, stacklevel=3)
    data = Cohort.from_long(
        events[~is_unparsed].rename(columns={"stay": stays.index.name}),
        subject=stays.index.name,
        time="hour",
        variable="variable",
        value="value",
        static=stays[static_names],
        modalities={
            "continuous": CONTINUOUS_ITEMS,
            "categorical": CATEGORICAL_ITEMS,
            "notes": [_NOTE_VARIABLE],
        },
        categorical=CATEGORICAL_ITEMS,
        text=[_NOTE_VARIABLE],
        groups=stays["subject_id"],
        time_unit="h",
    )
    return data.take(data.subjects.get_indexer(stays.index))
