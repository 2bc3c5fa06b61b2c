"""A randomization test for correlations between the weight layers of a model.

After a few training steps, each matrix still passes as a random sample, but the layers are
correlated. Flipping the sign of each unit at random gives another sample of the same `Network`, so
the model's `log_mean` must be typical of such resamples.
"""

import itertools
import math
from functools import partial

import numpy as np
from array_api_compat import device as get_device

from isometry.array_types import Array, FloatArray
from isometry.conversion.context import create_conversion_error
from isometry.graph.blocks import AffineBlock
from isometry.graph.primitives import Node
from isometry.graph.replay import Replay
from isometry.graph.tree import BlockTree
from isometry.measurement.probe_estimator import compute_rms_gain
from isometry.validation import create_generator

# With this many resamples, an untrained model exceeds this many standard deviations about once in
# 3,000 times.
_RESAMPLE_COUNT = 10
_MAX_DEVIATIONS = 6.0
_LOG_MEAN_TOLERANCE = 0.05  # a smaller difference does not matter, whatever its cause
_MAX_PROBE_COUNT = 8
_MAX_PROBE_ENTRIES = 2**14  # in all the probes together, unless one probe has more


def validate_independence(tree: BlockTree, replay: Replay) -> None:
    """Raise `UnsupportedModel` if the weight layers of `tree` are correlated under `replay`."""
    backend = replay.backend
    layer_outputs = [layer.end for layer in tree.get_blocks(AffineBlock)]
    unit_counts = list(map(tree.graph.get_channel_count, layer_outputs))
    unit_count = sum(unit_counts)
    split_signs = backend.compile_program(partial(_split_array, unit_counts))
    compute_gain = backend.compile_program(partial(_compute_flipped_gain, replay, layer_outputs))

    def estimate_log_mean(signs: FloatArray) -> float:
        with backend.use_precision(replay.precision):
            layer_signs = split_signs(replay.to_array(signs, tree.graph.start))
            gain = backend.to_host(compute_gain(layer_signs))
        with np.errstate(divide="ignore"):
            return 2 * float(np.log(gain))

    log_mean = estimate_log_mean(np.ones(unit_count))
    rng = create_generator(0)
    resamples: list[float] = []
    while len(resamples) < _RESAMPLE_COUNT:
        resamples.append(estimate_log_mean(rng.choice([-1.0, 1.0], unit_count)))
        if not np.isfinite([log_mean, *resamples]).all() or is_surely_typical(log_mean, resamples):
            return
    expected = np.mean(resamples)
    deviation = np.std(resamples, ddof=1)
    if abs(log_mean - expected) > _LOG_MEAN_TOLERANCE + _MAX_DEVIATIONS * deviation:
        raise create_conversion_error(
            f"the layers are not independent, as after some training: log_mean is {log_mean:.2f}; "
            f"expected {expected:.2f} +- {deviation:.2f} for independent layers"
        )


def is_surely_typical(log_mean: float, resamples: list[float]) -> bool:
    """Return whether `log_mean` passes the test, whatever values follow the first `resamples`.

    Each of n values is within (n - 1) / sqrt(n) standard deviations of their mean (Samuelson's
    inequality), and more values cannot lower the sum of the squared deviations. A wide, untrained
    model thus passes after one resample.
    """
    values = np.array(resamples)
    min_deviation = math.sqrt(len(values) * values.var() / (_RESAMPLE_COUNT - 1))
    spare_deviations = _MAX_DEVIATIONS - (_RESAMPLE_COUNT - 1) / math.sqrt(_RESAMPLE_COUNT)
    distance = np.abs(values - log_mean).min()
    return bool(distance <= _LOG_MEAN_TOLERANCE + spare_deviations * min_deviation)


def _split_array(lengths: list[int], array: Array) -> list[Array]:
    bounds = itertools.accumulate(lengths, initial=0)
    return [array[start:end] for start, end in itertools.pairwise(bounds)]


def _compute_flipped_gain(replay: Replay, layer_outputs: list[Node], signs: list[Array]) -> Array:
    """Return the RMS singular value of the model, with `signs` on the units of `layer_outputs`.

    Every call uses the same probes, so their sampling error cancels.
    """
    graph, backend = replay.graph, replay.backend
    xp = backend.xp
    output = graph.outputs[0]
    signs_by_node = dict(zip(layer_outputs, signs, strict=True))

    def flip_signs(node: Node, value: Array) -> Array:
        if node not in signs_by_node:
            return value
        shape = (-1, *[1] * (-1 - graph.channel_axes[node]))
        layer_signs = xp.reshape(signs_by_node[node], shape)
        return value * xp.asarray(layer_signs, dtype=value.dtype, device=get_device(value))

    def evaluate_model(x: Array) -> Array:
        return replay.evaluate([output], {graph.start: x}, flip_signs)[0]

    [start_value] = replay.evaluate([graph.start])
    linearization = backend.linearize(evaluate_model, start_value)
    probe_count = max(1, min(_MAX_PROBE_COUNT, _MAX_PROBE_ENTRIES // output.size))
    generator = backend.create_generator(0)
    probes = generator.sample_signs((probe_count, output.size), output.dtype_info.dtype)
    return compute_rms_gain(linearization.vjp, probes)
