"""Dequantization of weights, and detection of the operators that quantize a layer's input.

A layer with quantized weights alone has the Jacobian of its dequantized weights. A layer that also
quantizes its input is piecewise constant, so autograd gives it a zero or meaningless derivative.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from isometry.torch.arguments import iterate_tensors


def is_wrapper_class(tensor_class: type) -> bool:
    """Return whether the instances of `tensor_class` store their values in other tensors."""
    return hasattr(tensor_class, "__tensor_flatten__")


def is_quantized(tensor: Any) -> bool:
    """Return whether `tensor` is an 8-bit tensor, or wraps an 8-bit or integer tensor."""
    if not is_wrapper_class(type(tensor)):
        return bool(tensor.is_quantized) or _is_8_bit(tensor.dtype)
    inner_tensors = iterate_tensors(
        [getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]]
    )
    return any(is_quantized(inner) or inner.dtype == torch.int32 for inner in inner_tensors)


def has_dequantize_method(tensor: Any) -> bool:
    """Return whether `tensor` is of a wrapper subclass that defines its own `dequantize`."""
    tensor_class = type(tensor)
    return is_wrapper_class(tensor_class) and tensor_class.dequantize is not Tensor.dequantize


def to_dequantized(tensor: Tensor) -> Tensor:
    """Return `tensor` detached, and as a plain tensor if `has_dequantize_method(tensor)`."""
    tensor = tensor.detach()
    return tensor.dequantize().to(tensor.dtype) if has_dequantize_method(tensor) else tensor


def is_quantizing_call(operator: Any, output: Any, is_in_wrapper_call: bool) -> bool:
    """Return whether `operator`, which returned `output`, quantizes its floating-point operands.

    A cast to 8 bits counts only if `is_in_wrapper_call`, which means that a wrapper subclass made
    the cast. The model's own cast is a part of its function, such as the creation of a mask.
    """
    if isinstance(output, Tensor) and not (is_in_wrapper_call or output.is_quantized):
        return _is_quantized_kernel(operator)
    return _is_quantized_kernel(operator) or any(
        tensor.is_quantized or (is_in_wrapper_call and _is_8_bit(tensor.dtype))
        for tensor in iterate_tensors(output)
    )


def _is_8_bit(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 and dtype != torch.bool


@cache
def _is_quantized_kernel(operator: Any) -> bool:
    """Return whether `operator` is a kernel of `torch.ao`, which quantizes its input internally."""
    return "quantized" in operator.name()
