"""The splits that a MEDS data set defines."""

from pathlib import Path

import numpy as np
import pandas as pd

from sklearn_caat._records import format_names

HELD_OUT_SPLIT = "held_out"  # the split that MEDS reserves for the final evaluation
MEDS_SPLITS_PATH = Path("metadata", "subject_splits.parquet")


def read_splits(root: Path) -> pd.Series | None:
    """Return the split of each subject id, if the data set at ``root`` defines splits."""
    path = root / MEDS_SPLITS_PATH
    if not path.exists():
        return None
    table = pd.read_parquet(path)
    if not {"subject_id", "split"} <= set(table):
        raise ValueError(f"{path} needs the columns 'subject_id' and 'split'.")
    table = table[["subject_id", "split"]].dropna().drop_duplicates()
    if table["subject_id"].duplicated().any():
        raise ValueError(f"{path} has a subject in two splits. Keep one row for each.")
    return table.set_index("subject_id")["split"].astype("category")


def check_split_names(names: list[str], splits: np.ndarray | pd.Series) -> None:
    """Raise if one of ``names`` is not among the subjects' ``splits``."""
    defined_names = sorted(set(pd.unique(splits)) - {""})
    for name in names:
        if name not in defined_names:
            raise ValueError(
                f"There is no split {name!r}. Pass split= one of {format_names(defined_names)}."
            )
