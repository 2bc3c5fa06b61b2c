"""Conversion of a convolution that preserves its spatial shape to a `Conv` layer."""

import math
from functools import partial

import numpy as np

from isometry.array_types import Array
from isometry.conversion.context import ConversionContext, create_block_error, fill_node
from isometry.conversion.dense import create_dense_layer, get_sigma_w, is_delta_kernel
from isometry.graph.blocks import AffineBlock, Block
from isometry.graph.primitives import Convolve, Node
from isometry.graph.replay import Replay
from isometry.network.layers import Conv


def create_conv_layer(block: AffineBlock, first_block: Block, context: ConversionContext) -> Conv:
    """Return the layer for `block`. `first_block` is its separate padding, or else `block`.

    A kernel whose only nonzero tap is the center, such as a delta-orthogonal one, becomes 1 x 1.
    """
    pixel_shape = _infer_pixel_shape(block, first_block, context)
    context.pixel_shape = pixel_shape
    is_delta = is_delta_kernel(block, context)
    layer = create_dense_layer(block, context)
    padding = "zeros"
    if not is_delta:
        if layer.weights == "orthogonal":
            raise create_block_error(
                block, "has a kernel that is orthogonal as a whole; expected a delta-orthogonal one"
            )
        padding = _probe_padding(block, first_block, pixel_shape, context)
    return Conv(
        layer.width,
        kernel=1 if is_delta else block.shape.kernel,
        padding=padding,
        weights=layer.weights,
        sigma_w=get_sigma_w(layer),
        sigma_b=layer.sigma_b,
    )


def _infer_pixel_shape(
    block: AffineBlock, first_block: Block, context: ConversionContext
) -> tuple[int, ...]:
    """Return the spatial shape that `block` preserves, or raise if `block` is unsupported.

    `first_block` is its separate padding, or else `block`. The shape must equal
    `context.pixel_shape` if that is set.
    """
    shape = block.shape
    node = block.nodes[0]
    assert isinstance(node.primitive, Convolve)
    dilation = node.primitive.dilation
    if max(*shape.stride, *dilation) > 1 or shape.transposed or len(shape.kernel) > 2:
        raise create_block_error(
            block,
            "is a strided, dilated, transposed or three-dimensional convolution "
            f"(kernel={shape.kernel}, stride={shape.stride}, dilation={dilation})",
        )
    other_lengths = np.delete(node.shape, node.primitive.channel_axis)
    pixel_shape = tuple(other_lengths[-len(shape.kernel) :].tolist())
    preserves_size = first_block.start.size * shape.fan_out == block.end.size * shape.fan_in
    has_odd_kernel = all(length % 2 for length in shape.kernel)
    if not (preserves_size and has_odd_kernel) or context.pixel_shape not in (None, pixel_shape):
        raise create_block_error(
            block,
            "is a convolution that has an even kernel or changes the size of the image "
            f"(kernel={shape.kernel}, output size {pixel_shape})",
        )
    return pixel_shape


def _probe_padding(
    block: AffineBlock, first_block: Block, pixel_shape: tuple[int, ...], context: ConversionContext
) -> str:
    """Return the padding mode of `block`, from an all-ones kernel's responses to two test images.

    The images are applied at the input of `first_block`, and have the spatial shape `pixel_shape`.
    """
    prober = context.tree.prober
    replay = Replay(prober.graph, "float32")
    program = partial(_compute_padding_responses, replay, first_block.start, block)
    impulse_sum, response_range = prober.compute_cached(
        (_probe_padding, prober.compute_signature(first_block.start, block.end)),
        lambda: replay.backend.to_host(context.run_program(program)),
    )
    corner_read_count = round(float(impulse_sum) / block.shape.fan_out)
    has_partial_windows = response_range > 0.5  # the responses are integers, up to rounding
    window = block.shape.kernel
    if has_partial_windows:
        if corner_read_count == math.prod(np.minimum(np.floor_divide(window, 2) + 1, pixel_shape)):
            return "zeros"
    elif corner_read_count == math.prod(window):
        return "circular"
    raise create_block_error(block, "is a convolution whose padding is neither zeros nor circular")


def _compute_padding_responses(
    replay: Replay, start: Node, block: AffineBlock
) -> tuple[Array, Array]:
    """Return two statistics of the responses of `block` with an all-ones kernel, from `start`.

    They are the sum for an impulse in a corner, and the range for an all-ones image.
    """
    xp = replay.backend.xp
    parameters = {block.weight.node: fill_node(replay, block.weight.node, 1.0)}
    if block.bias:
        parameters[block.bias.node] = fill_node(replay, block.bias.node, 0.0)
    ones = fill_node(replay, start, 1.0)
    is_corner = xp.reshape(xp.arange(start.size, device=replay.backend.device) == 0, start.shape)
    zero_response, impulse_response, ones_response = (
        replay.evaluate([block.end], parameters | {start: image})[0]
        for image in (0 * ones, is_corner * ones, ones)
    )
    return xp.sum(impulse_response - zero_response), xp.max(ones_response) - xp.min(ones_response)
