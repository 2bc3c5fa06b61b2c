"""Detection of initial values that a model's author chose on purpose, which `init_` keeps.

These are adapters of frozen layers, gate biases, small heads, and zero-initialized layers that
receive a gradient.
"""

import math
from collections.abc import Container, Iterable

import numpy as np
from array_api_compat import array_namespace

from isometry.array_types import Array
from isometry.diagnostics.statistics import PassOptions, collect_statistics, step_zero_parameters
from isometry.graph.adapter import ModelAdapter
from isometry.graph.blocks import (
    ActivationBlock,
    AffineBlock,
    OpaqueBlock,
    SumBlock,
    find_weight_layers,
    iterate_blocks,
)
from isometry.graph.graph import find_parameter_names
from isometry.graph.primitives import Node
from isometry.graph.replay import Replay, choose_precision
from isometry.graph.tree import BlockTree
from isometry.initialization.config import InitConfig
from isometry.initialization.recipes import promote_array
from isometry.initialization.selection import ParameterSelection

# A gate is positive at both of these inputs, which lie in the two tails of any activation.
_TAIL_INPUTS = (-5.0, 5.0)


def keep_preserved_parameters(
    tree: BlockTree, selection: ParameterSelection, config: InitConfig
) -> None:
    """Remove the deliberately initialized parameters of `tree` from `selection`.

    These are adapters, zero layers that receive a gradient, and the small heads and gate biases
    that the thresholds in `config` identify.
    """
    _keep_adapters(tree, selection)
    layers = [layer for layer in tree.get_blocks(AffineBlock) if layer.weight_parameter_names]
    constant_layers = [
        layer for layer in layers if layer.multiplier not in tree.graph.input_dependent_nodes
    ]
    norms = _measure_norms(tree, (layer.multiplier for layer in constant_layers))
    gains = {layer: _compute_gain(layer, norms[layer.multiplier]) for layer in constant_layers}
    for layer in _find_trainable_zero_layers(tree, gains):
        reason = "its layer is zero-initialized and receives a gradient"
        selection.keep_parameters(layer.parameter_names, reason)
    for head in _find_small_heads(tree, gains, config):
        selection.keep_parameters(head.parameter_names, "the model initializes this head small")
    activations = set(tree.get_blocks(ActivationBlock))
    biases = [
        layer.bias.node
        for layer in layers
        if layer.bias and _is_gate_input(layer, tree, activations)
    ]
    moments = Replay(tree.graph).reduce_nodes([(bias, _compute_mean_and_std) for bias in biases])
    for bias, (mean, std) in zip(biases, moments, strict=True):
        if max(config.min_gate_bias, std) < abs(mean) < config.max_gate_bias:
            reason = "it is a bias that sets a gate or a time constant"
            selection.keep_parameters(find_parameter_names([bias]), reason)


def explain_skipped_parameters(
    adapter: ModelAdapter,
    tree: BlockTree,
    selection: ParameterSelection,
    staged_names: Container[str],
) -> dict[str, str]:
    """Return why each parameter of `adapter` that is not in `staged_names` was skipped.

    The reason comes from `selection.kept`, or else from the block of `tree` that uses the
    parameter. Frozen parameters are reported as frozen.
    """
    reasons: dict[str, str] = {}
    for block in tree.blocks:
        reason = "it is not a weight matrix or a scale, and may be a time constant or similar"
        reasons |= dict.fromkeys(block.parameter_names, reason)
    for block in tree.get_blocks(OpaqueBlock):
        reasons |= dict.fromkeys(block.parameter_names, "its layer type is not supported")
    reasons |= selection.kept
    reasons |= dict.fromkeys(adapter.get_frozen_names(), "it is frozen")
    skipped = {
        name: reasons.get(name, "it is not on the path from x to the output")
        for name in adapter.get_parameters()
        if name not in staged_names
    }
    ties = adapter.get_sharing().ties if skipped else {}
    return skipped | {alias: skipped[owner] for alias, owner in ties.items() if owner in skipped}


