"""Figures of spectra and probability laws: densities, histograms, atoms and outliers.

A law is drawn in its own variable, which is s, ln s or x. A `to_axis` function maps that variable
to the horizontal coordinate: it is `np.exp` where a law of ln s is drawn on a logarithmic axis.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from isometry.array_types import FloatArray
from isometry.errors import InvalidInput
from isometry.free.operations import to_law
from isometry.laws.base import Law
from isometry.laws.discrete_laws import Empirical
from isometry.plot.axes import COLORS, add_legend, escape_label, prepare_axes
from isometry.spectrum.formatting import format_exp
from isometry.spectrum.sample import MeasuredSpectrum, SampleSpectrum
from isometry.spectrum.spectrum import FiniteSpectrum, Spectrum

type AxisTransform = Callable[[Any], Any]

# The quantile levels that bound the horizontal axis. The lower tail is often very long.
_LOWER_LEVEL = 0.004
_UPPER_LEVEL = 0.9995
# If the range from `_LOWER_LEVEL` exceeds that from `_BULK_LEVEL` by `_LONG_TAIL_RATIO`, the tail
# would hide the bulk, so the axis is truncated to `_TRUNCATED_RANGE_RATIO` times the latter.
_BULK_LEVEL = 0.1
_LONG_TAIL_RATIO = 8
_TRUNCATED_RANGE_RATIO = 3
_MARGIN_FRACTION = 0.04
# The axis is logarithmic if s, from this level up, spans a larger ratio or has a larger |ln s|.
_SCALE_SELECTION_LEVEL = 0.15
_MAX_LINEAR_RATIO = 40
_MAX_LINEAR_LOG_VALUE = 30
_MAX_LOG_AXIS_LOG_VALUE = 150  # Beyond this |ln s|, the axis shows ln s, since s may overflow.

_MAX_OUTLIER_FRACTION = 0.04  # The fraction of a sample, on each side, that may be off the axis.
_MIN_ATOM_MASS = 1e-3  # Lighter atoms are invisible, and in a sample they are chance ties.
_MAX_LABELED_ATOMS = 3
_MAX_ATOM_AXIS_MASS = 1.2
_GRID_SIZE = 1200
_BIN_COUNT_RANGE = (8, 90)
_SMOOTHING_WINDOW = 30  # Grid points. A density's singularities must not set the vertical limit.
_VERTICAL_HEADROOM = 1.25


def spectrum(
    *spectra: Spectrum,
    labels: Sequence[str] | None = None,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the singular value distributions of `spectra`.

    A prediction is a density curve, and a simulation or a measurement is a histogram. Atoms (point
    masses) are stems against a second vertical axis, and outliers are markers.

    Args:
        *spectra: One or more predicted, simulated or measured spectra.
        labels: One legend label per spectrum. By default, labels describe the spectra.
        log: Whether the horizontal axis is logarithmic. By default it is if the singular values
            span a factor of more than 40.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        InvalidInput: If `spectra` is empty or holds another type, or `labels` has another length.

    Example:
        >>> import isometry as iso
        >>> from matplotlib.figure import Figure
        >>> sample = iso.simulate(iso.mlp(2), width=16, seed=0)
        >>> spectrum(sample, log=True, ax=Figure().add_subplot()).get_xscale()
        'log'
    """
    if not spectra or not all(isinstance(item, Spectrum) for item in spectra):
        type_names = [type(item).__name__ for item in spectra]
        raise InvalidInput(f"plot.spectrum takes one or more spectra, got {type_names}")
    ax = prepare_axes(ax)
    labels = labels or _create_labels(spectra)
    log_laws = [item.log_singular_values for item in spectra]
    log_outliers = [_find_log_outliers(item) for item in spectra]
    if log is None:
        log = _should_use_log_axis(log_laws)
    if not log:
        with np.errstate(over="ignore"):
            laws = [item.singular_values for item in spectra]
            outliers = [np.exp(values) for values in log_outliers]
            _draw_laws(ax, laws, labels, np.asarray, outliers)
        left, right = ax.get_xlim()
        ax.set_xlim(left=max(left, -0.02 * right))  # Singular values are not negative.
        ax.set(xlabel="singular value $s$", ylabel="density")
    elif max(map(abs, _compute_range(log_laws, _LOWER_LEVEL))) < _MAX_LOG_AXIS_LOG_VALUE:
        ax.set(xscale="log", xlabel="singular value $s$", ylabel=r"density of $\ln s$")
        _draw_laws(ax, log_laws, labels, np.exp, log_outliers)
        ax.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.4)))
    else:
        ax.set(xlabel=r"$\ln s$", ylabel=r"density of $\ln s$")
        _draw_laws(ax, log_laws, labels, np.asarray, log_outliers)
    return ax


