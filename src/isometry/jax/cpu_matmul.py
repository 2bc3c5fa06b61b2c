"""A rewrite of the products of a few rows with a large matrix, for XLA's CPU compiler.

XLA repacks the right operand of a product, which takes longer than the arithmetic if that operand
is a transposed weight and there are few rows. It also fuses a matrix-vector product into a slow
loop. The rewrite puts such a weight on the left, and fences the product against both changes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax

from isometry.jax.primitives import INLINED_PRIMITIVES, get_inner_jaxpr, interpret_jaxpr

_MAX_ROW_COUNT = 32
_MIN_MATRIX_ENTRIES = 2**18  # a smaller matrix is repacked within the cache


class _Value(NamedTuple):
    """An `array`, with the matrix that it is the transpose of, if there is one."""

    array: Any
    transposed_source: Any = None


def call_with_fast_products[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)` with its products rewritten. Call it within a trace."""
    # JAX caches a trace by the identity of the function, so a new object is traced.
    jaxpr, result_types = jax.make_jaxpr(partial(function), return_shape=True)(*arguments)
    results = _evaluate_jaxpr(jaxpr, list(map(_Value, jax.tree.leaves(arguments))))
    return jax.tree.unflatten(jax.tree.structure(result_types), [value.array for value in results])


def _evaluate_jaxpr(jaxpr: Any, operands: list[_Value]) -> list[_Value]:
    arguments = [*map(_Value, jaxpr.consts), *operands]
    return interpret_jaxpr(
        jaxpr, arguments, lambda literal: _Value(literal.val), _evaluate_equation
    )


def _evaluate_equation(equation: Any, operands: list[_Value]) -> list[_Value]:
    primitive = equation.primitive
    if primitive.name in INLINED_PRIMITIVES:
        return _evaluate_jaxpr(get_inner_jaxpr(equation), operands)
    if primitive.name == "dot_general" and _is_thin_product(equation):
        return [_Value(_multiply_rows(equation, *operands))]
    arrays = [operand.array for operand in operands]
    with equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    if primitive.name == "transpose" and equation.params["permutation"] == (1, 0):
        return [_Value(results, arrays[0])]
    return list(map(_Value, results if primitive.multiple_results else [results]))


def _is_thin_product(equation: Any) -> bool:
    """Return whether `equation` multiplies a few rows, along their last axis, by a large matrix."""
    rows, matrix = (variable.aval for variable in equation.invars)
    (row_axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    return (
        matrix.ndim == 2
        and matrix.size >= _MIN_MATRIX_ENTRIES
        and tuple(row_axes) == (rows.ndim - 1,)
        and not batch_axes
        and rows.size <= _MAX_ROW_COUNT * rows.shape[-1]
        and rows.dtype == matrix.dtype == equation.outvars[0].aval.dtype
    )


def _multiply_rows(equation: Any, rows: _Value, matrix: _Value) -> jax.Array:
    (_, [axis]), _ = equation.params["dimension_numbers"]
    weight = matrix.array
    if matrix.transposed_source is not None:
        weight, axis = matrix.transposed_source, 1 - axis
    fence = jax.lax.optimization_barrier
    flat_rows = rows.array.reshape(-1, rows.array.shape[-1])
    if axis == 0:
        product = fence(fence(flat_rows) @ weight)
    else:
        product = fence(weight @ fence(flat_rows.T)).T
    return product.reshape(equation.outvars[0].aval.shape)
