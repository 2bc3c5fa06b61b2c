"""The pattern for elementwise functions of one signal: activations, scales and shifts."""

import math
from typing import NamedTuple

from array_api_compat import array_namespace

from isometry.array_types import Array
from isometry.graph.blocks import ActivationBlock, Block, ScaleBlock
from isometry.graph.matcher import Matcher, Region
from isometry.graph.operands import OperandView
from isometry.graph.pointwise import get_pointwise_function
from isometry.graph.primitives import Elementwise, Node, Other
from isometry.graph.probes import AffineMap, Prober
from isometry.graph.region_probe import compute_is_close, create_region_probe

_UNKNOWN_MAP = AffineMap((math.nan,), math.nan)  # of a fused operation that is affine


class _FusedBehavior(NamedTuple):
    """The probed properties of a fused or custom operation."""

    is_elementwise: bool
    is_affine: bool


_NOT_ELEMENTWISE = _FusedBehavior(is_elementwise=False, is_affine=False)


def match_elementwise(node: Node, matcher: Matcher) -> list[Block]:
    """Match the longest sequence of elementwise regions that ends at `node`.

    The result is a `ScaleBlock` if the sequence is affine, and otherwise an `ActivationBlock`. An
    affine map that applies a mask, a parameter or the factor 0 is not merged with an activation.
    """
    region = _find_elementwise_region(node, matcher)
    if region is None:
        return []
    region = _extend_region(region, matcher)
    if _is_affine(region, matcher.prober):
        return [_create_scale_block(region, matcher)]
    return [_create_activation_block(region, matcher)]


def _find_elementwise_region(end: Node, matcher: Matcher) -> Region | None:
    region = matcher.find_region(end) if end.is_real else None
    if region is None or not region.start.is_real:
        return None
    is_elementwise = all(
        isinstance(node.primitive, Elementwise)
        or (node is end and _get_fused_behavior(node, matcher.prober).is_elementwise)
        for node in region.nodes
    )
    return region if is_elementwise else None


def _extend_region(region: Region, matcher: Matcher) -> Region:
    """Return `region` extended backward over the elementwise regions that can merge with it."""
    prober = matcher.prober
    can_include_activation = not _is_affine(region, prober) or (
        _has_only_scalar_operands(region, prober) and _compose_affine_maps(region, prober)[0] != 0
    )
    while matcher.is_consumed_only_by([region.start], region.nodes):
        previous = _find_elementwise_region(region.start, matcher)
        if previous is None:
            break
        if _is_affine(previous, prober):
            can_merge = _has_only_scalar_operands(previous, prober)
        else:
            can_merge = can_include_activation
        if not can_merge:
            break
        region = Region(previous.start, previous.nodes + region.nodes)
    return region


def _create_activation_block(region: Region, matcher: Matcher) -> ActivationBlock:
    start, nodes = region
    function = get_pointwise_function(matcher.prober, start, nodes)
    return ActivationBlock(**matcher.create_block_fields(nodes, [start]), function=function)


def _create_scale_block(region: Region, matcher: Matcher) -> ScaleBlock:
    graph = matcher.graph
    coefficient, offset = _compose_affine_maps(region, matcher.prober)
    side_operands = graph.get_side_operands(region.nodes)
    learned_nodes = [node for node in side_operands if node in graph.parameter_dependent_nodes]
    learned_operand = OperandView(learned_nodes[0]) if len(learned_nodes) == 1 else None
    return ScaleBlock(
        **matcher.create_block_fields(region.nodes, [region.start]),
        coefficient=coefficient,
        has_shift=offset != 0,
        scale=learned_operand if offset == 0 else None,
        shift=None if math.isnan(coefficient) else learned_operand,
        is_random=any(map(matcher.prober.is_random, side_operands)),
    )


def _is_affine(region: Region, prober: Prober) -> bool:
    return all(
        prober.fit_affine_map(node) or _get_fused_behavior(node, prober).is_affine
        for node in region.nodes
    )


def _has_only_scalar_operands(region: Region, prober: Prober) -> bool:
    side_operands = prober.graph.get_side_operands(region.nodes)
    return all(prober.find_scalar_value(operand) is not None for operand in side_operands)


def _compose_affine_maps(region: Region, prober: Prober) -> tuple[float, float]:
    """Return the coefficient and the offset of the affine `region`, each NaN unless uniform."""
    coefficients = {region.start: 1.0}
    offsets = {region.start: 0.0}
    for node in region.nodes:
        affine_map = prober.fit_affine_map(node) or _UNKNOWN_MAP
        terms = list(
            zip(affine_map.coefficients, prober.graph.get_signal_operands(node), strict=True)
        )
        coefficients[node] = sum(factor * coefficients[operand] for factor, operand in terms)
        # Zero offsets are skipped, since a NaN factor would turn them into NaN.
        offsets[node] = affine_map.offset + sum(
            factor * offsets[operand] for factor, operand in terms if offsets[operand]
        )
    end = region.nodes[-1]
    return coefficients[end], offsets[end]


def _get_fused_behavior(node: Node, prober: Prober) -> _FusedBehavior:
    operands = prober.graph.get_signal_operands(node)
    preserves_shape = [operand.shape for operand in operands] == [node.shape]
    if not isinstance(node.primitive, Other) or not preserves_shape:
        return _NOT_ELEMENTWISE
    return prober.run_probe(_probe_fused_behavior, operands[0], node) or _NOT_ELEMENTWISE


def _probe_fused_behavior(prober: Prober, start: Node, end: Node) -> _FusedBehavior:
    """Test whether the function from `start` to `end` is elementwise, and whether it is affine.

    It must commute with a random selection for the former, and also with averaging for the latter.
    """
    probe = create_region_probe(prober.graph, start, end)
    first, second, selector = (probe.create_input(stream=stream) for stream in range(3))
    mixtures = prober.backend.run_program(_mix_arrays, first, second, selector)
    outputs = [probe.evaluate(x) for x in (first, second, *mixtures)]
    is_selection_kept, is_mean_kept = probe.reduce_arrays(_compare_mixtures, selector, *outputs)
    return _FusedBehavior(bool(is_selection_kept), bool(is_selection_kept and is_mean_kept))


def _mix_arrays(first: Array, second: Array, selector: Array) -> tuple[Array, Array]:
    """Return the selection from `first` and `second` by the sign of `selector`, and their mean."""
    return array_namespace(first).where(selector > 0, first, second), (first + second) / 2


def _compare_mixtures(selector: Array, first: Array, second: Array, *actual: Array) -> list[Array]:
    expected = _mix_arrays(first, second, selector)
    return list(map(compute_is_close, expected, actual, strict=True))
