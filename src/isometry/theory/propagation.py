"""Signal propagation: the activation, correlation and gradient statistics after each layer.

The recursions are those of Poole et al. (2016) and Schoenholz et al. (2017). The ln mean and the
spread of s^2 are additive over free factors, so their running sums describe each partial Jacobian.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isometry.array_types import FloatArray
from isometry.errors import InvalidInput
from isometry.free.factors import Product
from isometry.network.layers import Layer
from isometry.network.network import Network, validate_network
from isometry.network.traversal import compute_output_width, iterate_unrolled
from isometry.theory.activation_moments import ActivationMoments
from isometry.theory.covariance.stages import compute_jacobian_moments
from isometry.theory.dropout_masks import IDENTITY_MASK_MAP, compute_excess_spread
from isometry.theory.iteration import has_converged
from isometry.theory.jacobian_factors import FactorAccumulator, assemble_product
from isometry.theory.rules.base import Intermediates, get_rule
from isometry.theory.traversal import (
    build_step,
    compute_input_moments,
    has_exposed_mask,
    partition_positions,
)
from isometry.validation import validate_real

logger = logging.getLogger(__name__)

MAX_PROPAGATED_DEPTH = 100_000  # the result has one row for each layer
_DISTANCE_TOLERANCE = 1e-15  # a distance that changes by less has reached its fixed point


@dataclass(frozen=True, kw_only=True, eq=False)
class Propagation:
    """The statistics of a network, with one array entry for each layer.

    A layer here is a layer with weights or a residual block, together with the dropouts and the
    norms that follow it.

    Attributes:
        log_q: ln of the mean square at the input of the layer's first activation or attention.
        log_power: ln of the mean square of the layer's output.
        chi: The layer's own mean squared gain.
        log_mean: ln E s^2 for the Jacobian from the network's input to the layer's output.
        spread: The squared coefficient of variation of s^2 for that Jacobian. With tokens, pixels
            or a batch, all but the last entry are NaN.
        correlation: The correlation of two inputs after the layer. With tokens, pixels or a batch,
            it is the mean cosine similarity of two positions.
        entropy: The entropy of the layer's attention weights in nats, or NaN without attention.
        log_gradient: ln of the mean square of the gradient at the layer's input, for a gradient
            with a mean square of 1 at the network's output.

    Example:
        >>> from isometry import mlp, propagate
        >>> propagate(mlp(3, "relu", sigma_w=2.0), None).q.round(6).tolist()
        [4.0, 8.0, 16.0]
    """

    log_q: FloatArray
    log_power: FloatArray
    chi: FloatArray
    log_mean: FloatArray
    spread: FloatArray
    correlation: FloatArray
    entropy: FloatArray
    log_gradient: FloatArray

    @property
    def q(self) -> FloatArray:
        """The mean square of each layer's preactivations, exp(`log_q`)."""
        with np.errstate(over="ignore"):
            return np.exp(self.log_q)

    @property
    def similarity(self) -> FloatArray:
        """The mean cosine similarity of two positions after each layer, equal to `correlation`."""
        return self.correlation


class _Row(NamedTuple):
    """One layer's statistics. `log_mean` and `spread` are over the eigenvalues of J^T J."""

    log_q: float
    log_mean_square: float
    log_mean: float
    spread: float
    correlation: float
    entropy: float
    width: int


def propagate(network: Network, correlation: float | None = 0.5) -> Propagation:
    """Return the infinite-width signal and gradient statistics after each layer of `network`.

    Args:
        network: The architecture and its initialization, with at most 100,000 layers.
        correlation: The correlation of two inputs, from -1 to 1. None skips the second input, which
            takes most of the time. A network with tokens, pixels or a batch uses its own
            `input_similarity` instead.

    Returns:
        A `Propagation` with one entry for each layer with weights and each residual block.

    Raises:
        InvalidNetwork: `network` is not a `Network`.
        InvalidInput: `network` is too deep, or `correlation` is out of range.
        NotResolved: A layer's Jacobian is zero, an activation is saturated past the supported
            variance, or the derivative of a custom activation is not resolved over its inputs.

    Example:
        >>> from isometry import mlp
        >>> propagate(mlp(2, "relu", sigma_w=2**0.5), 0.0).correlation.round(3).tolist()
        [0.318, 0.494]
    """
    validate_network(network)
    if network.depth > MAX_PROPAGATED_DEPTH:
        raise InvalidInput(
            f"propagate supports a depth of at most {MAX_PROPAGATED_DEPTH:,}, got {network.depth:,}"
        )
    distance = None if correlation is None else 1 - validate_real("correlation", correlation, -1, 1)
    logger.info("Propagating through %d layers", network.depth)
    log_gradients = None
    if network.has_positions:
        rows, log_gradients = _propagate_positions(network)
    else:
        rows = list(_propagate_vector(network, distance))
    log_q, log_mean_square, log_mean, spread, correlations, entropy, widths = np.array(rows).T
    input_width = network.input_width or 1
    value_fractions = np.minimum(1.0, widths / input_width)
    # ln of the mean square of a tangent's entries, at the input and after each layer.
    log_tangents = np.r_[0.0, log_mean - np.log(widths / input_width)]
    if log_gradients is None:
        log_gradients = log_tangents[-1] - log_tangents[:-1]
    with np.errstate(invalid="ignore"):
        chi = np.exp(np.minimum(np.diff(log_tangents), 700.0))
    return Propagation(
        log_q=log_q,
        log_power=log_mean_square,
        chi=chi,
        log_mean=log_mean - np.log(value_fractions),
        spread=(value_fractions * spread + (value_fractions - 1)).clip(0),
        correlation=correlations,
        entropy=entropy,
        log_gradient=log_gradients + np.log(widths[-1] / np.r_[input_width, widths[:-1]]),
    )


