"""The ADNIMERGE table of the Alzheimer's Disease Neuroimaging Initiative."""

import warnings

import numpy as np
import pandas as pd
from sklearn.utils import Bunch

from sklearn_caat._parsing import parse_standalone_times
from sklearn_caat._records import TEXT_DTYPE, format_names, require_columns
from sklearn_caat.cohort import Cohort
from sklearn_caat.datasets._download import PathLike

_MODALITIES = {
    "cognitive": (
        "CDRSB ADAS11 ADAS13 ADASQ4 MMSE RAVLT_immediate RAVLT_learning RAVLT_forgetting "
        "RAVLT_perc_forgetting LDELTOTAL TRABSCOR FAQ"
    ),
    "mri": "Ventricles Hippocampus WholeBrain Entorhinal Fusiform MidTemp ICV",
}
_STATIC_COLUMNS = ["AGE", "PTGENDER", "PTEDUCAT", "PTETHCAT", "PTRACCAT", "APOE4"]
_DIAGNOSES = {"CN": "CN", "NL": "CN", "MCI": "MCI", "Dementia": "Dementia", "AD": "Dementia"}

_DESCRIPTION = """ADNIMERGE: cognitive scores and MRI volumes before each subject's last diagnosis.

Some subjects already had dementia at an earlier visit: compare with previous_diagnosis.

The data are the Alzheimer's Disease Neuroimaging Initiative's (adni.loni.usc.edu), under its terms.
"""


def read_adnimerge(
    path: PathLike, *, methylation: pd.DataFrame | None = None, demographics: bool = False
) -> Bunch:
    """Read ADNIMERGE, to predict each subject's last diagnosis from the visits before it.

    Subjects with no earlier visit are excluded. Diagnoses are never features.

    Parameters
    ----------
    path : path
        The CSV file, as downloaded or as written from the R package.
    methylation : DataFrame, optional
        A row per blood sample and a column per site, indexed by (RID, date). Samples from the day
        of the last diagnosis onwards are excluded.
    demographics : bool, default=False
        Whether to add static age at baseline, sex, education, ethnicity, race and APOE4, which the
        paper does not use.

    Returns
    -------
    sklearn.utils.Bunch
        ``data`` is a `Cohort` with the modalities ``cognitive``, ``mri`` and ``methylation``.
        ``outcomes`` has ``diagnosis`` and ``previous_diagnosis`` (CN, MCI or Dementia) and the
        label ``dementia``: 1 for Dementia, 0 for MCI, and otherwise NaN (for pre-training only).

    Examples
    --------
    >>> adni = read_adnimerge("ADNIMERGE.csv")  # doctest: +SKIP
    >>> labelled = adni.outcomes["dementia"].notna()  # doctest: +SKIP
    >>> X, y = adni.data[labelled], adni.outcomes["dementia"][labelled]  # doctest: +SKIP
    """
    static_names = _STATIC_COLUMNS if demographics else []
    visits = _read_visits(path, static_names)
    modalities = _select_available_columns(visits.columns, path)
    visits_by_subject = visits.groupby("RID")
    diagnosis_dates = visits["EXAMDATE"].where(visits["DX"].notna())
    # The date of each subject's last diagnosis or, without one, of the last visit.
    label_dates = diagnosis_dates.groupby(visits["RID"]).max()
    label_dates = label_dates.fillna(visits_by_subject["EXAMDATE"].max())
    earlier_visits = visits[visits["EXAMDATE"] < visits["RID"].map(label_dates)]
    if earlier_visits.empty:
        raise ValueError(f"No subject in {path} has a visit before the last diagnosis.")

    variable_names = [name for names in modalities.values() for name in names]
    data = Cohort.from_wide(
        earlier_visits[["RID", "EXAMDATE", *variable_names]],
        subject="RID",
        time="EXAMDATE",
        static=earlier_visits.groupby("RID")[static_names].first() if static_names else None,
        modalities=modalities,
    )
    if methylation is not None:
        data = _add_methylation(data, methylation, label_dates)
    diagnosis = visits_by_subject["DX"].last()
    outcomes = diagnosis.map({"MCI": 0.0, "Dementia": 1.0}).astype(float).to_frame("dementia")
    outcomes["diagnosis"] = diagnosis
    outcomes["previous_diagnosis"] = earlier_visits.groupby("RID")["DX"].last()
    return Bunch(data=data, outcomes=data.align(outcomes), DESCR=_DESCRIPTION)


