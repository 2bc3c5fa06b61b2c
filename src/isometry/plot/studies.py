"""Figures of the studies that compare the theory with simulations."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from isometry.plot.axes import BLUE, COLORS, GRAY, ORANGE, add_legend, escape_label, prepare_axes
from isometry.studies import Claim, Convergence


def convergence(study: Convergence, ax: Axes | None = None) -> Axes:
    """Draw each trial's distance from the infinite-width limit, and the power law of `study`.

    Args:
        study: The result of `converge`.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Example:
        >>> import isometry as iso
        >>> from matplotlib.figure import Figure
        >>> study = iso.converge(iso.mlp(1, "relu"), widths=(8, 16), trials=2, seed=0)
        >>> convergence(study, Figure().add_subplot()).get_xlabel()
        'width'
    """
    ax = prepare_axes(ax)
    trial_widths = np.repeat(study.widths, study.distances.shape[1])
    ax.plot(trial_widths, study.distances.ravel(), "o", color=BLUE, alpha=0.6, label="trials")
    ax.set_xscale("log", base=2)
    if study.constant:
        fit = study.constant * study.widths.astype(float) ** -study.rate
        ax.plot(study.widths, fit, color=ORANGE, label=f"width$^{{{-study.rate:.2f}}}$")
        ax.set_yscale("log")
    ax.set(xlabel="width", ylabel="Kolmogorov distance to the limit")
    ax.set_xticks(study.widths, map(str, study.widths))
    add_legend(ax)
    return ax


def claim(result: Claim, ax: Axes | None = None) -> Axes:
    """Draw the experiment `result` on a claim of the paper, with its controls as dashed lines.

    Args:
        result: The result of an experiment in `isometry.studies.CLAIMS`.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Example:
        >>> from matplotlib.figure import Figure
        >>> from isometry.studies import CLAIMS
        >>> result = CLAIMS["dropping_a_row"](widths=(8, 16))
        >>> claim(result, Figure().add_subplot()).get_yscale()
        'log'
    """
    ax = prepare_axes(ax)
    line_style = "o" if result.exact else "o-"
    for (label, curve), color in zip(result.curves.items(), cycle(COLORS)):
        ax.plot(*curve, line_style, color=color, markersize=4, label=escape_label(label))
    for (label, curve), color in zip(result.exact.items(), cycle(COLORS)):
        ax.plot(*curve, color=color, linewidth=1, label=escape_label(label))
    for label, curve in result.controls.items():
        ax.plot(*curve, "--", color=GRAY, label=f"control: {escape_label(label)}")
    if result.logarithmic:
        ax.set(xscale="log", yscale="log")
        x_values = next(iter(result.curves.values()))[0]
        if x_values.dtype.kind == "i":  # Widths or depths, which get one tick each.
            ax.set_xticks(x_values, map(str, x_values))
            ax.set_xticks([], minor=True)
    ax.set_title(escape_label(result.title))
    ax.set(xlabel=escape_label(result.x_label), ylabel=escape_label(result.y_label))
    add_legend(ax)
    return ax
