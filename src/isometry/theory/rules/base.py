"""The interface of a layer's rule, the context that it receives, and the table of all rules."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from isometry.errors import InvalidNetwork
from isometry.network.layers import Layer, WeightedLayer
from isometry.network.network import Network
from isometry.network.traversal import iterate_leaves
from isometry.theory.activation_moments import ActivationMoments, Step
from isometry.theory.covariance.groups import Gram, PositionGroups
from isometry.theory.dropout_masks import MaskExposure
from isometry.theory.finite_width.parts import Part
from isometry.theory.jacobian_factors import FactorAccumulator


@dataclass
class Intermediates:
    """The values that steps record inside layers and residual branches, in layer order.

    Attributes:
        preactivations: The moments at the input of each activation function or attention.
        entropies: The mean entropy of each attention's weights, in nats.
    """

    preactivations: list[ActivationMoments] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class LayerContext(ABC):
    """What a rule knows about the surroundings of its layer. `traversal` implements the methods.

    Attributes:
        width: The input width of the layer.
        factors: The accumulator in which steps record Jacobian factors.
        keep_probability: That of the dropout masks that are merged into this layer's diagonal.
        is_pinned: Whether the moments start at a fixed point, which may be unstable.
        depends_on_input: Whether the moments affect the Jacobian's law. If they do not, a step
            only has to record its factors, and may return arbitrary moments.
        groups: The partition of the positions, or None if the moments have no Gram matrix.
        intermediates: The record of values inside the layers, or None if no caller needs them.
    """

    width: int
    factors: FactorAccumulator
    keep_probability: float = 1.0
    is_pinned: bool = False
    depends_on_input: bool = True
    groups: PositionGroups | None = None
    intermediates: Intermediates | None = None

    @abstractmethod
    def build_step(self, layers: Sequence[Layer]) -> Step:
        """Return the step through the nested `layers`, starting in this context."""

    @abstractmethod
    def build_parts(self, layers: Sequence[Layer], moments: ActivationMoments) -> tuple[Part, ...]:
        """Return the finite-width parts of the nested `layers`, whose input has `moments`."""

    def get_groups(self) -> PositionGroups:
        """Return `groups`, which must not be None."""
        assert self.groups is not None
        return self.groups

    def build_moments(self, gram: Gram, log_scale: float, mean: float = 0.0) -> ActivationMoments:
        """Return the moments with the Gram matrix exp(`log_scale`) * `gram` and this `mean`."""
        gram, log_mean_square = self.get_groups().normalize_gram(gram, log_scale)
        return ActivationMoments(log_mean_square, mean, gram=gram)

    def record_preactivation(self, moments: ActivationMoments) -> None:
        """Append `moments` to the preactivations of `intermediates`, if those are recorded."""
        if self.intermediates:
            self.intermediates.preactivations.append(moments)


class MeanDependence(enum.Enum):
    """How a layer uses the mean of its input's entries."""

    READS = enum.auto()  # the mean may affect the layer's Jacobian or its output's mean square
    FORWARDS = enum.auto()  # the mean affects only the output's mean
    IGNORES = enum.auto()  # the mean affects nothing


class LayerRule[L: Layer](ABC):
    """Everything that the theory knows about the layer type L.

    A rule implements `build_step`, and `build_parts` unless the layer always has positions. The
    other members have defaults, which suit a layer that treats each position separately.

    Attributes:
        is_diagonal: Whether the Jacobian is diagonal or scalar at infinite width. Such factors
            commute, so the traversal merges the dropout masks of consecutive diagonal layers.
        ends_with_diagonal: Whether the last factor of a non-diagonal Jacobian is diagonal. The rule
            must then merge `LayerContext.keep_probability` into that factor.
    """

    is_diagonal: ClassVar[bool] = False
    ends_with_diagonal: ClassVar[bool] = False

    @abstractmethod
    def build_step(self, layer: L, context: LayerContext) -> Step:
        """Return the step that maps moments through `layer` and records factors in `context`."""

    def build_parts(
        self, layer: L, context: LayerContext, moments: ActivationMoments
    ) -> Iterable[Part]:
        """Return the finite-width parts of `layer`, whose input has `moments`."""
        raise NotImplementedError(f"{type(self).__name__} does not implement build_parts")

    def depends_on_input(self, layer: L) -> bool:
        """Return whether the law of the Jacobian of `layer` may depend on the input's moments."""
        return True

    def get_mean_dependence(self, layer: L) -> MeanDependence:
        """Return how `layer` uses the mean of its input."""
        return MeanDependence.READS

    def get_dropout_rate(self, layer: L) -> float:
        """Return the probability that the diagonal `layer` sets a unit to 0."""
        return 0.0

    def update_mask_exposure(self, layer: L, exposure: MaskExposure) -> MaskExposure:
        """Return the mask exposure after `layer`, given the `exposure` before it."""
        return MaskExposure.SHIELDED if isinstance(layer, WeightedLayer) else exposure

    def has_own_row(self, layer: L) -> bool:
        """Return whether `layer` starts a row in the result of `propagate`."""
        return isinstance(layer, WeightedLayer)

    def count_removed_directions(self, layer: L) -> int:
        """Return how many directions of each position the Jacobian of `layer` projects out."""
        return 0

    def partition_positions(self, layer: L, network: Network) -> PositionGroups | None:
        """Return the position groups of `network` that `layer` distinguishes, or None if none."""
        return None

    def has_dense_equivalent(self, layer: L) -> bool:
        """Return whether `layer` acts on equal positions as some layer acts on a single vector."""
        return True

    def to_dense_equivalent(self, layer: L, network: Network) -> Layer:
        """Return the layer that acts on a single vector as `layer` acts on equal positions.

        `network` is the enclosing network, which provides the shape of the positions.
        """
        return layer


_RULES: dict[type[Layer], LayerRule[Any]] = {}


def register_rule[R: LayerRule[Any]](*layer_types: type[Layer]) -> Callable[[type[R]], type[R]]:
    """Return a class decorator that makes a `LayerRule` subclass the rule of `layer_types`."""

    def register_class(rule_class: type[R]) -> type[R]:
        _RULES.update(dict.fromkeys(layer_types, rule_class()))
        return rule_class

    return register_class


def get_rule(layer: Layer) -> LayerRule[Any]:
    """Return the rule for the exact type of `layer`. A subclass does not inherit a rule."""
    try:
        return _RULES[type(layer)]
    except KeyError:
        supported = ", ".join(sorted(layer_type.__name__ for layer_type in _RULES))
        raise InvalidNetwork(
            f"the theory has no rule for the layer type {type(layer).__name__}; "
            f"expected one of {supported}"
        ) from None


def is_input_dependent(layers: Iterable[Layer]) -> bool:
    """Return whether the Jacobian's law for `layers` may depend on the input's moments."""
    return any(get_rule(layer).depends_on_input(layer) for layer, _ in iterate_leaves(layers))


def track_mask_exposure(layers: Iterable[Layer], exposure: MaskExposure) -> MaskExposure:
    """Return the mask exposure after `layers`, from the initial `exposure`.

    The traversal stops at the first exposed dropout mask.
    """
    for layer in layers:
        exposure = get_rule(layer).update_mask_exposure(layer, exposure)
        if exposure is MaskExposure.DETECTED:
            break
    return exposure
