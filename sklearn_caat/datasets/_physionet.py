"""The PhysioNet/Computing in Cardiology Challenges of 2012 (mortality) and 2019 (sepsis)."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.utils import Bunch

from sklearn_caat._records import to_list
from sklearn_caat.cohort import Cohort
from sklearn_caat.datasets import _download
from sklearn_caat.datasets._download import PathLike, fetch_and_parse

URL_2012 = "https://physionet.org/files/challenge-2012/1.0.0/"
URL_2019 = "https://physionet.org/files/challenge-2019/1.0.0/training/"

_MODALITIES_2012 = {
    "vitals": "HR SysABP DiasABP MAP NISysABP NIDiasABP NIMAP RespRate Temp Urine Weight",
    "support": "GCS MechVent FiO2 PaO2 PaCO2 pH SaO2",
    "labs": (
        "Albumin ALP ALT AST Bilirubin BUN Cholesterol Creatinine Glucose HCO3 HCT K Lactate Mg Na "
        "Platelets TroponinI TroponinT WBC"
    ),
}
_STATIC_2012 = ["Age", "Gender", "Height", "ICUType", "Weight"]
_MISSING_2012 = -1

_DESCR_2012 = """PhysioNet/Computing in Cardiology Challenge 2012: the first 48 hours of ICU stays.

Times are hours since admission. The outcomes are as published, so -1 means unknown in SAPS-I, SOFA,
Length_of_stay and Survival. Entry errors remain.

Silva et al., Computing in Cardiology 2012;39:245-248. Open Data Commons Attribution License 1.0.
"""

_STAY_COUNTS_2019 = {"a": 20_336, "b": 20_000}
_MODALITIES_2019 = {
    "vitals": "HR O2Sat Temp SBP MAP DBP Resp EtCO2",
    "gases": "BaseExcess HCO3 FiO2 pH PaCO2 SaO2",
    "labs": (
        "AST BUN Alkalinephos Calcium Chloride Creatinine Bilirubin_direct Glucose Lactate "
        "Magnesium Phosphate Potassium Bilirubin_total TroponinI Hct Hgb PTT WBC Fibrinogen "
        "Platelets"
    ),
}
_STATIC_2019 = ["Age", "Gender", "Unit1", "Unit2", "HospAdmTime"]

_DESCR_2019 = """PhysioNet/Computing in Cardiology Challenge 2019: whole hourly ICU records.

Times are hours since the record's first row. SepsisLabel turns 1 six hours before onset. Septic
records end soon after that, so their length reveals the label: always truncate to a fixed window.

