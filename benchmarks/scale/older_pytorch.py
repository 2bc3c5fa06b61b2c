"""Substitutes for three interfaces of PyTorch 2.16, for a GPU host whose PyTorch is 2.11.

Import this module before `isometry.torch`. It changes nothing on a supported release.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch


def redispatch_function(function: Callable, _types: Any, args: Any, kwargs: Any) -> Any:
    """Call `function`, a member of `torch.nn.functional`, without its own dispatch to a mode."""
    patch = mock.patch("torch.nn.functional.has_torch_function", lambda _: bool(patch.stop()))
    patch.start()
    return function(*args, **kwargs)


def discard_raw_argument(function: Callable) -> Callable:
    """Return `function` with an extra keyword parameter `raw`, which it ignores."""
    return lambda *arguments, raw=False: function(*arguments)


if not hasattr(torch.overrides, "redispatch_function"):
    torch.overrides.redispatch_function = redispatch_function
    for name in ("_get_fp32_precision_getter", "_set_fp32_precision_setter"):
        setattr(torch._C, name, discard_raw_argument(getattr(torch._C, name)))
    backward_class = torch.autograd.function.BackwardCFunction
    backward_class.apply_boxed = backward_class.apply
