"""Conversion of an attention block to an `Attention` layer.

The mask and the rotary embedding are identified by evaluating the block on queries and keys that
are the same at every token.
"""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import minimize_scalar

from isometry.array_types import Array, FloatArray
from isometry.conversion.context import ConversionContext, create_block_error, fill_node
from isometry.conversion.dense import create_dense_layer, get_sigma_w, validate_unbiased
from isometry.graph.attention_rows import compute_attention_rows, select_queries
from isometry.graph.blocks import AffineBlock, AttentionBlock, Chain
from isometry.graph.primitives import Node
from isometry.graph.replay import Replay
from isometry.network.layers import Attention

_MIN_ROTARY_BASE = 2.0
_MAX_ROTARY_BASE = 1e9
_LOG_BASE_STEP = 0.1  # of the grid search that precedes the local minimization
# The RMS error allowed in the mean cosine, so that a model may rescale its lowest frequencies.
_MAX_ROTARY_FIT_ERROR = 0.02
_MASK_QUERY_COUNT = 64  # the rows of the attention weights that are compared with each mask
_MASK_TOLERANCE = 1e-4
_MIN_ROTARY_RANGE = 1e-5  # of the mean cosine: a smaller one is rounding in single precision
# Over longer distances, the fit's error has minima that are narrower than the grid's step.
_MAX_DISTANCE_COUNT = 64


class _AttentionPattern(NamedTuple):
    """The small arrays that identify the mask and the position embedding of an attention block.

    Attributes:
        is_uniform: Whether zero queries attend equally to all keys.
        is_causal: Whether they attend equally to the keys up to their own position.
        logits_by_distance: The last query's logits if all queries and keys are equal, nearest
            key first.
    """

    is_uniform: Array
    is_causal: Array
    logits_by_distance: Array


def create_attention_layer(
    block: AttentionBlock, input_gain: float, context: ConversionContext
) -> Attention:
    """Return the layer for `block` on an input times `input_gain`, with an output gain of 1."""
    queries, keys, values = _find_projections(block, context)
    token_count = block.key_count
    if context.token_count not in (None, token_count):
        raise create_block_error(
            block,
            f"is attention over {token_count} tokens, but an earlier one has {context.token_count}",
        )
    context.token_count = token_count
    has_qk_norm = _has_qk_norm(block)
    projections = queries, keys, values
    layers = [create_dense_layer(projection, context) for projection in projections]
    for projection, layer in zip(projections, layers, strict=True):
        validate_unbiased(projection, layer, context)
    query_gain, key_gain, value_gain = (input_gain * get_sigma_w(layer) for layer in layers)
    pattern = context.read_measurement(_measure_pattern, block)
    if not (pattern.is_uniform or pattern.is_causal):
        raise create_block_error(
            block, "is attention with a bias on its logits, or a mask that is not causal"
        )
    logits = pattern.logits_by_distance.astype(float)
    logit_scale = abs(float(logits[0])) / math.sqrt(block.head_size)
    if not has_qk_norm:
        logit_scale *= query_gain * key_gain
    return Attention(
        values.shape.fan_in // block.head_size,
        causal=not pattern.is_uniform,
        rotary=_identify_rotary_base(block, logits / logits[0]),
        qk_norm=has_qk_norm,
        key_value_heads=keys.shape.fan_out // block.head_size,
        logit_scale=logit_scale,
        sigma_v=value_gain,
        weights=layers[-1].weights,
    )


def _find_projections(
    block: AttentionBlock, context: ConversionContext
) -> tuple[AffineBlock, AffineBlock, AffineBlock]:
    """Return the query, key and value projections of the self-attention `block`."""
    projections = [_get_projection(block, branch) for branch in block.branches]
    inputs = {context.tree.get_origin(projection.start) for projection in projections}
    shape = block.weights_shape
    if len(projections) != 3 or len(inputs) > 1 or block.key_axis != -1 or shape[-1] != shape[-2]:
        raise create_block_error(block, "is attention, but not self-attention over one sequence")
    # With grouped-query attention, the keys are narrower than the queries.
    queries, keys = sorted(projections[:2], key=lambda projection: -projection.shape.fan_out)
    values = projections[2]
    if queries.shape.fan_out != values.shape.fan_in or keys.shape.fan_out != values.shape.fan_out:
        raise create_block_error(
            block,
            f"is attention with input, query, key and value widths {values.shape.fan_in}, "
            f"{queries.shape.fan_out}, {keys.shape.fan_out} and {values.shape.fan_out}; expected "
            "the first two to be equal, and the last two",
        )
    return queries, keys, values


