"""Constructors of the standard architectures: `mlp`, `transformer` and `cnn`."""

import itertools
import math
from collections.abc import Iterable
from functools import partial

from isometry.errors import InvalidNetwork
from isometry.network.activation_function import ActivationFunction, ArrayFunction
from isometry.network.activations import activation as resolve_activation
from isometry.network.layers import (
    Attention,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Gated,
    Layer,
    Norm,
    Repeat,
    Residual,
    resolve_norm,
)
from isometry.network.limits import (
    MAX_DEPTH,
    MAX_DEPTH_WITH_POSITIONS,
    MAX_TOKENS,
    validate_count,
    validate_flag,
    validate_scale,
    validate_shape,
)
from isometry.network.network import Network
from isometry.validation import resolve_name

_SCALINGS = ("gpt2", "deepnorm")
_DEFAULT_HEAD_SIZE = 64
# These ratios of hidden units to width give a plain and a gated MLP equally many weights.
_HIDDEN_RATIO = 4
_GATED_HIDDEN_RATIO = 8 / 3
_WEIGHTED_LAYERS_PER_BLOCK = 3  # attention, and the two layers of the MLP


def mlp(
    depth: int | None = None,
    activation: str | ArrayFunction | ActivationFunction = "tanh",
    *,
    widths: Iterable[int] | None = None,
    weights: str = "orthogonal",
    sigma_w: float | None = None,
    sigma_b: float = 0.0,
    biases: str = "gaussian",
    input_variance: float = 1.0,
    residual: float | None = None,
    dropout: float = 0.0,
    norm: str | Norm | BatchNorm | None = None,
    readout: bool = False,
    singular_values: Iterable[float] | None = None,
    batch: int | None = None,
    input_similarity: float = 0.0,
) -> Network:
    """Return a multilayer perceptron with layers x' = dropout(activation(norm(W x + b))).

    Args:
        depth: The number of layers, all of equal width. Either it or `widths` is required.
        activation: A name, a NumPy callable, or the result of `isometry.activation`.
        widths: The width of the input, followed by that of each layer.
        weights: The distribution of W: "orthogonal" (Haar), or independent "gaussian", "uniform"
            or "rademacher" entries.
        sigma_w: The weight scale: the entries of W have variance sigma_w^2 / fan_in. The default
            is 1, or no rescaling if `singular_values` is set.
        sigma_b: The standard deviation of the biases.
        biases: The distribution of b: "gaussian", "uniform" or "rademacher".
        input_variance: The mean square of the input's entries.
        residual: If set, each layer is the branch of a block x + residual * layer(x).
        dropout: The dropout rate, in training mode.
        norm: The normalization before the activation: "layer", "rms", "batch" or such a layer.
        readout: Whether the last layer is only W x + b.
        singular_values: The singular values of each W, between two Haar rotations.
        batch: The number of examples, which `norm="batch"` requires.
        input_similarity: The cosine similarity between any two examples of the input.

    Returns:
        The description of the network.

    Raises:
        InvalidNetwork: If an argument is out of range, or the arguments are inconsistent.

    Example:
        >>> mlp(widths=[784, 512, 10], activation="gelu").depth
        2
    """
    runs, input_width = _group_equal_widths(depth, widths)
    activation = resolve_activation(activation)
    create_dense = partial(
        Dense,
        weights=weights,
        sigma_w=sigma_w,
        sigma_b=sigma_b,
        biases=biases,
        singular_values=singular_values,
    )
    readout_layers = []
    if validate_flag("readout", readout):
        width, layer_count = runs.pop()
        if layer_count > 1:
            runs.append((width, layer_count - 1))
        readout_layers.append(create_dense(width))
    dropout_layers = _create_dropout_layers(dropout)
    layers: list[Layer] = []
    for width, layer_count in runs:
        dense = create_dense(width, activation, norm=norm)
        block = _wrap_in_residual((dense, *dropout_layers), residual)
        layers += [Repeat(block, layer_count)] if layer_count > 1 else block
    return Network(
        (*layers, *readout_layers),
        input_width=input_width,
        input_variance=input_variance,
        batch=batch,
        input_similarity=input_similarity,
    )


