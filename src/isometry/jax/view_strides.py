"""The strides of the views that the equations of a jaxpr compute."""

from typing import Any

from isometry.graph.primitives import Node
from isometry.graph.strides import StridedAxis, StridedMap


def compute_equation_strides(equation: Any, node: Node) -> StridedMap | None:
    """Return the map from `node`, a result of `equation`, to its input, if that is strided."""
    parameters = equation.params
    source = StridedMap.from_shape(node.inputs[0].shape)
    result_index = node.result_index or 0
    match equation.primitive.name:
        case "reshape" | "squeeze" | "expand_dims":
            is_transposed = equation.primitive.name == "reshape" and parameters["dimensions"]
            return None if is_transposed else StridedMap.from_shape(node.shape)
        case "broadcast_in_dim":
            strides = {
                axis: stride if length > 1 else 0
                for axis, (length, stride) in zip(
                    parameters["broadcast_dimensions"], source.axes, strict=True
                )
            }
            axes = (
                StridedAxis(length, strides.get(axis, 0)) for axis, length in enumerate(node.shape)
            )
            return StridedMap(0, tuple(axes))
        case "slice":
            steps = parameters["strides"] or [1] * len(node.shape)
            bounds = parameters["start_indices"], parameters["limit_indices"]
            selections = map(slice, *bounds, steps, strict=True)
            for axis, selection in enumerate(selections):
                source = source.slice_axis(axis, selection)
            return source
        case "split":
            start = int(sum(parameters["sizes"][:result_index]))
            axis = parameters["axis"]
            return source.slice_axis(axis, slice(start, start + node.shape[axis]))
        case "unstack":
            return source.select_index(parameters["axis"], result_index)
        case _:
            return None
