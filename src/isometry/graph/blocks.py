"""The block types that a traced model is parsed into.

A block is a set of graph nodes that acts as one layer. Blocks are frozen data. The functions that
match them are in `patterns`, and each consumer has its own table of rules over these types.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from isometry.graph.graph import find_parameter_names, get_view_base
from isometry.graph.operands import OperandView, WeightShape
from isometry.graph.primitives import Attend, Gather, Node, Parameter
from isometry.graph.probes import PointwiseFunction

Chain = tuple["Block", ...]  # blocks in series: each reads the output of the previous one


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Block:
    """A set of graph nodes that applies one operation to the signal.

    Attributes:
        nodes: The nodes, in execution order. The last is the output.
        operands: The signal nodes that the block reads.
        parameter_names: The parameters that the block reads, in order of use.
        name: The path of the block's module.
        branches: For a join, the chain that computes each operand. A branch starts from the block
            before the join, or from an array that another chain of the tree computes.
        has_weights: Whether the block has a weight matrix or a table, and not only a scale.
        is_linear: Whether the block is affine in the signal.
        is_join: Whether the block combines several signals.
        is_norm: Whether the block is a `NormBlock`.
        is_rearrangement: Whether the block is a `RearrangementBlock`.
    """

    nodes: tuple[Node, ...]
    operands: tuple[Node, ...]
    parameter_names: tuple[str, ...]
    name: str
    branches: tuple[Chain, ...] = ()

    has_weights: ClassVar[bool] = False
    is_linear: ClassVar[bool] = True
    is_join: ClassVar[bool] = False
    is_norm: ClassVar[bool] = False
    is_rearrangement: ClassVar[bool] = False

    @property
    def start(self) -> Node:
        """The first signal operand."""
        return self.operands[0]

    @property
    def end(self) -> Node:
        """The output node."""
        return self.nodes[-1]

    @property
    def label(self) -> str:
        """The name and the first operation, for messages."""
        operation = self.nodes[0].operation
        return f"{self.name!r} ({operation})" if self.name != operation else operation

    @property
    def multiplier(self) -> Node | None:
        """The learned operand that multiplies the signal, and removes it if it is zero."""
        return None

    @property
    def addend(self) -> OperandView | None:
        """The learned bias or shift that is added to the signal."""
        return None

    @property
    def constant_factor(self) -> float | None:
        """The factor c if the block computes c * x for a constant c, and otherwise None."""
        return None

    @property
    def is_convolution(self) -> bool:
        """Whether the block is an `AffineBlock` with a spatial kernel."""
        return False

    @property
    def is_fused_part(self) -> bool:
        """Whether the block is an `AffineBlock` for some of the outputs of a fused layer."""
        return False

    @property
    def is_residual(self) -> bool:
        """Whether the block is a `SumBlock` that adds branches to a shortcut."""
        return False

    def format_details(self) -> str:
        """Return the properties that distinguish the block from others of its type."""
        return ""

    def __repr__(self) -> str:
        return f"{type(self).__name__.removesuffix('Block')}({self.format_details()})"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class AffineBlock(Block):
    """A dense layer or a convolution, with an optional bias.

    A fused layer whose output is split, as into queries, keys and values, is one block per part.

    Attributes:
        shape: The dimensions of the weight.
        weight: The weight, in the layout (groups, fan_out, fan_in, taps).
        bias: The bias, in the layout (groups, fan_out).
    """

    shape: WeightShape
    weight: OperandView
    bias: OperandView | None

    has_weights = True

    @property
    def multiplier(self) -> Node:
        return self.weight.node

    @property
    def addend(self) -> OperandView | None:
        return self.bias

    @property
    def is_convolution(self) -> bool:
        return bool(self.shape.kernel)

    @property
    def is_fused_part(self) -> bool:
        return self.weight.unit_indices is not None

    @property
    def weight_parameter_names(self) -> tuple[str, ...]:
        """The parameters that the weight is computed from."""
        return find_parameter_names([self.weight.node])

    def format_details(self) -> str:
        details = [f"{self.shape.fan_in} -> {self.shape.fan_out}"]
        if self.is_convolution:
            details.append("x".join(map(str, self.shape.kernel)))
        if self.shape.groups > 1:
            details.append(f"{self.shape.groups} groups")
        if self.bias:
            details.append("bias")
        return ", ".join(details)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class EmbeddingBlock(Block):
    """A table lookup, which is equivalent to a dense layer on one-hot vectors.

    Attributes:
        shape: The dimensions of that dense layer: `fan_in` is the number of rows in the table.
        table: The table, in the layout of that layer's weight.
    """

    shape: WeightShape
    table: OperandView

    has_weights = True

    def format_details(self) -> str:
        return f"{self.shape.fan_in} -> {self.shape.fan_out}"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RecurrentBlock(Block):
    """A fused recurrent layer, or an explicit loop that applies the same weights at each step.

    Attributes:
        step_count: The number of time steps.
        time_axis: The time axis of the first operand, if it has one.
        is_gated: Whether the cell has gates, as an LSTM or a GRU has.
        body: The blocks of all the steps of an explicit loop. It is empty for a fused layer.
        state_nodes: The nodes of an explicit loop that depend on the output of a weight layer.
    """

    step_count: int
    time_axis: int | None
    is_gated: bool
    body: tuple[Block, ...] = ()
    state_nodes: frozenset[Node] = frozenset()

    has_weights = True
    is_linear = False

    @property
    def is_join(self) -> bool:  # type: ignore[override]
        return len(self.operands) > 1

    def format_details(self) -> str:
        return f"{self.step_count} steps{', gated' if self.is_gated else ''}"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ActivationBlock(Block):
    """A nonlinear elementwise `function`, including any constant factors before and after it."""

    function: PointwiseFunction

    is_linear = False

    def format_details(self) -> str:
        values, _ = self.function(np.array([-1.0, 1.0]))
        return ", ".join(f"{value + 0:.3g}" for value in values.round(6))  # + 0 turns -0 into 0


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ScaleBlock(Block):
    """An elementwise affine map, such as LayerScale, added position embeddings or dropout.

    Attributes:
        coefficient: The factor on the signal. It is NaN if a parameter or a mask sets it.
        has_shift: Whether a term is added to the signal.
        scale: The learned factor, as in LayerScale.
        shift: The learned term, as for position embeddings.
        is_random: Whether the map reads a random sample, as dropout does.
    """

    coefficient: float
    has_shift: bool
    scale: OperandView | None = None
    shift: OperandView | None = None
    is_random: bool = False

    @property
    def multiplier(self) -> Node | None:
        return self.scale.node if self.scale else None

    @property
    def addend(self) -> OperandView | None:
        return self.shift

    @property
    def constant_factor(self) -> float | None:
        return None if self.has_shift or math.isnan(self.coefficient) else self.coefficient

    @property
    def table(self) -> OperandView | None:
        """The whole parameter, if `shift` consists of its rows, with one row for each position."""
        if self.shift is None or sum(length > 1 for length in self.shift.node.shape) < 2:
            return None
        base = get_view_base(self.shift.node)
        if isinstance(base.primitive, Gather):
            base = get_view_base(base.inputs[0])
        return OperandView(base) if isinstance(base.primitive, Parameter) else None

    def format_details(self) -> str:
        if self.scale:
            factor = "learned"
        elif self.is_random:
            factor = "random"
        else:
            factor = f"{self.coefficient:.4g}"
        return f"{factor}, shifted" if self.has_shift else factor


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class NormBlock(Block):
    """A normalization layer: a map whose output is invariant to the scale of its input.

    Attributes:
        is_centered: Whether the mean is subtracted, as in LayerNorm but not in RMSNorm.
        group_size: The number of entries that share one mean and variance.
        group_channel_count: The number of channels among those entries: 1 for BatchNorm, and all
            of them for LayerNorm.
        scale: The learned scale.
        shift: The learned shift.
        scale_offset: The constant in the factor `scale_offset + scale`. It is 1 for a norm that
            stores its scale as a difference from 1.
        output_rms: The root mean square of the output when that factor is 1.
    """

    is_centered: bool
    group_size: int
    group_channel_count: int
    scale: OperandView | None
    shift: OperandView | None
    scale_offset: float
    output_rms: float

    is_linear = False
    is_norm = True

    @property
    def multiplier(self) -> Node | None:
        return self.scale.node if self.scale and not self.scale_offset else None

    @property
    def addend(self) -> OperandView | None:
        return self.shift

    def format_details(self) -> str:
        flags = {"centered": self.is_centered, "scale": self.scale, "shift": self.shift}
        return ", ".join([f"over {self.group_size}", *(name for name in flags if flags[name])])


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class AttentionBlock(Block):
    """A softmax of scores whose result is contracted with a second signal, the values.

    The operands are the queries, the keys, any other terms of the scores, and the values.
    `graph.attention_rows` computes the logits and the weights, also if no node holds them.

    Attributes:
        score_inputs: The nodes that determine the logits and the weights: the input and the output
            of the softmax, or else the operands of the fused kernel without the values.
        weights_shape: The shape of the weights of all examples, heads, queries and keys.
        key_axis: The negative axis along which the weights sum to 1.
        scale: The constant factor on the dot products of the queries and the keys.
        head_size: The length of those dot products. It is 0 if the scores are not a product of
            two signals; the operands are then the scores and the values.
    """

    score_inputs: tuple[Node, ...]
    weights_shape: tuple[int, ...]
    key_axis: int
    scale: float
    head_size: int

    is_linear = False
    is_join = True

    @property
    def is_fused(self) -> bool:
        """Whether one kernel computes the output, so that no node holds the weights."""
        return isinstance(self.end.primitive, Attend)

    @property
    def key_count(self) -> int:
        """The number of keys that the weights of each query are normalized over."""
        return self.weights_shape[self.key_axis]

    @property
    def query_axis(self) -> int:
        """The negative axis of the weights that indexes the queries.

        An explicit block may have any layout, so its query axis is the nearest with as many entries
        as there are keys, or one fewer, since an attention sink adds a key. If there is no such
        axis, it is the nearest to `key_axis`.
        """
        if self.is_fused:
            return -2
        shape = self.weights_shape
        axes = [*range(self.key_axis - 1, -len(shape) - 1, -1), *range(self.key_axis + 1, 0)]
        square_axes = [axis for axis in axes if 0 <= self.key_count - shape[axis] <= 1]
        return (square_axes or axes or [self.key_axis])[0]

    @property
    def query_count(self) -> int:
        """The number of queries in each example and head."""
        return self.weights_shape[self.query_axis]

    def format_details(self) -> str:
        return f"{self.scale:.4g} x {self.head_size} products, {self.key_count} keys"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SoftmaxBlock(Block):
    """A softmax that is not part of attention, such as that of a router or a classifier."""

    is_linear = False


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SumBlock(Block):
    """A weighted sum of signals, flattened over any nested additions.

    Attributes:
        coefficients: The factor on each operand. It is NaN if a parameter or a mask sets it.
        is_forked: Whether every branch starts from the block before this one.
    """

    coefficients: tuple[float, ...]
    is_forked: bool = False

    is_join = True

    @cached_property
    def shortcut_index(self) -> int | None:
        """The index of the identity or projection shortcut, or None if the sum has none.

        The shortcut has at most one weight layer, and fewer than every other branch.
        """
        layer_counts = [len(find_weight_layers(branch)) for branch in self.branches]
        min_count = min(layer_counts)
        if self.is_forked and min_count <= 1 and layer_counts.count(min_count) == 1:
            return layer_counts.index(min_count)
        return None

    @property
    def residual_branches(self) -> list[tuple[Chain, float]]:
        """The branches other than the shortcut, each with its coefficient, if there is one."""
        if self.shortcut_index is None:
            return []
        terms = list(zip(self.branches, self.coefficients, strict=True))
        del terms[self.shortcut_index]
        return terms

    @property
    def is_residual(self) -> bool:
        return bool(self.residual_branches)

    def format_details(self) -> str:
        return ", ".join(f"{coefficient:.4g}" for coefficient in self.coefficients)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ProductBlock(Block):
    """A product of signals, as in a gated MLP or a squeeze-and-excitation block."""

    is_linear = False
    is_join = True


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ConcatenationBlock(Block):
    """A concatenation of signals."""

    is_join = True


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PoolBlock(Block):
    """A reduction of the signal along axes or over windows."""

    def format_details(self) -> str:
        return f"over {self.start.size // self.end.size}"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RearrangementBlock(Block):
    """A fixed linear map built from views: a slice, padding, a repeat or a rotary embedding."""

    is_rearrangement = True


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class OpaqueBlock(Block):
    """A node that matches no pattern. It is still measured, and `init_` keeps its parameters."""

    is_linear = False

    @property
    def is_join(self) -> bool:  # type: ignore[override]
        return len(self.operands) > 1

    @property
    def has_weights(self) -> bool:  # type: ignore[override]
        return bool(self.parameter_names)


def iterate_blocks(chain: Chain) -> Iterator[Block]:
    """Yield the blocks of `chain` and of its nested branches, each join after its branches."""
    for block in chain:
        for branch in block.branches:
            yield from iterate_blocks(branch)
        yield block


def find_blocks[T: Block](chain: Chain, block_type: type[T]) -> list[T]:
    """Return the blocks of `block_type` in `chain` and in its nested branches."""
    return [block for block in iterate_blocks(chain) if isinstance(block, block_type)]


def find_weight_layers(chain: Chain) -> list[Block]:
    """Return the blocks that have weights in `chain` and in its nested branches."""
    return [block for block in iterate_blocks(chain) if block.has_weights]
