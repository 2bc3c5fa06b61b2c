"""Conversion of a traced model to the `Network` that it is a random sample of."""

import logging
import math
from dataclasses import replace
from functools import partial

from isometry.array_types import Array
from isometry.conversion.builder import LayerBuilder
from isometry.conversion.context import ConversionContext, create_conversion_error
from isometry.conversion.dense import create_dense_layer
from isometry.conversion.independence import validate_independence
from isometry.conversion.input_stage import InputStage, create_network, find_input_stage
from isometry.conversion.rules import convert_chain
from isometry.errors import InvalidNetwork
from isometry.graph.adapter import ModelAdapter
from isometry.graph.blocks import AffineBlock, Chain
from isometry.graph.graph import Graph
from isometry.graph.parser import parse_graph
from isometry.graph.primitives import Node
from isometry.graph.replay import Replay
from isometry.graph.subgraph import create_model_subgraph
from isometry.graph.tree import BlockTree
from isometry.network.layers import Layer
from isometry.network.network import Network

logger = logging.getLogger(__name__)


def convert_model(adapter: ModelAdapter) -> Network:
    """Return the `Network` that the model of `adapter` is one random sample of.

    Raises:
        UnsupportedModel: If the theory does not cover a layer, or if the weights are trained.
    """
    logger.info("Tracing the model")
    graph = adapter.trace()
    replay = _create_finite_replay(graph)
    if create_model_subgraph(graph).end is not graph.outputs[0]:
        raise create_conversion_error(
            "several outputs have layers of their own; expected a model with one output"
        )
    tree = parse_graph(graph)
    logger.info("Converting %d blocks", len(tree.blocks))
    stage = find_input_stage(tree)
    context = ConversionContext(tree, replay, stage.converted_blocks)
    layers = _convert_trunk(stage, context)
    if not tree.get_blocks(AffineBlock):
        raise create_conversion_error("the model calls no dense layer")
    try:
        network = create_network(layers, stage, context)
    except InvalidNetwork as error:
        raise create_conversion_error(str(error)) from None
    logger.info("Testing the layers for independence")
    validate_independence(tree, replay)
    return network


def convert_orthogonal_chain(tree: BlockTree, replay: Replay, chain: Chain, start: Node) -> Network:
    """Return the `Network` for a `chain` of `tree` that reads the signal `start`.

    The weights in `replay` must be independent orthogonal matrices, such as `init_` samples, since
    only their scales are read.

    Raises:
        IsometryError: If the theory does not cover `chain`.
    """
    context = ConversionContext(tree, replay, chain, assumes_orthogonal=True)
    stage = InputStage(start, chain)
    return create_network(_convert_trunk(stage, context), stage, context)


def _convert_trunk(stage: InputStage, context: ConversionContext) -> tuple[Layer, ...]:
    """Return the layers for the input `stage` and for the blocks after it."""
    builder = LayerBuilder(context)
    if stage.patch_embedding:
        # It is a dense layer on each patch. Its bias is part of the measured input statistics.
        builder.update_width(stage.patch_embedding)
        layer = create_dense_layer(stage.patch_embedding, context)
        builder.append_layer(replace(layer, sigma_b=0.0))
    builder.multiply_gain(stage.gain)
    convert_chain(stage.remaining_blocks, builder)
    return builder.build_layers()


def _create_finite_replay(graph: Graph) -> Replay:
    """Return a replay of `graph` in the model's dtypes, or in float64 if the output overflows.

    Raises:
        NonFiniteError: If the output is not finite in float64 either.
    """
    replay = Replay(graph)
    maxima = graph.backend.run_program(partial(_compute_output_maxima, replay))
    if not all(maximum < math.inf for maximum in graph.backend.to_host(maxima)):
        replay = Replay(graph, "float64")
        replay.validate_finite(graph.outputs)
    return replay


def _compute_output_maxima(replay: Replay) -> list[Array]:
    outputs = [node for node in replay.graph.outputs if node.is_real and node.size]
    return list(map(replay.backend.xp.max, replay.evaluate(outputs)))
