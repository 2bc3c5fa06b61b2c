"""The law of an activation's squared derivative, tabulated for the free-convolution solver.

The law of ln phi'(x)^2 is the pushforward of the preactivation's law. Each interval on which phi'^2
is monotone contributes a density, and each interval on which it is constant contributes an atom.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from isometry.array_types import FloatArray
from isometry.laws.mesh import EPSILON, Mesh, MonotoneSegment, build_mesh
from isometry.laws.quadrature import compute_panel_rule
from isometry.laws.table import Table, build_table
from isometry.network.activation_function import ActivationFunction
from isometry.theory.preactivation import Bias, Preactivation

_ATOM_TOLERANCE = 1e-12  # values of ln phi'^2 that agree to this tolerance form one atom
# The ln variances in a cell of this width share a mesh. A wider cell gives each table more panels.
_CELL_WIDTH = 1.0
_HALF_OCTAVES = 2.0 ** np.arange(0, 300, 0.5)


@dataclass(frozen=True)
class _MonotoneInterval:
    """An interval of x on which phi'^2 is monotone and not constant."""

    low: float
    high: float
    log_square_range: tuple[float, float]  # ln phi'^2 at the two endpoints, ascending


class TableLayout(NamedTuple):
    """The part of a derivative table that is the same for a range of variances.

    Attributes:
        mesh: The panels of the continuous part, or None if the law has only atoms.
        min_abs_inputs: The smallest |x| in each panel.
        atoms: For each atom, its ln phi'^2 and the quadrature nodes and weights of its interval.
        bands: The ranges of ln phi'^2 that have a density.
    """

    mesh: Mesh | None
    min_abs_inputs: FloatArray
    atoms: list[tuple[float, FloatArray, FloatArray]]
    bands: list[tuple[float, float]]


def build_derivative_table(
    activation: ActivationFunction, log_variance: float, bias: Bias
) -> Table:
    """Return the law of ln phi'^2, conditional on phi' != 0, at one `log_variance` and `bias`.

    Here phi is `activation`.
    """
    preactivation = Preactivation(activation, log_variance, bias)
    # A far tail can determine the law if a custom derivative is 0 in the bulk, or if the bias
    # leaves gaps. Those cases cannot share a mesh with other variances.
    if activation.is_built_in and not bias.sigma:
        start = _CELL_WIDTH * math.floor(log_variance / _CELL_WIDTH)
        cell = (start, start + _CELL_WIDTH / 2, start + _CELL_WIDTH)
        layout = build_table_layout(activation, cell, bias)
    else:
        layout = build_table_layout(activation, (log_variance,), bias)
    atoms = [
        (log_square, float(np.sum(weights * preactivation.compute_density(nodes))))
        for log_square, nodes, weights in layout.atoms
    ]
    if layout.mesh is None:
        return build_table(None, atoms, layout.bands, logarithmic=True)
    mesh = layout.mesh.select_panels(layout.min_abs_inputs < preactivation.radius.item())
    with np.errstate(all="ignore"):
        series, _ = mesh.fit_density(preactivation.compute_density)
    return build_table((mesh, series), atoms, layout.bands, logarithmic=True)


@lru_cache(maxsize=256)
def build_table_layout(
    activation: ActivationFunction, log_variances: tuple[float, ...], bias: Bias
) -> TableLayout:
    """Return a table layout for `activation`, whose input includes the non-Gaussian `bias`.

    The layout is valid throughout the range of the ascending `log_variances`.
    """
    preactivations = [Preactivation(activation, value, bias) for value in log_variances]
    widest = preactivations[-1]
    constant_intervals = [
        (low, high, 2 * math.log(abs(derivative)))
        for low, high, derivative in activation.linear_intervals
        if derivative
    ]
    segments: list[MonotoneSegment] = []
    bands = []
    for interval in _find_monotone_intervals(activation):
        low = max(interval.low, widest.low.item())
        high = min(interval.high, widest.high.item())
        if low < high:
            low, high = _exclude_kinks(activation, low, high)
            mode = min(max(bias.half_width, low), high)
            at_low, at_mode, at_high = activation.log_squared_derivative(
                np.array([low, mode, high])
            )
            if abs(at_high - at_low) < _ATOM_TOLERANCE:
                constant_intervals.append((low, high, at_mode))
                continue
            segments += _build_segments(activation, widest, low, high)
        bands.append(interval.log_square_range)
    atoms = []
    if constant_intervals:
        nodes, weights = compute_panel_rule(widest.compute_breakpoints()[0])
        for low, high, log_square in constant_intervals:
            is_inside = (nodes > low) & (nodes < high)
            if is_inside.any():
                atoms.append((log_square, nodes[is_inside], weights[is_inside]))
    densities = [preactivation.compute_density for preactivation in preactivations]
    fitted = build_mesh(segments, densities, logarithmic=True)
    if not fitted:
        return TableLayout(None, np.empty(0), atoms, bands)
    mesh = fitted[0]
    return TableLayout(mesh, np.abs(mesh.points).min(axis=1), atoms, bands)


