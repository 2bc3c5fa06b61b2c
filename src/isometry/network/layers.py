"""The layer types: frozen dataclasses that are validated on construction.

A layer's definition is the only source of its file format, its repr, its validation and its effect
on depth and width. To add a type, subclass `Layer` or `WeightedLayer` here, and register one rule
in `isometry.theory` and one in `isometry.simulation.rules`.
"""

import copy
import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from isometry.errors import InvalidNetwork
from isometry.network.activation_function import ActivationFunction, ArrayFunction
from isometry.network.activations import activation as resolve_activation
from isometry.network.limits import (
    MAX_DEPTH,
    MAX_KERNEL_SIDE,
    MAX_SCALE,
    MIN_BATCH_NORM_VALUES,
    validate_count,
    validate_flag,
    validate_scale,
    validate_shape,
)
from isometry.validation import resolve_name, set_frozen_fields, validate_real

WEIGHT_LAWS = ("orthogonal", "gaussian", "uniform", "rademacher")
BIAS_LAWS = ("gaussian", "uniform", "rademacher")
_BIAS_ALIASES = {"normal": "gaussian", "sign": "rademacher", "binary": "rademacher"}
_WEIGHT_ALIASES = dict.fromkeys(("haar", "ortho", "delta_orthogonal"), "orthogonal") | _BIAS_ALIASES
_PADDINGS = ("zeros", "circular")
_PADDING_ALIASES = {"zero": "zeros", "periodic": "circular"}
_DEFAULT_ROTARY_BASE = 10_000.0
_MAX_DROPOUT_RATE = 0.999999

LAYER_TYPES: dict[str, type[Layer]] = {}  # by `type_name`; defining a subclass registers it


class InputLayout(NamedTuple):
    """The fields of a `Network` against which each of its layers is validated."""

    width: int | None
    tokens: int | None
    pixels: tuple[int, ...] | None
    batch: int | None
    position_count: int
    has_positions: bool


@dataclass(frozen=True)
class Layer:
    """The base class of layer descriptions.

    The constructor's parameters are the keys in a network file, and each is stored in a field of
    the same name. A field named `width` is the output width, and scales with the network's.

    Attributes:
        type_name: The value of "type" in a network file.
        format_version: The first version of the file format that has this type.
        requires_positions: Whether the layer needs the theory and the simulation of positions,
            even for a single position.
        sublayer_field: The name of the field that holds nested layers, if there is one.
    """

    type_name: ClassVar[str]
    format_version: ClassVar[int] = 1
    requires_positions: ClassVar[bool] = False
    sublayer_field: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        if "type_name" in vars(cls):
            LAYER_TYPES[cls.type_name] = cls

    @property
    def sublayers(self) -> tuple[Layer, ...]:
        """The layers that this layer directly contains."""
        return getattr(self, self.sublayer_field) if self.sublayer_field else ()

    @property
    def repeat_count(self) -> int:
        """The number of times that this layer applies its `sublayers`."""
        return 1

    @property
    def fixed_width(self) -> int | None:
        """The output width, or None if it is determined by the input."""
        return getattr(self, "width", None)

    @property
    def width_divisor(self) -> int:
        """A number that must divide the input width."""
        return 1

    def compute_output_width(self, input_width: int) -> int:
        """Return the width of the output for an input of `input_width`.

        Args:
            input_width: The width of the layer's input.

        Returns:
            The width of the layer's output.

        Raises:
            InvalidNetwork: If the layer does not accept `input_width`.
        """
        width = input_width
        for layer in self.sublayers:
            width = layer.compute_output_width(width)
        return self.fixed_width or width

    def scale_width(self, factor: float) -> Self:
        """Return this layer with its `fixed_width` multiplied by `factor` and rounded.

        Args:
            factor: The ratio of the new width to the current one.

        Returns:
            A copy, or the layer itself if it has no fixed width. Sublayers are unchanged.
        """
        if width := self.fixed_width:
            return replace_fields(self, width=scale_width(width, factor))
        return self

    def validate_input(self, layout: InputLayout) -> None:
        """Check that this layer supports the network input that `layout` describes.

        Args:
            layout: The width and the positions of the network's input.

        Raises:
            InvalidNetwork: If the layer does not support that input.
        """


