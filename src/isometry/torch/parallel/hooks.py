"""Removal of the hooks and `forward` wrappers with which a sharded module communicates."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isometry.errors import UnsupportedModel
from isometry.torch.arguments import iterate_tensors, map_tensors
from isometry.torch.model_tensors import is_fsdp_module

_DISTRIBUTED_PACKAGES = ("torch.distributed.", "transformers.distributed.")


def remove_distributed_hooks(module: nn.Module) -> None:
    """Make `module` compute on whole parameters in their stored dtype, without communicating."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for hook_id in [key for key, hook in hooks.items() if _is_distributed_function(hook)]:
            del hooks[hook_id]
    while _is_distributed_function(forward := vars(module).get("forward")):
        vars(module)["forward"] = _unwrap_forward(module, forward)
    if _has_mixed_precision(module):
        dtypes = (value.dtype for value in module.parameters() if value.is_floating_point())
        if (dtype := next(dtypes, None)) is not None:
            hook = partial(_cast_inputs, dtype)
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)


def _is_distributed_function(function: Any) -> bool:
    function = getattr(function, "func", function)
    return (getattr(function, "__module__", None) or "").startswith(_DISTRIBUTED_PACKAGES)


def _unwrap_forward(module: nn.Module, forward: Any) -> Any:
    """Return the method of `module` that Transformers' tensor-parallel `forward` wraps."""
    variables = inspect.getclosurevars(forward).nonlocals if inspect.isfunction(forward) else {}
    style = type(variables.get("self"))
    # Expert parallelism also changes attributes of the module, such as its number of experts.
    if "original_forward" not in variables or not style.__module__.endswith(".tensor_parallel"):
        name = style.__name__ if "self" in variables else repr(forward)
        raise UnsupportedModel(
            f"the parallel style {name} of {type(module).__name__} is not supported; expected "
            "FSDP2 or tensor parallelism, without expert parallelism"
        )
    return variables["original_forward"]


def _has_mixed_precision(module: Any) -> bool:
    return is_fsdp_module(module) and module._get_fsdp_state()._mp_policy.param_dtype is not None


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Cast the floating-point tensors in `args` and `kwargs` to the parameters' `dtype`.

    This forward pre-hook for `module` reproduces the cast of a `MixedPrecisionPolicy`.
    """

    def should_cast(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype != dtype

    if not any(map(should_cast, iterate_tensors((args, kwargs)))):
        return None
    return map_tensors(
        lambda tensor: tensor.to(dtype) if should_cast(tensor) else tensor, (args, kwargs)
    )
