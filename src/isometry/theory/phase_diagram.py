"""The (sigma_w, sigma_b) plane of a dense layer: order, chaos and the critical line between them.

The quantities are those of Poole et al. (2016) and Schoenholz et al. (2017). For speed, all
expectations are interpolated from one grid in ln q.
"""

import logging
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.interpolate import CubicSpline

from isometry.array_types import FloatArray
from isometry.errors import InvalidInput
from isometry.network.activation_function import ActivationFunction, ArrayFunction
from isometry.network.layers import Dense
from isometry.network.limits import MAX_SCALE
from isometry.theory.critical_line import tabulate_feasible_line
from isometry.theory.preactivation import (
    NO_BIAS,
    Preactivation,
    compute_derivative_moments,
    compute_output_moments,
)
from isometry.validation import validate_integer

logger = logging.getLogger(__name__)

MAX_AXIS_LENGTH = 2000
_LOG_Q_GRID = np.r_[
    np.arange(-32.0, -8.0, 0.5), np.arange(-8.0, 8.0, 0.125), np.arange(8.0, 32.1, 0.5)
]
_HERMITE_TERM_COUNT = 96
_BISECTION_STEPS = 6
_NEWTON_STEPS = 22
_CHUNK_SIZE = 4000  # grid points whose series are evaluated together, which bounds the memory


@dataclass(frozen=True, kw_only=True, eq=False)
class PhaseDiagram:
    """The fixed-point statistics of a dense layer over a grid of weight and bias scales.

    Each grid has a row for each `sigma_b` and a column for each `sigma_w`.

    Attributes:
        activation: The name of the activation.
        sigma_w: The weight scales.
        sigma_b: The standard deviations of the biases.
        q: The grid of fixed-point variances that an input of variance 1 reaches. It is 0 where the
            activations vanish, and inf where they explode.
        chi: The grid of mean squared gains per layer, below 1 in the ordered phase.
        depth_scale: The grid of depths over which the correlation of two inputs relaxes by a factor
            of e.
        spread: The grid of per-layer spreads, the squared coefficients of variation of s^2.
        critical_line: The points at which `chi` is 1, as rows of (sigma_w, sigma_b).

    Example:
        >>> from isometry import phase_diagram
        >>> phase_diagram("relu", sigma_w=4, sigma_b=3).chi.shape
        (3, 4)
    """

    activation: str
    sigma_w: FloatArray
    sigma_b: FloatArray
    q: FloatArray
    chi: FloatArray
    depth_scale: FloatArray
    spread: FloatArray
    critical_line: FloatArray


def phase_diagram(
    activation: str | ArrayFunction | ActivationFunction = "tanh",
    sigma_w: ArrayLike = 200,
    sigma_b: ArrayLike = 200,
    weights: str = "orthogonal",
) -> PhaseDiagram:
    """Return the order-to-chaos phase diagram of `activation` over `sigma_w` and `sigma_b`.

    Args:
        activation: The name of a built-in activation, or an elementwise NumPy function.
        sigma_w: The weight scales, or a number of scales to space evenly around the critical line.
        sigma_b: The bias standard deviations, or a number of them to space evenly from 0 to 1.
        weights: The law of the weights. Any law but "orthogonal" adds 1 to the spread.

    Returns:
        A `PhaseDiagram`. Its depth scales are accurate to about 0.5% at moderate variances.

    Raises:
        InvalidNetwork: `activation` or `weights` is unknown.
        InvalidInput: An axis is empty, has more than 2,000 values, or has a value out of range.
        NotResolved: The derivative of a custom activation is not resolved over its inputs.

    Example:
        >>> phase_diagram("relu", [1.0, 2.0], [0.1]).chi.round(6).tolist()
        [[0.5, 2.0]]
    """
    layer = Dense(activation=activation, weights=weights)
    activation = layer.activation
    critical_line = _list_critical_points(activation)
    sigma_w = _build_axis("sigma_w", sigma_w, *_choose_sigma_w_range(activation, critical_line))
    sigma_b = _build_axis("sigma_b", sigma_b, 0.0, 1.0)
    logger.info("Computing a %d x %d phase diagram", len(sigma_b), len(sigma_w))
    weight_variances = np.maximum(sigma_w, 1e-100) ** 2

    derivatives = compute_derivative_moments(activation, _LOG_Q_GRID, check_domain=False)
    log_gain = CubicSpline(_LOG_Q_GRID, compute_output_moments(activation, _LOG_Q_GRID)[0])
    columns = [_find_log_q(log_gain, variance, sigma_b**2) for variance in weight_variances]
    log_q = np.array(columns).T
    clipped_log_q = log_q.clip(_LOG_Q_GRID[0], _LOG_Q_GRID[-1])
    widest = Preactivation(activation, clipped_log_q.max(), NO_BIAS)
    activation.validate_resolved(*widest.build_quadrature_rule())
    chi = weight_variances * np.exp(CubicSpline(_LOG_Q_GRID, derivatives.log_chi)(clipped_log_q))
    log_fourth_moment = CubicSpline(_LOG_Q_GRID, np.log1p(derivatives.spread_with_zeros))
    spread = np.expm1(log_fourth_moment(clipped_log_q)).clip(0)

    # The correlation map is c -> 1 - signal_fraction + signal_fraction * sum of a_k c^k.
    variance_gain = weight_variances * np.exp(log_gain(clipped_log_q))
    signal_fraction = np.where(np.isfinite(log_q), variance_gain, 1.0)
    derivative = chi * signal_fraction / variance_gain  # of that map at c = 1
    is_chaotic = derivative > 1 + 1e-9
    if is_chaotic.any():
        derivative[is_chaotic] = _compute_chaotic_derivatives(
            activation,
            clipped_log_q[is_chaotic],
            signal_fraction[is_chaotic],
            derivative[is_chaotic],
        )
    with np.errstate(divide="ignore"):
        depth_scale = 1 / np.abs(np.log(derivative))
    return PhaseDiagram(
        activation=activation.name,
        sigma_w=sigma_w,
        sigma_b=sigma_b,
        q=np.exp(log_q),
        chi=chi,
        depth_scale=depth_scale,
        spread=spread if layer.weights == "orthogonal" else spread + 1,
        critical_line=critical_line,
    )


