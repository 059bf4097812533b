"""Read the file arguments as a cohort: one table, several tables, MEDS or a converted directory."""

import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._io import (
    HELD_OUT_SPLIT,
    MANIFEST_NAME,
    EmptyTableError,
    is_file_path,
    is_meds_directory,
)
from sklearn_caat._records import READ_OPTION_NAMES, Schema
from sklearn_caat.cli._arguments import format_option, get_first_path
from sklearn_caat.cli._messages import print_status
from sklearn_caat.cli._model import (
    READ_OPTIONS_KEY,
    TABLE_FORMATS_KEY,
    TABLE_OPTIONS_KEY,
    Metadata,
    Model,
)
from sklearn_caat.cli._read_options import (
    ReadDefaults,
    ReadOptions,
    get_cli_options,
    get_table_format,
    merge_options,
)
from sklearn_caat.cli._recoding import read_recoding_table
from sklearn_caat.cli._table_config import (
    TableConfig,
    check_common_options,
    group_files_by_table,
    read_table_config,
)
from sklearn_caat.cohort import Cohort
from sklearn_caat.datasets import read_meds

# These also describe the label file, so they are valid beside a converted directory.
_LABEL_FILE_OPTIONS = {"subject", "time_format", "time_zone", "encoding", "decimal"}
_NUMBER_PATTERN = r"-?[\d.]+(e\d+)?"


def read_training_records(args: Namespace) -> tuple[Cohort, Metadata]:
    """Return the records within --first, and the metadata with which a model reads new ones."""
    X, table_formats = _read_records(args, model=None, recoding=None)
    cli_options = get_cli_options(args)
    metadata: Metadata
    if args.tables:
        config = read_table_config(args.tables)
        config = {name: merge_options(options, cli_options) for name, options in config.items()}
        metadata = {TABLE_OPTIONS_KEY: config, TABLE_FORMATS_KEY: table_formats}
    else:
        if is_file_path(cli_options.get("static")):
            cli_options["static"] = True  # the path may be confidential
        metadata = {READ_OPTIONS_KEY: cli_options}
    return apply_first_option(X, args), metadata


def read_inference_records(args: Namespace, model: Model) -> Cohort:
    """Read and recode whole records. The ``model`` supplies the options that are not set."""
    recoding = read_recoding_table(args) if args.recode else None
    X, _ = _read_records(args, model, recoding)
    return X if recoding is None else X.recode(recoding)


def apply_first_option(X: Cohort, args: Namespace) -> Cohort:
    """Truncate the records to --first, if it is set."""
    if not args.first:
        return X
    is_number = re.fullmatch(_NUMBER_PATTERN, args.first)
    return X.first(float(args.first) if is_number else args.first)


def compute_held_out_mask(X: Cohort) -> NDArray[np.bool_]:
    """Mark all samples of the patients in the MEDS split held_out, unless --split names it."""
    if X.splits is None or X.held_out_selected:
        return np.zeros(len(X), dtype=bool)
    return pd.Index(X.groups).isin(X.groups[X.splits == HELD_OUT_SPLIT])


def get_subject_column(args: Namespace) -> str:
    """Return the name of the id column in the label file."""
    first_table_options = next(iter(_load_table_config(args, None).values()), {})
    return args.subject or first_table_options.get("subject", "subject_id")


def get_missing_codes(args: Namespace) -> list[str]:
    """Return the codes for a missing measurement that apply to every table."""
    config = _load_table_config(args, None)
    codes_by_table = [set(options.get("missing", ())) for options in config.values()]
    common_codes = set.intersection(*codes_by_table) if codes_by_table else set()
    return [*(args.missing or ()), *map(str, common_codes)]


def _load_table_config(args: Namespace, model: Model | None) -> TableConfig:
    """Return --tables or else the model's tables. The result is empty for a single source."""
    if args.tables:
        return read_table_config(args.tables)
    if model is None:
        return {}
    return model.metadata_.get(TABLE_OPTIONS_KEY) or {}


def _read_records(
    args: Namespace, model: Model | None, recoding: pd.DataFrame | None
) -> tuple[Cohort, dict[str, ReadOptions]]:
    """Return the cohort and, for several tables, the decimal mark and date order of each."""
    config = _load_table_config(args, model)
    table_formats = {}
    if config:
        cohorts = _read_tables(config, args, model, recoding)
        X = _combine_tables(cohorts, config, is_inference=model is not None)
        table_formats = {name: get_table_format(part.schema) for name, part in cohorts.items()}
    elif len(args.files) > 1:
        raise ValueError("Several files need --tables FILE.toml, with the columns of each.")
    else:
        defaults = ReadDefaults() if model is None else ReadDefaults.from_model(model, recoding)
        X = _read_single_source(get_first_path(args), get_cli_options(args), args.split, defaults)

    selection = ""
    if args.split:
        X = _select_splits(X, args.split)
        selection += f" --split {','.join(args.split)}"
    if args.first:
        selection += f" --first {args.first}"
    print_status(args, f"Read {X}{selection}")
    return X, table_formats


