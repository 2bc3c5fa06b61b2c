"""The critical line of an activation, and the stability of the fixed points on that line.

At a fixed point q, criticality requires sigma_w^2 = 1 / E phi'^2, and the fixed point requires
sigma_b^2 = q - sigma_w^2 E phi^2. Each q with sigma_b^2 >= 0 is therefore a critical network, and q
determines its spread.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
lazy from scipy import optimize

from isometry.array_types import FloatArray
from isometry.network.activation_function import ActivationFunction
from isometry.network.layers import Dense
from isometry.theory.activation_moments import (
    build_activation_map,
    build_preactivation_map,
    clip_log_variance,
)
from isometry.theory.preactivation import (
    NO_BIAS,
    Bias,
    compute_derivative_moments,
    compute_output_moments,
)

LOG_Q_GRID = np.arange(-40.0, 16.1, 0.25)
BIAS_FRACTION_ERROR = 1e-13  # the rounding error of sigma_b^2 / q
# Perturbations of the input's ln mean square, on each side of a fixed point.
_LOG_OFFSETS = np.geomspace(1e-10, 40.0, 240)
_DIFFERENCE_STEP = 1e-4


class CriticalLine(NamedTuple):
    """Points of a critical line, with one array entry for each.

    Attributes:
        log_q: ln of the fixed point q.
        log_weight_variance: ln sigma_w^2.
        bias_fraction: sigma_b^2 / q. A point where it is negative is infeasible.
        spread: The spread of one layer's squared derivatives.
    """

    log_q: FloatArray
    log_weight_variance: FloatArray
    bias_fraction: FloatArray
    spread: FloatArray


def compute_critical_line(
    activation: ActivationFunction, log_q: FloatArray | float, biases: str = "gaussian"
) -> CriticalLine:
    """Return the critical points of `activation` at each `log_q`, for the law `biases`."""
    log_q = np.atleast_1d(log_q)
    if biases == "gaussian":
        return CriticalLine(log_q, *_compute_critical_moments(activation, log_q, NO_BIAS))
    rows = [_solve_bias_fraction(activation, value, biases) for value in log_q]
    return CriticalLine(log_q, *np.array(rows).T)


def _compute_critical_moments(
    activation: ActivationFunction, log_variance: FloatArray, bias: Bias
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the critical ln sigma_w^2, 1 - sigma_w^2 E phi^2 / variance, and the spread.

    Here phi is `activation`, whose input includes the non-Gaussian `bias`. Each array has one entry
    per `log_variance`.
    """
    derivatives = compute_derivative_moments(activation, log_variance, bias, check_domain=False)
    with np.errstate(all="ignore"):
        log_gain, _ = compute_output_moments(activation, log_variance, bias)
        deficit = -np.expm1(log_gain - derivatives.log_chi)
        return -derivatives.log_chi, deficit, derivatives.spread_with_zeros


def _solve_bias_fraction(
    activation: ActivationFunction, log_q: float, biases: str
) -> tuple[float, float, float]:
    """Return ln sigma_w^2, sigma_b^2 / q and the spread at `log_q`, for non-Gaussian `biases`.

    Such a bias changes the moments of `activation` that determine it, so its variance is the root
    of an equation.
    """

    def compute_moments(fraction: float) -> tuple[FloatArray, FloatArray, FloatArray]:
        bias = Bias(biases, math.sqrt(fraction * math.exp(log_q)))
        log_variance = np.array([log_q + math.log1p(-fraction)])
        return _compute_critical_moments(activation, log_variance, bias)

    def compute_deficit(fraction: float) -> float:
        return np.nan_to_num(compute_moments(fraction)[1].item(), nan=-1).clip(-1)

    fraction = compute_moments(0.0)[1].item()
    if fraction > BIAS_FRACTION_ERROR:
        fraction = optimize.brentq(compute_deficit, 0.0, 1 - 1e-9, xtol=1e-16)
    log_weight_variance, _, spread = compute_moments(max(fraction, 0.0))
    return log_weight_variance.item(), fraction, spread.item()


def get_bias_fraction_tolerance(activation: ActivationFunction) -> float:
    """Return how far below 0 numerical error can put a feasible sigma_b^2 / q of `activation`."""
    return BIAS_FRACTION_ERROR + 10 * activation.derivative_error


