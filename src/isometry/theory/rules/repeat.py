"""The rule of `Repeat`: the same layers many times, each time with independent weights.

The cost is logarithmic in the number of repeats, unless the moments have a distance or a Gram
matrix.
"""

from collections.abc import Iterator

import numpy as np

from isometry.network.layers import Repeat
from isometry.theory.activation_moments import ActivationMoments, Step
from isometry.theory.dropout_masks import IDENTITY_MASK_MAP, MaskExposure, compose_mask_maps
from isometry.theory.finite_width.parts import RepeatedPart
from isometry.theory.iteration import iterate_step
from isometry.theory.rules.base import (
    LayerContext,
    LayerRule,
    is_input_dependent,
    register_rule,
    track_mask_exposure,
)

_MAX_SEGMENT_CHANGE = 0.25  # by `_measure_change`, within one finite-width segment
_MAX_LOG_MEAN_SQUARE = 30.0  # beyond this magnitude, a layer no longer depends on its input's RMS


@register_rule(Repeat)
class RepeatRule(LayerRule[Repeat]):
    """The rule for a `Repeat` that the traversal has regrouped, so that it keeps its width."""

    def build_step(self, layer: Repeat, context: LayerContext) -> Step:
        body = context.build_step(layer.layers)

        def propagate_moments(moments: ActivationMoments, count: float) -> ActivationMoments:
            if moments.distance is not None or moments.gram is not None:
                for _ in range(layer.times):
                    moments = body(moments, count)
                return moments
            if moments.mask_map is not None:
                return _iterate_mask_map(body, moments, layer.times)
            if context.depends_on_input:
                return iterate_step(body, moments, layer.times, count, context.is_pinned)
            return body(moments, count * layer.times)

        return propagate_moments

    def build_parts(
        self, layer: Repeat, context: LayerContext, moments: ActivationMoments
    ) -> Iterator[RepeatedPart]:
        """Yield segments of `layer` with nearly constant moments, each evaluated at its midpoint.

        `moments` are those of the input to the first segment.
        """
        body = context.build_step(layer.layers)
        depends_on_rms = is_input_dependent(layer.layers)

        def advance_moments(times: int) -> ActivationMoments:
            return iterate_step(body, moments, times, 0.0, context.is_pinned)

        remaining = layer.times
        length = 1
        while remaining:
            length = min(length, remaining)
            end = advance_moments(length)
            change = _measure_change(moments, end, depends_on_rms)
            if change > _MAX_SEGMENT_CHANGE and length > 1:
                length = _shorten_segment(length, change)
                continue
            if change < _MAX_SEGMENT_CHANGE / 3 and length < remaining:
                longer_end = advance_moments(min(remaining, 3 * length))
                if _measure_change(moments, longer_end, depends_on_rms) <= _MAX_SEGMENT_CHANGE:
                    length *= 3
                    continue
            midpoint = advance_moments((length - 1) // 2)
            yield RepeatedPart(context.build_parts(layer.layers, midpoint), length)
            moments = end
            remaining -= length

    def update_mask_exposure(self, layer: Repeat, exposure: MaskExposure) -> MaskExposure:
        # The state is the same before every iteration after the first.
        return track_mask_exposure(layer.layers * min(layer.times, 2), exposure)


def _iterate_mask_map(body: Step, moments: ActivationMoments, times: int) -> ActivationMoments:
    """Return `moments`, with their mask map, after `times` repeats of `body`. Record no factors.

    The repeats are split into segments of growing length, each evaluated at its input.
    """
    mask_map = moments.mask_map
    assert mask_map is not None
    completed = 0
    while completed < times:
        length = min(1 + completed // 2, times - completed)
        body_map = body(moments._replace(mask_map=IDENTITY_MASK_MAP), 0.0).mask_map
        assert body_map is not None
        with np.errstate(all="ignore"):
            mask_map = compose_mask_maps(mask_map, np.linalg.matrix_power(body_map, length))
        moments = iterate_step(body, moments._replace(mask_map=None), length, 0.0, is_pinned=False)
        completed += length
    return moments._replace(mask_map=mask_map)


def _shorten_segment(length: int, change: float) -> int:
    """Return a shorter `length` for a segment whose `change` exceeds `_MAX_SEGMENT_CHANGE`.

    The result is odd, so that the segment has a midpoint.
    """
    if length <= 3:
        return 1
    target = int(length * min(0.5, _MAX_SEGMENT_CHANGE / change))
    return max((target - 1) | 1, 1)


def _measure_change(
    first: ActivationMoments, second: ActivationMoments, depends_on_rms: bool
) -> float:
    """Return the distance from `first` to `second`, in coordinates to which layers are sensitive.

    The mean square counts only if `depends_on_rms`. A layer becomes less sensitive to its input's
    mean square as that moves away from 1.
    """
    log_mean_squares, means = np.transpose([first[:2], second[:2]])
    change = 2 * np.ptp(np.arctanh(means * (1 - 1e-7)))
    if depends_on_rms:
        clipped = log_mean_squares.clip(-_MAX_LOG_MEAN_SQUARE, _MAX_LOG_MEAN_SQUARE)
        change = max(np.ptp(3 * np.arcsinh(clipped / 3)), change)
    return float(change)
