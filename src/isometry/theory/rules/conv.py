"""The rule of `Conv`. Independent kernel entries average the Gram matrix over joint shifts.

With circular padding, or with a delta-orthogonal kernel, all pixels have the same statistics, and
the convolution acts on each of them as a dense layer.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from isometry.array_types import FloatArray
from isometry.network.layers import Conv, Dense
from isometry.network.network import Network
from isometry.theory.activation_moments import ActivationMoments, Step
from isometry.theory.covariance.groups import Gram, PositionGroups, build_border_groups
from isometry.theory.rules.base import LayerContext, register_rule
from isometry.theory.rules.dense import DenseRule, apply_activation, apply_weights

_SINKHORN_ITERATIONS = 60  # `_KernelAverage.log_gain` is then accurate to 1e-4


@register_rule(Conv)
class ConvRule(DenseRule[Conv]):
    """The rule for a convolution, which differs from the dense rule only under zero padding."""

    def build_step(self, layer: Conv, context: LayerContext) -> Step:
        groups = context.groups
        if groups is None or not layer.has_border_effects:
            return super().build_step(layer, context)
        average = _build_kernel_average(groups, layer.get_window_shape(len(groups.axes)))

        def propagate_moments(moments: ActivationMoments, count: float) -> ActivationMoments:
            context.factors.log_gains.append(average.log_gain)
            return apply_activation(layer, apply_weights(layer, moments, context, average), context)

        return propagate_moments

    def partition_positions(self, layer: Conv, network: Network) -> PositionGroups | None:
        if network.pixels and layer.has_border_effects:
            return build_border_groups(network.pixels, network.batch or 1)
        return None

    def to_dense_equivalent(self, layer: Conv, network: Network) -> Dense:
        """Return `layer` as a dense layer, with its weight variance reduced for the padding.

        The reduction is the mean fraction of the window that lies outside the images of `network`.
        """
        inside_fraction = 1.0
        if network.pixels and layer.has_border_effects:
            window_shape = layer.get_window_shape(len(network.pixels))
            for size, length in zip(window_shape, network.pixels, strict=True):
                offsets = np.abs(np.arange(size) - size // 2)
                inside_fraction *= (1 - offsets / length).clip(0).mean()
        return Dense(
            layer.width,
            layer.activation,
            weights=layer.weights,
            sigma_w=math.sqrt(inside_fraction * layer.compute_weight_variance(1, 1)),
            sigma_b=layer.sigma_b,
            norm=layer.norm,
        )


@dataclass(frozen=True, eq=False)
class _KernelAverage:
    """The average of a Gram matrix over the offsets of a zero-padded kernel.

    Attributes:
        shift_matrices: For each image axis, the stack of matrices that shift by each offset.
        log_gain: The change that the padding causes in the mean of ln s^2.
    """

    shift_matrices: list[FloatArray]
    log_gain: float

    def __call__(self, gram: Gram) -> Gram:
        shape = tuple(len(shifts[0]) for shifts in self.shift_matrices)
        off_diagonal, diagonal = gram[:-1].reshape(shape * 2), gram[-1].reshape(shape)
        for axis, shifts in enumerate(self.shift_matrices):
            axis_pair = axis, axis + len(shape)
            matrices = np.ascontiguousarray(np.moveaxis(off_diagonal, axis_pair, (-2, -1)))
            matrices = np.mean([shift @ matrices @ shift.T for shift in shifts], axis=0)
            off_diagonal = np.moveaxis(matrices, (-2, -1), axis_pair)
            diagonal = np.moveaxis(np.tensordot(shifts.mean(axis=0), diagonal, (1, axis)), 0, axis)
        return np.vstack([off_diagonal.reshape(diagonal.size, -1), diagonal.ravel()])


@lru_cache(maxsize=16)
def _build_kernel_average(groups: PositionGroups, window_shape: tuple[int, ...]) -> _KernelAverage:
    """Return the average over `window_shape`, with its `log_gain` from Sinkhorn balancing.

    The average acts on Gram matrices over the pixel `groups`.
    """
    shift_matrices = []
    log_gain = 0.0
    for axis, size in zip(groups.axes, window_shape, strict=True):
        coordinates = (axis.nodes + offset - size // 2 for offset in range(size))
        shifts = np.array([axis.build_interpolation_matrix(shifted) for shifted in coordinates])
        shift_matrices.append(shifts)
        variance_profile = shifts.mean(axis=0)
        scaling = np.ones(len(axis.nodes))
        for _ in range(_SINKHORN_ITERATIONS):
            scaling = np.sqrt(scaling / (variance_profile @ scaling))
        log_gain -= 2 * float(axis.counts @ np.log(scaling)) / axis.length
    return _KernelAverage(shift_matrices, log_gain)
