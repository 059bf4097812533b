"""Measure calibration on held-out patients, over a grid of simulated outcomes.

python benchmarks/calibration.py            # default predictors, three seeds
python benchmarks/calibration.py --quick    # untrained networks, one seed

The records are simulated, so they say nothing about clinical performance.
"""

import itertools
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scoring import SEEDS, format_markdown_table, make_argument_parser

from sklearn_caat import CAATClassifier, CAATEmbedder, CAATSurvival, Cohort

VARIABLE_COUNT = 10  # of which the first measures the severity
MIN_EVENT_COUNT = 30
MIN_PATIENT_COUNT = 300
TRAIN_PATIENT_COUNT = 2000  # for the multiclass and survival outcomes
TEST_SAMPLE_COUNT = 20_000
MIN_TEST_PATIENT_COUNT = 500
PREVALENCES = 0.005, 0.02, 0.1, 0.5
SAMPLES_PER_PATIENT = 1, 10, 200
CLASS_COUNTS = 3, 8, 20
TIME_UNITS = None, 0.25, 1  # the median time to the event is about 1
CENSORING_RATES = 0, 1, 10


def simulate_records(patient_count, samples_per_patient, rng):
    """Return ``samples_per_patient`` hourly samples of each patient, and each sample's severity."""
    visit_count = samples_per_patient + 2
    severity = rng.normal(0, 0.7, (patient_count, 1))
    severity = severity + rng.normal(0, 0.7, (patient_count, visit_count))
    values = rng.normal(size=(severity.size, VARIABLE_COUNT))
    values[:, 0] = severity.ravel() + 0.3 * values[:, 0]
    visits = pd.DataFrame(values).add_prefix("x")
    visits["id"], visits["hour"] = np.indices(severity.shape).reshape(2, -1)
    samples = visits[visits["hour"] >= 2]
    records = Cohort.from_wide(visits, subject="id", time="hour")
    return records.at(samples["id"], samples["hour"]), severity[:, 2:].ravel()


def make_predictor(predictor_class, seed, quick):
    if quick:
        return predictor_class(CAATEmbedder(max_epochs=0), max_epochs=0, random_state=seed)
    return predictor_class(random_state=seed)


def measure_binary_calibration(prevalence, samples_per_patient, use_weights, seed, quick):
    """Return the ratio of the mean predicted probability to the training prevalence."""
    rng = np.random.default_rng(seed)
    patient_count = int(np.ceil(MIN_EVENT_COUNT / prevalence / samples_per_patient))
    patient_count = max(patient_count, MIN_PATIENT_COUNT // min(samples_per_patient, 3))
    X, severity = simulate_records(patient_count, samples_per_patient, rng)
    # Exactly the stated prevalence, under a logistic model.
    event_count = round(prevalence * len(X))
    ranks = np.argsort(-severity - rng.logistic(size=len(X))).argsort()
    y = ranks < event_count
    test_patient_count = max(TEST_SAMPLE_COUNT // samples_per_patient, MIN_TEST_PATIENT_COUNT)
    X_test, _ = simulate_records(test_patient_count, samples_per_patient, rng)
    weights = np.exp(rng.normal(0, 0.5, len(X))) if use_weights else np.ones(len(X))
    model = make_predictor(CAATClassifier, seed, quick).fit(X, y, weights)
    probabilities = model.predict_proba(X_test)[:, 1]
    return {
        "Prevalence": prevalence,
        "Samples per patient": samples_per_patient,
        "Weights": use_weights,
        "Ratio": probabilities.mean() / np.average(y, weights=weights),
    }


def measure_multiclass_calibration(class_count, seed, quick):
    """Return the ratio of mean probability to class frequency that is furthest from 1."""
    rng = np.random.default_rng(seed)
    X, severity = simulate_records(TRAIN_PATIENT_COUNT, 1, rng)
    logits = np.outer(severity, rng.normal(0, 0.7, class_count)) - np.linspace(0, 2, class_count)
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    model = make_predictor(CAATClassifier, seed, quick).fit(X, y)
    X_test, _ = simulate_records(TEST_SAMPLE_COUNT, 1, rng)
    mean_probabilities = model.predict_proba(X_test).mean(axis=0)
    _, class_sizes = np.unique(y, return_counts=True)
    ratios = (mean_probabilities * len(y) / class_sizes)[class_sizes >= MIN_EVENT_COUNT]
    return {"Classes": class_count, "Ratio": ratios[np.abs(ratios - 1).argmax()]}


def compute_kaplan_meier(event, duration, times):
    """Return the curve, Greenwood's standard error and the number at risk."""
    at_risk_counts = (duration >= times[:, None]).sum(axis=1)
    event_counts = (event & (duration == times[:, None])).sum(axis=1)
    survival = np.cumprod(1 - event_counts / at_risk_counts)
    variance_terms = event_counts / at_risk_counts / np.maximum(at_risk_counts - event_counts, 1)
    return survival, survival * np.sqrt(variance_terms.cumsum()), at_risk_counts


def measure_survival_calibration(time_unit, censoring_rate, seed, quick):
    """Return the maximum distance of the mean survival curve from the Kaplan-Meier curve."""
    rng = np.random.default_rng(seed)
    X, severity = simulate_records(TRAIN_PATIENT_COUNT, 1, rng)
    event_time = rng.exponential(1.4 * np.exp(-severity))
    censoring_time = rng.exponential(1 / max(censoring_rate, 1e-9), len(X))
    if time_unit:
        event_time, censoring_time = np.ceil(np.array([event_time, censoring_time]) / time_unit)
    event = event_time <= censoring_time
    duration = np.minimum(event_time, censoring_time)
    y = pd.DataFrame({"event": event, "duration": duration}, X.index)
    model = make_predictor(CAATSurvival, seed, quick).fit(X, y)
    times = np.unique(duration)
    kaplan_meier, standard_errors, at_risk_counts = compute_kaplan_meier(event, duration, times)
    X_test, _ = simulate_records(TEST_SAMPLE_COUNT // 2, 1, rng)
    errors = np.abs(model.predict_survival(X_test, times).mean().to_numpy() - kaplan_meier)
    reliable_mask = at_risk_counts >= MIN_EVENT_COUNT
    return {
        "Time unit": time_unit or 0,
        "Censoring rate": censoring_rate,
        "Censored": 1 - event.mean(),
        "Error": errors[reliable_mask].max(),
        "Kaplan-Meier's standard error": standard_errors[reliable_mask].max(),
    }


def run_without_warnings(measure, *arguments):
    warnings.simplefilter("ignore", UserWarning)  # about rare classes and out-of-range values
    return measure(*arguments)


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="untrained networks and one seed")
    parser.add_argument("--jobs", type=int, default=-1)
    args = parser.parse_args()
    seeds = SEEDS[:1] if args.quick else SEEDS
    grids = {
        measure_binary_calibration: [PREVALENCES, SAMPLES_PER_PATIENT, (False, True)],
        measure_multiclass_calibration: [CLASS_COUNTS],
        measure_survival_calibration: [TIME_UNITS, CENSORING_RATES],
    }
    for measure, axes in grids.items():
        settings = itertools.product(*axes, seeds, [args.quick])
        jobs = (delayed(run_without_warnings)(measure, *setting) for setting in settings)
        records = pd.DataFrame(Parallel(args.jobs)(jobs))
        cells = records.groupby(list(records.columns[: len(axes)]))
        ranges = cells.min().map("{:.3f}".format) + cells.max().map(" to {:.3f}".format)
        print(format_markdown_table(ranges), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
