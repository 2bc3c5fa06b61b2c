"""Conversion of one weight matrix and its bias to a `Dense` layer.

The theory assumes that each matrix is an independent sample from a known weight law. This module
identifies that law, and rejects a matrix that is tied, trained or otherwise structured.
"""

import math
from functools import partial

from isometry.array_types import Array
from isometry.conversion.context import ConversionContext, create_block_error, evaluate_operand
from isometry.conversion.weight_statistics import (
    EntryStatistics,
    MatrixStatistics,
    compute_entry_statistics,
    compute_fingerprint,
    compute_matrix_statistics,
    estimate_largest_eigenvalue,
    is_mirrored,
)
from isometry.graph.blocks import AffineBlock
from isometry.graph.operands import OperandView
from isometry.graph.replay import Replay
from isometry.network.layers import Dense

_KURTOSIS_BY_LAW = {"rademacher": 1.0, "uniform": 1.8, "gaussian": 3.0}
_MAX_BIAS_MEAN_ERRORS = 5  # standard errors: a larger mean was not sampled around zero
_MIN_BIAS_COUNT = 32  # fewer biases do not determine their law
# A smaller matrix can be mirrored, or have a high kurtosis, by chance.
_MIN_MIRROR_TEST_SIZE = 65
_MIN_KURTOSIS_TEST_SIZE = 257
_MAX_KURTOSIS = 6.0  # twice that of a Gaussian
# The eigenvalue variance of an orthogonal matrix's Gram matrix, as a fraction of a random one's.
_MAX_ORTHOGONAL_VARIANCE = 1e-3
_MAX_EDGE_DEVIATIONS = 3  # Tracy-Widom scales, past the Marchenko-Pastur edge


def create_dense_layer(block: AffineBlock, context: ConversionContext) -> Dense:
    """Return the linear `Dense` layer that has the weight and bias statistics of `block`.

    The taps of a convolution count as inputs. In a delta kernel, only the center tap does.
    """
    width = block.shape.fan_out
    if context.assumes_orthogonal:
        return Dense(width, sigma_w=float(context.read_measurement(_measure_sigma_w, block)))
    tap_count = 1 if is_delta_kernel(block, context) else math.prod(block.shape.kernel)
    shape = width, block.shape.fan_in * tap_count
    weight, bias = context.read_measurement(_measure_weight_and_bias, block)
    sigma_w = float(weight.entries.rms) * math.sqrt(shape[1])
    if not sigma_w:
        raise create_block_error(block, "has weights that are all zero")
    _register_matrix(block, weight, context)
    sigma_b, bias_law = _classify_bias(block, bias, context)
    weight_law = _classify_weight(block, shape, weight)
    return Dense(width, weights=weight_law, sigma_w=sigma_w, sigma_b=sigma_b, biases=bias_law)


def is_delta_kernel(block: AffineBlock, context: ConversionContext) -> bool:
    """Return whether `block` is a convolution whose only nonzero tap is the center."""
    return block.is_convolution and bool(context.read_measurement(_measure_delta_kernel, block))


def _validate_weight(block: AffineBlock, context: ConversionContext) -> None:
    if block.weight.find_parameter(context.tree.prober) is None:
        raise create_block_error(block, "has a weight that is computed, not stored in a parameter")
    if block.shape.groups > 1:
        raise create_block_error(
            block, f"has a matrix for each group, with groups={block.shape.groups}; expected 1"
        )


def _measure_delta_kernel(block: AffineBlock, context: ConversionContext) -> Array | None:
    if not block.is_convolution:
        return None
    return context.run_program(partial(_has_only_center_tap, context.replay, block.weight))


