"""The pattern for a softmax, and for attention: a softmax that is contracted with the values."""

import math
from typing import NamedTuple

from isometry.array_types import Array
from isometry.graph.blocks import AttentionBlock, Block, SoftmaxBlock
from isometry.graph.matcher import Matcher
from isometry.graph.patterns.norm import iterate_normalizing_regions
from isometry.graph.primitives import Attend, Contract, Elementwise, Node, View
from isometry.graph.probes import PROBE_TOLERANCE, Prober
from isometry.graph.region_probe import create_region_probe


class _ScoreComputation(NamedTuple):
    """The `nodes` that compute attention scores from the queries, keys and other `operands`."""

    nodes: list[Node]
    operands: list[Node]
    scale: float
    head_size: int


class _ScaledOperand(NamedTuple):
    """The `nodes` that multiply `source` by a constant `factor`."""

    source: Node
    nodes: list[Node]
    factor: float


def match_attention(node: Node, matcher: Matcher) -> list[Block]:
    """Match the longest softmax that ends at `node`, as attention if it weights another signal."""
    matches = [
        (region, axis)
        for region in iterate_normalizing_regions(node, matcher)
        if (axis := matcher.prober.run_probe(_probe_softmax_axis, region.start, node)) is not None
    ]
    if not matches:
        return []
    (start, softmax_nodes), axis = matches[-1]
    value_path = _find_path_to_values(node, matcher)
    if not value_path:
        return [SoftmaxBlock(**matcher.create_block_fields(softmax_nodes, [start]))]
    [values] = set(value_path[-1].inputs[:2]) - {node, *value_path}
    scores = _match_scores(start, matcher)
    block = AttentionBlock(
        **matcher.create_block_fields(
            [*scores.nodes, *softmax_nodes, *value_path],
            [*scores.operands, values],
            name=node.path or "attention",
        ),
        score_inputs=(_skip_leading_affine_nodes(start, node, matcher), node),
        weights_shape=node.shape,
        key_axis=axis,
        scale=scores.scale,
        head_size=scores.head_size,
    )
    return [block]


def match_fused_attention(node: Node, matcher: Matcher) -> list[Block]:
    """Match `node` if it is a framework's fused attention kernel, applied to three signals."""
    if not isinstance(node.primitive, Attend):
        return []
    queries, keys, values, *masks = node.operands
    signal_nodes = matcher.graph.signal_nodes
    if not signal_nodes.issuperset((queries, keys, values)):
        return []
    scaled_queries, scaled_keys = (
        _match_constant_factors(operand, matcher)
        if node.operands.count(operand) == 1
        else _ScaledOperand(operand, [], 1.0)
        for operand in (queries, keys)
    )
    other_terms = [mask for mask in masks if mask in signal_nodes]
    block = AttentionBlock(
        **matcher.create_block_fields(
            [*scaled_queries.nodes, *scaled_keys.nodes, node],
            [scaled_queries.source, scaled_keys.source, *other_terms, values],
            name=node.path or "attention",
        ),
        score_inputs=(queries, keys, *masks),
        weights_shape=(*node.shape[:-1], keys.shape[-2]),
        key_axis=-1,
        scale=abs(node.primitive.scale * scaled_queries.factor * scaled_keys.factor),
        head_size=queries.shape[-1],
    )
    return [block]


def _probe_softmax_axis(prober: Prober, start: Node, end: Node) -> int | None:
    """Return the axis along which the function from `start` to `end` sums to 1, or None.

    The function must also be positive and shift-invariant.
    """
    probe = create_region_probe(prober.graph, start, end)
    y = probe.evaluate(probe.create_input())
    minimum, sum_errors = probe.reduce_arrays(_summarize_distribution, y)
    axes = [axis for axis in range(-1, -y.ndim - 1, -1) if sum_errors[axis] < PROBE_TOLERANCE]
    if axes and minimum > 0 and probe.is_close(y, probe.evaluate(probe.create_input(shift=1.0))):
        return axes[0]
    return None


