"""Demand paging of a sharded model's parameters, so that a job can treat it as a plain model.

On every rank, each parameter is replaced with a placeholder of its full shape and an empty storage.
A dispatch mode gathers a parameter's bucket just before an operator reads it, and frees the least
recently used buckets.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from isometry.errors import UnsupportedModel
from isometry.torch.arguments import iterate_tensors
from isometry.torch.backend import PAGED_STORAGES, PINNED_STORAGES
from isometry.torch.model_tensors import get_direct_parameters
from isometry.torch.operators import get_schema
from isometry.torch.parallel.hooks import remove_distributed_hooks
from isometry.torch.parallel.session import Session
from isometry.torch.parallel.shards import ShardStore
from isometry.torch.state import Snapshot

logger = logging.getLogger(__name__)

# The number of full buckets that stay gathered, unless the running operator needs more.
_MAX_RESIDENT_BUCKET_COUNT = 3
_COLLECTIVE_NAMESPACES = frozenset({"c10d", "_c10d_functional", "_c10d_functional_autograd"})


@contextmanager
def page_parameters(model: nn.Module, session: Session) -> Iterator[ParameterPager]:
    """Make the sharded `model` compute on whole parameters, which `session` gathers on demand."""
    pager = ParameterPager(ShardStore(dict(model.named_parameters()), session), session)
    logger.info("Gathering the parameters on demand, in %d buckets", len(pager.shards.buckets))
    name_by_id = {id(parameter): name for name, parameter in model.named_parameters()}
    snapshot = Snapshot()
    try:
        for module in model.modules():
            snapshot.save_module(module)
            for key, parameter in get_direct_parameters(module):
                module.register_parameter(key, pager.placeholders[name_by_id[id(parameter)]])
            remove_distributed_hooks(module)
        with pager:
            yield pager
    finally:
        snapshot.restore()
        pager.evict_all()


class CollectiveGuard(TorchDispatchMode):
    """A dispatch mode that rejects any collective outside the rounds of `session`.

    The other ranks would not be at the same collective, so it could deadlock.
    """

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator.namespace in _COLLECTIVE_NAMESPACES and not self._session.is_communicating:
            raise UnsupportedModel(
                f"the model calls the collective {operator} itself, but each rank runs the model "
                "independently. Only the communication of DDP, FSDP2 and tensor-parallel styles is "
                "supported."
            )
        return operator(*args, **(kwargs or {}))


class ParameterPager(CollectiveGuard):
    """A dispatch mode that fills the storage of each placeholder that an operator reads.

    Attributes:
        shards: The source of the values.
        placeholders: The full-size placeholder of each parameter, by name.
        reads_staged_values: Whether later gathers prefer the staged shards to the live ones.
    """

    def __init__(self, shards: ShardStore, session: Session) -> None:
        super().__init__(session)
        self.shards = shards
        self.placeholders: dict[str, nn.Parameter] = {}
        self.reads_staged_values = False
        self._bucket_by_storage: dict[torch.UntypedStorage, int] = {}
        self._resident_bytes: dict[int, int] = {}  # by bucket, the least recently used first
        self._written_buckets: set[int] = set()  # eviction would lose what `forward` wrote
        for bucket, names in enumerate(shards.buckets):
            for name in names:
                parameter = shards.parameters[name]
                data = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
                self.placeholders[name] = nn.Parameter(data, parameter.requires_grad)
                self._bucket_by_storage[data.untyped_storage()] = bucket
                PAGED_STORAGES.add(data.untyped_storage())
                data.untyped_storage().resize_(0)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        reads_values = not (
            self._session.is_communicating or operator is torch.ops.aten.detach.default
        )
        if reads_values and (buckets := self._find_buckets((args, kwargs))):
            self._load_buckets(buckets)
            written_tensors = get_schema(operator).get_written_tensors(args, kwargs or {})
            self._written_buckets.update(self._find_buckets(written_tensors))
        return super().__torch_dispatch__(operator, types, args, kwargs)

    def load_tensors(self, *tensors: torch.Tensor) -> None:
        """Fill the storage of each placeholder among `tensors`, until others displace it."""
        self._load_buckets(self._find_buckets(tensors))

    def evict_all(self) -> None:
        """Free the storage of every placeholder."""
        self._written_buckets.clear()
        for bucket in list(self._resident_bytes):
            self._evict_bucket(bucket)

    def _find_buckets(self, arguments: Any) -> list[int]:
        """Return the bucket of each placeholder, or view of one, in the nested `arguments`."""
        return [
            self._bucket_by_storage[storage]
            for tensor in iterate_tensors(arguments)
            if tensor.layout == torch.strided
            and (storage := tensor.untyped_storage()) in self._bucket_by_storage
        ]

    def _load_buckets(self, buckets: list[int]) -> None:
        for bucket in buckets:
            if bucket in self._resident_bytes:
                self._resident_bytes[bucket] = self._resident_bytes.pop(bucket)
                continue
            targets = {name: self.placeholders[name].data for name in self.shards.buckets[bucket]}
            byte_count = sum(target.nbytes for target in targets.values())
            self._evict_unused_buckets(byte_count, buckets)
            self._resident_bytes[bucket] = byte_count
            try:
                for target in targets.values():
                    target.untyped_storage().resize_(target.nbytes)
                self.shards.gather_bucket(bucket, self.reads_staged_values, targets)
            except BaseException:  # the caller may catch it, and must not read unfilled storage
                self._evict_bucket(bucket)
                raise

    def _evict_unused_buckets(self, byte_count: int, required_buckets: list[int]) -> None:
        """Evict buckets other than `required_buckets` until `byte_count` more bytes fit."""
        pinned_buckets = map(self._bucket_by_storage.get, PINNED_STORAGES)
        in_use = {*required_buckets, *pinned_buckets, *self._written_buckets}
        max_bytes = _MAX_RESIDENT_BUCKET_COUNT * self.shards.max_bucket_bytes - byte_count
        for bucket in [bucket for bucket in self._resident_bytes if bucket not in in_use]:
            if sum(self._resident_bytes.values()) > max_bytes:
                self._evict_bucket(bucket)

    def _evict_bucket(self, bucket: int) -> None:
        del self._resident_bytes[bucket]
        for name in self.shards.buckets[bucket]:
            self.placeholders[name].untyped_storage().resize_(0)
