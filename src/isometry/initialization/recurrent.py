"""The initialization rule for recurrent layers: fused cells, and explicit loops of dense layers.

An unrolled plain cell is a deep network, so it gets a critical point for the sequence length. A
gated cell gets orthogonal weights, and gate biases that give some units a long memory (Tallec and
Ollivier, arXiv:1804.11188).
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from isometry.array_types import FloatArray
from isometry.graph.activations import identify_block_activation
from isometry.graph.blocks import ActivationBlock, AffineBlock, RecurrentBlock, find_blocks
from isometry.graph.operands import OperandView, WeightShape
from isometry.graph.primitives import Node, Recurrence, View
from isometry.initialization.config import InitConfig
from isometry.initialization.operating_points import choose_recurrent_point
from isometry.initialization.plan import InitPlan
from isometry.network.activations import activation

_LSTM_GATE_COUNT = 4
_INPUT_GATE_INDEX = 0  # of an LSTM
_FORGET_GATE_INDEX = 1  # of an LSTM, and also the index of a GRU's update gate


def plan_recurrent(block: RecurrentBlock, plan: InitPlan) -> None:
    """Add the steps for the weights of `block` to `plan`, once for all its time steps."""
    inner_blocks = block.body or (replace(block, branches=()),)
    last_uses = {inner.parameter_names: inner for inner in inner_blocks if inner.has_weights}
    layers = tuple(last_uses.values())
    for cell in find_blocks(layers, RecurrentBlock):
        if not cell.body:
            _plan_fused_cell(block, cell.end, plan)
    _plan_loop_layers(block, find_blocks(layers, AffineBlock), plan)


def _plan_fused_cell(block: RecurrentBlock, cell: Node, plan: InitPlan) -> None:
    """Add to `plan` the steps for the operands of `cell`, a fused operation inside `block`."""
    recurrence = cell.primitive
    assert isinstance(recurrence, Recurrence)
    step_count = max(2, block.step_count)
    state_gain = 1.0
    input_variance = 1.0
    if not block.is_gated:
        phi = activation("relu" if recurrence.uses_relu else "tanh")
        point, input_variance = choose_recurrent_point(
            phi, step_count, plan.context.spread, has_biases=False, config=plan.config
        )
        state_gain = point.sigma_w
    is_input_calibrated = False
    for role, node in zip(recurrence.operand_roles, cell.inputs, strict=True):
        gate_count = 1 if role == "projection" else recurrence.gate_count
        if role.endswith("bias"):
            biases = np.zeros((gate_count, node.size // gate_count))
            if role == "input bias" and gate_count > _FORGET_GATE_INDEX:
                _set_memory_biases(biases, step_count, plan.config)
            plan.add_fill_step(OperandView(node, (gate_count, -1)), biases)
        elif role != "data":
            shape = WeightShape(node.shape[0] // gate_count, node.shape[1], gate_count)
            weight = OperandView(node, (gate_count, shape.fan_out, shape.fan_in, 1))
            plan.add_orthogonal_step(weight, shape, state_gain if role == "state weight" else 1.0)
            if role == "input weight" and not is_input_calibrated:
                plan.add_input_calibration_step(block, weight, input_variance)
                is_input_calibrated = True


def _set_memory_biases(biases: FloatArray, step_count: int, config: InitConfig) -> None:
    """Fill `biases`, of shape (gates, units), for memory timescales of up to `step_count` steps.

    A forget bias b retains a state for about e^b steps. It is positive in
    `config.long_memory_fraction` of the units.
    """
    gate_count, unit_count = biases.shape
    ramp = 1 - np.arange(unit_count) / (config.long_memory_fraction * unit_count)
    biases[_FORGET_GATE_INDEX] = math.log(step_count) * np.maximum(0, ramp)
    # An LSTM unit that forgets less must also write less, or its cell state saturates.
    input_gate_factor = 1.0 if gate_count == _LSTM_GATE_COUNT else 0.0
    biases[_INPUT_GATE_INDEX] = -biases[_FORGET_GATE_INDEX] / 2 * input_gate_factor


def _plan_loop_layers(block: RecurrentBlock, layers: list[AffineBlock], plan: InitPlan) -> None:
    """Add to `plan` the steps for `layers`, the dense layers of the explicit loop `block`."""
    state_gain = 1.0
    input_variance = 1.0
    sigma_b = 0.0
    activations = find_blocks(block.body, ActivationBlock)
    if activations and not block.is_gated:
        phi, activation_scale = identify_block_activation(activations[-1])
        has_biases = all(layer.bias for layer in layers)
        point, input_variance = choose_recurrent_point(
            phi, block.step_count, plan.context.spread, has_biases, plan.config
        )
        state_gain = point.sigma_w / abs(activation_scale)
        sigma_b = point.sigma_b
    for layer in layers:
        if layer.bias:
            bias_std = sigma_b if layer.start in block.state_nodes else 0.0
            plan.add_fill_step(layer.bias, 0.0, std=bias_std)
        origin = plan.tree.get_origin(layer.start)
        for weight, shape, source in _split_weight_by_source(layer, origin, block.state_nodes):
            if source in block.state_nodes:
                plan.add_orthogonal_step(weight, shape, state_gain)
            else:
                plan.add_orthogonal_step(weight, shape)
                plan.add_input_calibration_step(block, weight, input_variance)


def _split_weight_by_source(
    layer: AffineBlock, origin: Node, state_nodes: frozenset[Node]
) -> Iterator[tuple[OperandView, WeightShape, Node]]:
    """Yield each part of the weight of `layer`, with its shape and the signal that it reads.

    There are several parts if `origin`, the input of the layer, concatenates nodes in `state_nodes`
    with other nodes.
    """
    sources = origin.inputs
    total_width = sum(source.shape[-1] for source in sources if source.shape)
    is_concatenation = isinstance(origin.primitive, View) and total_width == layer.shape.fan_in
    is_mixed = not (state_nodes.isdisjoint(sources) or state_nodes.issuperset(sources))
    if not (is_concatenation and is_mixed):
        yield layer.weight, layer.shape, layer.start
        return
    start = 0
    for source in sources:
        width = source.shape[-1]
        weight = replace(layer.weight, column_slice=slice(start, start + width))
        yield weight, replace(layer.shape, fan_in=width), source
        start += width