def _summarize_distribution(y: Array) -> tuple[Array, list[Array]]:
    """Return the minimum of `y`, and for each axis the largest difference of its sums from 1."""
    return y.min(), [abs(y.sum(axis) - 1).max() for axis in range(y.ndim)]


def _skip_leading_affine_nodes(scores: Node, weights: Node, matcher: Matcher) -> Node:
    """Return the node after the views and affine maps that follow `scores`, before `weights`."""
    while (consumer := matcher.get_only_consumer(scores)) and consumer is not weights:
        if not (isinstance(consumer.primitive, View) or matcher.prober.fit_affine_map(consumer)):
            break
        scores = consumer
    return scores


def _find_path_to_values(weights: Node, matcher: Matcher) -> list[Node]:
    """Return the nodes after `weights`, such as dropout, up to the contraction with the values."""
    graph = matcher.graph
    paths = [[weights]]
    for path in paths:  # breadth-first search: the list grows
        for consumer in filter(matcher.is_unclaimed, graph.consumers[path[-1]]):
            operand_count = len(graph.get_signal_operands(consumer))
            if isinstance(consumer.primitive, Contract) and operand_count == 2:
                return [*path[1:], consumer]
            if isinstance(consumer.primitive, Elementwise | View) and operand_count == 1:
                paths.append([*path, consumer])
    return []


def _match_scores(scores: Node, matcher: Matcher) -> _ScoreComputation:
    """Search backward from `scores` for the contraction of the queries with the keys."""
    graph = matcher.graph
    paths = [([scores], 1.0)]
    for path, scale in paths:  # breadth-first search: the list grows
        node = path[-1]
        if not matcher.is_unclaimed(node) or (len(graph.consumers[node]) > 1 and len(path) > 1):
            continue
        operands = graph.get_signal_operands(node)
        if isinstance(node.primitive, Contract) and len(operands) == 2:
            queries, keys = (_match_constant_factors(operand, matcher) for operand in operands)
            other_terms = [
                operand
                for path_node in path[:-1]
                for operand in graph.get_signal_operands(path_node)
                if operand not in path
            ]
            contracted_axes = node.primitive.contracted_axes[0]
            return _ScoreComputation(
                nodes=[*path, *queries.nodes, *keys.nodes],
                operands=[queries.source, keys.source, *other_terms],
                scale=abs(scale * (queries.factor * keys.factor)),
                head_size=math.prod(operands[0].shape[axis] for axis in contracted_axes),
            )
        if isinstance(node.primitive, Elementwise | View):
            affine_map = matcher.prober.fit_affine_map(node)
            for index, operand in enumerate(operands):
                coefficient = affine_map.coefficients[index] if affine_map else math.nan
                paths.append(
                    ([*path, operand], scale if math.isnan(coefficient) else scale * coefficient)
                )
    return _ScoreComputation(nodes=[], operands=[scores], scale=1.0, head_size=0)


def _match_constant_factors(node: Node, matcher: Matcher) -> _ScaledOperand:
    """Match the constant factors on the queries or keys `node`, which scale the scores."""
    result = _ScaledOperand(node, [], 1.0)
    visited_nodes = []
    while matcher.is_unclaimed(node) and matcher.get_only_consumer(node):
        affine_map = matcher.prober.fit_affine_map(node)
        is_factor = (
            affine_map and affine_map.is_constant_linear and len(affine_map.coefficients) == 1
        )
        if not (is_factor or matcher.is_passthrough(node)):
            break
        visited_nodes.append(node)
        [node] = matcher.graph.get_signal_operands(node)
        if affine_map and affine_map.coefficients != (1.0,):
            result = _ScaledOperand(
                node, list(visited_nodes), result.factor * affine_map.coefficients[0]
            )
    return result
