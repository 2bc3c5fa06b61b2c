"""The bounds on the memory of a trace: no saved activations, and an optional limit in bytes."""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from isometry.graph.adapter import TraceMemoryError
from isometry.graph.primitives import Contract, Convolve, Elementwise, Reduce
from isometry.torch.arguments import iterate_tensors
from isometry.torch.operator_overrides import expand_to_axes
from isometry.torch.operators import classify_operator, get_schema


class SavedTensorPolicy:
    """The decision whether autograd keeps the tensors that it saves during a trace.

    A trace runs with gradients enabled, since a model may behave differently without them. It has
    no backward pass, so it discards the saved tensors, and needs no more memory than inference.

    Attributes:
        keeps_tensors: Whether the model or the loss was found to differentiate something itself.
            The trace that found this is invalid, and must be repeated.
    """

    def __init__(self) -> None:
        self.keeps_tensors = False

    @contextmanager
    def discard_tensors(self) -> Iterator[None]:
        """Discard the tensors that autograd saves, unless `keeps_tensors` is set."""
        if self.keeps_tensors:
            yield
            return
        try:
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, self._reject_unpacking):
                yield
        except RuntimeError as error:
            self.keeps_tensors |= "saved tensor hooks" in str(error)  # `torch.func` forbids them
            raise

    def _reject_unpacking(self, _: None) -> NoReturn:
        self.keeps_tensors = True
        raise RuntimeError("the trace discarded a tensor that this backward pass needs")


class AllocationLimit:
    """A count of the bytes in the live tensors that a trace has created, limited to `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._live_bytes = 0
        self._live_storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}  # by id

    def validate_call(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Raise `TraceMemoryError` if the result of `operator` would exceed the limit."""
        schema = get_schema(operator)
        if not (schema.is_view or schema.written_keys or schema.name.startswith("_unsafe_")):
            self._validate_total(self._live_bytes + self._estimate_bytes(operator, args, kwargs))

    def add_results(self, output: Any, args: Sequence[Any]) -> None:
        """Count the storages in `output`, other than those of `args`, until they are freed."""
        operand_ids = {id(storage) for storage in _iterate_storages(args)}
        for storage in _iterate_storages(output):
            if id(storage) not in operand_ids and id(storage) not in self._live_storages:
                self._add_storage(storage)
        self._validate_total(self._live_bytes)

    def _add_storage(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        byte_count = storage.nbytes()

        def remove_storage(_: object) -> None:
            self._live_bytes -= byte_count
            del self._live_storages[key]

        self._live_bytes += byte_count
        self._live_storages[key] = weakref.ref(storage, remove_storage)

    def _validate_total(self, required_bytes: int) -> None:
        if required_bytes > self._max_bytes:
            raise TraceMemoryError(required_bytes, self._max_bytes)

    def _estimate_bytes(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
        """Return the size of the result of `operator`, from the shapes of `args` and `kwargs`.

        An operator without a rule is taken to return as many entries as its largest activation.
        """
        tensors = list(iterate_tensors(args))
        entry_count = _count_result_entries(operator, args, tensors)
        if entry_count is None:
            sizes = (tensor.numel() for tensor in tensors if self._is_activation(tensor))
            entry_count = max(sizes, default=0)
        dtype = kwargs.get("dtype")
        if dtype is None and get_schema(operator).name in ("eq", "ne", "lt", "le", "gt", "ge"):
            dtype = torch.bool
        if dtype is None:
            dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
            dtypes += [tensor.dtype for tensor in tensors]
            dtype = dtypes[0] if dtypes else torch.get_default_dtype()
        return entry_count * int(dtype.itemsize)

    def _is_activation(self, tensor: Tensor) -> bool:
        return any(id(storage) in self._live_storages for storage in _iterate_storages([tensor]))


def _iterate_storages(values: Any) -> Iterator[torch.UntypedStorage]:
    for tensor in iterate_tensors(values):
        if tensor.layout == torch.strided:
            yield tensor.untyped_storage()


def _count_result_entries(operator: Any, args: Sequence[Any], tensors: list[Tensor]) -> int | None:
    """Return the number of entries of `operator(*args)`, or None if it has no rule here.

    The rules cover the operators whose result can be much larger than their operands `tensors`.
    """
    schema = get_schema(operator)
    arguments = dict(zip(schema.argument_names, args, strict=False))
    for name in ("size", "repeats", "output_size"):
        if isinstance(lengths := arguments.get(name), list):
            if name == "repeats":
                return math.prod(lengths) * tensors[0].numel()
            outer_shape = tensors[0].shape[: -len(lengths)] if name == "output_size" else ()
            return math.prod(lengths) * math.prod(outer_shape)
    if schema.name in ("cat", "stack"):
        return sum(tensor.numel() for tensor in tensors)
    if schema.name == "embedding":
        return tensors[1].numel() * tensors[0].shape[1]
    match classify_operator(operator, args):
        case Elementwise():
            rank = max((tensor.ndim for tensor in tensors), default=0)
            shapes = ((1,) * (rank - tensor.ndim) + tuple(tensor.shape) for tensor in tensors)
            return math.prod(map(max, zip(*shapes, strict=True)))
        case Contract((left_axes, right_axes), (_, batch_axes)):
            left, right = (tensor.shape for tensor in tensors[:2])
            lengths = [length for axis, length in enumerate(left) if axis not in left_axes]
            bound_axes = right_axes + batch_axes
            lengths += [length for axis, length in enumerate(right) if axis not in bound_axes]
            return math.prod(lengths)
        case Convolve() as convolution:
            return _count_convolution_entries(convolution, args)
        case Reduce():
            return 0
        case _:
            return None


def _count_convolution_entries(convolution: Convolve, args: Sequence[Any]) -> int:
    (batch_size, _, *input_shape), kernel_shape = args[0].shape, args[1].shape
    output_padding = expand_to_axes(args[7], len(input_shape))
    lengths = [batch_size, kernel_shape[convolution.kernel_axes[0]]]
    for axis, length in enumerate(input_shape):
        stride = convolution.stride[axis]
        window = convolution.dilation[axis] * (kernel_shape[2 + axis] - 1) + 1
        margin = window - 2 * convolution.padding[axis]
        if convolution.transposed:
            lengths.append((length - 1) * stride + margin + output_padding[axis])
        else:
            lengths.append((length - margin) // stride + 1)
    return math.prod(lengths) * (convolution.groups if convolution.transposed else 1)
