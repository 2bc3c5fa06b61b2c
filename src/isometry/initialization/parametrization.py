"""Inversion of a weight that is computed from parameters, as by weight norm or standardization."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from isometry.array_types import Array
from isometry.graph.graph import find_ancestors
from isometry.graph.primitives import Node, Parameter
from isometry.graph.probes import PROBE_TOLERANCE, Prober
from isometry.graph.replay import Replay

# The lowest cosine similarity of a weight and its direction. Pruning 90% of entries leaves 0.32.
_MIN_COSINE = 0.25
# Zeros are replaced by noise of this relative scale, so that a slice of zeros can be normalized.
_ZERO_PERTURBATION = 1e-5


@dataclass(frozen=True, eq=False)
class Parametrization:
    """A weight that is aligned with one parameter, and may be linear in a parameter.

    Attributes:
        weight: The node that computes the effective weight.
        direction: The parameter that the weight is aligned with.
        magnitude: The parameter that the weight is linear in, or None if its scale is fixed.
        replay: The evaluator of the graph, in at least single precision.
    """

    weight: Node
    direction: Node
    magnitude: Node | None
    replay: Replay

    def solve_parameters(self, target: Array) -> dict[Node, Array]:
        """Return the parameter values whose weight is nearest to `target`, by least squares."""
        backend = self.replay.backend

        def compute_parameters(target: Array) -> list[Array]:
            pairs = zip(self._nodes, self._solve_arrays(target), strict=True)
            return [backend.to_array(array, node, None) for node, array in pairs]

        with backend.use_precision(self.replay.precision):
            arrays = backend.run_program(compute_parameters, target)
        return dict(zip(self._nodes, arrays, strict=True))

    def project_weight(self, target: Array) -> Array:
        """Return the reachable weight that is nearest to `target`, with its shape and dtype."""
        backend = self.replay.backend

        def compute_projection(target: Array) -> Array:
            parameters = dict(zip(self._nodes, self._solve_arrays(target), strict=True))
            weight = backend.xp.reshape(self._compute_weight(parameters), target.shape)
            return backend.xp.astype(weight, target.dtype, copy=False)

        with backend.use_precision(self.replay.precision):
            return backend.run_program(compute_projection, target)

    @property
    def _nodes(self) -> list[Node]:
        return list(dict.fromkeys([self.direction, self.magnitude or self.direction]))

    def _compute_weight(self, parameters: Mapping[Node, Array]) -> Array:
        return _evaluate_weight(self.weight, parameters, self.replay)

    def _solve_arrays(self, target: Array) -> list[Array]:
        """Return the values of the direction and of any separate magnitude for `target`."""
        xp = self.replay.backend.xp
        target = xp.reshape(self.replay.to_array(target, self.direction), self.direction.shape)
        if self.magnitude is self.direction:
            weight = xp.reshape(self._compute_weight({self.direction: target}), target.shape)
            return [target * (xp.sum(target * weight) / xp.sum(weight * weight))]
        noise = self.replay.backend.create_generator(0).sample_normal(target.shape, target.dtype)
        perturbation = _ZERO_PERTURBATION * xp.max(xp.abs(target)) * noise
        direction_values = xp.where(target != 0, target, perturbation)
        if self.magnitude is None:
            return [direction_values]
        return [direction_values, self._fit_magnitude(self.magnitude, target, direction_values)]

    def _fit_magnitude(self, magnitude: Node, target: Array, direction_values: Array) -> Array:
        """Return the `magnitude` for `direction_values` that fits `target` by least squares.

        Each of its entries scales its own slice of the weight.
        """
        backend = self.replay.backend
        xp = backend.xp
        linearization = backend.linearize(
            lambda values: self._compute_weight(
                {self.direction: direction_values, magnitude: values}
            ),
            xp.ones(magnitude.shape, dtype=target.dtype, device=backend.device),
        )
        inner_products, squared_norms = (
            linearization.vjp(xp.reshape(backend.detach(weight), (1, -1)))
            for weight in (target, linearization.output)
        )
        magnitudes = inner_products / xp.where(squared_norms != 0, squared_norms, 1.0)
        return xp.reshape(magnitudes, magnitude.shape)


def find_parametrization(weight: Node, prober: Prober) -> Parametrization | None:
    """Return the parametrization of `weight`, or None if no parameter sets its direction."""
    if weight in prober.graph.input_dependent_nodes or prober.is_random(weight):
        return None
    parameters = [
        node for node in find_ancestors([weight]) if isinstance(node.primitive, Parameter)
    ]
    direction = max(parameters, key=lambda node: node.size, default=None)
    if direction is None or direction.size != weight.size:
        return None
    parameters.sort(key=lambda node: node is direction)
    replay = Replay(prober.graph, "float32" if direction.dtype_info.itemsize < 4 else None)
    backend = replay.backend
    with backend.use_precision(replay.precision):
        results = backend.run_program(partial(_probe_weight, weight, parameters, replay))
        cosine, errors = backend.to_host(results)
    if not cosine > _MIN_COSINE:
        return None
    magnitudes = (
        node for node, error in zip(parameters, errors, strict=True) if error <= PROBE_TOLERANCE
    )
    return Parametrization(weight, direction, next(magnitudes, None), replay)


def _probe_weight(
    weight: Node, parameters: list[Node], replay: Replay
) -> tuple[Array, list[Array]]:
    """Return how `weight` depends on `parameters`, the last of which is set to random values.

    The results are its cosine similarity with those values, and for each parameter the relative
    error of the hypothesis that doubling it doubles the weight.
    """
    backend = replay.backend
    xp = backend.xp
    norm = xp.linalg.vector_norm
    *others, direction = parameters
    probe = backend.create_generator(0).sample_normal(direction.shape, xp.float32)
    values = {node: xp.ones(node.shape, dtype=xp.float32, device=backend.device) for node in others}
    values[direction] = probe
    output = _evaluate_weight(weight, values, replay)
    cosine = xp.sum(xp.reshape(output, probe.shape) * probe) / (norm(output) * norm(probe))
    errors = [
        norm(_evaluate_weight(weight, values | {node: 2 * values[node]}, replay) - 2 * output)
        / norm(2 * output)
        for node in parameters
    ]
    return xp.real(cosine), errors


def _evaluate_weight(weight: Node, parameters: Mapping[Node, Array], replay: Replay) -> Array:
    known_values = {node: replay.to_array(array, node) for node, array in parameters.items()}
    return replay.evaluate([weight], known_values)[0]