def _has_only_center_tap(replay: Replay, weight: OperandView) -> Array:
    xp = replay.backend.xp
    kernel = evaluate_operand(replay, weight)
    return xp.count_nonzero(kernel) == xp.count_nonzero(kernel[..., kernel.shape[-1] // 2])


def _measure_sigma_w(block: AffineBlock, context: ConversionContext) -> Array:
    _validate_weight(block, context)
    return context.run_program(partial(_compute_rms_row_norm, context.replay, block.weight))


def _compute_rms_row_norm(replay: Replay, weight: OperandView) -> Array:
    xp = replay.backend.xp
    row_norms = xp.linalg.vector_norm(_evaluate_matrix(replay, weight, False), axis=1)
    return xp.sqrt(xp.mean(xp.astype(row_norms, xp.float32) ** 2))


def _measure_weight_and_bias(
    block: AffineBlock, context: ConversionContext
) -> tuple[MatrixStatistics, EntryStatistics | None]:
    _validate_weight(block, context)
    replay = context.replay
    is_delta = is_delta_kernel(block, context)
    matrix = context.run_program(partial(_evaluate_matrix, replay, block.weight, is_delta))
    weight_statistics = compute_matrix_statistics(matrix, replay.backend)
    if block.bias is None:
        return weight_statistics, None
    bias = context.run_program(partial(evaluate_operand, replay, block.bias))
    return weight_statistics, context.run_program(compute_entry_statistics, bias)


def _evaluate_matrix(replay: Replay, weight: OperandView, is_delta: bool) -> Array:
    """Return `weight` with a row per output unit. If `is_delta`, only the center tap is kept."""
    kernel = evaluate_operand(replay, weight)[0]
    if is_delta:
        return kernel[..., kernel.shape[-1] // 2]
    return replay.backend.xp.reshape(kernel, (len(kernel), -1))


def get_sigma_w(layer: Dense) -> float:
    """Return `layer.sigma_w`, where None stands for 1."""
    return layer.sigma_w or 1.0


def validate_unbiased(block: AffineBlock, layer: Dense, context: ConversionContext) -> None:
    """Raise `UnsupportedModel` unless `layer`, the conversion of `block`, has a negligible bias."""
    if not context.is_negligible(layer.sigma_b**2, block):
        raise create_block_error(
            block,
            f"has large biases (sigma_b={layer.sigma_b:.3g}), but the theory's Attention and "
            "Gated layers have none",
        )


def _register_matrix(
    block: AffineBlock, weight: MatrixStatistics, context: ConversionContext
) -> None:
    """Record the `weight` of `block` in `context`, or raise if it is already recorded."""
    # Values are compared, since a transpose or a second parameter may hold the same matrix.
    fingerprint = compute_fingerprint(weight)
    if fingerprint in context.matrix_fingerprints:
        raise create_block_error(block, "has tied weights, but the theory needs independent layers")
    context.matrix_fingerprints.add(fingerprint)


def _classify_bias(
    block: AffineBlock, bias: EntryStatistics | None, context: ConversionContext
) -> tuple[float, str]:
    """Return the root mean square of the `bias` of `block`, and the name of its law."""
    if bias is None:
        return 0.0, "gaussian"
    mean, sigma_b, kurtosis = map(float, bias)
    count = block.shape.fan_out
    has_mean = mean**2 * count > _MAX_BIAS_MEAN_ERRORS**2 * (sigma_b**2 - mean**2)
    # The bias of an output layer does not affect the Jacobian.
    is_hidden = bool(context.tree.consumers[block])
    if has_mean and is_hidden and not context.is_negligible(mean**2, block):
        raise create_block_error(block, f"has biases with mean {mean:.3g}; expected mean 0")
    if count < _MIN_BIAS_COUNT or not sigma_b:
        return sigma_b, "gaussian"
    return sigma_b, _select_entry_law(kurtosis)


def _classify_weight(block: AffineBlock, shape: tuple[int, int], weight: MatrixStatistics) -> str:
    """Return the name of the law that the `weight` of `block`, a matrix of `shape`, comes from.

    Training produces singular values that a random matrix of the same shape would not have.
    """
    size = math.prod(shape)
    if size >= _MIN_MIRROR_TEST_SIZE and is_mirrored(weight):
        raise create_block_error(
            block,
            "has looks-linear (mirrored) weights, which are not freely independent of the "
            "activation's derivatives",
        )
    kurtosis = float(weight.entries.kurtosis)
    structured = "has trained or structured weights"
    if size >= _MIN_KURTOSIS_TEST_SIZE and kurtosis > _MAX_KURTOSIS:
        raise create_block_error(
            block, f"{structured}: their kurtosis is {kurtosis:.3g}, above {_MAX_KURTOSIS:g}"
        )
    rank = min(shape)
    aspect_ratio = rank / max(shape)
    variance = float(weight.spread)
    if variance < _MAX_ORTHOGONAL_VARIANCE * aspect_ratio:
        return "orthogonal"
    edge = (1 + math.sqrt(aspect_ratio)) ** 2
    tracy_widom_scale = edge ** (2 / 3) * aspect_ratio**0.5 * rank ** (-2 / 3)
    if estimate_largest_eigenvalue(weight) > edge + _MAX_EDGE_DEVIATIONS * tracy_widom_scale:
        raise create_block_error(block, f"{structured}: their largest singular value is an outlier")
    # For independent entries, the variance is the aspect ratio, up to O(1 / rank).
    if abs(variance / aspect_ratio - 1) > 0.03 + 10 / rank:
        raise create_block_error(
            block,
            f"{structured}: their spread is {variance:.3g}; expected 0 for an orthogonal matrix "
            f"or {aspect_ratio:.3g} for independent entries",
        )
    return _select_entry_law(kurtosis)


def _select_entry_law(kurtosis: float) -> str:
    return min(_KURTOSIS_BY_LAW, key=lambda law: abs(_KURTOSIS_BY_LAW[law] - kurtosis))
