"""The activation wrapper of `init_(method="shaped")`, for Deep Kernel Shaping."""

import sys
from dataclasses import astuple, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from isometry.errors import UnsupportedModel
from isometry.graph.activations import identify_block_activation
from isometry.initialization.activation_plan import ActivationPlan
from isometry.initialization.shaping import ActivationShape, compute_activation_shape

# Migration: a shaped model that release 0.2.0 pickled names its parameters' class by this path.
# Unpickling imports the present module first, for `Shaped`.
_RELEASE_0_2_MODULE = ModuleType("isometry.models.planning.shaping")
vars(_RELEASE_0_2_MODULE)["Shape"] = ActivationShape
sys.modules[_RELEASE_0_2_MODULE.__name__] = _RELEASE_0_2_MODULE


class Shaped(nn.Module):
    """An activation module phi with an affine transformation of its input and of its output.

    It computes gain * (phi(scale * x + shift) + offset + leak * x), with the constants in `shape`.
    `init_(method="shaped")` wraps each activation module of a model in one.

    The state dict stores `shape` under the key `_extra_state`, so a strict load into a model that
    is not shaped fails. `shape` is not a buffer, since casting the model would round it.

    Args:
        activation: The module phi.
        shape: The constants `gain`, `scale`, `shift`, `offset` and `leak`.

    Example:
        >>> module = Shaped(nn.ReLU(), ActivationShape(gain=2.0, leak=0.5))
        >>> module(torch.tensor([-1.0, 1.0])).tolist()
        [-1.0, 3.0]
    """

    def __init__(self, activation: nn.Module, shape: ActivationShape) -> None:
        super().__init__()
        self.activation = activation
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        """Return the transformed activation of `x`."""
        shape = self.shape
        y = self.activation(shape.scale * x + shape.shift) + shape.offset
        return shape.gain * (y + shape.leak * x if shape.leak else y)

    def get_extra_state(self) -> Tensor:
        """Return the fields of `shape` as a tensor, the only type that safetensors stores."""
        return torch.tensor(astuple(self.shape), dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Set `shape` from `state`, unless `state` is the current shape in a lower precision."""
        if not torch.equal(self.get_extra_state().to(state.dtype), state.cpu()):
            self.shape = ActivationShape(*state.tolist())

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Release 0.2.0 saved no shape. `state_dict` is PyTorch's copy of the caller's dict.
        state_dict.setdefault(f"{prefix}_extra_state", self.get_extra_state())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        """Return the text of `shape`, for the module's `repr`."""
        return repr(self.shape)


def create_wrappers(model: nn.Module, plan: ActivationPlan) -> dict[nn.Module, Shaped]:
    """Return a `Shaped` wrapper for each activation module of `model` that `plan` lists."""
    wrappers = {}
    for block in plan.activations:
        module = model.get_submodule(block.nodes[0].path)
        if isinstance(module, Shaped):
            continue
        if module is model or next(module.parameters(), None) is not None:
            raise UnsupportedModel(
                f"method='shaped' replaces activation modules, but {block.label} is a function "
                "call or has parameters. Make it a module such as nn.GELU, or use method='auto'."
            )
        activation, scale = identify_block_activation(block)  # the module is scale * activation
        shape = compute_activation_shape(activation, plan.get_depth(block))
        module_shape = replace(
            shape, gain=shape.gain / scale, offset=shape.offset * scale, leak=shape.leak * scale
        )
        wrappers[module] = Shaped(module, module_shape)
    return wrappers


def install_wrappers(model: nn.Module, wrappers: dict[nn.Module, Shaped]) -> None:
    """Replace each submodule of `model` that is a key of `wrappers` with its wrapper."""
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and module in wrappers:
            model.set_submodule(path, wrappers[module].train(module.training))
