"""The moments of a layer's activations at infinite width, and their recursions.

A dense layer maps the mean square p of its input to E phi(sqrt(q) g)^2, where g is standard normal
and q = sigma_w^2 p + sigma_b^2. It maps the correlation of two inputs by a similar double integral
(Poole et al., 2016). The mean square is stored as a logarithm, so that it can vanish or explode for
a million layers without leaving the range of a float.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, legendre

from isometry.array_types import FloatArray
from isometry.network.activation_function import ActivationFunction
from isometry.network.layers import Dense
from isometry.theory.preactivation import (
    COARSE_Z_SCORES,
    LOG_VARIANCE_RANGE,
    NO_BIAS,
    Bias,
    build_normal_rule,
    compute_output_moments,
    list_coarse_breakpoints,
)


class ActivationMoments(NamedTuple):
    """The statistics of an activation vector on which the next layer depends.

    A step propagates each of the last three fields only if it is not None.

    Attributes:
        log_mean_square: ln of the mean square of the entries.
        normalized_mean: The mean of the entries divided by their RMS.
        distance: 1 minus the correlation with a second input of the same RMS. Unlike the
            correlation, it keeps its digits as the two inputs converge.
        mask_map: The affine map of `dropout_masks` for the preceding layers.
        gram: The Gram matrix over positions, normalized to a mean diagonal of 1.
    """

    log_mean_square: float
    normalized_mean: float = 0.0
    distance: float | None = None
    mask_map: FloatArray | None = None
    gram: FloatArray | None = None

    def get_gram(self) -> FloatArray:
        """Return `gram`, which must not be None."""
        assert self.gram is not None
        return self.gram


# step(moments, count) returns the moments after some layers. It also records `count` copies of the
# Jacobian factors of those layers. The count may be 0 or fractional.
type Step = Callable[[ActivationMoments, float], ActivationMoments]

# `build_activation_map` interpolates at this many nodes on each interval of 1/2 in ln variance.
_NODE_COUNT = 14
_CHEBYSHEV_NODES = chebyshev.chebpts1(_NODE_COUNT)
_VALUES_TO_CHEBYSHEV = np.linalg.inv(chebyshev.chebvander(_CHEBYSHEV_NODES, _NODE_COUNT - 1))
_CHEBYSHEV_TO_MONOMIAL = np.array(
    [
        np.pad(chebyshev.cheb2poly(row), (0, _NODE_COUNT - 1 - degree))
        for degree, row in enumerate(np.eye(_NODE_COUNT))
    ]
).T

_MIN_DISTANCE = 1e-14  # two inputs that are closer would differ only by rounding error
_UNIFORM_BIAS_NODE_COUNT = 24


def add_in_log_space(a: float, b: float) -> float:
    """Return `ln(exp(a) + exp(b))`. On scalars this is much faster than `np.logaddexp`."""
    return a + math.log1p(math.exp(b - a)) if a > b else b + math.log1p(math.exp(a - b))


def compute_log(x: float) -> float:
    """Return ln `x`, which is -inf for `x` = 0."""
    return math.log(x) if x > 0 else -math.inf


def build_preactivation_map(
    layer: Dense, fan_in: float, fan_out: float
) -> Callable[[float], tuple[float, Bias, float]]:
    """Return the map from the ln mean square of the input of `layer` to its preactivation law.

    The map returns the ln variance of the Gaussian part, the non-Gaussian part of the bias, and ln
    of the squared gain of `layer.norm`, which is 0 without a norm. `fan_in` and `fan_out` determine
    the weight variance.
    """
    log_weight_variance = math.log(layer.compute_weight_variance(fan_in, fan_out))
    log_bias_variance = 2 * compute_log(layer.sigma_b)
    bias = NO_BIAS
    if layer.biases != "gaussian" and layer.sigma_b:
        bias = Bias(layer.biases, layer.sigma_b)

    def compute_preactivation(log_mean_square: float) -> tuple[float, Bias, float]:
        log_variance = log_total = log_weight_variance + log_mean_square
        if layer.sigma_b:
            log_total = add_in_log_space(log_variance, log_bias_variance)
        log_gain = -add_in_log_space(log_total, compute_log(layer.norm.eps)) if layer.norm else 0.0
        if bias is NO_BIAS:
            return log_total + log_gain, bias, log_gain
        scaled_bias = Bias(bias.law, bias.sigma * math.exp(log_gain / 2)) if log_gain else bias
        return log_variance + log_gain, scaled_bias, log_gain

    return compute_preactivation


@lru_cache(maxsize=256)
def build_activation_map(
    activation: ActivationFunction, bias: Bias = NO_BIAS
) -> Callable[[float], ActivationMoments]:
    """Return the map from the ln variance of a Gaussian input to the moments after `activation`.

    The map is the inner loop for deep networks, so it evaluates piecewise polynomials. Each piece
    is fitted on first use. `bias` is the non-Gaussian term that is added to the input.
    """
    polynomials: dict[int, list[complex]] = {}
    low, high = LOG_VARIANCE_RANGE

    def fit_polynomial(index: int) -> list[complex]:
        log_variances = (index + (1 + _CHEBYSHEV_NODES) / 2) / 2
        log_gain, mean = compute_output_moments(activation, log_variances, bias)
        values = log_gain + 1j * mean  # one pass of Horner's method then evaluates both
        offset = values[_NODE_COUNT // 2]
        coefficients = _CHEBYSHEV_TO_MONOMIAL @ (_VALUES_TO_CHEBYSHEV @ (values - offset))
        coefficients[0] += offset
        polynomials[index] = coefficients[::-1].tolist()
        return polynomials[index]

    def extrapolate_power_law(log_variance: float) -> ActivationMoments:
        boundary = low if log_variance < low else high
        inward = math.copysign(1.0, -boundary)
        log_mean_square, mean, *_ = compute_moments(boundary)
        neighbor = compute_moments(boundary + inward).log_mean_square
        exponent = round((neighbor - log_mean_square) * inward)
        return ActivationMoments(log_mean_square + exponent * (log_variance - boundary), mean)

    def compute_moments(log_variance: float) -> ActivationMoments:
        if not low <= log_variance <= high:
            return extrapolate_power_law(log_variance)
        index = math.floor(2 * log_variance)
        coordinate = 4 * log_variance - 2 * index - 1  # in [-1, 1)
        value = 0j
        for coefficient in polynomials.get(index) or fit_polynomial(index):
            value = value * coordinate + coefficient
        return ActivationMoments(log_variance + value.real, value.imag)

    if activation.is_homogeneous and not bias.sigma:
        log_gain, mean, *_ = compute_moments(0.0)
        return lambda log_variance: ActivationMoments(log_variance + log_gain, mean)
    return compute_moments


def integrate_activation(
    activation: ActivationFunction, bias: Bias, log_variance: float
) -> ActivationMoments:
    """Return the moments after `activation` by direct quadrature.

    The input is `bias` plus a Gaussian whose ln variance is `log_variance`. A norm rescales `bias`
    on every call, so a fit by `build_activation_map` would not be reused.
    """
    log_variance = max(log_variance, LOG_VARIANCE_RANGE[0])
    log_gain, mean = compute_output_moments(activation, log_variance, bias)
    return ActivationMoments(log_variance + log_gain.item(), mean.item())


def clip_log_variance(log_variance: float) -> float:
    """Return `log_variance` clipped to `LOG_VARIANCE_RANGE`."""
    return min(max(log_variance, LOG_VARIANCE_RANGE[0]), LOG_VARIANCE_RANGE[1])


def compute_output_distance(
    activation: ActivationFunction, log_variance: float, bias: Bias, distance: float
) -> float:
    """Return E (phi(u) - phi(v))^2 / (2 E phi^2), the distance after `activation`.

    The inputs u and v share `bias`. Their Gaussian parts have the ln variance `log_variance` and
    the correlation 1 - `distance`, and are integrated as a common part plus or minus an independent
    half-difference.
    """
    if distance <= 0:
        return 0.0
    log_variance = clip_log_variance(log_variance)
    magnification = max(1.0, _MIN_DISTANCE / distance)  # the map is linear near 0
    distance = min(distance * magnification, 2 - 1e-15)
    std = math.exp(log_variance / 2)
    common_std = std * math.sqrt(1 - distance / 2)
    offset_std = std * math.sqrt(distance / 2)
    breakpoints = list_coarse_breakpoints(activation)
    if activation.quarter_period < math.inf:  # a wider Gaussian would wrap to the same law
        breakpoints = activation.quarter_period * np.arange(-30.0, 31.0)
        common_std, offset_std = np.minimum([common_std, offset_std], 3 * activation.quarter_period)
    kinks = np.array(activation.kinks)
    offset_breakpoints = np.r_[
        breakpoints, (kinks[:, None] - kinks).ravel() / 2, common_std * COARSE_Z_SCORES[::2]
    ]
    offset_nodes, offset_masses = build_normal_rule(offset_breakpoints[None] / offset_std, low=0.0)
    offsets = offset_std * offset_nodes.T
    center_breakpoints = np.hstack([breakpoints + offsets, breakpoints - offsets])
    total = 0.0
    for bias_value, bias_mass in zip(*_build_bias_rule(bias), strict=True):
        nodes, masses = build_normal_rule((center_breakpoints - bias_value) / common_std)
        centers = bias_value + common_std * nodes
        difference = activation.function(centers + offsets) - activation.function(centers - offsets)
        total += bias_mass * float(offset_masses[0] @ np.vecdot(masses, difference**2))
    output = build_activation_map(activation, bias)(log_variance)
    return total / (2 * magnification * math.exp(output.log_mean_square))


def _build_bias_rule(bias: Bias) -> tuple[FloatArray, FloatArray]:
    """Return quadrature nodes and masses for the law of `bias`."""
    if bias is NO_BIAS:
        return np.zeros(1), np.ones(1)
    # The two-node Gauss rule of a uniform law is the Rademacher law of the same variance.
    nodes, weights = legendre.leggauss(2 if bias.law == "rademacher" else _UNIFORM_BIAS_NODE_COUNT)
    return nodes * bias.sigma * math.sqrt(3), weights / 2
