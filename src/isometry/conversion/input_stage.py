"""The blocks that prepare a model's input, and the statistics of the signal after them."""

import math
from functools import partial
from typing import NamedTuple

from isometry.array_types import Array
from isometry.conversion.context import ConversionContext
from isometry.conversion.rules import get_input_stage_gain
from isometry.graph.blocks import AffineBlock, Chain, find_blocks
from isometry.graph.primitives import Node
from isometry.graph.replay import Replay
from isometry.graph.tree import BlockTree
from isometry.measurement.probe_estimator import rescale_array
from isometry.network.layers import Dense, Gated, Layer, replace_fields
from isometry.network.network import Network
from isometry.network.traversal import iterate_leaves, map_dense_layers

_MAX_SIMILARITY = 1 - 1e-9  # a `Network` requires an input similarity below 1


class InputStage(NamedTuple):
    """The leading blocks of a transformer: patch and position embeddings, and a class token.

    Position embeddings and a class token change the signal but barely change the Jacobian, so they
    become input statistics instead of layers. The stage is empty in a model without attention.

    Attributes:
        output: The signal after the stage.
        remaining_blocks: The trunk after the stage.
        patch_embedding: The convolution that splits an image into tokens, if there is one.
        gain: The product of the constant factors in the stage.
    """

    output: Node
    remaining_blocks: Chain
    patch_embedding: AffineBlock | None = None
    gain: float = 1.0

    @property
    def converted_blocks(self) -> Chain:
        """The blocks that become layers."""
        if self.patch_embedding is None:
            return self.remaining_blocks
        return self.patch_embedding, *self.remaining_blocks


def find_input_stage(tree: BlockTree) -> InputStage:
    """Return the input stage of the trunk of `tree`."""
    stage = InputStage(tree.graph.start, tree.trunk)
    if not tree.has_attention:
        return stage
    match tree.trunk[0]:
        case AffineBlock(is_convolution=True) as layer if layer.shape.kernel == layer.shape.stride:
            stage = InputStage(layer.end, tree.trunk[1:], layer)
    for block in stage.remaining_blocks:
        gain = get_input_stage_gain(block)
        if gain is None and block.end is not stage.output:  # the token embedding ends at the start
            break
        stage = InputStage(
            block.end, stage.remaining_blocks[1:], stage.patch_embedding, stage.gain * (gain or 1.0)
        )
    return stage


def create_network(
    layers: tuple[Layer, ...], stage: InputStage, context: ConversionContext
) -> Network:
    """Return the `Network` of `layers`, with the input statistics that follow from `stage`."""
    first_layer = find_blocks(stage.converted_blocks, AffineBlock)[0]
    position_count = context.token_count or math.prod(context.pixel_shape or ())
    batch_size = context.batch_norm_size and context.batch_norm_size // position_count
    channel_axis = context.tree.graph.channel_axes[first_layer.end] if context.pixel_shape else -1
    rms, similarity = _measure_input(
        stage.output, channel_axis, position_count * (batch_size or 1), context
    )
    input_width = first_layer.shape.fan_in
    input_variance = (rms / stage.gain) ** 2
    if stage.patch_embedding and isinstance(layers[0], Dense):
        input_width *= math.prod(first_layer.shape.kernel)
        input_variance /= layers[0].compute_weight_variance(1, 1)
    has_gated_layer = any(isinstance(layer, Gated) for layer, _ in iterate_leaves(layers))
    if not (context.token_count or context.pixel_shape or batch_size or has_gated_layer):
        return Network(layers, input_width=input_width, input_variance=input_variance)
    return Network(
        # The theory of several positions uses only the variance of a bias, not its law.
        map_dense_layers(lambda layer: replace_fields(layer, biases="gaussian"), layers),
        input_width=input_width,
        input_variance=input_variance,
        tokens=context.token_count,
        pixels=context.pixel_shape,
        batch=batch_size,
        input_similarity=similarity,
    )


def _measure_input(
    node: Node, channel_axis: int, position_count: int, context: ConversionContext
) -> tuple[float, float]:
    """Return the RMS of `node`, and the mean cosine similarity of two interacting positions in it.

    Each example has `position_count` such positions, with their units along `channel_axis`. The
    similarity is 0 if there is only one.
    """
    program = partial(_compute_input_moments, context.replay, node, channel_axis, position_count)
    moments = context.replay.backend.to_host(context.run_program(program))
    magnitude, mean_square, mean_square_of_sums = map(float, moments)
    rms = magnitude * math.sqrt(mean_square)
    if position_count == 1 or not rms:
        return rms, 0.0
    off_diagonal_sum = mean_square_of_sums / mean_square - position_count
    similarity = off_diagonal_sum / (position_count * (position_count - 1))
    return rms, min(max(similarity, 0.0), _MAX_SIMILARITY)


def _compute_input_moments(
    replay: Replay, node: Node, channel_axis: int, position_count: int
) -> tuple[Array, Array, Array]:
    """Return the largest magnitude in `node`, and two mean squares in units of it.

    They are those of its entries, and of their sums over `position_count` positions.
    """
    xp = replay.backend.xp
    signal, magnitude = rescale_array(replay.evaluate([node])[0])
    sums = xp.moveaxis(signal, channel_axis, -1)
    if position_count > 1:
        if sums.shape[0] == position_count != sums.shape[-2]:  # the token axis precedes the batch
            sums = xp.moveaxis(sums, 0, -2)
        sums = xp.sum(xp.reshape(sums, (-1, position_count, sums.shape[-1])), axis=1)
    return magnitude, xp.mean(signal * signal), xp.mean(sums * sums)
