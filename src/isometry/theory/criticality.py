"""The construction of critical networks: a mean squared singular value of 1, and a chosen spread.

For a plain network, the spread selects a point on the activation's `critical_line`. For a residual
network it selects the branch scale. At a finite width, an outer search adjusts the spread of the
bulk until a typical sampled network, outliers included, has the requested spread.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize

from isometry.array_types import FloatArray
from isometry.errors import InvalidNetwork, NoCriticalPoint
from isometry.network.activation_function import ActivationFunction, ArrayFunction
from isometry.network.designs import mlp
from isometry.network.layers import Dense, Norm, Repeat
from isometry.network.limits import validate_scale
from isometry.network.network import Criticality, Network
from isometry.network.traversal import iterate_leaves
from isometry.theory.critical_line import (
    BIAS_FRACTION_ERROR,
    LOG_Q_GRID,
    CriticalLine,
    compute_critical_line,
    compute_variance_map_derivative,
    find_input_range,
    get_bias_fraction_tolerance,
    tabulate_feasible_line,
)
from isometry.theory.prediction import MAX_FINITE_WIDTH, compute_network_product, predict
from isometry.validation import validate_integer, validate_real

logger = logging.getLogger(__name__)

_DEFAULT_WIDTH = 512  # for a residual network that has an outlier and no width of its own
# The relative distance of the default spread from a limit that only q -> 0 attains.
_LIMIT_TOLERANCE = 1e-6
_MAX_SECANT_STEPS = 40
# At a finite width, each step of the search for a bracket multiplies the bulk's spread by a factor.
_BRACKET_FACTOR = 2.0
_MAX_BRACKET_STEPS = 16
_LOG_SPREAD_TOLERANCE = 1e-3  # well below the standard deviation between sampled networks


def critical(
    activation: str | ArrayFunction | ActivationFunction = "tanh",
    depth: int | None = None,
    *,
    spread: float | None = None,
    q_star: float | None = None,
    sigma_w: float | None = None,
    sigma_b: float | None = None,
    width: float | None = None,
    weights: str = "orthogonal",
    widths: Iterable[int] | None = None,
    biases: str = "gaussian",
    dropout: float = 0.0,
    norm: str | Norm | None = None,
    readout: bool = False,
    singular_values: Iterable[float] | None = None,
    residual: bool = False,
) -> Network:
    """Return an MLP whose Jacobian has a mean squared singular value of 1.

    The input variance puts the first layer at the fixed point of the variance map. Pass at most one
    of `spread`, `q_star`, `sigma_w` and `sigma_b`, because each determines the others. By default
    the network has the attainable spread that is nearest to 1.

    Args:
        activation: The name of a built-in activation, or an elementwise NumPy function.
        depth: The number of layers, if all have the same width.
        spread: The squared coefficient of variation of s^2.
        q_star: The variance of the preactivations at the fixed point.
        sigma_w: The weight scale. The entries of W have the variance sigma_w^2 / fan_in.
        sigma_b: The standard deviation of the biases.
        width: The input width at which a typical sampled network has the spread. The default is the
            spread of the infinite-width bulk, except for a residual network with an outlier above
            its bulk: that uses its own input width, or else 512. `math.inf` always means the bulk.
        weights: The law of the weights: "orthogonal", "gaussian", "uniform" or "rademacher".
        widths: The input width and the width of each layer, in place of `depth`.
        biases: The law of the biases: "gaussian", "uniform" or "rademacher".
        dropout: The dropout rate after each activation.
        norm: "layer", "rms" or a norm layer, which is applied before each activation.
        readout: Whether the last layer is only W x + b.
        singular_values: The singular values of each W up to a scale, between Haar rotations.
        residual: Whether each layer is the branch of a residual block. The branch scale is then
            chosen for `spread`, and the mean squared singular value is above 1.

    Returns:
        The `Network`. Its `criticality` attribute reports the spread and the stability.

    Raises:
        InvalidNetwork: An argument is invalid, or conflicts with another.
        InvalidInput: `width` is not an integer from 1 to 1,000,000, or `math.inf`.
        NoCriticalPoint: No such network exists. The message gives the attainable range.

    Example:
        >>> round(critical("tanh", depth=100).criticality.spread, 9)
        1.0
    """
    options = {"spread": spread, "q_star": q_star, "sigma_w": sigma_w, "sigma_b": sigma_b}
    targets = [name for name, value in options.items() if value is not None]
    if len(targets) > 1:
        raise InvalidNetwork(
            f"pass {targets[0]} or {targets[1]}, not both: each determines the other"
        )
    if spread is not None:
        spread = validate_real("spread", spread, 0.0, error=InvalidNetwork)
    if q_star is not None:
        q_star = validate_real("q_star", q_star, 1e-30, 1e20, InvalidNetwork)
    linear_options: dict[str, Any] = {
        "widths": list(widths) if isinstance(widths, Iterator) else widths,
        "weights": weights,
        "biases": biases,
        "readout": readout,
        "singular_values": singular_values,
    }
    build_mlp = partial(mlp, depth, activation, dropout=dropout, norm=norm, **linear_options)
    template = build_mlp()
    if residual and residual is not True:
        raise InvalidNetwork(
            f"residual must be True or False, got {residual!r}: critical chooses the branch scale"
        )
    if residual and targets not in ([], ["spread"]):
        raise InvalidNetwork(
            f"residual=True chooses the branch scale from spread, so it takes no {targets[0]}"
        )
    if sigma_w is not None or sigma_b is not None:
        [name] = targets
        sigma = validate_scale(name, options[name], 0.0)
        q_star = _solve_q_for_sigma(_list_dense_layers(template)[0][0], name, sigma, 1 - dropout)

    def build_for_bulk_spread(spread: float | None) -> Network:
        if residual:
            return _build_residual_network(build_mlp, template.depth, spread)
        linear_network = mlp(depth, "linear", **linear_options)
        model = _build_spread_model(template, linear_network, dropout, readout)
        return _build_plain_network(build_mlp, model, dropout, readout, spread, q_star)

    logger.info("Solving for a critical network of %d layers", template.depth)
    network = build_for_bulk_spread(spread)
    if width is None and residual and _has_high_outlier(network):
        width = network.input_width or _DEFAULT_WIDTH
    if width is None or width == math.inf:
        return network
    width = validate_integer("width", width, 1, MAX_FINITE_WIDTH)
    assert network.criticality is not None
    if spread is None and not residual:
        return _attach_finite_width_spread(network, width)
    target = spread or network.criticality.spread
    logger.info("Matching spread=%g at width=%d", target, width)
    return _attach_finite_width_spread(
        _match_finite_width_spread(build_for_bulk_spread, target, width), width
    )


def _list_dense_layers(network: Network) -> list[tuple[Dense, int]]:
    """Return each dense layer of `network` with its number of repeats."""
    leaves = iterate_leaves(network.layers)
    return [(layer, times) for layer, times in leaves if isinstance(layer, Dense)]


def _get_feasible_line(layer: Dense) -> CriticalLine:
    """Return the feasible critical line of `layer`, or raise `NoCriticalPoint` if it is empty."""
    line = tabulate_feasible_line(layer.activation, layer.biases)
    if not len(line.log_q):
        raise NoCriticalPoint(
            f"{layer.activation.name} has no critical point: every q_star requires a negative "
            "sigma_b^2. Use residual=True or another activation."
        )
    return line


def _solve_q_for_sigma(layer: Dense, name: str, sigma: float, keep_probability: float) -> float:
    """Return the smallest q at which the critical parameter `name` of `layer` equals `sigma`.

    Dropout scales the critical sigma_w^2 by `keep_probability`.
    """
    line = _get_feasible_line(layer)

    def compute_sigmas(points: CriticalLine) -> FloatArray:
        if name == "sigma_w":
            return np.sqrt(keep_probability * np.exp(points.log_weight_variance))
        fractions = np.where(points.bias_fraction > BIAS_FRACTION_ERROR, points.bias_fraction, 0.0)
        return np.sqrt(fractions * np.exp(points.log_q))

    def compute_error(log_q: float) -> float:
        point = compute_critical_line(layer.activation, log_q, layer.biases)
        return compute_sigmas(point).item() - sigma

    sigmas = compute_sigmas(line)
    errors = sigmas - sigma
    matches = np.flatnonzero(np.abs(errors) <= 1e-12 * sigma)
    if len(matches):
        return 1.0 if layer.activation.is_homogeneous else math.exp(line.log_q[matches[0]])
    crossings = np.flatnonzero(errors[1:] * errors[:-1] < 0)
    if not len(crossings):
        raise NoCriticalPoint(
            f"{layer.activation.name} has no critical point at {name}={sigma:g}: {name} can be "
            f"from {sigmas.min():.6g} to {sigmas.max():.6g}"
        )
    low, high = line.log_q[crossings[0] : crossings[0] + 2]
    return math.exp(optimize.brentq(compute_error, low, high, xtol=1e-14))


@dataclass(frozen=True)
class _SpreadModel:
    """A plain network's spread as an affine function of the spread of one layer's derivatives.

    Attributes:
        layer: The network's first layer, which has the activation, bias law and norm of all.
        depth: The network's depth.
        offset: The spread that the weights and the dropout masks contribute.
        coefficient: The number of activations, weighted by their widths and by dropout.
    """

    layer: Dense
    depth: int
    offset: float
    coefficient: float

    def compute_spread(self, points: CriticalLine) -> FloatArray:
        return self.offset + self.coefficient * points.spread

    def build_error(self, spread: float | None, explanation: str) -> NoCriticalPoint:
        """Return the error for an unattainable `spread`, with `explanation` ending its message."""
        return NoCriticalPoint(
            f"{self.layer.activation.name} at depth={self.depth} cannot have spread={spread:g}: "
            f"{explanation}"
        )


def _build_spread_model(
    template: Network, linear_network: Network, dropout: float, readout: bool
) -> _SpreadModel:
    """Return the spread model of `template`, whose dropout rate is `dropout`.

    `linear_network` has the same weights and no other layers. With `readout`, the last layer has no
    activation.
    """
    layers = _list_dense_layers(template)
    value_count = min(layers[-1][0].width or 1, template.input_width or 1)
    activated_layers = layers[:-1] if readout else layers
    count = sum(times * value_count / (layer.width or 1) for layer, times in activated_layers)
    keep_probability = 1 - dropout
    offset = compute_network_product(linear_network).spread + count * (1 / keep_probability - 1)
    return _SpreadModel(layers[0][0], template.depth, offset, count / keep_probability)


def _build_plain_network(
    build_mlp: Callable[..., Network],
    model: _SpreadModel,
    dropout: float,
    readout: bool,
    spread: float | None,
    q_star: float | None,
) -> Network:
    """Return the critical network without skip connections that has `spread` or `q_star`.

    `build_mlp` builds it from the solved variances, and `model` predicts its spread. `dropout` is
    the dropout rate, and `readout` is whether the last layer is linear.
    """
    layer = model.layer
    norm_factor = 1.0  # the variance before the norm divided by the variance after it
    if layer.norm is not None:  # the norm fixes q, and its input is given the variance 1
        if q_star is not None and not math.isclose(q_star, 1, rel_tol=1e-4):
            raise NoCriticalPoint(f"a network with a norm requires q_star=1, got q_star={q_star:g}")
        norm_factor = 1 + layer.norm.eps
        q_star = 1 / norm_factor
    elif q_star is None:
        is_scale_free = layer.activation.is_homogeneous
        q_star = 1.0 if is_scale_free else math.exp(_solve_log_q_for_spread(model, spread))
    point = compute_critical_line(layer.activation, math.log(q_star), layer.biases)
    actual_spread = model.compute_spread(point).item()
    bias_fraction = _validate_bias_fraction(layer, point)
    if spread is not None and not math.isclose(actual_spread, spread, rel_tol=1e-6, abs_tol=1e-14):
        raise model.build_error(spread, f"its spread is always {actual_spread:.6g}")

    weight_variance = (1 - dropout) * norm_factor * math.exp(point.log_weight_variance.item())
    variance = q_star * norm_factor
    sigma_w, sigma_b = math.sqrt(weight_variance), math.sqrt(bias_fraction * variance)
    input_variance = (1 - bias_fraction) * variance / weight_variance
    network = build_mlp(sigma_w=sigma_w, sigma_b=sigma_b, input_variance=input_variance)
    network = _rescale_to_unit_mean(replace(network, q_star=q_star), readout)
    layer = replace(layer, sigma_w=sigma_w, sigma_b=sigma_b)
    log_mean_square = math.log(input_variance)
    activation_count = model.depth - 1 if readout else model.depth
    criticality = Criticality(
        spread=actual_spread,
        slope=compute_variance_map_derivative(layer, log_mean_square),
        find_input_range=partial(
            find_input_range, layer, log_mean_square, activation_count, network.input_variance
        ),
    )
    return replace(network, criticality=criticality)


def _validate_bias_fraction(layer: Dense, point: CriticalLine) -> float:
    """Return sigma_b^2 / q at `point`, or raise `NoCriticalPoint` if it is negative.

    The activation of `layer` determines the tolerance.
    """
    fraction = point.bias_fraction.item()
    if not fraction >= -get_bias_fraction_tolerance(layer.activation):
        feasible_q = np.exp(_get_feasible_line(layer).log_q)
        raise NoCriticalPoint(
            f"{layer.activation.name} has no critical point at "
            f"q_star={math.exp(point.log_q.item()):g}, which requires a negative sigma_b^2: "
            f"q_star can be from {feasible_q[0]:.4g} to {feasible_q[-1]:.4g}"
        )
    return fraction if fraction > BIAS_FRACTION_ERROR / 100 else 0.0


def _solve_log_q_for_spread(model: _SpreadModel, spread: float | None) -> float:
    """Return the smallest ln q at which `model` predicts `spread`.

    If `spread` is None, the target is the attainable spread nearest to 1.
    """
    layer = model.layer
    line = _get_feasible_line(layer)
    spreads = model.compute_spread(line)
    if spread is None and not spreads.min() < 1 < spreads.max():
        index = int(np.argmin(np.abs(spreads - 1)))
        if math.isclose(spreads[index], spreads[0]) and line.log_q[0] == LOG_Q_GRID[0]:
            index = int(np.argmax(np.abs(spreads / spreads[0] - 1) > _LIMIT_TOLERANCE)) - 1
        return float(line.log_q[index])
    layer_spread = ((1.0 if spread is None else spread) - model.offset) / (model.coefficient or 1.0)
    errors = line.spread - layer_spread
    crossings = np.flatnonzero((errors[1:] * errors[:-1] <= 0) & (line.spread[1:] > 0))
    if not len(crossings) or layer_spread <= 0:
        is_open_below = line.spread[0] < 1e-12
        lower_bound = f"above {model.offset:.6g}" if is_open_below else f"from {spreads.min():.6g}"
        raise model.build_error(
            spread,
            f"the attainable range is {lower_bound} up to {spreads.max():.6g}. "
            "Omit spread to get the attainable value nearest to 1.",
        )

    def compute_log_error(log_q: float) -> float:
        point = compute_critical_line(layer.activation, log_q, layer.biases)
        return math.log((point.spread.item() + 1e-300) / layer_spread)

    low, high = line.log_q[crossings[0] : crossings[0] + 2]
    if abs(compute_log_error(low)) < 1e-12:
        return float(low)
    return float(optimize.brentq(compute_log_error, low, high + 1e-12, xtol=1e-12))


def _rescale_to_unit_mean(network: Network, readout: bool) -> Network:
    """Return `network` with its first layer rescaled so that E s^2 = 1.

    This cancels the gain of a wider output or of a readout. With `readout`, the last layer is first
    reset to sigma_w = 1 and sigma_b = 0.
    """
    if not readout and network.input_width is None:
        return network
    layers = list(network.layers)
    input_variance = network.input_variance
    if readout:
        assert isinstance(layers[-1], Dense)
        layers[-1] = replace(layers[-1], sigma_w=1.0, sigma_b=0.0)
    mean = math.exp(compute_network_product(replace(network, layers=tuple(layers))).log_scale)
    if abs(mean - 1) > 1e-6:
        if isinstance(first := layers[0], Repeat):
            layers[:1] = [*first.layers, Repeat(first.layers, first.times - 1)]
        assert isinstance(layers[0], Dense)
        layers[0] = replace(layers[0], sigma_w=(layers[0].sigma_w or 1.0) / math.sqrt(mean))
        input_variance *= mean
    return replace(network, layers=tuple(layers), input_variance=input_variance)


def _build_residual_network(
    build_mlp: Callable[..., Network], depth: int, spread: float | None
) -> Network:
    """Return the residual network whose branch scale gives its bulk this `spread`.

    `build_mlp` builds the network for a branch scale, and `depth` sets the initial estimate.
    """
    # The spread of a readout remains when the branches vanish.
    min_spread = compute_network_product(build_mlp(residual=1e-12)).spread
    if spread is None:
        spread = max(1.0, min_spread * (1 + 1e-3))
    if spread <= min_spread:
        raise NoCriticalPoint(
            f"this residual network requires a spread above {min_spread:.6g}, got spread={spread:g}"
        )
    target_excess = spread - min_spread

    def compute_log_error(log_scale: float) -> float:
        actual = compute_network_product(build_mlp(residual=math.exp(log_scale))).spread
        return math.log(max(actual - min_spread, 1e-300) / target_excess)

    # The spread grows about as the squared scale, so the secant method in logarithms is fast.
    log_scale = math.log(target_excess / (2 * depth)) / 2
    error = compute_log_error(log_scale)
    derivative = 2.0
    for _ in range(_MAX_SECANT_STEPS):
        if abs(error) < 1e-10:
            scale = math.exp(log_scale)
            actual_spread = min_spread + target_excess * math.exp(error)
            criticality = Criticality(spread=actual_spread, branch_scale=scale)
            return replace(build_mlp(residual=scale), criticality=criticality)
        step = min(max(-error / derivative, -2.0), 2.0, 14.0 - log_scale)
        if not step:
            break
        log_scale += step
        previous_error, error = error, compute_log_error(log_scale)
        derivative = max((error - previous_error) / step, 0.01)
    raise NoCriticalPoint(
        f"no branch scale gives this residual network spread={spread:g}: a scale of "
        f"{math.exp(log_scale):.3g} gives {min_spread + target_excess * math.exp(error):.6g}"
    )


def _has_high_outlier(network: Network) -> bool:
    spectrum = predict(network)
    return bool((2 * spectrum.outliers > spectrum.log_mean).any())


def _match_finite_width_spread(
    build_for_bulk_spread: Callable[[float], Network], spread: float, width: int
) -> Network:
    """Return the network whose typical sample at `width`, outliers included, has this `spread`.

    The search is over the argument of `build_for_bulk_spread`, which is the spread of the bulk.
    """

    def compute_log_error(log_bulk_spread: float) -> float:
        network = build_for_bulk_spread(math.exp(log_bulk_spread))
        return math.log(max(predict(network, width).spread, 1e-300) / spread)

    log_bulk_spread = math.log(spread)
    smallest_error = error = compute_log_error(log_bulk_spread)
    step = -math.copysign(math.log(_BRACKET_FACTOR), error)
    for _ in range(_MAX_BRACKET_STEPS):
        if abs(error) <= _LOG_SPREAD_TOLERANCE:
            return build_for_bulk_spread(math.exp(log_bulk_spread))
        try:
            next_error = compute_log_error(log_bulk_spread + step)
        except NoCriticalPoint:  # the bulk cannot have that spread, so approach its bound
            step /= _BRACKET_FACTOR
            continue
        if next_error * error <= 0:
            bracket = (log_bulk_spread, log_bulk_spread + step)
            root = optimize.brentq(compute_log_error, *bracket, xtol=_LOG_SPREAD_TOLERANCE)
            return build_for_bulk_spread(math.exp(root))
        log_bulk_spread += step
        error = next_error
        smallest_error = min(smallest_error, error, key=abs)
    raise NoCriticalPoint(
        f"this network cannot have spread={spread:g} at width={width}: the nearest attainable "
        f"spread is about {spread * math.exp(smallest_error):.3g}. Pass that, or another width."
    )


def _attach_finite_width_spread(network: Network, width: int) -> Network:
    """Return `network` with its typical spread at `width` in its `criticality`."""
    assert network.criticality is not None
    criticality = replace(network.criticality, spread=predict(network, width).spread, width=width)
    return replace(network, criticality=criticality)
