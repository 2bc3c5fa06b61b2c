"""Samples of activations, and the reductions that turn them into a few numbers on the device.

Every function here is pure, so it can run within `Backend.run_program`. A reduction that accepts
leading axes treats each matrix separately, so that `reduce_in_batches` can stack equal layers.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from array_api_compat import array_namespace, device as get_device

from isometry.array_types import Array
from isometry.diagnostics.thresholds import Thresholds

_MAX_SQUARED_DERIVATIVE = 1e18  # the variance squares this again, and must stay within float32
_PROJECTION_COUNT = 8  # enough to tell the weights of two units apart


class UnitSummary(NamedTuple):
    """The evidence in a sample of a layer's outputs that its weights may be degenerate.

    Attributes:
        duplicate_fraction: The fraction of units whose outputs repeat another's, up to a bias.
        has_equal_rows: Whether all the sampled output vectors that are not zero are equal.
    """

    duplicate_fraction: Any
    has_equal_rows: Any


def sample_rows(value: Array, axis: int, row_count: int) -> Array:
    """Return a copy of about `row_count` evenly spaced vectors of `value` along `axis`, as rows.

    The rows have at least single precision.
    """
    xp = array_namespace(value)
    vectors = xp.moveaxis(value, axis, -1)
    vector_count = math.prod(vectors.shape[:-1])
    stride = vector_count // row_count | 1  # an odd stride rarely stays in one column of an image
    if axis in (-1, value.ndim - 1):
        rows = xp.reshape(vectors, (vector_count, value.shape[-1]))[::stride]
    else:  # the reshape would copy all of `value`
        indices = xp.arange(0, vector_count, stride, device=get_device(vectors))
        coordinates = []
        for length in reversed(vectors.shape[:-1]):
            coordinates.append(indices % length)
            indices = indices // length
        rows = vectors[tuple(reversed(coordinates))]
    return to_single_precision(rows, copy=True)


def sample_entries(value: Array, count: int) -> Array:
    """Return a copy of about `count` evenly spaced entries of `value`, as a vector."""
    return sample_rows(value[..., None], -1, count)[:, 0]


def to_single_precision(array: Array, copy: bool = False) -> Array:
    """Return the real part of `array` in float32, or in float64 if it has that precision."""
    xp = array_namespace(array)
    if xp.isdtype(array.dtype, "complex floating"):
        array = xp.real(array)
    return xp.astype(array, xp.float64 if array.dtype == xp.float64 else xp.float32, copy=copy)


def reduce_in_batches(
    reduce: Callable[..., tuple[Array, ...]], arguments: Mapping[int, tuple[Array, ...]]
) -> list[dict[str, Any]]:
    """Return `reduce` of each tuple in `arguments`, with one call for all those of equal shapes.

    `unpack_batches` converts the result on the host.
    """
    batches: defaultdict[Hashable, list[int]] = defaultdict(list)
    for key, arrays in arguments.items():
        signature = tuple((array.shape, array.dtype, get_device(array)) for array in arrays)
        batches[signature].append(key)
    results = []
    for keys in batches.values():
        columns = zip(*(arguments[key] for key in keys), strict=True)
        stacks = (array_namespace(column[0]).stack(column) for column in columns)
        # A dict's keys are not arrays, so they leave a compiled program unchanged.
        results.append({"keys": {tuple(keys): None}, "values": reduce(*stacks)})
    return results


def unpack_batches(batches: list[dict[str, Any]]) -> dict[int, tuple[Any, ...]]:
    """Return the results in `batches`, which `reduce_in_batches` returned, by their keys."""
    return {
        key: values
        for batch in batches
        for keys in batch["keys"]
        for key, values in zip(keys, zip(*batch["values"], strict=True), strict=True)
    }


def reduce_derivatives(
    thresholds: Thresholds, preactivations: Array, derivatives: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the statistics of an activation function, from samples with a column for each unit.

    `derivatives` are those at `preactivations`, divided by the largest that the function has near
    0. `thresholds` defines when units are dead, saturated or mirrored.

    Returns:
        Whether each unit is active in any row, the fraction of values that are saturated, the
        spread of the squared derivatives, and whether the units are mirrored.
    """
    xp = array_namespace(derivatives)
    axes = (-2, -1)
    squares = derivatives**2
    squares = xp.where(xp.isnan(squares), 0.0, xp.clip(squares, max=_MAX_SQUARED_DERIVATIVE))
    is_active = xp.max(squares, axis=-2) >= thresholds.dead_squared_derivative
    is_saturated = squares < thresholds.saturated_squared_derivative
    saturated_fraction = xp.mean(xp.astype(is_saturated, squares.dtype), axis=axes)
    mean = xp.mean(squares, axis=axes, keepdims=True)
    spread = _compute_variance(squares / xp.where(mean > 0, mean, 1.0), axes)

    half = preactivations.shape[-1] // 2
    is_mirrored = xp.zeros_like(spread, dtype=xp.bool)
    if half:
        sums = preactivations[..., :half] + preactivations[..., half : 2 * half]
        magnitude = xp.max(xp.abs(preactivations), axis=axes)
        is_mirrored = xp.max(xp.abs(sums), axis=axes) < thresholds.mirror_tolerance * magnitude
    return is_active, saturated_fraction, spread, is_mirrored


