"""Rename variables and convert their units, as for a model that was fitted at another site."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._io._cohort_data import CohortData
from sklearn_caat._io._variable_merging import merge_variables
from sklearn_caat._parsing import parse_quantities, strip_strings
from sklearn_caat._ragged import Floats, Mask
from sklearn_caat._records import (
    DenseSequences,
    Events,
    Schema,
    StaticTimes,
    Variables,
    append_sentinels,
    format_names,
    match_columns,
    normalize_name,
    to_dataframe,
)

_RULE_COLUMNS = ["variable", "to", "factor", "offset"]
_IDENTITY_CONVERSION = {"factor": 1, "offset": 0}


class _Recoding(NamedTuple):
    """For each of some variables, its new name and its map ``value * factor + offset``."""

    names: NDArray[np.object_]
    factors: Floats
    offsets: Floats

    @property
    def is_converted(self) -> Mask:
        return (self.factors != 1) | (self.offsets != 0)


def read_recoding(table: object, schema: Schema) -> pd.DataFrame:
    """Validate a table of recoding rules, and index it by normalised variable name.

    The result has the columns ``to`` (NaN to keep the name), ``factor`` and ``offset``.
    """
    rules = to_dataframe(table)
    rules = rules.set_axis(match_columns(rules.columns, _RULE_COLUMNS), axis=1)
    # An unknown column may be a misspelt factor; ignoring it would leave values unconverted.
    has_unknown_columns = not set(rules) <= set(_RULE_COLUMNS)
    if "variable" not in rules or has_unknown_columns or rules["variable"].isna().any():
        raise ValueError(
            "A table for recoding names a 'variable' in each row, and may have the columns 'to', "
            f"'factor' and 'offset'. This one has {format_names(rules.columns)}."
        )
    rules = rules.reindex(columns=_RULE_COLUMNS).astype(object)
    new_names = rules["to"].mask(rules["to"].isin([""]))
    rules["to"] = new_names.map(partial(normalize_name, keep_case=True), na_action="ignore")
    for column, default in _IDENTITY_CONVERSION.items():
        cells = rules[column].to_numpy(na_value=default)
        rules[column] = pd.to_numeric(cells, errors="coerce").astype(float)
    is_invalid = ~np.isfinite(rules["factor"] * rules["offset"]) | (rules["factor"] == 0)
    if is_invalid.any():
        raise ValueError(
            f"The factor or offset of {format_names(rules['variable'][is_invalid])} is not a "
            "number, or the factor is 0. Write numbers such as 0.0113, or leave the cell empty."
        )
    rules["variable"] = [normalize_name(name, schema.case_sensitive) for name in rules["variable"]]
    rules = rules.drop_duplicates().set_index("variable")
    if rules.index.has_duplicates:
        duplicates = rules.index[rules.index.duplicated()]
        raise ValueError(
            f"{format_names(duplicates)} is recoded in two ways. Keep one row for each."
        )
    return rules


def recode_cohort_data(data: CohortData, table: object) -> CohortData:
    """Apply the recoding rules in ``table``. See `Cohort.recode`."""
    schema = data.schema
    rules = read_recoding(table, schema)
    feature_names = (block.names for block in data.blocks.values())
    all_names = np.concatenate([data.variables.name, *feature_names])
    absent_names = rules.index.difference(schema.normalize_names(all_names))
    if len(absent_names):
        warnings.warn(f"The cohort has no {format_names(absent_names)} to recode.", stacklevel=3)

    recoding = _look_up_rules(rules, data.variables.name, schema)
    events, variables = _convert_units(
        data.events.compact(), data.variables, data.strings, recoding
    )
    variables = replace(variables, name=recoding.names)
    events, variables = merge_variables(events, variables, data.strings, schema)
    blocks = {
        modality: _recode_block(block, _look_up_rules(rules, block.names, schema))
        for modality, block in data.blocks.items()
    }
    return replace(
        data,
        events=events,
        variables=variables,
        blocks=blocks,
        schema=schema.map_variable_lists(lambda names: _look_up_rules(rules, names, schema).names),
        static_times=_rename_static_times(data, recoding),
        before_first=None,  # its rows are not recoded
    )


def _look_up_rules(
    rules: pd.DataFrame, names: Sequence[object] | NDArray[np.object_], schema: Schema
) -> _Recoding:
    """Return the recoding of ``names``. One without a rule is unchanged."""
    matches = rules.reindex([normalize_name(name, schema.case_sensitive) for name in names])
    old_names = np.array(names, dtype=object)
    return _Recoding(
        names=np.where(matches["to"].isna(), old_names, matches["to"].astype(object)),
        factors=matches["factor"].fillna(1).to_numpy(),
        offsets=matches["offset"].fillna(0).to_numpy(),
    )


def _convert_units(
    events: Events, variables: Variables, strings: NDArray[np.object_], recoding: _Recoding
) -> tuple[Events, Variables]:
    is_converted = recoding.is_converted
    if not is_converted.any():
        return events, variables
    _, second_numbers, _ = parse_quantities(strip_strings(strings))
    is_pair_token = append_sentinels(~np.isnan(second_numbers), False, False)
    is_inconvertible = np.isin(variables.kind, ["categorical", "text"])
    is_inconvertible[events.variable[is_pair_token[events.token]]] = True
    is_invalid = is_inconvertible & is_converted
    if is_invalid.any():
        raise ValueError(
            f"{format_names(variables.name[is_invalid])} holds categories, notes or pairs such as "
            "120/80, so it takes no factor or offset. If it is a measurement, name it in numeric=."
        )
    values = events.value * recoding.factors[events.variable] + recoding.offsets[events.variable]
    # Discard the text of converted numbers: parsing it again would restore the old value and unit.
    is_converted_number = is_converted[events.variable] & ~np.isnan(values)
    tokens = np.where(is_converted_number, np.int32(-1), events.token)
    units = np.where(is_converted, "", variables.unit)
    return replace(events, value=values, token=tokens), replace(variables, unit=units)


def _recode_block(block: DenseSequences, recoding: _Recoding) -> DenseSequences:
    is_duplicate = pd.Index(recoding.names).duplicated()
    if is_duplicate.any():
        raise ValueError(
            f"Two features of an array would be {format_names(recoding.names[is_duplicate])}. "
            "Keep both, under distinct names."
        )
    if recoding.is_converted.any():
        values = block.values * recoding.factors + recoding.offsets
        block = replace(block, values=values.astype(np.float32))
    return replace(block, names=recoding.names)


def _rename_static_times(data: CohortData, recoding: _Recoding) -> StaticTimes | None:
    if data.static_times is None:
        return None
    is_static = data.variables.static
    new_names = recoding.names[is_static].tolist()
    return data.static_times.rename(data.variables.name[is_static], new_names, data.schema)
