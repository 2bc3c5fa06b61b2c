"""Extraction of a few nodes as a graph of their own, with shorter axes where that changes nothing.

A norm computes the same function for two tokens as for thousands, so it is tested on two. An axis
of the region's input is followed through every node. It keeps its length if a node reduces it,
splits it or slices it, or if nothing is known about how the node treats it.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, cast, runtime_checkable

from array_api_compat import array_namespace

from isometry.array_types import Array
from isometry.graph.graph import Graph, find_ancestors
from isometry.graph.primitives import (
    Call,
    Constant,
    Elementwise,
    Input,
    Node,
    Other,
    Precision,
    Primitive,
    Reduce,
    View,
)
from isometry.graph.strides import StridedMap, compute_view_strides

_SHRUNK_LENGTH = 2  # the shortest length at which a dependence along an axis can show
_MIN_SHRUNK_SIZE = 2**12  # entries: the cost of evaluating a smaller region is Python's overhead

Shape = tuple[int, ...]


class _Position(NamedTuple):
    """The negative `axis` of a node that contains an input axis, with its `stride` in that axis."""

    axis: int
    stride: int


_Positions = dict[int, _Position]  # by the axis of the region's input


class SideOperand(NamedTuple):
    """The node `stub`, which stands for the leading entries of `original` along each axis."""

    stub: Node
    original: Node


class ExtractedRegion(NamedTuple):
    """A `graph` from `graph.start` to its output, whose `sides` need values from the caller.

    The graph refers to no array of the model.
    """

    graph: Graph
    sides: tuple[SideOperand, ...]

    @property
    def has_fused_nodes(self) -> bool:
        """Whether the dependence of some node on its operands is unknown."""
        return any(isinstance(node.primitive, Other) for node in self.graph.nodes)


@dataclass(frozen=True)
class _ReshapeCall:
    """A `Call` that reshapes its operand to `factor_shape`, and broadcasts that to `shape`."""

    factor_shape: Shape
    shape: Shape
    key: Hashable = None

    def __call__(self, operands: Sequence[Array], precision: Precision) -> Array:
        xp = array_namespace(*operands)
        return xp.broadcast_to(operands[0].reshape(self.factor_shape), self.shape)


@dataclass(frozen=True)
class _MissingValue:
    """The `Call` of a node whose value the caller of a replay must supply."""

    key: Hashable = None

    def __call__(self, operands: Sequence[Array], precision: Precision) -> Array:
        raise AssertionError("known_values must include the input and every side operand")


@runtime_checkable
class CompositeCall(Protocol):
    """A `Call` whose values, though not its derivatives, are those of simpler operations."""

    def trace_body(self, operands: Sequence[Node], indices: Iterator[int]) -> list[Node]:
        """Return the call's results as new nodes that read `operands`, numbered by `indices`."""


def inline_calls(graph: Graph, start: Node, end: Node) -> Node:
    """Return a node with the value of `end`, with each `CompositeCall` after `start` inlined.

    The axes can then be followed through those calls. The new nodes are not part of `graph`.
    """
    if start.size <= _MIN_SHRUNK_SIZE:
        return end
    indices = itertools.count(graph.nodes[-1].index + 1)
    while any(map(_is_composite, nodes := _find_path_nodes(start, end))):  # a body may have more
        copies: dict[Node, Node] = {}
        for node in nodes:
            inputs = tuple(copies.get(operand, operand) for operand in node.inputs)
            if _is_composite(node):
                results = cast(CompositeCall, node.call).trace_body(inputs, indices)
                copies[node] = results[node.result_index or 0]
            else:
                copies[node] = replace(node, index=next(indices), inputs=inputs)
        if not _find_path_nodes(start, copies[end]):  # a body returned a constant, or `start`
            break
        end = copies[end]
    return end


def _is_composite(node: Node) -> bool:
    return isinstance(node.primitive, Other) and isinstance(node.call, CompositeCall)


def _find_path_nodes(start: Node, end: Node) -> list[Node]:
    """Return the nodes after `start` that lie on a path from it to `end`, in execution order."""
    path = {start: None}
    for node in find_ancestors([end], {start}):
        if not path.keys().isdisjoint(node.operands):
            path[node] = None
    return list(path)[1:]