class WeightedLayer(Layer):
    """A layer with weight matrices, which counts toward a network's depth."""


def replace_fields[LayerType: Layer](layer: LayerType, **values: object) -> LayerType:
    """Return a copy of `layer` with the already validated `values`, bypassing its constructor."""
    layer = copy.copy(layer)
    set_frozen_fields(layer, **values)
    return layer


def scale_width(width: int, factor: float) -> int:
    """Return `width` * `factor`, rounded to a positive integer."""
    return max(1, round(width * factor))


def validate_layers(name: str, layers: Layer | Iterable[Layer]) -> tuple[Layer, ...]:
    """Return `layers`, a layer or a non-empty iterable of layers, as a tuple.

    `name` is the parameter name for error messages.
    """
    items = tuple(layers) if isinstance(layers, Iterable) else (layers,)
    if not items:
        raise InvalidNetwork(f"{name} must contain at least one layer, got none")
    for item in items:
        if not isinstance(item, Layer):
            raise InvalidNetwork(f"{name} must contain layers such as Dense(...), got {item!r}")
    return items


@dataclass(frozen=True)
class _Normalization(Layer):
    """A normalization layer without learned parameters."""

    eps: float = 1e-5

    def __post_init__(self) -> None:
        set_frozen_fields(self, eps=validate_scale("eps", self.eps, low=0.0))


@dataclass(frozen=True)
class LayerNorm(_Normalization):
    """Layer normalization, (x - mean(x)) / sqrt(var(x) + eps), with no learned scale or shift.

    Args:
        eps: The non-negative constant that is added to the variance.

    Raises:
        InvalidNetwork: If `eps` is out of range.

    Example:
        >>> LayerNorm()
        LayerNorm(eps=1e-05)
    """

    type_name = "layer_norm"


@dataclass(frozen=True)
class RMSNorm(_Normalization):
    """Root mean square normalization, x / sqrt(mean(x^2) + eps), with no learned scale.

    Args:
        eps: The non-negative constant that is added to the mean square.

    Raises:
        InvalidNetwork: If `eps` is out of range.

    Example:
        >>> RMSNorm()
        RMSNorm(eps=0.0)
    """

    type_name = "rms_norm"

    eps: float = 0.0


@dataclass(frozen=True)
class BatchNorm(_Normalization):
    """Batch normalization in training mode: each unit is standardized over all positions.

    The positions are the examples of the batch and their tokens or pixels. The network must have
    at least 6 of them.

    Args:
        eps: The non-negative constant that is added to the variance.

    Raises:
        InvalidNetwork: If `eps` is out of range.

    Example:
        >>> BatchNorm(eps=1e-3)
        BatchNorm(eps=0.001)
    """

    type_name = "batch_norm"
    format_version = 2

    def validate_input(self, layout: InputLayout) -> None:
        if layout.position_count < MIN_BATCH_NORM_VALUES:
            raise InvalidNetwork(
                f"BatchNorm requires at least {MIN_BATCH_NORM_VALUES} values per unit, got "
                f"{layout.position_count}. Set batch to the batch size."
            )


Norm = LayerNorm | RMSNorm  # the normalizations that act on each position separately
_NORM_TYPES = {norm_type.type_name: norm_type for norm_type in (LayerNorm, RMSNorm, BatchNorm)}
_NORM_ALIASES = {name.removesuffix("_norm"): name for name in _NORM_TYPES}


def resolve_norm(norm: str | Norm | BatchNorm) -> Norm | BatchNorm:
    """Return `norm` as a layer. A name such as "layer" or "rms_norm" gets the default eps."""
    if isinstance(norm, Norm | BatchNorm):
        return norm
    return _NORM_TYPES[resolve_name("norm", norm, _NORM_TYPES, _NORM_ALIASES)]()


