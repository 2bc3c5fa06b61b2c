"""The initialization plan: the steps that give each parameter its value. The rules add them."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from numpy.typing import ArrayLike

from isometry.array_types import FloatArray
from isometry.graph.blocks import AffineBlock, AttentionBlock, Block, Chain
from isometry.graph.graph import find_parameter_names, get_view_base
from isometry.graph.layouts import ParameterLayout
from isometry.graph.operands import OperandView, WeightShape
from isometry.graph.primitives import Node
from isometry.graph.tree import find_scaling_blocks
from isometry.initialization.activation_plan import ActivationPlan, PlanContext, plan_activations
from isometry.initialization.layer_roles import find_squeeze_excitation_blocks, find_stem
from isometry.initialization.parametrization import Parametrization, find_parametrization
from isometry.initialization.positions import PositionChannels, reserve_position_channels


@dataclass(frozen=True)
class ParameterSlice:
    """Some or all of the entries of a parameter, in the layout in which a block reads them.

    Attributes:
        name: The name of the parameter.
        indices: The positions of the entries in the flattened parameter.
        offset: A constant that the block adds to the stored values.
    """

    name: str
    indices: ParameterLayout
    offset: float = 0.0

    @property
    def key(self) -> Hashable:
        """An identifier that is equal for every use of the same entries."""
        return self.name, self.indices.key


@dataclass(frozen=True)
class OrthogonalStep:
    """A step that sets `destination` to a random isometry times `gain`.

    Attributes:
        destination: The entries to write.
        shape: The dimensions of the weight.
        gain: The factor on the isometry.
        has_mirrored_input: Whether the layer reads the differences of mirrored units.
        has_mirrored_output: Whether the second half of the outputs is minus the first.
        reserved_units: The output units whose entries are all set to `reserved_value`.
        reserved_value: The value of those entries.
    """

    destination: ParameterSlice
    shape: WeightShape
    gain: float = 1.0
    has_mirrored_input: bool = False
    has_mirrored_output: bool = False
    reserved_units: FloatArray | None = None
    reserved_value: float = 0.0


@dataclass(frozen=True)
class FillStep:
    """A step that sets `destination` to `mean` plus normal noise with standard deviation `std`.

    Attributes:
        destination: The entries to write.
        mean: The values, before the noise.
        std: The standard deviation of the noise.
        is_mirrored: Whether the second half of the noise is minus the first.
        has_random_signs: Whether to give `mean` random signs instead of adding noise.
        projection: A matrix that multiplies `mean`, so that a sparse table is stored as factors.
    """

    destination: ParameterSlice
    mean: ArrayLike = 0.0
    std: float = 0.0
    is_mirrored: bool = False
    has_random_signs: bool = False
    projection: FloatArray | None = None


@dataclass(frozen=True)
class CalibrationStep:
    """A step that scales `destinations` so that a node has a target mean square on the batch.

    Attributes:
        destinations: The entries to scale, all by the same factor.
        mean_square: The target, relative to the mean square of `stream` if that is given.
        stream: The residual stream that the node is added to.
        layer: A block whose output is not proportional to `destinations`. The factor is then
            estimated from its input, and the block is evaluated again.
        bias_mean_square: The part of the target that the unscaled bias of `layer` contributes.
        measures_output: Whether the output of `layer` is used to refine the factor.
        averaging_nodes: The input and output of an average over tokens. The target is reduced by
            the ratio of their mean squares.
        is_branch_scale: Whether the step scales a residual branch, after its layers' own steps.
    """

    destinations: tuple[ParameterSlice, ...]
    mean_square: float
    stream: Node | None = None
    layer: Block | None = None
    bias_mean_square: float = 0.0
    measures_output: bool = True
    averaging_nodes: tuple[Node, Node] | None = None
    is_branch_scale: bool = False

    @property
    def key(self) -> Hashable:
        """An identifier that is equal for every use of a tied weight. The first use scales it."""
        return self.is_branch_scale, *(destination.key for destination in self.destinations)


@dataclass(frozen=True)
class OffsetAttentionStep:
    """A step that makes half the heads of `attention` attend to fixed token offsets.

    Attributes:
        attention: The attention block.
        head_count: The total number of its heads.
        inputs: The inputs of the query and key projections.
        queries: The weight of the query projection.
        keys: The weight of the key projection.
        position_channels: The channels of `inputs` that encode positions.
        bias_table: A table of relative position biases, to set instead of the projections.
    """

    attention: AttentionBlock
    head_count: int
    inputs: tuple[Node, ...]
    queries: ParameterSlice
    keys: ParameterSlice
    position_channels: FloatArray
    bias_table: ParameterSlice | None


class InitPlan:
    """The steps that initialize a model. If several blocks share a weight, the first one decides.

    Attributes:
        context: The inputs of planning.
        tree: The parsed model.
        config: The tuned settings.
        orthogonal_steps: The steps that sample matrices, by the key of their destination.
        fill_steps: The steps that set biases, scales and tables, by the key of their destination.
        calibration_steps: The data-dependent scalings, by the node that they measure.
        offset_attention_steps: The steps that fit offset heads, by the end of their block.
        parametrizations: The parametrized weights, by the name of their direction parameter.
        calibrated_slices: The entries that scale the output of each calibrated block.
    """

    def __init__(self, context: PlanContext) -> None:
        self.context = context
        self.tree = context.tree
        self.config = context.config
        self.orthogonal_steps: dict[Hashable, OrthogonalStep] = {}
        self.fill_steps: dict[Hashable, FillStep] = {}
        self.calibration_steps: defaultdict[Node, list[CalibrationStep]] = defaultdict(list)
        self.offset_attention_steps: dict[Node, OffsetAttentionStep] = {}
        self.parametrizations: dict[str, Parametrization] = {}
        self.calibrated_slices: dict[Block, ParameterSlice] = {}
        self._branch_targets: dict[Block, float] = {}
        self._slices: dict[OperandView, ParameterSlice | None] = {}

    @cached_property
    def activation_plan(self) -> ActivationPlan:
        """The operating points of the activations."""
        return plan_activations(self.context)

    @cached_property
    def position_channels(self) -> PositionChannels:
        """The channels of the token embedding that are reserved for positions."""
        return reserve_position_channels(self.tree, self.context.selection, self.config)

    @cached_property
    def stem(self) -> AffineBlock | None:
        """The convolution to whiten, if the model has one whose weight is a writable parameter."""
        layer = find_stem(self.tree, self.config)
        return layer if layer and self._create_slice(layer.weight) else None

    @cached_property
    def squeeze_excitation_blocks(self) -> set[Block]:
        """The blocks that compute squeeze-and-excitation gates."""
        return find_squeeze_excitation_blocks(self.tree)

    @property
    def staged_nodes(self) -> dict[str, Node]:
        """The node whose value is staged under each parameter's name, until calibration ends.

        The effective weight of a parametrization is staged under the name of its direction.
        """
        weights = {name: item.weight for name, item in self.parametrizations.items()}
        return self.tree.graph.parameters | weights

    def find_slice(self, operand: OperandView, offset: float = 0.0) -> ParameterSlice | None:
        """Return the entries that `operand` reads, or None if the plan cannot write them.

        `offset` is a constant that the block adds to the stored values. The first result is cached.
        """
        if operand not in self._slices:
            self._slices[operand] = self._create_slice(operand, offset)
        return self._slices[operand]

    def find_scalable_slice(self, operand: OperandView) -> ParameterSlice | None:
        """Return the entries that `operand` reads, unless a parametrization fixes their scale."""
        destination = self.find_slice(operand)
        parametrization = self.parametrizations.get(destination.name) if destination else None
        return None if parametrization and parametrization.magnitude is None else destination

    def add_orthogonal_step(
        self,
        operand: OperandView,
        shape: WeightShape,
        gain: float = 1.0,
        *,
        has_mirrored_input: bool = False,
        has_mirrored_output: bool = False,
        reserved_units: FloatArray | None = None,
        reserved_value: float = 0.0,
    ) -> None:
        """Add an `OrthogonalStep` for the weight `operand` with dimensions `shape`, if writable.

        `gain` multiplies the isometry. `has_mirrored_input` and `has_mirrored_output` mark the
        sides with mirrored units. The output units `reserved_units` are filled with
        `reserved_value`.
        """
        if destination := self.find_slice(operand) or self._register_parametrization(operand):
            step = OrthogonalStep(
                destination,
                shape,
                gain,
                has_mirrored_input,
                has_mirrored_output,
                reserved_units,
                reserved_value,
            )
            self.orthogonal_steps.setdefault(destination.key, step)

    def add_fill_step(
        self,
        operand: OperandView,
        mean: ArrayLike,
        *,
        offset: float = 0.0,
        std: float = 0.0,
        is_mirrored: bool = False,
        has_random_signs: bool = False,
        projection: FloatArray | None = None,
    ) -> None:
        """Add a `FillStep` for `operand`, to which its block adds `offset`, if it is writable.

        The values are `mean` plus normal noise of standard deviation `std`, which is mirrored if
        `is_mirrored` is true. `has_random_signs` gives `mean` random signs instead of noise. With
        a `projection`, the values are `mean @ projection`.
        """
        if destination := self.find_slice(operand, offset):
            step = FillStep(destination, mean, std, is_mirrored, has_random_signs, projection)
            self.fill_steps.setdefault(destination.key, step)

    def set_branch_target(self, branch: Chain, mean_square: float) -> None:
        """Require the blocks that scale `branch` to have outputs with `mean_square`."""
        self._branch_targets.update(dict.fromkeys(find_scaling_blocks(branch), mean_square))

    def has_target(self, block: Block) -> bool:
        """Return whether a join or an activation requires a particular scale of `block`."""
        return (
            block in self._branch_targets
            or block in self.context.residuals.scaling_blocks
            or block in self.activation_plan.targets
        )

    def add_calibration_step(
        self,
        block: Block,
        operand: OperandView,
        default_mean_square: float = 1.0,
        bias_std: float | None = None,
    ) -> None:
        """Add a step that scales `operand` until the output of `block` has its target.

        Args:
            block: The block whose output is measured.
            operand: The weight or scale of `block`.
            default_mean_square: The target if no join or activation sets one.
            bias_std: The standard deviation of a bias that is not scaled, if there is one.
        """
        destination = self.find_scalable_slice(operand)
        if destination is None:
            return
        mean_square = self._branch_targets.get(block)
        if not mean_square:
            target = self.activation_plan.targets.get(block)
            mean_square = target.mean_square if target else None
        step = CalibrationStep(
            (destination,),
            mean_square or default_mean_square,
            layer=None if bias_std is None else block,
            bias_mean_square=(bias_std or 0.0) ** 2,
        )
        self.calibrated_slices[block] = destination
        self.calibration_steps[block.end].append(step)

    def add_input_calibration_step(
        self, block: Block, operand: OperandView, mean_square: float
    ) -> None:
        """Add a step that scales `operand`, the input weight of `block`, from that input alone.

        `mean_square` is the target for the product of the weight and the input.
        """
        if destination := self.find_scalable_slice(operand):
            step = CalibrationStep((destination,), mean_square, layer=block, measures_output=False)
            self.calibration_steps[block.end].append(step)

    def _create_slice(self, operand: OperandView, offset: float = 0.0) -> ParameterSlice | None:
        parameter = operand.find_parameter(self.tree.prober)
        if parameter is None:
            return None
        name = find_parameter_names([parameter])[0]
        if not self.context.selection.is_writable(name):
            return None
        return ParameterSlice(name, operand.compute_layout(parameter, self.tree.prober), offset)

    def _register_parametrization(self, operand: OperandView) -> ParameterSlice | None:
        """Return the entries of the effective weight `operand`, if it can be set indirectly."""
        selection = self.context.selection
        weight = get_view_base(operand.node)
        names = find_parameter_names([weight])
        if not all(map(selection.is_writable, names)):
            return None
        parametrization = find_parametrization(weight, self.tree.prober)
        if parametrization is None:
            selection.keep_parameters(names, "its parametrization determines the weight")
            return None
        name = find_parameter_names([parametrization.direction])[0]
        if self.parametrizations.setdefault(name, parametrization).weight is not weight:
            return None  # each use recomputes the weight, and the first use has set it
        destination = ParameterSlice(name, operand.compute_layout(weight, self.tree.prober))
        self._slices[operand] = destination
        return destination
