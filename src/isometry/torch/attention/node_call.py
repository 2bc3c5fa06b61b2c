"""The `AttentionCall` of PyTorch, and the recording of an `AttentionKernel` as one node."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from isometry.graph.primitives import Attend, Precision, Primitive
from isometry.torch.allocation import convert_allocation_errors
from isometry.torch.attention.derivatives import apply_kernel
from isometry.torch.attention.dot_product import DotProductKernel
from isometry.torch.attention.kernel import (
    AttentionKernel,
    Operands,
    compute_gradients,
    count_stored_logits,
)
from isometry.torch.backend import promote_dtype
from isometry.torch.node_calls import TorchCall
from isometry.torch.tracing import TorchTracer

_KERNEL_RANK = 4  # examples, heads, tokens and channels


@dataclass(frozen=True, eq=False)
class TorchAttentionCall(TorchCall):
    """A call of the `AttentionKernel` in `function`. `AttentionCall` documents the methods."""

    function: Any

    @cached_property
    def key(self) -> Hashable:
        return repr((self.function, self.args)), self.passes_gradient

    @convert_allocation_errors
    def __call__(self, operands: Sequence[Tensor], precision: Precision) -> Tensor:
        tensors = self._prepare_operands(operands, 3, precision)
        if count_stored_logits(*tensors[:2]):
            output = self.function.compute_block(self._select_all(tensors), 0)
        else:
            # The check of a custom function's transpose needs an exact product.
            is_exact = self.backend.has_custom_derivatives
            allows_approximation = self.backend.allows_approximate_jvp and not is_exact
            output = apply_kernel(self.function, tensors, allows_approximation)
        return _remove_added_axes(output, operands[0])

    @convert_allocation_errors
    def compute_logits(
        self, operands: Sequence[Tensor], precision: Precision, query_indices: Tensor
    ) -> Tensor:
        query, key, *masks = self._prepare_operands(operands, 2, precision)
        if query_indices.ndim == 1:
            rows = query.index_select(-2, query_indices)
        else:
            query_indices = query_indices.reshape(*query.shape[:-2], -1)
            rows = query.take_along_dim(query_indices[..., None], -2)
        masks = [self.function.select_mask_rows(mask, query_indices) for mask in masks]
        logits = self.function.compute_logits(rows, key, masks, query_indices)
        return _remove_added_axes(logits, operands[0])

    def remove_dropout(self) -> TorchAttentionCall:
        if not (isinstance(self.function, DotProductKernel) and self.function.dropout_rate):
            return self
        return replace(self, function=replace(self.function, dropout_rate=0.0))

    def _select_all(self, operands: Operands) -> list[Tensor]:
        query, key = operands[:2]
        if key.shape[-2] <= query.shape[-2]:  # a slice would only slow the backward pass
            return list(operands)
        return list(self.function.select_block(operands, 0, query.shape[-2]))

    def _prepare_operands(
        self, operands: Operands, sequence_count: int, precision: Precision
    ) -> list[Tensor]:
        """Return `operands` for the kernel, with the first `sequence_count` in `precision`."""
        if not self.passes_gradient:
            operands = [operand.detach() for operand in operands]
        dtype = promote_dtype(self.args[0].dtype, precision)
        sequences = [add_batch_axes(operand.to(dtype)) for operand in operands[:sequence_count]]
        return [*sequences, *operands[sequence_count:]]


def add_batch_axes(tensor: Tensor) -> Tensor:
    """Return `tensor` with leading axes of length 1, up to the rank that fused kernels require."""
    return tensor[(None,) * (_KERNEL_RANK - tensor.ndim)] if tensor.ndim < _KERNEL_RANK else tensor


def record_kernel(
    tracer: TorchTracer,
    kernel: AttentionKernel,
    operands: Operands,
    primitive: Primitive | None = None,
) -> Tensor:
    """Return the output of `kernel` for `operands`, recorded by `tracer` as one node.

    The node's `primitive` is `Attend` by default.
    """
    query, key = operands[:2]

    def compute_output() -> Tensor:
        # The tracer takes any autograd function for one of the model's, with a custom derivative.
        had_custom_derivatives = tracer.backend.has_custom_derivatives
        with torch.autocast(query.device.type, enabled=False):
            output: Tensor = _TracedAttention.apply(kernel, *operands)
        tracer.backend.has_custom_derivatives = had_custom_derivatives
        return output

    output: Tensor = tracer.record_fused_call(
        primitive or Attend(kernel.scale, count_stored_logits(query, key)),
        compute_output,
        kernel,  # type: ignore[arg-type]
        tuple(operands),
        passes_gradient=torch.is_grad_enabled(),
        call_class=TorchAttentionCall,
    )
    return output


class _TracedAttention(torch.autograd.Function):
    """A kernel during the trace, for a model or a loss that itself calls autograd.

    The tracer records the backward pass, which therefore recomputes the weights in full.
    """

    @staticmethod
    def forward(ctx: Any, kernel: AttentionKernel, *operands: Tensor) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(*operands)
        output = kernel.compute_output([*map(add_batch_axes, operands[:3]), *operands[3:]])
        return _remove_added_axes(output, operands[0]).detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        kernel, size = ctx.kernel, ctx.kernel.block_size
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # One tensor may be several operands, each of which needs only its own gradient.
            operands = [operand.view_as(operand) for operand in ctx.saved_tensors]
            tensors = [*map(add_batch_axes, operands[:3]), *operands[3:]]
            blocks = [
                kernel.compute_block(kernel.select_block(tensors, start, size), start)
                for start in range(0, cotangent.shape[-2], size)
            ]
            output = _remove_added_axes(torch.cat(blocks, -2), operands[0])
        gradients = iter(compute_gradients(output, operands, cotangent, create_graph))
        return None, *(next(gradients) if item.requires_grad else None for item in operands)


def _remove_added_axes(tensor: Tensor, query: Tensor) -> Tensor:
    if tensor.ndim == query.ndim:
        return tensor
    return tensor.reshape(*query.shape[:-2], *tensor.shape[-2:])
