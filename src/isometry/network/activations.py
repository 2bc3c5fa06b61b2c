"""The built-in activation functions, with PyTorch's definitions, and their lookup by name.

Each definition gives phi, ln phi'^2 in a form that is accurate in the tails, and the points at
which phi' changes behavior.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from math import inf
from typing import NamedTuple

import numpy as np
from scipy import special

from isometry.array_types import FloatArray
from isometry.errors import InvalidNetwork
from isometry.network.activation_function import ActivationFunction, ArrayFunction
from isometry.network.custom_activation import create_custom_activation
from isometry.validation import resolve_name, validate_real

_GELU_CUBIC_COEFFICIENT = 0.044715  # of the tanh approximation


def _compute_log_square(x: FloatArray) -> FloatArray:
    with np.errstate(divide="ignore"):
        return np.asarray(2 * np.log(np.abs(x)))


def _compute_log1p_square(x: FloatArray) -> FloatArray:
    """Return ln (1 + `x`)^2."""
    return np.where(x > -0.5, 2 * np.log1p(np.maximum(x, -0.5)), _compute_log_square(1 + x))


def _compute_log_cosh(x: FloatArray) -> FloatArray:
    magnitude = np.abs(x)
    clipped = np.minimum(magnitude, 20.0)  # ln cosh is linear to rounding beyond this
    return np.asarray(np.log1p(2 * np.sinh(clipped / 2) ** 2) + (magnitude - clipped))


def _create_clip(name: str, low: float, high: float) -> ActivationFunction:
    intervals = ((-inf, low, 0.0), (low, high, 1.0), (high, inf, 0.0))
    return ActivationFunction(
        name=name,
        function=lambda x: np.clip(x, low, high),
        log_squared_derivative=lambda x: np.where((x > low) & (x < high), 0.0, -inf),
        kinks=tuple(end for end in (low, high) if math.isfinite(end)),
        linear_intervals=tuple(interval for interval in intervals if interval[0] < interval[1]),
        is_odd=low == -high,
    )


def _create_leaky_relu(name: str, negative_slope: float) -> ActivationFunction:
    return ActivationFunction(
        name=name,
        function=lambda x: np.where(x > 0, x, negative_slope * x),
        log_squared_derivative=lambda x: _compute_log_square(np.where(x > 0, 1.0, negative_slope)),
        is_decreasing=lambda x: (x <= 0) & (negative_slope < 0),
        kinks=(0.0,),
        linear_intervals=((-inf, 0.0, negative_slope), (0.0, inf, 1.0)),
    )


def _create_elu(name: str, alpha: float, scale: float = 1.0) -> ActivationFunction:
    def compute_log_squared_derivative(x: FloatArray) -> FloatArray:
        return 2 * (math.log(scale) + np.where(x > 0, 0.0, x + math.log(alpha)))

    return ActivationFunction(
        name=name,
        function=lambda x: scale * np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
        log_squared_derivative=compute_log_squared_derivative,
        kinks=(0.0,),
        linear_intervals=((0.0, inf, scale),),
    )


def _create_sin(name: str, frequency: float) -> ActivationFunction:
    def compute_log_squared_derivative(x: FloatArray) -> FloatArray:
        squared_sine = np.sin(frequency * x) ** 2
        log_squared_cosine = np.where(
            squared_sine < 0.5,
            _compute_log1p_square(-squared_sine) / 2,
            _compute_log_square(np.cos(frequency * x)),
        )
        return 2 * math.log(frequency) + log_squared_cosine

    quarter_period = math.pi / 2 / frequency
    return ActivationFunction(
        name=name,
        function=lambda x: np.sin(frequency * x),
        log_squared_derivative=compute_log_squared_derivative,
        is_decreasing=lambda x: np.cos(frequency * x) < 0,
        inflection_points=(0.0,),
        stationary_points=(quarter_period,),
        is_odd=True,
        quarter_period=quarter_period,
    )


def _create_sigmoidal(
    name: str, function: ArrayFunction, log_squared_derivative: ArrayFunction, is_odd: bool = True
) -> ActivationFunction:
    """Return the activation `name` for a smooth, saturating `function` whose derivative peaks at 0.

    `log_squared_derivative` computes ln f'(x)^2, and `is_odd` states that f(-x) = -f(x).
    """
    return ActivationFunction(
        name=name,
        function=function,
        log_squared_derivative=log_squared_derivative,
        inflection_points=(0.0,),
        is_odd=is_odd,
    )


def _create_smooth_relu(
    name: str,
    function: ArrayFunction,
    log_squared_derivative: ArrayFunction,
    *,
    inflection_points: tuple[float, float],
    minimizer: float,
    linear_start: float,
) -> ActivationFunction:
    """Return the activation `name` for `function`, a smooth variant of ReLU.

    It decreases up to `minimizer`, is linear from `linear_start` on, and changes curvature at
    `inflection_points`. `log_squared_derivative` computes ln f'(x)^2.
    """
    return ActivationFunction(
        name=name,
        function=function,
        log_squared_derivative=log_squared_derivative,
        is_decreasing=lambda x: x < minimizer,
        inflection_points=inflection_points,
        stationary_points=(minimizer,),
        linear_intervals=((linear_start, inf, 1.0),),
    )


def _compute_gelu_log_squared_derivative(x: FloatArray) -> FloatArray:
    magnitude = np.abs(x)
    # The derivative is exp(-x^2 / 2) * prefactor for x < 0, and 1 minus that for x >= 0.
    prefactor = special.erfcx(magnitude / math.sqrt(2)) / 2 - magnitude / math.sqrt(2 * math.pi)
    return np.where(
        x < 0,
        _compute_log_square(prefactor) - x * x,
        _compute_log1p_square(-prefactor * np.exp(-x * x / 2)),
    )


def _compute_gated_log_squared_derivative(gate: FloatArray, x_dgate: FloatArray) -> FloatArray:
    """Return ln phi'^2 for phi(x) = x sigmoid(g(x)), from `gate` = g(x) and `x_dgate` = x g'(x)."""
    return np.asarray(
        2 * special.log_expit(gate) + _compute_log1p_square(x_dgate * special.expit(-gate))
    )


def _compute_cubic_gate(x: FloatArray, coefficient: float = _GELU_CUBIC_COEFFICIENT) -> FloatArray:
    return math.sqrt(8 / math.pi) * (x + coefficient * x**3)


def _compute_mish_log_squared_derivative(x: FloatArray) -> FloatArray:
    clipped = x.clip(-40.0, 40.0)
    softplus = np.logaddexp(0, clipped)
    derivative_over_sigmoid = (
        np.tanh(softplus) / special.expit(clipped) + np.minimum(x, 40.0) / np.cosh(softplus) ** 2
    )
    return np.asarray(2 * special.log_expit(x) + _compute_log_square(derivative_over_sigmoid))


def _get_named_activation(text: str) -> ActivationFunction:
    """Return the shared instance for `text`, a name with an optional parameter in parentheses."""
    return _FIXED_ACTIVATIONS.get(text) or _parse_activation(text)


_FIXED_ACTIVATIONS = {
    definition.name: replace(
        definition, pickle_arguments=(_get_named_activation, (definition.name,))
    )
    for definition in (
        _create_clip("linear", -inf, inf),
        _create_clip("relu", 0.0, inf),
        _create_clip("relu6", 0.0, 6.0),
        _create_clip("hard_tanh", -1.0, 1.0),
        _create_elu("selu", alpha=1.6732632423543772, scale=1.0507009873554805),
        _create_sigmoidal("tanh", np.tanh, lambda x: -4 * _compute_log_cosh(x)),
        _create_sigmoidal("erf", special.erf, lambda x: math.log(4 / math.pi) - 2 * x * x),
        _create_sigmoidal(
            "sigmoid",
            special.expit,
            lambda x: -math.log(16) - 4 * _compute_log_cosh(x / 2),
            is_odd=False,
        ),
        _create_sigmoidal("arctan", np.arctan, lambda x: -2 * np.log1p(x * x)),
        ActivationFunction(
            name="softsign",
            function=lambda x: x / (1 + np.abs(x)),
            log_squared_derivative=lambda x: -4 * np.log1p(np.abs(x)),
            kinks=(0.0,),
            is_odd=True,
        ),
        ActivationFunction(
            name="softplus",
            function=lambda x: np.logaddexp(0, x),
            log_squared_derivative=lambda x: 2 * special.log_expit(x),
            linear_intervals=((30.0, inf, 1.0),),
        ),
        ActivationFunction(
            name="hardswish",
            function=lambda x: x * np.clip(x + 3, 0, 6) / 6,
            log_squared_derivative=lambda x: _compute_log_square(
                np.where(np.abs(x) < 3, (x + 1.5) / 3, x > 0)
            ),
            is_decreasing=lambda x: x < -1.5,
            kinks=(-3.0, 3.0),
            stationary_points=(-1.5,),
            linear_intervals=((-inf, -3.0, 0.0), (3.0, inf, 1.0)),
        ),
        _create_smooth_relu(
            "gelu",
            lambda x: x * special.ndtr(x),
            _compute_gelu_log_squared_derivative,
            inflection_points=(-math.sqrt(2), math.sqrt(2)),
            minimizer=-0.7517915246935645,
            linear_start=7.9,
        ),
        _create_smooth_relu(
            "gelu_tanh",
            lambda x: x * special.expit(_compute_cubic_gate(x)),
            lambda x: _compute_gated_log_squared_derivative(
                _compute_cubic_gate(x), _compute_cubic_gate(x, 3 * _GELU_CUBIC_COEFFICIENT)
            ),
            inflection_points=(-1.4185040087908283, 1.4185040087908283),
            minimizer=-0.7524614220710163,
            linear_start=6.9,
        ),
        _create_smooth_relu(
            "silu",
            lambda x: x * special.expit(x),
            lambda x: _compute_gated_log_squared_derivative(x, x),
            inflection_points=(-2.3993572805154675, 2.3993572805154675),
            minimizer=-1.2784645427610737,
            linear_start=34.0,
        ),
        _create_smooth_relu(
            "mish",
            lambda x: x * np.tanh(np.logaddexp(0, x)),
            _compute_mish_log_squared_derivative,
            inflection_points=(-2.256376396360793, 1.4905711794854284),
            minimizer=-1.1924312145154952,
            linear_start=17.4,
        ),
    )
}


class _ActivationFamily(NamedTuple):
    """A family of activation functions with one real parameter in [`low`, `high`]."""

    create: Callable[[str, float], ActivationFunction]
    parameter_name: str
    default: float
    low: float
    high: float


_FAMILIES = {
    "leaky_relu": _ActivationFamily(_create_leaky_relu, "slope", 0.01, -1e6, 1e6),
    "elu": _ActivationFamily(_create_elu, "alpha", 1.0, 1e-6, 1e6),
    "sin": _ActivationFamily(_create_sin, "frequency", 1.0, 1e-6, 1e6),
}
_ALIASES = {
    "identity": "linear",
    "none": "linear",
    "swish": "silu",
    "logistic": "sigmoid",
    "sine": "sin",
    "atan": "arctan",
    "htanh": "hard_tanh",
    "lrelu": "leaky_relu",
    "tanh_gelu": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
ACTIVATION_NAMES = tuple(sorted([*_FIXED_ACTIVATIONS, *_FAMILIES]))


@lru_cache(maxsize=256)
def _parse_activation(text: str) -> ActivationFunction:
    raw_name, _, argument = text.strip().removesuffix(")").partition("(")
    name = resolve_name("activation", raw_name, ACTIVATION_NAMES, _ALIASES)
    if name in _FIXED_ACTIVATIONS:
        if argument.strip():
            raise InvalidNetwork(f"the activation {name} takes no parameter, got {text!r}")
        return _FIXED_ACTIVATIONS[name]
    family = _FAMILIES[name]
    label = f"the {family.parameter_name} of {name}"
    try:
        parameter = float(argument.split("=")[-1]) if argument.strip() else family.default
    except ValueError:
        raise InvalidNetwork(f"{label} must be a number, got {text!r}") from None
    parameter = validate_real(label, parameter, family.low, family.high, InvalidNetwork)
    canonical_name = name if parameter == family.default else f"{name}({parameter!r})"
    if text != canonical_name:  # all spellings share one instance, so they compare equal
        return _parse_activation(canonical_name)
    return replace(
        family.create(canonical_name, parameter),
        pickle_arguments=(_get_named_activation, (canonical_name,)),
    )


def activation(
    function: str | ArrayFunction | ActivationFunction,
    parameter: float | None = None,
    *,
    derivative: ArrayFunction | None = None,
    kinks: tuple[float, ...] | list[float] | None = None,
) -> ActivationFunction:
    """Return the activation function that `function` names or computes.

    Args:
        function: A built-in name such as "gelu" or "leaky_relu(0.2)", in any case, or an
            elementwise NumPy callable. A callable must be continuous, computed in double precision
            and finite on [-256, 256].
        parameter: The negative slope of "leaky_relu", the alpha of "elu" or the frequency of "sin".
        derivative: The derivative of a callable. By default it is computed numerically.
        kinks: The points where a callable is not smooth. By default they are located numerically.

    Returns:
        A callable record that any layer accepts as its `activation`.

    Raises:
        InvalidNetwork: If the name or the parameter is invalid, or if the callable fails, is
            constant or disagrees with `derivative`.
        NotResolved: If the callable is discontinuous or noisy.

    Example:
        >>> activation("LeakyReLU", 0.2)
        'leaky_relu(0.2)'
    """
    if isinstance(function, ActivationFunction):
        return function
    if isinstance(function, str):
        return _get_named_activation(function if parameter is None else f"{function}({parameter})")
    if not callable(function):
        raise InvalidNetwork(f"activation must be a name or a callable, got {function!r}")
    return create_custom_activation(function, derivative, None if kinks is None else tuple(kinks))