def _read_visits(path: PathLike, static_names: list[str]) -> pd.DataFrame:
    """Return the dated visits in order, with normalised column names and diagnoses."""
    visits = pd.read_csv(path, dtype={"DX": TEXT_DTYPE}, skipinitialspace=True, low_memory=False)
    visits.columns = visits.columns.str.replace(".", "_")  # R writes RAVLT.immediate
    require_columns(visits.columns, ["RID", "EXAMDATE", "DX", *static_names])
    is_incomplete = visits[["RID", "EXAMDATE"]].isna().any(axis=1)
    if is_incomplete.any():
        message = f"{is_incomplete.sum()} row(s) with no RID or EXAMDATE are excluded."
        warnings.warn(message, stacklevel=3)
    visits = visits[~is_incomplete]
    # Older exports write a change of diagnosis as "MCI to Dementia".
    diagnoses = visits["DX"].str.replace(r"^.* to ", "", regex=True).str.strip()
    is_unknown = diagnoses.notna() & ~diagnoses.isin(_DIAGNOSES)
    if is_unknown.any():
        raise ValueError(
            f"Column 'DX' holds {format_names(diagnoses[is_unknown].unique())}. Write each "
            f"diagnosis as one of {format_names(_DIAGNOSES)}, or leave it empty."
        )
    dates = parse_standalone_times(visits["EXAMDATE"])
    visits = visits.copy().assign(DX=diagnoses.map(_DIAGNOSES), EXAMDATE=dates)
    return visits.astype({"RID": np.int64}).sort_values(["RID", "EXAMDATE", "DX"])


def _select_available_columns(columns: pd.Index, path: PathLike) -> dict[str, list[str]]:
    """Return the paper's columns that the file has, by modality. Older exports lack a few."""
    available = {}
    absent_names = []
    for modality, names in _MODALITIES.items():
        available[modality] = [name for name in names.split() if name in columns]
        absent_names += [name for name in names.split() if name not in columns]
    if not any(available.values()):
        raise ValueError(
            f"{path} has none of {format_names(absent_names)}. Pass the ADNIMERGE table."
        )
    if absent_names:
        warnings.warn(f"{path} lacks the columns {format_names(absent_names, 20)}.", stacklevel=3)
    return available


def _add_methylation(data: Cohort, methylation: pd.DataFrame, label_dates: pd.Series) -> Cohort:
    if not isinstance(methylation, pd.DataFrame) or methylation.index.nlevels != 2:
        raise ValueError(
            "methylation must be a DataFrame with a column per site, indexed by (RID, date). "
            "Use set_index(['RID', 'EXAMDATE'])."
        )
    subjects = methylation.index.get_level_values(0)
    raw_dates = pd.Series(methylation.index.get_level_values(1), name="methylation date")
    dates = parse_standalone_times(raw_dates)
    if dates.dtype.kind != "M":
        raise ValueError("The second level of the methylation index must hold the samples' dates.")
    is_earlier = dates.to_numpy() < label_dates.reindex(subjects).to_numpy()
    if not is_earlier.any():
        raise ValueError(
            "methylation has no sample from before a subject's last diagnosis. Check that the "
            "first level of its index holds RID as integers."
        )
    # Later rows get an unused id, since selecting rows would copy a very large table.
    subjects = np.where(is_earlier, subjects, -1)
    return data.with_modality("methylation", methylation, subjects=subjects, times=dates.to_numpy())
