"""Equivalent implementations that replace some of PyTorch's operators in a trace or a replay."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# A product with this many times the entries of its left factor, as logits over a large vocabulary
# have, gets its bias in place. Other products do not, since a write is slower to trace and replay.
_MAX_COPIED_EXPANSION = 4
_MAX_SMALL_ENTRY_COUNT = 2**15  # of a product whose copy is negligible at any expansion


def expand_to_axes(sizes: Sequence[int], axis_count: int) -> tuple[int, ...]:
    """Return one stride, padding or dilation for each of `axis_count` spatial axes.

    `sizes` has either one entry per axis or a single entry for all axes.
    """
    return (tuple(sizes) * axis_count)[:axis_count]


def decompose_dropout(x: Tensor, rate: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
    """Return the output and mask of `aten.native_dropout` on `x`, using simpler operators.

    Each entry is zeroed with probability `rate`, unless `is_training` is False.
    """
    if is_training is False:  # None means True
        rate = 0
    mask = torch.rand_like(x) >= rate
    return x * (mask.to(x.dtype) / (1 - rate)), mask


def _scale_tensor(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def _decompose_add_product(
    multiply: Any, addend: Tensor, *factors: Tensor, alpha: float = 1, beta: float = 1
) -> Tensor:
    product = _scale_tensor(multiply(*factors), alpha)
    if not beta:
        return product
    if product.numel() > max(_MAX_SMALL_ENTRY_COUNT, _MAX_COPIED_EXPANSION * factors[0].numel()):
        return product.add_(_scale_tensor(addend, beta))
    return product + _scale_tensor(addend, beta)


def _decompose_addcmul(addend: Tensor, left: Tensor, right: Tensor, value: float = 1) -> Tensor:
    return addend + _scale_tensor(left * right, value)


def _decompose_glu(x: Tensor, dim: int = -1) -> Tensor:
    return x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid()


def _compute_convolution(x: Tensor, kernel: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """Return `aten.convolution(x, kernel, bias, *options)`.

    If only `x` needs a gradient, avoid PyTorch's double backward, which spends most of its time
    differentiating `kernel`.
    """
    is_transposed = options[3]
    if is_transposed or kernel.requires_grad or (bias is not None and bias.requires_grad):
        return torch.convolution(x, kernel, bias, *options)
    return _ConstantKernelConvolution.apply(x, kernel, bias, options)


class _ConstantKernelConvolution(torch.autograd.Function):
    """A convolution whose backward pass is a plain transposed convolution."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor | None, options: Any) -> Tensor:
        ctx.kernel = kernel
        ctx.options = options
        ctx.spatial_shape = x.shape[2:]
        return torch.convolution(x, kernel, bias, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        axis_count = len(ctx.spatial_shape)
        strides, paddings, dilations = (
            expand_to_axes(sizes, axis_count) for sizes in ctx.options[:3]
        )
        groups = ctx.options[-1]
        axes = zip(
            ctx.spatial_shape, ctx.kernel.shape[2:], strides, paddings, dilations, strict=True
        )
        output_padding = [  # the trailing entries of x that no window covers
            (size + 2 * padding - dilation * (kernel_size - 1) - 1) % stride
            for size, kernel_size, stride, padding, dilation in axes
        ]
        options = strides, paddings, dilations, True, output_padding, groups
        return torch.convolution(gradient, ctx.kernel.conj(), None, *options), None, None, None


def _compute_group_norm(x: Tensor, weight: Any, bias: Any, _batch_size: int, *options: Any) -> Any:
    """Return `aten.native_group_norm` of `x`, for any batch size."""
    return aten.native_group_norm.default(x, weight, bias, len(x), *options)


@cache
def create_unfused_recurrence(function: Any) -> Callable[..., Any]:
    """Return a wrapper that runs the recurrent `function` with cuDNN and oneDNN disabled.

    Their fused kernels have no second derivative, and no first derivative in evaluation mode.
    """

    def call_unfused(*args: Any) -> Any:
        backends: Any = torch.backends.mkldnn, torch.backends.cudnn
        previous_flags = [backend.enabled for backend in backends]
        try:
            for backend in backends:
                backend.enabled = False
            return function(*args)
        finally:
            for backend, was_enabled in zip(backends, previous_flags, strict=True):
                backend.enabled = was_enabled

    return call_unfused


# The steps of these fused operators can belong to different blocks, so each step is traced.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: partial(_decompose_add_product, torch.mm),
    aten.addmv.default: partial(_decompose_add_product, torch.mv),
    aten.baddbmm.default: partial(_decompose_add_product, torch.bmm),
    aten.addcmul.default: _decompose_addcmul,
    aten.native_dropout.default: decompose_dropout,
    aten.glu.default: _decompose_glu,
}
# The function that a replay calls in place of each of these traced operators.
REPLAY_OVERRIDES: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _compute_convolution,
    aten.native_group_norm.default: _compute_group_norm,
    # An operand of a replay may have strides for which the traced view does not exist.
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    # Autograd calls `detach` internally. The model's own calls clear `passes_gradient` instead.
    aten.detach.default: aten.alias.default,
}
