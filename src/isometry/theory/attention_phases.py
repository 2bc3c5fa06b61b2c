"""The phases of a transformer over the scales of its attention logits and its residual branches.

Strong branches cause rank collapse, in which all tokens converge to one vector. Large logits cause
entropy collapse, in which each query attends to a single key.
"""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from isometry.array_types import FloatArray
from isometry.errors import InvalidInput
from isometry.network.layers import Attention, Layer, Residual
from isometry.network.limits import MAX_SCALE
from isometry.network.network import Network, validate_network
from isometry.network.traversal import iterate_leaves, map_layers
from isometry.theory.covariance.stages import compute_jacobian_moments
from isometry.theory.jacobian_factors import FactorAccumulator
from isometry.theory.phase_diagram import validate_axis
from isometry.theory.rules.base import Intermediates
from isometry.theory.traversal import build_step, compute_input_moments, partition_positions
from isometry.validation import validate_integer

logger = logging.getLogger(__name__)

MAX_AXIS_LENGTH = 200
COLLAPSE_SIMILARITY = 0.9  # above this, tokens differ in less than a tenth of their mean square
FROZEN_ENTROPY = math.log(2)  # below this, a query effectively attends to fewer than two keys
_DEFAULT_LOGIT_RANGE = (0.1, 30.0)
_DEFAULT_BRANCH_RANGE = (0.03, 3.0)


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionPhases:
    """The statistics of a network with attention over a grid of logit and branch scales.

    Each grid has a row for each `branch_scale` and a column for each `logit_scale`.

    Attributes:
        logit_scale: The standard deviations of the logits, for inputs with a mean square of 1.
        branch_scale: The scales of the residual branches.
        similarity: The grid of mean cosine similarities between tokens at the output.
        entropy: The grid of attention entropies in nats, minimized over the layers.
        log_mean: The grid of ln E s^2 for the Jacobian.

    Example:
        >>> from isometry import attention_phases, transformer
        >>> attention_phases(transformer(1, tokens=8), [1.0, 2.0], [0.5]).similarity.shape
        (1, 2)
    """

    logit_scale: FloatArray
    branch_scale: FloatArray
    similarity: FloatArray
    entropy: FloatArray
    log_mean: FloatArray

    @property
    def collapsed(self) -> FloatArray:
        """The Boolean grid of rank collapse, where `similarity` is above 0.9."""
        return self.similarity > COLLAPSE_SIMILARITY

    @property
    def frozen(self) -> FloatArray:
        """The Boolean grid of entropy collapse, where `entropy` is below ln 2."""
        return self.entropy < FROZEN_ENTROPY


def attention_phases(
    network: Network, logit_scale: ArrayLike = 12, branch_scale: ArrayLike = 10
) -> AttentionPhases:
    """Return where `network` has rank collapse and entropy collapse, over two of its scales.

    Args:
        network: A network with at least one `Attention` layer.
        logit_scale: The values that replace the `logit_scale` of every attention layer, or a number
            of values to space geometrically from 0.1 to 30.
        branch_scale: The values that replace the `scale` of every residual block, or a number of
            values to space geometrically from 0.03 to 3.

    Returns:
        An `AttentionPhases` with one grid entry for each pair of scales.

    Raises:
        InvalidNetwork: `network` is not a `Network`.
        InvalidInput: `network` has no attention, or an axis is empty, has more than 200 values, or
            has a value out of range.

    Example:
        >>> from isometry import transformer
        >>> attention_phases(transformer(1, tokens=8), [0.3, 30.0], [1.0]).frozen.tolist()
        [[False, True]]
    """
    validate_network(network)
    if not any(isinstance(layer, Attention) for layer, _ in iterate_leaves(network.layers)):
        raise InvalidInput(
            "attention_phases requires a network with attention, got one with no Attention layer"
        )
    logit_scales = _build_axis("logit_scale", logit_scale, _DEFAULT_LOGIT_RANGE)
    branch_scales = _build_axis("branch_scale", branch_scale, _DEFAULT_BRANCH_RANGE)
    logger.info(
        "Computing attention phases at %d x %d scales", len(branch_scales), len(logit_scales)
    )
    grid = [
        [_evaluate_scales(network, logit, branch) for logit in logit_scales]
        for branch in branch_scales
    ]
    similarity, entropy, log_mean = np.moveaxis(np.array(grid), -1, 0)
    return AttentionPhases(
        logit_scale=logit_scales,
        branch_scale=branch_scales,
        similarity=similarity,
        entropy=entropy,
        log_mean=log_mean,
    )


def _build_axis(name: str, values: ArrayLike, default_range: tuple[float, float]) -> FloatArray:
    """Return `values` as an array, or that many geometrically spaced values in `default_range`.

    `name` identifies the axis in error messages.
    """
    if isinstance(values, int):
        count = validate_integer(f"the number of {name} values", values, 2, MAX_AXIS_LENGTH)
        return np.geomspace(*default_range, count)
    return validate_axis(name, values, 1 / MAX_SCALE, MAX_AXIS_LENGTH)


def _evaluate_scales(
    network: Network, logit_scale: float, branch_scale: float
) -> tuple[float, float, float]:
    """Return the similarity, the minimum entropy and ln E s^2 of the rescaled `network`.

    Every attention layer takes `logit_scale`, and every residual block takes `branch_scale`.
    """

    def rescale_layer(layer: Layer) -> Layer:
        if isinstance(layer, Residual):
            return replace(layer, scale=branch_scale)
        return replace(layer, logit_scale=logit_scale) if isinstance(layer, Attention) else layer

    width = network.input_width or 1
    groups = partition_positions(network)
    factors, intermediates = FactorAccumulator(), Intermediates()
    layers = map_layers(rescale_layer, network.layers)
    step = build_step(layers, width, factors, groups=groups, intermediates=intermediates)
    output = step(compute_input_moments(network, groups), 1.0)
    log_mean = compute_jacobian_moments(groups, factors.stages, width).log_mean
    return groups.compute_similarity(output.get_gram()), min(intermediates.entropies), log_mean