@lru_cache(maxsize=64)
def tabulate_feasible_line(
    activation: ActivationFunction, biases: str = "gaussian"
) -> CriticalLine:
    """Return a grid of the feasible critical line of `activation`, for the bias law `biases`.

    The grid includes the line's endpoints and its extrema of spread.
    """
    # The preactivations must lie in the range where a custom derivative is resolved.
    max_z_score = 2.6 if activation.max_unresolved_fraction > 1e-3 else 5.4
    max_std = min(-activation.resolved_range[0], activation.resolved_range[1]) / max_z_score
    log_q = LOG_Q_GRID if biases == "gaussian" else LOG_Q_GRID[::4]
    log_q = log_q[np.exp(log_q / 2) < max_std]
    line = compute_critical_line(activation, log_q, biases)
    tolerance = get_bias_fraction_tolerance(activation)
    is_feasible = line.bias_fraction >= -tolerance

    def compute_margin(value: float) -> float:
        return compute_critical_line(activation, value, biases).bias_fraction.item() + tolerance / 2

    def compute_signed_spread(value: float, sign: float) -> float:
        return sign * compute_critical_line(activation, value, biases).spread.item()

    margins = line.bias_fraction + tolerance / 2
    extra_points = [
        optimize.brentq(compute_margin, log_q[index], log_q[index + 1], xtol=1e-14)
        for index in np.flatnonzero(margins[1:] * margins[:-1] < 0)
    ]
    increments = np.diff(line.spread)
    increments[np.abs(increments) < 1e-9 * line.spread[1:]] = 0.0
    for index in np.flatnonzero((increments[1:] * increments[:-1] < 0) & is_feasible[1:-1]):
        bounds = (log_q[index], log_q[index + 2])
        sign = np.sign(increments[index + 1])
        extremum = optimize.minimize_scalar(compute_signed_spread, bounds=bounds, args=(sign,))
        extra_points.append(extremum.x)
    if is_feasible.any():
        points = np.sort(np.r_[log_q[is_feasible], extra_points])
        line = compute_critical_line(activation, points, biases)
    return CriticalLine(*(column[line.bias_fraction >= -tolerance] for column in line))


def _apply_variance_map(layer: Dense, log_mean_square: float) -> float:
    """Return the ln mean square after a square `layer` whose input has `log_mean_square`."""
    log_variance, bias, _ = build_preactivation_map(layer, 1, 1)(log_mean_square)
    return build_activation_map(layer.activation, bias)(log_variance).log_mean_square


def compute_variance_map_derivative(layer: Dense, log_mean_square: float) -> float:
    """Return the derivative of the variance map of `layer` at the fixed point `log_mean_square`."""
    above = _apply_variance_map(layer, log_mean_square + _DIFFERENCE_STEP)
    below = _apply_variance_map(layer, log_mean_square - _DIFFERENCE_STEP)
    return (above - below) / (2 * _DIFFERENCE_STEP)


def find_input_range(
    layer: Dense, log_mean_square: float, depth: int, input_variance: float
) -> tuple[float, float]:
    """Return the input variances for which `depth` copies of `layer` keep E s^2 in [1/2, 2].

    `log_mean_square` is the fixed point, which `input_variance` attains. The two bounds are
    accurate to a few percent.
    """
    offsets = np.r_[-_LOG_OFFSETS[::-1], 0.0, _LOG_OFFSETS]
    center = len(_LOG_OFFSETS)
    compute_preactivation = build_preactivation_map(layer, 1, 1)
    drifts, log_chis = np.empty((2, len(offsets)))
    for index, offset in enumerate(offsets):
        log_variance, bias, log_norm_gain = compute_preactivation(log_mean_square + offset)
        drifts[index] = _apply_variance_map(layer, log_mean_square + offset) - offset
        moments = compute_derivative_moments(
            layer.activation, clip_log_variance(log_variance), bias, check_domain=False
        )
        log_chi = moments.log_chi.item() if moments.nonzero_fraction > 0 else -100.0
        log_chis[index] = log_norm_gain + log_chi
    log_means = _accumulate_log_means(
        offsets, drifts - drifts[center], log_chis - log_chis[center], depth
    )
    below = _find_doubling_offset(log_means[center::-1])
    above = _find_doubling_offset(log_means[center:])
    return input_variance * math.exp(-below), input_variance * math.exp(above)


def _accumulate_log_means(
    offsets: FloatArray, drifts: FloatArray, log_chis: FloatArray, depth: int
) -> FloatArray:
    """Return ln E s^2 after `depth` layers from each of the initial `offsets`.

    At each offset, one layer adds `drifts` to the offset and `log_chis` to ln E s^2. All
    trajectories advance together, in strides that change each offset by about 1%.
    """
    current = offsets.copy()
    remaining = np.full(len(offsets), float(depth))
    log_means = np.zeros(len(offsets))
    while remaining.any():
        drift = np.interp(current, offsets, drifts)
        stride = np.floor(0.01 * np.abs(current) / (np.abs(drift) + 1e-300)).clip(1)
        is_off_grid = (np.abs(current) < _LOG_OFFSETS[0]) | (np.abs(current) > 45)
        stride = np.where(is_off_grid, remaining, np.minimum(stride, remaining))
        log_means += stride * np.interp(current, offsets, log_chis)
        current += stride * drift
        remaining -= stride
    return log_means


def _find_doubling_offset(log_means: FloatArray) -> float:
    """Return the first offset, along 0 and `_LOG_OFFSETS`, at which |`log_means`| is ln 2."""
    magnitudes = np.abs(log_means)
    is_outside = magnitudes > math.log(2)
    if not is_outside.any():
        return math.inf
    index = int(np.argmax(is_outside))
    bracket = slice(index - 1, index + 1)
    return float(np.interp(math.log(2), magnitudes[bracket], np.r_[0.0, _LOG_OFFSETS][bracket]))
