"""Time the package's interfaces, for docs/performance.md.

python benchmarks/speed.py             # every part
python benchmarks/speed.py subject growth

Each part is a generator of ``(workload, result)`` table rows.
"""

import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import tasks
import torch
from memory import MEDS_DEMO, ROLES, measure_peak_memory, measure_scaling
from scoring import compute_pooled_embeddings, make_argument_parser, measure_seconds
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits
from torch.utils.flop_counter import FlopCounterMode

from sklearn_caat import (
    CAATClassifier,
    CAATEmbedder,
    Cohort,
    LSTMClassifier,
    SequenceAggregator,
    StepVectorizer,
    SummaryFeatures,
)
from sklearn_caat._training import DistributedContext, ShardLoader, Trainer
from sklearn_caat.baselines import BEHRTClassifier, LSTMAutoencoder, OvOClassifier
from sklearn_caat.datasets import read_meds
from sklearn_caat.evaluation import compare, report
from sklearn_caat.inspection import drift

BATCH_SIZE = 64
LATENCY_REPEAT_COUNT = 200
PADDED_STEP_COUNT = 200
MATRIX_SIZE = 2048
SEARCH_STAY_COUNT = 1000
SMALL_STAY_COUNT = 100
SECONDS_PER_HOUR = 3600


def build_long_table(X):
    """Return the timed events of ``X`` as a table with the columns of ``ROLES``."""
    events = X.events
    row_indices = events.get_row_indices()
    times = events.time[row_indices]
    columns = {
        "id": X.subjects[events.get_sample_indices()],
        "time": times / SECONDS_PER_HOUR,
        "name": X.variables.name[events.variable[row_indices]],
        "value": events.value[row_indices],
    }
    return pd.DataFrame(columns)[np.isfinite(times)]


def run_cli(*arguments):
    command = [sys.executable, "-m", "sklearn_caat", *arguments]
    subprocess.run(command, check=True, capture_output=True)


def time_default_fit(X):
    return measure_seconds(partial(CAATEmbedder(random_state=0).fit, X))


def load_first_shard(embedder, X):
    """Return the first shard of the training data that ``embedder`` builds from ``X``."""
    preprocessed = embedder.input_.transform(X)
    loader = ShardLoader(preprocessed, np.arange(len(X)), "forecast", DistributedContext())
    return next(loader(np.random.default_rng(0)))


def time_epoch(embedder, dataset, batches):
    trainer = Trainer(
        embedder.network_.train(),
        n_epochs=1,
        batch_size=BATCH_SIZE,
        learning_rate=1e-3,
        seed=0,
        process=DistributedContext(),
    )
    train_batch = partial(trainer._train_batch, dataset, progress=0.5)
    train_batch(batches[0])  # warm up
    return measure_seconds(lambda: [train_batch(batch) for batch in batches])


def measure_subject_latency():
    X, _ = tasks.load_physionet2012_mortality()
    events = build_long_table(X)
    embedder = CAATEmbedder(max_epochs=0).fit(Cohort.from_long(events, **ROLES))
    subject_events = events[events["id"] == events["id"].iloc[0]]
    X_subject = Cohort.from_long(subject_events, **ROLES)
    aggregator = SequenceAggregator().fit(embedder.transform(X_subject))

    dataset = load_first_shard(embedder, X_subject)
    inputs = dataset.inputs[None], dataset.context[None]
    with torch.inference_mode():
        run_encoder = partial(embedder.network_.encoder, *inputs)
        forward_seconds = measure_seconds(run_encoder, LATENCY_REPEAT_COUNT)

    def embed_subject():
        aggregator.transform(embedder.transform(Cohort.from_long(subject_events, **ROLES)))

    total_seconds = measure_seconds(embed_subject, LATENCY_REPEAT_COUNT)
    yield (
        "One subject, from DataFrame to vector",
        f"{total_seconds * 1e3:.1f} ms; the forward pass is {forward_seconds * 1e3:.2f} ms",
    )


def measure_flop_rate():
    X, _ = tasks.load_physionet2012_mortality()
    embedder = CAATEmbedder(max_epochs=0).fit(X)
    dataset = load_first_shard(embedder, X)
    batches = dataset.make_batches(BATCH_SIZE, embedder.network_.overlap)
    with FlopCounterMode(display=False) as counter:
        for batch in batches:
            embedder.network_(dataset, batch).backward()
    training_gflops = counter.get_total_flops() / time_epoch(embedder, dataset, batches) / 1e9

    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE)
    matmul_seconds = measure_seconds(lambda: matrix @ matrix, repeat_count=9)
    matmul_gflops = 2 * MATRIX_SIZE**3 / matmul_seconds / 1e9
    yield (
        "Training step",
        f"{training_gflops:.0f} GFLOP/s, {training_gflops / matmul_gflops:.0%} "
        f"of the {matmul_gflops:.0f} GFLOP/s of matrix multiplication",
    )