def _group_equal_widths(
    depth: int | None, widths: Iterable[int] | None
) -> tuple[list[tuple[int | None, int]], int | None]:
    """Return (width, layer count) for each run of equal `widths`, and the input width.

    If `widths` is None, there is one run of `depth` layers, and both widths are None.
    """
    if depth is not None:
        depth = validate_count("depth", depth, MAX_DEPTH)
    if widths is None:
        if depth is None:
            raise InvalidNetwork("mlp requires depth or widths, got neither")
        return [(None, depth)], None
    if isinstance(widths, str) or not isinstance(widths, Iterable):
        raise InvalidNetwork(f"widths must be a list of integers, got {widths!r}")
    widths = [validate_count("each of widths", width) for width in widths]
    if len(widths) < 2:
        raise InvalidNetwork(
            f"widths must contain the input width and at least one layer width, got {widths}"
        )
    input_width, *layer_widths = widths
    if depth not in (None, len(layer_widths)):
        raise InvalidNetwork(
            f"depth={depth} is inconsistent with widths, which lists {len(layer_widths)} layers"
        )
    return [(width, len(list(run))) for width, run in itertools.groupby(layer_widths)], input_width


def _create_dropout_layers(rate: float) -> tuple[Layer, ...]:
    return () if rate == 0 else (Dropout(rate),)


def _wrap_in_residual(layers: tuple[Layer, ...], scale: float | None) -> tuple[Layer, ...]:
    return layers if scale is None else (Residual(layers, scale),)


