"""The rule of `Attention`, whose attention weights A are the softmax of normal logits S.

For an input with the Gram matrix U, the logits have Cov(S_ij, S_kl) = b^2 U_ik U_jl, and the output
has the Gram matrix E[A U A^T] (Hron et al., 2020). That is the output of uniform attention, plus
the variance among the keys times the overlap of two rows' deviations from uniform. A tangent passes
through the values in the same way. It also perturbs the queries and the keys, which contributes the
derivative of that overlap.
"""

import math
from typing import NamedTuple

import numpy as np

from isometry.array_types import FloatArray
from isometry.network.layers import Attention, Dense
from isometry.network.network import Network
from isometry.theory.activation_moments import ActivationMoments, Step
from isometry.theory.covariance.attention_mask import (
    AttentionMask,
    compute_rotary_factors,
    get_attention_mask,
)
from isometry.theory.covariance.groups import (
    Gram,
    PositionGroups,
    build_causal_groups,
    build_outer_gram,
    compute_within_group_variance,
    to_correlations,
)
from isometry.theory.covariance.linear_maps import IDENTITY, LinearMap
from isometry.theory.covariance.softmax import SoftmaxMoments, compute_softmax_moments
from isometry.theory.covariance.stages import UnitwiseStage, WeightStage
from isometry.theory.jacobian_factors import DiagonalFactor
from isometry.theory.rules.base import LayerContext, LayerRule, register_rule

_MIN_GAIN = 1e-12  # a floor, because uniform attention has zero gain on differences between tokens
_MAX_LOG_MEAN_SQUARE = 100.0  # attention is one-hot long before this


@register_rule(Attention)
class AttentionRule(LayerRule[Attention]):
    """The rule for multi-head self-attention. Its moments always have a Gram matrix."""

    def build_step(self, layer: Attention, context: LayerContext) -> Step:
        groups = context.get_groups()
        mask = get_attention_mask(groups, layer.causal)
        head_size = layer.compute_head_size(context.width)
        rotary = compute_rotary_factors(groups, layer.rotary, head_size) if layer.rotary else 1.0
        log_gain = 2 * math.log(layer.sigma_v * layer.sigma_o)

        def propagate_moments(moments: ActivationMoments, count: float) -> ActivationMoments:
            gram = moments.get_gram()
            input_scale: Gram | float = math.exp(min(moments.log_mean_square, _MAX_LOG_MEAN_SQUARE))
            if layer.qk_norm:
                input_scale = build_outer_gram(gram[-1] ** -0.5)
            maps = _build_gram_maps(
                mask, gram, IDENTITY * (layer.logit_scale * rotary * input_scale)
            )
            _record_factors(layer, context, maps, log_gain)
            if context.intermediates:
                entropies = np.where(mask.key_counts > 1, maps.softmax.entropy, 0.0)
                context.intermediates.entropies.append(float(groups.fractions @ entropies))
            context.record_preactivation(moments)
            return context.build_moments(maps.value_map(gram), moments.log_mean_square + log_gain)

        return propagate_moments

    def partition_positions(self, layer: Attention, network: Network) -> PositionGroups | None:
        return build_causal_groups(network.position_count) if layer.causal else None

    def has_dense_equivalent(self, layer: Attention) -> bool:
        return False


class _GramMaps(NamedTuple):
    """The Gram maps of a tangent through the values and through the logits, and the softmax."""

    value_map: LinearMap
    logit_map: LinearMap
    softmax: SoftmaxMoments


def _build_gram_maps(mask: AttentionMask, gram: Gram, query_map: LinearMap) -> _GramMaps:
    """Return the Gram maps of attention under `mask`, at the input `gram`.

    `query_map` maps `gram` to the Gram matrix of the queries and the keys.
    """
    queries = query_map(gram)
    softmax = compute_softmax_moments(mask.key_counts, queries[-1] * mask.variance_map(queries))
    pair_softmax = SoftmaxMoments(*(column[mask.earlier_groups] for column in softmax))
    overlap, overlap_derivative = (
        mask.shared_fractions * term
        for term in pair_softmax.compute_overlap(to_correlations(queries))
    )
    # The drift term is known to first order, so it is damped as the softmax saturates.
    first_order = pair_softmax.variance * (1 - 1 / pair_softmax.key_count)
    damping = np.minimum(1.0, np.expm1(pair_softmax.log_concentration) / first_order)
    query_drift_map = mask.build_drift_map(queries)
    drift_variance = queries[-1] * np.sqrt(np.abs(query_drift_map(queries)[-1]))  # of the logits
    damping /= np.sqrt(1 + build_outer_gram(drift_variance))
    query_drift_map *= damping

    variance_map = mask.shared_variance_map
    value_map = mask.mean_map + (variance_map * overlap + query_drift_map * queries)
    sensitivity = overlap_derivative * variance_map(gram)
    through_queries = IDENTITY * (sensitivity * variance_map(queries) + query_drift_map(gram))
    through_keys = (variance_map * sensitivity + mask.build_drift_map(gram) * damping) * queries
    return _GramMaps(value_map, (through_queries + through_keys) @ query_map, softmax)


def _record_factors(
    layer: Attention, context: LayerContext, maps: _GramMaps, log_gain: float
) -> None:
    """Record the stages of `layer`, and the free factors that approximate a typical position.

    Both are built from the Gram `maps` and stored in `context`. `log_gain` is ln of the squared
    gain of the value and output weights.
    """
    groups, factors, width = context.get_groups(), context.factors, context.width
    value_width = layer.compute_value_width(width)
    is_haar = layer.weights == "orthogonal"
    # A query moves its output in only as many directions as it has significant keys. This is the
    # factor by which that concentrates the gain of the path through the logits.
    concentration = 1 + layer.compute_head_size(width) * maps.softmax.inverse_participation / 2
    concentration_per_value = concentration * value_width / width  # heads do not share queries

    def compute_excess_variance(tangent: Gram) -> FloatArray:
        return maps.logit_map(tangent)[-1] ** 2 * concentration_per_value

    tangent_map = maps.value_map + maps.logit_map
    factors.stages += [
        WeightStage(width, value_width, 0.0, is_haar),
        UnitwiseStage(value_width, tangent_map, excess_variance=compute_excess_variance),
        WeightStage(value_width, width, log_gain, is_haar),
    ]
    value_gain, logit_gain = (
        compute_within_group_variance(gram_map(groups.build_identity_gram())).clip(_MIN_GAIN)
        for gram_map in (maps.value_map, maps.logit_map)
    )
    squares = np.r_[value_gain, value_gain + logit_gain * concentration]
    masses = np.r_[1 - 1 / concentration, 1 / concentration] * np.tile(groups.fractions, 2)
    factors.diagonals.append(DiagonalFactor(squares, masses, width))
    factors.log_gains.append(log_gain)
    factors.weights[Dense(weights=layer.weights), width, width][0] += 2
    factors.weights[Dense(weights="gaussian"), width, width][0] += 1