def pad_batch(batch):
    """Extend ``batch`` to ``PADDED_STEP_COUNT`` steps by repeating its last step."""
    step_indices = torch.arange(PADDED_STEP_COUNT).clamp(max=batch.rows.shape[1] - 1)
    return replace(batch, rows=batch.rows[:, step_indices])


def measure_padding_cost():
    X, _ = tasks.load_physionet2012_mortality()
    embedder = CAATEmbedder.from_paper(max_epochs=0).fit(X)
    dataset = load_first_shard(embedder, X)
    batches = dataset.make_batches(BATCH_SIZE, embedder.network_.overlap)
    padded_batches = [pad_batch(batch) for batch in batches]
    seconds = time_epoch(embedder, dataset, batches)
    padded_seconds = time_epoch(embedder, dataset, padded_batches)
    yield (
        "An epoch of `from_paper()`",
        f"{padded_seconds / seconds:.1f} times as fast as padded to {PADDED_STEP_COUNT} steps",
    )


def measure_grid_search():
    X, y = tasks.load_physionet2012_mortality()
    embedder = CAATEmbedder(max_epochs=1, random_state=0).fit(X)
    X = X[:SEARCH_STAY_COUNT]
    y = y.iloc[:SEARCH_STAY_COUNT]
    forest = RandomForestClassifier(50, random_state=0)
    grid = [
        {"head": [SVC()], "head__C": [0.1, 0.3, 1, 3, 10, 30]},
        {"head": [forest], "head__min_samples_leaf": [1, 3, 5, 10, 20, 40]},
    ]

    def search_heads(embeddings, n_jobs=None):
        pipeline = Pipeline([("head", SVC())])
        search = GridSearchCV(pipeline, grid, scoring="roc_auc", cv=X.folds(y), n_jobs=n_jobs)
        search.fit(embeddings, y)

    def embed_and_search(n_jobs):
        search_heads(compute_pooled_embeddings(embedder, X), n_jobs)

    embeddings = compute_pooled_embeddings(embedder, X)
    search_seconds = measure_seconds(partial(search_heads, embeddings))
    serial_seconds = measure_seconds(partial(embed_and_search, n_jobs=1))
    parallel_seconds = measure_seconds(partial(embed_and_search, n_jobs=2))
    yield (
        f"A search over 12 heads and 5 folds on {SEARCH_STAY_COUNT:,} stays",
        f"{serial_seconds:.1f} s, {serial_seconds / search_seconds:.2f} times the search "
        f"without the embedding; {parallel_seconds:.1f} s with `n_jobs=2`",
    )


def measure_default_comparison():
    X, y = tasks.load_physionet2012_mortality()
    fit_seconds = time_default_fit(X)
    seconds = measure_seconds(partial(compare, X, y))
    yield (
        "`compare`, with the default systems, on 4,000 stays",
        f"{seconds:.0f} s, {seconds / fit_seconds:.1f} times one fit of the embedder",
    )


def measure_two_core_speedup():
    X, _ = tasks.load_physionet2012_mortality()
    seconds = {}
    for thread_count in 1, 2:
        with threadpool_limits(thread_count, user_api="openmp"):
            seconds[thread_count] = time_default_fit(X)
    speedup = seconds[1] / seconds[2]
    yield "Fitting the embedder on two cores", f"{speedup:.2f} times as fast as on one"


def measure_meds_demo():
    X, _ = tasks.load_physionet2012_mortality()
    directory = tasks.get_data_path(MEDS_DEMO)
    [labels_path] = (directory / "tasks").glob("*.parquet")
    reference_seconds = time_default_fit(X)

    def format_result(seconds):
        return f"{seconds:.0f} s, {seconds / reference_seconds:.1f} times a fit on 4,000 stays"

    fit_seconds = time_default_fit(read_meds(directory).data)
    yield "Fitting the embedder on the MIMIC-IV demo", format_result(fit_seconds)
    cli_seconds = measure_seconds(partial(run_cli, "compare", directory, "--labels", labels_path))
    yield "`sklearn-caat compare` on that demo's task", format_result(cli_seconds)


def measure_startup():
    python_arguments = {
        "`import sklearn_caat`": ["-c", "import sklearn_caat"],
        "`sklearn-caat --help`": ["-m", "sklearn_caat", "--help"],
        "Importing `CAATEmbedder`": ["-c", "from sklearn_caat import CAATEmbedder"],
        "Importing torch, pandas and scikit-learn": ["-c", "import torch, pandas, sklearn.base"],
    }
    for name, arguments in python_arguments.items():
        run_python = partial(subprocess.check_output, [sys.executable, *arguments])
        yield name, f"{measure_seconds(run_python, repeat_count=3):.2f} s"


