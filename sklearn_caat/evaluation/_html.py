"""Render a report with the template ``report.html.jinja``, which holds all markup and prose.

This module passes it only plain strings and numbers, so autoescaping covers all of a user's text.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from sklearn_caat.evaluation._intervals import LIMIT_COLUMNS
from sklearn_caat.evaluation._plots import (
    SquarePlot,
    make_calibration_plot,
    make_influence_bars,
    make_precision_recall_plot,
)

_TITLES = {
    "auroc": "AUROC",
    "brier": "Brier score",
    "concordance": "Concordance (Harrell's C)",
    "observed_over_expected": "Observed/expected (O/E) ratio",
    "r2": "R²",
    "mae": "Mean absolute error",
    "rmse": "Root mean squared error",
    "mean_error": "Mean error (predicted minus observed)",
    "predicted": "Mean predicted",
    "ppv": "PPV",
    "npv": "NPV",
    "alerts_per_100": "Alerts per 100 samples",
    "patients_alerted": "Proportion of patients alerted",
    "patient_sensitivity": "Patient-level sensitivity",
    "band": "Quantile group",
    "fact": "Covariate",
    "group": "Level",
    "member": "Base learner",
    "weight": "Stacking weight",
}
_SUBGROUP_COLUMNS = [
    *("patients", "patients_with_outcome", "concordance", "auroc", "observed_over_expected"),
    *("r2", "mae", "mean_error", "note"),
]
_DECILE_COUNT = 10
_MIN_FIXED_POINT = 0.005  # three decimals would round the risk of a rarer outcome to zero


class OutcomeTables(NamedTuple):
    """The tables of a `Report` that exist for each outcome."""

    metrics: pd.DataFrame
    subgroups: pd.DataFrame
    calibration: pd.DataFrame
    thresholds: pd.DataFrame


@dataclass
class _Cell:
    text: str
    interval: str = ""


@dataclass
class _Row:
    labels: list[str]
    cells: list[_Cell]
    note: str  # spans the columns that have no cell


@dataclass
class _Table:
    headers: list[str]
    rows: list[_Row]


@dataclass
class _OutcomeSection:
    """What the template shows for one outcome. Parts without data are None."""

    heading: str
    metric_names: list[str]
    metrics: _Table | None = None
    calibration: _Table | None = None
    calibration_plot: SquarePlot | None = None
    thresholds: _Table | None = None
    precision_recall_plot: SquarePlot | None = None
    patient_thresholds: _Table | None = None
    subgroups: _Table | None = None


def render_html(
    notes: list[str],
    tables: OutcomeTables,
    pos_label: Hashable,
    variables: pd.DataFrame,
    base_learners: pd.DataFrame,
) -> str:
    """Return the fields of a `Report` as one HTML page without scripts or links."""
    import jinja2  # only here, to keep the import of the package fast

    if tables.metrics.index.nlevels == 1:
        heading = "" if pos_label is None else f"Outcome: {pos_label}"
        sections = [_build_section(heading, tables)]
    else:
        sections = [
            _build_section(f"Class {label} versus the rest", _select_class(tables, label))
            for label in tables.metrics.index.unique(0)
        ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sklearn_caat.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("report.html.jinja").render(
        notes=notes,
        outcomes=sections,
        influence_bars=make_influence_bars(variables),
        base_learners=_format_table(base_learners) if len(base_learners) else None,
    )


def _select_class(tables: OutcomeTables, label: Hashable) -> OutcomeTables:
    return OutcomeTables(
        *(table[table.index.get_level_values(0) == label].droplevel(0) for table in tables)
    )


def _build_section(heading: str, tables: OutcomeTables) -> _OutcomeSection:
    section = _OutcomeSection(heading, metric_names=tables.metrics.index.tolist())
    metrics = tables.metrics.dropna(subset="estimate")
    if len(metrics):
        metrics = _prefix_limit_columns(metrics, "estimate").rename(index=_format_title)
        section.metrics = _format_table(metrics)
    if len(tables.calibration):
        calibration = _prefix_limit_columns(tables.calibration, "observed")
        if len(calibration) == _DECILE_COUNT:
            calibration = calibration.rename_axis("decile")
        section.calibration = _format_table(calibration)
        section.calibration_plot = make_calibration_plot(tables.calibration)
    if len(tables.thresholds):
        patient_rates = tables.thresholds.filter(like="patient")
        section.thresholds = _format_table(tables.thresholds.drop(columns=patient_rates.columns))
        if len(tables.thresholds) > 1:
            section.precision_recall_plot = make_precision_recall_plot(tables.thresholds)
        if patient_rates.size:
            section.patient_thresholds = _format_table(patient_rates)
    if len(tables.subgroups):
        statistic_names = tables.subgroups.columns.str.replace("_(low|high)$", "", regex=True)
        column_mask = statistic_names.isin(_SUBGROUP_COLUMNS)
        section.subgroups = _format_table(tables.subgroups.loc[:, column_mask])
    return section


def _prefix_limit_columns(table: pd.DataFrame, estimate_column: str) -> pd.DataFrame:
    return table.rename(columns={limit: f"{estimate_column}_{limit}" for limit in LIMIT_COLUMNS})


def _format_title(name: str) -> str:
    return _TITLES.get(name, name.replace("_", " ").capitalize())


def _format_table(table: pd.DataFrame) -> _Table:
    """Merge each interval into its estimate's cell. A ``note`` replaces a row's missing values."""
    columns = [name for name in table if not name.endswith(("_low", "_high")) and name != "note"]
    index_labels = table.index.to_frame().to_numpy(object)
    rows = []
    for labels, record in zip(index_labels, table.to_dict("records"), strict=True):
        note = record.get("note", "")
        cells = [
            _format_cell(record, name) for name in columns if pd.notna(record[name]) or not note
        ]
        rows.append(_Row([str(label) for label in labels], cells, note))
    return _Table([_format_title(name) for name in [*table.index.names, *columns]], rows)


def _format_cell(record: dict[str, float], column: str) -> _Cell:
    value = record[column]
    if pd.isna(value):
        return _Cell("")
    number_format = _select_number_format(value, column)
    cell = _Cell(f"{value:{number_format}}")
    if pd.notna(record.get(f"{column}_low")):
        low = record[f"{column}_low"]
        high = record[f"{column}_high"]
        cell.interval = f"{low:{number_format}} to {high:{number_format}}"
    return cell


def _select_number_format(value: float, column: str) -> str:
    if isinstance(value, int) or abs(value) >= 1000:
        return ",.0f"
    if 0 < abs(value) < _MIN_FIXED_POINT:
        return ".2g"
    if abs(value) >= 10 or column == "alerts_per_100":
        return ".1f"
    return ".3f"
