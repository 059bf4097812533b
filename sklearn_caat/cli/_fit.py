"""``sklearn-caat fit``: pre-train an embedder, without labels."""

from argparse import Namespace

import sklearn_caat
from sklearn_caat._io import MEDS_SPLITS_PATH
from sklearn_caat.cli._arguments import get_first_path
from sklearn_caat.cli._messages import print_status
from sklearn_caat.cli._output import check_output_paths, get_verbosity
from sklearn_caat.cli._records import compute_held_out_mask, read_training_records


def run_command(args: Namespace) -> None:
    check_output_paths(args, is_table=False)
    # The other MEDS splits are for evaluating downstream models.
    if args.split is None and (get_first_path(args) / MEDS_SPLITS_PATH).is_file():
        args.split = ["train"]
    X, metadata = read_training_records(args)
    held_out_mask = compute_held_out_mask(X)
    if held_out_mask.any():
        X = X[~held_out_mask]
    if args.split is None and X.splits is not None:  # a converted directory
        X = X.select_split("train")
        print_status(args, f"Using the {len(X):,} subjects of the split train")
    embedder = sklearn_caat.CAATEmbedder(
        max_epochs="auto" if args.epochs is None else args.epochs,
        device=args.device,
        verbose=get_verbosity(args),
        random_state=args.seed,
    )
    embedder.fit(X).save(args.output, metadata)
    print_status(args, f"Wrote {args.output}")
