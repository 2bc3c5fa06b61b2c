"""Products with a constant float32 matrix on a CPU, by oneDNN.

PyTorch multiplies float32 matrices with MKL, which uses AVX-512 only on Intel's processors. oneDNN
selects its kernels by instruction set, and is about twice as fast on AMD's. A Jacobian product
spends most of its time in products with the weights, so its backward pass receives each weight as a
tensor subclass that redirects them. No other operator pays for the dispatch to Python.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from isometry.torch.arguments import map_tensors

aten = torch.ops.aten

# Below these sizes, the dispatch to Python costs more than the faster kernel saves.
_MIN_MATRIX_ENTRIES = 2**12
_MIN_MULTIPLICATIONS = 2**21
_MATRIX_VIEWS = (aten.detach.default, aten.t.default)


class _OneDnnMatrix(Tensor):
    """An alias of the tensor `matrix`, whose products from the left run in oneDNN."""

    matrix: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, matrix: Tensor) -> Any:
        alias: Any = Tensor._make_subclass(cls, matrix)
        alias.matrix = matrix
        return alias

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator in _MATRIX_VIEWS:
            return cls(operator(args[0].matrix))
        if operator is aten.mm.default and type(args[0]) is Tensor:
            return _multiply_rows(args[0], args[1].matrix)
        args, kwargs = map_tensors(lambda alias: alias.matrix, (args, kwargs or {}), cls)
        return operator(*args, **kwargs)


def wrap_cpu_matrix(tensor: Tensor) -> Tensor:
    """Return an alias of `tensor` whose products use oneDNN, or `tensor` if that does not apply."""
    is_supported = (
        type(tensor) is Tensor
        and tensor.ndim == 2
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and tensor.layout == torch.strided
        and tensor.numel() >= _MIN_MATRIX_ENTRIES
        and (tensor.is_contiguous() or tensor.T.is_contiguous())
    )
    is_enabled = is_supported and torch.backends.mkldnn.enabled and _has_avx512_kernels()
    return _OneDnnMatrix(tensor) if is_enabled else tensor


@cache
def _has_avx512_kernels() -> bool:
    is_available = torch.backends.mkldnn.is_available()
    return is_available and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _multiply_rows(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows @ matrix`. A single row is bound by memory, so MKL is as fast."""
    if len(rows) == 1 or len(rows) * matrix.numel() < _MIN_MULTIPLICATIONS:
        return rows.mm(matrix)
    return torch.ops.mkldnn._linear_pointwise(rows, matrix.T, None, "none", [], "")
