"""The ``verbose`` parameter: its valid values, and the progress bar that it controls."""

from tqdm.auto import tqdm

from sklearn_caat._validation import BOOLEAN, require_any, require_integer, require_one_of

VERBOSE_CONSTRAINT = require_any(require_one_of("auto"), BOOLEAN, require_integer(0))

_AUTO_DELAY_SECONDS = 2
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}]"


def make_progress_bar(label: str, epoch_count: int, verbose: int | str) -> tqdm:
    """Return a bar of epochs. ``"auto"`` shows it for long fits, on a terminal or in a notebook."""
    is_auto = verbose == "auto"
    return tqdm(
        desc=label,
        total=epoch_count,
        disable=None if is_auto else not verbose,
        delay=_AUTO_DELAY_SECONDS if is_auto else 0,
        bar_format=_BAR_FORMAT,
    )
