"""The figure of each block's singular values against depth."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from isometry.errors import InvalidInput
from isometry.plot.axes import BLUE, CRIMSON, GRAY, add_legend, prepare_axes, set_layer_ticks
from isometry.spectrum.sample import MeasuredSpectrum

_QUANTILE_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
_SINGLE_BLOCK_HALF_WIDTH = 0.25  # of the bands, which would have no area at one position


def depth(spectra: Mapping[str, MeasuredSpectrum], ax: Axes | None = None) -> Axes:
    """Draw the quantiles and the largest of each block's singular values s, on a log axis.

    The bands span the quantiles from 5% to 95% and from 25% to 75%. A band that reaches below a
    block's `floor` ends at that floor, which is marked.

    Args:
        spectra: The spectrum of each block by name, as `measure(per_block=True)` returns them.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        InvalidInput: If `spectra` is not a nonempty mapping of measured spectra.

    Example:
        >>> import torch
        >>> import isometry.torch as isot
        >>> from matplotlib.figure import Figure
        >>> spectra = isot.measure(torch.nn.Linear(4, 4), torch.ones(1, 4), per_block=True)
        >>> depth(spectra, Figure().add_subplot()).get_yscale()
        'log'
    """
    _validate_spectra(spectra)
    ax = prepare_axes(ax)
    positions = np.arange(1, len(spectra) + 1)
    quantiles = np.transpose(
        [
            np.quantile(item.singular_values.values, _QUANTILE_LEVELS, method="inverted_cdf")
            for item in spectra.values()
        ]
    )
    largest_values = np.array([item.largest for item in spectra.values()])
    # A block whose values are all 0 leaves a gap: its floor is near the underflow threshold.
    floors = np.array([(item.largest and item.floor) or math.nan for item in spectra.values()])
    edges = np.where(quantiles > 0, quantiles, floors)
    band_positions = positions.astype(float)
    if len(spectra) == 1:
        band_positions = 1 + _SINGLE_BLOCK_HALF_WIDTH * np.array([-1, 1])

    ax.set(yscale="log", ylabel="singular value $s$")
    ax.axhline(1, color=GRAY, linewidth=0.7, linestyle=":")
    ax.plot(positions, _mask_zeros(largest_values), ".-", color=CRIMSON, label="largest")
    ax.plot(positions, _mask_zeros(quantiles[2]), ".-", color=BLUE, label="median")
    band_style: dict[str, Any] = {"color": BLUE, "linewidth": 0}
    ax.fill_between(band_positions, edges[1], edges[3], alpha=0.4, label="25% to 75%", **band_style)
    ax.fill_between(band_positions, edges[0], edges[4], alpha=0.15, label="5% to 95%", **band_style)
    if (is_censored := quantiles[0] == 0).any():
        ax.plot(positions[is_censored], floors[is_censored], "v", color=GRAY, label="floor")
    ax.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.4)))
    set_layer_ticks(ax, list(map(str, spectra)))
    ax.set(xlabel="block, in order of depth", xlim=(0.5, len(spectra) + 0.5))
    add_legend(ax, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5)
    return ax


def _mask_zeros(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, np.nan)


def _validate_spectra(spectra: object) -> None:
    expectation = "spectra must be a nonempty mapping from measure(per_block=True)"
    if not isinstance(spectra, Mapping):
        raise InvalidInput(f"{expectation}, got {type(spectra).__name__}")
    if not spectra or not all(isinstance(item, MeasuredSpectrum) for item in spectra.values()):
        type_names = [type(item).__name__ for item in spectra.values()]
        raise InvalidInput(f"{expectation}, got values of types {type_names}")