def group_layers(layers: Sequence[Layer]) -> Iterator[list[Layer]]:
    """Yield the unrolled `layers` in groups, one for each entry of a `Propagation`."""
    group: list[Layer] = []
    has_weights = False
    for layer in iterate_unrolled(layers):
        if get_rule(layer).has_own_row(layer):
            if has_weights:
                yield group
                group = []
            has_weights = True
        group.append(layer)
    yield group


class LayerEvaluation(NamedTuple):
    """The `output` moments of some layers, their first `preactivation`, and the law of J^T J."""

    output: ActivationMoments
    preactivation: ActivationMoments
    product: Product


def evaluate_layers(
    layers: Sequence[Layer], width: int, moments: ActivationMoments
) -> LayerEvaluation:
    """Return the evaluation of `layers` on an input with this `width` and these `moments`."""
    factors, intermediates = FactorAccumulator(), Intermediates()
    output = build_step(layers, width, factors, intermediates=intermediates)(moments, 1.0)
    return LayerEvaluation(
        output, intermediates.preactivations[0], assemble_product(factors, width)
    )


def _propagate_vector(network: Network, distance: float | None) -> Iterator[_Row]:
    """Yield the rows of a `network` without positions, for two inputs at `distance`.

    While a group repeats, quantities that have reached their fixed points are not recomputed.
    """
    width = input_width = network.input_width or 1
    is_pinned = network.q_star is not None
    mask_map = IDENTITY_MASK_MAP if has_exposed_mask(network.layers) else None
    moments = compute_input_moments(network)
    previous = None
    are_moments_fixed = is_distance_fixed = False
    log_mean = spread = 0.0
    for group in group_layers(network.layers):
        is_repeated = previous == (group, width)
        if not (is_repeated and are_moments_fixed):
            evaluation = evaluate_layers(group, width, moments)
            are_moments_fixed = has_converged(moments, evaluation.output, is_pinned)
        is_fixed = is_repeated and are_moments_fixed and is_distance_fixed
        input_distance = None if is_fixed else distance
        if input_distance is not None or mask_map is not None:
            step = build_step(group, width)
            output = step(moments._replace(distance=input_distance, mask_map=mask_map), 0.0)
            mask_map = output.mask_map
            if output.distance is not None and distance is not None:
                is_distance_fixed = abs(output.distance - distance) < _DISTANCE_TOLERANCE
                distance = output.distance
        moments = evaluation.output
        log_mean += evaluation.product.log_scale
        spread += evaluation.product.spread * input_width / width
        previous = (group, width)
        width = compute_output_width(group, width)
        yield _Row(
            evaluation.preactivation.log_mean_square,
            moments.log_mean_square,
            log_mean,
            spread + compute_excess_spread(mask_map, input_width),
            math.nan if distance is None else 1 - distance,
            math.nan,
            width,
        )


def _propagate_positions(network: Network) -> tuple[list[_Row], FloatArray]:
    """Return the rows of `network`, and ln of the gradient's gain back to each row's input."""
    width = input_width = network.input_width or 1
    groups = partition_positions(network)
    factors = FactorAccumulator()
    moments = compute_input_moments(network, groups)
    rows = []
    cut_indices = [0]
    for group in group_layers(network.layers):
        intermediates = Intermediates()
        step = build_step(group, width, factors, groups=groups, intermediates=intermediates)
        moments = step(moments, 1.0)
        width = compute_output_width(group, width)
        cut_indices.append(len(factors.stages))
        rows.append(
            _Row(
                log_q=intermediates.preactivations[0].log_mean_square,
                log_mean_square=moments.log_mean_square,
                log_mean=math.nan,
                spread=math.nan,
                correlation=groups.compute_similarity(moments.get_gram()),
                entropy=next(iter(intermediates.entropies), math.nan),
                width=width,
            )
        )
    jacobian = compute_jacobian_moments(groups, factors.stages, input_width)
    cuts = [jacobian.cuts[index] for index in cut_indices]
    rows = [
        row._replace(log_mean=cut.tangent.log_scale + math.log(row.width / input_width))
        for row, cut in zip(rows, cuts[1:], strict=True)
    ]
    if not has_exposed_mask(network.layers):
        rows[-1] = rows[-1]._replace(spread=jacobian.spread)
    log_gradients = np.array([cut.gradient.log_scale for cut in cuts])
    return rows, log_gradients[:-1] - log_gradients[-1]
