"""Position embeddings, and the channels of the token embedding that are reserved for them.

An attention head can attend to a fixed token offset only if some channels encode the position and
nothing else. With a position table, these channels hold sinusoids. With rotary embeddings, one
channel holds a constant, which the rotation turns into sinusoids.
"""

import math
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from isometry.array_types import FloatArray
from isometry.graph.blocks import (
    AttentionBlock,
    Block,
    EmbeddingBlock,
    RearrangementBlock,
    ScaleBlock,
    SumBlock,
    find_blocks,
)
from isometry.graph.graph import get_view_base
from isometry.graph.primitives import Gather, Node
from isometry.graph.tree import BlockTree
from isometry.initialization.config import InitConfig
from isometry.initialization.layer_roles import find_query_key_layers
from isometry.initialization.selection import ParameterSelection


@dataclass(frozen=True)
class PositionChannels:
    """The channels of the token embedding that are reserved for positions.

    Attributes:
        indices: The reserved channels. There are none if no attention head could use them.
        rotary_constant: The value of the reserved channel, relative to the norm of a token's
            vector. It is 0 without rotary embeddings.
    """

    indices: FloatArray
    rotary_constant: float = 0.0

    @property
    def count(self) -> int:
        """The number of reserved channels."""
        return len(self.indices)


def reserve_position_channels(
    tree: BlockTree, selection: ParameterSelection, config: InitConfig
) -> PositionChannels:
    """Return the channels of the token embedding of `tree` that offset heads need for positions.

    No channels are reserved if `selection` omits a trainable position table. Otherwise, they are at
    most `config.max_position_channel_fraction` of the width.
    """
    no_channels = PositionChannels(np.arange(0))
    if tree.input_embedding is None:
        return no_channels
    attention_blocks = [
        block for block in tree.get_blocks(AttentionBlock) if find_query_key_layers(block, tree)
    ]
    if not attention_blocks:
        return no_channels
    width = tree.input_embedding.shape.fan_out
    channel_limit = int(width * config.max_position_channel_fraction)
    position_block, term = _find_position_term(tree)
    if position_block is None:
        query_branches = (block.branches[0] for block in attention_blocks)
        is_rotary = any(find_blocks(branch, RearrangementBlock) for branch in query_branches)
        if is_rotary and channel_limit >= 1:
            return PositionChannels(np.arange(1), math.sqrt(config.rotary_constant_mean_square))
        return no_channels
    max_count = min(attention_blocks[0].head_size, channel_limit) // 2 * 2  # sine-cosine pairs
    table = position_block.table
    parameter = table.find_parameter(tree.prober) if table else None
    if parameter is None or not parameter.is_trainable:
        assert term is not None
        if term.shape[-1] != width:
            return no_channels
        return PositionChannels(_find_highest_frequency_channels(term, max_count, tree))
    if not selection.is_selected(position_block):
        return no_channels
    doubling_count = math.log2(max(2, parameter.size / width))
    frequency_count = math.ceil(config.frequencies_per_doubling * doubling_count)
    return PositionChannels(np.arange(min(2 * frequency_count, max_count)))


def _find_position_term(tree: BlockTree) -> tuple[EmbeddingBlock | ScaleBlock | None, Node | None]:
    """Return the first block of `tree` that adds positions to the tokens, and the node it adds."""
    lookups = (
        block for block in tree.get_blocks(EmbeddingBlock) if is_position_lookup(block, tree)
    )
    shifts = (block for block in tree.get_blocks(ScaleBlock) if is_position_shift(block, tree))
    lookup = next(lookups, None)
    shift = next(shifts, None)
    if shift and (lookup is None or shift.end.index < lookup.end.index):
        return shift, _find_added_term(shift, tree)
    return lookup, lookup.end if lookup else None


