"""Operating points: the pre-activation variance of an activation, and the weights that keep it.

A point is critical if a layer preserves the mean square of the gradient too. A mirrored layer has
units in pairs (x, -x), and the next layer reads their difference, so the activation phi acts as the
odd function phi(x) - phi(-x). If that function is linear, as for ReLU and GELU, this is the
looks-linear initialization of Balduzzi et al. (2017).
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache, partial

import numpy as np

from isometry.errors import InvalidInput, IsometryError, NoCriticalPoint
from isometry.graph.activations import identify_activation
from isometry.graph.probes import PointwiseFunction
from isometry.initialization.config import InitConfig
from isometry.network.activation_function import ActivationFunction
from isometry.network.activations import activation
from isometry.theory.criticality import critical
from isometry.theory.preactivation import (
    NO_BIAS,
    Preactivation,
    compute_derivative_moments,
    compute_output_moments,
)
from isometry.validation import validate_real

METHODS = ("auto", "critical", "looks_linear", "shaped")
# The candidates for the input variance of a recurrent cell, in units of variance / step_count.
_INPUT_VARIANCE_GRID = np.geomspace(0.1, 100, 31)
# An odd part is linear if its difference quotients at these inputs agree up to rounding.
_LINEARITY_INPUTS = np.geomspace(0.01, 30, 40)
_LINEARITY_TOLERANCE = 1e-8


class Mirroring(Enum):
    """Whether the units of an activation can or must be mirrored."""

    FORBIDDEN = auto()
    ALLOWED = auto()
    REQUIRED = auto()


@dataclass(frozen=True)
class OperatingPoint:
    """A pre-activation variance, with the weight and bias scales that reproduce it.

    Attributes:
        description: The sentence for the report's `plan.choices`.
        variance: The variance q of the pre-activations.
        sigma_w: The weight scale: entries have variance sigma_w^2 / fan_in.
        sigma_b: The standard deviation of the biases.
        is_mirrored: Whether the units come in pairs (x, -x).
        log_chi: The contribution of one layer to the Jacobian's `log_mean`.
        spread: The contribution of one layer to the Jacobian's spread.
    """

    description: str
    variance: float
    sigma_w: float
    sigma_b: float = 0.0
    is_mirrored: bool = False
    log_chi: float = 0.0
    spread: float = 0.0


def compute_activation_gain(function: str | PointwiseFunction, variance: float) -> float:
    """Return the sigma_w that preserves `variance` through the activation `function`."""
    try:
        if isinstance(function, str):
            phi, scale = activation(function), 1.0
        else:
            phi, scale = identify_activation(function)
    except (TypeError, RuntimeError, AttributeError) as error:
        raise InvalidInput(
            f"the activation must be an elementwise function of the framework's arrays: {error}"
        ) from error
    return _compute_gain(phi, validate_real("variance", variance, 1e-12, 1e12)) / abs(scale)


def _compute_gain(phi: ActivationFunction, variance: float) -> float:
    return math.exp(-compute_output_moments(phi, math.log(variance))[0].item() / 2)


def create_bias_free_point(
    phi: ActivationFunction, variance: float, description: str, is_mirrored: bool = False
) -> OperatingPoint:
    """Return the point that preserves `variance` through `phi` with weights alone.

    `description` and `is_mirrored` are stored in the point unchanged.
    """
    moments = compute_derivative_moments(phi, math.log(variance), check_domain=False)
    sigma_w = _compute_gain(phi, variance)
    return OperatingPoint(
        description,
        variance,
        sigma_w,
        is_mirrored=is_mirrored,
        log_chi=moments.log_chi.item() + 2 * math.log(sigma_w),
        spread=moments.spread_with_zeros.item(),
    )


@lru_cache(maxsize=256)
def choose_operating_point(
    phi: ActivationFunction,
    depth: int,
    method: str,
    spread: float | None,
    has_biases: bool,
    mirroring: Mirroring,
    config: InitConfig,
) -> OperatingPoint:
    """Return the operating point for a stack of `depth` layers with the activation `phi`.

    With `method="auto"`, the first of these that exists is chosen: looks-linear weights, a stable
    critical point with the target spread, a mirrored critical point, any critical point, and unit
    variance. An explicit `spread` rules out looks-linear weights. `mirroring` forbids, allows or
    requires mirrored units, and `sigma_b` is 0 unless `has_biases` is true.

    Raises:
        NoCriticalPoint: If `spread` or `method` cannot be satisfied.
    """
    if method == "shaped":
        description = "shaped activations, with unit variance at every layer"
        return create_bias_free_point(phi, 1.0, description)
    is_default = method == "auto" and spread is None
    omits_biases = is_default and phi.is_odd and depth >= config.min_bias_free_depth
    find_point = partial(
        _find_critical_point,
        name=phi.name,
        depth=depth,
        spread=spread,
        has_biases=has_biases and not omits_biases,
        config=config,
    )
    odd_part = None
    if mirroring is Mirroring.REQUIRED or (mirroring is Mirroring.ALLOWED and not phi.is_odd):
        odd_part = _create_odd_part(phi)
    has_linear_odd_part = odd_part is not None and odd_part.name == "linear"
    linear_gain = abs(float(phi(1.0) - phi(-1.0))) if has_linear_odd_part else 0.0
    if method == "critical" or (linear_gain and method == "auto" and spread is not None):
        return find_point(phi)[0]
    if linear_gain:
        description = f"{phi.name}: looks-linear weights"
        return OperatingPoint(description, 1.0, 1 / linear_gain, is_mirrored=True)
    if method == "looks_linear":
        raise NoCriticalPoint(
            f"method='looks_linear' does not apply to {phi.name} here: looks-linear weights "
            "require a linear phi(x) - phi(-x), and an untied layer with at least two units"
        )
    critical_point = None
    with suppress(NoCriticalPoint):
        critical_point, meets_target = find_point(phi)
        if meets_target and mirroring is not Mirroring.REQUIRED:
            return critical_point
    if odd_part is not None:
        with suppress(IsometryError):
            return find_point(odd_part, is_mirrored=True)[0]
    if critical_point is not None:
        return critical_point
    if spread is not None:
        return find_point(phi)[0]  # raises the error that gives the reachable spreads
    description = f"{phi.name}: no critical point exists, so the pre-activation variance is 1"
    return create_bias_free_point(phi, 1.0, description)


def _find_critical_point(
    phi: ActivationFunction,
    *,
    name: str,
    depth: int,
    spread: float | None,
    has_biases: bool,
    config: InitConfig,
    is_mirrored: bool = False,
) -> tuple[OperatingPoint, bool]:
    """Return the critical point of `phi` nearest the target spread, and a success flag.

    The flag is true if the point is stable and on target. An explicit `spread` must be attained. If
    it is None, the target is the default spread in `config` for `depth`. `sigma_b` is 0 unless
    `has_biases` is true. `name` identifies the activation in messages, and `is_mirrored` means that
    `phi` is its odd part.
    """
    default_spread = min(
        max(config.spread_per_layer * depth, config.min_stack_spread), config.max_stack_spread
    )
    reaches_spread = True
    try:
        network = critical(phi, depth, spread=default_spread if spread is None else spread)
    except NoCriticalPoint:
        if spread is not None:
            raise
        network = critical(phi, depth)
        reaches_spread = False
    variance = network.q_star
    criticality = network.criticality
    assert variance is not None
    assert criticality is not None
    is_in_range = config.min_critical_variance < variance < config.max_critical_variance
    if spread is None and not is_in_range:
        raise NoCriticalPoint(
            f"{name} is critical only at a pre-activation variance of {variance:.2g}, outside "
            f"the range from {config.min_critical_variance:g} to {config.max_critical_variance:g}"
        )
    meets_target = reaches_spread and bool(criticality.stable)
    prefix = f"{name}: mirrored units," if is_mirrored else f"{name}:"
    if network.sigma_b and not has_biases:
        description = (
            f"{prefix} nearly critical weights with no biases, at a pre-activation variance of "
            f"{variance:.3g}"
        )
        return create_bias_free_point(phi, variance, description, is_mirrored), meets_target
    description = (
        f"{prefix} critical weights at a pre-activation variance of {variance:.3g}, for a spread "
        f"of {criticality.spread:.3g} over {depth} layers"
    )
    if not criticality.stable:
        description += " (an unstable fixed point)"
    point = OperatingPoint(
        description,
        variance,
        network.sigma_w,
        network.sigma_b,
        is_mirrored,
        spread=criticality.spread / depth,
    )
    return point, meets_target


@lru_cache(maxsize=64)
def _create_odd_part(phi: ActivationFunction) -> ActivationFunction:
    """Return `phi(x) - phi(-x)` as an activation, or the identity if that function is linear."""
    difference_quotients = (phi(_LINEARITY_INPUTS) - phi(-_LINEARITY_INPUTS)) / _LINEARITY_INPUTS
    if np.ptp(difference_quotients) < _LINEARITY_TOLERANCE:
        return activation("linear")
    return activation(
        lambda x: phi(x) - phi(-x),
        derivative=lambda x: phi.compute_derivative(x) + phi.compute_derivative(-x),
    )


def compute_mirrored_boundary_terms(
    phi: ActivationFunction, point: OperatingPoint
) -> tuple[float, float]:
    """Return the extra `log_mean` and spread of a mirrored layer at either end of a stack.

    The layer has the activation `phi` and the operating point `point`.
    """
    x, masses = Preactivation(phi, math.log(point.variance), NO_BIAS).build_quadrature_rule()
    pair_gains = phi.compute_derivative(x) ** 2 + phi.compute_derivative(-x) ** 2
    mean = float(np.vdot(masses, pair_gains))
    mean_square = float(np.vdot(masses, pair_gains**2))
    extra_log_mean = math.log(mean * point.sigma_w**2) - point.log_chi
    extra_spread = mean_square / mean**2 - 1 - point.spread
    return extra_log_mean, extra_spread


def choose_recurrent_point(
    phi: ActivationFunction,
    step_count: int,
    spread: float | None,
    has_biases: bool,
    config: InitConfig,
) -> tuple[OperatingPoint, float]:
    """Return the operating point of a plain recurrent cell, and the variance of its input term.

    The cell applies `phi` for `step_count` steps. Its `sigma_b` is 0 unless `has_biases` is true.
    `spread` is the target over all steps, or None for the default. A homogeneous `phi` ignores it.
    """
    if phi.is_homogeneous:  # a ReLU cell gets the weights of a linear cell
        phi = activation("linear")
        spread = None
    point = choose_operating_point(
        phi, step_count, "critical", spread, True, Mirroring.FORBIDDEN, config
    )
    if not has_biases:
        point = replace(point, sigma_b=0.0)
    return point, _compute_input_variance(phi, point, step_count, config)


@lru_cache(maxsize=64)
def _compute_input_variance(
    phi: ActivationFunction, point: OperatingPoint, step_count: int, config: InitConfig
) -> float:
    """Return the variance that each step's input should add to a cell's pre-activations.

    The state starts at zero, where the derivative of `phi` is largest. The input must therefore
    raise the variance above `point.variance`, until the gains of all `step_count` steps multiply to
    1. At most `config.max_recurrent_step_count` steps are simulated.
    """
    if phi.is_homogeneous:
        return point.variance / step_count
    input_variances = point.variance / step_count * _INPUT_VARIANCE_GRID
    variances = input_variances
    log_gains = np.zeros(len(input_variances))
    for _ in range(min(step_count, config.max_recurrent_step_count) - 1):
        log_variances = np.log(variances)
        moments = compute_derivative_moments(phi, log_variances, check_domain=False)
        log_gains += moments.log_chi + 2 * math.log(point.sigma_w)
        output_ratios = np.exp(compute_output_moments(phi, log_variances)[0])
        state_variances = point.sigma_w**2 * variances * output_ratios
        variances = state_variances + point.sigma_b**2 + input_variances
    return float(input_variances[np.abs(log_gains).argmin()])
