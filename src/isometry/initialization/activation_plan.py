"""The operating point of each activation in a model, and what it requires of adjacent layers."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from isometry.graph.activations import identify_block_activation
from isometry.graph.blocks import (
    ActivationBlock,
    AffineBlock,
    Block,
    ProductBlock,
    ScaleBlock,
    find_blocks,
)
from isometry.graph.tree import BlockTree
from isometry.initialization.config import InitConfig
from isometry.initialization.layer_roles import find_source
from isometry.initialization.operating_points import (
    Mirroring,
    OperatingPoint,
    choose_operating_point,
    create_bias_free_point,
)
from isometry.initialization.residuals import ResidualPlan
from isometry.initialization.selection import ParameterSelection

# A function that is not finite at these inputs, such as a logarithm, has no operating point.
_DOMAIN_INPUTS = (-5.0, 0.0, 5.0)


@dataclass(frozen=True, kw_only=True)
class BlockTraits:
    """The properties of a block that affect the planning of other blocks. Its rule supplies them.

    Attributes:
        is_scalable: Whether a parameter of the block sets the scale of its output.
        forwards_scale: Whether the search for such a parameter continues at the block's operands.
        preserves_mirroring: Whether the block maps units (x, -x) to exactly (y, -y).
        is_channelwise: Whether the block processes each channel separately, or nearly so. What a
            norm adds to both units of a mirrored pair cancels in their difference.
        is_predictable: Whether the predicted `log_mean` and spread allow the block in the trunk.
    """

    is_scalable: bool = False
    forwards_scale: bool = False
    preserves_mirroring: bool = False
    is_channelwise: bool = False
    is_predictable: bool = False


@dataclass(frozen=True, kw_only=True)
class PlanContext:
    """The inputs of planning.

    Attributes:
        tree: The parsed model.
        traits: The traits of each block of `tree`.
        selection: The parameters that may be written.
        residuals: The residual branches and their scales.
        method: The `method` argument of `init_`.
        spread: The `spread` argument of `init_`.
        config: The tuned settings.
    """

    tree: BlockTree
    traits: Mapping[Block, BlockTraits]
    selection: ParameterSelection
    residuals: ResidualPlan
    method: str
    spread: float | None
    config: InitConfig


@dataclass(frozen=True)
class OutputTarget:
    """The requirement on a block whose output is one of `term_count` terms of a pre-activation."""

    point: OperatingPoint
    term_count: int

    @property
    def mean_square(self) -> float:
        """The required mean square of the block's output."""
        return self.point.variance / self.term_count

    @property
    def sigma_b(self) -> float:
        """The standard deviation of the block's bias."""
        return self.point.sigma_b if self.term_count == 1 else 0.0


@dataclass(frozen=True)
class ActivationPlan:
    """The operating points of a model's activations.

    A stack is the set of activations in one residual branch, or of those outside all branches.

    Attributes:
        points: The point of each activation that reads a weight layer or a norm, in execution
            order. Activations of a residual stream or a head, and gates, have none.
        depths: For each of those activations, the size of its stack.
        targets: The requirement on each block that feeds one of them.
        mirrored_layers: The layers whose output units are mirrored.
    """

    points: dict[ActivationBlock, OperatingPoint]
    depths: dict[ActivationBlock, int]
    targets: dict[Block, OutputTarget]
    mirrored_layers: set[AffineBlock]

    @property
    def activations(self) -> list[ActivationBlock]:
        """The activations that have an operating point."""
        return list(self.points)

    def get_depth(self, block: ActivationBlock) -> int:
        """Return the number of activations that share the spread with `block`, itself included."""
        return self.depths[block]


def plan_activations(context: PlanContext) -> ActivationPlan:
    """Return the operating points for the model of `context`."""
    sources = _find_activation_sources(context)
    stacks = {block: context.residuals.enclosing_branches.get(block) for block in sources}
    stack_sizes = Counter(stacks.values())
    depths = {block: stack_sizes[stack] for block, stack in stacks.items()}
    mirrorable_layers = {block: _find_mirrorable_layer(block, context) for block in sources}

    def choose_point(block: ActivationBlock, mirroring: Mirroring) -> OperatingPoint:
        if mirrorable_layers[block] is None:
            mirroring = Mirroring.FORBIDDEN
        return _choose_block_point(block, sources[block], depths[block], mirroring, context)

    points = {block: choose_point(block, Mirroring.ALLOWED) for block in sources}
    # Each start of a mirrored run adds spread, so a stack is mirrored entirely or not at all.
    mirrored_stacks = {stacks[block] for block, point in points.items() if point.is_mirrored}
    for block, stack in stacks.items():
        if stack in mirrored_stacks and not points[block].is_mirrored:
            points[block] = choose_point(block, Mirroring.REQUIRED)
    targets = {
        source: OutputTarget(point, len(sources[block]))
        for block, point in points.items()
        for source in sources[block]
        if source not in context.residuals.scaling_blocks
    }
    mirrored_layers = {
        layer for block, layer in mirrorable_layers.items() if layer and points[block].is_mirrored
    }
    return ActivationPlan(points, depths, targets, mirrored_layers)


