"""``sklearn-caat embed``: stream embeddings to a file."""

from argparse import Namespace
from collections.abc import Iterator

import pandas as pd
from tqdm import tqdm

import sklearn_caat
from sklearn_caat.cli._inference import read_samples, write_sample_table
from sklearn_caat.cli._output import check_output_paths
from sklearn_caat.cohort import Cohort

_CHUNK_EVENT_COUNT = 2**18  # each event can be a step, whose embedding takes about a kilobyte


def run_command(args: Namespace) -> None:
    check_output_paths(args)
    model = sklearn_caat.load(args.model)
    embedder = model if isinstance(model, sklearn_caat.CAATEmbedder) else model.embedder_
    embedder.set_params(device=args.device)
    # The window status is not written, since its column could be mistaken for a feature.
    X, _ = read_samples(args, model)
    write_sample_table(_iter_embedding_tables(embedder, X, args), args)


def _iter_embedding_tables(
    embedder: "sklearn_caat.CAATEmbedder", X: Cohort, args: Namespace
) -> Iterator[pd.DataFrame]:
    aggregator = sklearn_caat.SequenceAggregator().set_output(transform="pandas")
    # `read_samples` has applied the model's window, or the options that replace it.
    chunks = embedder.iter_transform(X, chunk_size=_CHUNK_EVENT_COUNT, truncate=False)
    with tqdm(desc="Embedding", total=len(X), unit="subject", disable=args.quiet or None) as bar:
        for steps in chunks:
            yield steps.to_frame() if args.steps else aggregator.fit_transform(steps)
            bar.update(len(steps))
