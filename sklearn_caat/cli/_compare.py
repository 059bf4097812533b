"""``sklearn-caat compare``: score embeddings against baselines."""

import warnings
from argparse import Namespace
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat import evaluation
from sklearn_caat._targets import TargetType
from sklearn_caat.cli._dataset import Dataset, read_dataset, remove_held_out_split
from sklearn_caat.cli._labels import Target
from sklearn_caat.cli._messages import print_status
from sklearn_caat.cli._outcomes import format_outcome
from sklearn_caat.cli._output import check_output_paths, get_verbosity, write_table

type _Split = tuple[NDArray[np.integer], NDArray[np.integer]]  # training and test indices

_FOLD_COUNT = 3
_PRINTED_COLUMN_PATTERN = (
    r"^((auroc|r2|concordance)(_se|_p)?|brier|mae|seconds"
    r"|average_precision(?!.*_(se|p)$).*)$"
)


def run_command(args: Namespace) -> None:
    check_output_paths(args)
    dataset, cv = _select_validation_scheme(read_dataset(args), args)
    labels = dataset.labels
    max_epochs: int | Literal["auto"] = "auto" if args.epochs is None else args.epochs
    scores: pd.DataFrame = evaluation.compare(
        dataset.X,
        dataset.encode_labels(),
        evaluation.make_default_systems(labels.kind, max_epochs),
        cv=cv,
        reference=evaluation.BASELINE_NAME,
        n_jobs=args.jobs,
        verbose=get_verbosity(args),
        random_state=args.seed,
    )
    printed_scores = scores.filter(regex=_PRINTED_COLUMN_PATTERN).dropna(axis=1, how="all")
    print(labels.describe_target())
    print(printed_scores.to_string(float_format="{:.3f}".format))
    if labels.outcome is not None:
        scores["outcome"] = format_outcome(labels.column_name, labels.outcome)
    if args.output:
        write_table([scores], args.output)


def _select_validation_scheme(
    dataset: Dataset, args: Namespace
) -> tuple[Dataset, int | list[_Split]]:
    """Return the samples to use and ``cv``: the MEDS split held_out, or else a number of folds."""
    held_out_mask = dataset.held_out_mask
    kind = dataset.labels.kind
    if all(_is_scorable(dataset.y[mask], kind) for mask in (held_out_mask, ~held_out_mask)):
        print_status(args, "Testing on the split held_out")
        # Unlabelled samples of held_out would otherwise be used for pre-training.
        dataset = dataset.select_samples(dataset.has_label | ~held_out_mask)
        split = np.flatnonzero(~dataset.held_out_mask), np.flatnonzero(dataset.held_out_mask)
        return dataset, [split]
    if held_out_mask.any():
        message = "The split held_out cannot be scored, so the other patients are cross-validated."
        warnings.warn(message, stacklevel=2)
        dataset = remove_held_out_split(dataset, args)
    return dataset, _FOLD_COUNT


def _is_scorable(y: Target, kind: TargetType) -> bool:
    if kind == "survival":
        return bool(y["event"].eq(1).any())
    return y.nunique() >= 2