def _get_projection(block: AttentionBlock, branch: Chain) -> AffineBlock:
    """Return the dense layer that starts `branch`, if only norms and rearrangements follow it.

    Otherwise, raise `UnsupportedModel` for the attention `block`.
    """
    match branch:
        case [AffineBlock(is_convolution=False) as projection, *others] if all(
            other.is_rearrangement or other.is_norm for other in others
        ):
            return projection
    raise create_block_error(
        block, "is attention whose queries, keys and values are not one dense layer each"
    )


def _has_qk_norm(block: AttentionBlock) -> bool:
    """Return whether `block` normalizes its queries and keys, or raise for any other norms."""
    has_query_norm, has_key_norm, has_value_norm = (
        any(inner.is_norm for inner in branch) for branch in block.branches
    )
    if has_query_norm != has_key_norm or has_value_norm:
        raise create_block_error(
            block, "is attention with a norm on its values, or on only one of its queries and keys"
        )
    return has_query_norm


def _measure_pattern(block: AttentionBlock, context: ConversionContext) -> _AttentionPattern:
    outputs = [projection.end for projection in _find_projections(block, context)]
    replay = replace(context.replay, precision="float32")  # no weight matrix is evaluated
    return context.run_program(partial(_compute_pattern, replay, block, outputs))


def _compute_pattern(
    replay: Replay, block: AttentionBlock, projection_outputs: list[Node]
) -> _AttentionPattern:
    """Return the pattern of `block`, from chosen values of its three `projection_outputs`."""
    xp = replay.backend.xp
    device = replay.backend.device
    zeros = {node: fill_node(replay, node, 0.0) for node in projection_outputs}
    query_indices = select_queries(block, _MASK_QUERY_COUNT)
    weights = compute_attention_rows(block, replay, zeros, query_indices).weights
    last_keys = xp.asarray(query_indices[:, None], device=device)
    is_visible = xp.arange(block.key_count, device=device) <= last_keys
    causal_errors = xp.where(is_visible, weights * (last_keys + 1) - 1, weights)

    signs = {}
    for node in projection_outputs:
        is_odd = xp.reshape(xp.arange(node.size, device=device) % 2 == 1, node.shape)
        signs[node] = xp.where(is_odd, -1.0, zeros[node] + 1)
    logits = compute_attention_rows(block, replay, signs, query_indices[-1:]).logits
    last_row = xp.reshape(logits, (-1, block.key_count))[-1]
    return _AttentionPattern(
        is_uniform=xp.max(xp.abs(weights * block.key_count - 1)) < _MASK_TOLERANCE,
        is_causal=xp.max(xp.abs(causal_errors)) < _MASK_TOLERANCE,
        logits_by_distance=xp.flip(last_row[-_MAX_DISTANCE_COUNT:]),
    )


def _identify_rotary_base(block: AttentionBlock, mean_cosines: FloatArray) -> bool | float:
    """Return the rotary base that gives `mean_cosines` by distance, or False if they are equal.

    Raises `UnsupportedModel` if no base fits on all `block.head_size` channels.
    """
    if np.ptp(mean_cosines) < _MIN_ROTARY_RANGE:
        return False
    base, error = _fit_rotary_base(block.head_size, tuple(mean_cosines.tolist()))
    if not error < _MAX_ROTARY_FIT_ERROR:
        raise create_block_error(
            block, "is attention whose position embedding is not rotary on every channel"
        )
    return max(_MIN_ROTARY_BASE, float(f"{base:.3g}"))


@lru_cache(maxsize=8)  # the layers of a model usually share their embedding
def _fit_rotary_base(head_size: int, mean_cosines: tuple[float, ...]) -> tuple[float, float]:
    """Return the base that best fits `mean_cosines` for `head_size` channels, and its RMS error."""
    exponents = np.arange(0, head_size, 2) / head_size
    distances = np.arange(len(mean_cosines))
    expected = np.array(mean_cosines)

    def compute_fit_error(log_base: float) -> float:
        angles = np.outer(distances, np.exp(-log_base * exponents))
        return float(np.sqrt(np.mean((np.cos(angles).mean(axis=1) - expected) ** 2)))

    grid = np.arange(math.log(_MIN_ROTARY_BASE), math.log(_MAX_ROTARY_BASE), _LOG_BASE_STEP)
    estimate = min(grid, key=compute_fit_error)
    bounds = estimate - _LOG_BASE_STEP, estimate + _LOG_BASE_STEP
    result = minimize_scalar(compute_fit_error, bounds=bounds, options={"xatol": 1e-7})
    return math.exp(result.x), float(result.fun)
