"""Rewrites the body of a `shard_map` as the same computation on whole arrays.

The body sees one shard of each array. It is interpreted on whole arrays instead, with a record of
which mesh axes split each dimension, and of the axes along which the shards are terms of a sum. A
collective then only changes that record. This covers data, fully sharded and tensor parallelism.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from isometry.jax.backend import JaxBackend
from isometry.jax.primitives import (
    CUSTOM_DERIVATIVE_PRIMITIVES,
    INLINED_PRIMITIVES,
    SHARDING_PRIMITIVES,
    get_inner_jaxpr,
    interpret_jaxpr,
    is_elementwise,
)
from isometry.jax.replay import JaxCall, get_literal_value

MeshAxes = tuple[str, ...]
Layout = tuple[MeshAxes, ...]  # for each dimension, the mesh axes that split it, major first


class ShardDependentError(Exception):
    """An error that signals a `shard_map` body with no known equivalent on whole arrays."""


@dataclass(frozen=True)
class _GlobalArray:
    """The whole `array` of which each device has a part.

    Attributes:
        array: The whole array.
        layout: The mesh axes that split each dimension.
        summed_axes: The mesh axes along which the devices hold terms that add up to `array`.
        broadcast: The array and the dimensions that `array` is a broadcast of, if any. Its other
            dimensions are constant, so they fit any layout.
    """

    array: Any
    layout: Layout
    summed_axes: frozenset[str] = frozenset()
    broadcast: tuple[Any, tuple[int, ...]] | None = None


def create_global_jaxpr(equation: Any, backend: JaxBackend) -> Any:
    """Return a jaxpr without collectives that computes the `shard_map` `equation` on `backend`.

    Raises:
        ShardDependentError: If the body depends on how the arrays are split, or has an operation
            with no rule here.
    """
    parameters = equation.params
    interpreter = _GlobalInterpreter(backend, dict(parameters["mesh"].shape))

    def run_body(*arrays: Any) -> list[Any]:
        operands = [
            _GlobalArray(array, _to_layout(spec, array.ndim))
            for array, spec in zip(arrays, parameters["in_specs"], strict=True)
        ]
        results = interpreter.run_jaxpr(get_inner_jaxpr(equation), operands)
        return [
            interpreter.convert_layout(result, _to_layout(spec, result.array.ndim), "its output")
            for result, spec in zip(results, parameters["out_specs"], strict=True)
        ]

    types = (jax.ShapeDtypeStruct(item.aval.shape, item.aval.dtype) for item in equation.invars)
    with backend.use_precision(None):
        return jax.make_jaxpr(run_body)(*types)


@dataclass(frozen=True)
class _GlobalInterpreter:
    """An interpreter of per-shard equations, for a mesh whose axes have `axis_sizes`.

    A derivative rule can call its own function, so a backward pass inlines custom derivatives.
    """

    backend: JaxBackend
    axis_sizes: dict[str, int]
    is_backward: bool = False

    def run_jaxpr(self, jaxpr: Any, operands: Sequence[_GlobalArray]) -> list[_GlobalArray]:
        """Return the results of `jaxpr` on `operands`."""

        def convert_literal(literal: Any) -> _GlobalArray:
            return _GlobalArray(get_literal_value(literal), ())

        def run_in_scope(equation: Any, operands: list[_GlobalArray]) -> list[_GlobalArray]:
            scopes = source_info_util.current_name_stack() + equation.source_info.name_stack
            with source_info_util.set_name_stack(scopes):  # they hold the module paths
                results = self._run_equation(equation, operands)
            for result in results:
                axes = [*sum(result.layout, ()), *result.summed_axes]
                _require(len(axes) == len(set(axes)), equation.primitive.name)
            return results

        constants = [_GlobalArray(value, ((),) * value.ndim) for value in jaxpr.consts]
        return interpret_jaxpr(jaxpr, [*constants, *operands], convert_literal, run_in_scope)

    def convert_layout(self, value: _GlobalArray, layout: Layout, operation: str) -> Any:
        """Return the whole array of `value` for `operation`, which reads it with `layout`."""
        _require(not value.summed_axes, operation)
        changed = {index for index, axes in enumerate(layout) if axes != value.layout[index]}
        if not changed:
            return value.array
        base, dimensions = value.broadcast or (value.array, range(len(layout)))
        varying = {
            index for index, length in zip(dimensions, base.shape, strict=True) if length > 1
        }
        _require(not any(index in varying or value.layout[index] for index in changed), operation)
        shape = [
            length * self._count_shards(layout[index]) if index in changed else length
            for index, length in enumerate(value.array.shape)
        ]
        return jax.lax.broadcast_in_dim(base, shape, tuple(dimensions))

    def _run_equation(self, equation: Any, operands: list[_GlobalArray]) -> list[_GlobalArray]:
        name = equation.primitive.name
        if name in INLINED_PRIMITIVES or (
            self.is_backward and name in CUSTOM_DERIVATIVE_PRIMITIVES
        ):
            return self.run_jaxpr(get_inner_jaxpr(equation), operands)
        if name in SHARDING_PRIMITIVES:
            return operands
        if name in CUSTOM_DERIVATIVE_PRIMITIVES:
            return self._run_custom_derivative(equation, operands)
        if is_elementwise(equation):
            return self._run_elementwise(equation, operands)
        match name:
            case "psum" | "psum_invariant" | "reduce_scatter":
                return [self._run_sum(equation, operand) for operand in operands]
            case "all_gather" | "all_gather_invariant":
                return [_run_all_gather(equation, *operands)]
            case "broadcast_in_dim":
                return [self._run_broadcast(equation, *operands)]
            case "scan":
                return self._run_scan(equation, operands)
        _require(get_inner_jaxpr(equation) is None and not equation.effects, name)
        _require("axis_name" not in equation.params and name not in ("pmax", "pmin"), name)
        summed_axes = frozenset().union(*(operand.summed_axes for operand in operands))
        _require(not summed_axes or name in ("reshape", "transpose", "reduce_sum"), name)
        layouts = [operand.layout for operand in operands]
        layout = None
        new_summed_axes: MeshAxes = ()
        if any(map(any, layouts)):  # otherwise each device computes the same values
            layout, new_summed_axes = _infer_layout(equation, layouts)
            equation = self._scale_shape_parameters(equation, layouts[0], layout)
        _require(summed_axes.isdisjoint(new_summed_axes), name)
        return [
            _GlobalArray(array, layout or ((),) * array.ndim, summed_axes.union(new_summed_axes))
            for array in self._bind_equation(equation, [operand.array for operand in operands])
        ]

    def _run_elementwise(self, equation: Any, operands: list[_GlobalArray]) -> list[_GlobalArray]:
        name = equation.primitive.name
        local_shape = equation.outvars[0].aval.shape
        layouts = [operand.layout for operand in operands if operand.layout]
        layout = tuple(map(max, zip(*layouts, strict=True)))
        sums = [operand.summed_axes for operand in operands]
        summed_axes = frozenset().union(*sums)
        is_linear = (
            (name in ("add", "add_any", "sub", "neg", "name") and len(set(sums)) == 1)
            or (name == "mul" and not all(sums))
            or (name == "div" and not sums[1])
            or (name == "convert_element_type" and equation.params["new_dtype"].kind in "fV")
        )
        _require(is_linear or not summed_axes, name)
        arrays = []
        for operand, variable in zip(operands, equation.invars, strict=True):
            lengths = zip(operand.layout, variable.aval.shape, local_shape, strict=False)
            _require(all(old == new for axes, old, new in lengths if axes), name)
            # A replicated dimension of length 1 is broadcast by the operation itself.
            operand_layout = tuple(
                own_axes if length == 1 and not own_axes else axes
                for length, own_axes, axes in zip(
                    operand.array.shape, operand.layout, layout, strict=False
                )
            )
            term = replace(operand, summed_axes=frozenset())
            arrays.append(self.convert_layout(term, operand_layout, name))
        shape = self._scale_shape(local_shape, layout)
        if name in ("select_n", "clamp"):  # they do not broadcast
            arrays = [jnp.broadcast_to(array, shape) if array.ndim else array for array in arrays]
        results = self._bind_equation(equation, arrays)
        for array in results:
            _require(array.shape == shape, name)
        return [_GlobalArray(array, layout, summed_axes) for array in results]

    def _run_custom_derivative(
        self, equation: Any, operands: list[_GlobalArray]
    ) -> list[_GlobalArray]:
        """Return the results of a `custom_vjp` function that runs both passes on whole arrays."""
        name = get_inner_jaxpr(equation).debug_info.func_name
        backward_jaxpr = JaxCall(self.backend, equation).backward_jaxpr
        _require(backward_jaxpr and not any(item.summed_axes for item in operands), name)
        layouts = [operand.layout for operand in operands]
        result_layouts: list[Layout] = []

        def run_forward(*arrays: Any) -> list[Any]:
            variables = list(map(_GlobalArray, arrays, layouts, strict=True))
            results = self.run_jaxpr(get_inner_jaxpr(equation), variables)
            result_layouts[:] = [result.layout for result in results]
            return [self.convert_layout(result, result.layout, name) for result in results]

        def run_backward(arrays: Any, cotangents: list[Any]) -> tuple[Any, ...]:
            all_layouts = layouts + result_layouts
            variables = list(map(_GlobalArray, [*arrays, *cotangents], all_layouts, strict=True))
            gradients = replace(self, is_backward=True).run_jaxpr(backward_jaxpr, variables)
            return tuple(
                self.convert_layout(gradient, layout, name)
                if jnp.issubdtype(array.dtype, jnp.inexact)
                else None
                for array, gradient, layout in zip(arrays, gradients, layouts, strict=True)
            )

        function = jax.custom_vjp(run_forward)
        function.defvjp(lambda *arrays: (run_forward(*arrays), arrays), run_backward)
        arrays = [operand.array for operand in operands]
        results = function(*arrays)
        jax.eval_shape(run_backward, arrays, results)  # so that any error is raised now
        return list(map(_GlobalArray, results, result_layouts, strict=True))

    def _run_sum(self, equation: Any, operand: _GlobalArray) -> _GlobalArray:
        parameters = equation.params
        axes = tuple(parameters.get("axes") or parameters["axis_name"])
        is_plain = not parameters.get("axis_index_groups") and parameters.get("tiled", True)
        is_split = not set(axes).isdisjoint(sum(operand.layout, ()))
        _require(is_plain and not is_split, equation.primitive.name)
        copy_count = self._count_shards([axis for axis in axes if axis not in operand.summed_axes])
        array = operand.array if copy_count == 1 else operand.array * copy_count
        layout = list(operand.layout)
        if "scatter_dimension" in parameters:
            layout[parameters["scatter_dimension"]] += axes
        return _GlobalArray(array, tuple(layout), operand.summed_axes.difference(axes))

    def _run_broadcast(self, equation: Any, operand: _GlobalArray) -> _GlobalArray:
        local_shape = equation.params["shape"]
        dimensions = tuple(equation.params["broadcast_dimensions"])
        layout: list[MeshAxes] = [()] * len(local_shape)
        lengths = equation.invars[0].aval.shape
        for dimension, length, axes in zip(dimensions, lengths, operand.layout, strict=True):
            _require(not axes or length == local_shape[dimension], equation.primitive.name)
            layout[dimension] = axes
        base = operand.array
        if operand.broadcast is not None:
            base = operand.broadcast[0]
            dimensions = tuple(dimensions[index] for index in operand.broadcast[1])
        array = jax.lax.broadcast_in_dim(base, self._scale_shape(local_shape, layout), dimensions)
        return _GlobalArray(array, tuple(layout), operand.summed_axes, (base, dimensions))

    def _run_scan(self, equation: Any, operands: list[_GlobalArray]) -> list[_GlobalArray]:
        parameters = equation.params
        constant_count, carry_count = map(len, parameters["ft_in"].unpack()[:2])
        constants = operands[:constant_count]
        carry = operands[constant_count : constant_count + carry_count]
        scanned = operands[constant_count + carry_count :]
        _require(not any(item.summed_axes for item in (*carry, *scanned)), "scan")
        _require(not any(item.layout[0] for item in scanned), "scan")
        output_layouts: list[Layout] = []

        def run_iteration(arrays: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            layouts = [item.layout for item in carry] + [item.layout[1:] for item in scanned]
            variables = map(_GlobalArray, [*arrays, *slices], layouts, strict=True)
            results = self.run_jaxpr(get_inner_jaxpr(equation), [*constants, *variables])
            output_layouts[:] = [result.layout for result in results[carry_count:]]
            arrays = [
                self.convert_layout(result, layout, "scan")
                for result, layout in zip(
                    results, [*layouts[:carry_count], *output_layouts], strict=True
                )
            ]
            return arrays[:carry_count], arrays[carry_count:]

        initial, sequences = ([item.array for item in items] for items in (carry, scanned))
        final, stacks = jax.lax.scan(
            run_iteration, initial, sequences, parameters["length"], parameters["reverse"]
        )
        layouts = [item.layout for item in carry] + [((), *layout) for layout in output_layouts]
        return list(map(_GlobalArray, [*final, *stacks], layouts, strict=True))

    def _scale_shape_parameters(self, equation: Any, first: Layout, result: Layout) -> Any:
        """Return `equation` for a `first` operand and a `result` that are whole arrays."""
        layouts = {"new_sizes": result, "limit_indices": first, "slice_sizes": first}
        parameters = {
            name: self._scale_shape(value, layouts[name]) if name in layouts else value
            for name, value in equation.params.items()
        }
        return equation.replace(params=parameters)

    def _bind_equation(self, equation: Any, arrays: list[Any]) -> list[Any]:
        results = JaxCall(self.backend, equation)(arrays, None)
        return results if len(equation.outvars) > 1 else [results]

    def _scale_shape(self, shape: Sequence[int], layout: Sequence[MeshAxes]) -> tuple[int, ...]:
        pairs = zip(shape, layout, strict=True)
        return tuple(length * self._count_shards(axes) for length, axes in pairs)

    def _count_shards(self, axes: Sequence[str]) -> int:
        return math.prod(self.axis_sizes[axis] for axis in axes)


def _require(condition: object, operation: str) -> None:
    if not condition:
        raise ShardDependentError(operation)


def _to_layout(spec: Any, rank: int) -> Layout:
    entries = [*spec, *[None] * (rank - len(spec))]
    return tuple((entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries)


def _run_all_gather(equation: Any, operand: _GlobalArray) -> _GlobalArray:
    parameters = equation.params
    dimension = parameters["all_gather_dimension"]
    axes = tuple(parameters["axis_name"])
    layout = list(operand.layout)
    is_plain = parameters["tiled"] and not parameters.get("axis_index_groups")
    _require(is_plain and layout[dimension][-len(axes) :] == axes, equation.primitive.name)
    layout[dimension] = layout[dimension][: -len(axes)]
    return _GlobalArray(operand.array, tuple(layout), operand.summed_axes)


def _infer_layout(equation: Any, layouts: list[Layout]) -> tuple[Layout, MeshAxes]:
    """Return the layout of the result of `equation`, and the mesh axes that it is a sum over.

    `layouts` are those of the operands.
    """
    name = equation.primitive.name
    parameters = equation.params
    first = layouts[0]
    match name:
        case "dot_general":
            return _infer_contraction_layout(parameters["dimension_numbers"], *layouts)
        case "conv_general_dilated":
            return _infer_convolution_layout(parameters, *layouts)
        case "gather":
            return _infer_gather_layout(equation, *layouts), ()
        case "reshape":
            return _infer_reshape_layout(equation, first), ()
        case "transpose":
            return tuple(first[index] for index in parameters["permutation"]), ()
        case "reduce_sum" | "reduce_max" | "reduce_min" | "reduce_and" | "reduce_or" | "squeeze":
            removed = parameters["dimensions" if name == "squeeze" else "axes"]
            summed_axes = sum((first[index] for index in removed), ())
            _require(name == "reduce_sum" or not summed_axes, name)
            return _remove_dimensions(first, removed), summed_axes
    mixed_dimensions = _find_mixed_dimensions(equation)
    _require(not any(first[index] for index in mixed_dimensions), name)
    _require(all(layout == first for layout in layouts if layout), name)
    return first, ()


def _find_mixed_dimensions(equation: Any) -> Sequence[int]:
    """Return the dimensions along which the rank-preserving `equation` moves or mixes entries."""
    name = equation.primitive.name
    parameters = equation.params
    match name:
        case "split" | "cumsum":
            return [parameters["axis"]]
        case "concatenate":
            return [parameters["dimension"]]
        case "rev":
            return list(parameters["dimensions"])
        case "slice":
            shapes = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
            steps = parameters["strides"] or [1] * len(shapes[0])
            is_mixed = [
                old != new or step > 1 for old, new, step in zip(*shapes, steps, strict=True)
            ]
        case "pad":
            is_mixed = list(map(any, parameters["padding_config"]))
        case "reduce_window_sum" | "reduce_window_max" | "reduce_window_min":
            keys = "window_dimensions", "window_strides", "base_dilation", "padding"
            is_mixed = [
                max(sizes) > 1 or any(padding)
                for *sizes, padding in zip(*(parameters[key] for key in keys), strict=True)
            ]
        case _:
            raise ShardDependentError(name)
    return [index for index, flag in enumerate(is_mixed) if flag]


def _remove_dimensions(layout: Layout, dimensions: Sequence[int]) -> Layout:
    return tuple(axes for index, axes in enumerate(layout) if index not in dimensions)


def _infer_contraction_layout(numbers: Any, left: Layout, right: Layout) -> tuple[Layout, MeshAxes]:
    (left_summed, right_summed), (left_batch, right_batch) = numbers
    left_bound = [*left_batch, *left_summed]
    right_bound = [*right_batch, *right_summed]
    pairs = zip(left_bound, right_bound, strict=True)
    _require(all(left[first] == right[second] for first, second in pairs), "dot_general")
    free = _remove_dimensions(left, left_bound) + _remove_dimensions(right, right_bound)
    batch = tuple(left[index] for index in left_batch)
    return batch + free, sum((left[index] for index in left_summed), ())


def _infer_convolution_layout(
    parameters: dict[str, Any], data: Layout, kernel: Layout
) -> tuple[Layout, MeshAxes]:
    numbers = parameters["dimension_numbers"]
    batch_axes, input_axes, *spatial = (data[index] for index in numbers.lhs_spec)
    output_axes, kernel_input_axes, *taps = (kernel[index] for index in numbers.rhs_spec)
    splits_groups = parameters["feature_group_count"] > 1 and (input_axes or output_axes)
    is_local = not any(spatial + taps) and parameters["batch_group_count"] == 1
    _require(is_local and input_axes == kernel_input_axes and not splits_groups, "a convolution")
    split = {numbers.out_spec[0]: batch_axes, numbers.out_spec[1]: output_axes}
    return tuple(split.get(index, ()) for index in range(len(data))), input_axes


def _infer_gather_layout(equation: Any, table: Layout, indices: Layout) -> Layout:
    numbers = equation.params["dimension_numbers"]
    _require(not numbers.operand_batching_dims and not indices[-1], "gather")
    sizes = zip(equation.params["slice_sizes"], equation.invars[0].aval.shape, strict=True)
    selected = [index for index, (size, length) in enumerate(sizes) if size < length]
    selected += [*numbers.start_index_map, *numbers.collapsed_slice_dims]
    _require(not any(table[index] for index in selected), "gather")
    offset_axes = iter(_remove_dimensions(table, numbers.collapsed_slice_dims))
    batch_axes = iter(indices)
    rank = equation.outvars[0].aval.ndim
    return tuple(
        next(offset_axes if index in numbers.offset_dims else batch_axes) for index in range(rank)
    )


def _infer_reshape_layout(equation: Any, layout: Layout) -> Layout:
    """Return `layout` after a reshape. A split dimension must start one of the new dimensions."""
    _require(equation.params["dimensions"] is None, "reshape")
    old_shape = equation.invars[0].aval.shape
    new_shape = equation.outvars[0].aval.shape
    new_layout: list[MeshAxes] = [()] * len(new_shape)
    start = 0
    for old_index, axes in enumerate(layout):
        if axes:
            leading_size = math.prod(old_shape[:old_index])
            candidates = [
                index
                for index in range(start, len(new_shape))
                if math.prod(new_shape[:index]) == leading_size
            ]
            _require(candidates, "reshape")
            new_index = candidates[0 if old_shape[old_index] == 1 else -1]
            new_layout[new_index] = axes
            start = new_index + 1
    return tuple(new_layout)