def _list_critical_points(activation: ActivationFunction) -> FloatArray:
    """Return the critical line of `activation` as rows of (sigma_w, sigma_b)."""
    line = tabulate_feasible_line(activation)
    sigma_b = np.sqrt(line.bias_fraction.clip(0) * np.exp(line.log_q))
    points = np.c_[np.exp(line.log_weight_variance / 2), sigma_b]
    return points[:1] * [1, 0] if activation.is_homogeneous else points


def _choose_sigma_w_range(
    activation: ActivationFunction, critical_line: FloatArray
) -> tuple[float, float]:
    """Return the default sigma_w range for `activation`, around the start of `critical_line`."""
    center = critical_line[0, 0] if len(critical_line) else 1.0
    moments = compute_derivative_moments(activation, _LOG_Q_GRID[-1], check_domain=False)
    tail_gain = math.exp(moments.log_chi.item() / 2)
    # Above 1 / tail_gain large activations explode, so the range includes little of that region.
    high = min((2.4 if activation.is_odd else 1.6) * center, 1.2 / (tail_gain or 1e-9))
    return min(0.4 * center, high / 4), high


def _build_axis(name: str, values: ArrayLike, low: float, high: float) -> FloatArray:
    """Return `values` as an array, or that many evenly spaced values from `low` to `high`.

    `name` identifies the axis in error messages.
    """
    if isinstance(values, int):
        count = validate_integer(f"the number of {name} values", values, 2, MAX_AXIS_LENGTH)
        return np.linspace(low, high, count)
    return validate_axis(name, values, 0.0, MAX_AXIS_LENGTH)


def validate_axis(name: str, values: ArrayLike, low: float, max_length: int) -> FloatArray:
    """Return `values` as a vector of 1 to `max_length` scales that are at least `low`.

    `name` identifies the axis in error messages.
    """
    axis = np.atleast_1d(np.asarray(values, float))
    expected = f"{name} must be a list of 1 to {max_length:,} numbers from {low:g} to {MAX_SCALE:g}"
    if axis.ndim != 1 or not 0 < len(axis) <= max_length:
        raise InvalidInput(f"{expected}, got an array of shape {axis.shape}")
    is_valid = (axis >= low) & (axis <= MAX_SCALE)
    if not is_valid.all():
        raise InvalidInput(f"{expected}, got {axis[~is_valid][0]:g}")
    return axis


