"""The scalar function that a few elementwise nodes apply, evaluated at arbitrary points."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from isometry.array_types import Array, FloatArray
from isometry.graph.graph import Graph
from isometry.graph.lru_cache import LruCache
from isometry.graph.primitives import Elementwise, Node, PortableKey
from isometry.graph.probes import POINT_COUNT, PointwiseFunction, Prober
from isometry.graph.region_probe import compute_side_values, create_region_probe
from isometry.graph.replay import Replay
from isometry.graph.shrinking import ExtractedRegion, extract_region

_MAX_RESULT_COUNT = 512

_portable_results: LruCache[tuple[FloatArray, FloatArray]] = LruCache(_MAX_RESULT_COUNT)
_portable_activations: LruCache[Any] = LruCache(_MAX_RESULT_COUNT)


def get_pointwise_function(prober: Prober, start: Node, nodes: Sequence[Node]) -> PointwiseFunction:
    """Return the scalar function that the elementwise `nodes` of `prober.graph` apply to `start`.

    Regions with no parameters or masks share one function if they have the same signature.
    """
    side_operands = prober.graph.get_side_operands(nodes)
    scalar_values = {
        operand: value
        for operand in side_operands
        if (value := prober.find_scalar_value(operand)) is not None
    }
    is_shareable = len(scalar_values) == len(side_operands)
    signature = prober.compute_signature(start, nodes[-1]) if is_shareable else nodes[-1]
    portable_key = signature if isinstance(signature, PortableKey) else None
    activations = _portable_activations
    if portable_key is None:
        activations = prober.compute_cached("activations", lambda: LruCache(_MAX_RESULT_COUNT))

    create_evaluator = partial(
        PointwiseEvaluator, prober.graph, start, nodes, scalar_values, portable_key, activations
    )
    key = "pointwise", signature, *scalar_values.values()
    return prober.compute_cached(key, create_evaluator)


class PointwiseEvaluator:
    """The `PointwiseFunction` of `nodes` in `graph`, which read `start`, computed in float64.

    With a `key`, it refers neither to `graph` nor to the model. A side operand of elementwise
    primitives, such as PReLU's slope, is replaced by its mean.

    Args:
        graph: The graph of the nodes.
        start: The signal that the function is applied to.
        nodes: The nodes of the function, in execution order.
        scalar_values: The value of each side operand that has a single one.
        key: A key under which the results hold in other traces, or None.
        activation_cache: The cache of `identify_activation`, which is global if there is a `key`.
    """

    def __init__(
        self,
        graph: Graph,
        start: Node,
        nodes: Sequence[Node],
        scalar_values: dict[Node, float],
        key: PortableKey | None,
        activation_cache: LruCache[Any],
    ) -> None:
        self.activation_cache = activation_cache
        self._key = key
        self._results = LruCache(_MAX_RESULT_COUNT) if key is None else _portable_results
        self._accepts_any_shape = all(isinstance(node.primitive, Elementwise) for node in nodes)
        if self._accepts_any_shape:
            region = extract_region(graph, start, nodes[-1], ())
            values = [
                scalar_values[node] if node in scalar_values else _compute_mean(graph, node)
                for _, node in region.sides
            ]
        else:
            region = create_region_probe(graph, start, nodes[-1], keeps_derivatives=True).region
            values = _compute_actual_sides(graph, region)
        self._replay = Replay(region.graph, "float64")
        self._stubs = [side.stub for side in region.sides]
        self._side_values = values

    def __call__(self, x: FloatArray) -> tuple[FloatArray, FloatArray]:
        if np.size(x) > POINT_COUNT:  # only small sets of points are requested repeatedly
            return self._evaluate_in_chunks(x)
        key = self._key, np.shape(x), np.asarray(x, float).tobytes()
        values, derivatives = self._results.get_or_create(key, partial(self._evaluate_in_chunks, x))
        return values.copy(), derivatives.copy()

    def _evaluate_in_chunks(self, x: FloatArray) -> tuple[FloatArray, FloatArray]:
        replay = self._replay
        start = replay.graph.start
        count = np.size(x)
        # Lengths are powers of 2, since a framework may compile once for each length.
        padded_length = max(POINT_COUNT, 1 << count.bit_length())
        shape = (padded_length,) if self._accepts_any_shape else start.shape
        chunks = np.resize(x, (math.ceil(count / math.prod(shape)), *shape))
        result_size = min(padded_length, math.prod(shape))
        program = partial(_differentiate, replay, self._stubs, self._accepts_any_shape, result_size)
        with replay.backend.use_precision("float64"):
            sides = list(map(replay.to_array, self._side_values, self._stubs, strict=True))
            results = [
                replay.backend.run_program(program, replay.to_array(chunk, start), sides)
                for chunk in chunks
            ]
        values, derivatives = (
            np.concatenate(parts)[:count].reshape(np.shape(x))
            for parts in zip(*replay.backend.to_host(results), strict=True)
        )
        return values, derivatives


def _differentiate(
    replay: Replay,
    stubs: list[Node],
    should_broadcast: bool,
    count: int,
    x: Array,
    sides: list[Array],
) -> tuple[Array, Array]:
    """Return the first `count` values and derivatives at `x` of the graph of `replay`.

    `sides` are the values of `stubs`, which get the shape of `x` if `should_broadcast` is true.
    """
    graph = replay.graph
    xp = graph.backend.xp
    if should_broadcast:
        sides = [xp.broadcast_to(side, x.shape) for side in sides]
    known_values = dict(zip(stubs, sides, strict=True))

    def apply_nodes(points: Array) -> Array:
        return replay.evaluate(graph.returned_nodes, known_values | {graph.start: points})[0]

    linearization = graph.backend.linearize(apply_nodes, x)
    derivatives = linearization.vjp(xp.ones_like(x).reshape(1, -1))
    return graph.backend.detach(linearization.output).reshape(-1)[:count], derivatives[0, :count]


def _compute_mean(graph: Graph, node: Node) -> Array:
    """Return the mean of `node` as a device scalar."""
    xp = graph.backend.xp

    def compute_mean() -> Array:
        [values] = Replay(graph, "float32").evaluate([node])
        return xp.mean(xp.astype(values, xp.float32))

    return graph.backend.run_program(compute_mean)


def _compute_actual_sides(graph: Graph, region: ExtractedRegion) -> list[Array]:
    if not region.sides:
        return []
    return graph.backend.run_program(partial(compute_side_values, graph, region, [], None))
