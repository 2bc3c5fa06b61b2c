"""The rule of `Gated`: phi(g) u, for independent preactivations g and u of the same law.

Its tangent is phi'(g) u dg + phi(g) du.
"""

import math

import numpy as np
from numpy.polynomial import hermite_e

from isometry.network.layers import Gated
from isometry.theory.activation_moments import ActivationMoments, Step
from isometry.theory.covariance.activation_kernel import ActivationKernel
from isometry.theory.covariance.linear_maps import IDENTITY
from isometry.theory.covariance.stages import UnitwiseStage
from isometry.theory.jacobian_factors import DiagonalFactor
from isometry.theory.rules.base import LayerContext, register_rule
from isometry.theory.rules.dense import DenseRule, apply_weights

_HERMITE_NODES, _HERMITE_WEIGHTS = hermite_e.hermegauss(24)  # the quadrature rule for u


@register_rule(Gated)
class GatedRule(DenseRule[Gated]):
    """The rule for a gated linear unit. Its moments always have a Gram matrix."""

    def build_step(self, layer: Gated, context: LayerContext) -> Step:
        width, factors = layer.width or context.width, context.factors
        largest_group = int(np.argmax(context.get_groups().counts))

        def propagate_moments(moments: ActivationMoments, count: float) -> ActivationMoments:
            preactivation = apply_weights(layer, moments, context)
            context.record_preactivation(preactivation)
            gram, log_variance = preactivation.get_gram(), preactivation.log_mean_square
            kernel = ActivationKernel(layer.activation, log_variance, gram)
            # Both terms of the tangent are divided by the variance of u, which may overflow.
            log_ratio = kernel.log_extrapolation + kernel.log_mean_square - log_variance
            output_weight = math.exp(log_ratio) / math.exp(kernel.log_mean_square)
            output_gram = kernel.compute_gram(kernel.outputs)
            derivative_gram = kernel.compute_gram(kernel.derivatives, may_jump=True)
            gram_map = IDENTITY * (derivative_gram * gram + output_gram * output_weight)

            # The squared gain of one unit at a typical position, over the nodes of g and of u.
            gate_squares = kernel.derivatives[largest_group] ** 2 * gram[-1, largest_group]
            squares = np.outer(gate_squares, _HERMITE_NODES**2)
            squares += kernel.outputs[largest_group, :, None] ** 2 * output_weight
            masses = np.outer(
                kernel.masses[largest_group], _HERMITE_WEIGHTS / _HERMITE_WEIGHTS.sum()
            )
            spread = np.vdot(masses, squares**2) / np.vdot(masses, squares) ** 2 - 1
            factors.diagonals.append(DiagonalFactor(squares.ravel(), masses.ravel(), width))
            factors.log_gains.append(log_variance)
            factors.masks[context.keep_probability, width][0] += 1
            factors.stages.append(UnitwiseStage(width, gram_map, log_variance, float(spread)))
            return context.build_moments(
                output_gram * gram, kernel.log_extrapolation + log_variance
            )

        return propagate_moments

    def has_dense_equivalent(self, layer: Gated) -> bool:
        return False
