"""Tracing of `flex_attention` as one node, which is evaluated by blocks of queries.

Its `score_mod` and `mask_mod` are closures over the model's tensors and Python state, neither of
which a replay may read. Their steps are therefore recorded once, on scalars, and the tensors that
they capture become operands of the node.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
lazy from torch._higher_order_ops.flex_attention import math_attention

from isometry.graph.primitives import Other
from isometry.torch.arguments import iterate_tensors, map_tensors
from isometry.torch.attention.kernel import (
    AttentionKernel,
    Operands,
    choose_block_size,
    create_query_indices,
    widen_operand,
)
from isometry.torch.attention.node_call import record_kernel
from isometry.torch.attention.tracing import apply_autocast, is_fusable
from isometry.torch.tracing import TorchTracer


@dataclass(frozen=True)
class _Variable:
    """A tensor in a recorded function: the `index`-th of those that it captures or computes."""

    index: int
    is_captured: bool


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]


class _ScoreRecorder(TorchFunctionMode):
    """A mode that records the `steps` of a function of `arguments`, and the tensors it captures."""

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.captured_tensors: list[Tensor] = []
        self._computed_tensors = list(arguments)

    def get_variable(self, tensor: Tensor) -> _Variable:
        """Return the variable that holds `tensor`, which is captured if no step computed it."""
        for is_captured, tensors in (
            (False, self._computed_tensors),
            (True, self.captured_tensors),
        ):
            for index, candidate in enumerate(tensors):
                if candidate is tensor:
                    return _Variable(index, is_captured)
        self.captured_tensors.append(tensor)
        return _Variable(len(self.captured_tensors) - 1, is_captured=True)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__getitem__:
            function = _index_tensor
        output = function(*args, **(kwargs or {}))
        if results := list(iterate_tensors(output)):
            self.steps.append(
                _Step(function, *map_tensors(self.get_variable, (args, kwargs or {})))
            )
            self._computed_tensors += results
        return output


def _index_tensor(tensor: Tensor, index: Any) -> Any:
    """Return `tensor[index]` without reading a scalar index on the host, which `vmap` rejects."""
    items = index if isinstance(index, tuple) else (index,)
    if not (items and all(isinstance(item, Tensor | int) for item in items)):
        return tensor[index]
    indices = [
        item if isinstance(item, Tensor) else torch.full((), item, device=tensor.device)
        for item in items
    ]
    return torch.ops.aten.index(tensor, indices)


@dataclass(frozen=True, kw_only=True)
class _FlexKernel(AttentionKernel):
    """`flex_attention`, whose mask operands are the tensors that its two functions capture.

    Attributes:
        steps: The steps from a logit and its four indices to the modified, masked logit.
        result: The variable that holds that logit.
    """

    steps: tuple[_Step, ...] = field(repr=False)
    result: _Variable

    def modify_logits(self, logits: Tensor, masks: Operands, query_indices: Tensor) -> Tensor:
        def modify_logit(*arguments: Tensor) -> Tensor:
            computed_tensors = list(arguments)

            def get_value(variable: _Variable) -> Tensor:
                return (masks if variable.is_captured else computed_tensors)[variable.index]

            for step in self.steps:
                args, kwargs = map_tensors(get_value, (step.args, step.kwargs), _Variable)
                computed_tensors += iterate_tensors(step.function(*args, **kwargs))
            return get_value(self.result)

        examples, heads, _, keys = (
            torch.arange(size, device=logits.device) for size in logits.shape
        )
        query_axis = None if query_indices.ndim == 1 else 0
        function = torch.vmap(modify_logit, (0, None, None, None, 0))
        function = torch.vmap(function, (0, None, None, 0, None))
        function = torch.vmap(function, (0, None, 0, query_axis, None))
        function = torch.vmap(function, (0, 0, None, query_axis, None))
        modified_logits: Tensor = function(logits, examples, heads, query_indices, keys)
        return modified_logits.to(logits.dtype)

    def compute_block(self, operands: Operands, start: int) -> Tensor:
        query, _, value = operands[:3]
        weights = torch._safe_softmax(self._compute_block_logits(operands, start), -1)
        return (weights @ widen_operand(value, query)).to(query.dtype)

    def _compute_block_logits(self, operands: Operands, start: int) -> Tensor:
        query, key, _, *masks = operands
        return self.compute_logits(query, key, masks, create_query_indices(query, start))


@dataclass(frozen=True, kw_only=True)
class _FlexStatisticsKernel(_FlexKernel):
    """The log-sum-exp and the maximum of each query's logits, divided by ln 2, as two channels."""

    is_smooth = False

    def compute_block(self, operands: Operands, start: int) -> Tensor:
        logits = self._compute_block_logits(operands, start)
        return torch.stack([logits.logsumexp(-1), logits.amax(-1)], -1) / math.log(2)


def trace_flex_attention(
    tracer: TorchTracer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `flex_attention` operator of the arguments after `tracer`, which records it.

    The results are the output, and on request each query's log-sum-exp and largest logit.
    """
    # In a trace of some of the examples, a per-example mask would be indexed wrongly.
    mask_batch_size = len(next(iterate_tensors(block_mask)))
    if mask_batch_size not in (1, len(query)):
        raise ValueError(
            f"block_mask must have batch size 1 or {len(query)}, like query, got {mask_batch_size}"
        )
    query, key, value = map(apply_autocast, (query, key, value))
    if not is_fusable(tracer, query, key, value):
        options = scale, kernel_options, score_buffers, mask_buffers
        return math_attention(query, key, value, score_mod, block_mask, *options)

    mask_mod = block_mask[-1]
    with tracer.pause_recording():
        logit = query.new_zeros((), dtype=torch.promote_types(query.dtype, torch.float32))
        indices = [query.new_zeros((), dtype=torch.int64) for _ in range(query.ndim)]
        with _ScoreRecorder([logit, *indices]) as recorder:
            is_visible = mask_mod(*indices, *mask_buffers)
            logit = torch.where(is_visible, score_mod(logit, *indices, *score_buffers), -math.inf)
    operands = query, key, value, *recorder.captured_tensors
    fields: dict[str, Any] = {
        "scale": scale,
        "block_size": choose_block_size(query, key),
        "steps": tuple(recorder.steps),
        "result": recorder.get_variable(logit),
    }
    output = record_kernel(tracer, _FlexKernel(**fields), operands)
    if not (kernel_options["OUTPUT_LOGSUMEXP"] or kernel_options["OUTPUT_MAX"]):
        return output, query.new_empty(0), query.new_empty(0)
    statistics = record_kernel(tracer, _FlexStatisticsKernel(**fields), operands, Other())
    return output, statistics[..., 0], statistics[..., 1]


@contextmanager
def allow_flex_attention_gradients() -> Iterator[None]:
    """Let this thread call `flex_attention` with gradients on a device with no backward kernel."""
    module: Any = sys.modules.get("torch.nn.attention.flex_attention")
    if module is None:
        yield
        return
    tracing_thread_id = threading.get_ident()
    validate_device = module._validate_device

    def validate_detached_device(*tensors: Tensor) -> None:
        if threading.get_ident() == tracing_thread_id:
            tensors = tuple(map(Tensor.detach, tensors))
        validate_device(*tensors)

    try:
        module._validate_device = validate_detached_device
        yield
    finally:
        module._validate_device = validate_device
