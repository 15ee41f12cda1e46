"""Creating and labelling matplotlib axes, and escaping text for them."""

from typing import Any

_FIGURE_WIDTH = 7.0  # inches
REFERENCE_LINE_STYLE = {"color": "0.3", "linestyle": "--", "linewidth": 1}


def resolve_axes(ax: Any, height: float = 4.8) -> Any:
    """Return `ax`, or the axes of a new figure of `height` inches if `ax` is None."""
    return _create_subplots(1, height) if ax is None else ax


def resolve_axes_pair(ax: Any, secondary_ax: Any, parameter_name: str) -> tuple[Any, Any]:
    """Return `ax` and `secondary_ax`, which default to two stacked subplots of a new figure.

    If only `ax` is given, the secondary axes are `ax.twinx()`. `parameter_name` is the caller's
    name for `secondary_ax`, for the error message.
    """
    if ax is not None:
        return ax, ax.twinx() if secondary_ax is None else secondary_ax
    if secondary_ax is not None:
        raise ValueError(f"{parameter_name} was given, but ax is None. Pass ax as well.")
    upper_ax, lower_ax = _create_subplots(2, 6.0, sharex=True, height_ratios=(3, 2))
    return upper_ax, lower_ax


def set_x_label(label: str, ax: Any, secondary_ax: Any) -> None:
    """Set the x label of each axes whose x tick labels are visible."""
    for subplot in (ax, secondary_ax):
        if subplot is not None and subplot.get_xticklabels():
            subplot.set_xlabel(label)


def escape_mathtext(text: Any) -> str:
    """Escape the dollar signs in `str(text)`, which matplotlib parses as mathtext delimiters."""
    from matplotlib import rcParams

    if not (rcParams["text.parse_math"] or rcParams["text.usetex"]):
        return str(text)  # matplotlib would render the backslashes
    return str(text).replace("$", r"\$")


def _create_subplots(subplot_count: int, height: float, **options: Any) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plotting requires matplotlib. Install it with: pip install 'skl-torch-logreg[plot]'"
        ) from error
    figure_size = _FIGURE_WIDTH, height
    return pyplot.subplots(subplot_count, figsize=figure_size, layout="constrained", **options)[1]
