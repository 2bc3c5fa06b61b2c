"""An emulated accelerator that records its transfers to and from the host.

Its tensors wrap CPU tensors. They reject `.numpy()`, CPU operands and, like Apple's MPS, float64.
A PyTorch backend cannot be unregistered, so import this module only in a separate process.
"""

import copy
import sys
import types
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

DEVICE_MODULE = types.SimpleNamespace(
    is_initialized=lambda: True,
    is_available=lambda: True,
    _is_in_bad_fork=lambda: False,
    current_device=lambda: 0,
    device_count=lambda: 1,
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device: torch.get_rng_state(),
    set_rng_state=lambda state, device: torch.set_rng_state(state),
    get_amp_supported_dtype=lambda: [torch.float16],
)
_setup_privateuseone_for_python_backend("emulated", DEVICE_MODULE)
DEVICE = torch.device("emulated", 0)
aten = torch.ops.aten
CROSS_DEVICE_OPERATORS = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)
TRANSFERS = []


class Transfer(NamedTuple):
    """A copy between host and device. Each one to the host is a synchronization."""

    is_to_host: bool
    byte_count: int
    location: str  # the innermost line of isometry outside a backend


def record_transfer(is_to_host, byte_count):
    frame = sys._getframe()
    location = "outside isometry"
    while frame:
        _, separator, path = frame.f_code.co_filename.rpartition("/isometry/")
        if separator and not path.endswith("backend.py"):
            location = f"{path}:{frame.f_lineno}"
            break
        frame = frame.f_back
    TRANSFERS.append(Transfer(is_to_host, byte_count, location))


def is_synchronizing(operator, args):
    """Return whether the host must read a value to obtain the result or its shape."""
    if operator is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return operator is aten._linalg_check_errors.default or any(
        tag in operator.tags for tag in tags
    )


class EmulatedTensor(torch.Tensor):
    has_float64 = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        if cpu_tensor.dtype == torch.float64 and not cls.has_float64:
            raise TypeError("this device has no float64")
        layout = cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset()
        wrapper = cls._make_wrapper_subclass(cls, *layout, dtype=cpu_tensor.dtype, device=DEVICE)
        wrapper.cpu_tensor = cpu_tensor
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return emulate_operator(operator, args, dict(kwargs or {}))

    def __repr__(self):
        return f"EmulatedTensor({self.cpu_tensor})"

    def tolist(self):
        record_transfer(True, self.cpu_tensor.nbytes)
        return self.cpu_tensor.tolist()


def emulate_operator(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    wrappers = {id(leaf.cpu_tensor): leaf for leaf in tensors if isinstance(leaf, EmulatedTensor)}
    device = kwargs.get("device")
    is_result_on_device = device.type == DEVICE.type if device else bool(wrappers)
    if not (wrappers or is_result_on_device):
        return operator(*args, **kwargs)
    cpu_operands = [leaf for leaf in tensors if leaf.ndim and not isinstance(leaf, EmulatedTensor)]
    if wrappers and cpu_operands and operator not in CROSS_DEVICE_OPERATORS:
        raise RuntimeError(f"{operator} got tensors on two devices")
    if device:
        kwargs["device"] = torch.device("cpu")
    args, kwargs = tree_map(lambda leaf: getattr(leaf, "cpu_tensor", leaf), (args, kwargs))
    result = operator(*args, **kwargs)
    if not is_result_on_device or (operator is aten.copy_.default and id(args[0]) not in wrappers):
        record_transfer(True, result.nbytes)
        return result
    if is_synchronizing(operator, args):
        record_transfer(True, 8)
    if operator is aten._to_copy.default or operator in CROSS_DEVICE_OPERATORS:
        for operand in cpu_operands:
            record_transfer(False, operand.nbytes)

    def wrap_tensor(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return wrappers[id(leaf)] if id(leaf) in wrappers else EmulatedTensor(leaf)

    return tree_map(wrap_tensor, result)


class EmulationMode(TorchDispatchMode):
    """A mode that intercepts the factory functions, which have no tensor to dispatch on."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return emulate_operator(operator, args, dict(kwargs or {}))


class CpuGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


@contextmanager
def emulate_device():
    """Enable the device, and yield the list that its transfers are appended to."""
    with mock.patch("torch.Generator", CpuGenerator), EmulationMode():
        yield TRANSFERS


def copy_to_device(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                module._parameters[name] = nn.Parameter(parameter.detach().to(DEVICE))
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = buffer.to(DEVICE)
    return model
