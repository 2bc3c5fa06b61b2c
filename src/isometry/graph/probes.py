"""Numerical tests that identify what a few nodes compute, by executing them on fixed inputs.

The block patterns rely on these tests instead of operation names, so every implementation of a
layer is recognized as the same block. Each test runs once for each distinct structure, and its
result is reused in later traces if it depends on nothing but that structure.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from isometry.array_types import Array, FloatArray
from isometry.errors import UnsupportedModel
from isometry.graph.backend import Backend
from isometry.graph.graph import Graph, find_ancestors
from isometry.graph.lru_cache import LruCache
from isometry.graph.primitives import Elementwise, Node, Other, Parameter, PortableKey
from isometry.graph.replay import Replay
from isometry.validation import create_generator

# Maps points to the values and the derivatives of a scalar function at those points.
PointwiseFunction = Callable[[FloatArray], tuple[FloatArray, FloatArray]]

PROBE_TOLERANCE = 1e-3  # the relative error allowed in a single-precision probe
NOISE_PERIOD = 4099  # a prime, so that tiled noise aligns with no axis
_NOISE = create_generator(0).standard_normal((4, NOISE_PERIOD)).astype("float32")
POINT_COUNT = 64
# The range covers the nonlinear region of every common activation.
_POINT_SCALES = np.geomspace(0.05, 50, POINT_COUNT)
_MAX_PORTABLE_RESULT_COUNT = 2048  # a model has a few dozen distinct structures

# Each result is wrapped in a tuple, since it may be None.
_portable_results: LruCache[tuple[Any]] = LruCache(_MAX_PORTABLE_RESULT_COUNT)


class AffineMap(NamedTuple):
    """The elementwise map sum(coefficients[i] * x[i]) + offset of the operands x[i].

    A coefficient is NaN if it varies between entries, because a mask or a parameter sets it.
    """

    coefficients: tuple[float, ...]
    offset: float

    @property
    def is_constant_linear(self) -> bool:
        """Whether the map is a linear combination with constant coefficients."""
        return self.offset == 0 and not math.isnan(sum(self.coefficients))


IDENTITY_MAP = AffineMap((1.0,), 0.0)


def get_fixed_noise(shape: tuple[int, ...], stream: int = 0) -> FloatArray:
    """Return reproducible standard normal noise of `shape`, from the `stream` 0, 1, 2 or 3."""
    return np.resize(_NOISE[stream], shape)


def is_close(expected: FloatArray, actual: FloatArray) -> bool:
    """Return whether `actual` equals `expected` within `PROBE_TOLERANCE`, in relative norm."""
    return bool(np.linalg.norm(expected - actual) <= PROBE_TOLERANCE * np.linalg.norm(expected))


class ProbeRecord(NamedTuple):
    """The `result` of `query(prober, *nodes)`, which may differ in another trace."""

    query: Callable[..., Any]
    nodes: tuple[Node, ...]
    result: Any


class Prober:
    """A cache of numerical tests on the nodes of `graph`.

    Attributes:
        scalar_values: For each node whose values were read, the value that its entries share, or
            None if they differ.
        volatile_records: The tests whose results depend on more than the structure of `graph` and
            `scalar_values`.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.backend = graph.backend
        self.float64_replay = Replay(graph, "float64")
        self.scalar_values: dict[Node, float | None] = {}
        self.volatile_records: list[ProbeRecord] = []
        self._cache: dict[Hashable, Any] = {}
        self._signatures: dict[tuple[Node, Node], Hashable] = {}
        self._affine_maps: dict[Node, AffineMap | None] = {}

    def compute_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which is called only once for each `key`.

        A model repeats a few layer types many times, so a key usually includes a signature from
        `compute_signature`. NumPy's floating-point warnings are suppressed during the call.
        """
        if key not in self._cache:
            with np.errstate(all="ignore"):
                self._cache[key] = compute()
        return self._cache[key]

    def run_probe[T](
        self, probe: Callable[[Prober, Node, Node], T], start: Node, end: Node
    ) -> T | None:
        """Return `probe(self, start, end)`, or None if the framework cannot execute the nodes.

        `probe` is called once for each signature and channel axis. It must be a module-level
        function that returns immutable plain data, and must not read the parameters' values.
        """
        signature = self.compute_signature(start, end)
        key = probe, self.graph.channel_axes.get(start), signature
        if key not in self._cache:
            record = ProbeRecord(partial(_repeat_probe, probe), (start, end), None)
            compute = partial(probe, self, start, end)
            self._store_result(key, compute, None if isinstance(signature, PortableKey) else record)
        result: T | None = self._cache[key]
        return result

    def _store_result(
        self, key: Hashable, compute: Callable[[], object], volatile_record: ProbeRecord | None
    ) -> None:
        """Cache `compute()` under `key`: for all traces, or for this one with `volatile_record`."""

        def compute_entry() -> tuple[Any]:
            try:
                with np.errstate(all="ignore"):
                    return (compute(),)
            except UnsupportedModel:
                return (None,)

        if volatile_record is None:
            portable_key = type(self.backend), self.backend.device, key
            [self._cache[key]] = _portable_results.get_or_create(portable_key, compute_entry)
        else:
            [self._cache[key]] = compute_entry()
            self.volatile_records.append(volatile_record._replace(result=self._cache[key]))

    def compute_signature(self, start: Node, end: Node) -> Hashable:
        """Return a key for the subgraph from `start` to `end`.

        The key is equal for subgraphs that differ only in the values of their parameters and of
        their arrays that are not scalars. It is a `PortableKey` if the subgraph has no such array
        other than parameters, and if its calls have portable keys.
        """
        if (signature := self._signatures.get((start, end))) is not None:
            return signature
        nodes = find_ancestors([end], {start})
        positions = {node: position for position, node in enumerate([start, *nodes])}
        items: list[Any] = [start.shape, start.dtype_info.dtype]
        read_nodes = {operand for node in nodes for operand in _get_read_operands(node)}
        is_portable = True
        for node in nodes:
            if node.operands:
                operand_positions = tuple(map(positions.__getitem__, node.operands))
                items.append((node.call.key, node.result_index, operand_positions))
                is_portable &= isinstance(node.call.key, PortableKey)
            elif node in read_nodes:
                scalar = self.find_scalar_value(node)
                items.append((type(node.primitive), scalar))
                is_portable &= scalar is not None or isinstance(node.primitive, Parameter)
            items += node.shape, node.dtype_info.dtype
        signature = self._signatures[start, end] = (
            PortableKey(items) if is_portable else tuple(items)
        )
        return signature

    @cached_property
    def _random_side_nodes(self) -> set[Node]:
        descendants = self.graph.find_descendants(self.graph.random_nodes, through_fixed=False)
        return descendants - self.graph.signal_nodes

    def is_random(self, node: Node) -> bool:
        """Return whether `node` is a side operand that is computed from a random sample."""
        return node in self._random_side_nodes

    def find_scalar_value(self, node: Node) -> float | None:
        """Return the value that all entries of `node` share, unless it is learned or random."""
        if node not in self.scalar_values:
            if not self._can_be_scalar(node):
                return None
            self.find_scalar_values([node, *self._likely_scalar_nodes])
        return self.scalar_values[node]

    def find_scalar_values(self, nodes: Sequence[Node]) -> list[float | None]:
        """Return the value that the entries of each of `nodes` share, reading them all together."""
        unread_nodes = [node for node in dict.fromkeys(nodes) if node not in self.scalar_values]
        literals = [node for node in unread_nodes if node.size == 1 and not node.operands]
        if literals:
            values = self.backend.to_host([node.call((), None) for node in literals])
            for node, value in zip(literals, values, strict=True):
                self.scalar_values[node] = _get_shared_value(value.item(), value.item())
        arrays = [node for node in unread_nodes if node not in self.scalar_values]
        compute_bounds = partial(_compute_bounds, self.backend)
        bounds = Replay(self.graph).reduce_nodes([(node, compute_bounds) for node in arrays])
        for node, (minimum, maximum) in zip(arrays, bounds, strict=True):
            self.scalar_values[node] = _get_shared_value(minimum, maximum)
        return [self.scalar_values[node] for node in nodes]

    def _can_be_scalar(self, node: Node) -> bool:
        return not (
            node in self.graph.parameter_dependent_nodes
            or node in self._random_side_nodes
            or node.dtype_info.kind == "complex"
            or not node.size
        )

    @cached_property
    def _likely_scalar_nodes(self) -> list[Node]:
        """The side operands that the patterns will test, so that all are read in one transfer."""
        graph = self.graph
        operands: list[Node] = []
        for node in graph.nodes:
            if node in graph.signal_nodes and isinstance(node.primitive, Elementwise | Other):
                sides = [
                    side for side in _get_read_operands(node) if side not in graph.signal_nodes
                ]
                is_fused = isinstance(node.primitive, Other)
                operands += [side for side in sides if side.is_real or not is_fused]
        sources = [node for node in find_ancestors(operands) if not node.operands]
        return list(filter(self._can_be_scalar, [*operands, *sources]))

    def find_parameters(self, start: Node, end: Node) -> list[Node]:
        """Return the parameter nodes that are read between `start` and `end`."""
        nodes = find_ancestors([end], {start})
        return [node for node in nodes if isinstance(node.primitive, Parameter)]

    def fit_affine_map(
        self, node: Node, variables: Sequence[Node] | None = None
    ) -> AffineMap | None:
        """Return the coefficients of `node` if it is elementwise and affine in `variables`.

        `variables` defaults to the operands that carry the signal.
        """
        if not (isinstance(node.primitive, Elementwise) and node.is_continuous):
            return None
        if variables is None:
            if node not in self._affine_maps:
                signals = self.graph.get_signal_operands(node)
                self._affine_maps[node] = self.fit_affine_map(node, signals)
            return self._affine_maps[node]
        if not all(variable.is_continuous for variable in variables):
            return None
        # A variable's index is wrapped in a tuple so that it never equals a scalar value.
        operand_keys = tuple(
            (variables.index(operand),) if operand in variables else self.find_scalar_value(operand)
            for operand in node.operands
        )
        dtype_kinds = tuple(operand.dtype_info.kind for operand in node.operands)
        key = node.call.key, operand_keys, dtype_kinds
        if key not in self._cache:
            record = ProbeRecord(_repeat_affine_fit, (node, *variables), None)
            compute = partial(self._probe_affine_map, node, variables)
            self._store_result(key, compute, None if isinstance(key[0], PortableKey) else record)
        affine_map: AffineMap | None = self._cache[key]
        return affine_map

    def _probe_affine_map(self, node: Node, variables: Sequence[Node]) -> AffineMap | None:
        shape = len(variables), POINT_COUNT
        first = get_fixed_noise(shape, 0) * _POINT_SCALES
        second = get_fixed_noise(shape, 1) * _POINT_SCALES
        units = (np.broadcast_to(unit[:, None], shape) for unit in np.eye(len(variables)))
        point_sets = [np.zeros(shape), first, second, (first + second) / 2, *units]
        side_values = self._create_side_values(
            [operand for operand in node.operands if operand not in variables]
        )
        values = {side: np.tile(value, len(point_sets)) for side, value in side_values.items()}
        values |= dict(zip(variables, np.concatenate(point_sets, axis=1), strict=True))
        outputs = self.float64_replay.evaluate_to_numpy(node, values).reshape(len(point_sets), -1)
        offsets, at_first, at_second, at_midpoint, *at_units = outputs
        if not np.allclose(at_first + at_second, 2 * at_midpoint, rtol=1e-9, atol=1e-12):
            return None
        coefficients = tuple(_get_common_value(at_unit - offsets) for at_unit in at_units)
        return AffineMap(coefficients, _get_common_value(offsets))

    def _create_side_values(self, operands: Sequence[Node]) -> dict[Node, FloatArray]:
        """Return test values for `operands`: their own for scalars, and noise for the others."""
        values = {}
        offset = 0
        for operand in operands:
            if (scalar := self.find_scalar_value(operand)) is not None:
                values[operand] = np.full(POINT_COUNT, scalar)
                continue
            noise = _NOISE[3, offset : offset + POINT_COUNT]
            values[operand] = noise > 0 if operand.dtype_info.kind == "bool" else 1 + noise**2
            offset += POINT_COUNT
        return values


def _get_read_operands(node: Node) -> tuple[Node, ...]:
    """Return the operands whose values `node` depends on."""
    state_count = node.primitive.state_count if isinstance(node.primitive, Other) else 0
    return node.operands[: len(node.operands) - state_count]


def _repeat_probe(probe: Callable[..., Any], prober: Prober, start: Node, end: Node) -> Any:
    return prober.run_probe(probe, start, end)


def _repeat_affine_fit(prober: Prober, node: Node, *variables: Node) -> AffineMap | None:
    return prober.fit_affine_map(node, variables)


def _compute_bounds(backend: Backend, array: Array) -> tuple[Array, Array]:
    values = backend.get_stored_values(array)
    return values.min(), values.max()


def _get_shared_value(minimum: float, maximum: float) -> float | None:
    return float(minimum) if minimum == maximum else None


def _get_common_value(values: FloatArray) -> float:
    """Return the value that all entries of `values` share, rounded to single precision, or NaN."""
    is_uniform = np.allclose(values, values[0].real, rtol=1e-9, atol=0)
    return float(f"{values[0].real:.7g}") if is_uniform else math.nan
