"""Change one component of the default embedder at a time, and score it on every task.

python benchmarks/ablation.py
python benchmarks/ablation.py "No cross-attention" "No min"

For speed, each embedder is fitted on one fold of `breadth.py --quick`, and the probe is then
cross-validated over all subjects. The figures compare variants; they do not estimate quality.
"""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np
import pandas as pd
import tasks
from breadth import ALL_LABELS, SOURCES, SUBSET_LABELS, iter_label_subsets, load_source
from joblib import Parallel, delayed
from scoring import (
    compute_pooled_embeddings,
    format_markdown_table,
    make_argument_parser,
    make_linear_head,
)
from sklearn.metrics import roc_auc_score

from sklearn_caat import CAATEmbedder
from sklearn_caat._features._channels import DEFAULT_CHANNELS

DEFAULT_VARIANT = "Default"
AUTOMATIC_MODALITIES_SOURCE = "physionet2012, unstated"


@dataclass(frozen=True)
class Variant:
    """Parameters of the embedder, or a replacement for one of the package's private names.

    ``target`` must be in the module that looks the name up. Patching the module that defines it
    has no effect on a module that has imported it with ``from ... import``.
    """

    parameters: dict = field(default_factory=dict)
    target: str | None = None
    replacement: object = None

    def patch_target(self):
        if self.target is None:
            return nullcontext()
        return patch(f"sklearn_caat.{self.target}", self.replacement)


def make_channel_variant(removed_channel):
    channels = [channel for channel in DEFAULT_CHANNELS if channel != removed_channel]
    return Variant(target="_features._channels.DEFAULT_CHANNELS", replacement=channels)


VARIANTS = {
    DEFAULT_VARIANT: Variant(),
    "Another seed": Variant({"random_state": 1}),
    "No reconstruction or token loss": Variant(
        target="_training._network_factory.RECONSTRUCTION_WEIGHT", replacement=0
    ),
    '`objective="reconstruct"`': Variant({"objective": "reconstruct"}),
    "Random token initialisation": Variant(
        target="estimators.embedder.initialize_token_embeddings", replacement=lambda *_: None
    ),
    "SVD token initialisation, no training": Variant(
        target="estimators.embedder.run_training",
        replacement=lambda *_: np.empty((0, 2)),  # an empty loss history
    ),
    "No cross-attention": Variant({"cross_attention": False}),
    "No modality splitting": Variant(
        target="_features._channels.has_many_variables", replacement=lambda *_: False
    ),
    "No final-burst rule": Variant(
        target="_features._bin_width.measure_final_burst", replacement=lambda *_: np.inf
    ),
    **{f"No {channel}": make_channel_variant(channel) for channel in DEFAULT_CHANNELS},
}


def compute_variant_embeddings(variant, X, train_indices):
    """Fit the variant on the samples at ``train_indices``, and embed and pool all of ``X``."""
    with variant.patch_target():
        embedder = CAATEmbedder(**{"random_state": 0} | variant.parameters)
        embedder.fit(X[train_indices])
        return compute_pooled_embeddings(embedder, X)


def cross_validate_probe(embeddings, y, splits):
    """Yield ``(label_budget, auroc)`` for each split and label subset."""
    for train_indices, test_indices in splits:
        labeled_test_indices = test_indices[~np.isnan(y[test_indices])]
        for label_budget, subset_indices in iter_label_subsets(y[train_indices], seed=0):
            sample_indices = train_indices[subset_indices]
            head = make_linear_head().fit(embeddings[sample_indices], y[sample_indices])
            logits = head.decision_function(embeddings[labeled_test_indices])
            yield label_budget, roc_auc_score(y[labeled_test_indices], logits)


def evaluate_variant(name, source, X, labels, splits):
    """Return a record with the AUROC of each task, split and label subset of one source."""
    warnings.simplefilter("ignore", UserWarning)  # about values that only the other folds have
    first_train_indices, _ = splits[0]
    embeddings = compute_variant_embeddings(VARIANTS[name], X, first_train_indices)
    records = []
    for outcome, y in labels.astype(float).items():
        task = f"{source} {outcome}".replace("_", " ")
        records += [
            {"variant": name, "task": task, "label_budget": label_budget, "auroc": auroc}
            for label_budget, auroc in cross_validate_probe(embeddings, y.to_numpy(), splits)
        ]
    return records


def summarize_changes(records):
    """Return a table of each variant's change in AUROC from the default."""
    aurocs = pd.DataFrame(records).pivot_table(
        values="auroc", index=["label_budget", "variant"], columns="task"
    )
    changes = {
        label_budget: aurocs.loc[label_budget] - aurocs.loc[(label_budget, DEFAULT_VARIANT)]
        for label_budget in (ALL_LABELS, SUBSET_LABELS)
    }
    min_changes = changes[ALL_LABELS].min(axis=1)
    table = pd.DataFrame({budget: change.mean(axis=1) for budget, change in changes.items()})
    table["Largest decrease"] = min_changes
    cells = table.map("{:+.3f}".format)
    cells["On task"] = changes[ALL_LABELS].idxmin(axis=1).where(min_changes < 0, "")
    return cells.rename_axis("Change")


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("variants", nargs="*", help="; ".join(VARIANTS))
    requested_names = parser.parse_args().variants or VARIANTS
    names = [name for name in dict.fromkeys(requested_names) if name != DEFAULT_VARIANT]

    datasets = {source: load_source(source, quick=True) for source in SOURCES}
    X, labels, splits = datasets["physionet2012"]
    datasets[AUTOMATIC_MODALITIES_SOURCE] = tasks.remove_modalities(X), labels, splits
    results = Parallel(n_jobs=-1, verbose=5)(
        delayed(evaluate_variant)(name, source, *dataset)
        for name in [DEFAULT_VARIANT, *names]
        for source, dataset in datasets.items()
    )
    table = summarize_changes([record for result in results for record in result])
    print(format_markdown_table(table.loc[names]))


if __name__ == "__main__":
    main()
