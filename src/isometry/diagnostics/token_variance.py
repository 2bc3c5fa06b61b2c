"""The variance of the signal across tokens, which falls with depth under rank collapse."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from isometry.array_types import Array
from isometry.graph.attention_rows import create_calls_without_dropout
from isometry.graph.backend import Backend
from isometry.graph.blocks import AttentionBlock, find_blocks
from isometry.graph.graph import Graph
from isometry.graph.primitives import Node
from isometry.graph.replay import Replay
from isometry.graph.tree import BlockTree, LayerGroup


def compute_token_variance_fraction(backend: Backend, value: Array, axis: int) -> Array:
    """Return the variance of `value` along the token `axis`, over its mean square."""
    xp = backend.xp
    value = backend.detach(value)
    total = backend.compute_squared_norm(value)
    variance = backend.compute_squared_norm(value - xp.mean(value, axis=axis, keepdims=True))
    return variance / xp.where(total > 0, total, 1.0)


def has_dropout(graph: Graph) -> bool:
    """Return whether `graph` has a random mask, or a fused attention that samples its own."""
    calls = create_calls_without_dropout(graph)
    return bool(graph.random_nodes) or any(call is not node.call for node, call in calls.items())


def find_token_axes(tree: BlockTree) -> dict[Node, int]:
    """Return the token axis of the signal before and after the attention layers of `tree`."""
    axes: dict[Node, int] = {}
    for groups in tree.layer_groups:
        attention_groups = [group for group in groups if find_blocks(group.blocks, AttentionBlock)]
        axes |= _find_boundary_axes(attention_groups) if attention_groups else {}
    return axes


def measure_without_dropout(replay: Replay, groups: Sequence[LayerGroup]) -> dict[Node, float]:
    """Return the token variance fraction before the attention `groups` and after each.

    This runs a forward pass of `replay` in which each dropout mask is replaced by its mean.
    """
    backend = replay.backend
    replay = replace(replay, calls=create_calls_without_dropout(replay.graph))
    axes = _find_boundary_axes(groups)
    with backend.use_precision(replay.precision):
        program = partial(_compute_fractions, replay, groups[-1].end, axes)
        fractions = backend.to_host(backend.run_program(program))
    return {node: float(fractions[node.index]) for node in axes}


def _compute_fractions(replay: Replay, end: Node, axes: dict[Node, int]) -> dict[int, Array]:
    backend = replay.backend
    xp = backend.xp
    masks = set(replay.graph.random_nodes)
    fractions = {}

    def record_fraction(node: Node, value: Array) -> Array:
        if node in masks:
            mean = xp.mean(value if node.is_continuous else xp.astype(value, xp.float32))
            return xp.broadcast_to(replay.to_array(mean, node), node.shape)
        if node in axes:
            fractions[node.index] = compute_token_variance_fraction(backend, value, axes[node])
        return value

    replay.evaluate([end], hook=record_fraction)
    return fractions


def _find_boundary_axes(groups: Sequence[LayerGroup]) -> dict[Node, int]:
    """Return the token axis before the attention `groups` and after each, where it has one."""
    axes = {group.end: _find_token_axis(group) for group in groups}
    axes[groups[0].start] = _find_token_axis(groups[0])
    return {
        node: axis
        for node, axis in axes.items()
        if axis is not None and node.shape == groups[0].end.shape
    }


def _find_token_axis(group: LayerGroup) -> int | None:
    """Return the axis, 1 or 0, of the output of `group` whose length is the number of queries."""
    query_count = find_blocks(group.blocks, AttentionBlock)[0].weights_shape[-2:][0]
    shape = group.end.shape
    return next((axis for axis in (1, 0) if shape[axis : axis + 1] == (query_count,)), None)
