"""The statistics that a BatchNorm uses in a trace.

They are local to the process. In evaluation mode they are also held constant, so that each example
has its own Jacobian.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from isometry.errors import UnsupportedModel
from isometry.graph.backend import Backend
from isometry.torch.tracing import TorchTracer

_OPTION_NAMES = "training", "momentum", "eps"
_DEFAULT_EPS = 1e-5
# For each BatchNorm function, the names of its positional parameters.
BATCH_NORM_SIGNATURES: dict[Any, tuple[str, ...]] = {
    nn.functional.batch_norm: (
        "input", "running_mean", "running_var", "weight", "bias", *_OPTION_NAMES,
    ),
    torch.batch_norm: ("input", "weight", "bias", "running_mean", "running_var", *_OPTION_NAMES),
}  # fmt: skip


def is_batch_norm(module: nn.Module | None) -> bool:
    """Return whether `module` is any of PyTorch's BatchNorm layers."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


class BatchNormTracking:
    """A record of which BatchNorm layers have never updated their running statistics.

    Such a layer does not normalize in evaluation mode, unlike in training. The layers among
    `modules` are read together, in one transfer by `backend`.
    """

    def __init__(self, modules: Iterable[nn.Module], backend: Backend) -> None:
        self._backend = backend
        # A trace replaces the buffers, and may update them, so the originals are kept.
        self._unread_buffers = {
            module: _get_tracking_buffers(module) for module in modules if is_batch_norm(module)
        }
        self._is_untrained: dict[nn.Module, bool] = {}

    def is_untrained(self, module: nn.Module | None) -> bool:
        """Return whether `module` is a BatchNorm whose running statistics were never updated."""
        if module is None or not is_batch_norm(module):
            return False
        if module not in self._is_untrained:
            self._unread_buffers.setdefault(module, _get_tracking_buffers(module))
            flags = [[buffer.any() for buffer in pair] for pair in self._unread_buffers.values()]
            for layer, values in zip(
                self._unread_buffers, self._backend.to_host(flags), strict=True
            ):
                self._is_untrained[layer] = not any(values)
            self._unread_buffers.clear()
        return self._is_untrained[module]


def _get_tracking_buffers(module: nn.Module) -> list[Tensor]:
    """Return the count and the mean of `module`. Old checkpoints have a mean but no count."""
    buffers = (getattr(module, name, None) for name in ("num_batches_tracked", "running_mean"))
    return [buffer for buffer in buffers if isinstance(buffer, Tensor)]


def disable_synchronization(module: nn.Module) -> None:
    """Make `module` use this process's batch statistics, if it is a `SyncBatchNorm` in training.

    In evaluation mode and without running statistics, the layer uses batch statistics and enters
    no collective. This also holds for subclasses. The caller restores the flag and the buffers.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if is_distributed and isinstance(module, nn.SyncBatchNorm) and module.training:
        module.training = False
        module.running_mean = module.running_var = None


class BatchStatisticsCache:
    """The variance and mean of each BatchNorm call, from the first trace, which has the full batch.

    Later traces, on fewer examples, reuse these statistics. `tracking` identifies the layers that
    need them although they are in evaluation mode.
    """

    def __init__(self, tracking: BatchNormTracking) -> None:
        self._tracking = tracking
        self._statistics: dict[tuple[nn.Module | None, int], tuple[Tensor, Tensor]] = {}
        self._call_counts: Counter[nn.Module | None] = Counter()  # in the current trace

    @property
    def is_empty(self) -> bool:
        """Whether no BatchNorm has used batch statistics."""
        return not self._statistics

    def start_trace(self) -> None:
        """Restart the count that tells repeated calls of one module apart."""
        self._call_counts.clear()

    def apply_batch_norm(
        self, tracer: TorchTracer, function: Any, args: Any, kwargs: Any
    ) -> Tensor:
        """Return `function(*args, **kwargs)`, with batch statistics as constants for `tracer`."""
        arguments = dict(zip(BATCH_NORM_SIGNATURES[function], args, strict=False)) | kwargs
        x = arguments["input"]
        path, module = tracer.module_stack[-1]
        with tracer.pause_recording():
            uses_batch_statistics = arguments.get("training") or self._tracking.is_untrained(module)
        if not uses_batch_statistics:
            return function(*args, **kwargs)
        self._call_counts[module] += 1
        key = module, self._call_counts[module]
        if key not in self._statistics:
            if x.numel() == x.shape[1]:
                raise UnsupportedModel(
                    f"BatchNorm {path!r} must use batch statistics, but its input of shape "
                    f"{tuple(x.shape)} has one value per channel; x needs more than one example"
                )
            axes = [0, *range(2, x.ndim)]
            with tracer.pause_recording():
                self._statistics[key] = torch.var_mean(x.detach(), axes, correction=0)
        variance, mean = self._statistics[key]
        weight, bias = arguments.get("weight"), arguments.get("bias")
        eps = arguments.get("eps", _DEFAULT_EPS)
        return nn.functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)
