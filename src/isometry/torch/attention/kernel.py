"""`AttentionKernel`, which evaluates attention and its derivatives by blocks of queries.

The output row of a query depends on no other query, so only the logits of one block need to exist
at a time. A derivative recomputes them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

# The queries, the keys, the values and any masks. A tangent or a gradient may lack some of them.
type Operands = Sequence[Tensor]
type Tangents = Sequence[Tensor | None]

_FIRST_MASK_INDEX = 3  # among the operands
# The logits of a block have at least this many entries. On a CPU they then fit in the cache, and
# on an accelerator they amortize the kernel launches.
_CPU_BLOCK_ENTRY_COUNT = 2**19
_ACCELERATOR_BLOCK_ENTRY_COUNT = 2**24
# Up to this many logits, autograd stores them, which is faster than a fused call per cotangent.
_MAX_STORED_LOGIT_COUNT = 2**15 - 1


@dataclass(frozen=True, kw_only=True)
class AttentionKernel(ABC):
    """An attention function of operands with the layout (examples, heads, tokens, channels).

    Attributes:
        scale: The factor on the dot products of the queries and the keys.
        block_size: The number of queries in a block.
        is_smooth: Whether a finite difference approximates the derivative.
    """

    scale: float
    block_size: int

    is_smooth: ClassVar[bool] = True

    @abstractmethod
    def modify_logits(self, logits: Tensor, masks: Operands, query_indices: Tensor) -> Tensor:
        """Return `logits`, the rows `query_indices`, after any bias and mask. It may be changed.

        `masks` is the result of `select_mask_rows` for those rows.
        """

    @abstractmethod
    def compute_block(self, operands: Operands, start: int) -> Tensor:
        """Return the output rows from query `start` on, for `operands` from `select_block`.

        Autograd can differentiate the result to any order.
        """

    def select_mask_rows(self, mask: Tensor, query_indices: Tensor | slice) -> Tensor:
        """Return the part of `mask` that the queries `query_indices` read."""
        return mask

    def count_visible_keys(self, query_stop: int) -> int | None:
        """Return how many keys the queries before `query_stop` attend to, or None for all."""
        return None

    def should_run_whole(self, operands: Operands) -> bool:
        """Return whether `compute_fast_block` takes all `operands` at once in linear memory."""
        return False

    def get_fast_block_size(self, operands: Operands) -> int:
        """Return the number of queries of `operands` in a block of `compute_fast_block`."""
        return self.block_size

    def compute_fast_block(self, operands: Operands, start: int) -> Tensor:
        """Return `compute_block(operands, start)`, possibly without a second derivative."""
        return self.compute_block(operands, start)

    def linearize_block(self, operands: Operands, start: int) -> Callable[[Tangents], Tensor]:
        """Return the Jacobian of `compute_block` at `operands` and `start`, as a function."""

        def compute_tangent(tangents: Tangents) -> Tensor:
            with torch.enable_grad():
                leaves = _create_leaves(operands, [tangent is not None for tangent in tangents])
                output = self.compute_block(leaves, start)
                cotangent = torch.zeros_like(output, requires_grad=True)
                gradients = compute_gradients(output, leaves, cotangent, create_graph=True)
                terms = zip(gradients, (item for item in tangents if item is not None), strict=True)
                product = sum((gradient * tangent).sum() for gradient, tangent in terms)
                return compute_gradients(torch.as_tensor(product), [cotangent], None)[0]

        return compute_tangent

    def compute_logits(
        self, query: Tensor, key: Tensor, masks: Operands, query_indices: Tensor
    ) -> Tensor:
        """Return the logits of `key` and `query`, which holds only the rows `query_indices`."""
        return self.modify_logits(self.compute_products(query, key), masks, query_indices)

    def compute_products(self, query: Tensor, key: Tensor) -> Tensor:
        """Return the scaled dot products of the rows of `query` and `key`."""
        return (widen_operand(query, query) * self.scale) @ widen_operand(key, query).mT

    def select_block[T: (Tensor, Tensor | None)](
        self, tensors: Sequence[T], start: int, size: int
    ) -> list[T]:
        """Return the views of `tensors`, one per operand, that `size` queries from `start` read."""
        queries = slice(start, start + size)
        keys = slice(self.count_visible_keys(start + size))

        def select_view(operand_index: int, tensor: Tensor) -> Tensor:
            if operand_index >= _FIRST_MASK_INDEX:
                return self.select_mask_rows(tensor, queries)
            return tensor[..., keys if operand_index else queries, :]

        return [
            tensor if tensor is None else select_view(index, tensor)
            for index, tensor in enumerate(tensors)
        ]

    @torch.no_grad()
    def compute_output(self, operands: Operands) -> Tensor:
        """Return the output for `operands`, without an autograd graph."""
        operands = [operand.detach() for operand in operands]
        if self.should_run_whole(operands):
            return self.compute_fast_block(operands, 0)
        size = self.get_fast_block_size(operands)
        output = _RowBuffer(operands[0].shape[-2])
        for start in range(0, output.row_count, size):
            block = self.select_block(operands, start, size)
            output.write_rows(start, self.compute_fast_block(block, start))
        return output.tensor

    def compute_vjps(self, operands: Operands, cotangents: Operands) -> list[list[Tensor]]:
        """Return the gradients of the `operands` that require one, for each of `cotangents`."""
        flags = [operand.requires_grad for operand in operands]
        totals = [
            [
                _create_accumulator(operand) if operand.requires_grad else None
                for operand in operands
            ]
            for _ in cotangents
        ]
        size = self.get_fast_block_size(operands)
        for start in range(0, operands[0].shape[-2], size):
            leaves = _create_leaves(self.select_block(operands, start, size), flags)
            with torch.enable_grad():
                output = self.compute_fast_block(leaves, start)
            for cotangent, total in zip(cotangents, totals, strict=True):
                gradients = compute_gradients(
                    output, leaves, cotangent[..., start : start + size, :]
                )
                views = [view for view in self.select_block(total, start, size) if view is not None]
                for view, gradient in zip(views, gradients, strict=True):
                    view.add_(gradient)
        return [
            [
                gradient.to(operand.dtype)
                for gradient, operand in zip(total, operands, strict=True)
                if gradient is not None
            ]
            for total in totals
        ]

    def compute_jvps(self, operands: Operands, tangent_sets: Sequence[Tangents]) -> list[Tensor]:
        """Return the derivative of the output at `operands` along each of `tangent_sets`."""
        query = operands[0]

        def widen_operands[T: (Tensor, Tensor | None)](tensors: Sequence[T]) -> list[T]:
            return [
                tensor
                if tensor is None or index >= _FIRST_MASK_INDEX
                else widen_operand(tensor, query).contiguous()
                for index, tensor in enumerate(tensors)
            ]

        operands = widen_operands([operand.detach() for operand in operands])
        tangent_sets = [widen_operands(tangents) for tangents in tangent_sets]
        outputs = [_RowBuffer(query.shape[-2]) for _ in tangent_sets]
        size = self.block_size
        for start in range(0, query.shape[-2], size):
            multiply = self.linearize_block(self.select_block(operands, start, size), start)
            for output, tangents in zip(outputs, tangent_sets, strict=True):
                output.write_rows(start, multiply(self.select_block(tangents, start, size)))
        return [output.tensor for output in outputs]


class _RowBuffer:
    """A `tensor` with `row_count` rows that is allocated when its first rows are written.

    Small results that stayed alive between large temporaries would fragment the heap.
    """

    tensor: Tensor

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count

    def write_rows(self, start: int, rows: Tensor) -> None:
        if not start:
            self.tensor = rows.new_empty((*rows.shape[:-2], self.row_count, rows.shape[-1]))
        self.tensor[..., start : start + rows.shape[-2], :] = rows


def count_stored_logits(query: Tensor, key: Tensor) -> int:
    """Return the number of logits of `query` and `key` if a replay stores them, or else 0."""
    logit_count = math.prod(query.shape[:-1]) * key.shape[-2]
    return logit_count if logit_count <= _MAX_STORED_LOGIT_COUNT else 0


def choose_block_size(query: Tensor, key: Tensor) -> int:
    """Return the number of rows of `query` whose logits with `key` are computed at once.

    Unless they are few, those logits are as large as the keys of all heads.
    """
    if count_stored_logits(query, key):
        return query.shape[-2]
    entry_count = _CPU_BLOCK_ENTRY_COUNT if query.is_cpu else _ACCELERATOR_BLOCK_ENTRY_COUNT
    entries_per_query = math.prod(query.shape[:-2]) * key.shape[-2]
    return max(query.shape[-1], entry_count // entries_per_query)


def expand_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """Return the keys or values `tensor` repeated for each example and head of `query`."""
    if tensor.shape[:-2] == query.shape[:-2]:
        return tensor
    if tensor.shape[-3] not in (1, query.shape[-3]):  # grouped-query attention
        tensor = tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], dim=-3)
    return tensor.expand(*query.shape[:-2], *tensor.shape[-2:])


def widen_operand(tensor: Tensor, query: Tensor) -> Tensor:
    """Return `expand_heads(tensor, query)` in at least float32, as fused kernels accumulate."""
    return expand_heads(tensor.to(torch.promote_types(tensor.dtype, torch.float32)), query)


def create_query_indices(query: Tensor, start: int) -> Tensor:
    """Return the indices of the rows of the block `query`, whose first has the index `start`."""
    return torch.arange(start, start + query.shape[-2], device=query.device)


def compute_gradients(
    output: Tensor, inputs: Operands, cotangent: Tensor | None, create_graph: bool = False
) -> Sequence[Tensor]:
    """Return the gradients of the `inputs` that require one, for `cotangent` at `output`."""
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if not output.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return torch.autograd.grad(
        output,
        inputs,
        cotangent,
        retain_graph=True,
        create_graph=create_graph,
        materialize_grads=True,
    )


def _create_leaves(operands: Operands, requires_grad_flags: Sequence[bool]) -> list[Tensor]:
    pairs = zip(operands, requires_grad_flags, strict=True)
    return [operand.detach().requires_grad_(flag) for operand, flag in pairs]


def _create_accumulator(operand: Tensor) -> Tensor:
    return torch.zeros_like(operand, dtype=torch.promote_types(operand.dtype, torch.float32))