def reduce_layer_outputs(thresholds: Thresholds, outputs: Array) -> UnitSummary:
    """Return the summary of `outputs`, a sample with a column for each unit, under `thresholds`."""
    xp = array_namespace(outputs)
    magnitude = xp.max(xp.abs(outputs), axis=(-2, -1), keepdims=True)
    # Remove each unit's bias, and round to about 3 digits of the largest entry.
    step = 10.0 ** -xp.trunc(3 - xp.log10(xp.where(magnitude > 0, magnitude, 1.0)))
    rounded = xp.round((outputs - xp.mean(outputs, axis=-2, keepdims=True)) / step)
    return UnitSummary(_compute_duplicate_fraction(rounded, thresholds), has_equal_rows(outputs))


def has_equal_rows(matrix: Array) -> Array:
    """Return whether all the rows of `matrix` that are not zero are equal."""
    xp = array_namespace(matrix)
    is_nonzero = xp.any(matrix != 0, axis=-1, keepdims=True)
    maxima = xp.max(xp.where(is_nonzero, matrix, -math.inf), axis=-2)
    minima = xp.min(xp.where(is_nonzero, matrix, math.inf), axis=-2)
    return xp.all(maxima <= minima, axis=-1)


def compute_duplicate_unit_fraction(weight: Array, thresholds: Thresholds) -> Array:
    """Return the fraction of the units that repeat another's `weight`, within `thresholds`.

    `weight` has the layout (groups, fan_out, fan_in, taps).
    """
    xp = array_namespace(weight)
    matrices = to_single_precision(xp.reshape(weight, (*weight.shape[:2], -1)))
    noise = _create_noise(matrices, (matrices.shape[-1], _PROJECTION_COUNT))
    return xp.mean(_compute_duplicate_fraction(xp.matrix_transpose(matrices @ noise), thresholds))


def reduce_logits(logits: Array) -> tuple[Array, Array]:
    """Return the standard deviation of each row of `logits`, and its margin.

    The margin is the largest entry minus the next. A single column gives its magnitude twice.
    """
    xp = array_namespace(logits)
    if logits.shape[-1] == 1:
        return xp.abs(logits[:, 0]), xp.abs(logits[:, 0])
    columns = xp.arange(logits.shape[-1], device=get_device(logits))
    is_largest = columns == xp.argmax(logits, axis=-1, keepdims=True)
    margins = xp.max(logits, axis=-1) - xp.max(xp.where(is_largest, -math.inf, logits), axis=-1)
    return xp.sqrt(_compute_variance(logits, -1)), margins


def _compute_variance(array: Array, axis: int | tuple[int, ...]) -> Array:
    """Return the variance along `axis` in two passes, several times faster than PyTorch's."""
    xp = array_namespace(array)
    return xp.mean((array - xp.mean(array, axis=axis, keepdims=True)) ** 2, axis=axis)


def _compute_duplicate_fraction(matrix: Array, thresholds: Thresholds) -> Array:
    """Return the fraction of the columns of `matrix` that repeat another, within `thresholds`."""
    xp = array_namespace(matrix)
    # Sorting by a random projection makes equal columns adjacent.
    projections = xp.sum(matrix * _create_noise(matrix, (matrix.shape[-2], 1)), axis=-2)
    order = xp.broadcast_to(xp.argsort(projections, axis=-1)[..., None, :], matrix.shape)
    columns = xp.take_along_axis(matrix, order, axis=-1)
    differences = xp.max(xp.abs(columns[..., 1:] - columns[..., :-1]), axis=-2)
    magnitudes = xp.max(xp.abs(columns[..., 1:]), axis=-2)
    is_duplicate = differences <= thresholds.duplicate_tolerance * magnitudes
    return xp.sum(xp.astype(is_duplicate, matrix.dtype), axis=-1) / matrix.shape[-1]


def _create_noise(like: Array, shape: tuple[int, int]) -> Array:
    """Return fixed pseudorandom values of `shape`, with the dtype and the device of `like`."""
    xp = array_namespace(like)
    indices = xp.arange(2, 2 + math.prod(shape), dtype=like.dtype, device=get_device(like))
    return xp.reshape(xp.sin(1e4 * xp.sqrt(indices)), shape)