@dataclass(frozen=True)
class Dropout(Layer):
    """Dropout in training mode: it zeroes units at random, and divides the rest by 1 - rate.

    Args:
        rate: The probability that a unit is zeroed, in [0, 1).

    Raises:
        InvalidNetwork: If `rate` is out of range.

    Example:
        >>> Dropout(0.1)
        Dropout(rate=0.1)
    """

    type_name = "dropout"

    rate: float

    def __post_init__(self) -> None:
        rate = validate_real("the dropout rate", self.rate, 0.0, _MAX_DROPOUT_RATE, InvalidNetwork)
        set_frozen_fields(self, rate=rate)


@dataclass(frozen=True, init=False)
class Dense(WeightedLayer):
    """A fully connected layer, activation(norm(W x + b)).

    Args:
        width: The output width. By default it equals the input width.
        activation: A name, a NumPy callable, or the result of `isometry.activation`.
        weights: The distribution of W: "orthogonal" (Haar), or independent "gaussian", "uniform"
            or "rademacher" entries.
        sigma_w: The weight scale: the entries of W have variance sigma_w^2 / fan_in. The default
            is 1, or no rescaling if `singular_values` is set.
        sigma_b: The standard deviation of the biases.
        biases: The distribution of b: "gaussian", "uniform" or "rademacher".
        norm: The normalization before the activation: "layer", "rms", "batch" or such a layer.
        singular_values: The singular values of W, between two Haar rotations. At another width
            they are treated as a distribution. `sigma_w` rescales them.

    Raises:
        InvalidNetwork: If an argument is out of range, or `singular_values` is combined with
            independent weights.

    Example:
        >>> layer = Dense(256, "ReLU", weights="gaussian", sigma_w=2**0.5)
        >>> layer.width, layer.activation
        (256, 'relu')
    """

    type_name = "dense"

    width: int | None
    activation: ActivationFunction
    weights: str
    sigma_w: float | None
    sigma_b: float
    biases: str
    norm: Norm | BatchNorm | None
    singular_values: tuple[float, ...] | None = field(repr=False, hash=False)

    def __init__(
        self,
        width: int | None = None,
        activation: str | ArrayFunction | ActivationFunction = "linear",
        *,
        weights: str = "orthogonal",
        sigma_w: float | None = None,
        sigma_b: float = 0.0,
        biases: str = "gaussian",
        norm: str | Norm | BatchNorm | None = None,
        singular_values: Iterable[float] | None = None,
    ) -> None:
        weights = resolve_name("weights", weights, WEIGHT_LAWS, _WEIGHT_ALIASES)
        if singular_values is not None:
            if weights != "orthogonal":
                raise InvalidNetwork(
                    f"singular_values requires weights='orthogonal', got weights={weights!r}"
                )
            singular_values = _validate_singular_values(singular_values)
        elif sigma_w is None:
            sigma_w = 1.0
        set_frozen_fields(
            self,
            width=None if width is None else validate_count("width", width),
            activation=resolve_activation(activation),
            weights=weights,
            sigma_w=None if sigma_w is None else validate_scale("sigma_w", sigma_w),
            sigma_b=validate_scale("sigma_b", sigma_b, low=0.0),
            biases=resolve_name("biases", biases, BIAS_LAWS, _BIAS_ALIASES),
            norm=None if norm is None else resolve_norm(norm),
            singular_values=singular_values,
        )

    def compute_output_width(self, input_width: int) -> int:
        return self.width or input_width

    def compute_weight_variance(self, fan_in: float, fan_out: float) -> float:
        """Return sigma_w^2, the factor by which W multiplies the signal's mean square.

        Args:
            fan_in: The input width.
            fan_out: The output width.

        Returns:
            `sigma_w` squared, or the value that `singular_values` imply if `sigma_w` is None.
        """
        if self.sigma_w is not None:
            return self.sigma_w**2
        return float(np.mean(np.square(self.singular_values or ()))) * min(1.0, fan_in / fan_out)

    def validate_input(self, layout: InputLayout) -> None:
        if self.norm is not None:
            self.norm.validate_input(layout)
        if not layout.has_positions:
            return
        subject = "a network with tokens, pixels, a batch or gated layers"
        if self.singular_values is not None:
            raise InvalidNetwork(f"{subject} does not support singular_values")
        if self.sigma_b and self.biases != "gaussian":
            raise InvalidNetwork(f"{subject} requires biases='gaussian', got {self.biases!r}")
        if self.activation.quarter_period < math.inf:
            raise InvalidNetwork(
                f"{subject} does not support the periodic activation {self.activation.name}"
            )