def _find_log_q(
    log_gain: CubicSpline, weight_variance: float, bias_variances: FloatArray
) -> FloatArray:
    """Return, for each of `bias_variances`, ln of the fixed point that the first layer leads to.

    That is the nearest fixed point in the direction in which the variance moves. `weight_variance`
    is sigma_w^2, and `log_gain` maps ln q to ln(E phi^2 / q).
    """
    grid = _LOG_Q_GRID
    start = np.log(weight_variance + bias_variances).clip(grid[0], grid[-1])

    def compute_growth(log_q: FloatArray, bias_variance: FloatArray = bias_variances) -> FloatArray:
        return weight_variance * np.exp(log_gain(log_q)) + bias_variance * np.exp(-log_q) - 1

    is_growing = compute_growth(start) > 0
    grid_growth = compute_growth(grid, bias_variances[:, None])
    shrinks_above = (start[:, None] < grid) & (grid_growth <= 0)
    grows_below = (start[:, None] >= grid) & (grid_growth > 1e-12)
    cell_above = shrinks_above.argmax(axis=1) - 1
    cell_below = len(grid) - 1 - grows_below[:, ::-1].argmax(axis=1)
    cell = np.where(is_growing, cell_above, cell_below).clip(0, len(grid) - 2)
    low, high = grid[cell], grid[cell + 1]
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_below_root = compute_growth(middle) > 0
        low, high = np.where(is_below_root, middle, low), np.where(is_below_root, high, middle)
    at_low, at_high = compute_growth(low), compute_growth(high)
    root = low + (high - low) * (at_low / np.maximum(at_low - at_high, 1e-300)).clip(0, 1)
    root[is_growing & ~shrinks_above.any(axis=1)] = np.inf
    root[~is_growing & ~grows_below.any(axis=1)] = -np.inf
    is_always_fixed = np.abs(grid_growth).max(axis=1) < 1e-12
    return np.where(is_always_fixed, start, root)


def _tabulate_mehler_coefficients(activation: ActivationFunction, log_q: FloatArray) -> FloatArray:
    """Return the normalized squared Hermite coefficients a_k of `activation` at each `log_q`."""
    if activation.quarter_period < math.inf:  # those of sin are the Poisson weights of odd order
        mean = np.exp(log_q) * (math.pi / 2 / activation.quarter_period) ** 2
        table = np.zeros((_HERMITE_TERM_COUNT, len(log_q)))
        for degree in range(1, _HERMITE_TERM_COUNT, 2):
            poisson = np.exp(degree * np.log(mean) - mean - math.lgamma(degree + 1))
            table[degree] = 2 * poisson / -np.expm1(-2 * mean)
        return table
    nodes, masses = Preactivation(activation, log_q, NO_BIAS).build_quadrature_rule()
    z_scores = nodes * np.exp(-log_q / 2)[:, None]
    outputs = activation.function(nodes)
    weighted_outputs = masses * outputs / np.sqrt(np.vecdot(masses, outputs**2))[:, None]
    table = np.zeros((_HERMITE_TERM_COUNT, len(log_q)))
    previous, hermite = np.zeros_like(z_scores), np.ones_like(z_scores)
    for degree in range(_HERMITE_TERM_COUNT):
        if degree % 2 or not activation.is_odd:  # the rule of an odd activation covers only x >= 0
            table[degree] = np.vecdot(weighted_outputs, hermite) ** 2
        unnormalized = z_scores * hermite - math.sqrt(degree) * previous
        previous, hermite = hermite, unnormalized / math.sqrt(degree + 1)
    return table


def _compute_chaotic_derivatives(
    activation: ActivationFunction,
    log_q: FloatArray,
    signal_fractions: FloatArray,
    derivatives_at_one: FloatArray,
) -> FloatArray:
    """Return the correlation map's derivative at its fixed point below 1, for each `log_q`.

    The map is computed from Mehler's expansion of `activation`. `signal_fractions` is the fraction
    of q that is not from the bias, and `derivatives_at_one` is the map's derivative at 1.
    """
    knots = _LOG_Q_GRID[(log_q.min() - 1.1 < _LOG_Q_GRID) & (log_q.max() + 1.1 > _LOG_Q_GRID)]
    spline = CubicSpline(knots, _tabulate_mehler_coefficients(activation, knots), axis=1)
    derivatives = []
    for chunk in np.array_split(np.arange(len(log_q)), 1 + len(log_q) // _CHUNK_SIZE):
        signal_fraction = signal_fractions[chunk]
        coefficients = spline(log_q[chunk]).clip(0) * signal_fraction
        # One term replaces the tail of the series, and matches the map's value and derivative at 1.
        tail = np.maximum(signal_fraction - coefficients.sum(axis=0), 1e-300)
        tail_derivative = derivatives_at_one[chunk] - np.arange(_HERMITE_TERM_COUNT) @ coefficients
        tail_degree = (tail_derivative / tail.clip(1e-12)).clip(_HERMITE_TERM_COUNT)
        correlation = np.zeros(len(chunk))
        for _ in range(_NEWTON_STEPS):  # the map is convex, so the iterates rise from 0 to the root
            value, derivative = np.zeros((2, len(chunk)))
            for coefficient in coefficients[::-1]:
                derivative = derivative * correlation + value
                value = value * correlation + coefficient
            value = value + tail * correlation**tail_degree + 1 - signal_fraction
            derivative = derivative + tail * tail_degree * correlation ** (tail_degree - 1)
            step = (value - correlation) / np.maximum(1 - derivative, 1e-9)
            correlation = (correlation + step).clip(0, 1)
        derivatives.append(derivative)
    return np.concatenate(derivatives)
