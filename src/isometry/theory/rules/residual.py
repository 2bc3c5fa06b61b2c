"""The rule of `Residual`: the block x + scale * branch(x).

The block's Jacobian is I + A, where A is the scaled Jacobian of the branch. A is R-diagonal, so the
law of A^T A determines the block's law (Haagerup and Larsen, 2000). The block is one free factor.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from isometry.free.factors import Product
from isometry.network.layers import Residual
from isometry.network.traversal import iterate_unrolled
from isometry.theory.activation_moments import ActivationMoments, Step
from isometry.theory.compression import compress_points, sparsify_counts
from isometry.theory.covariance.stages import ResidualStage
from isometry.theory.dropout_masks import (
    IDENTITY_MASK_MAP,
    MaskExposure,
    build_residual_mask_map,
    compose_mask_maps,
)
from isometry.theory.finite_width.parts import Part, ResidualPart
from isometry.theory.jacobian_factors import FactorAccumulator, ZeroJacobian, assemble_product
from isometry.theory.rules.base import (
    LayerContext,
    LayerRule,
    MeanDependence,
    get_rule,
    is_input_dependent,
    register_rule,
    track_mask_exposure,
)

_MAX_LOG_MEAN_SQUARE = 140.0  # a branch's law has reached its limit long before this input


@register_rule(Residual)
class ResidualRule(LayerRule[Residual]):
    """The rule for a skip connection around a scaled branch."""

    def build_step(self, layer: Residual, context: LayerContext) -> Step:
        branch_context = _create_branch_context(context)
        block = context.factors.residuals.setdefault(
            (layer, context.width), _BlockFactors(layer, context.width, branch_context)
        )
        assert isinstance(block, _BlockFactors)
        if context.groups:
            return lambda moments, count: _propagate_positions(layer, moments, context, block)
        branch_step = branch_context.build_step(layer.branch)
        log_scale = math.log(layer.scale)

        def propagate_moments(moments: ActivationMoments, count: float) -> ActivationMoments:
            if count:
                block.inputs += (moments.log_mean_square, moments.normalized_mean, count)
            distance, mask_map = moments.distance, moments.mask_map
            if mask_map is not None:
                moments = moments._replace(mask_map=IDENTITY_MASK_MAP)
            branch = branch_step(moments, 0.0)
            output = _add_branch(moments, branch, log_scale)
            if distance is None and mask_map is None:
                return output
            if distance is not None and branch.distance is not None:
                distance *= math.exp(moments.log_mean_square - output.log_mean_square)
                branch_ratio = math.exp(branch.log_mean_square - output.log_mean_square)
                distance += branch.distance * layer.scale**2 * branch_ratio
            if mask_map is not None and (branch_law := block.compute_branch_law(moments)):
                assert branch.mask_map is not None
                block_map = build_residual_mask_map(branch.mask_map, branch_law.log_scale)
                mask_map = compose_mask_maps(mask_map, block_map)
            return output._replace(distance=distance, mask_map=mask_map)

        return propagate_moments

    def build_parts(
        self, layer: Residual, context: LayerContext, moments: ActivationMoments
    ) -> Iterable[Part]:
        branch_context = _create_branch_context(context)
        try:
            branch_parts = branch_context.build_parts(layer.branch, moments)
        except ZeroJacobian:
            return []  # the block's Jacobian is the identity
        branch = branch_context.build_step(layer.branch)(moments, 0.0)
        log_gain = 2 * math.log(layer.scale)
        log_total = _add_branch(moments, branch, log_gain / 2).log_mean_square
        relative_rms = (
            math.exp((moments.log_mean_square - log_total) / 2),
            math.exp((branch.log_mean_square + log_gain - log_total) / 2),
        )
        means = (moments.normalized_mean, branch.normalized_mean)
        return [ResidualPart(context.width, branch_parts, log_gain, relative_rms, means)]

    def update_mask_exposure(self, layer: Residual, exposure: MaskExposure) -> MaskExposure:
        if track_mask_exposure(layer.branch, MaskExposure.EXPOSED) is MaskExposure.DETECTED:
            return MaskExposure.DETECTED
        return MaskExposure.EXPOSED

    def has_own_row(self, layer: Residual) -> bool:
        return True


def _create_branch_context(context: LayerContext) -> LayerContext:
    """Return a copy of `context` for a branch, whose factors are not in the enclosing product."""
    return replace(context, factors=FactorAccumulator(), is_pinned=False, depends_on_input=True)


def _add_branch(
    stream: ActivationMoments, branch: ActivationMoments, log_scale: float
) -> ActivationMoments:
    """Return the moments of `stream` + exp(`log_scale`) * `branch`, whose entries are independent.

    The sum is expanded around its larger term, so that no ratio overflows.
    """
    log_larger = stream.log_mean_square
    log_ratio = branch.log_mean_square + 2 * log_scale - log_larger
    larger_mean, smaller_mean = stream.normalized_mean, branch.normalized_mean
    if log_ratio > 0:
        log_larger += log_ratio
        log_ratio = -log_ratio
        larger_mean, smaller_mean = smaller_mean, larger_mean
    rms_ratio = math.exp(log_ratio / 2)
    growth = rms_ratio * (rms_ratio + 2 * larger_mean * smaller_mean)
    mean = (larger_mean + rms_ratio * smaller_mean) / math.sqrt(1 + growth)
    return ActivationMoments(log_larger + math.log1p(growth), mean)


def _propagate_positions(
    layer: Residual, stream: ActivationMoments, context: LayerContext, block: _BlockFactors
) -> ActivationMoments:
    """Return `stream`, which has a Gram matrix, after `layer`, and record its branch in `block`.

    The stage of `layer` is recorded in `context`.
    """
    branch_context = _create_branch_context(context)
    branch = branch_context.build_step(layer.branch)(stream, 1.0)
    log_gain = 2 * math.log(layer.scale)
    block.branches.append(branch_context.factors)
    stage = ResidualStage(context.width, branch_context.factors.stages, log_gain)
    context.factors.stages.append(stage)
    log_total, mean, *_ = _add_branch(stream, branch, log_gain / 2)
    stream_gram = math.exp(stream.log_mean_square - log_total) * stream.get_gram()
    branch_gram = math.exp(branch.log_mean_square + log_gain - log_total) * branch.get_gram()
    mean_products = np.outer(
        stream.normalized_mean * np.sqrt(stream_gram[-1]),
        branch.normalized_mean * np.sqrt(branch_gram[-1]),
    )
    cross_gram = context.get_groups().expansion_map(mean_products + mean_products.T)
    return context.build_moments(stream_gram + branch_gram + cross_gram, log_total, mean)


@dataclass
class _BlockFactors:
    """All the applications of one residual block, as `jacobian_factors.ResidualFactors`.

    Attributes:
        layer: The block.
        width: Its width.
        branch_context: The context of its branch.
        inputs: Without positions, a flat list of (ln mean square, mean, count) for each input.
        branches: With positions, the factors of the branch in each application.
    """

    layer: Residual
    width: int
    branch_context: LayerContext
    inputs: list[float] = field(default_factory=list)
    branches: list[FactorAccumulator] = field(default_factory=list)

    def iterate_branch_laws(self) -> Iterator[tuple[Product, float]]:
        for moments, count in self._compress_inputs():
            if law := self.compute_branch_law(moments):
                yield law, count
        # No scalar summarizes a Gram matrix, so those branches are distinguished by their gains.
        laws = [law for factors in self.branches if (law := self._assemble_branch(factors))]
        if laws:
            log_gains = np.array([law.log_scale for law in laws])
            nodes, counts = compress_points(log_gains, np.ones(len(laws)), refine_ends=False)
            for log_gain, count in zip(nodes, counts, strict=True):
                nearest = laws[np.abs(log_gains - log_gain).argmin()]
                yield replace(nearest, log_scale=log_gain), count

    def compute_branch_law(self, moments: ActivationMoments) -> Product | None:
        """Return the law of A^T A for an input with `moments`, or None if A is zero."""
        context = replace(
            self.branch_context,
            factors=FactorAccumulator(),
            depends_on_input=self._depends_on_input,
            intermediates=None,
        )
        log_mean_square = min(moments.log_mean_square, _MAX_LOG_MEAN_SQUARE)
        step = context.build_step(self.layer.branch)
        step(ActivationMoments(log_mean_square, moments.normalized_mean), 1.0)
        return self._assemble_branch(context.factors)

    @cached_property
    def _depends_on_input(self) -> bool:
        return is_input_dependent(self.layer.branch)

    def _assemble_branch(self, factors: FactorAccumulator) -> Product | None:
        try:
            law = assemble_product(factors, self.width)
        except ZeroJacobian:
            return None
        law.log_scale += 2 * math.log(self.layer.scale)
        return law

    def _compress_inputs(self) -> list[tuple[ActivationMoments, float]]:
        """Return a few moments, with counts, that represent all the `inputs`."""
        if not self.inputs:
            return []
        log_mean_squares, means, counts = np.reshape(self.inputs, (-1, 3)).T
        if not self._depends_on_input:
            return [(ActivationMoments(0.0), float(counts.sum()))]
        log_mean_squares = np.minimum(log_mean_squares, _MAX_LOG_MEAN_SQUARE)
        if self._is_mean_dependent():
            points = np.c_[log_mean_squares, np.arctanh(means * (1 - 1e-16))]
            counts = sparsify_counts(points, counts)
        else:
            log_mean_squares, counts = compress_points(log_mean_squares, counts, refine_ends=False)
            means = np.zeros(len(counts))
        rows = np.c_[log_mean_squares, means, counts][counts > 0].tolist()
        return [(ActivationMoments(log_square, mean), count) for log_square, mean, count in rows]

    def _is_mean_dependent(self) -> bool:
        """Return whether a layer of the branch reads the input's mean before one discards it."""
        for layer in iterate_unrolled(self.layer.branch):
            dependence = get_rule(layer).get_mean_dependence(layer)
            if dependence is not MeanDependence.FORWARDS:
                return dependence is MeanDependence.READS
        return False
