"""Patterns that join, pool or rearrange signals, and the fallback for unrecognized nodes."""

from isometry.graph.blocks import (
    ConcatenationBlock,
    OpaqueBlock,
    PoolBlock,
    ProductBlock,
    RearrangementBlock,
    SumBlock,
)
from isometry.graph.matcher import Matcher
from isometry.graph.primitives import Contract, Elementwise, Gather, Node, Reduce, View


def match_sum(node: Node, matcher: Matcher) -> list[SumBlock]:
    """Match a weighted sum of signals at `node`, including nested sums and constant factors."""
    graph = matcher.graph
    if len(graph.get_signal_operands(node)) < 2 or not matcher.prober.fit_affine_map(node):
        return []
    nodes: list[Node] = []
    coefficients: dict[Node, float] = {}
    worklist = [(node, 1.0)]
    for term, coefficient in worklist:  # breadth-first search: the list grows
        path = [node] if term is node else _find_path_to_linear_node(term, matcher)
        if not path:
            coefficients[term] = coefficients.get(term, 0.0) + coefficient
            continue
        nodes += path
        affine_map = matcher.prober.fit_affine_map(path[-1])
        assert affine_map is not None
        for operand, factor in zip(
            graph.get_signal_operands(path[-1]), affine_map.coefficients, strict=True
        ):
            worklist.append((operand, coefficient * factor))
    block = SumBlock(
        **matcher.create_block_fields(nodes, coefficients, name=node.path or node.operation),
        coefficients=tuple(float(f"{total:.6g}") for total in coefficients.values()),
    )
    return [block]


def _find_path_to_linear_node(node: Node, matcher: Matcher) -> list[Node]:
    """Return the unforked path from `node` back to a sum or a constant factor, if there is one."""
    path = []
    while matcher.is_unclaimed(node) and matcher.get_only_consumer(node):
        path.append(node)
        if not matcher.is_passthrough(node):
            affine_map = matcher.prober.fit_affine_map(node)
            is_linear = affine_map and affine_map.is_constant_linear and node.passes_gradient
            return path if is_linear else []
        [node] = matcher.graph.get_signal_operands(node)
    return []


def match_product(node: Node, matcher: Matcher) -> list[ProductBlock]:
    """Match `node` if it is an elementwise function or a contraction of several signals."""
    operand_count = len(matcher.graph.get_signal_operands(node))
    if operand_count > 1 and isinstance(node.primitive, Elementwise | Contract):
        return [ProductBlock(**matcher.create_block_fields([node]))]
    return []


def match_concatenation(node: Node, matcher: Matcher) -> list[ConcatenationBlock]:
    """Match `node` if it is a view of several signals."""
    operand_count = len(matcher.graph.get_signal_operands(node))
    if operand_count > 1 and isinstance(node.primitive, View):
        return [ConcatenationBlock(**matcher.create_block_fields([node]))]
    return []


def match_pool(node: Node, matcher: Matcher) -> list[PoolBlock]:
    """Match `node` if it is a reduction of one signal."""
    operand_count = len(matcher.graph.get_signal_operands(node))
    if operand_count == 1 and isinstance(node.primitive, Reduce):
        return [PoolBlock(**matcher.create_block_fields([node]))]
    return []


def match_rearrangement(node: Node, matcher: Matcher) -> list[RearrangementBlock]:
    """Match the region at `node` if it has only views, gathers and elementwise affine maps."""
    region = matcher.find_region(node)
    if region is not None and all(
        isinstance(inner.primitive, View | Gather) or matcher.prober.fit_affine_map(inner)
        for inner in region.nodes
    ):
        return [RearrangementBlock(**matcher.create_block_fields(region.nodes, [region.start]))]
    return []


def match_opaque(node: Node, matcher: Matcher) -> list[OpaqueBlock]:
    """Match any `node`. This pattern is tried last."""
    return [OpaqueBlock(**matcher.create_block_fields([node]))]
