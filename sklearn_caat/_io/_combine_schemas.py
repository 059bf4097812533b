"""The schema and the time axis of combined cohorts."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce

from sklearn_caat._io._cohort_data import CohortData
from sklearn_caat._io._nullable_variables import infer_nullable_variables
from sklearn_caat._parsing import TimeAxis
from sklearn_caat._records import Layout, Schema


def has_timed_data(data: CohortData) -> bool:
    """Return whether a cohort has anything but static covariates."""
    return bool(data.blocks) or not data.variables.static.all()


def combine_schemas(cohorts: list[CohortData]) -> Schema:
    """Return a schema with the options on which the cohorts agree, and all declared kinds."""
    schemas = [data.schema for data in cohorts]
    if len({schema.case_sensitive for schema in schemas}) > 1:
        raise ValueError("The cohorts differ in case_sensitive=. Build all with the same.")
    timed_cohorts = [data for data in cohorts if has_timed_data(data)] or cohorts
    timed_schemas = [data.schema for data in timed_cohorts]
    layout = _get_common_value(schema.layout for schema in schemas) or Layout.LONG
    return Schema(
        layout=layout,
        subject=schemas[0].subject,
        static=None if all(schema.static is None for schema in schemas) else (),
        text=tuple(name for schema in schemas for name in schema.text),
        categorical=tuple(name for schema in schemas for name in schema.categorical),
        numeric=tuple(name for schema in schemas for name in schema.numeric),
        missing=_intersect_missing_markers(timed_cohorts),
        case_sensitive=schemas[0].case_sensitive,
        time_unit=_get_common_value(schema.time_unit for schema in timed_schemas),
        time_format=_get_common_value(schema.time_format for schema in timed_schemas),
        time_zone=_get_common_value(schema.time_zone for schema in timed_schemas),
        date_order=_get_common_value(schema.date_order for schema in timed_schemas),
        decimal_mark=_combine_decimal_marks(cohorts, timed_schemas),
        gaps=_list_nullable_variables(cohorts) if layout == Layout.LONG else None,
    )


def _get_common_value[Value](values: Iterable[Value | None]) -> Value | None:
    """Return the only distinct value other than None, or None if there are several."""
    distinct_values = {value for value in values if value is not None}
    return distinct_values.pop() if len(distinct_values) == 1 else None


def _has_values(data: CohortData) -> bool:
    return bool((data.variables.kind != "code").any())


def _intersect_missing_markers(cohorts: list[CohortData]) -> tuple[object, ...]:
    """Return the markers in every missing= list: one table's marker may be another's value."""
    marker_lists = [data.schema.missing for data in cohorts if data.blocks or _has_values(data)]
    if not marker_lists:
        return ()
    return tuple(
        marker for marker in marker_lists[0] if all(marker in other for other in marker_lists)
    )


def _combine_decimal_marks(cohorts: list[CohortData], timed_schemas: list[Schema]) -> str | None:
    """Return the common decimal mark, or "" if only some of the tables use a comma."""
    # A table without a mark was parsed with a point, so a model must not reparse it with a comma.
    marks = {data.schema.decimal_mark for data in cohorts if _has_values(data)}
    if "," in marks and len(marks) > 1:
        return ""
    return _get_common_value(schema.decimal_mark for schema in timed_schemas)


def _list_nullable_variables(cohorts: list[CohortData]) -> tuple[str, ...]:
    """Infer nullable variables in each long table alone: another's visits are not evidence."""
    names: list[str] = []
    for data in cohorts:
        if data.schema.layout == Layout.LONG:
            is_nullable = infer_nullable_variables(data.events, data.variables, data.schema)
            names.extend(data.variables.name[is_nullable])
    return tuple(names)


def combine_time_axes(named_cohorts: Mapping[str, CohortData]) -> TimeAxis:
    """Return the common time axis. Raise if the cohorts differ in more than precision and zone."""
    axes = {name: data.clock for name, data in named_cohorts.items() if has_timed_data(data)}
    if not axes:
        return TimeAxis()
    descriptions = {name: axis.describe() for name, axis in axes.items()}
    if len(set(descriptions.values())) > 1:
        details = "; ".join(f"cohort {name} has {text}" for name, text in descriptions.items())
        raise ValueError(
            f"The time axes differ: {details}. All tables need times of one type from one origin, "
            "with the same time_unit= or, for dates, with time_zone=."
        )
    timestamp_axes = (replace(axis, precision=None) for axis in axes.values())
    merged_axis = reduce(lambda first, second: first.merge(second, "time"), timestamp_axes)
    precisions = {axis.precision for axis in axes.values()}
    if None in precisions or not merged_axis.settled:
        return merged_axis
    return replace(merged_axis, precision=_get_common_value(precisions) or "D")
