"""Queries for the layers that get a special initialization because of their role in the model."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from isometry.graph.blocks import (
    AffineBlock,
    AttentionBlock,
    Block,
    Chain,
    PoolBlock,
    ProductBlock,
    find_blocks,
    find_weight_layers,
)
from isometry.graph.graph import find_ancestors, get_view_base
from isometry.graph.operands import OperandView
from isometry.graph.primitives import Gather
from isometry.graph.tree import BlockTree
from isometry.initialization.config import InitConfig


def find_source[T: Block](
    block: Block, source_type: type[T], tree: BlockTree, should_skip: Callable[[Block], bool]
) -> T | None:
    """Return the block of `tree` that feeds `block`, or None unless it has `source_type`.

    The backward search passes the blocks that satisfy `should_skip`, by their largest operand.
    """
    source = tree.get_producer(block.start)
    while source is not None and should_skip(source):
        source = tree.get_producer(max(source.operands, key=lambda operand: operand.size))
    return source if isinstance(source, source_type) else None


def find_stem(tree: BlockTree, config: InitConfig) -> AffineBlock | None:
    """Return the first layer of `tree` if it convolves small patches of x and feeds a norm.

    A small patch has at most `config.max_stem_patch_size` entries.
    """
    input_layers = (
        layer
        for layer in tree.get_blocks(AffineBlock)
        if tree.get_origin(layer.start) is tree.graph.start and layer in tree.trunk
    )
    layer = next(input_layers, None)
    if layer is None:
        return None
    shape = layer.shape
    has_small_patch = shape.fan_in < shape.size // shape.fan_out <= config.max_stem_patch_size
    is_plain = shape.groups == tree.count_weight_uses(layer) == 1 and not shape.transposed
    is_normalized = any(consumer.is_norm for consumer in tree.consumers[layer])
    return layer if has_small_patch and is_plain and is_normalized else None


def find_squeeze_excitation_blocks(tree: BlockTree) -> set[Block]:
    """Return the blocks of `tree` that compute the gate of a squeeze-and-excitation block."""
    pools = set(tree.get_blocks(PoolBlock))
    return {
        block
        for product in tree.get_blocks(ProductBlock)
        for branch in product.branches
        if branch and branch[0] in pools
        for block in branch
    }


def find_following_head(block: Block, tree: BlockTree) -> Block | None:
    """Return the head of `tree` that reads `block` through only weightless linear blocks."""
    consumers = tree.consumers[block]
    while len(consumers) == 1 and consumers[0].is_linear and not consumers[0].has_weights:
        consumers = tree.consumers[consumers[0]]
    return next((consumer for consumer in consumers if consumer in tree.heads), None)


def find_query_key_layers(block: AttentionBlock, tree: BlockTree) -> list[AffineBlock]:
    """Return the query and key projections of `block`, if it is dense self-attention in `tree`.

    Otherwise, return an empty list.
    """
    layers = [layer for branch in block.branches[:2] if (layer := _find_projection(branch))]
    if not block.head_size or len(block.operands) > 3 or len(layers) < 2:
        return []
    is_dense = all(layer.shape.size == layer.shape.fan_in * layer.shape.fan_out for layer in layers)
    is_self_attention = len({tree.get_origin(layer.start) for layer in layers}) == 1
    layers.sort(key=lambda layer: -layer.shape.fan_out)  # several heads may share their keys
    has_whole_heads = layers[0].shape.fan_out % block.head_size == 0
    return layers if is_dense and is_self_attention and has_whole_heads else []


def _find_projection(branch: Chain) -> AffineBlock | None:
    """Return the only weight layer of `branch`, merged from its parts if the layer is fused."""
    layers = find_blocks(branch, AffineBlock)
    multipliers = {layer.multiplier for layer in layers}
    if len(multipliers) != 1 or len(layers) != len(find_weight_layers(branch)):
        return None
    first_layer = layers[0]
    index_arrays = [
        layer.weight.unit_indices for layer in layers if layer.weight.unit_indices is not None
    ]
    if len(index_arrays) < 2:
        return first_layer
    unit_indices = np.sort(np.concatenate(index_arrays))
    return replace(
        first_layer,
        shape=replace(first_layer.shape, fan_out=len(unit_indices)),
        weight=replace(first_layer.weight, unit_indices=unit_indices),
    )


def find_relative_bias_table(block: AttentionBlock, tree: BlockTree) -> OperandView | None:
    """Return the trainable relative position bias table that `block` of `tree` adds to scores."""
    side_nodes = find_ancestors(tree.graph.get_side_operands(block.nodes))
    lookups = (node for node in side_nodes if isinstance(node.primitive, Gather))
    tables = (get_view_base(lookup.inputs[0]) for lookup in lookups)
    return next((OperandView(table) for table in tables if table.is_trainable), None)
