"""The fixed points of a repeated layer's variance map and correlation map.

The derivatives of those maps at a fixed point give the depth scales of Schoenholz et al. (2017).
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from isometry.errors import InvalidInput
from isometry.network.layers import Layer, Repeat
from isometry.network.network import Network, validate_network
from isometry.network.traversal import compute_output_width
from isometry.theory.activation_moments import ActivationMoments
from isometry.theory.propagation import evaluate_layers
from isometry.theory.traversal import build_step

_SEARCH_GRID = np.arange(-30.0, 40.1, 0.25)  # of the input's ln mean square
_LOG_VANISHING = -70.0  # a ln mean square that represents the fixed point q = 0
_DRIFT_TOLERANCE = 1e-13  # a smaller change of ln mean square is rounding error
_MARGINAL_TOLERANCE = 1e-9  # a derivative this close to 1 is neither stable nor unstable
_DIFFERENCE_STEP = 1e-4


@dataclass(frozen=True, kw_only=True)
class FixedPoint:
    """A preactivation variance that the repeated layers of a network preserve.

    A depth scale is the number of repeats over which a perturbation changes by a factor of e.

    Attributes:
        q: The variance.
        slope: The derivative of the variance map at `q`.
        chi: The mean squared gain of one repeat.
        correlation: The limiting correlation of two inputs, after the activation.
        preactivation_correlation: The same before the activation, which is c* in the literature.
        variance_depth: The depth scale of the variance.
        correlation_depth: The depth scale of the correlation.
        gradient_depth: The depth scale of a gradient's mean square.

    Example:
        >>> from isometry import fixed_points, mlp
        >>> [point] = fixed_points(mlp(10, "linear", sigma_w=0.5))
        >>> round(point.slope, 6), point.stable
        (0.25, True)
    """

    q: float
    slope: float
    chi: float
    correlation: float
    preactivation_correlation: float
    variance_depth: float
    correlation_depth: float
    gradient_depth: float

    @property
    def stable(self) -> bool:
        """Whether a small perturbation of `q` does not grow."""
        return self.slope <= 1 + _MARGINAL_TOLERANCE


def fixed_points(network: Network) -> list[FixedPoint]:
    """Return the fixed points of the variance map of the repeated layers in `network`.

    Args:
        network: The architecture. The map is that of the body of its top-level `Repeat` with the
            most repeats, or that of all its layers if it has no `Repeat`.

    Returns:
        The fixed points in ascending order of `q`. A residual stream that grows has none.

    Raises:
        InvalidNetwork: `network` is not a `Network`.
        InvalidInput: `network` has tokens, pixels, a batch or gated layers.

    Example:
        >>> from isometry import mlp
        >>> [round(point.q, 6) for point in fixed_points(mlp(10, "relu", sigma_b=1.0))]
        [2.0]
    """
    validate_network(network)
    if network.has_positions:
        raise InvalidInput(
            "fixed_points does not support a network with tokens, pixels, a batch or gated layers; "
            "use propagate instead"
        )
    layers, width = network.layers, network.input_width or 1
    if repeats := [layer for layer in layers if isinstance(layer, Repeat)]:
        longest = max(repeats, key=lambda repeat: repeat.times)
        width = compute_output_width(layers[: layers.index(longest) + 1], width)
        layers = longest.layers
    step = build_step(layers, width)

    def build_moments(log_mean_square: float) -> ActivationMoments:
        """Return moments with `log_mean_square` and the mean that one repeat produces."""
        mean = step(ActivationMoments(log_mean_square), 0.0).normalized_mean
        return ActivationMoments(log_mean_square, mean)

    def compute_drift(log_mean_square: float) -> float:
        return step(build_moments(log_mean_square), 0.0).log_mean_square - log_mean_square

    drifts = np.array([compute_drift(log_mean_square) for log_mean_square in _SEARCH_GRID])
    significant = np.flatnonzero(np.abs(drifts) > _DRIFT_TOLERANCE)
    if not len(significant):  # every variance is fixed, as at the critical point of ReLU
        moments = build_moments(math.log(network.input_variance))
        return [_analyze_fixed_point(layers, width, moments, 1.0)]
    points = []
    vanishing_drift = compute_drift(_LOG_VANISHING)
    if abs(vanishing_drift - compute_drift(_LOG_VANISHING - 1)) < 1e-6:  # no bias adds variance
        moments = build_moments(_LOG_VANISHING)
        variance_derivative = math.exp(vanishing_drift)
        points.append(
            _analyze_fixed_point(layers, width, moments, variance_derivative, is_zero=True)
        )
    for left, right in itertools.pairwise(significant):
        if drifts[left] * drifts[right] < 0:
            root = optimize.brentq(
                compute_drift, _SEARCH_GRID[left], _SEARCH_GRID[right], xtol=1e-14
            )
            change = compute_drift(root + _DIFFERENCE_STEP) - compute_drift(root - _DIFFERENCE_STEP)
            variance_derivative = 1 + change / (2 * _DIFFERENCE_STEP)
            points.append(
                _analyze_fixed_point(layers, width, build_moments(root), variance_derivative)
            )
    return points


def _analyze_fixed_point(
    layers: Sequence[Layer],
    width: int,
    moments: ActivationMoments,
    variance_derivative: float,
    is_zero: bool = False,
) -> FixedPoint:
    """Return the `FixedPoint` of `layers` at `moments`, which represent q = 0 if `is_zero`.

    `width` is the input width, and `variance_derivative` is that of the variance map there.
    """
    chi = math.exp(evaluate_layers(layers, width, moments).product.log_scale)
    step = build_step(layers, width)

    def map_distance(distance: float) -> float:
        return step(moments._replace(distance=distance), 0.0).distance or 0.0

    if map_distance(1e-9) > 1.000001e-9:  # nearby inputs diverge, in chaos or under dropout
        distance = optimize.brentq(lambda x: map_distance(x) / x - 1, 1e-9, 1.5, xtol=1e-13)
        change = map_distance(distance * 1.0001) - map_distance(distance * 0.9999)
        correlation_derivative = change / (2e-4 * distance)
    else:
        distance = 0.0
        correlation_derivative = chi / variance_derivative if is_zero else chi
    preactivation = evaluate_layers(
        layers, width, moments._replace(distance=distance)
    ).preactivation
    return FixedPoint(
        q=0.0 if is_zero else math.exp(preactivation.log_mean_square),
        slope=variance_derivative,
        chi=chi,
        correlation=1 - distance,
        preactivation_correlation=1 - (preactivation.distance or 0.0),
        variance_depth=_to_depth_scale(variance_derivative),
        correlation_depth=_to_depth_scale(correlation_derivative),
        gradient_depth=_to_depth_scale(chi),
    )


def _to_depth_scale(factor: float) -> float:
    """Return the number of multiplications by `factor` that change a value by a factor of e."""
    rate = abs(math.log(abs(factor) + 1e-300))
    return 1 / rate if rate > _MARGINAL_TOLERANCE else math.inf
