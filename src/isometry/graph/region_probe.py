"""Evaluation of the function between two nodes on test inputs, without leaving the device."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from isometry.array_types import Array, FloatArray
from isometry.errors import UnsupportedModel
from isometry.graph.graph import Graph, find_ancestors
from isometry.graph.primitives import Node, Parameter
from isometry.graph.probes import NOISE_PERIOD, PROBE_TOLERANCE, get_fixed_noise
from isometry.graph.replay import Replay
from isometry.graph.shrinking import ExtractedRegion, extract_region, inline_calls

_SPIKE_SIZE = 3.0  # visible in a sum over millions of entries of size 1, and safe to exponentiate


def compute_is_close(expected: Array, actual: Array) -> Array:
    """Return, as an array, whether `actual` is within `PROBE_TOLERANCE` of `expected` in norm."""
    return ((expected - actual) ** 2).sum() <= PROBE_TOLERANCE**2 * (expected**2).sum()


def count_changes(reference: Array, perturbed: Array) -> tuple[Array, list[Array]]:
    """Return how many entries of two arrays differ, and at how many indices of each axis."""
    xp = array_namespace(reference)
    is_changed = perturbed != reference
    axes = range(is_changed.ndim)
    counts = [
        xp.any(is_changed[None], axis=(0, *(other + 1 for other in axes if other != axis))).sum()
        for axis in axes
    ]
    return is_changed.sum(), counts


class RegionProbe:
    """The function from `start` to `end` in `graph`, in float32 and with every parameter set to 1.

    Its input has the shape of `start`, with `axes` shrunk wherever the nodes allow that.

    Attributes:
        region: The nodes that are evaluated.
        shape: The shape of the input.
    """

    def __init__(self, graph: Graph, start: Node, end: Node, axes: Collection[int]) -> None:
        self.region = extract_region(graph, start, end, axes)
        self.shape = self.region.graph.start.shape
        ancestors = find_ancestors([end], {start})
        self._parameters = [node for node in ancestors if isinstance(node.primitive, Parameter)]
        self._graph = graph
        self._backend = graph.backend
        self._replay = Replay(self.region.graph, "float32")

    def create_input(
        self, scale: float = 1.0, shift: float = 0.0, spike: float = 0.0, stream: int = 0
    ) -> Array:
        """Return `scale * get_fixed_noise(shape, stream) + shift`, plus `spike` at index 0."""
        period = get_fixed_noise((min(NOISE_PERIOD, math.prod(self.shape)),), stream)
        entries = np.float32(scale) * period + np.float32(shift)
        entries = np.append(entries[0] + np.float32(spike), entries)
        program = partial(_tile_entries, self.shape)
        return self._backend.run_program(program, self._to_array(entries))

    def evaluate(self, x: Array, fill_values: Mapping[Node, float] | None = None) -> Array:
        """Return the function at `x`, with the parameters in `fill_values` set to those values.

        Raises:
            UnsupportedModel: If the framework cannot execute the nodes.
        """
        graph = self.region.graph
        sides = self._create_sides(fill_values) if fill_values else self._default_sides
        [output] = self._replay.evaluate(graph.returned_nodes, {graph.start: x} | sides)
        if tuple(output.shape) != graph.returned_nodes[0].shape:
            raise UnsupportedModel(f"layer {graph.returned_nodes[0].label} has a fixed shape")
        return output

    def reduce_arrays(self, program: Callable[..., Any], *arrays: object) -> Any:
        """Return the small results of the pure function `program` of `arrays`, on the host."""
        return self._backend.to_host(self._backend.run_program(program, *arrays))

    def is_close(self, expected: Array, actual: Array) -> bool:
        """Return `compute_is_close(expected, actual)` on the host."""
        return bool(self.reduce_arrays(compute_is_close, expected, actual))

    @cached_property
    def _default_sides(self) -> dict[Node, Array]:
        return self._create_sides({})

    def _create_sides(self, fill_values: Mapping[Node, float]) -> dict[Node, Array]:
        if not self.region.sides:
            return {}
        fills = self._to_array(np.array([fill_values.get(node, 1.0) for node in self._parameters]))
        values = self._backend.run_program(
            partial(compute_side_values, self._graph, self.region, self._parameters), fills
        )
        return {side.stub: value for side, value in zip(self.region.sides, values, strict=True)}

    def _to_array(self, values: FloatArray) -> Array:
        return self._replay.to_array(values, self.region.graph.start)


def create_region_probe(
    graph: Graph, start: Node, end: Node, keeps_derivatives: bool = False
) -> RegionProbe:
    """Return the probe from `start` to `end` in `graph` with the smallest equivalent input.

    A fused operation keeps the axes whose lengths it checks, and those along which a perturbation
    spreads. Unless `keeps_derivatives` is true, a custom derivative rule may be dropped.
    """
    if not keeps_derivatives:
        end = inline_calls(graph, start, end)
    rank = len(start.shape)
    probe = RegionProbe(graph, start, end, range(rank))
    if probe.shape == start.shape or not probe.region.has_fused_nodes:
        return probe
    for axis_count in range(rank - 1, 0, -1):
        probe = RegionProbe(graph, start, end, range(axis_count))
        if probe.shape == start.shape:
            return probe
        try:
            outputs = [probe.evaluate(probe.create_input(spike=size)) for size in (0, _SPIKE_SIZE)]
        except UnsupportedModel:
            continue
        if outputs[0].shape != probe.shape:  # the axes of the output are not those of the input
            break
        _, counts = probe.reduce_arrays(count_changes, *outputs)
        return RegionProbe(graph, start, end, [i for i in range(axis_count) if counts[i] == 1])
    return RegionProbe(graph, start, end, ())


def compute_side_values(
    graph: Graph, region: ExtractedRegion, parameters: list[Node], fills: Array
) -> list[Array]:
    """Return the float32 values of `region.sides` in `graph`, with `parameters` set to `fills`."""
    backend = graph.backend
    known_values = {  # not broadcast views, since cuDNN requires contiguous parameters
        node: fills[index] * backend.xp.ones(node.shape, dtype=fills.dtype, device=backend.device)
        for index, node in enumerate(parameters)
    }
    originals = [side.original for side in region.sides]
    values = Replay(graph, "float32").evaluate(originals, known_values)
    return [
        value if stub.shape == original.shape else value[tuple(map(slice, stub.shape))]
        for (stub, original), value in zip(region.sides, values, strict=True)
    ]


def _tile_entries(shape: tuple[int, ...], entries: Array) -> Array:
    """Return an array of `shape` that repeats `entries[1:]`, but begins with `entries[0]`."""
    xp = array_namespace(entries)
    size = math.prod(shape)
    tiled = xp.tile(entries[1:], (math.ceil(size / (len(entries) - 1)),))
    return xp.concat([entries[:1], tiled[1:size]]).reshape(shape)