def _validate_singular_values(values: Any) -> tuple[float, ...]:
    try:
        array = np.asarray(values, float)
    except TypeError, ValueError:
        array = np.array(math.nan)
    if array.ndim != 1 or not ((array >= 0) & (array <= MAX_SCALE)).all() or not array.any():
        raise InvalidNetwork(
            f"singular_values must be a list of numbers in [0, {MAX_SCALE:g}] that are not all 0, "
            f"got {values!r:.60}"
        )
    return tuple(np.sort(array).tolist())


@dataclass(frozen=True, init=False)
class Conv(Dense):
    """A convolution with stride 1 and "same" padding, activation(norm(conv(x) + b)).

    Args:
        width: The number of output channels. By default it equals that of the input.
        activation: A name, a NumPy callable, or the result of `isometry.activation`.
        kernel: The odd kernel size: one for all axes, or one per axis.
        padding: "zeros" or "circular".
        weights: The distribution of the kernel, as for `Dense`. "orthogonal" is delta-orthogonal:
            a Haar matrix at the kernel's center, and zeros around it.
        sigma_w: The weight scale: entries have variance sigma_w^2 / fan_in, where fan_in includes
            the kernel's pixels.
        sigma_b: The standard deviation of the biases.
        norm: The normalization before the activation: "layer", "rms", "batch" or such a layer.

    Attributes:
        biases: Always "gaussian".
        singular_values: Always None.

    Raises:
        InvalidNetwork: If an argument is out of range, or a kernel size is even.

    Example:
        >>> Conv(64, "relu", kernel=(3, 5)).kernel
        (3, 5)
    """

    type_name = "conv"
    format_version = 2
    requires_positions = True

    kernel: tuple[int, ...]
    padding: str

    def __init__(
        self,
        width: int | None = None,
        activation: str | ArrayFunction | ActivationFunction = "linear",
        *,
        kernel: int | tuple[int, ...] = 3,
        padding: str = "zeros",
        weights: str = "orthogonal",
        sigma_w: float = 1.0,
        sigma_b: float = 0.0,
        norm: str | Norm | BatchNorm | None = None,
    ) -> None:
        super().__init__(
            width, activation, weights=weights, sigma_w=sigma_w, sigma_b=sigma_b, norm=norm
        )
        set_frozen_fields(
            self,
            kernel=validate_shape("kernel", kernel, MAX_KERNEL_SIDE),
            padding=resolve_name("padding", padding, _PADDINGS, _PADDING_ALIASES),
        )
        if not all(side % 2 for side in self.kernel):
            raise InvalidNetwork(f"kernel sizes must be odd, got kernel={kernel}")

    def get_window_shape(self, axis_count: int) -> tuple[int, ...]:
        """Return the extent of the nonzero weights along each of `axis_count` spatial axes.

        Args:
            axis_count: The number of spatial axes, 1 or 2.

        Returns:
            The kernel size per axis, which is 1 for a delta-orthogonal kernel.
        """
        if self.weights == "orthogonal":
            return (1,) * axis_count
        return (self.kernel * axis_count)[:axis_count]

    @property
    def has_border_effects(self) -> bool:
        """Whether zero padding makes the pixels near the border differ from the interior."""
        return self.padding == "zeros" and max(self.get_window_shape(2)) > 1

    def validate_input(self, layout: InputLayout) -> None:
        if layout.pixels is None:
            raise InvalidNetwork("a network with Conv requires pixels, such as pixels=(32, 32)")
        if len(self.kernel) > len(layout.pixels):
            raise InvalidNetwork(f"kernel={self.kernel} has more axes than pixels={layout.pixels}")
        super().validate_input(layout)


