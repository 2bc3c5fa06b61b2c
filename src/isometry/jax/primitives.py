"""Interprets a jaxpr, and classifies its equations as the primitives of a graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import core

from isometry.graph.primitives import (
    Contract,
    Convolve,
    Elementwise,
    Gather,
    Other,
    Primitive,
    Reduce,
    View,
)

# Calls that the tracer inlines, by tracing their inner jaxpr.
INLINED_PRIMITIVES = frozenset(
    ["jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2"]
)
CUSTOM_DERIVATIVE_PRIMITIVES = frozenset(["custom_jvp_call", "custom_vjp_call"])
# The identity functions that only set a sharding, or mark a value as varying between shards.
SHARDING_PRIMITIVES = frozenset(["sharding_constraint", "reshard", "pvary"])
_ELEMENTWISE_PRIMITIVES = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    imag integer_pow is_finite le lgamma log log1p logistic lt max min mul name ne neg not
    one_minus_square or pow real reduce_precision rem round rsqrt select_n sign sin
    sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
_VIEW_PRIMITIVES = frozenset(
    """broadcast_in_dim concatenate dynamic_slice dynamic_update_slice expand_dims reshape rev
    slice split squeeze stack tile unstack""".split()  # noqa: SIM905
)


def get_inner_jaxpr(equation: Any) -> Any:
    """Return the first jaxpr that `equation` runs, or None. A reduction's combiner is ignored."""
    if equation.primitive.name.startswith(("scatter", "reduce")):
        return None
    return next(core.jaxprs_in_params(equation.params), None)


def has_custom_derivative(equation: Any) -> bool:
    """Return whether `equation`, or any equation nested in it, has its own derivative rule."""
    names = (inner.primitive.name for inner in iterate_equations(equation))
    return not CUSTOM_DERIVATIVE_PRIMITIVES.isdisjoint(names)


def iterate_equations(equation: Any) -> Iterator[Any]:
    """Yield `equation`, and each equation nested in it."""
    yield equation
    for jaxpr in core.jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield from iterate_equations(inner)


def interpret_jaxpr[T](
    jaxpr: Any,
    arguments: Sequence[T],
    convert_literal: Callable[[Any], T],
    evaluate_equation: Callable[[Any, list[T]], Sequence[T]],
) -> list[T]:
    """Return the outputs of `jaxpr`, given `arguments` for its constants and then its inputs.

    `convert_literal` maps a literal to a value, and `evaluate_equation` maps an equation and its
    operands to its results.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

    def read_variables(variables: Sequence[Any]) -> list[T]:
        return [
            convert_literal(variable) if isinstance(variable, core.Literal) else values[variable]
            for variable in variables
        ]

    for equation in jaxpr.eqns:
        results = evaluate_equation(equation, read_variables(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read_variables(jaxpr.outvars)


def is_elementwise(equation: Any) -> bool:
    """Return whether `equation`, with any jaxpr that it calls, acts on each element separately."""
    name = equation.primitive.name
    if name not in INLINED_PRIMITIVES and not name.startswith("custom_"):
        return name in _ELEMENTWISE_PRIMITIVES or name in SHARDING_PRIMITIVES
    jaxpr = get_inner_jaxpr(equation)
    return jaxpr is not None and all(
        is_elementwise(inner) or all(variable.aval.size == 1 for variable in inner.invars)
        for inner in jaxpr.eqns
    )


def classify_equation(equation: Any) -> Primitive:
    """Return the graph primitive that describes `equation`."""
    if is_elementwise(equation):
        return Elementwise()
    parameters = equation.params
    match equation.primitive.name:
        case "transpose":
            return View(permutation=tuple(parameters["permutation"]))
        case "pad":
            return View(padding=tuple(before for before, _, _ in parameters["padding_config"]))
        case name if name in _VIEW_PRIMITIVES:
            return View()
        case "dot_general":
            contracted, batch = (
                tuple(map(tuple, axes)) for axes in parameters["dimension_numbers"]
            )
            return Contract((contracted[0], contracted[1]), (batch[0], batch[1]))
        case "conv_general_dilated":
            return _describe_convolution(parameters)
        case "gather":
            return Gather()
        case name if name.startswith("reduce_"):
            return Reduce(_find_reduced_axes(parameters))
        case _:
            return Other()


def _find_reduced_axes(parameters: dict[str, Any]) -> tuple[int, ...] | None:
    """Return the axes that a reduction with `parameters` reduces or pools, if it declares them."""
    if "window_dimensions" not in parameters:
        return parameters.get("axes")
    names = "window_dimensions", "window_strides", "base_dilation", "padding"
    settings = zip(*(parameters[name] for name in names), strict=True)
    return tuple(axis for axis, setting in enumerate(settings) if setting != (1, 1, 1, (0, 0)))


def _describe_convolution(parameters: dict[str, Any]) -> Convolve:
    is_transposed = max(parameters["lhs_dilation"]) > 1
    return Convolve(
        kernel_axes=tuple(parameters["dimension_numbers"].rhs_spec),
        channel_axis=parameters["dimension_numbers"].out_spec[1],
        groups=parameters["feature_group_count"],
        stride=tuple(parameters["lhs_dilation" if is_transposed else "window_strides"]),
        padding=tuple(0 if is_transposed else before for before, _ in parameters["padding"]),
        dilation=tuple(parameters["rhs_dilation"]),
        transposed=is_transposed,
    )
