"""The kernel of `scaled_dot_product_attention`, which uses PyTorch's fused kernels where it can.

With logits S, weights P = softmax(S) and a dropout mask M, the output is (P * M) V. Its tangent is

    (P * M) dV + (dP * M) V,    dP = P * (dS - rowsum(P * dS)),
    dS = scale (dQ K^T + Q dK^T) + dB,

where B is an additive mask, and * is elementwise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from isometry.torch.attention.kernel import (
    AttentionKernel,
    Operands,
    Tangents,
    create_query_indices,
    expand_heads,
    widen_operand,
)

_FUSED_DEVICE_TYPES = ("cpu", "cuda", "xpu")  # which can report the kernel that they would select


@dataclass(frozen=True, kw_only=True)
class DotProductKernel(AttentionKernel):
    """`scaled_dot_product_attention` with fixed options, and with at most one mask operand.

    Attributes:
        is_causal: Whether query i attends to the keys up to i only.
        dropout_rate: The probability of zeroing a weight. A fused kernel does not reveal its
            dropout mask, which the tangent needs, so none runs with dropout.
        dropout_seed: The seed of the dropout mask.
        device: The device of the trace. It samples the dropout mask, so that a replay on another
            device has the same one.
        mask_dtype: The dtype of an additive mask. The operand may hold its bits as integers.
    """

    is_causal: bool
    dropout_rate: float
    dropout_seed: int
    device: torch.device
    mask_dtype: torch.dtype | None

    def select_mask_rows(self, mask: Tensor, query_indices: Tensor | slice) -> Tensor:
        if not _has_query_axis(mask):
            return mask
        if isinstance(query_indices, slice):
            return mask[..., query_indices, :]
        if query_indices.ndim == 1:
            return mask.index_select(-2, query_indices)
        rows = mask.expand(*query_indices.shape[:-1], *mask.shape[-2:])
        return rows.gather(
            -2, query_indices[..., None].expand(*query_indices.shape, rows.shape[-1])
        )

    def count_visible_keys(self, query_stop: int) -> int | None:
        return query_stop if self.is_causal else None

    def modify_logits(self, logits: Tensor, masks: Operands, query_indices: Tensor) -> Tensor:
        if self.is_causal:
            masks = [
                torch.arange(logits.shape[-1], device=logits.device) <= query_indices[..., None]
            ]
        for mask in masks:
            logits = logits.add_(self._to_bias(mask, logits.dtype))
        return logits

    def compute_block(self, operands: Operands, start: int) -> Tensor:
        query, _, value = operands[:3]
        weights = self._compute_weights(operands, start)
        if self.dropout_rate:
            weights = weights * self._sample_dropout_mask(weights, start)
        return (weights @ widen_operand(value, query)).to(query.dtype)

    def linearize_block(self, operands: Operands, start: int) -> Callable[[Tangents], Tensor]:
        query, key, value = operands[:3]
        weights = self._compute_weights(operands, start)
        dropout_mask = self._sample_dropout_mask(weights, start) if self.dropout_rate else None
        kept_weights = weights if dropout_mask is None else weights * dropout_mask

        def compute_tangent(tangents: Tangents) -> Tensor:
            query_tangent, key_tangent, value_tangent, *bias_tangents = tangents
            tangent = self._compute_product_tangent(query, key, query_tangent, key_tangent)
            for bias_tangent in bias_tangents:
                if bias_tangent is not None:
                    tangent.add_(bias_tangent)
            tangent.mul_(weights)  # dS becomes dP * M in place
            tangent.addcmul_(weights, tangent.sum(-1, keepdim=True), value=-1)
            if dropout_mask is not None:
                tangent.mul_(dropout_mask)
            output = tangent @ value
            return output if value_tangent is None else output.add_(kept_weights @ value_tangent)

        return compute_tangent

    def should_run_whole(self, operands: Operands) -> bool:
        """Return whether a fused kernel accepts `operands` without a copy of a full-size mask."""
        return not self._should_convert_mask(operands) and self._can_fuse(operands, 0)

    def get_fast_block_size(self, operands: Operands) -> int:
        """Return as many queries as make a block's mask as large as its logits would be."""
        query, _, _, *masks = operands
        first_block = self.select_block(operands, 0, self.block_size)
        if not (masks and self._can_fuse(first_block, 0)):
            return self.block_size
        return self.block_size * math.prod(query.shape[:-2]) // math.prod(masks[0].shape[:-2])

    def compute_fast_block(self, operands: Operands, start: int) -> Tensor:
        arguments = self._find_fused_arguments(operands, start)
        if arguments is None:
            return self.compute_block(operands, start)
        return torch.nn.functional.scaled_dot_product_attention(**arguments)

    def _compute_product_tangent(
        self, query: Tensor, key: Tensor, query_tangent: Tensor | None, key_tangent: Tensor | None
    ) -> Tensor:
        """Return scale (dQ K^T + Q dK^T), in which an absent tangent is zero."""
        if query_tangent is None:
            query_tangent = torch.zeros_like(query)
        tangent = (self.scale * query_tangent) @ key.mT
        if key_tangent is not None:
            factors = query.flatten(0, -3), key_tangent.flatten(0, -3).mT
            tangent.flatten(0, -3).baddbmm_(*factors, alpha=self.scale)
        return tangent

    def _can_fuse(self, operands: Operands, start: int) -> bool:
        return self._find_fused_arguments(operands, start) is not None

    def _should_convert_mask(self, operands: Operands) -> bool:
        """Return whether a fused kernel needs a converted copy of a queries x keys mask."""
        query, _, _, *masks = operands
        return any(
            _has_query_axis(mask) and self._view_mask(mask).dtype != query.dtype for mask in masks
        )

    def _find_fused_arguments(self, operands: Operands, start: int) -> dict[str, Any] | None:
        """Return the arguments with which a fused kernel computes the block at `start`, if any."""
        query, key, value, *masks = operands
        if (
            self.dropout_rate
            or (self.is_causal and start)
            or query.device.type not in _FUSED_DEVICE_TYPES
            or any(mask.requires_grad for mask in masks)
        ):
            return None
        query, key, value = map(_to_unit_stride, (query, key, value))
        arguments: dict[str, Any] = {
            "query": query,
            "key": key,
            "value": value,
            "attn_mask": self._to_bias(masks[0], query.dtype) if masks else None,
            "is_causal": self.is_causal,
            "scale": self.scale,
            "enable_gqa": key.shape[-3] != query.shape[-3],
        }
        if _has_fused_kernel(arguments):
            return arguments
        # Some kernels support neither grouped queries nor broadcasting.
        arguments |= {
            "key": expand_heads(key, query),
            "value": expand_heads(value, query),
            "enable_gqa": False,
        }
        return arguments if _has_fused_kernel(arguments) else None

    def _view_mask(self, mask: Tensor) -> Tensor:
        """Return `mask` as booleans or as real numbers, without a copy."""
        if self.mask_dtype is None or mask.is_floating_point():
            return mask
        return mask.view(self.mask_dtype)

    def _to_bias(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the term of `dtype` that `mask` adds to the logits."""
        mask = self._view_mask(mask)
        if mask.dtype == torch.bool:
            return torch.where(mask, mask.new_zeros((), dtype=dtype), -math.inf)
        return mask.to(dtype)

    def _compute_weights(self, operands: Operands, start: int) -> Tensor:
        query, key, _, *masks = operands
        if self.is_causal and start:  # the keys before `start` are visible to the whole block
            logits = self.compute_products(query, key)
            self.modify_logits(logits[..., start:], masks, create_query_indices(query, 0))
        else:
            logits = self.compute_logits(query, key, masks, create_query_indices(query, start))
        # A query whose keys are all masked has zero weights, as in PyTorch's kernels.
        return torch._safe_softmax(logits, -1) if masks else logits.softmax(-1)

    def _sample_dropout_mask(self, weights: Tensor, start: int) -> Tensor:
        """Return the factors on `weights`, the block at `start`. They are equal in every call."""
        generator = torch.Generator(self.device).manual_seed(self.dropout_seed + start)
        noise = torch.rand(
            weights.shape, generator=generator, dtype=torch.float32, device=self.device
        )
        mask = noise.ge_(self.dropout_rate).to(weights.device).to(weights.dtype)
        return mask.div_(1 - self.dropout_rate)


def _has_query_axis(mask: Tensor) -> bool:
    return mask.shape[-2] > 1


def _to_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _has_fused_kernel(arguments: dict[str, Any]) -> bool:
    return torch._fused_sdp_choice(**arguments) != SDPBackend.MATH.value
