"""A tensor without storage, whose values are generated again whenever an operator reads them.

Autograd saves each weight until the backward pass, so a replay on ordinary tensors would hold a
second copy of the model. It saves only this wrapper, and views of it are wrappers too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isometry.torch.arguments import map_tensors


class RegeneratedTensor(Tensor):
    """A view of the tensor that `generate_base` returns on `device`.

    `template` is a meta tensor with the shape, strides, storage offset and dtype of that view.
    """

    generate_base: Callable[[], Tensor]
    template: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, generate_base: Callable[[], Tensor], template: Tensor, device: torch.device
    ) -> RegeneratedTensor:
        tensor = cls._make_wrapper_subclass(
            cls,
            template.shape,
            template.stride(),
            template.storage_offset(),
            dtype=template.dtype,
            device=device,
        )
        tensor.generate_base = generate_base
        tensor.template = template
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RegeneratedTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.is_view and isinstance(source := args[0], cls):
            views = operator(source.template, *args[1:], **kwargs)
            if isinstance(views, list) or views.dtype == source.dtype:
                return map_tensors(
                    lambda view: cls(source.generate_base, view, source.device), views
                )

        def generate_values(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, cls):
                return tensor
            base = tensor.generate_base()
            if operator._schema.is_mutable:  # a write must not reach a memoized base
                base = base.clone()
            return base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        args, kwargs = map_tensors(generate_values, (args, kwargs))
        return operator(*args, **kwargs)
