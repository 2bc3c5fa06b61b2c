"""The `Network` record: layers, and the distribution of the input that they receive."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

from isometry.errors import InvalidNetwork
from isometry.network.activation_function import ActivationFunction
from isometry.network.layers import Dense, InputLayout, Layer, WeightedLayer, validate_layers
from isometry.network.limits import (
    MAX_BATCH,
    MAX_DEPTH,
    MAX_DEPTH_WITH_POSITIONS,
    MAX_IMAGE_SIDE,
    MAX_LAYER_COUNT,
    MAX_TOKENS,
    validate_count,
    validate_shape,
    validate_variance,
)
from isometry.network.traversal import (
    compute_output_width,
    iterate_layers,
    iterate_leaves,
    map_layers,
)
from isometry.validation import set_frozen_fields, validate_real

_MAX_STABLE_DERIVATIVE = 1 + 1e-9  # a marginal fixed point counts as stable despite rounding
_MAX_INPUT_SIMILARITY = 1 - 1e-9  # the positions must remain distinct


@dataclass(frozen=True, kw_only=True)
class Criticality:
    """The properties of the critical point that `isometry.critical` found.

    Attributes:
        spread: The squared coefficient of variation of s^2 that the network attains.
        slope: The derivative of the variance map at the fixed point, which is unstable above 1.
            It is None for a residual network, which has no fixed point.
        branch_scale: The multiplier of the branches of a residual network, or else None.
        width: The width at which a typical sample has `spread`, or None if it is the bulk's.
        find_input_range: The function that computes `input_range` on first use.

    Example:
        >>> import isometry as iso
        >>> iso.critical("relu", depth=4).criticality.stable
        True
    """

    spread: float
    slope: float | None = None
    branch_scale: float | None = None
    width: int | None = None
    find_input_range: Callable[[], tuple[float, float]] | None = field(default=None, repr=False)

    @property
    def stable(self) -> bool | None:
        """Whether the fixed point is stable, or None if there is no fixed point."""
        return None if self.slope is None else self.slope <= _MAX_STABLE_DERIVATIVE

    @cached_property
    def input_range(self) -> tuple[float, float] | None:
        """The interval of input variances for which the mean of s^2 stays within [1/2, 2]."""
        return self.find_input_range() if self.find_input_range else None


@dataclass(frozen=True)
class Network:
    """An immutable description of a randomly initialized network and of its input.

    Attention mixes tokens, a convolution mixes pixels, and BatchNorm mixes the examples of a
    batch. All three are called positions.

    Args:
        layers: A layer or a list of layers, in execution order.
        input_width: The width of the input. Only ratios of widths matter at infinite width, so it
            is optional if no layer has a width and there is no attention.
        input_variance: The mean square of the input's entries.
        tokens: The sequence length, which attention requires.
        pixels: The length of a 1-D input or the two sides of an image, which `Conv` requires.
        batch: The number of examples.
        input_similarity: The cosine similarity between any two positions of the input, in [0, 1).
        q_star: The fixed point of the pre-activation variance at which the network starts. The
            theory then keeps rounding from moving it away from an unstable fixed point.
        criticality: The properties of the critical point, which `isometry.critical` sets.

    Attributes:
        depth: The number of layers with weights, counting repetitions.

    Raises:
        InvalidNetwork: If an argument is out of range, or the layers do not fit the input or
            each other.

    Example:
        >>> import isometry as iso
        >>> block = iso.Residual([iso.LayerNorm(), iso.Dense(activation="gelu")], scale=0.2)
        >>> iso.Network([iso.Repeat([block], 12), iso.Dense(10)], input_width=64).depth
        13
    """

    layers: tuple[Layer, ...]
    _: KW_ONLY
    input_width: int | None = None
    input_variance: float = 1.0
    tokens: int | None = None
    pixels: tuple[int, ...] | None = None
    batch: int | None = None
    input_similarity: float = 0.0
    q_star: float | None = None
    criticality: Criticality | None = field(default=None, compare=False)
    depth: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        set_frozen_fields(self, layers=validate_layers("layers", self.layers))
        self._validate_input_fields()
        self._validate_position_fields()
        self._validate_structure()

    def _validate_input_fields(self) -> None:
        input_variance = validate_variance("input_variance", self.input_variance)
        set_frozen_fields(self, input_variance=input_variance)
        if self.q_star is not None:
            set_frozen_fields(self, q_star=validate_variance("q_star", self.q_star))
        if self.input_width is not None:
            set_frozen_fields(self, input_width=validate_count("input_width", self.input_width))

    def _validate_position_fields(self) -> None:
        if self.tokens is not None:
            set_frozen_fields(self, tokens=validate_count("tokens", self.tokens, MAX_TOKENS))
        if self.batch is not None:
            set_frozen_fields(self, batch=validate_count("batch", self.batch, MAX_BATCH))
        if self.pixels is not None:
            pixels = validate_shape("pixels", self.pixels, MAX_TOKENS)
            if len(pixels) == 2:
                validate_shape("each side of 2-D pixels", pixels, MAX_IMAGE_SIDE)
            set_frozen_fields(self, pixels=pixels)
        if self.tokens and self.pixels:
            raise InvalidNetwork(
                f"tokens={self.tokens} and pixels={self.pixels} are mutually exclusive"
            )
        similarity = validate_real(
            "input_similarity", self.input_similarity, 0.0, _MAX_INPUT_SIMILARITY, InvalidNetwork
        )
        set_frozen_fields(self, input_similarity=similarity)

    def _validate_structure(self) -> None:
        """Set `depth`, and validate the layers against the input and against each other."""
        layout = InputLayout(
            width=self.input_width,
            tokens=self.tokens,
            pixels=self.pixels,
            batch=self.batch,
            position_count=self.position_count,
            has_positions=self.has_positions,
        )
        leaf_count = depth = 0
        for layer, repeat_count in iterate_layers(self.layers):
            if self.input_width is None and layer.fixed_width:
                raise InvalidNetwork(
                    f"input_width is required, since a layer has width={layer.fixed_width}"
                )
            layer.validate_input(layout)
            if not layer.sublayer_field:
                leaf_count += repeat_count
            if isinstance(layer, WeightedLayer):
                depth += repeat_count
        validate_count("the number of layers", leaf_count, MAX_LAYER_COUNT)
        set_frozen_fields(self, depth=validate_count("depth", depth, MAX_DEPTH))
        if layout.has_positions:
            validate_count("the depth of a network with positions", depth, MAX_DEPTH_WITH_POSITIONS)
        compute_output_width(self.layers, self.input_width or 1)

    @property
    def position_count(self) -> int:
        """The batch size times the number of tokens or pixels."""
        return (self.batch or 1) * (self.tokens or math.prod(self.pixels or ()))

    @property
    def has_positions(self) -> bool:
        """Whether the network has several positions, or a layer that is analyzed as if it had."""
        return self.position_count > 1 or any(
            layer.requires_positions for layer, _ in iterate_layers(self.layers)
        )

    def at_width(self, width: int) -> Network:
        """Return this network with an input of `width`.

        Args:
            width: The new input width.

        Returns:
            A network whose other widths keep their ratios to the input's, after rounding.

        Raises:
            InvalidNetwork: If `width` is out of range, or the attention heads do not divide it.
        """
        factor = width / (self.input_width or 1)
        layers = map_layers(lambda layer: layer.scale_width(factor), self.layers)
        return replace(self, layers=layers, input_width=width)

    def _get_common_field(self, name: str) -> Any:
        """Return the field `name` of the dense layers. Raise `AttributeError` if they differ."""
        values = {
            getattr(layer, name)
            for layer, _ in iterate_leaves(self.layers)
            if isinstance(layer, Dense)
        }
        if len(values) > 1:
            raise AttributeError(f"the dense layers of this network have different {name} values")
        return values.pop()

    @property
    def activation(self) -> ActivationFunction:
        """The activation function of the dense layers, if they all have the same."""
        return self._get_common_field("activation")

    @property
    def weights(self) -> str:
        """The weight distribution of the dense layers, if they all have the same."""
        return str(self._get_common_field("weights"))

    @property
    def sigma_w(self) -> float:
        """The weight scale of the dense layers, if they all have the same."""
        return float(self._get_common_field("sigma_w"))

    @property
    def sigma_b(self) -> float:
        """The bias standard deviation of the dense layers, if they all have the same."""
        return float(self._get_common_field("sigma_b"))


def validate_network(network: object) -> None:
    """Raise `InvalidNetwork` unless `network` is a `Network`."""
    if not isinstance(network, Network):
        raise InvalidNetwork(
            f"network must be a Network, such as mlp(...) returns; got {type(network).__name__}"
        )