@lru_cache(maxsize=64)
def _find_monotone_intervals(activation: ActivationFunction) -> list[_MonotoneInterval]:
    start = 0.0 if activation.is_odd else -math.inf
    end = activation.quarter_period
    knots = {start, end, *activation.kinks, *activation.inflection_points}
    knots.update(activation.stationary_points)
    knots.update(point for low, high, _ in activation.linear_intervals for point in (low, high))
    intervals = []
    for low, high in itertools.pairwise(sorted(knot for knot in knots if start <= knot <= end)):
        if any(left <= low and high <= right for left, right, _ in activation.linear_intervals):
            continue
        endpoints = np.array(_exclude_kinks(activation, low, high))
        log_squares = activation.log_squared_derivative(endpoints.clip(-1e30, 1e30))
        limits = np.copysign(np.inf, log_squares - log_squares[::-1])
        log_squares = np.where(np.isinf(endpoints), limits, log_squares)
        log_squares[np.isin([low, high], activation.stationary_points)] = -np.inf
        intervals.append(_MonotoneInterval(low, high, (log_squares.min(), log_squares.max())))
    return intervals


def _exclude_kinks(activation: ActivationFunction, low: float, high: float) -> tuple[float, float]:
    """Return `low` and `high`, each moved one ulp inward if it is a kink of `activation`."""
    return (
        math.nextafter(low, high) if low in activation.kinks else low,
        math.nextafter(high, low) if high in activation.kinks else high,
    )


def _build_segments(
    activation: ActivationFunction, preactivation: Preactivation, low: float, high: float
) -> Iterator[MonotoneSegment]:
    """Yield mesh segments from `low` to `high`, where ln phi'^2 of `activation` is monotone.

    Their breakpoints resolve the density of `preactivation`.
    """
    std = preactivation.std.item()
    octaves = _HALF_OCTAVES[std > _HALF_OCTAVES]
    candidates = np.concatenate([preactivation.compute_density_breakpoints()[0], octaves, -octaves])

    def estimate_error(x: FloatArray) -> FloatArray:
        if activation.is_built_in:  # a built-in ln phi'^2 keeps its relative accuracy near x = 0
            return 2 * EPSILON * np.minimum(x * x, 1.0)
        inverse_derivative = np.exp(-activation.log_squared_derivative(x) / 2)
        return 4 * EPSILON + 2 * activation.derivative_error * inverse_derivative

    radius = min((high - low) / 3, std, 0.5)
    if low in activation.stationary_points:
        yield _build_stationary_segment(activation, low, 1.0, radius)
        low += radius
    if high in activation.stationary_points:
        yield _build_stationary_segment(activation, high, -1.0, radius)
        high -= radius

    margin = 0.2 * min(std, 1.0)
    interior = np.unique(candidates[(candidates > low + margin) & (candidates < high - margin)])
    yield MonotoneSegment(
        to_y=activation.log_squared_derivative,
        breakpoints=np.concatenate([[low], interior, [high]]),
        is_extremum=(low in activation.inflection_points, high in activation.inflection_points),
        y_error=estimate_error,
        relative_tolerance=1e-11 if activation.is_built_in else 1e-9,
    )


def _build_stationary_segment(
    activation: ActivationFunction, root: float, side: float, radius: float
) -> MonotoneSegment:
    """Return the segment from a `root` of phi' to `root` + `side` * `radius`.

    Here phi is `activation`. ln phi'^2 diverges at the root, but it is nearly linear in the
    logarithm of the distance from the root. That logarithm is the segment's parameter.
    """

    def to_input(log_distance: FloatArray) -> FloatArray:
        return root + side * np.exp(log_distance)

    # Below `log_cutoff` the derivative is mostly rounding error, so its power law is extrapolated.
    derivative = math.exp(activation.log_squared_derivative(np.array(root + side * radius)) / 2)
    rounding_error = 2 * EPSILON * min(1.0, derivative / radius) + activation.derivative_error
    log_radius = math.log(radius)
    candidates = log_radius - 2 - np.arange(40.0)
    log_squares = activation.log_squared_derivative(to_input(candidates))
    threshold = max(math.log(rounding_error), log_squares[0] - 40)
    log_cutoff = candidates[max(0, int(np.argmax(~(log_squares > threshold))) - 1)]
    inner, outer = activation.log_squared_derivative(to_input(log_cutoff + np.array([0.0, 0.5])))
    exponent = round(outer - inner) * 2.0 or 2.0

    def to_log_square(log_distance: FloatArray) -> FloatArray:
        clipped = activation.log_squared_derivative(to_input(np.maximum(log_distance, log_cutoff)))
        return clipped + exponent * np.minimum(log_distance - log_cutoff, 0.0)

    def estimate_error(log_distance: FloatArray) -> FloatArray:
        derivative_error = rounding_error * np.exp(-to_log_square(log_distance) / 2)
        input_error = 4 * EPSILON * abs(root) * np.exp(-log_distance)
        return np.where(log_distance > log_cutoff, derivative_error + input_error, 0.0)

    point_count = int((log_radius - log_cutoff) * exponent / 3.8) + 2
    return MonotoneSegment(
        to_y=to_log_square,
        to_x=to_input,
        abs_dx_du=np.exp,
        breakpoints=np.r_[
            log_cutoff - 3.9 / exponent * np.arange(5 * exponent, 0, -1),
            np.linspace(log_cutoff, log_radius - 1.5, point_count)[:-1],
            log_radius - np.array([1.5, 0.8, 0.35, 0.0]),
        ],
        y_error=estimate_error,
    )
