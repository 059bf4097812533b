"""The input and output of ``embed`` and ``predict``, which apply a stored model to new records."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._records import Schema, find_last_times
from sklearn_caat.cli._messages import print_status
from sklearn_caat.cli._model import PREDICTION_TIME_KEY, Model
from sklearn_caat.cli._output import write_table
from sklearn_caat.cli._records import apply_first_option, read_inference_records
from sklearn_caat.cli._samples import PREDICTION_TIME, apply_at_option
from sklearn_caat.cohort import Cohort, apply_window, format_window

# For each sample: whether it is "shorter" than the model's window, "equal" or "longer".
type WindowStatus = NDArray[np.object_]


def read_samples(args: Namespace, model: Model) -> tuple[Cohort, WindowStatus | None]:
    """Read and truncate records as in fit. The status is None if no window applies."""
    if args.prediction_time and not args.at:
        raise ValueError("--prediction-time names a column of the file in --at. Pass that too.")
    records = read_inference_records(args, model)
    samples = records
    if args.at:
        args.prediction_time = args.prediction_time or model.metadata_.get(PREDICTION_TIME_KEY)
        samples = apply_at_option(records, args)
    elif None in model.schema_.window.values() and not (args.whole_record or args.first):
        print_status(
            args, "The model was fitted at prediction times. Without --at, all events are used."
        )
    samples = apply_first_option(samples, args)

    if args.command == "predict":
        X, status = _truncate_for_predict(samples, records, model.schema_, args)
    else:
        X, status = _truncate_for_embed(samples, model.schema_, args)
    if status is not None:
        window = format_window(samples, model.schema_.window) or "the whole record"
        shorter_count = np.sum(status == "shorter")
        longer_count = np.sum(status == "longer")
        print_status(
            args,
            f"The model's window is {window}. Of {len(samples):,} records, "
            f"{shorter_count:,} are shorter and {longer_count:,} longer.",
        )
    return X, status


def write_sample_table(chunks: Iterable[pd.DataFrame], args: Namespace) -> None:
    """Write frames that are indexed by sample to -o."""
    if args.at:
        chunks = map(_rename_prediction_time_level, chunks)
    write_table(chunks, args.output)
    print_status(args, f"Wrote {args.output}")


def _rename_prediction_time_level(frame: pd.DataFrame) -> pd.DataFrame:
    subject_level, _, *step_levels = frame.index.names
    return frame.rename_axis([subject_level, PREDICTION_TIME, *step_levels])


def _truncate_for_embed(
    samples: Cohort, schema: Schema, args: Namespace
) -> tuple[Cohort, WindowStatus | None]:
    result = apply_window(samples, schema)
    if args.first or args.whole_record:
        # These options replace the model's window, but not its missing= and drop=.
        return apply_window(samples, replace(schema, window={})).cohort, result.length_comparisons
    return result.cohort, result.length_comparisons


def _truncate_for_predict(
    samples: Cohort, records: Cohort, schema: Schema, args: Namespace
) -> tuple[Cohort, WindowStatus | None]:
    _check_window_options(samples, schema.window, args)
    result = apply_window(samples, schema)
    if not schema.window and (args.first or args.at):
        return result.cohort, _compare_with_whole_records(result.cohort, records)
    return result.cohort, result.length_comparisons


def _compare_with_whole_records(samples: Cohort, records: Cohort) -> WindowStatus:
    """Return the status of ``samples`` for a predictor that was fitted on whole records."""
    record_ends = find_last_times(records.events, list(records.blocks.values()))
    sample_ends = find_last_times(samples.events, list(samples.blocks.values()))
    is_truncated = sample_ends < record_ends[records.subjects.get_indexer(samples.subjects)]
    return np.where(is_truncated, "shorter", "equal").astype(object)


def _check_window_options(
    samples: Cohort, window: dict[str, float | None], args: Namespace
) -> None:
    """Reject a request for events after the ``window``, which a predictor never reads."""
    fitted_length = window.get("first")
    requested_length = samples.schema.window.get("first") if args.first else None
    is_longer = fitted_length is not None and (requested_length or 0) > fitted_length
    window_text = format_window(samples, window)
    if window_text and (args.whole_record or is_longer):
        option = "--whole-record" if args.whole_record else "--first"
        raise ValueError(
            f"The model's risks are valid only for its window, {window_text}. Omit {option}, or "
            "train a model with it."
        )