def _select_splits(X: Cohort, split_names: list[str]) -> Cohort:
    if X.splits is None:
        raise ValueError(
            "--split does not apply to records without MEDS splits. Omit it, or convert the MEDS "
            "directory again if it defines splits."
        )
    return X.select_split(split_names)


def _read_tables(
    config: TableConfig, args: Namespace, model: Model | None, recoding: pd.DataFrame | None
) -> dict[str, Cohort]:
    """Return a cohort for each table that has rows. Command-line options apply to all tables."""
    cli_options = get_cli_options(args)
    check_common_options(cli_options)
    if args.split:
        raise ValueError("Files have no splits. Omit --split.")
    cohorts = {}
    for name, paths in group_files_by_table(config, args.files).items():
        if model is None:
            defaults = ReadDefaults(config[name])
        else:
            defaults = ReadDefaults.from_model_table(model, name, config[name], recoding)
        options = merge_options(defaults.options, cli_options)
        parts = []
        for path in paths:
            try:
                parts.append(_read_file(path, options, defaults.schema))
            except ValueError as error:
                # New records, such as one patient's, may have no rows in a table.
                if model is None or not isinstance(error, EmptyTableError):
                    raise ValueError(f"In {path}, read as [{name}]: {error}") from None
        if parts:
            cohorts[name] = parts[0] if len(parts) == 1 else Cohort.combine(parts)
    return cohorts


def _combine_tables(cohorts: dict[str, Cohort], config: TableConfig, is_inference: bool) -> Cohort:
    """Join the tables by subject, each as a modality."""
    if not cohorts:
        raise ValueError("Every table is empty. Pass at least one subject's records.")
    X = Cohort.combine(cohorts)
    if len(cohorts) < len(config):
        X = _allow_absent_static_covariates(X)
    if is_inference and X.schema.decimal_mark is None:
        # Otherwise the model would parse 1.021 again, with another table's decimal comma.
        X = replace(X, schema=replace(X.schema, decimal_mark="."))
    return X


def _allow_absent_static_covariates(X: Cohort) -> Cohort:
    """Return ``X`` as if it was read with ``static=[]``."""
    return replace(X, schema=replace(X.schema, static=()))


def _read_single_source(
    path: Path, cli_options: ReadOptions, split_names: list[str] | None, defaults: ReadDefaults
) -> Cohort:
    """Read a table, a MEDS directory or a converted directory."""
    options = merge_options(defaults.options, cli_options)
    has_roles = bool(options.get("subject") and options.get("time"))
    is_meds = is_meds_directory(path)
    # Any other directory is opened as a converted one, so that `Cohort.open` reports the error.
    if path.is_dir() and ((path / MANIFEST_NAME).exists() or not (is_meds or has_roles)):
        return _open_converted_directory(path, cli_options)
    if options.get("static") is True:
        raise ValueError(
            "The model was fitted with a file of static covariates. Pass those of these subjects "
            "with --static FILE, or --static '' to omit them."
        )
    if is_meds:
        role_names = sorted(cli_options.keys() & {"time", "variable", "value"})
        if role_names:
            raise ValueError(f"--{role_names[0]} does not apply to a MEDS directory. Omit it.")
        meds_options = {
            name: value
            for name, value in options.items()
            if name in READ_OPTION_NAMES and value != ""
        }
        return read_meds(path, split=split_names, schema=defaults.schema, **meds_options).data
    if split_names:
        raise ValueError(f"{path} is one table, which has no splits. Omit --split.")
    if not has_roles:
        raise ValueError(f"Name the columns of {path} with --subject COL and --time COL.")
    return _read_file(path, options, defaults.schema)


def _read_file(path: Path, options: ReadOptions, schema: Schema | None) -> Cohort:
    options = {name: value for name, value in options.items() if value != ""}
    if "subject" not in options or not ("time" in options or "static" in options):
        raise ValueError("The section needs a subject, and a time or static covariates.")
    options.setdefault("time", None)
    return Cohort.read(path, schema=schema, **options)


def _open_converted_directory(path: Path, cli_options: ReadOptions) -> Cohort:
    for name, value in cli_options.items():
        if value and name not in _LABEL_FILE_OPTIONS:
            raise ValueError(
                f"{format_option(name)} does not apply to a converted directory. Pass it to "
                "Cohort.convert."
            )
    X = Cohort.open(path)
    return _allow_absent_static_covariates(X) if "static" in cli_options else X
