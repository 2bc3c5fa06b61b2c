"""Injection of a failure at a chosen function call, source line or tensor allocation."""

import math
import os
import signal
import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import isometry
from isometry.torch import staging_area

SOURCE_DIRECTORY = os.path.dirname(isometry.__file__)


def send_interrupt():
    signal.raise_signal(signal.SIGINT)


def raise_memory_error():
    raise MemoryError("injected")


def limit_cache(available_bytes):
    """Return a context in which `init_` sees `available_bytes` free, even for a tiny tensor."""
    return mock.patch.multiple(
        staging_area,
        get_available_bytes=lambda device: available_bytes,
        _MIN_REGENERATED_BYTES=0,
        _RETRY_DELAYS_SECONDS=(0.0, 0.0),
        gc=mock.Mock(),  # a collection takes most of a second
    )


class StepInjector:
    """A tracer that calls `inject` at the step `index` of a function.

    A step is a function call in the package's source. Each source line is a step too, either
    throughout if `every_line` is set, or else from the start of the commit. With `from_commit`,
    `index` counts from the start of the commit.
    """

    def __init__(self, inject=None, index=None, every_line=False, from_commit=False):
        self.step_count = 0
        self.commit_index = None
        self._inject = inject
        self._index = index
        self._every_line = every_line
        self._from_commit = from_commit

    def run_function(self, function):
        """Return the result of `function()`, executed under this tracer."""
        previous_tracer = sys.gettrace()
        sys.settrace(self._trace_step)
        try:
            return function()
        finally:
            sys.settrace(previous_tracer)

    def _trace_step(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(SOURCE_DIRECTORY):
            return None
        if self.commit_index is None and frame.f_code.co_name == "_run_actions":
            self.commit_index = self.step_count
        if event in ("call", "line"):
            self.step_count += 1
            first_index = self.commit_index if self._from_commit else 0
            if first_index is not None and self.step_count - 1 - first_index == self._index:
                self._inject()
        return self._trace_step if self._every_line or self.commit_index is not None else None


class AllocationInjector(TorchDispatchMode):
    """A dispatch mode that makes `failure_count` tensor allocations fail, from `index` on."""

    def __init__(self, index=sys.maxsize, failure_count=math.inf):
        super().__init__()
        self.allocation_count = 0
        self._index = index
        self._failure_count = failure_count

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # avoids importing the compiler

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(
            result.alias_info is None and isinstance(result.type, torch.TensorType)
            for result in operator._schema.returns
        ):
            self.allocation_count += 1
            if 0 < self.allocation_count - self._index <= self._failure_count:
                raise torch.OutOfMemoryError("injected")
        return operator(*args, **(kwargs or {}))
