"""The law of the preactivation W x + b at infinite width, and expectations over that law.

W x is Gaussian. A Gaussian bias only adds to its variance, and any other bias is convolved with it.
Expectations use composite Gauss-Legendre rules whose panels never straddle a kink of phi.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

from isometry.array_types import FloatArray
from isometry.laws.quadrature import compute_panel_rule
from isometry.network.activation_function import SATURATION_LOG_VARIANCE, ActivationFunction

# Outside this range of ln variance, every activation has reached its limit to rounding error.
LOG_VARIANCE_RANGE = (-80.0, SATURATION_LOG_VARIANCE)

# The panel boundaries of `Preactivation`. The density is resolved at these z-scores, and the
# activation at these absolute inputs.
_Z_SCORES = np.array([0.0, 1.3, 1.75, 2.3, 3.0, 3.8, 4.7, 5.7, 6.8, 8.0, 9.2])
_INPUT_GRID = np.r_[
    0.0, 0.5, np.outer(2.0 ** np.arange(6), [1, 1.5]).ravel(), 2.0 ** np.arange(6, 150)
]

# The same for `build_normal_rule`, which is coarser because it is used in double integrals.
COARSE_Z_SCORES = np.array([-8.0, -6.0, -4.5, -3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.5, 6.0, 8.0])
_COARSE_INPUT_GRID = np.array([0.0, 0.7, 1.5, 3.0, 6.0, 12.0, 30.0, 100.0])
_COARSE_ORDER = 8  # nodes per panel


@dataclass(frozen=True)
class Bias:
    """The non-Gaussian part of a bias: the name of its `law` and its standard deviation `sigma`."""

    law: str = "gaussian"
    sigma: float = 0.0

    @property
    def half_width(self) -> float:
        """The largest absolute value of the bias."""
        return self.sigma * (math.sqrt(3) if self.law == "uniform" else 1.0)

    def reduce_modulo(self, period: float) -> tuple[Bias, float]:
        """Return a narrower bias and its weight in the law of this bias modulo `period`.

        The remaining weight belongs to the uniform law over one period.
        """
        if self.half_width <= period:
            return self, 1.0
        fraction = self.half_width % period / self.half_width
        return Bias(self.law, self.sigma * fraction), fraction if self.law == "uniform" else 1.0

    def compute_density(self, x: FloatArray, std: FloatArray | float) -> FloatArray:
        """Return the density at `x` of this bias plus a centered Gaussian of deviation `std`."""
        total_std = np.hypot(std, self.sigma)
        if not self.sigma:
            return _compute_normal_density(x, total_std)
        if self.law == "rademacher":
            # The inner tails are truncated like the outer tails. Otherwise a steep derivative
            # between the two modes would dominate the expectation.
            upper = _compute_normal_density(x - self.sigma, std)
            lower = _compute_normal_density(x + self.sigma, std)
            return np.where(self.sigma - np.abs(x) < _Z_SCORES[-1] * std, (upper + lower) / 2, 0.0)
        near_edge = (self.half_width - np.abs(x)) / std
        far_edge = (-self.half_width - np.abs(x)) / std
        smoothed = (special.ndtr(near_edge) - special.ndtr(far_edge)) / (2 * self.half_width)
        return np.where(self.sigma < 1e-3 * std, _compute_normal_density(x, total_std), smoothed)


NO_BIAS = Bias()


def _compute_normal_density(x: FloatArray, std: FloatArray | float) -> FloatArray:
    return np.asarray(np.exp(-0.5 * (x / std) ** 2) / (math.sqrt(2 * math.pi) * std))


class Preactivation:
    """The input laws of an activation: one Gaussian for each `log_variance`, plus a `bias`.

    Arrays have one row for each variance. The symmetries of an odd or periodic activation fold the
    real line onto `low` <= x <= `high`. Before folding, the law is truncated at |x| = `radius`.
    """

    def __init__(
        self, activation: ActivationFunction, log_variance: FloatArray | float, bias: Bias
    ) -> None:
        self.activation = activation
        self.bias = bias
        self.std = np.maximum(np.exp(np.reshape(log_variance, (-1, 1)) / 2), 1e-9 * bias.sigma)
        self.radius = bias.half_width + _Z_SCORES[-1] * self.std
        self.high = np.minimum(self.radius, activation.quarter_period)
        self.low = 0 * self.high if activation.is_odd else -self.high

    def compute_density(self, x: FloatArray) -> FloatArray:
        """Return the folded density at `x`, which may have any shape if there is one variance."""
        quarter_period = self.activation.quarter_period
        if self.radius.max() <= quarter_period:
            return self.bias.compute_density(x, self.std) * (2 if self.activation.is_odd else 1)
        half_period = 2 * quarter_period
        uniform_std = 3 * quarter_period  # above this, the first harmonic is below 1e-19
        bias, weight = self.bias.reduce_modulo(half_period)
        radius = bias.half_width + _Z_SCORES[-1] * min(self.std.max(), uniform_std)
        image_count = int(radius / half_period) + 1
        wrapped = sum(
            bias.compute_density(x + half_period * shift, self.std)
            for shift in range(-image_count, image_count + 1)
        )
        density = 2 * weight * wrapped + (1 - weight) / quarter_period
        return np.where(self.std > uniform_std, 1 / quarter_period, density)

    def compute_density_breakpoints(self) -> FloatArray:
        """Return unsorted points between which one panel resolves the density."""
        points = self.std * _Z_SCORES
        if self.bias.sigma:
            points = self.bias.half_width + np.hstack([points, -points])
        quarter_period = self.activation.quarter_period
        if self.bias.sigma and self.radius.max() > quarter_period:
            points = quarter_period - np.abs(points % (2 * quarter_period) - quarter_period)
        return points if self.activation.is_odd else np.hstack([points, -points])

    def compute_breakpoints(self) -> FloatArray:
        """Return sorted panel boundaries that resolve both the density and the activation."""
        fixed = _list_breakpoints(self.activation)
        fixed = fixed[np.abs(fixed) < self.high.max()]
        fixed = np.broadcast_to(fixed, (len(self.std), len(fixed)))
        points = np.hstack([self.compute_density_breakpoints(), fixed, self.low, self.high])
        return np.sort(np.minimum(np.maximum(points, self.low), self.high))

    def build_quadrature_rule(self) -> tuple[FloatArray, FloatArray]:
        """Return quadrature nodes and their probability masses, with one row for each variance."""
        nodes, weights = compute_panel_rule(self.compute_breakpoints())
        masses = weights * self.compute_density(nodes)
        return nodes, masses / masses.sum(axis=1, keepdims=True)


@lru_cache(maxsize=64)
def _list_breakpoints(activation: ActivationFunction) -> FloatArray:
    """Return the points between which one panel resolves `activation`."""
    is_periodic = activation.quarter_period < math.inf
    grid = _INPUT_GRID * (activation.quarter_period / 2 if is_periodic else 1)
    endpoints = [end for low, high, _ in activation.linear_intervals for end in (low, high)]
    points = np.unique(np.r_[grid, -grid, activation.kinks, endpoints, activation.breakpoints])
    return points[points >= 0] if activation.is_odd else points


def list_coarse_breakpoints(activation: ActivationFunction) -> FloatArray:
    """Return a few sorted points between which `activation` is smooth."""
    return np.unique(np.r_[activation.kinks, _COARSE_INPUT_GRID, -_COARSE_INPUT_GRID])


def build_normal_rule(breakpoints: FloatArray, low: float = -8.0) -> tuple[FloatArray, FloatArray]:
    """Return nodes and masses for a standard normal variable that is truncated below at `low`.

    There is one rule for each row of `breakpoints`, with its panels split at those points.
    """
    points = breakpoints[:, (np.abs(breakpoints) < 8).any(axis=0)]
    points = np.sort(np.hstack([np.tile(COARSE_Z_SCORES, (len(points), 1)), points]).clip(low, 8))
    points = points[:, np.r_[True, np.diff(points).any(axis=0)]]
    nodes, weights = compute_panel_rule(points, _COARSE_ORDER)
    masses = weights * np.exp(-nodes * nodes / 2)
    return nodes, masses / masses.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class DerivativeMoments:
    """The moments of the squared derivative t = phi'^2, with one entry for each variance.

    Attributes:
        nonzero_fraction: P(t > 0).
        log_mean: ln E t, conditional on t > 0.
        spread: Var t / (E t)^2, conditional on t > 0.
    """

    nonzero_fraction: FloatArray
    log_mean: FloatArray
    spread: FloatArray

    @property
    def log_chi(self) -> FloatArray:
        """ln E t, with the zeros included."""
        return np.asarray(self.log_mean + np.log(self.nonzero_fraction))

    @property
    def spread_with_zeros(self) -> FloatArray:
        """Var t / (E t)^2, with the zeros included."""
        return (self.spread + (1 - self.nonzero_fraction)) / self.nonzero_fraction


def compute_derivative_moments(
    activation: ActivationFunction,
    log_variance: FloatArray | float,
    bias: Bias = NO_BIAS,
    check_domain: bool = True,
) -> DerivativeMoments:
    """Return the moments of phi'^2 for Gaussian inputs of each `log_variance`, plus `bias`.

    With `check_domain`, raise `NotResolved` if too many inputs lie outside the range in which the
    derivative of a custom `activation` is resolved.
    """
    nodes, masses = Preactivation(activation, log_variance, bias).build_quadrature_rule()
    if check_domain:
        activation.validate_resolved(nodes, masses)
    log_squares = activation.log_squared_derivative(nodes)
    zero_mass = np.sum(masses, axis=1, where=log_squares == -np.inf)
    masses = np.where(log_squares == -np.inf, 0.0, masses)
    nonzero_mass = masses.sum(axis=1)
    with np.errstate(all="ignore"):
        masses /= nonzero_mass[:, None]
        log_max = np.max(log_squares, axis=1, where=masses > 0, initial=-np.inf)
        log_ratios = np.minimum(log_squares - log_max[:, None], 0.0)
        # For a narrow law, expm1 keeps the digits of the distance between the mean and the maximum.
        mean_minus_one = np.vecdot(masses, np.expm1(log_ratios))
        log_mean = np.where(
            mean_minus_one > -0.5,
            np.log1p(mean_minus_one),
            np.log(np.vecdot(masses, np.exp(log_ratios))),
        )
        spread = np.vecdot(masses, np.expm1(log_ratios - log_mean[:, None]) ** 2)
    nonzero_fraction = np.where(zero_mass < 0.5, 1 - zero_mass, nonzero_mass)
    return DerivativeMoments(nonzero_fraction, log_max + log_mean, spread)


def compute_output_moments(
    activation: ActivationFunction, log_variance: FloatArray | float, bias: Bias = NO_BIAS
) -> tuple[FloatArray, FloatArray]:
    """Return ln(E phi^2 / variance) and E phi / sqrt(E phi^2) for each `log_variance`.

    Here phi is `activation`, and its input is a Gaussian of that variance plus `bias`.
    """
    nodes, masses = Preactivation(activation, log_variance, bias).build_quadrature_rule()
    outputs = activation.function(nodes) * np.exp(-np.reshape(log_variance, (-1, 1)) / 2)
    mean_square = np.maximum(np.vecdot(masses, outputs * outputs), 1e-300)
    mean = 0 * mean_square if activation.is_odd else np.vecdot(masses, outputs)
    return np.log(mean_square), mean / np.sqrt(mean_square)
