"""The colours and matplotlib helpers that all displays share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# From the Okabe-Ito palette, which is distinguishable with any colour vision deficiency.
BLUE = "#0072b2"
ORANGE = "#d55e00"
DARK_GRAY = "#444444"


def prepare_axes(ax: "Axes | None", figsize: tuple[float, float] | None = None) -> "Axes":
    """Return ``ax``, or new axes, without the top and right spines."""
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("Plots need matplotlib. Run: pip install matplotlib") from error
        _, ax = pyplot.subplots(figsize=figsize, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def format_label(label: object, max_length: int = 40) -> str:
    """Truncate a user's text, and escape it so that matplotlib does not parse it as mathtext."""
    text = " / ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return text.replace("$", r"\$")
