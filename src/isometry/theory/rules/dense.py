"""The rule of `Dense`: weights, a bias, an optional norm, and an activation.

The Jacobian is D W, where D is the diagonal matrix of the activation's derivatives. At infinite
width the two factors are free (Pastur, 2022), and the law of D depends only on the preactivation's
variance and on the law of the bias.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from isometry.array_types import FloatArray
from isometry.laws.quadrature import compute_panel_rule
from isometry.network.activation_function import ActivationFunction
from isometry.network.layers import BatchNorm, Dense, Norm
from isometry.theory.activation_moments import (
    ActivationMoments,
    Step,
    add_in_log_space,
    build_activation_map,
    build_preactivation_map,
    clip_log_variance,
    compute_log,
    compute_output_distance,
    integrate_activation,
)
from isometry.theory.covariance.activation_kernel import ActivationKernel
from isometry.theory.covariance.groups import Gram
from isometry.theory.covariance.linear_maps import IDENTITY
from isometry.theory.covariance.stages import UnitwiseStage, WeightStage
from isometry.theory.dropout_masks import build_dense_mask_map, compose_mask_maps
from isometry.theory.finite_width.parts import (
    NORMAL_MASSES,
    NORMAL_NODES,
    DiagonalPart,
    Part,
    WeightPart,
    build_diagonal_part,
)
from isometry.theory.jacobian_factors import DerivativeKey, ZeroJacobian
from isometry.theory.preactivation import NO_BIAS, Bias, compute_derivative_moments
from isometry.theory.rules.base import (
    LayerContext,
    LayerRule,
    MeanDependence,
    get_rule,
    register_rule,
)
from isometry.theory.rules.batch_norm import normalize_batch
from isometry.theory.rules.norm import build_norm_part, normalize_positions

# The quadrature rule of a finite-width part. Its tails end at a mass of 1e-6, which usual widths
# do not sample, so a singular value that lies beyond them is an outlier.
_PART_Z_SCORES = np.linspace(-4.9, 4.9, 15)
_PART_BREAKPOINTS = np.array([0.7, 1.5, 3.0, 6.0])  # between these, every activation is smooth
_PART_ORDER = 4
_MAX_SINGULAR_VALUE_NODES = 16  # that represent the `singular_values` of a weight matrix
# In a part, ln phi'^2 is exact down to the first distance below its maximum. Below that only the
# order matters, so the distances are compressed to at most the second, and cannot underflow.
_EXACT_LOG_RANGE = 60.0
_MAX_LOG_RANGE = 500.0


@register_rule(Dense)
class DenseRule[L: Dense](LayerRule[L]):
    """The rule for activation(norm(W x + b)), and the base class for other `Dense` types."""

    ends_with_diagonal = True

    def build_step(self, layer: L, context: LayerContext) -> Step:
        if not context.groups:
            return _build_vector_step(layer, context)
        return lambda moments, count: apply_activation(
            layer, apply_weights(layer, moments, context), context
        )

    def build_parts(
        self, layer: L, context: LayerContext, moments: ActivationMoments
    ) -> Iterator[Part]:
        fan_in, fan_out = context.width, layer.width or context.width
        log_gain = math.log(layer.compute_weight_variance(fan_in, fan_out))
        log_variance = log_gain + moments.log_mean_square
        log_total = add_in_log_space(log_variance, 2 * compute_log(layer.sigma_b))
        mean = moments.normalized_mean
        if layer.singular_values is not None:  # W is a diagonal between two rotations
            rank = min(fan_in, fan_out)
            yield WeightPart(fan_in, rank, True, 0.0, 1.0, mean)
            yield _build_singular_value_part(layer.singular_values, rank)
            fan_in, mean = rank, 0.0
        is_haar = layer.weights == "orthogonal"
        signal_fraction = math.exp(log_variance - log_total)
        weight_part = WeightPart(fan_in, fan_out, is_haar, log_gain, signal_fraction, mean)
        yield weight_part
        if isinstance(layer.norm, Norm):
            yield build_norm_part(layer.norm, fan_out, ActivationMoments(log_total))
        compute_preactivation = build_preactivation_map(layer, fan_in, fan_out)
        log_variance, bias, _ = compute_preactivation(moments.log_mean_square)
        inputs, masses = _build_part_rule(layer.activation, clip_log_variance(log_variance), bias)
        derivatives, log_max_square = _compute_relative_derivatives(layer.activation, inputs)
        outputs = layer.activation.function(inputs)
        part = build_diagonal_part(
            fan_out, masses, inputs, derivatives, outputs, context.keep_probability
        )
        yield replace(
            part,
            log_gain=part.log_gain + log_max_square,
            scaled_log_variance=0.0 if layer.norm else weight_part.scaled_log_variance,
        )

    def depends_on_input(self, layer: L) -> bool:
        return not layer.activation.is_homogeneous or layer.norm is not None

    def get_mean_dependence(self, layer: L) -> MeanDependence:
        return MeanDependence.IGNORES

    def count_removed_directions(self, layer: L) -> int:
        return get_rule(layer.norm).count_removed_directions(layer.norm) if layer.norm else 0

    def has_dense_equivalent(self, layer: L) -> bool:
        return layer.norm is None or get_rule(layer.norm).has_dense_equivalent(layer.norm)


def _build_vector_step(layer: Dense, context: LayerContext) -> Step:
    """Return the step of `layer` for moments without a Gram matrix.

    The step records its factors in `context`.
    """
    activation, factors = layer.activation, context.factors
    fan_in, fan_out = context.width, layer.width or context.width
    compute_preactivation = build_preactivation_map(layer, fan_in, fan_out)
    weight_count = factors.weights[layer, fan_in, fan_out]
    # The step is the inner loop, so the lookups for the usual Gaussian bias are done once.
    compute_gaussian_output = build_activation_map(activation)
    gaussian_key = DerivativeKey(activation, NO_BIAS, context.keep_probability, fan_out)
    gaussian_records = factors.derivatives[gaussian_key]

    def propagate_moments(moments: ActivationMoments, count: float) -> ActivationMoments:
        log_variance, bias, log_norm_gain = compute_preactivation(moments.log_mean_square)
        if count:
            records = gaussian_records
            if bias is not NO_BIAS:
                key = DerivativeKey(activation, bias, context.keep_probability, fan_out)
                records = factors.derivatives[key]
            records += (log_variance, count)
            weight_count[0] += count
            if log_norm_gain:
                factors.log_gains.append(count * log_norm_gain)
        if bias is NO_BIAS:
            output = compute_gaussian_output(log_variance)
        elif layer.norm:
            output = integrate_activation(activation, bias, log_variance)
        else:
            output = build_activation_map(activation, bias)(log_variance)
        if moments.distance is None and moments.mask_map is None and context.intermediates is None:
            return output

        distance, mask_map = moments.distance, moments.mask_map
        log_total = add_in_log_space(log_variance, 2 * compute_log(bias.sigma))
        if distance is None:
            context.record_preactivation(ActivationMoments(log_total))
        else:
            log_ratio = moments.log_mean_square + log_norm_gain - log_variance
            distance *= layer.compute_weight_variance(fan_in, fan_out) * math.exp(log_ratio)
            total_distance = distance * math.exp(log_variance - log_total)
            context.record_preactivation(ActivationMoments(log_total, 0.0, total_distance))
            distance = compute_output_distance(activation, log_variance, bias, distance)
        if mask_map is not None:
            clipped = clip_log_variance(log_variance)
            spread = compute_derivative_moments(activation, clipped, bias).spread_with_zeros.item()
            mask_map = compose_mask_maps(mask_map, build_dense_mask_map(spread))
        return ActivationMoments(output.log_mean_square, output.normalized_mean, distance, mask_map)

    return propagate_moments


def apply_weights(
    layer: Dense,
    moments: ActivationMoments,
    context: LayerContext,
    gram_map: Callable[[Gram], Gram] = IDENTITY,
) -> ActivationMoments:
    """Return the moments of W x + b over positions that share W and b, and record W in `context`.

    W and b belong to `layer`, and x has `moments`. `gram_map` is the average over the kernel of a
    convolution.
    """
    fan_in, fan_out = context.width, layer.width or context.width
    log_gain = math.log(layer.compute_weight_variance(fan_in, fan_out))
    is_haar = layer.weights == "orthogonal"
    context.factors.weights[layer, fan_in, fan_out][0] += 1
    context.factors.stages.append(WeightStage(fan_in, fan_out, log_gain, is_haar, gram_map))
    log_variance = moments.log_mean_square + log_gain
    log_total = add_in_log_space(log_variance, 2 * compute_log(layer.sigma_b))
    signal_fraction = math.exp(log_variance - log_total)
    gram = signal_fraction * gram_map(moments.get_gram()) + (1 - signal_fraction)
    return context.build_moments(gram, log_total)


def apply_activation(
    layer: Dense, moments: ActivationMoments, context: LayerContext
) -> ActivationMoments:
    """Return `moments` over positions after the norm and the activation of `layer`.

    The factors of both are recorded in `context`.
    """
    width = layer.width or context.width
    fractions = context.get_groups().fractions
    batch_norm = None
    if isinstance(layer.norm, Norm):
        moments = normalize_positions(layer.norm, moments, context)
    elif isinstance(layer.norm, BatchNorm):
        batch_norm = normalize_batch(layer.norm, moments, replace(context, width=width))
        moments = batch_norm.moments
    context.record_preactivation(moments)
    gram = moments.get_gram()
    mean_log_variance = moments.log_mean_square + float(fractions @ np.log(gram[-1].clip(1e-300)))
    key = DerivativeKey(layer.activation, NO_BIAS, context.keep_probability, width)
    context.factors.derivatives[key] += (mean_log_variance, 1.0)
    if layer.activation.name == "linear" and not batch_norm:  # half of a transformer's layers
        return moments

    excess_kurtosis = batch_norm.excess_kurtosis if batch_norm else 0.0
    kernel = ActivationKernel(layer.activation, moments.log_mean_square, gram, excess_kurtosis)
    gram_map = IDENTITY * kernel.compute_gram(kernel.derivatives, may_jump=True)
    spread = kernel.compute_spread(kernel.derivatives**2)
    log_gain = 0.0
    if batch_norm:
        image = kernel.compute_gram(kernel.derivatives * kernel.z_scores * np.sqrt(gram[-1:].T))
        gram_map = batch_norm.build_tangent_map(gram_map, image)
        spread += (1 + spread) * batch_norm.spread
        log_gain = batch_norm.log_gain
    context.factors.stages.append(UnitwiseStage(width, gram_map, log_gain, spread))
    output_gram = kernel.compute_gram(kernel.outputs)
    means = kernel.compute_mean(kernel.outputs) / np.sqrt(output_gram[-1].clip(1e-300))
    return context.build_moments(output_gram, kernel.log_extrapolation, float(fractions @ means))


def _build_singular_value_part(singular_values: tuple[float, ...], rank: int) -> DiagonalPart:
    """Return the diagonal of `singular_values`, averaged over a few bins of equal size.

    `rank` is the size of the diagonal.
    """
    bin_count = min(len(singular_values), _MAX_SINGULAR_VALUE_NODES)
    bins = np.array_split(np.array(singular_values), bin_count)
    squares = np.array([np.mean(values**2) for values in bins])
    derivatives = np.repeat(np.sqrt(squares / squares.mean()), len(NORMAL_NODES))
    inputs = np.tile(NORMAL_NODES, bin_count)
    masses = np.tile(NORMAL_MASSES, bin_count) / bin_count
    part = build_diagonal_part(rank, masses, inputs, derivatives, derivatives * inputs)
    return replace(part, is_random=False)


def _build_part_rule(
    activation: ActivationFunction, log_variance: float, bias: Bias
) -> tuple[FloatArray, FloatArray]:
    """Return a few preactivation nodes and masses for `log_variance` and `bias`.

    They are symmetric about 0 and split at the kinks of `activation`.
    """
    std = max(math.exp(log_variance / 2), 1e-9 * bias.sigma)
    density_points = np.abs(bias.half_width + std * _PART_Z_SCORES)
    largest = density_points.max()
    extra_points = () if activation.is_homogeneous else _PART_BREAKPOINTS
    activation_points = np.abs(np.r_[0.0, activation.kinks, extra_points])
    # Rounding merges the points that the absolute value maps to the same number.
    density_points = density_points.round(15 - int(math.log10(largest) + 2))
    breakpoints = np.unique(np.r_[density_points, activation_points[activation_points < largest]])
    nodes, weights = compute_panel_rule(breakpoints, _PART_ORDER)
    masses = weights * bias.compute_density(nodes, std)
    is_significant = masses > 1e-12 * masses.max()
    nodes, masses = nodes[is_significant], masses[is_significant]
    return np.r_[nodes, -nodes], np.r_[masses, masses] / (2 * masses.sum())


def _compute_relative_derivatives(
    activation: ActivationFunction, inputs: FloatArray
) -> tuple[FloatArray, float]:
    """Return phi' at `inputs` divided by the largest |phi'|, and ln of the largest phi'^2.

    Here phi is `activation`.
    """
    log_squares = activation.log_squared_derivative(inputs)
    log_max = float(log_squares.max())
    if log_max == -math.inf:
        raise ZeroJacobian(
            f"the Jacobian is zero: every unit of a {activation.name} layer has a zero derivative"
        )
    distances = log_max - log_squares
    compressed = _EXACT_LOG_RANGE * (1 + np.log(np.maximum(distances / _EXACT_LOG_RANGE, 1.0)))
    distances = np.minimum(distances, compressed).clip(0, _MAX_LOG_RANGE)
    distances = np.where(log_squares > -math.inf, distances, math.inf)
    signs = np.where(activation.is_decreasing(inputs), -1.0, 1.0)
    return signs * np.exp(-distances / 2), log_max