def _keep_adapters(tree: BlockTree, selection: ParameterSelection) -> None:
    """Mark as kept in `selection` each branch of `tree` parallel to frozen layers, as in LoRA.

    In a model with frozen layers, also keep any branch that starts at zero: they rely on that.
    """
    layers = [block for block in tree.blocks if block.has_weights and block.parameter_names]
    has_frozen_layers = not all(map(selection.is_selected, layers))
    sums = tree.get_blocks(SumBlock)
    multipliers = {
        branch: [inner.multiplier for inner in iterate_blocks(branch) if inner.multiplier]
        for block in sums
        for branch in block.branches
        if has_frozen_layers
    }
    norms = _measure_norms(tree, (node for nodes in multipliers.values() for node in nodes))
    for block in sums:
        for branch in block.branches:
            parallel_layers = [
                layer
                for other_branch in block.branches
                if other_branch is not branch
                for layer in find_weight_layers(other_branch)
            ]
            is_adapter = parallel_layers and not any(map(selection.is_selected, parallel_layers))
            if is_adapter or any(norms[node] == 0 for node in multipliers.get(branch, ())):
                for inner in iterate_blocks(branch):
                    reason = "it is part of an adapter for a frozen layer"
                    selection.keep_parameters(inner.parameter_names, reason)


def _measure_norms(tree: BlockTree, nodes: Iterable[Node]) -> dict[Node, float]:
    """Return the Euclidean norm of each of `nodes` of `tree`, after one transfer to the host."""
    nodes = list(dict.fromkeys(nodes))
    reductions = [(node, tree.graph.backend.compute_squared_norm) for node in nodes]
    squared_norms = Replay(tree.graph).reduce_nodes(reductions)
    return dict(zip(nodes, map(math.sqrt, squared_norms), strict=True))


def _compute_mean_and_std(array: Array) -> tuple[Array, Array]:
    xp = array_namespace(array)
    values = promote_array(array)
    return xp.mean(values), xp.std(values)


def _compute_gain(layer: AffineBlock, weight_norm: float) -> float:
    """Return the RMS of the weight of `layer`, from `weight_norm`, times the root of its fan-in."""
    input_count = layer.shape.fan_in * math.prod(layer.shape.kernel)
    return weight_norm * math.sqrt(input_count / layer.multiplier.size)


def _find_trainable_zero_layers(
    tree: BlockTree, gains: dict[AffineBlock, float]
) -> list[AffineBlock]:
    """Return the layers of `tree` that are zero in `gains` and that early training steps update.

    The modulation layers of adaLN-Zero are an example.
    """
    # The zero magnitude of a parametrized weight is an ordinary scale, which the plan sets.
    zero_layers = [
        layer
        for layer, gain in gains.items()
        if gain == 0
        and len(layer.weight_parameter_names) == tree.count_weight_uses(layer) == 1
        and layer not in tree.dominator_blocks
    ]
    if not zero_layers:
        return []
    replay = Replay(tree.graph, choose_precision(tree.graph))
    initial_stats = collect_statistics(tree, replay, PassOptions())
    mean_squares = step_zero_parameters(tree, initial_stats).mean_squares
    return [layer for layer in zero_layers if 0 < mean_squares.get(layer.multiplier, 0) < math.inf]


def _find_small_heads(
    tree: BlockTree, gains: dict[AffineBlock, float], config: InitConfig
) -> list[AffineBlock]:
    """Return the untied `tree.heads` whose `gains` are nonzero but below both limits in `config`.

    One limit is absolute, and the other is relative to the median gain of the hidden layers.
    """
    hidden_gains = [gain for layer, gain in gains.items() if layer not in tree.heads and gain > 0]
    if not hidden_gains:
        return []
    relative_limit = config.max_small_head_ratio * np.median(hidden_gains)
    max_gain = min(config.max_small_head_gain, relative_limit)
    return [
        head
        for head in tree.heads
        if 0 < gains.get(head, 0.0) < max_gain and tree.count_weight_uses(head) == 1
    ]


def _is_gate_input(layer: AffineBlock, tree: BlockTree, activations: set[ActivationBlock]) -> bool:
    """Return whether `layer` feeds only positive `activations` that no weight layer reads."""
    gates = activations.intersection(tree.consumers[layer])
    if not gates or not gates.issuperset(tree.consumers[layer]):
        return False
    return all(
        (gate.function(np.array(_TAIL_INPUTS))[0] > 0).all()
        and not any(consumer.has_weights for consumer in tree.consumers[gate])
        for gate in gates
    )
