"""Compare quality and speed with TS2Vec, MiniRocket and boosting, on PhysioNet 2012.

TS2Vec and MiniRocket start from a precomputed hourly array; the embedder starts from the Cohort.
"""

from functools import partial

import numpy as np
import pandas as pd
import peers
from scoring import (
    EMBEDDINGS_LINEAR,
    SEEDS,
    SUMMARY_BOOSTING,
    UNTRAINED_LINEAR,
    PhysioNetProtocol,
    System,
    format_markdown_table,
    make_linear_head,
    make_probe_system,
    make_summary_system,
    measure_seconds,
    summarize_over_seeds,
)

from sklearn_caat import CAATEmbedder

FIT_SECONDS = "Fit, s"
TRANSFORM_SECONDS = "Transform, s"
TRANSFORM_REPEAT_COUNT = 5


def time_fit_and_transform(model, train_input, test_input):
    fit_seconds = measure_seconds(partial(model.fit, train_input))
    model.transform(test_input)  # warm up, so that MiniRocket's compilation is not timed
    transform_seconds = measure_seconds(
        partial(model.transform, test_input), TRANSFORM_REPEAT_COUNT
    )
    return {FIT_SECONDS: fit_seconds, TRANSFORM_SECONDS: transform_seconds}


def evaluate_embedder(protocol, max_epochs, seed):
    embedder = CAATEmbedder(max_epochs=max_epochs, device="cpu", random_state=seed)
    timings = time_fit_and_transform(embedder, protocol.X_train, protocol.X_test)
    system = make_probe_system(embedder, protocol.X_train, protocol.X_test)
    return protocol.compute_scores(system, seed) | timings


def evaluate_peer(protocol, peer, train_arrays, test_arrays, seed):
    timings = time_fit_and_transform(peer, train_arrays.hourly, test_arrays.hourly)
    train_features, test_features = (
        np.hstack([peer.pool_outputs(peer.transform(arrays.hourly)), arrays.static])
        for arrays in (train_arrays, test_arrays)
    )
    system = System(make_linear_head(peer.probe_penalty), train_features, test_features)
    return protocol.compute_scores(system, seed) | timings


def print_speed_ups(records):
    medians = pd.DataFrame(records).groupby("System").median()
    for operation, column, peer_name in [
        ("fit", FIT_SECONDS, "TS2Vec"),
        ("transform", TRANSFORM_SECONDS, "TS2Vec"),
        ("transform", TRANSFORM_SECONDS, "MiniRocket"),
    ]:
        ratio = medians.loc[peer_name, column] / medians.loc[EMBEDDINGS_LINEAR, column]
        print(f"Speed-up of the embedder over {peer_name}: {ratio:.1f} times to {operation}")


def main():
    protocol = PhysioNetProtocol()
    train_arrays, test_arrays = peers.build_hourly_arrays(protocol.X_train, protocol.X_test)
    records = []
    for seed in SEEDS:
        for name, max_epochs in (EMBEDDINGS_LINEAR, "auto"), (UNTRAINED_LINEAR, 0):
            records.append({"System": name} | evaluate_embedder(protocol, max_epochs, seed))
        system = make_summary_system(protocol.X_train, protocol.X_test, seed)
        records.append({"System": SUMMARY_BOOSTING} | protocol.compute_scores(system, seed))
        for peer_class in peers.TS2Vec, peers.MiniRocket:
            scores = evaluate_peer(protocol, peer_class(seed), train_arrays, test_arrays, seed)
            records.append({"System": peer_class.__name__} | scores)
    print(format_markdown_table(summarize_over_seeds(records)), end="\n\n")
    print_speed_ups(records)


if __name__ == "__main__":
    main()
