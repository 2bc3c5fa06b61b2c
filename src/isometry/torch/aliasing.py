"""Detection of the parameters and buffers of a model that occupy the same memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from isometry.graph.primitives import Axes

# The exact overlap test is NP-hard. Past this many candidate solutions, overlap is assumed.
_MAX_OVERLAP_WORK = 100_000


@dataclass(frozen=True)
class Tie:
    """The description of a tied parameter as a view of the parameter named `owner`.

    The view is a permutation of the axes if `order` is set. Otherwise it has `shape`, `strides`
    and `offset` in the owner's entries, flattened in the order of their addresses.
    """

    owner: str
    order: Axes | None
    memory_order: Axes
    shape: Axes
    strides: Axes
    offset: int

    @property
    def is_identity(self) -> bool:
        return self.order == tuple(range(len(self.shape)))

    def create_view(self, owner_values: Tensor) -> Tensor:
        """Return the tied parameter's values, given `owner_values` in any layout."""
        if self.order is not None:
            return owner_values.permute(self.order)
        flat = owner_values.permute(self.memory_order).contiguous().view(-1)
        return flat[self.offset :].as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class Aliasing:
    """The sharing of memory among a model's tensors.

    Attributes:
        ties: For each parameter that is a view of another parameter, that view.
        conflicts: For each tensor that cannot be written without changing a tensor that is not
            tied to it, the reason.
    """

    ties: dict[str, Tie]
    conflicts: dict[str, str]


def find_aliasing(parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> Aliasing:
    """Return the ties and conflicts among `parameters` and `buffers`, without reading any value."""
    tensors = {
        name: tensor for name, tensor in {**parameters, **buffers}.items() if _has_address(tensor)
    }
    overlaps: defaultdict[str, list[str]] = defaultdict(list)
    for first, second in _find_overlapping_pairs(tensors):
        overlaps[first].append(second)
        overlaps[second].append(first)

    ties: dict[str, Tie] = {}
    owner_names: set[str] = set()
    shared_names = [name for name in parameters if name in overlaps]
    # The owner is the largest parameter, or the first among equals, as in `named_parameters`.
    for owner in sorted(shared_names, key=lambda name: -tensors[name].numel()):
        for name in () if owner in ties else overlaps[owner]:
            is_candidate = name in parameters and name not in ties and name not in owner_names
            if is_candidate and (tie := _find_tie(owner, tensors[owner], tensors[name])):
                ties[name] = tie
                owner_names.add(owner)

    def get_owner(name: str) -> str:
        return ties[name].owner if name in ties else name

    def is_backing_buffer(name: str) -> bool:
        """Return whether `name` is a flat buffer that exists to hold several parameters."""
        owners = {get_owner(other) for other in overlaps[name] if other in parameters}
        return name in buffers and tensors[name].ndim == 1 and len(owners) > 1

    conflicts = {
        name: "several of its entries share one memory location"
        for name, tensor in tensors.items()
        if 0 in tensor.stride() and _is_expanded(tensor)
    }
    backing_buffers = set(filter(is_backing_buffer, list(overlaps)))
    for name, others in overlaps.items():
        for other in others:
            if get_owner(other) != get_owner(name) and other not in backing_buffers:
                description = _describe_tensor(tensors[other])
                conflicts.setdefault(
                    get_owner(name), f"it shares memory with {description} {other!r}"
                )
    return Aliasing(ties, conflicts)


def _describe_tensor(tensor: Tensor) -> str:
    if not isinstance(tensor, nn.Parameter):
        return "the buffer"
    return "the parameter" if tensor.requires_grad else "the frozen parameter"


def _is_expanded(tensor: Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in axes)


def _has_address(tensor: Tensor) -> bool:
    """Return False if `tensor` is sparse, empty, a wrapper subclass or a paged placeholder."""
    try:
        return tensor.layout == torch.strided and tensor.numel() > 0 and tensor.data_ptr() != 0
    except RuntimeError:
        return False


def _get_end_address(tensor: Tensor) -> int:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last_index = sum((size - 1) * stride for size, stride in axes)
    return tensor.data_ptr() + (last_index + 1) * tensor.itemsize


def _find_overlapping_pairs(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    """Yield the names of each pair of `tensors` that overlap, even in distinct storage objects."""
    end_addresses: dict[str, int] = {}  # of the tensors that reach the current address
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        start = tensor.data_ptr()
        end_addresses = {other: end for other, end in end_addresses.items() if end > start}
        for other in end_addresses:
            if tensors[other].device == tensor.device and _has_overlap(tensors[other], tensor):
                yield other, name
        end_addresses[name] = _get_end_address(tensor)


def _has_overlap(first: Tensor, second: Tensor) -> bool:
    """Return whether `first` and `second` share an entry, as disjoint column ranges do not."""

    def to_address_array(tensor: Tensor) -> np.ndarray:  # never dereferenced: it may be on a GPU
        interface = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"|V{tensor.itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    shares_memory: Callable[..., bool] = np.shares_memory
    try:
        return shares_memory(*map(to_address_array, (first, second)), max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


def _find_tie(owner_name: str, owner: Tensor, alias: Tensor) -> Tie | None:
    """Return the `Tie` that describes `alias` as a view of `owner`, or None if there is none.

    The tie refers to `owner` by `owner_name`.
    """
    if alias.dtype != owner.dtype or alias.requires_grad != owner.requires_grad:
        return None
    offset, remainder = divmod(alias.data_ptr() - owner.data_ptr(), owner.itemsize)
    if offset < 0 or remainder or _get_end_address(alias) > _get_end_address(owner):
        return None
    memory_order = tuple(sorted(range(owner.ndim), key=lambda axis: -owner.stride()[axis]))
    order = None if offset else _find_permutation(owner, alias)
    if order is None and not owner.detach().permute(memory_order).is_contiguous():
        return None
    return Tie(owner_name, order, memory_order, tuple(alias.shape), alias.stride(), offset)


def _find_permutation(owner: Tensor, alias: Tensor) -> Axes | None:
    owner_axes = list(zip(owner.shape, owner.stride(), strict=True))
    alias_axes = list(zip(alias.shape, alias.stride(), strict=True))
    if sorted(owner_axes) != sorted(alias_axes):
        return None
    order: list[int] = []
    for alias_axis in alias_axes:
        matches = (index for index, axis in enumerate(owner_axes) if axis == alias_axis)
        order.append(next(index for index in matches if index not in order))
    return tuple(order)