def transformer(
    depth: int | None = None,
    width: int = 1024,
    heads: int | None = None,
    tokens: int = 128,
    *,
    causal: bool = False,
    rotary: bool | float = False,
    qk_norm: bool = False,
    key_value_heads: int | None = None,
    activation: str | ArrayFunction | ActivationFunction | None = None,
    gated: bool = False,
    hidden: int | None = None,
    norm: str | Norm | BatchNorm = "layer",
    post_norm: bool = False,
    scaling: str | None = None,
    logit_scale: float = 1.0,
    residual: float = 1.0,
    weights: str = "gaussian",
    sigma_w: float = 1.0,
    dropout: float = 0.0,
    input_variance: float = 1.0,
    input_similarity: float = 0.0,
) -> Network:
    """Return a transformer of `depth` blocks, each with an attention branch and an MLP branch.

    A pre-norm block applies a branch f as x + residual * f(norm(x)), and one more normalization
    follows the last block. A post-norm block applies it as norm(x + residual * f(x)).

    Args:
        depth: The number of blocks. It is required.
        width: The width of the residual stream.
        heads: The number of attention heads. By default each head has 64 channels.
        tokens: The sequence length.
        causal: Whether each token attends only to itself and to earlier tokens.
        rotary: True for rotary position embeddings with base 10,000, or another base.
        qk_norm: Whether queries and keys are RMS-normalized.
        key_value_heads: The number of key and value heads, for grouped-query attention.
        activation: The activation of the MLP. The default is GELU, or SiLU if `gated`.
        gated: Whether the MLP is a gated linear unit, as in SwiGLU.
        hidden: The hidden width of the MLP. The default is 4 * width, or 8/3 * width if `gated`.
        norm: The normalization: "layer", "rms", "batch" or such a layer.
        post_norm: Whether the blocks are post-norm instead of pre-norm.
        scaling: "gpt2" divides each branch by sqrt(2 depth) (Radford et al., 2019). "deepnorm" is
            post-norm, with the skip connection multiplied by (2 depth)^(1/4), and all weights but
            those of the queries and keys by (8 depth)^(-1/4) (Wang et al., 2022).
        logit_scale: The standard deviation of the attention logits, for inputs of mean square 1.
        residual: The multiplier of each branch, before `scaling`.
        weights: The distribution of the weight matrices, as for `mlp`.
        sigma_w: The weight scale of the MLP and of the value and output projections.
        dropout: The dropout rate at the end of each branch.
        input_variance: The mean square of the input's entries.
        input_similarity: The cosine similarity between any two input tokens.

    Returns:
        The description of the network.

    Raises:
        InvalidNetwork: If an argument is out of range, or `heads` does not divide `width`.

    Example:
        >>> transformer(12, width=768, tokens=1024, causal=True, scaling="gpt2").tokens
        1024
    """
    depth = validate_count("depth", depth, MAX_DEPTH_WITH_POSITIONS // _WEIGHTED_LAYERS_PER_BLOCK)
    width = validate_count("width", width)
    residual = validate_scale("residual", residual)
    sigma_w = validate_scale("sigma_w", sigma_w)
    post_norm = validate_flag("post_norm", post_norm)
    norm = resolve_norm(norm)
    scaling = scaling and resolve_name("scaling", scaling, _SCALINGS)
    if scaling == "gpt2":
        residual /= math.sqrt(2 * depth)
    elif scaling == "deepnorm":
        post_norm = True
        residual /= (2 * depth) ** 0.25  # equivalent to a larger skip, since a norm follows
        sigma_w /= (8 * depth) ** 0.25

    attention = Attention(
        _choose_head_count(width) if heads is None else heads,
        causal=causal,
        rotary=rotary,
        qk_norm=qk_norm,
        key_value_heads=key_value_heads,
        logit_scale=logit_scale,
        sigma_v=sigma_w,
        sigma_o=sigma_w,
        weights=weights,
    )
    hidden_ratio = _GATED_HIDDEN_RATIO if validate_flag("gated", gated) else _HIDDEN_RATIO
    hidden = round(hidden_ratio * width) if hidden is None else validate_count("hidden", hidden)
    up_projection: Dense
    if gated:
        up_projection = Gated(hidden, activation or "silu", weights=weights, sigma_w=sigma_w)
    else:
        up_projection = Dense(hidden, activation or "gelu", weights=weights, sigma_w=sigma_w)
    down_projection = Dense(width, weights=weights, sigma_w=sigma_w)

    dropout_layers = _create_dropout_layers(dropout)
    block: list[Layer] = []
    for branch in ((attention, *dropout_layers), (up_projection, down_projection, *dropout_layers)):
        if post_norm:
            block += [Residual(branch, residual), norm]
        else:
            block.append(Residual((norm, *branch), residual))
    blocks = Repeat(tuple(block), depth)
    return Network(
        (blocks,) if post_norm else (blocks, norm),
        input_width=width,
        input_variance=input_variance,
        tokens=tokens,
        input_similarity=input_similarity,
    )


def _choose_head_count(width: int) -> int:
    if width > _DEFAULT_HEAD_SIZE and width % _DEFAULT_HEAD_SIZE:
        raise InvalidNetwork(
            f"heads is required, since the default head size of {_DEFAULT_HEAD_SIZE} does not "
            f"divide width={width}"
        )
    return max(1, width // _DEFAULT_HEAD_SIZE)


def cnn(
    depth: int | None = None,
    activation: str | ArrayFunction | ActivationFunction = "relu",
    *,
    pixels: int | tuple[int, ...] = (32, 32),
    kernel: int | tuple[int, ...] = 3,
    padding: str = "zeros",
    weights: str = "orthogonal",
    sigma_w: float = 1.0,
    sigma_b: float = 0.0,
    norm: str | Norm | BatchNorm | None = None,
    batch: int | None = None,
    residual: float | None = None,
    dropout: float = 0.0,
    input_variance: float = 1.0,
    input_similarity: float = 0.0,
) -> Network:
    """Return a convolutional network with layers x' = dropout(activation(norm(conv(x) + b))).

    Args:
        depth: The number of layers, all with equally many channels. It is required.
        activation: A name, a NumPy callable, or the result of `isometry.activation`.
        pixels: The length of a 1-D input, or the two sides of an image.
        kernel: The odd kernel size: one for all axes, or one per axis.
        padding: "zeros" or "circular".
        weights: The distribution of the kernels, as for `mlp`. "orthogonal" is delta-orthogonal.
        sigma_w: The weight scale: entries have variance sigma_w^2 / fan_in.
        sigma_b: The standard deviation of the biases.
        norm: The normalization before the activation: "layer", "rms", "batch" or such a layer.
        batch: The number of examples.
        residual: If set, each layer is the branch of a block x + residual * layer(x).
        dropout: The dropout rate, in training mode.
        input_variance: The mean square of the input's entries.
        input_similarity: The cosine similarity between any two positions of the input.

    Returns:
        The description of the network.

    Raises:
        InvalidNetwork: If an argument is out of range, or the arguments are inconsistent.

    Example:
        >>> cnn(20, pixels=(8, 8), weights="gaussian", norm="batch", batch=16).position_count
        1024
    """
    convolution = Conv(
        activation=activation,
        kernel=kernel,
        padding=padding,
        weights=weights,
        sigma_w=sigma_w,
        sigma_b=sigma_b,
        norm=norm,
    )
    block = _wrap_in_residual((convolution, *_create_dropout_layers(dropout)), residual)
    return Network(
        (Repeat(block, validate_count("depth", depth, MAX_DEPTH_WITH_POSITIONS)),),
        input_variance=input_variance,
        pixels=validate_shape("pixels", pixels, MAX_TOKENS),
        batch=batch,
        input_similarity=input_similarity,
    )