def extract_region(graph: Graph, start: Node, end: Node, axes: Collection[int]) -> ExtractedRegion:
    """Return the nodes of `graph` from `start` to `end`, with `axes` of `start` shrunk if possible.

    A fused operation is assumed to treat the entries along `axes` independently. The caller must
    test that, if the result `has_fused_nodes`.
    """
    nodes = _find_path_nodes(start, end)
    shrunk_axes = {axis for axis in axes if start.shape[axis] > _SHRUNK_LENGTH}
    if start.size <= _MIN_SHRUNK_SIZE:
        shrunk_axes.clear()
    while True:
        tracker = _AxisTracker(start, nodes, shrunk_axes)
        if not tracker.fixed_axes:
            return _copy_nodes(graph, start, nodes, tracker)
        shrunk_axes -= tracker.fixed_axes


class _AxisTracker:
    """The positions of `axes` of `start` in each of `nodes`.

    Attributes:
        fixed_axes: The members of `axes` that must keep their length.
    """

    def __init__(self, start: Node, nodes: list[Node], axes: Collection[int]) -> None:
        self.fixed_axes: set[int] = set()
        self._lengths = start.shape
        self._positions = {start: {axis: _Position(axis - len(start.shape), 1) for axis in axes}}
        for node in nodes:
            operands = [operand for operand in node.operands if operand in self._positions]
            operand_axes = {axis for operand in operands for axis in self._positions[operand]}
            positions = self._follow_axes(node, operands) if operand_axes else {}
            self.fixed_axes |= operand_axes - positions.keys()
            self._positions[node] = positions

    def compute_shape(self, node: Node) -> Shape:
        """Return the shape of `node` after the axes are shrunk."""
        shape = list(node.shape)
        for axis, position in self._positions[node].items():
            shape[position.axis] = shape[position.axis] // self._lengths[axis] * _SHRUNK_LENGTH
        return tuple(shape)

    def _follow_axes(self, node: Node, operands: list[Node]) -> _Positions:
        """Return the positions in `node` of those axes of `operands` that it leaves independent."""
        source = operands[0]
        positions = self._positions[source]
        match node.primitive:
            case Elementwise():
                return self._align_axes(operands)
            case View(permutation=tuple(permutation)):
                rank = len(permutation)
                return {
                    axis: _Position(permutation.index(position.axis + rank) - rank, position.stride)
                    for axis, position in positions.items()
                }
            case View() if (factor_shape := _find_factor_shape(node)) is not None:
                return self._reshape_axes(source, factor_shape)
            case Reduce(axes=tuple(reduced_axes)) if len(node.operands) == 1:
                return _drop_axes(positions, reduced_axes, len(source.shape), len(node.shape))
            case Other(accepts_any_shape=True) if all(o.shape == node.shape for o in operands):
                sides = [operand for operand in node.operands if operand not in operands]
                return _exclude_ambiguous_axes(self._align_axes(operands), node, sides)
            case _:
                return {}

    def _align_axes(self, operands: list[Node]) -> _Positions:
        """Return the positions on which all `operands` agree, after broadcasting."""
        positions: _Positions = {}
        for operand in operands:
            positions |= self._positions[operand]

        def is_consistent(axis: int, operand: Node) -> bool:
            position = positions[axis]
            own_position = self._positions[operand].get(axis)
            is_broadcast = -position.axis > len(operand.shape) or operand.shape[position.axis] == 1
            return own_position == position or (own_position is None and is_broadcast)

        return {
            axis: position
            for axis, position in positions.items()
            if all(is_consistent(axis, operand) for operand in operands)
        }

    def _reshape_axes(self, source: Node, shape: Shape) -> _Positions:
        """Return the positions of the axes of `source` that a reshape to `shape` does not split."""
        source_axes = StridedMap.from_shape(source.shape).axes
        target_axes = StridedMap.from_shape(shape).axes
        positions = {}
        for axis, position in self._positions[source].items():
            stride = source_axes[position.axis].stride * position.stride
            extent = stride * self._lengths[axis]
            for index, target in enumerate(target_axes, -len(shape)):
                if stride % target.stride == 0 and target.stride * target.length % extent == 0:
                    positions[axis] = _Position(index, stride // target.stride)
        return positions


def _find_factor_shape(view: Node) -> Shape | None:
    """Return the shape from which `view` broadcasts its reshaped input, or None if it does more."""
    index_map = compute_view_strides(view)
    if index_map is None or index_map.offset:
        return None
    own_axes = tuple(axis for axis in index_map.axes if axis.stride)
    if StridedMap(0, own_axes).merge_axes() != StridedMap.from_shape([view.inputs[0].size]):
        return None
    return tuple(length if stride else 1 for length, stride in index_map.axes)


def _drop_axes(
    positions: _Positions, reduced_axes: Sequence[int], source_rank: int, rank: int
) -> _Positions:
    """Return the `positions` that a reduction from `source_rank` to `rank` axes leaves intact."""
    reduced = [axis - source_rank for axis in reduced_axes]
    removed = reduced if rank < source_rank else []
    return {
        axis: _Position(position.axis + sum(i > position.axis for i in removed), position.stride)
        for axis, position in positions.items()
        if position.axis not in reduced
    }


def _exclude_ambiguous_axes(positions: _Positions, node: Node, sides: list[Node]) -> _Positions:
    """Return the `positions` in the fused `node` for which its `sides` can be shrunk to match.

    A kernel may trust its indices and the lengths of its vectors, so these must stay consistent.
    """
    if not all(side.is_real and len(side.shape) <= 1 for side in sides):
        return {}
    lengths = {side.size for side in sides if node.shape.count(side.size) > 1}
    return {
        axis: position
        for axis, position in positions.items()
        if node.shape[position.axis] not in lengths
    }


def _compute_side_shape(side: Node, consumer: Node, consumer_shape: Shape) -> Shape:
    """Return the shape of the operand `side` if its `consumer` has `consumer_shape`."""
    if isinstance(consumer.primitive, Elementwise):
        aligned_shape = consumer_shape[len(consumer_shape) - len(side.shape) :]
        return tuple(map(min, side.shape, aligned_shape, strict=True))
    if len(side.shape) == 1 and side.size in consumer.shape:
        return (consumer_shape[consumer.shape.index(side.size)],)
    return side.shape


def _copy_nodes(
    graph: Graph, start: Node, nodes: list[Node], tracker: _AxisTracker
) -> ExtractedRegion:
    copies: dict[Node | tuple[Node, Shape], Node] = {}
    sides: list[SideOperand] = []

    def create_stub(node: Node, primitive: Primitive, shape: Shape) -> Node:
        size = math.prod(shape)
        call = _MissingValue()
        return Node(len(copies), primitive, (), shape, size, node.dtype_info, "", "operand", call)

    def copy_operand(operand: Node, consumer: Node) -> Node:
        if operand in copies:
            return copies[operand]
        shape = _compute_side_shape(operand, consumer, tracker.compute_shape(consumer))
        if (operand, shape) not in copies:
            stub = copies[operand, shape] = create_stub(operand, Constant(), shape)
            sides.append(SideOperand(stub, operand))
        return copies[operand, shape]

    entry = copies[start] = create_stub(start, Input(), tracker.compute_shape(start))
    for node in nodes:
        inputs = tuple(copy_operand(operand, node) for operand in node.operands)
        shape = tracker.compute_shape(node)
        call: Call = node.call
        result_index = node.result_index
        is_reshape = isinstance(node.primitive, View) and node.primitive.permutation is None
        if is_reshape and shape != node.shape and (factors := _find_factor_shape(node)):
            call = _ReshapeCall(tuple(map(min, factors, shape, strict=True)), shape)
            result_index = None
        copies[node] = replace(
            node,
            index=len(copies),
            inputs=inputs,
            shape=shape,
            size=math.prod(shape),
            call=call,
            result_index=result_index,
        )
    end = copies[nodes[-1]] if nodes else entry
    return ExtractedRegion(Graph(graph.backend, [end], entry=entry), tuple(sides))
