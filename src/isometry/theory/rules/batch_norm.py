"""The rule of `BatchNorm` in training mode, over N values for each unit (Yang et al., 2019).

Its Jacobian projects out the mean of those values and the direction of its own output, and divides
by their standard deviation. That deviation is itself random, which raises the mean squared gain by
the factor (N - 1) / (N - 3).
"""

import math
from typing import NamedTuple

import numpy as np

from isometry.network.layers import BatchNorm
from isometry.network.limits import MIN_BATCH_NORM_VALUES
from isometry.theory.activation_moments import (
    ActivationMoments,
    Step,
    add_in_log_space,
    compute_log,
)
from isometry.theory.covariance.groups import Gram, PositionGroups
from isometry.theory.covariance.linear_maps import IDENTITY, LinearMap, build_contraction_map
from isometry.theory.covariance.stages import UnitwiseStage
from isometry.theory.rules.base import LayerContext, LayerRule, register_rule


@register_rule(BatchNorm)
class BatchNormRule(LayerRule[BatchNorm]):
    """The rule for a `BatchNorm` that is not inside a dense layer."""

    def build_step(self, layer: BatchNorm, context: LayerContext) -> Step:
        def propagate_moments(moments: ActivationMoments, count: float) -> ActivationMoments:
            result = normalize_batch(layer, moments, context)
            gram_map = result.build_tangent_map(IDENTITY, result.moments.get_gram())
            stage = UnitwiseStage(context.width, gram_map, result.log_gain, result.spread)
            context.factors.stages.append(stage)
            return result.moments

        return propagate_moments

    def has_dense_equivalent(self, layer: BatchNorm) -> bool:
        return False


class BatchNormResult(NamedTuple):
    """The output of a `BatchNorm`, and the statistics of its Jacobian.

    Attributes:
        moments: The moments of the output.
        log_gain: ln of the Jacobian's mean squared gain.
        spread: The relative variance of the squared gain between units.
        excess_kurtosis: That of the output, which is negative because the output lies on a sphere.
        groups: The partition of the positions.
        removed_fraction: The fraction of a tangent's mean square along the output that the Jacobian
            removes. It is 1 if eps is 0.
    """

    moments: ActivationMoments
    log_gain: float
    spread: float
    excess_kurtosis: float
    groups: PositionGroups
    removed_fraction: float

    def build_tangent_map(self, diagonal_map: LinearMap, output_image: Gram) -> LinearMap:
        """Return the Gram map of this norm's Jacobian followed by a diagonal matrix.

        `diagonal_map` is the diagonal's own Gram map, and `output_image` is the Gram matrix of the
        diagonal applied to this norm's unit-variance output.
        """
        groups = self.groups
        weights = groups.fractions[None] * self.removed_fraction / (groups.position_count - 1)
        broadcast = build_contraction_map(output_image[..., None])
        removed = broadcast @ build_contraction_map(weights) @ groups.diagonal_map
        return (diagonal_map - removed) @ groups.centering_map


def normalize_batch(
    layer: BatchNorm, moments: ActivationMoments, context: LayerContext
) -> BatchNormResult:
    """Return the result of `layer` on `moments`, and record its free factors in `context`.

    The caller records the stage.
    """
    groups = context.get_groups()
    centered = groups.centering_map(moments.get_gram())
    gram, log_variance = groups.normalize_gram(centered, moments.log_mean_square)
    log_gain = -add_in_log_space(log_variance, compute_log(layer.eps))
    output = ActivationMoments(log_variance + log_gain, gram=gram)
    output_variance = math.exp(output.log_mean_square)
    # Correlated positions count as fewer independent values.
    mean_squared_entry = np.vdot(groups.multiplicities, gram**2) / groups.position_count**2
    degrees_of_freedom = max(1 / mean_squared_entry, MIN_BATCH_NORM_VALUES - 1)
    degrees_of_freedom /= max(output_variance**2, 1e-9)
    log_gain -= math.log1p(-2 / degrees_of_freedom)
    # The two projections act as a dropout mask without its rescaling.
    keep_probability = 1 - 2 / groups.position_count
    context.factors.masks[keep_probability, context.width][0] += 1
    context.factors.log_gains.append(log_gain + 2 * math.log(keep_probability))
    return BatchNormResult(
        moments=output,
        log_gain=log_gain,
        spread=2 / (degrees_of_freedom - 4),
        excess_kurtosis=-6 / (degrees_of_freedom + 2),
        groups=groups,
        removed_fraction=output_variance * (2 - output_variance),
    )