def law(*laws: Any, labels: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Draw the probability distributions `laws` on a linear axis.

    Args:
        *laws: `Law` objects, frozen SciPy distributions or arrays of samples.
        labels: One legend label per law. By default only atoms are labeled.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        InvalidLaw: If an item of `laws` cannot be converted to a `Law`.
        InvalidInput: If `labels` and `laws` differ in length.

    Example:
        >>> from matplotlib.figure import Figure
        >>> law([0.1, 0.4, 0.5, 0.9], ax=Figure().add_subplot()).get_ylabel()
        'density'
    """
    converted_laws = [to_law(item) for item in laws]
    ax = prepare_axes(ax)
    _draw_laws(ax, converted_laws, labels or [""] * len(laws), np.asarray)
    ax.set(xlabel="$x$", ylabel="density")
    return ax


def _create_labels(spectra: Sequence[Spectrum]) -> list[str]:
    """Return a label for each of `spectra`. Equal labels get the mean and the spread appended."""
    descriptions = [_describe_spectrum(item) for item in spectra]
    return [
        f"{description}: mean {format_exp(item.log_mean)}, spread {item.spread:.3g}"
        if descriptions.count(description) > 1
        else description
        for description, item in zip(descriptions, spectra, strict=True)
    ]


def _describe_spectrum(spectrum: Spectrum) -> str:
    if isinstance(spectrum, MeasuredSpectrum):
        if spectrum.floor > 0:
            return f"measured (values below {spectrum.floor:.2g} count as 0)"
        return "measured"
    if isinstance(spectrum, FiniteSpectrum):
        return f"predicted at width {spectrum.width:,}"
    if isinstance(spectrum, SampleSpectrum):
        return f"width {spectrum.width:,}"
    return "predicted"


def _should_use_log_axis(log_laws: Sequence[Law]) -> bool:
    low, high = _compute_range(log_laws, _SCALE_SELECTION_LEVEL)
    return high - low > math.log(_MAX_LINEAR_RATIO) or max(-low, high) > _MAX_LINEAR_LOG_VALUE


def _find_log_outliers(spectrum: Spectrum) -> FloatArray:
    """Return the values of ln s in `spectrum` that get a marker.

    For a prediction, these are its outliers and the top of a band whose density is too low to see.
    For a sample, they are the medians over trials of the extremes, if those lie outside the bulk.
    """
    low, high = _compute_range([spectrum.log_singular_values], _LOWER_LEVEL)
    if not isinstance(spectrum, SampleSpectrum | FiniteSpectrum):
        outliers = spectrum.outliers[np.isfinite(spectrum.outliers)]
        largest = spectrum.effective_log_range[1] if spectrum.value_count else -math.inf
        return np.append(outliers, largest) if largest > high else outliers
    trials = spectrum.trials if isinstance(spectrum, SampleSpectrum) else [spectrum.typical]
    extremes = np.median([trial[[0, -1]] for trial in trials], axis=0)
    is_outside = [extremes[0] < low - (high - low) / 2, extremes[1] > high]
    return np.asarray(extremes[np.isfinite(extremes) & is_outside])


def _get_visible_atoms(law: Law) -> dict[float, float]:
    return {location: mass for location, mass in law.atoms.items() if mass > _MIN_ATOM_MASS}


def _compute_range(laws: Sequence[Law], lower_level: float) -> tuple[float, float]:
    """Return an interval with the atoms of `laws` and their quantiles from `lower_level` up."""
    points: list[float] = []
    for law in laws:
        zero_mass = max(law.atoms.get(-math.inf, 0.0), law.unresolved_fraction)
        low, high = law.ppf(zero_mass + (1 - zero_mass) * np.array([lower_level, _UPPER_LEVEL]))
        if isinstance(law, Empirical) and len(law.non_atom_values) > 1:
            low, high = _exclude_outliers(law.non_atom_values, low, high)
        else:
            # A separate band counts however small its mass, but a lower one only in the full range.
            for band in law.bands:
                is_below = band[1] < low and lower_level <= _LOWER_LEVEL
                if np.isfinite(band).all() and (band[0] > high or is_below):
                    points += band
        points += [low, high, *_get_visible_atoms(law)]
    finite_points = [point for point in points if math.isfinite(point)] or [0.0]
    return min(finite_points), max(finite_points)


def _exclude_outliers(values: FloatArray, low: float, high: float) -> tuple[float, float]:
    """Narrow [`low`, `high`] to the sorted `values` within one bulk width of the sample's bulk."""
    bulk_low, bulk_high = np.quantile(values, [_MAX_OUTLIER_FRACTION, 1 - _MAX_OUTLIER_FRACTION])
    inliers = values[(values >= 2 * bulk_low - bulk_high) & (values <= 2 * bulk_high - bulk_low)]
    return max(low, inliers[0]), min(high, inliers[-1])


def _create_grid(laws: Sequence[Law]) -> tuple[FloatArray, tuple[float, float]]:
    """Return the axis grid for `laws`, and the interval within which markers are drawn."""
    low, high = _compute_range(laws, _LOWER_LEVEL)
    bulk_width = high - _compute_range(laws, _BULK_LEVEL)[0]
    if high - low > _LONG_TAIL_RATIO * bulk_width:
        low = high - _TRUNCATED_RANGE_RATIO * bulk_width
    is_single_point = high - low <= 1e-9 * abs(high)
    margin = max(0.5 * abs(high), 0.5) if is_single_point else _MARGIN_FRACTION * (high - low)
    grid = np.linspace(low - margin, high + margin, _GRID_SIZE)
    return grid, (grid[0] + margin / 2, grid[-1] - margin / 2)


def _draw_laws(
    ax: Axes,
    laws: Sequence[Law],
    labels: Sequence[str],
    to_axis: AxisTransform,
    outliers: Sequence[FloatArray] = (),
) -> None:
    if len(labels) != len(laws):
        raise InvalidInput(f"labels must have one item per law, got {len(labels)} for {len(laws)}")
    grid, marker_range = _create_grid(laws)
    peak = 0.0
    for law, label, color in zip(laws, labels, cycle(COLORS), strict=False):
        style = {"color": color, "label": escape_label(label)}
        if isinstance(law, Empirical):
            peak = max(peak, _draw_histogram(ax, law, grid, to_axis, style))
        else:
            peak = max(peak, _draw_density(ax, law, grid, to_axis, style))
    ax.set(xlim=to_axis(grid[[0, -1]]), ylim=(0, _VERTICAL_HEADROOM * peak or 1.0))
    _draw_atoms(ax, laws, to_axis, marker_range[0])
    _draw_outliers(ax, outliers, to_axis, marker_range)
    add_legend(ax)


def _draw_histogram(
    ax: Axes, law: Empirical, grid: FloatArray, to_axis: AxisTransform, style: dict[str, Any]
) -> float:
    """Draw a histogram of the non-atom values of `law` on `ax`, and return its maximum height.

    It covers the values within the range of `grid`. `to_axis` maps values to axis coordinates, and
    `style` holds Matplotlib keyword arguments.
    """
    values = law.non_atom_values
    visible_values = values[(values >= grid[0]) & (values <= grid[-1])]
    edges = grid[[0, -1]]
    if len(visible_values) > 1:
        bin_count = int(np.clip(1.5 * math.sqrt(len(visible_values)), *_BIN_COUNT_RANGE))
        edges = np.histogram_bin_edges(visible_values, bin_count)
    counts, _ = np.histogram(values, edges)
    heights = counts / (len(law.values) * np.diff(edges))
    ax.stairs(heights, to_axis(edges), fill=True, alpha=0.45, **style)
    return heights.max()


def _draw_density(
    ax: Axes, law: Law, grid: FloatArray, to_axis: AxisTransform, style: dict[str, Any]
) -> float:
    """Draw the density of `law` on `ax`, and return its peak, capped at twice the smoothed peak.

    The density is evaluated on `grid`, which `to_axis` maps to axis coordinates. `style` holds
    Matplotlib keyword arguments.
    """
    density = law.pdf(grid)
    ax.plot(to_axis(grid), density, linewidth=1.8, zorder=3, **style)
    smoothed_density = np.convolve(density, np.ones(_SMOOTHING_WINDOW) / _SMOOTHING_WINDOW)
    return min(density.max(), 2 * smoothed_density.max())


def _draw_atoms(ax: Axes, laws: Sequence[Law], to_axis: AxisTransform, left_edge: float) -> None:
    """Draw the atoms of `laws` on `ax` as stems, with a secondary axis for their mass.

    `to_axis` maps locations to axis coordinates. An atom at ln s = -inf is drawn at `left_edge`.
    """
    if not any(map(_get_visible_atoms, laws)):
        return
    height_per_mass = ax.get_ylim()[1] / _MAX_ATOM_AXIS_MASS
    to_mass = partial(np.multiply, 1 / height_per_mass)
    to_height = partial(np.multiply, height_per_mass)
    mass_axis = ax.secondary_yaxis("right", functions=(to_mass, to_height))
    mass_axis.set_ylabel("mass of an atom")
    mass_axis.set_ticks(np.linspace(0, 1, 5))
    for index, (law, color) in enumerate(zip(laws, cycle(COLORS))):
        atoms = _get_visible_atoms(law)
        labeled_locations = sorted(sorted(atoms, key=atoms.__getitem__)[-_MAX_LABELED_ATOMS:])
        label = ", ".join(
            f"{atoms[location]:.1%} at {float(to_axis(location)):.3g}"
            for location in labeled_locations
        )
        for location, mass in atoms.items():
            position = float(to_axis(max(location, left_edge)))
            ax.plot(
                [position, position],
                [0, to_height(mass)],
                color=color,
                marker="<" if location == -math.inf else "o",
                markersize=8 if index == 0 else 5,  # Later laws are drawn on top of the first.
                markevery=[1],
                zorder=4 + index,
                label=label if location == labeled_locations[0] else "",
            )


def _draw_outliers(
    ax: Axes,
    outliers: Sequence[FloatArray],
    to_axis: AxisTransform,
    marker_range: tuple[float, float],
) -> None:
    """Draw a row of markers on `ax` for each array of locations in `outliers`.

    `to_axis` maps locations to axis coordinates. A location outside `marker_range` is drawn at the
    nearest bound, with a marker that points outward.
    """
    low, high = marker_range
    row_height = 0.04 * ax.get_ylim()[1]
    for row, (locations, color) in enumerate(zip(outliers, cycle(COLORS)), start=1):
        for location in locations:
            marker = "*"
            if not low <= location <= high:
                marker = "<" if location < low else ">"
            with np.errstate(over="ignore"):
                label = f"outlier at {float(to_axis(location)):.3g}"
            position = to_axis(np.clip(location, low, high))
            ax.plot(position, row * row_height, marker, color=color, label=label, zorder=5)
