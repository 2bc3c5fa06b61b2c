"""The suggested learning rate for Adam, which is about the change in each entry per step.

It is the smaller of two limits. One step should change the weights by a small fraction of
their RMS. And unless norms fix the activation RMS, it should not change the outputs by much more
than their own RMS.
"""

import math

import numpy as np

from isometry.diagnostics.context import DiagnosticContext
from isometry.graph.blocks import Block, EmbeddingBlock
from isometry.graph.primitives import Node


def suggest_learning_rate(context: DiagnosticContext) -> float:
    """Return the peak learning rate for the model of `context`, or NaN if no matrix is trained."""
    tree = context.tree
    mean_squares = context.stepped_stats.mean_squares
    layer_parameters = _find_trainable_layers(context)
    parameters = {node for nodes in layer_parameters.values() for node in nodes}
    matrix_mean_squares = [
        mean_squares[node] for node in parameters if len(node.shape) > 1 and mean_squares[node]
    ]
    if not matrix_mean_squares:
        return math.nan
    # The changes to layers in series add linearly, and those to branches add in quadrature.
    serial_count = len([block for block in tree.trunk if block in layer_parameters])
    effective_depth = math.sqrt(serial_count**2 + len(layer_parameters) - serial_count)
    weight_rms = math.sqrt(np.median(matrix_mean_squares))
    rate = context.thresholds.target_weight_change * weight_rms / effective_depth
    return rate if tree.has_norms else min(rate, _compute_output_limit(context, parameters))


def _find_trainable_layers(context: DiagnosticContext) -> dict[Block, list[Node]]:
    """Return the trainable parameters of each weight layer in `context.tree`.

    Embeddings and layers with no trainable parameters are omitted.
    """
    embeddings = context.tree.get_blocks(EmbeddingBlock)
    layers = {}
    for block in context.tree.blocks:
        if block.has_weights and block not in embeddings:
            nodes = (context.graph.parameters[name] for name in block.parameter_names)
            if trainable_nodes := [node for node in nodes if node.is_trainable]:
                layers[block] = trainable_nodes
    return layers


def _compute_output_limit(context: DiagnosticContext, parameters: set[Node]) -> float:
    """Return the largest learning rate that the change in the model's output allows.

    At that value, one Adam step on `parameters` has an estimated relative effect on an output of
    `context.thresholds.target_output_change`, times the square root of the position count.
    """
    stats = context.stepped_stats
    thresholds = context.thresholds
    output = context.graph.outputs[0]
    # The L1 norm of one output's gradient, estimated from that of all outputs with random signs.
    gradient_l1_norm = sum(
        node.size * math.sqrt(context.measure_gradient_mean_square(node)) for node in parameters
    )
    gradient_l1_norm /= math.sqrt(output.size * max(1.0, stats.mean_squares[output]))
    if not gradient_l1_norm:
        return math.inf
    position_count = math.prod(output.shape[1:]) / context.graph.get_channel_count(output)
    position_count = max(1, min(thresholds.max_position_count, position_count))
    return thresholds.target_output_change * math.sqrt(position_count) / gradient_l1_norm
