"""Tracing of `scaled_dot_product_attention` as one node."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from isometry.graph.primitives import Constant
from isometry.torch.attention.dot_product import DotProductKernel
from isometry.torch.attention.kernel import choose_block_size
from isometry.torch.attention.node_call import add_batch_axes, record_kernel
from isometry.torch.model_tensors import is_dtensor
from isometry.torch.tracing import TorchTracer

DOT_PRODUCT_ATTENTION_FUNCTIONS = (
    torch.nn.functional.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes
_MAX_DROPOUT_SEED = 2**31


def trace_dot_product_attention(
    tracer: TorchTracer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return `scaled_dot_product_attention` of the arguments after `tracer`, which records it.

    The call is one node, unless its operands are unusual or invalid. PyTorch's unfused
    implementation then runs, which dispatches each step and reports any error.
    """
    masks = [] if attn_mask is None else [attn_mask]
    query, key, value, *masks = map(apply_autocast, (query, key, value, *masks))
    if not (
        0 <= dropout_p < 1
        and not (is_causal and masks)
        and is_fusable(tracer, query, key, value)
        and _are_compatible(query, key, value, masks, enable_gqa)
    ):
        options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, **options
            )
    with tracer.pause_recording():
        seed = int(torch.randint(_MAX_DROPOUT_SEED, (), device="cpu")) if dropout_p else 0
    kernel = DotProductKernel(
        scale=1 / math.sqrt(query.shape[-1]) if scale is None else float(scale),
        block_size=choose_block_size(query, key),
        is_causal=bool(is_causal),
        dropout_rate=float(dropout_p),
        dropout_seed=seed,
        device=query.device,
        mask_dtype=next((mask.dtype for mask in masks if mask.is_floating_point()), None),
    )
    masks = [_prevent_promotion(tracer, add_batch_axes(mask), key) for mask in masks]
    return record_kernel(tracer, kernel, (query, key, value, *masks))


def apply_autocast(tensor: Tensor) -> Tensor:
    """Return `tensor` in the dtype to which the model's own autocast converts it for attention."""
    device_type = tensor.device.type
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_eligible and torch.is_autocast_enabled(device_type):
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor


def is_fusable(tracer: TorchTracer, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether `query`, `key` and `value` are plain tensors that depend on the input.

    Learned queries or keys are the weights of a dense layer, which only an unfused trace shows.
    Their number is fixed, so that trace is linear in the tokens too.
    """
    return not torch._C._are_functorch_transforms_active() and all(
        tensor.is_floating_point()
        and tensor.ndim >= 2
        and tensor.numel()
        and not (tensor.is_nested or is_dtensor(tensor))
        and tracer.is_input_dependent(tensor)
        for tensor in (query, key, value)
    )


def _are_compatible(
    query: Tensor, key: Tensor, value: Tensor, masks: list[Tensor], enable_gqa: bool
) -> bool:
    """Return whether the dtypes agree, and all shapes broadcast to the heads of `query`."""
    logits_shape = (*query.shape[:-1], key.shape[-2])
    batch_shapes = [key.shape[:-2], value.shape[:-2]]
    if enable_gqa:
        if query.ndim < 3 or any(
            not shape or query.shape[-3] % shape[-1] for shape in batch_shapes
        ):
            return False
        batch_shapes = [torch.Size((*shape[:-1], 1)) for shape in batch_shapes]
    return (
        query.dtype == key.dtype == value.dtype
        and query.shape[-1] == key.shape[-1]
        and key.shape[-2] == value.shape[-2]
        and all(_is_broadcastable(shape, query.shape[:-2]) for shape in batch_shapes)
        and all(_is_broadcastable(mask.shape, logits_shape) for mask in masks)
        and all(mask.dtype in (torch.bool, torch.float32, query.dtype) for mask in masks)
    )


def _is_broadcastable(shape: tuple[int, ...], target_shape: tuple[int, ...]) -> bool:
    lengths = zip(reversed(shape), reversed(target_shape), strict=False)
    return len(shape) <= len(target_shape) and all(size in (1, full) for size, full in lengths)


def _prevent_promotion(tracer: TorchTracer, mask: Tensor, key: Tensor) -> Tensor:
    """Return a constant additive `mask` that is larger than `key` as integers with the same bits.

    A replay in a higher precision would otherwise copy the whole mask to a wider dtype.
    """
    if not (mask.is_floating_point() and mask.numel() > key.numel()):
        return mask
    is_constant = isinstance(tracer.get_node(mask).primitive, Constant)
    return mask.view(_INTEGER_DTYPES[mask.itemsize]) if is_constant else mask
