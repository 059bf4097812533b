"""The options of `Cohort.read`, from the command line and from a stored model."""

from argparse import Namespace
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd

from sklearn_caat._io import is_file_path, read_recoding
from sklearn_caat._records import Layout, Schema, to_list
from sklearn_caat.cli._arguments import READ_OPTIONS, split_names
from sklearn_caat.cli._model import READ_OPTIONS_KEY, TABLE_FORMATS_KEY, Model

type ReadOptions = dict[str, Any]  # by parameter name; the value "" unsets a stored option

_VARIABLE_LIST_OPTIONS = "static", "numeric", "categorical", "text"


@dataclass(frozen=True)
class ReadDefaults:
    """How to read a table where the command line does not say."""

    options: ReadOptions = field(default_factory=dict)
    # For the ``schema`` of `Cohort.read`. It has only the format and the columns to ignore, so
    # that the command line can unset any of ``options``.
    schema: Schema | None = None

    @classmethod
    def from_model(cls, model: Model, recoding: pd.DataFrame | None) -> Self:
        """Return the defaults for a model that was fitted on one table, here or in Python."""
        stored_options = model.metadata_.get(READ_OPTIONS_KEY)
        if not isinstance(stored_options, dict):
            stored_options = model.schema_.get_default_roles() | model.schema_.get_default_options()
        return cls._from_stored_options(stored_options, model.schema_, recoding)

    @classmethod
    def from_model_table(
        cls, model: Model, table_name: str, options: ReadOptions, recoding: pd.DataFrame | None
    ) -> Self:
        """Return the defaults for one of several tables, each of which has its own format."""
        schema = replace(model.schema_, **_get_stored_table_format(model, table_name))
        return cls._from_stored_options(options, schema, recoding)

    @classmethod
    def _from_stored_options(
        cls, stored_options: ReadOptions, model_schema: Schema, recoding: pd.DataFrame | None
    ) -> Self:
        options = dict(stored_options)
        if recoding is not None:
            options |= _map_to_source_names(options, model_schema, recoding)
        # New records need neither the outcomes nor the patient column.
        ignored_names = to_list(options.pop("drop", []))
        if "groups" in options:
            ignored_names.append(options.pop("groups"))
        schema = Schema(
            layout=Layout.WIDE,
            decimal_mark=model_schema.decimal_mark,
            static_decimal_mark=model_schema.static_decimal_mark,
            date_order=model_schema.date_order,
            absent_or_dropped=tuple(ignored_names),
        )
        return cls(options, schema)


def get_cli_options(args: Namespace) -> ReadOptions:
    """Return the read options that are set on the command line."""
    values = vars(args)
    options = {name: values[name] for name in READ_OPTIONS if values[name] is not None}
    if options.get("variable") == []:
        options["variable"] = ""
    if "static" in options and not is_file_path(options["static"]):
        options["static"] = split_names(options["static"])
    return options


def merge_options(defaults: ReadOptions, overrides: ReadOptions) -> ReadOptions:
    """Override each default, except that the codes in ``missing`` are concatenated."""
    merged = defaults | overrides
    missing_codes = [*to_list(defaults.get("missing")), *to_list(overrides.get("missing"))]
    if missing_codes:
        merged["missing"] = missing_codes
    return merged


def get_table_format(schema: Schema) -> ReadOptions:
    """Return the decimal mark and the date order that were inferred for a table."""
    return {"decimal_mark": schema.decimal_mark or None, "date_order": schema.date_order}


def _get_stored_table_format(model: Model, table_name: str) -> ReadOptions:
    # Formats 1 and 2 stored one mark for all tables, which is a comma if any of them had one.
    common_format = get_table_format(model.schema_)
    if common_format["decimal_mark"] == ",":
        common_format["decimal_mark"] = None
    return model.metadata_.get(TABLE_FORMATS_KEY, {}).get(table_name, common_format)


def _map_to_source_names(
    options: ReadOptions, schema: Schema, recoding: pd.DataFrame
) -> ReadOptions:
    """Return the options that list variables, with the names that they have before recoding."""
    targets = read_recoding(recoding, schema)["to"]

    def find_source_names(name: str) -> list[str]:
        return targets.index[schema.match_names(targets, [name])].tolist() or [name]

    return {
        option: [source for name in options[option] for source in find_source_names(name)]
        for option in _VARIABLE_LIST_OPTIONS
        if isinstance(options.get(option), list)
    }
