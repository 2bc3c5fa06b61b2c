"""The Jacobian of a subgraph, as an operator on the rows of device matrices."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from isometry.array_types import Array
from isometry.errors import UnsupportedModel
from isometry.graph.backend import NotTransposable
from isometry.graph.graph import sort_nodes
from isometry.graph.primitives import Node
from isometry.graph.replay import NodeValues, Replay, ReplayFunction
from isometry.graph.subgraph import Subgraph

_RELATIVE_STEP = 1e-7  # of a central difference in double precision
# The steps around a kernel that rejects double precision, by the size of its dtype in bytes.
_LOW_PRECISION_STEPS = {4: 3e-3, 2: 5e-2}
_MAX_DIFFERENCE_ERROR = 1e-3  # relative, between a central difference and the backward pass


def compute_required_values(
    replay: Replay, subgraphs: Iterable[Subgraph], known_values: NodeValues | None = None
) -> dict[Node, Array]:
    """Return the values of the `required_nodes` of all `subgraphs`, from one pass of `replay`.

    The pass starts from any `known_values`.
    """
    nodes = sort_nodes({node for subgraph in subgraphs for node in subgraph.required_nodes})
    return dict(zip(nodes, replay.evaluate(nodes, known_values), strict=True))


class JacobianOperator:
    """The Jacobian J of `subgraph` at `values`, which must cover its `required_nodes`.

    `max_difference_error` limits the relative error of a product by central differences.
    """

    def __init__(
        self,
        replay: Replay,
        subgraph: Subgraph,
        values: NodeValues,
        max_difference_error: float = _MAX_DIFFERENCE_ERROR,
    ) -> None:
        self._max_difference_error = max_difference_error
        self._relative_step = _RELATIVE_STEP
        self.replay = replay
        self.subgraph = subgraph
        self._values = {node: values[node] for node in subgraph.required_nodes}
        self._is_transposable = True
        self._has_valid_differences: Array | bool = True
        other_nodes = sort_nodes(subgraph.required_nodes - {subgraph.start})
        evaluate = ReplayFunction(replay, (subgraph.end,), (subgraph.start, *other_nodes))
        function = partial(_evaluate_subgraph, evaluate, [values[node] for node in other_nodes])
        with replay.backend.use_precision(replay.precision):
            self._linearization = replay.backend.linearize(function, values[subgraph.start])

    @property
    def output(self) -> Array:
        """The value of the subgraph, until `release_output` is called."""
        return self._linearization.output

    def release_output(self) -> None:
        """Free `output`, which may be large logits. The products do not need it."""
        del self._linearization.output

    def vjp(self, rows: Array) -> Array:
        """Return the vector-Jacobian products `rows @ J`."""
        with self.replay.backend.use_precision(self.replay.precision):
            return self._linearization.vjp(rows)

    def jvp(self, rows: Array, allow_differences: bool = True) -> Array:
        """Return `rows @ J.T`, by transposing the backward pass or else by central differences.

        Raises:
            NotTransposable: If differences are needed and `allow_differences` is False.
            UnsupportedModel: If the differences disagree with the backward pass. A compiled program
                cannot raise, so there the products are NaN, and `validate_jvp` raises.
        """
        backend = self.replay.backend
        with backend.use_precision(self.replay.precision):
            if self._is_transposable:
                try:
                    return self._linearization.jvp(rows)
                except NotTransposable:
                    if not allow_differences:
                        raise
                self._is_transposable = False
                self._has_valid_differences = self._compare_differences(_MAX_DIFFERENCE_ERROR)
                if backend.used_lower_precision and not self._has_valid_differences:
                    nodes = (node for node in self.subgraph.nodes if node.is_real)
                    itemsize = min(node.dtype_info.itemsize for node in nodes)
                    self._relative_step = _LOW_PRECISION_STEPS.get(itemsize, _RELATIVE_STEP)
                    self._has_valid_differences = self._compare_differences(
                        self._max_difference_error
                    )
            if not backend.compiles_programs:
                self.validate_jvp()
            differences = self._compute_central_differences(rows)
            return backend.xp.where(self._has_valid_differences, differences, math.nan)

    def validate_jvp(self) -> None:
        """Raise `UnsupportedModel` if `jvp` has used central differences that are not valid."""
        if not self._has_valid_differences:
            raise UnsupportedModel(
                f"the backward pass that leads to layer {self.subgraph.end.label} cannot be "
                "transposed, and is not the derivative of its forward pass, or that pass runs only "
                "in half precision"
            )

    def _compute_central_differences(self, rows: Array) -> Array:
        """Return `rows @ J.T` from two forward passes in float64 for each of `rows`."""
        backend = self.replay.backend
        replay = replace(self.replay, precision="float64")
        compute_difference = partial(
            _compute_central_difference, replay, self.subgraph, self._relative_step
        )
        values = [self._values[node] for node in sort_nodes(self.subgraph.required_nodes)]
        with backend.use_precision("float64"):
            differences = [backend.run_program(compute_difference, values, row) for row in rows]
            return self.replay.to_array(backend.xp.stack(differences), self.subgraph.end)

    def _compare_differences(self, max_error: float) -> Array:
        """Return whether a central difference agrees with the backward pass, on the device."""
        backend = self.replay.backend
        xp = backend.xp
        generator = backend.create_generator(0)
        cotangent, tangent = (
            self.replay.to_array(generator.sample_normal((1, node.size), xp.float32), node)
            for node in (self.subgraph.end, self.subgraph.start)
        )
        gradient = self.vjp(cotangent)
        difference = self._compute_central_differences(tangent)
        error = xp.abs(xp.sum(cotangent * difference) - xp.sum(gradient * tangent))
        return error <= max_error * xp.linalg.vector_norm(gradient)


def _evaluate_subgraph(evaluate: ReplayFunction, other_values: list[Array], x: Array) -> Array:
    return evaluate([x, *other_values])[0]


def _compute_central_difference(
    replay: Replay,
    subgraph: Subgraph,
    relative_step: float,
    required_values: list[Array],
    direction: Array,
) -> Array:
    """Return the derivative of `subgraph` along `direction`, at its sorted `required_values`."""
    xp = replay.backend.xp
    start = subgraph.start
    nodes = sort_nodes(subgraph.required_nodes)
    values = {
        node: replay.to_array(value, node)
        for node, value in zip(nodes, required_values, strict=True)
    }
    point = values[start]
    direction = xp.reshape(replay.to_array(direction, start), start.shape)
    point_norm, direction_norm = (
        xp.where(norm == 0, 1.0, norm) for norm in map(xp.linalg.vector_norm, (point, direction))
    )
    step = relative_step * point_norm / direction_norm
    [forward], [backward] = (
        replay.evaluate([subgraph.end], values | {start: point + offset * direction})
        for offset in (step, -step)
    )
    return replay.backend.detach(xp.reshape(forward - backward, (-1,)) / (2 * step))
