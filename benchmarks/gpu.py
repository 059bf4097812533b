"""Time a GPU and two CPU cores on PhysioNet 2012 set A, repeated to 100,000 stays.

The scores are those of the linear probe, fitted on set A and scored on set B.
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import torch
from scoring import (
    PhysioNetProtocol,
    format_markdown_table,
    make_argument_parser,
    make_probe_system,
    measure_seconds,
)

from sklearn_caat import CAATEmbedder

CPU_THREAD_COUNT = 2
WARM_UP_STAY_COUNT = 500
COPY_COUNTS = 1, 25  # of set A


def evaluate_embedder(protocol, X, device):
    """Return the seconds to fit on and transform ``X``, and the scores of the fitted embedder."""
    embedder = CAATEmbedder(device=device, random_state=0)
    timings = {
        "Fit, s": measure_seconds(partial(embedder.fit, X)),
        "Transform, s": measure_seconds(partial(embedder.transform, X)),
    }
    system = make_probe_system(embedder, protocol.X_train, protocol.X_test)
    return timings | protocol.compute_scores(system, seed=0)


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("devices", nargs="*", default=["cuda", "cpu"])
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # about values that only set B has
    protocol = PhysioNetProtocol()
    set_a = protocol.X_train
    default_thread_count = torch.get_num_threads()
    rows = {}
    for device in args.devices:
        torch.set_num_threads(CPU_THREAD_COUNT if device == "cpu" else default_thread_count)
        # Warm up, so that the initialisation of the device is not timed.
        CAATEmbedder(max_epochs=1, device=device).fit_transform(set_a[:WARM_UP_STAY_COUNT])
        for copy_count in COPY_COUNTS:
            X = set_a[np.tile(np.arange(len(set_a)), copy_count)]
            rows[device, len(X)] = evaluate_embedder(protocol, X, device)
    print(format_markdown_table(pd.DataFrame(rows).T.round(3).rename_axis(["Device", "Stays"])))


if __name__ == "__main__":
    main()
