"""A replay in mixed precision, which reveals the rounding error of a float32 pass at little cost.

The weights and their products stay in float32, and every other operation runs in float64. That
removes the cancellation in saturated derivatives. The input is perturbed by a few units in the last
place, so the products round differently, which shows how much the model amplifies their errors.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from isometry.array_types import Array
from isometry.graph.graph import Graph
from isometry.graph.primitives import Call, Contract, Convolve, Elementwise, Node, Precision, View

_INPUT_FACTOR = 1 + 2**-22  # two to four units in the last place of float32


@dataclass(frozen=True)
class _SinglePrecisionCall:
    """A `Call` that runs `call` in float32, whatever the precision of the replay."""

    call: Call
    key: Hashable = None

    def __call__(self, operands: Sequence[Array], precision: Precision) -> Any:
        return self.call(operands, "float32")


@dataclass(frozen=True)
class _PerturbedCall:
    """A `Call` that scales the result of `call` by slightly more than a rounding error."""

    call: Call
    key: Hashable = None

    def __call__(self, operands: Sequence[Array], precision: Precision) -> Any:
        results = self.call(operands, precision)
        if isinstance(results, tuple | list):
            return results  # it may contain indices, and its other results are not the input
        return results * _INPUT_FACTOR


def create_mixed_precision_calls(graph: Graph) -> dict[Node, Call]:
    """Return the calls that make a float64 replay of `graph` a mixed-precision one."""
    activations = graph.input_dependent_nodes
    calls: dict[Node, Call] = {}
    for node in graph.nodes:
        has_weight = not activations.issuperset(node.operands)
        is_weight_product = has_weight and isinstance(node.primitive, Contract | Convolve)
        # A product's bias and views stay in float32 with it, since they may be large logits.
        is_bias = has_weight and isinstance(node.primitive, Elementwise)
        follows_product = bool(node.operands) and all(operand in calls for operand in node.operands)
        is_epilogue = follows_product and (is_bias or isinstance(node.primitive, View))
        if node not in activations or is_weight_product or is_epilogue:
            calls[node] = _SinglePrecisionCall(node.call)
    calls[graph.start] = _PerturbedCall(calls.get(graph.start, graph.start.call))
    return calls
