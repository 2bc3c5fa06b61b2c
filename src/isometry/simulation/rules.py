"""The simulation of each layer type, in one table that dispatches on the layer's class.

A rule samples the layer's weights, and advances a `ForwardState` through the layer. The same rule
serves one position or several. The order in which a rule samples is part of the result of a seed,
and stored trials depend on it.
"""

import itertools
import math
from collections.abc import Iterable
from functools import singledispatch

import numpy as np
from scipy import special

from isometry.array_types import FloatArray
from isometry.errors import InvalidNetwork
from isometry.network.layers import (
    Attention,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Gated,
    Layer,
    LayerNorm,
    Repeat,
    Residual,
    RMSNorm,
)
from isometry.simulation.factors import Jvp, ResidualFactor
from isometry.simulation.signal import ScaledSignal, evaluate_norm
from isometry.simulation.state import ForwardState
from isometry.simulation.trial import sample_weights


def simulate_layers(layers: Iterable[Layer], state: ForwardState) -> None:
    """Advance `state` through `layers`, with newly sampled weights."""
    for layer in layers:
        simulate_layer(layer, state)
        state.validate_signal()


@singledispatch
def simulate_layer(layer: Layer, state: ForwardState) -> None:
    """Advance `state` through `layer`, by the rule that is registered for its class."""
    raise InvalidNetwork(f"no simulation rule is registered for {type(layer).__name__}")


@simulate_layer.register
def _simulate_repeat(layer: Repeat, state: ForwardState) -> None:
    for _ in range(layer.times):
        simulate_layers(layer.layers, state)


@simulate_layer.register
def _simulate_residual(layer: Residual, state: ForwardState) -> None:
    branch = state.create_branch()
    simulate_layers(layer.branch, branch)
    term = ScaledSignal(branch.signal.unit, branch.signal.log_rms + math.log(layer.scale))
    state.advance(state.signal + term, ResidualFactor(branch.jacobian.to_factor(), layer.scale))


@simulate_layer.register
def _simulate_dropout(layer: Dropout, state: ForwardState) -> None:
    is_kept = state.trial.rng.random(state.signal.shape) >= layer.rate
    state.apply_diagonal(is_kept.astype(float), -math.log1p(-layer.rate), is_free=False)


@simulate_layer.register
def _simulate_norm(layer: LayerNorm | RMSNorm | BatchNorm, state: ForwardState) -> None:
    state.apply_norm(layer)


@simulate_layer.register
def _simulate_dense(layer: Dense, state: ForwardState) -> None:
    state.apply_affine(layer)
    _apply_norm_and_activation(layer, state)


def _apply_norm_and_activation(layer: Dense, state: ForwardState) -> None:
    if layer.norm is not None:
        state.apply_norm(layer.norm)
    state.apply_activation(layer.activation)


@simulate_layer.register
def _simulate_conv(layer: Conv, state: ForwardState) -> None:
    window_shape = layer.get_window_shape(len(state.network.pixels or ()))
    if math.prod(window_shape) == 1:
        state.apply_affine(layer)
    else:
        convolve = _sample_convolution(layer, window_shape, state)
        state.apply_map(convolve(state.signal.to_values()[..., None])[..., 0], convolve)
        state.signal += state.sample_bias(layer, state.signal.shape[1])
    _apply_norm_and_activation(layer, state)


