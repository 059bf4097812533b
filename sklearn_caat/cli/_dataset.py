"""The records and labels that ``train`` and ``compare`` read."""

from argparse import Namespace
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat.cli._labels import Labels, Target, make_labelled_samples, read_labels
from sklearn_caat.cli._messages import print_status
from sklearn_caat.cli._model import Metadata
from sklearn_caat.cli._outcomes import Label
from sklearn_caat.cli._records import (
    compute_held_out_mask,
    get_missing_codes,
    get_subject_column,
    read_training_records,
)
from sklearn_caat.cohort import Cohort


@dataclass
class Dataset:
    """Samples and their labels. A sample whose label is NaN is only for pre-training."""

    X: Cohort
    y: Target
    labels: Labels
    metadata: Metadata  # how the records were read
    held_out_mask: NDArray[np.bool_]  # samples of the MEDS split that must not be fitted

    @property
    def has_label(self) -> NDArray[np.bool_]:
        return pd.DataFrame(self.y).notna().all(axis=1).to_numpy()

    def encode_labels(self) -> Target:
        """Return ``y``, with two classes as 1 for the outcome and 0 for the other."""
        if not self.labels.is_binary:
            return self.y
        return self.y.eq(self.labels.outcome).astype(float).where(self.y.notna())

    def list_class_names(self) -> list[Label] | None:
        """Return the labels that `encode_labels` maps to 0 and 1, or None if it maps none."""
        if not self.labels.is_binary:
            return None
        classes = self.y.dropna().unique().tolist()
        return sorted(classes, key=lambda label: label == self.labels.outcome)

    def select_samples(self, mask: NDArray[np.bool_]) -> Self:
        if mask.all():
            return self
        return replace(self, X=self.X[mask], y=self.y[mask], held_out_mask=self.held_out_mask[mask])


def read_dataset(args: Namespace) -> Dataset:
    # The labels come first because they are quick to read and to check.
    labels = read_labels(args, get_subject_column(args), get_missing_codes(args))
    X, metadata = read_training_records(args)
    if args.allow_separation:
        X = X.allow_separation(args.allow_separation)
    X, y = make_labelled_samples(X, labels)
    dataset = Dataset(X, y, labels, metadata, compute_held_out_mask(X))
    unlabelled_count = np.sum(~dataset.has_label)
    if unlabelled_count:
        print_status(
            args, f"{unlabelled_count:,} subject(s) without a label are used for pre-training only"
        )
    return dataset


def remove_held_out_split(dataset: Dataset, args: Namespace) -> Dataset:
    if dataset.held_out_mask.any():
        print_status(args, "The split held_out is not used")
    dataset = dataset.select_samples(~dataset.held_out_mask)
    if not dataset.has_label.any():
        raise ValueError("Every label is in the split held_out. Pass the training labels too.")
    return dataset