@dataclass(frozen=True, init=False)
class Gated(Dense):
    """A gated linear unit, activation(W x + b) * (V x + c), as in SwiGLU.

    Args:
        width: The output width. By default it equals the input width.
        activation: The gate's activation: a name, a NumPy callable, or the result of
            `isometry.activation`.
        weights: The distribution of W and of V, as for `Dense`.
        sigma_w: The weight scale: the entries of W and V have variance sigma_w^2 / fan_in.
        sigma_b: The standard deviation of b and of c.

    Attributes:
        biases: Always "gaussian".
        norm: Always None.
        singular_values: Always None.

    Raises:
        InvalidNetwork: If an argument is out of range.

    Example:
        >>> Gated(2048).activation
        'silu'
    """

    type_name = "gated"
    format_version = 2
    requires_positions = True

    def __init__(
        self,
        width: int | None = None,
        activation: str | ArrayFunction | ActivationFunction = "silu",
        *,
        weights: str = "gaussian",
        sigma_w: float = 1.0,
        sigma_b: float = 0.0,
    ) -> None:
        super().__init__(width, activation, weights=weights, sigma_w=sigma_w, sigma_b=sigma_b)


@dataclass(frozen=True)
class Attention(WeightedLayer):
    """Multi-head self-attention with four projections and no biases. It preserves the width.

    Args:
        heads: The number of query heads, which must divide the width.
        causal: Whether each token attends only to itself and to earlier tokens.
        rotary: True for rotary position embeddings with base 10,000, or another base.
        qk_norm: Whether queries and keys are RMS-normalized.
        key_value_heads: The number of key and value heads, for grouped-query attention. It must
            divide `heads`, which is the default.
        logit_scale: The standard deviation of the logits, for inputs of mean square 1, or for any
            input under `qk_norm`.
        sigma_v: The weight scale (sigma_w) of the value projection.
        sigma_o: The weight scale of the output projection.
        weights: The distribution of the projections, as for `Dense`.

    Raises:
        InvalidNetwork: If an argument is out of range.

    Example:
        >>> Attention(8, causal=True, rotary=True).rotary
        10000.0
    """

    type_name = "attention"
    format_version = 2
    requires_positions = True

    heads: int = 1
    _: KW_ONLY
    causal: bool = False
    rotary: bool | float = False
    qk_norm: bool = False
    key_value_heads: int | None = None
    logit_scale: float = 1.0
    sigma_v: float = 1.0
    sigma_o: float = 1.0
    weights: str = "gaussian"

    def __post_init__(self) -> None:
        heads = validate_count("heads", self.heads)
        key_value_heads = heads
        if self.key_value_heads is not None:
            key_value_heads = validate_count("key_value_heads", self.key_value_heads)
        if heads % key_value_heads:
            raise InvalidNetwork(
                f"key_value_heads must divide heads={heads}, got key_value_heads={key_value_heads}"
            )
        rotary = self.rotary
        if rotary is True:
            rotary = _DEFAULT_ROTARY_BASE
        elif rotary is not False:
            rotary = validate_scale("the rotary base", rotary, low=2.0)
        set_frozen_fields(
            self,
            heads=heads,
            causal=validate_flag("causal", self.causal),
            rotary=rotary,
            qk_norm=validate_flag("qk_norm", self.qk_norm),
            key_value_heads=None if key_value_heads == heads else key_value_heads,
            logit_scale=validate_scale("logit_scale", self.logit_scale, low=0.0),
            sigma_v=validate_scale("sigma_v", self.sigma_v),
            sigma_o=validate_scale("sigma_o", self.sigma_o),
            weights=resolve_name("weights", self.weights, WEIGHT_LAWS, _WEIGHT_ALIASES),
        )

    @property
    def width_divisor(self) -> int:
        return self.heads

    def compute_head_size(self, width: int) -> int:
        """Return the number of channels per head for an input of `width`.

        Args:
            width: The input width.

        Returns:
            `width` // `heads`.

        Raises:
            InvalidNetwork: If `heads` does not divide `width`, or `rotary` meets an odd head size.
        """
        head_size, remainder = divmod(width, self.heads)
        if remainder:
            raise InvalidNetwork(
                f"heads must divide the width, got heads={self.heads} and width={width}"
            )
        if self.rotary and head_size % 2:
            raise InvalidNetwork(
                "rotary=True requires an even head size, "
                f"got width={width} // heads={self.heads} = {head_size}"
            )
        return head_size

    def compute_value_width(self, width: int) -> int:
        """Return the output width of the key and value projections for an input of `width`.

        Args:
            width: The input width.

        Returns:
            The head size times the number of key and value heads.
        """
        return self.compute_head_size(width) * (self.key_value_heads or self.heads)

    def compute_output_width(self, input_width: int) -> int:
        return self.compute_head_size(input_width) * self.heads

    def validate_input(self, layout: InputLayout) -> None:
        if layout.tokens is None:
            raise InvalidNetwork("a network with Attention requires tokens, the sequence length")
        if layout.width is None:
            raise InvalidNetwork("a network with Attention requires input_width, to size its heads")
        if (layout.batch or 1) > 1:
            raise InvalidNetwork(
                f"a network with Attention supports only one sequence, got batch={layout.batch}"
            )