def make_feature_workloads(X, y, directory):
    """Return a callable, by name, for each reader, feature extractor and baseline network."""
    events = build_long_table(X)
    events_path = directory / "events.csv"
    events.to_csv(events_path, index=False)
    visits = events.pivot_table(values="value", index=["id", "time"], columns="name").reset_index()
    embedder = CAATEmbedder(max_epochs=0).fit(X)
    embeddings = embedder.transform(X)
    raw_steps = StepVectorizer().fit_transform(X)
    return {
        "`Cohort.from_long`": partial(Cohort.from_long, events, **ROLES),
        "`Cohort.from_wide`": partial(Cohort.from_wide, visits, subject="id", time="time"),
        "`Cohort.read`, from CSV": partial(Cohort.read, events_path, **ROLES),
        "`SummaryFeatures`": partial(SummaryFeatures().fit_transform, X),
        "`StepVectorizer`": partial(StepVectorizer().fit_transform, X),
        "`SequenceAggregator`": partial(SequenceAggregator().fit_transform, embeddings),
        "`forecast`": partial(embedder.forecast, X),
        "`drift`": partial(drift, embedder, X),
        "`LSTMClassifier`, on embeddings": partial(
            LSTMClassifier(random_state=0).fit, embeddings, y
        ),
        "`OvOClassifier`": partial(OvOClassifier(random_state=0).fit, raw_steps, y),
        "`BEHRTClassifier`": partial(BEHRTClassifier(random_state=0).fit, X, y),
        "`LSTMAutoencoder`": partial(LSTMAutoencoder(random_state=0).fit, raw_steps),
    }


def make_predictor_workloads(X, y, directory):
    """Return callables by name. They must run in order: later ones use the fitted models."""
    events_path = directory / "events.csv"
    labels_path = directory / "y.csv"
    model_path = directory / "model"
    build_long_table(X).to_csv(events_path, index=False)
    y.rename_axis("id").to_csv(labels_path)
    role_options = [f"--{role}={column}" for role, column in ROLES.items()]
    train_arguments = ["train", events_path, *role_options, "--labels", labels_path]
    train_arguments += ["--whole-record", "--report", directory / "page.html", "-o", model_path]
    predict_arguments = ["predict", model_path, events_path, "-o", directory / "risks.csv"]
    model = CAATClassifier(random_state=0)
    return {
        "`CAATClassifier.fit`": partial(model.fit, X, y),
        "`CAATClassifier.predict_proba`": partial(model.predict_proba, X),
        "`report`": partial(report, model, X, y, by="Gender"),
        "`sklearn-caat train`, with a report": partial(run_cli, *train_arguments),
        "`sklearn-caat predict`": partial(run_cli, *predict_arguments),
    }


def time_workloads(workloads):
    return {name: measure_seconds(workload) for name, workload in workloads.items()}


def measure_at_two_sizes(make_workloads):
    """Time the workloads on all 4,000 stays of set A, and then on the first 100."""
    X, y = tasks.load_physionet2012_mortality()
    X_small = X[:SMALL_STAY_COUNT]
    y_small = y.iloc[:SMALL_STAY_COUNT]
    with tempfile.TemporaryDirectory() as directory:
        large_seconds = time_workloads(make_workloads(X, y, Path(directory)))
        small_seconds = time_workloads(make_workloads(X_small, y_small, Path(directory)))
    for name in large_seconds:
        small_result = f"{small_seconds[name]:.3f} s for {len(X_small):,} stays"
        yield name, f"{small_result}, {large_seconds[name]:.2f} s for {len(X):,}"


PARTS = {
    "subject": measure_subject_latency,
    "rate": measure_flop_rate,
    "paper": measure_padding_cost,
    "search": measure_grid_search,
    "quick_compare": measure_default_comparison,
    "cores": measure_two_core_speedup,
    "meds": measure_meds_demo,
    "memory": measure_peak_memory,
    "growth": measure_scaling,
    "start": measure_startup,
    "features": partial(measure_at_two_sizes, make_feature_workloads),
    "predictors": partial(measure_at_two_sizes, make_predictor_workloads),
}


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # about the data, not about speed
    print("| Workload | Result |\n| --- | --- |")
    for name in args.parts or PARTS:
        for workload, result in PARTS[name]():
            print(f"| {workload} | {result} |", flush=True)


if __name__ == "__main__":
    main()