def _sample_convolution(layer: Conv, window_shape: tuple[int, ...], state: ForwardState) -> Jvp:
    """Return the convolution of `layer` as an operator, with one matrix per kernel offset.

    The kernel has the shape `window_shape`. `state` supplies the input shape and the random
    generator.
    """
    pixels = state.network.pixels or ()
    offsets = list(itertools.product(*map(range, window_shape)))
    columns = state.signal.shape[1]
    rows = state.trial.compute_output_width(layer, columns)
    log_gain = math.log(layer.compute_weight_variance(columns, rows) / len(offsets)) / 2
    matrices = [
        sample_weights(layer.weights, rows, columns, log_gain, state.trial.backend).to_numpy()
        for _ in offsets
    ]
    padding = [(0, 0), *((side // 2, side // 2) for side in window_shape), (0, 0), (0, 0)]

    def apply_convolution(tangents: FloatArray) -> FloatArray:
        images = tangents.reshape(-1, *pixels, *tangents.shape[1:])
        padded = np.pad(images, padding, "wrap" if layer.padding == "circular" else "constant")
        output = np.zeros((*images.shape[:-2], rows, tangents.shape[-1]))
        for offset, matrix in zip(offsets, matrices, strict=True):
            output += matrix @ padded[:, *map(slice, offset, np.add(offset, pixels), strict=True)]
        return output.reshape(len(tangents), rows, -1)

    return apply_convolution


@simulate_layer.register
def _simulate_gated(layer: Gated, state: ForwardState) -> None:
    gate, linear = state.create_branch(), state.create_branch()
    gate.apply_affine(layer)
    linear.apply_affine(layer)
    gate_inputs, linear_values = gate.signal.to_values(), linear.signal.to_values()
    gate_factor, linear_factor = gate.jacobian.to_factor(), linear.jacobian.to_factor()
    gate_values = layer.activation.function(gate_inputs)
    gate_derivatives = layer.activation.compute_derivative(gate_inputs) * linear_values

    def compute_jvp(tangents: FloatArray) -> FloatArray:
        gate_term = gate_derivatives[..., None] * gate_factor.apply(tangents)
        return gate_term + gate_values[..., None] * linear_factor.apply(tangents)

    state.apply_map(gate_values * linear_values, compute_jvp)


@simulate_layer.register
def _simulate_attention(layer: Attention, state: ForwardState) -> None:
    token_count, width = state.signal.shape
    value_width = layer.compute_value_width(width)
    query_matrix, key_matrix, value_matrix, output_matrix = (
        sample_weights(layer.weights, rows, width, 0.0, state.trial.backend).to_numpy()
        for rows in (width, value_width, value_width, width)
    )
    inputs = state.signal.to_values()[..., None]
    queries, query_jvp = _compute_queries_or_keys(layer, query_matrix, inputs)
    keys, key_jvp = _compute_queries_or_keys(layer, key_matrix, inputs)
    values = _split_heads(layer, value_matrix @ inputs, width)

    logit_factor = layer.logit_scale / math.sqrt(layer.compute_head_size(width))
    logits = logit_factor * queries @ keys.mT
    if layer.causal:
        logits = np.where(np.tri(token_count, dtype=bool), logits, -np.inf)
    probabilities = special.softmax(logits, axis=-1)
    state.entropies.append(float(special.entr(probabilities).sum(axis=-1).mean()))

    def project_output(head_outputs: FloatArray) -> FloatArray:
        concatenated = head_outputs.transpose(2, 0, 3, 1).reshape(token_count, width, -1)
        return layer.sigma_v * layer.sigma_o * output_matrix @ concatenated

    def compute_jvp(tangents: FloatArray) -> FloatArray:
        logit_tangents = logit_factor * (
            query_jvp(tangents) @ keys.mT + queries @ key_jvp(tangents).mT
        )
        mean_tangents = np.sum(probabilities * logit_tangents, axis=-1, keepdims=True)
        probability_tangents = probabilities * (logit_tangents - mean_tangents)
        value_tangents = _split_heads(layer, value_matrix @ tangents, width)
        return project_output(probability_tangents @ values + probabilities @ value_tangents)

    state.apply_map(project_output(probabilities @ values)[..., 0], compute_jvp)


def _split_heads(layer: Attention, projection: FloatArray, width: int) -> FloatArray:
    """Return `projection` with the axes (heads, directions, tokens, channels).

    `layer` and its input `width` define the heads. Key and value heads are repeated for the query
    heads that share them.
    """
    token_count, _, direction_count = projection.shape
    heads = projection.reshape(token_count, -1, layer.compute_head_size(width), direction_count)
    heads = heads.transpose(1, 3, 0, 2)
    return np.repeat(heads, layer.heads // len(heads), axis=0)


def _compute_queries_or_keys(
    layer: Attention, matrix: FloatArray, inputs: FloatArray
) -> tuple[FloatArray, Jvp]:
    """Return the heads of `matrix` @ `inputs` after QK norm and rotary embedding, and their JVP.

    `layer` defines the heads and whether each of the two operations applies.
    """
    width = inputs.shape[1]
    head_size = layer.compute_head_size(width)
    projection = matrix @ inputs
    if layer.qk_norm:
        head_signal = ScaledSignal.from_values(projection.reshape(-1, head_size))
        normalized, norm_factor = evaluate_norm(RMSNorm(), head_signal)
        projection = normalized.to_values().reshape(projection.shape)

    def compute_jvp(tangents: FloatArray) -> FloatArray:
        tangents = matrix @ tangents
        if layer.qk_norm:
            head_tangents = tangents.reshape(-1, head_size, tangents.shape[-1])
            tangents = norm_factor.apply(head_tangents).reshape(tangents.shape)
        return _apply_rotary_embedding(_split_heads(layer, tangents, width), layer.rotary)

    heads = _split_heads(layer, projection, width)
    return _apply_rotary_embedding(heads, layer.rotary), compute_jvp


def _apply_rotary_embedding(heads: FloatArray, base: float) -> FloatArray:
    """Rotate each pair of channels in `heads` by the token index times its frequency.

    The frequencies are powers of `base`. If it is 0, `heads` is returned unchanged.
    """
    if not base:
        return heads
    token_count, head_size = heads.shape[-2:]
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    angles = np.outer(np.arange(token_count), frequencies)
    rotated = (heads[..., ::2] + 1j * heads[..., 1::2]) * np.exp(1j * angles)
    return np.concatenate([rotated.real, rotated.imag], axis=-1)