def _find_highest_frequency_channels(term: Node, count: int, tree: BlockTree) -> FloatArray:
    """Return the `count` channels of the fixed encoding `term` that vary most between positions.

    `term` is evaluated in float64 by the prober of `tree`.
    """
    encoding = tree.prober.float64_replay.evaluate_to_numpy(term).reshape(-1, term.shape[-1])
    variations = np.square(np.diff(encoding, axis=0)).sum(axis=0)
    return np.sort(np.argsort(-variations)[:count])


def create_sinusoid_factors(
    length: int, width: int, channels: PositionChannels, config: InitConfig
) -> tuple[FloatArray, FloatArray]:
    """Return two factors of a `length` x `width` position table, for tokens of mean square 1.

    The first has cosines and sines in the frequency range of `config`. The second moves them to
    `channels`, so the table's other columns are zero.
    """
    frequency_count = channels.count // 2
    frequencies = np.geomspace(
        config.max_position_frequency, config.min_position_frequency, frequency_count
    )
    angles = np.outer(np.arange(length), frequencies)
    amplitude = math.sqrt(config.sinusoid_mean_square * width / frequency_count)
    selector = np.equal.outer(channels.indices, np.arange(width)).astype(float)
    return amplitude * np.c_[np.cos(angles), np.sin(angles)], selector


def find_input_layer(block: Block, tree: BlockTree) -> Block | None:
    """Return the first weight layer of `tree` on the path to `block`.

    Returns None if there is none, or if a residual block or attention precedes `block`.
    """
    input_layer = None
    while block.operands:
        producer = tree.get_producer(max(block.operands, key=attrgetter("size")))
        if producer is None:
            break
        if producer.is_residual or isinstance(producer, AttentionBlock):
            return None
        if producer.has_weights:
            input_layer = producer
        block = producer
    return input_layer


def find_input_table(block: Block, tree: BlockTree) -> EmbeddingBlock | None:
    """Return the result of `find_input_layer` for `block` and `tree`, if it is a table lookup."""
    layer = find_input_layer(block, tree)
    return layer if isinstance(layer, EmbeddingBlock) else None


def is_position_lookup(block: EmbeddingBlock, tree: BlockTree) -> bool:
    """Return whether `block` looks up consecutive positions and is added to `tree`'s tokens."""
    is_added = any(isinstance(consumer, SumBlock) for consumer in tree.consumers[block])
    is_token_lookup = block is tree.input_embedding
    return is_added and not is_token_lookup and _has_consecutive_indices(block.end, tree)


def is_position_shift(block: ScaleBlock, tree: BlockTree) -> bool:
    """Return whether `block` adds a position-dependent term to the embedded tokens of `tree`."""
    if find_input_table(block, tree) is None:
        return False
    term = _find_added_term(block, tree)
    if term is None:
        return False
    base = get_view_base(term)
    if isinstance(base.primitive, Gather):
        return _has_consecutive_indices(base, tree)
    return sum(length > 1 for length in base.shape) > 1


def is_constant_shift(block: ScaleBlock, tree: BlockTree) -> bool:
    """Return whether `block` of `tree` adds one table row to all tokens, like BERT's token type."""
    base = get_view_base(block.shift.node) if block.shift else block.end
    return isinstance(base.primitive, Gather) and not np.ptp(_evaluate_indices(base, tree))


def _find_added_term(block: ScaleBlock, tree: BlockTree) -> Node | None:
    if math.isnan(block.coefficient):
        return None
    return max(tree.graph.get_side_operands(block.nodes), key=attrgetter("size"), default=None)


def _has_consecutive_indices(lookup: Node, tree: BlockTree) -> bool:
    """Return whether most indices of `lookup`, a gather in `tree`, increase by 1 along an axis."""
    indices = _evaluate_indices(lookup, tree)
    axes = (axis for axis, length in enumerate(indices.shape) if length > 1)
    return any(np.mean(np.diff(indices, axis=axis) == 1) > 1 / 2 for axis in axes)


def _evaluate_indices(lookup: Node, tree: BlockTree) -> FloatArray:
    return tree.prober.float64_replay.evaluate_to_numpy(lookup.inputs[-1])