Reyna et al., Critical Care Medicine 2020;48(2):210-217. See PhysioNet for the licence.
"""


def fetch_physionet2012(
    sets: Iterable[str] | str = ("a",), data_home: PathLike | None = None
) -> Bunch:
    """Load the first 48 hours of 4,000 ICU stays per set, downloading them if necessary.

    Parameters
    ----------
    sets : sequence of {"a", "b", "c"}, default=("a",)
    data_home : path, optional
        Holds ``physionet2012/set-a.tar.gz``, ``physionet2012/Outcomes-a.txt`` and so on. By default
        ``$SKLEARN_CAAT_DATA``, then the user's cache directory.

    Returns
    -------
    sklearn.utils.Bunch
        ``data`` is a `Cohort` with times in hours, the modalities ``vitals``, ``support`` and
        ``labs``, and the static ``Age``, ``Gender``, ``Height``, ``ICUType`` and
        ``AdmissionWeight``. ``outcomes`` has the published columns, among them
        ``In-hospital_death`` and ``Length_of_stay`` (days; -1 if unknown).

    Examples
    --------
    >>> icu = fetch_physionet2012()  # doctest: +SKIP
    >>> X, y = icu.data, icu.outcomes["In-hospital_death"]  # doctest: +SKIP
    """
    directory = _download.get_data_home(data_home) / "physionet2012"
    event_tables = []
    outcome_tables = []
    for set_name in _parse_set_names(sets, "abc"):
        name = f"set-{set_name}.tar.gz"
        event_tables.append(fetch_and_parse(URL_2012 + name, directory / name, _read_events_2012))
        name = f"Outcomes-{set_name}.txt"
        outcome_tables.append(fetch_and_parse(URL_2012 + name, directory / name, _read_outcomes))
    events = pd.concat(event_tables, ignore_index=True)
    stay_ids = pd.Index(events["RecordID"].unique(), name="RecordID")

    variable = events["Parameter"]
    is_observed = events["Value"].ne(_MISSING_2012) & variable.notna() & variable.ne("RecordID")
    is_static = events["Time"].eq(0) & variable.isin(_STATIC_2012)
    static = (
        events[is_observed & is_static]
        .pivot_table(
            index="RecordID", columns="Parameter", values="Value", aggfunc="first", observed=True
        )
        .reindex(index=stay_ids, columns=_STATIC_2012)
        .rename(columns={"Weight": "AdmissionWeight"})
    )
    data = Cohort.from_long(
        events[is_observed & ~is_static],
        subject="RecordID",
        time="Time",
        variable="Parameter",
        value="Value",
        static=static,
        modalities={modality: names.split() for modality, names in _MODALITIES_2012.items()},
        categorical=["ICUType"],
        time_unit="h",
    )
    data = data.take(data.subjects.get_indexer(stay_ids))
    return Bunch(data=data, outcomes=data.align(pd.concat(outcome_tables)), DESCR=_DESCR_2012)


def _read_events_2012(archive_path: Path) -> pd.DataFrame:
    """Parse all stays of an archive as one long table, in order of their ids."""
    files = _download.read_archive(archive_path, ".txt")
    text = b"\n".join(files[name].partition(b"\n")[2] for name in sorted(files))
    events = pd.read_csv(
        io.BytesIO(text),
        names=["Time", "Parameter", "Value"],
        dtype={"Time": "category", "Parameter": "category", "Value": float},
    )
    times = events["Time"].cat  # written as HH:MM
    distinct_hours = pd.to_timedelta(times.categories + ":00") / pd.Timedelta(1, "h")
    # The first row of each file is its RecordID.
    stay_ids = events["Value"].where(events["Parameter"] == "RecordID").ffill().astype(np.int64)
    return events.assign(Time=distinct_hours.to_numpy()[times.codes], RecordID=stay_ids)


def _read_outcomes(path: Path) -> pd.DataFrame:
    try:
        return pd.read_csv(path, dtype=np.int64).set_index("RecordID")
    except (KeyError, ValueError) as error:
        raise OSError(f"{path} is damaged. Delete it and fetch it again.") from error


def fetch_physionet2019(
    sets: Iterable[str] | str = ("a",), data_home: PathLike | None = None
) -> Bunch:
    """Load about 20,000 whole hourly ICU records per hospital, downloading them if necessary.

    The length of a whole record reveals its label. Predict from a fixed window, as in the example.

    Parameters
    ----------
    sets : sequence of {"a", "b"}, default=("a",)
        The hospitals.
    data_home : path, optional
        Holds ``physionet2019/training_setA.tar.gz`` or the directory
        ``physionet2019/training_setA``, and so on. By default ``$SKLEARN_CAAT_DATA``, then the
        user's cache directory.

    Returns
    -------
    sklearn.utils.Bunch
        ``data`` is a `Cohort` with the modalities ``vitals``, ``gases`` and ``labs``, whose times
        are hours since the first row. ``outcomes`` has ``SepsisLabel`` (1 if it ever is),
        ``first_positive_hour`` (NaN if never) and ``record_hours`` (the number of rows).
        ``hourly`` is each row's ``SepsisLabel``, indexed by stay and hour.

    Examples
    --------
    From the first 24 rows of stays that are still negative and continue, predict a later label:

    >>> icu = fetch_physionet2019()  # doctest: +SKIP
    >>> stays = icu.outcomes  # doctest: +SKIP
    >>> at_risk = stays["record_hours"] > 24  # doctest: +SKIP
    >>> at_risk &= ~(stays["first_positive_hour"] < 24)  # doctest: +SKIP
    >>> X, y = icu.data[at_risk].until(23), stays["SepsisLabel"][at_risk]  # doctest: +SKIP
    """
    directory = _download.get_data_home(data_home) / "physionet2019"
    tables = [_fetch_hospital_2019(directory, name) for name in _parse_set_names(sets, "ab")]
    rows = pd.concat(tables, ignore_index=True)
    rows["positive_hour"] = rows["hour"].where(rows["SepsisLabel"] == 1)
    outcomes = rows.groupby("stay").agg(
        SepsisLabel=("SepsisLabel", "max"),
        first_positive_hour=("positive_hour", "min"),
        record_hours=("hour", "size"),
    )
    modalities = {
        modality: [name for name in names.split() if rows[name].notna().any()]
        for modality, names in _MODALITIES_2019.items()
    }
    variable_names = [name for names in modalities.values() for name in names]
    data = Cohort.from_wide(
        rows[["stay", "hour", *variable_names]],
        subject="stay",
        time="hour",
        static=rows[rows["hour"] == 0].set_index("stay")[_STATIC_2019],
        modalities=modalities,
        time_unit="h",
    )
    hourly = rows.astype({"hour": float}).set_index(["stay", "hour"])["SepsisLabel"]
    return Bunch(data=data, outcomes=data.align(outcomes), hourly=hourly, DESCR=_DESCR_2019)


def _fetch_hospital_2019(directory: Path, set_name: str) -> pd.DataFrame:
    """Return all stays of one hospital as one wide table, in order of their ids."""
    name = f"training_set{set_name.upper()}"
    source = directory / f"{name}.tar.gz"
    if source.exists():
        files = _download.read_archive(source, ".psv")
    else:
        source = directory / name
        files = _download.fetch_directory(
            f"{URL_2019}{name}/",
            source,
            name_pattern=r"p\d+\.psv",
            expected_count=_STAY_COUNTS_2019[set_name],
            parse_file=_read_stay_file,
        )
    stay_ids = sorted(files)
    contents = (files.pop(stay_id) for stay_id in stay_ids)  # pop frees the memory
    text, row_counts = _download.concatenate_text_tables(contents, source)
    rows = pd.read_csv(io.BytesIO(text), sep="|")
    rows["stay"] = pd.Index(stay_ids).repeat(row_counts)
    return rows.assign(hour=rows.groupby("stay").cumcount())


def _read_stay_file(path: Path) -> bytes:
    """Return the content of a .psv file of 2019, whose first column must be HR."""
    content = path.read_bytes()
    if not content.startswith(b"HR|"):
        raise OSError(f"{path} is damaged. Delete it and fetch it again.")
    return content


def _parse_set_names(sets: Iterable[str] | str, valid_letters: str) -> list[str]:
    """Return the distinct ``sets`` in lower case. Each must be one of ``valid_letters``."""
    names = list(dict.fromkeys(str(name).lower() for name in to_list(sets)))
    if not names or not set(names) <= set(valid_letters):
        raise ValueError(f"sets must be chosen from {tuple(valid_letters)}, not {sets!r}.")
    return names
