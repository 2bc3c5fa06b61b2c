"""The rule of `Dropout`. Each input and each position has an independent mask.

The traversal records the mask itself, merged with the masks of neighboring diagonal layers.
"""

import math
from collections.abc import Iterable

from isometry.network.layers import Dropout
from isometry.theory.activation_moments import ActivationMoments, Step
from isometry.theory.covariance.linear_maps import IDENTITY
from isometry.theory.covariance.stages import UnitwiseStage
from isometry.theory.dropout_masks import MaskExposure, build_dropout_mask_map, compose_mask_maps
from isometry.theory.finite_width.parts import Part
from isometry.theory.rules.base import LayerContext, LayerRule, MeanDependence, register_rule


@register_rule(Dropout)
class DropoutRule(LayerRule[Dropout]):
    """The rule for a Bernoulli mask whose kept units are divided by 1 - rate."""

    is_diagonal = True

    def build_step(self, layer: Dropout, context: LayerContext) -> Step:
        keep_probability = 1 - layer.rate
        log_gain = -math.log1p(-layer.rate)
        mean_factor = math.sqrt(keep_probability)

        def propagate_moments(moments: ActivationMoments, count: float) -> ActivationMoments:
            log_mean_square, mean, distance, mask_map, gram = moments
            if distance is not None:
                distance += layer.rate * (1 - distance)
            if mask_map is not None:
                own_map = build_dropout_mask_map(layer.rate, context.width)
                mask_map = compose_mask_maps(mask_map, own_map)
            if gram is not None:
                gram_map = IDENTITY * context.get_groups().build_uniform_gram(keep_probability)
                spread = layer.rate / keep_probability
                stage = UnitwiseStage(context.width, gram_map, log_gain, spread)
                context.factors.stages.append(stage)
                gram = gram_map(gram)
            return ActivationMoments(
                log_mean_square + log_gain, mean * mean_factor, distance, mask_map, gram
            )

        return propagate_moments

    def build_parts(
        self, layer: Dropout, context: LayerContext, moments: ActivationMoments
    ) -> Iterable[Part]:
        return ()

    def depends_on_input(self, layer: Dropout) -> bool:
        return False

    def get_mean_dependence(self, layer: Dropout) -> MeanDependence:
        return MeanDependence.FORWARDS

    def get_dropout_rate(self, layer: Dropout) -> float:
        return layer.rate

    def update_mask_exposure(self, layer: Dropout, exposure: MaskExposure) -> MaskExposure:
        return MaskExposure.DETECTED if exposure is MaskExposure.EXPOSED else exposure
