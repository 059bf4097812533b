"""Every entry point produces the same embeddings, or the same error, from the same records."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from sklearn_caat import CAATEmbedder, Cohort, SequenceAggregator
from sklearn_caat._records import TEXT_DTYPE
from sklearn_caat.cli import main
from tests.support.cohorts import PHRASES, ROLES, make_fast_embedder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WIDE_ROLES = {"subject": "id", "time": "t"}
OPTIONS = {"static": ["age", "sex"], "drop": ["billed"], "missing": ["-999"]}
DATE_FORMATS = ["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y %H:%M:%S"]
VALUE_GENERATORS = {
    "lactate": lambda rng: rng.choice(
        [f"{rng.gamma(4):.2f}", "clotted", ">15"], p=[0.8, 0.15, 0.05]
    ),
    "sodium": lambda rng: rng.integers(120, 160),
    "density": lambda rng: f"{rng.uniform(1.001, 1.04):.3f}",
    "height": lambda rng: f"{rng.normal(170, 9):.1f} cm",
    "cuff": lambda rng: f"{rng.integers(95, 170)}/{rng.integers(50, 94)}",
    "finding": lambda rng: str(
        rng.choice([267036007, 49727002, 10692761000119107, 10692761000119108])
    ),
    "pupils": lambda rng: rng.choice(["Brisk", "brisk ", "fixed", "None"]),
    "note": lambda rng: '; "then", '.join(rng.choice(PHRASES, 3)),
    "billed": lambda rng: str(rng.integers(1, 900)),
}
FAULTS = {  # the column that the error names, a word of its message, and the faulty values
    "two units": (
        "height",
        "units",
        lambda visits: visits["height"].mask(visits.index == 3, "68 inches"),
    ),
    "infinity": (
        "sodium",
        "infinite",
        lambda visits: visits["sodium"].mask(visits.index == 3, "inf"),
    ),
    "date": ("buried", "dates", lambda visits: visits["t"]),
    "outcome": (
        "died",
        "repeat",
        lambda visits: visits["age"].where(visits["sex"] == "f").str[:0] + "1",
    ),
    "varying covariate": (
        "age",
        "not static",
        lambda visits: visits["age"].mask(visits.index == 1, "7"),
    ),
    "no time": ("t", "no time", lambda visits: visits["t"].mask(visits.index == 2)),
    "partial date": ("t", "partial", lambda visits: visits["t"].mask(visits.index == 2, "2021-04")),
}


def draw_visits(seed):
    """Draw a wide table of text, whose first rows are those of one subject."""
    rng = np.random.default_rng(seed)
    rows = []
    for i in range(14):
        covariates = {"age": str(rng.integers(30, 90)), "sex": "fm"[i % 2]}
        hours = rng.integers(2, 40, rng.integers(3, 7)).cumsum() + rng.integers(3000)
        for t in pd.Timestamp("2021-03-01") + pd.to_timedelta(hours, "h"):
            cells = {
                name: str(draw(rng))
                for name, draw in VALUE_GENERATORS.items()
                if rng.random() < 0.75
            }
            subject = rng.choice(["{}", " {}", "{} "]).format(f"{7 * i + 3:04d}")
            rows.append(
                {"id": subject, "t": t.strftime(DATE_FORMATS[seed % 4]), **covariates, **cells}
            )
    visits = pd.DataFrame(
        rows, columns=["id", "t", "age", "sex", *VALUE_GENERATORS], dtype=TEXT_DTYPE
    )
    if seed % 3 == 2:
        visits.loc[rng.random(len(visits)) < 0.1, "sodium"] = "-999"
    return pd.concat([visits, visits.sample(4, random_state=seed)], ignore_index=True)


def melt_visits(visits):
    return visits.melt(["id", "t", "age", "sex"], var_name="name")


def make_shuffled_events(visits):
    return melt_visits(visits).dropna(subset="value").sample(frac=1, random_state=0)


def add_valueless_events(visits, seed):
    """Add what only a long table can hold: a code, and a drug that does not always have a dose."""
    rng = np.random.default_rng(seed)
    rows = visits[["id", "t", "age", "sex"]]
    code = rows.sample(frac=0.4, random_state=seed).assign(name="J45")
    drug = rows.sample(frac=0.6, random_state=seed + 1).assign(name="insulin")
    drug["value"] = [str(rng.integers(2, 40)) if rng.random() < 0.5 else None for _ in drug.index]
    return pd.concat([make_shuffled_events(visits), code, drug], ignore_index=True)


def get_roles(table):
    return ROLES if "name" in table else WIDE_ROLES


def read_pandas(table, directory):
    constructor = Cohort.from_long if "name" in table.columns else Cohort.from_wide
    return constructor(table, **get_roles(table), **OPTIONS)


def read_polars(table, directory):
    return read_pandas(pl.from_pandas(table), directory)


def read_csv(table, directory):
    table.to_csv(directory / "plain.csv", index=False)
    return Cohort.read(directory / "plain.csv", **get_roles(table), **OPTIONS)


def read_european_csv(table, directory):
    commas = table.replace(r"^(\d+)\.(\d+)", r"\1,\2", regex=True).rename(columns={"id": "ID"})
    text = commas.to_csv(index=False, sep=";", na_rep="NA", lineterminator="\r\n")
    (directory / "european.csv").write_bytes(f"Export;;\r\n\r\n{text}".encode("utf-8-sig"))
    return Cohort.read(directory / "european.csv", **get_roles(table), **OPTIONS)


def read_parquet(table, directory):
    table.to_parquet(directory / "table.parquet")
    return Cohort.read(directory / "table.parquet", **get_roles(table), **OPTIONS)


def convert_shards(table, directory):
    shard_directory = directory / f"shards{len(list(directory.iterdir()))}"
    shard_directory.mkdir()
    for i in range(3):
        table.iloc[i::3].to_parquet(shard_directory / f"{i}.parquet")
    return Cohort.convert(
        shard_directory, shard_directory.with_suffix(".cohort"), **ROLES, **OPTIONS
    )


READERS = [read_pandas, read_polars, read_csv, read_european_csv, read_parquet, convert_shards]


def pair_tables_with_readers(tables):
    """Pair the long table, and any wide and melted forms of it, with the readers that apply."""
    readers_by_table = READERS, READERS[:-1], [read_pandas, read_european_csv]
    return [
        (table, reader)
        for table, readers in zip(tables, readers_by_table, strict=False)
        for reader in readers
    ]


def run_fit_command(table, directory, *extra_flags):
    table.to_csv(directory / "records.csv", index=False)
    options = get_roles(table) | {name: ",".join(names) for name, names in OPTIONS.items()}
    flags = [f"--{name}={value}" for name, value in options.items()]
    files = [str(directory / "records.csv"), "-o", str(directory / "model")]
    return main(["fit", *files, *flags, "--epochs=0", "--device=cpu", "-q", *extra_flags])


def compute_pooled_embeddings(model, X):
    vectors = SequenceAggregator().fit_transform(model.transform(X))
    return pd.DataFrame(vectors, X.subjects).sort_index()


def assert_frames_close(actual, expected, label):
    assert actual.index.tolist() == expected.index.tolist(), label
    assert_allclose(actual, expected, atol=1e-4, equal_nan=False, err_msg=label)


@pytest.fixture(params=range(3), ids=["plain", "valueless events", "sentinels"])
def tables(request):
    visits = draw_visits(request.param)
    if request.param % 2:
        return [add_valueless_events(visits, request.param)]
    return [make_shuffled_events(visits), visits, melt_visits(visits)]


def test_every_reader_fits_the_same_model(tables, tmp_path):
    X = read_pandas(tables[0], tmp_path)
    model = make_fast_embedder(max_epochs=0).fit(X)
    full_embeddings = compute_pooled_embeddings(model, X)
    truncated_embeddings = compute_pooled_embeddings(model, X.first("36h"))
    assert np.abs(full_embeddings - truncated_embeddings).to_numpy().max() > 0.01
    for table, reader in pair_tables_with_readers(tables):
        X = reader(table, tmp_path)
        label = f"{reader.__name__} of {table.shape}"
        model = make_fast_embedder(max_epochs=0).fit(X)
        assert_frames_close(compute_pooled_embeddings(model, X), full_embeddings, label)
        assert_frames_close(
            compute_pooled_embeddings(model, X.first("36h")), truncated_embeddings, label
        )


def test_single_subject_embedding_matches_full_cohort(tables, tmp_path):
    X = read_pandas(tables[0], tmp_path)
    model = make_fast_embedder(max_epochs=0).fit(X)
    full_embeddings = compute_pooled_embeddings(model, X)
    truncated_embeddings = compute_pooled_embeddings(model, X.first("36h"))
    for subject, (table, reader) in zip(
        np.tile(full_embeddings.index, 2), pair_tables_with_readers(tables), strict=False
    ):
        subject_rows = table[table["id"].str.strip() == subject].copy()
        # One subject's dates may not determine the day and month order.
        dayfirst = table["t"].str.match(r"(1[3-9]|2\d)/").any()
        subject_rows["t"] = pd.to_datetime(
            subject_rows["t"], dayfirst=dayfirst, format="mixed"
        ).astype(TEXT_DTYPE)
        X = reader(subject_rows, tmp_path)
        label = f"{subject} by {reader.__name__} of {table.shape}"
        assert_frames_close(
            compute_pooled_embeddings(model, X), full_embeddings.loc[[subject]], label
        )
        assert_frames_close(
            compute_pooled_embeddings(model, X.first("36h")),
            truncated_embeddings.loc[[subject]],
            label,
        )


@pytest.mark.parametrize("window", [None, "36h"])
def test_command_line_matches_the_library(tables, window, tmp_path):
    X = read_pandas(tables[0], tmp_path)
    X = X.first(window) if window else X
    expected = compute_pooled_embeddings(
        CAATEmbedder(max_epochs=0, device="cpu", random_state=0).fit(X), X
    )
    window_flags = [f"--first={window}"] if window else []
    for table in tables:
        assert run_fit_command(table, tmp_path, *window_flags) == 0
        for subjects in expected.index, expected.index[5:6]:
            table[table["id"].str.strip().isin(subjects)].to_csv(tmp_path / "new.csv", index=False)
            model, input_path, output_path = (
                str(tmp_path / n) for n in ("model", "new.csv", "out.parquet")
            )
            assert main(["embed", model, input_path, "-o", output_path, "--device=cpu", "-q"]) == 0
            actual = pd.read_parquet(output_path).set_index("id").sort_index()
            assert_frames_close(actual, expected.loc[subjects], f"{len(subjects)} of {table.shape}")


@pytest.mark.parametrize(("seed", "fault"), list(enumerate(FAULTS)))
def test_every_reader_raises_the_same_error(seed, fault, tmp_path, capsys):
    column, cause, inject_fault = FAULTS[fault]
    visits = draw_visits(seed)
    visits[column] = inject_fault(visits)
    tables = [make_shuffled_events(visits), visits, melt_visits(visits)]
    message = f"'{column}'.*{cause}"
    for table, reader in pair_tables_with_readers(tables):
        with pytest.raises(ValueError, match=message):
            make_fast_embedder(max_epochs=0).fit(reader(table, tmp_path))
    for table in tables:
        assert run_fit_command(table, tmp_path) == 1
        error = capsys.readouterr().err
        assert f"'{column}'" in error
        assert cause in error


def test_describe_accounts_for_every_row(tables, tmp_path):
    for table, reader in pair_tables_with_readers(tables):
        X = reader(table, tmp_path)
        rows = (table if "name" in table else melt_visits(table))["name"].value_counts()
        expected = rows.drop("billed").to_dict() | {"age": len(table), "sex": len(table)}
        expected |= {"(dropped)": rows["billed"]} if "name" in table else {}
        for selection in X, X.first("36h"), X[::3]:
            counts = selection.describe()[["count", "repeated", "empty", "left_out"]]
            assert counts.sum(axis=1).to_dict() == expected, reader.__name__
            assert (counts >= 0).all(axis=None)


def test_describe_counts_deduplicated_values(tables, tmp_path):
    events = tables[0][tables[0]["value"] != "-999"]
    distinct = events.assign(id=events["id"].str.strip()).drop_duplicates()
    expected = distinct["name"].value_counts().drop("billed")
    for table in tables:
        counts = read_pandas(table, tmp_path).describe()["count"]
        assert counts[expected.index].to_dict() == expected.to_dict()