@dataclass(frozen=True)
class Residual(Layer):
    """A residual block, x + scale * branch(x).

    Args:
        branch: A layer or a list of layers that preserves the width. It must have a layer with
            weights outside any nested `Residual`.
        scale: The positive multiplier of the branch.

    Raises:
        InvalidNetwork: If `branch` has no weights, or `scale` is out of range.

    Example:
        >>> block = Residual([LayerNorm(), Dense(activation="gelu")], scale=0.2)
        >>> len(block.branch)
        2
    """

    type_name = "residual"
    sublayer_field = "branch"

    branch: tuple[Layer, ...]
    scale: float = 1.0

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            branch=validate_layers("branch", self.branch),
            scale=validate_scale("the residual scale", self.scale),
        )
        if not any(map(_has_trunk_weights, self.branch)):
            raise InvalidNetwork(
                "a residual branch requires a layer with weights outside any nested Residual"
            )

    def compute_output_width(self, input_width: int) -> int:
        output_width = super().compute_output_width(input_width)
        if output_width != input_width:
            raise InvalidNetwork(
                "a residual branch must preserve the width, "
                f"but maps width {input_width} to {output_width}"
            )
        return input_width


@dataclass(frozen=True)
class Repeat(Layer):
    """A sequence of layers that is applied several times, each time with independent weights.

    Args:
        layers: A layer or a list of layers.
        times: The number of repetitions.

    Raises:
        InvalidNetwork: If `layers` is empty, or `times` is out of range.

    Example:
        >>> Repeat([Dense(activation="tanh"), Dropout(0.1)], times=12).times
        12
    """

    type_name = "repeat"
    sublayer_field = "layers"

    layers: tuple[Layer, ...]
    times: int

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            times=validate_count("times", self.times, MAX_DEPTH),
            layers=validate_layers("layers", self.layers),
        )

    @property
    def repeat_count(self) -> int:
        return self.times

    def compute_output_width(self, input_width: int) -> int:
        output_width = super().compute_output_width(input_width)
        if output_width != input_width and self.times > 1:
            super().compute_output_width(output_width)  # validates the later repetitions
        return output_width


def _has_trunk_weights(layer: Layer) -> bool:
    if isinstance(layer, Repeat):
        return any(map(_has_trunk_weights, layer.layers))
    return isinstance(layer, WeightedLayer)