def get_sole_producer(block: Block, tree: BlockTree) -> Block | None:
    """Return the block of `tree` that computes the input of `block`, if it has only one input."""
    return tree.get_producer(block.start) if len(block.operands) == 1 else None


def _find_activation_sources(context: PlanContext) -> dict[ActivationBlock, list[Block]]:
    """Return each activation in `context` that needs an operating point, with its source blocks."""
    tree = context.tree
    products = set(tree.get_blocks(ProductBlock))
    activation_sources = {}
    for block in tree.get_blocks(ActivationBlock):
        sources = _find_scalable_sources(get_sole_producer(block, tree), context)
        if (
            any(map(context.selection.is_selected, sources))
            and set(sources).isdisjoint(tree.heads)
            and products.isdisjoint(tree.consumers[block])
            and np.isfinite(block.function(np.array(_DOMAIN_INPUTS))).all()
        ):
            activation_sources[block] = sources
    return activation_sources


def _find_scalable_sources(block: Block | None, context: PlanContext) -> list[Block]:
    """Return the scalable blocks whose outputs sum to the output of `block`."""
    if block is None:
        return []
    traits = context.traits[block]
    if traits.is_scalable:
        return [block]
    if not traits.forwards_scale:
        return []
    producers = map(context.tree.get_producer, block.operands)
    return [
        source for producer in producers for source in _find_scalable_sources(producer, context)
    ]


def _find_mirrorable_layer(block: ActivationBlock, context: PlanContext) -> AffineBlock | None:
    """Return the layer whose outputs can be mirrored to mirror the units of `block`."""
    tree = context.tree
    layer = find_source(
        block, AffineBlock, tree, lambda source: context.traits[source].preserves_mirroring
    )
    if layer is None or layer in context.residuals.scaling_blocks:
        return None
    is_plain = layer.shape.groups == tree.count_weight_uses(layer) == 1 < layer.shape.fan_out
    return layer if is_plain and context.selection.is_selected(layer) else None


def _choose_block_point(
    block: ActivationBlock,
    sources: list[Block],
    depth: int,
    mirroring: Mirroring,
    context: PlanContext,
) -> OperatingPoint:
    phi, _ = identify_block_activation(block)
    has_biases = all(source.has_weights and source.addend for source in sources)
    spread = None if context.residuals.branches else context.spread  # the branches use it instead
    point = choose_operating_point(
        phi, depth, context.method, spread, has_biases, mirroring, context.config
    )
    producer = get_sole_producer(block, context.tree)
    has_fixed_variance = producer and producer.is_norm and not context.traits[producer].is_scalable
    if has_fixed_variance and point.variance != 1:
        description = f"{phi.name}: a norm with no scale fixes the pre-activation variance at 1"
        return create_bias_free_point(phi, 1.0, description)
    return point


def plan_layer_input(
    layer: AffineBlock, activation_plan: ActivationPlan, context: PlanContext
) -> tuple[bool, float | None]:
    """Return whether `layer` reads mirrored units, and its gain if the theory determines that.

    The theory determines the gain between two activations that share an operating point in
    `activation_plan`, if only dropout precedes the layer. Any other layer is calibrated on the
    data.
    """
    tree = context.tree
    source, intermediate_blocks = _find_source_activation(layer, activation_plan, context)
    if source not in activation_plan.points:
        return False, None
    point = activation_plan.points[source]
    has_mirrored_input = (
        point.is_mirrored
        and layer.shape.groups == tree.count_weight_uses(layer) == 1
        and tree.graph.get_channel_count(source.end) == layer.shape.fan_in
    )
    target = activation_plan.targets.get(layer)
    dropout_blocks = find_blocks(tuple(intermediate_blocks), ScaleBlock)
    if (
        target is None
        or target.point is not point
        or point.is_mirrored != has_mirrored_input
        or dropout_blocks != intermediate_blocks
    ):
        return has_mirrored_input, None
    _, activation_scale = identify_block_activation(source)
    dropout_gain = math.prod(map(tree.measure_dropout_scale, dropout_blocks))
    return has_mirrored_input, point.sigma_w / abs(activation_scale) / math.sqrt(dropout_gain)


def _find_source_activation(
    layer: AffineBlock, activation_plan: ActivationPlan, context: PlanContext
) -> tuple[ActivationBlock | None, list[Block]]:
    """Return the activation whose channels `layer` reads, and the channelwise blocks in between.

    The backward search stops at an activation that `activation_plan` mirrors.
    """
    get_channel_count = context.tree.graph.get_channel_count
    intermediate_blocks = []

    def should_skip(block: Block) -> bool:
        is_mirrored = block in activation_plan.points and activation_plan.points[block].is_mirrored
        is_skipped = (
            context.traits[block].is_channelwise
            and len(block.operands) == 1
            and get_channel_count(block.end) == get_channel_count(block.start)
            and not is_mirrored
        )
        if is_skipped:
            intermediate_blocks.append(block)
        return is_skipped

    return find_source(layer, ActivationBlock, context.tree, should_skip), intermediate_blocks
