"""A test of whether the examples of a batch are independent, so that each has its own Jacobian."""

import math
from collections.abc import Callable

from array_api_compat import array_namespace

from isometry.array_types import Array
from isometry.errors import UnsupportedModel
from isometry.graph.backend import Backend
from isometry.graph.graph import Graph
from isometry.graph.replay import Replay

# An example's output alone and in a batch differ by rounding, up to this fraction of their range.
_BATCH_TOLERANCE = 1e-3


def has_independent_examples(trace: Callable[[list[int]], Graph], backend: Backend) -> bool:
    """Return whether the first two examples have the same outputs alone as in one batch.

    They do not if they interact, or if the first axis is not the batch axis. `trace` maps the
    indices of examples to their graph.
    """

    def compute_output(examples: list[int]) -> Array:
        graph = trace(examples)
        return backend.detach(Replay(graph, "float32").evaluate(graph.outputs[:1])[0])

    try:
        joint, first, second = map(compute_output, ([0, 1], [0], [1]))
    except UnsupportedModel:
        return False
    if math.prod(joint.shape) != math.prod(first.shape) + math.prod(second.shape):
        return False
    # Sorting allows any layout of the examples, but is slow for logits, so it comes second.
    comparisons = [_differs_in_order] if first.shape == second.shape else []
    return not all(
        backend.to_host(backend.run_program(compare, joint, first, second))
        for compare in (*comparisons, _differs_when_sorted)
    )


def _differs_in_order(joint: Array, first: Array, second: Array) -> Array:
    """Return whether the two halves of `joint` differ from `first` and `second`."""
    xp = array_namespace(joint)
    halves = xp.reshape(joint, (2, *first.shape))
    return _exceeds_tolerance(halves[0] - first, joint) | _exceeds_tolerance(
        halves[1] - second, joint
    )


def _differs_when_sorted(joint: Array, first: Array, second: Array) -> Array:
    """Return whether the sorted entries of `joint` differ from those of `first` and `second`."""
    xp = array_namespace(joint)
    separate = xp.sort(xp.concat([xp.reshape(part, (-1,)) for part in (first, second)]))
    return _exceeds_tolerance(xp.sort(xp.reshape(joint, (-1,))) - separate, joint)


def _exceeds_tolerance(difference: Array, output: Array) -> Array:
    """Return False for a NaN, which is reported with its layer later."""
    xp = array_namespace(output)
    limit = _BATCH_TOLERANCE * (xp.max(output) - xp.min(output))
    return xp.maximum(xp.max(difference), -xp.min(difference)) > limit
