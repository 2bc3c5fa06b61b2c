"""The rule of `LayerNorm` and `RMSNorm`, which at infinite width only rescale each position."""

import math
from collections.abc import Iterable

import numpy as np

from isometry.network.layers import LayerNorm, Norm, RMSNorm
from isometry.theory.activation_moments import (
    ActivationMoments,
    Step,
    add_in_log_space,
    compute_log,
)
from isometry.theory.covariance.groups import build_outer_gram
from isometry.theory.covariance.linear_maps import IDENTITY
from isometry.theory.covariance.stages import UnitwiseStage
from isometry.theory.finite_width.parts import NormPart, Part
from isometry.theory.rules.base import LayerContext, LayerRule, MeanDependence, register_rule


@register_rule(LayerNorm, RMSNorm)
class NormRule(LayerRule[Norm]):
    """The rule for a norm, whose Jacobian is a scalar times a projection of corank 1 or 2."""

    is_diagonal = True

    def build_step(self, layer: Norm, context: LayerContext) -> Step:
        if context.groups:
            return lambda moments, count: normalize_positions(layer, moments, context)
        log_gains = context.factors.log_gains

        def propagate_moments(moments: ActivationMoments, count: float) -> ActivationMoments:
            output, log_gain = _normalize_moments(layer, moments)
            if count:
                log_gains.append(count * log_gain)
            return output

        return propagate_moments

    def build_parts(
        self, layer: Norm, context: LayerContext, moments: ActivationMoments
    ) -> Iterable[Part]:
        return [build_norm_part(layer, context.width, moments)]

    def get_mean_dependence(self, layer: Norm) -> MeanDependence:
        return MeanDependence.READS if isinstance(layer, LayerNorm) else MeanDependence.FORWARDS

    def count_removed_directions(self, layer: Norm) -> int:
        return 2 if isinstance(layer, LayerNorm) else 1


def _compute_variance_fraction(moments: ActivationMoments) -> float:
    """Return the variance of the entries divided by their mean square, from `moments`."""
    return max(1 - moments.normalized_mean**2, 1e-16)


def _normalize_moments(layer: Norm, moments: ActivationMoments) -> tuple[ActivationMoments, float]:
    """Return `moments` after `layer`, and ln of the squared gain of `layer`."""
    log_mean_square, mean, distance, mask_map, _ = moments
    if isinstance(layer, LayerNorm):
        variance_fraction = _compute_variance_fraction(moments)
        log_mean_square += math.log(variance_fraction)
        mean = 0.0
        if distance is not None:
            distance /= variance_fraction
    log_gain = -add_in_log_space(log_mean_square, compute_log(layer.eps))
    return ActivationMoments(log_mean_square + log_gain, mean, distance, mask_map), log_gain


def normalize_positions(
    layer: Norm, moments: ActivationMoments, context: LayerContext
) -> ActivationMoments:
    """Return `moments`, with a Gram matrix, after `layer`, and record its factors in `context`."""
    gram, mean = moments.get_gram(), moments.normalized_mean
    if isinstance(layer, LayerNorm):
        mean_fraction = 1 - _compute_variance_fraction(moments)
        gram = gram - mean_fraction * build_outer_gram(np.sqrt(gram[-1]))
        mean = 0.0
    log_mean_squares = moments.log_mean_square + np.log(gram[-1].clip(1e-300))
    log_gains = -np.logaddexp(log_mean_squares, compute_log(layer.eps))
    mean_log_gain = float(context.get_groups().fractions @ log_gains)
    gains = build_outer_gram(np.exp((log_gains - mean_log_gain) / 2))
    context.factors.log_gains.append(mean_log_gain)
    context.factors.stages.append(UnitwiseStage(context.width, IDENTITY * gains, mean_log_gain))
    return context.build_moments(gram * gains, moments.log_mean_square + mean_log_gain, mean)


def build_norm_part(layer: Norm, width: int, moments: ActivationMoments) -> NormPart:
    """Return the finite-width part of `layer`, whose input has `width` entries and `moments`."""
    _, log_gain = _normalize_moments(layer, moments)
    return NormPart(
        width=width,
        subtracts_mean=isinstance(layer, LayerNorm),
        log_gain=log_gain,
        radial_gain=math.exp(math.log(layer.eps) + log_gain) if layer.eps else 0.0,
        input_mean=moments.normalized_mean,
    )
