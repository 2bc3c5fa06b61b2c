"""The patterns that match blocks in a graph, and the order in which they are tried.

A pattern takes a node and the `Matcher`, and returns the blocks that it matches at that node,
which is usually none or one. It tests what the nodes compute, never a class or an operation name.
"""

from collections.abc import Callable, Sequence

from isometry.graph.blocks import Block, RecurrentBlock
from isometry.graph.matcher import Matcher
from isometry.graph.patterns.attention import match_attention, match_fused_attention
from isometry.graph.patterns.dataflow import (
    match_concatenation,
    match_opaque,
    match_pool,
    match_product,
    match_rearrangement,
    match_sum,
)
from isometry.graph.patterns.elementwise import match_elementwise
from isometry.graph.patterns.norm import match_norm
from isometry.graph.patterns.recurrent import match_fused_recurrence, match_recurrent_loop
from isometry.graph.patterns.weight_layers import match_affine, match_embedding
from isometry.graph.primitives import Input, Node

BlockPattern = Callable[[Node, Matcher], Sequence[Block]]

# Each pass visits the unclaimed nodes from the output backward, and the first pattern that matches
# claims the node. The early passes match blocks whose parts would also match a later pattern.
PATTERN_PASSES: tuple[tuple[BlockPattern, ...], ...] = (
    (match_affine, match_embedding, match_fused_recurrence),
    (match_fused_attention, match_attention, match_norm),
    (
        match_elementwise,
        match_rearrangement,
        match_sum,
        match_product,
        match_concatenation,
        match_pool,
        match_opaque,
    ),
)


def match_blocks(matcher: Matcher) -> None:
    """Assign every signal node of `matcher` to a block, except for inputs and passthroughs."""
    nodes = [node for node in reversed(matcher.nodes) if not isinstance(node.primitive, Input)]
    for patterns in PATTERN_PASSES:
        for node in nodes:
            if matcher.is_unclaimed(node) and not matcher.is_passthrough(node):
                for block in _match_first(patterns, node, matcher):
                    matcher.claim_nodes(block)
    # A loop consists of blocks, so it is matched last, and takes over the nodes of its body.
    for node in nodes:
        owner = matcher.owners.get(node)
        if not (isinstance(owner, RecurrentBlock) and owner.body):
            for block in match_recurrent_loop(node, matcher):
                matcher.claim_nodes(block)


def _match_first(patterns: Sequence[BlockPattern], node: Node, matcher: Matcher) -> Sequence[Block]:
    for pattern in patterns:
        if blocks := pattern(node, matcher):
            return blocks
    return []
