"""Fit and embed a cohort on disk, and report each stage's time and peak private memory.

    python benchmarks/scale.py                   # a million subjects, 100 million events
    python benchmarks/scale.py --subjects 10000

The records are random numbers: this measures cost, not quality. Each stage is a separate process.
Private memory excludes memory-mapped files, whose pages the kernel can evict. Linux only.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import parquet

SUBJECTS_PER_SHARD = 10_000
MAX_ADMISSION_MINUTE = 500_000
STAY_MINUTES = 48 * 60
POLL_INTERVAL_SECONDS = 0.02
CONVERT_SCRIPT = (
    "import sys; from sklearn_caat import Cohort; Cohort.convert(*sys.argv[1:], subject='id', "
    "time='time', variable='name', value='value', verbose=sys.stderr.isatty())"
)


def write_shards(output_directory, subject_count, events_per_subject, variable_count):
    """Write Parquet files of 48-hour stays, with events at random times."""
    output_directory.mkdir()
    rng = np.random.default_rng(0)
    names = pa.array([f"measure_{index}" for index in range(variable_count)])
    for first_id in range(0, subject_count, SUBJECTS_PER_SHARD):
        shard_subject_count = min(SUBJECTS_PER_SHARD, subject_count - first_id)
        subject_indices = np.repeat(np.arange(shard_subject_count), events_per_subject)
        event_count = len(subject_indices)
        variable_indices = rng.integers(0, variable_count, event_count)
        admission_minutes = rng.integers(0, MAX_ADMISSION_MINUTE, shard_subject_count)
        minutes = admission_minutes[subject_indices] + rng.integers(0, STAY_MINUTES, event_count)
        subject_means = rng.normal(size=(shard_subject_count, variable_count))
        values = subject_means[subject_indices, variable_indices] + rng.normal(size=event_count)
        columns = {
            "id": first_id + subject_indices,
            "time": np.datetime64("2020-01-01", "ms") + minutes * np.timedelta64(1, "m"),
            "name": names.take(variable_indices),
            "value": values.round(2),
        }
        parquet.write_table(pa.table(columns), output_directory / f"{first_id:09}.parquet")


def profile_stage(stage, python_arguments):
    """Run Python with ``python_arguments``, and print a table row with its time and memory."""
    peak_bytes = 0
    cpu_seconds = 0
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, python_arguments)])
    monitor = psutil.Process(process.pid)
    while process.poll() is None:
        memory = monitor.memory_info()
        peak_bytes = max(peak_bytes, memory.rss - memory.shared)
        cpu_times = monitor.cpu_times()
        cpu_seconds = cpu_times.user + cpu_times.system
        time.sleep(POLL_INTERVAL_SECONDS)
    if process.returncode:
        sys.exit(f"Stage {stage!r} failed with exit status {process.returncode}.")
    seconds = time.perf_counter() - start
    print(f"| {stage} | {seconds:.0f} | {cpu_seconds:.0f} | {peak_bytes / 1e9:.2f} |", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--subjects", type=int, default=1_000_000)
    parser.add_argument("--events", type=int, default=100, help="per subject")
    parser.add_argument("--variables", type=int, default=30)
    parser.add_argument("--scratch", help="directory for temporary files: 6 GB at the default size")
    return parser.parse_args()


def main():
    args = parse_arguments()
    with tempfile.TemporaryDirectory(dir=args.scratch) as directory:
        shard_directory = Path(directory, "shards")
        cohort_path = Path(directory, "cohort")
        model_path = Path(directory, "model.caat")
        output_path = Path(directory, "out.parquet")
        write_shards(shard_directory, args.subjects, args.events, args.variables)
        print(f"{args.subjects:,} subjects, {args.subjects * args.events:,} events\n")
        print("| Stage | Seconds | CPU seconds | Peak private memory, GB |\n|---|---|---|---|")
        cli = ["-m", "sklearn_caat"]
        stages = {
            "Convert": ["-c", CONVERT_SCRIPT, shard_directory, cohort_path],
            "Fit one epoch": [*cli, "fit", cohort_path, "--epochs", 1, "-qo", model_path],
            "Embed to Parquet": [*cli, "embed", model_path, cohort_path, "-qo", output_path],
        }
        for stage, python_arguments in stages.items():
            profile_stage(stage, python_arguments)
        row_count = parquet.read_metadata(output_path).num_rows
        if row_count != args.subjects:
            sys.exit(f"The output has {row_count:,} rows; expected {args.subjects:,}.")


if __name__ == "__main__":
    main()
