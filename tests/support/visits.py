"""One small table of visits, and every entry point that builds a cohort from it."""

import contextlib
import io
import itertools
import warnings

import numpy as np
import pandas as pd

from sklearn_caat import Cohort
from sklearn_caat._records import TEXT_DTYPE
from sklearn_caat.cli import main
from sklearn_caat.datasets import read_meds

START = pd.Timestamp("2021-03-15 08:00")
WIDE = ["wide", "csv", "parquet"]
LONG = ["long", "long csv", "convert"]
TABLES = WIDE + LONG
_file_numbers = itertools.count()


def simulate_visits(n=40, n_visits=4, seed=0):
    """Draw hourly visits of the subjects 101, 102, ..., with two measurements at each."""
    rng = np.random.default_rng(seed)
    row_count = n * n_visits
    return pd.DataFrame(
        {
            "id": np.repeat(101 + np.arange(n), n_visits),
            "t": START + pd.to_timedelta(np.tile(np.arange(n_visits), n), "h"),
            "pulse": rng.normal(80, 10, row_count).round(1),
            "weight": rng.normal(75, 8, row_count).round(1),
        }
    )


def melt_visits(table, id_columns=()):
    events = table.melt(["id", "t", *id_columns], var_name="name").dropna(subset="value")
    return events.astype({"value": TEXT_DTYPE}) if events["value"].dtype == object else events


def write_table(table, directory, suffix="csv"):
    path = directory / f"{next(_file_numbers)}.{suffix}"
    getattr(table, f"to_{suffix}")(path, index=False)
    return path


def write_meds_directory(table, directory, splits=None):
    events = melt_visits(table)
    root = directory / f"meds{next(_file_numbers)}"
    numeric_values = pd.to_numeric(events["value"], errors="coerce")
    shard = {"subject_id": events["id"], "time": events["t"], "code": events["name"]}
    shard["numeric_value"] = numeric_values
    shard["text_value"] = events["value"].astype(TEXT_DTYPE).where(numeric_values.isna())
    for subdirectory in "data", "metadata":
        (root / subdirectory).mkdir(parents=True)
    pd.DataFrame(shard).sort_values(["subject_id", "time"]).to_parquet(root / "data/0.parquet")
    if splits is not None:
        splits = splits.rename_axis("subject_id").reset_index(name="split")
        splits.to_parquet(root / "metadata/subject_splits.parquet")
    return root


def build_cohort(source, table, directory, **options):
    """Build a cohort through one entry point. A long table keeps static columns as columns."""
    roles = {"subject": "id", "time": "t"}
    if source == "wide":
        return Cohort.from_wide(table, **roles, **options)
    if source in WIDE:
        return Cohort.read(write_table(table, directory, source), **roles, **options)
    if source == "meds":
        return read_meds(write_meds_directory(table, directory), **options).data
    if source == "arrays":
        names = table.columns.drop(["id", "t"])
        shape = table["id"].nunique(), -1, 1
        arrays = {name: table[name].to_numpy(float).reshape(shape) for name in names}
        return Cohort.from_arrays(arrays, **options)
    static = options.get("static")
    id_columns = [*(static if isinstance(static, list) else []), options.get("groups")]
    events = melt_visits(table, [name for name in id_columns if isinstance(name, str)])
    roles |= {"variable": "name", "value": "value"}
    if source == "long":
        return Cohort.from_long(events, **roles, **options)
    if source == "long csv":
        return Cohort.read(write_table(events, directory), **roles, **options)
    shard = write_table(events, directory, "parquet")
    return Cohort.convert(shard, shard.with_suffix(""), **roles, **options)


def get_variable_name(source, name):
    return f"{name}_0" if source == "arrays" else name


def run_quietly(*arguments):
    """Run the command line, and return its standard error. Raise if it fails."""
    with contextlib.redirect_stderr(io.StringIO()) as stderr, warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        status = main([*map(str, arguments), "--quiet"])
    if status:
        raise ValueError(stderr.getvalue())
    return stderr.getvalue()


def fit_file(path, *options):
    """Fit an untrained model to a file of visits or a directory, and return the model's path."""
    roles = ["--subject", "id", "--time", "t"] if path.is_file() else []
    model = path.with_name(f"{next(_file_numbers)}.caat")
    fit_flags = ["--epochs", 0, "--device", "cpu", "-o", model]
    assert run_quietly("fit", path, *roles, *options, *fit_flags) == ""
    return model


def embed_file(model, path, *options):
    output = path.with_name(f"{next(_file_numbers)}.parquet")
    assert run_quietly("embed", model, path, *options, "--device", "cpu", "-o", output) == ""
    return pd.read_parquet(output)
