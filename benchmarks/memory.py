"""The parts of speed.py that measure peak memory, with a new process for each workload."""

import inspect
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import tasks
from scoring import measure_seconds

from sklearn_caat import CAATEmbedder, Cohort, datasets

ROLES = {"subject": "id", "time": "time", "variable": "name", "value": "value"}
MEDS_DEMO = "mimic4_demo_meds"
# VmHWM is the peak resident set size in KiB. Linux only.
SUBPROCESS_SCRIPT = """
import {module}
seconds = {module}.{function}(**{parameters!r})
print(seconds, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@dataclass(frozen=True)
class ResourceUsage:
    seconds: float
    peak_gigabytes: float  # of the whole process, including imported libraries


def measure_in_subprocess(time_workload, **parameters):
    """Call ``time_workload``, which returns its duration in seconds, in a new process."""
    script = SUBPROCESS_SCRIPT.format(
        module=Path(inspect.getfile(time_workload)).stem,
        function=time_workload.__name__,
        parameters=parameters,
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent)
    seconds, kibibytes = map(float, output.split())
    return ResourceUsage(seconds, kibibytes * 1024 / 1e9)


def time_empty_workload():
    return 0


def time_physionet_workload():
    X_train, _ = tasks.load_physionet2012_mortality("a")
    X_test, _ = tasks.load_physionet2012_mortality("b")
    return measure_seconds(lambda: CAATEmbedder(random_state=0).fit(X_train).transform(X_test))


def time_meds_workload():
    def read_fit_and_embed():
        directory = tasks.get_data_path(MEDS_DEMO)
        embedder = CAATEmbedder(random_state=0).fit(datasets.read_meds(directory).data)
        [labels_path] = (directory / "tasks").glob("*.parquet")
        embedder.transform(datasets.read_meds(directory, labels_path).data)

    return measure_seconds(read_fit_and_embed)


def time_wide_workload():
    rng = np.random.default_rng(0)
    arrays = {
        "tests": rng.random((600, 3, 12)),
        "omics": rng.random((600, 3, 116_227), dtype=np.float32),
    }
    return measure_seconds(lambda: CAATEmbedder(random_state=0).fit(Cohort.from_arrays(arrays)))


def time_sparse_workload():
    """Time a fit on visits that each have one of 128 numeric variables or 62 codes."""
    rng = np.random.default_rng(0)
    row_count = 600_000
    row_indices = np.arange(row_count)
    events = pd.DataFrame({"id": row_indices // 4, "time": row_indices % 4})
    events["name"] = rng.integers(190, size=row_count)
    events["value"] = np.where(events["name"] < 128, rng.normal(size=row_count), np.nan)
    X = Cohort.from_long(events, **ROLES)
    return measure_seconds(partial(CAATEmbedder(random_state=0).fit, X))


def time_random_workload(subject_count, step_count, variable_count, code_count=0):
    """Time one epoch and a transform, with ``variable_count / 3`` random events per step.

    With ``code_count``, the events are codes without values, from a vocabulary of that size.
    """
    rng = np.random.default_rng(0)
    event_count = subject_count * step_count * variable_count // 3
    events = pd.DataFrame(
        {
            "id": rng.integers(subject_count, size=event_count),
            "time": rng.integers(step_count, size=event_count),
            "name": rng.integers(code_count or variable_count, size=event_count),
            "value": rng.normal(size=event_count),
        }
    )
    roles = ROLES | {"value": None} if code_count else ROLES
    embedder = CAATEmbedder(step=1, max_epochs=1, random_state=0)
    embedder.fit(np.ones((8, 3)))  # warm up, so that no import is timed
    return measure_seconds(lambda: embedder.fit_transform(Cohort.from_long(events, **roles)))


def measure_peak_memory():
    workloads = {
        "Imported libraries": time_empty_workload,
        "PhysioNet 2012: fit on 4,000 stays, and transform 4,000": time_physionet_workload,
        "The MIMIC-IV demo: read, fit, and embed at 74 prediction times": time_meds_workload,
        "Random and wide (0.84 GB): build the cohort and fit": time_wide_workload,
        "Random and sparse (600,000 visits): fit": time_sparse_workload,
    }
    for name, time_workload in workloads.items():
        usage = measure_in_subprocess(time_workload)
        yield name, f"{usage.seconds:.1f} s, {usage.peak_gigabytes:.2f} GB"


def format_growth(small_usage, large_usage):
    time_ratio = large_usage.seconds / small_usage.seconds
    memory_ratio = large_usage.peak_gigabytes / small_usage.peak_gigabytes
    return f"{time_ratio:.1f} times the time, {memory_ratio:.1f} times the memory"


def measure_scaling():
    measure_usage = partial(measure_in_subprocess, time_random_workload)
    sizes = {"subject_count": 1000, "step_count": 12, "variable_count": 30}
    base_usage = measure_usage(**sizes)
    dimensions = {"subjects": "subject_count", "steps": "step_count", "variables": "variable_count"}
    for name, parameter in dimensions.items():
        usage = measure_usage(**sizes | {parameter: 10 * sizes[parameter]})
        yield f"10 times the {name}", format_growth(base_usage, usage)

    sizes = {"subject_count": 2000, "step_count": 45, "variable_count": 30}
    base_usage = measure_usage(**sizes, code_count=7000)
    usage = measure_usage(**sizes, code_count=100_000)
    yield "100,000 codes in place of 7,000", format_growth(base_usage, usage)
