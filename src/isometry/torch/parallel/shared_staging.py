"""The staging area with which all ranks of `init_` agree on the same new values.

Each rank plans and calibrates on its own examples. The first rank that staged a tensor then
broadcasts it, so the replicas are bit-identical whatever their devices and traces.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from isometry.initialization.recipes import Recipe, is_original_required
from isometry.initialization.transaction import ParameterTransaction
from isometry.torch.adapter import TorchAdapter
from isometry.torch.parallel.paging import ParameterPager
from isometry.torch.parallel.session import Session
from isometry.torch.parallel.shards import MAX_BUCKET_BYTES
from isometry.torch.staging import copy_tensor
from isometry.torch.staging_area import TorchStagingArea

logger = logging.getLogger(__name__)


class SharedStagingArea(TorchStagingArea):
    """The staging area of one rank of `session`, for the model of `adapter`.

    With a `pager`, the model is sharded: each rank then caches no large tensor, and keeps only its
    shard of each parameter's final value.
    """

    def __init__(
        self, session: Session, pager: ParameterPager | None, adapter: TorchAdapter
    ) -> None:
        super().__init__(adapter, max_cache_bytes=None if pager is None else 0)
        self._session = session
        self._pager = pager
        self._unsharded_values: dict[str, Tensor] = {}

    def finalize(self) -> None:
        """Replace this rank's recipes with the values that all ranks share."""
        if self._session.group.index:
            self._cache.clear()  # an earlier rank provides nearly every value
        names = []
        for name, value in self._iterate_shared_values(self.recipes, self.materialize):
            names.append(name)
            self._cache.pop(name, None)
            if self._pager is not None and name in self._pager.placeholders:
                self._pager.shards.stage_shard(name, value)
            elif (target := self.adapter.get_array(name)).is_contiguous():
                self._unsharded_values[name] = value
            else:
                self._unsharded_values[name] = torch.empty_like(target).copy_(value)
        logger.info("Staged %d tensors on every rank", len(names))
        self.recipes = dict.fromkeys(names, ())
        self._latest_value = None

    def get_value(self, name: str) -> Tensor:
        if self._pager is not None and name in self._pager.shards.staged_shards:
            self._select_shards(is_staged=True)
            return self._pager.placeholders[name].detach()
        if name in self._unsharded_values:
            return self._unsharded_values[name]
        return super().get_value(name)

    def set_overrides(self, enabled: bool) -> None:
        self._select_shards(is_staged=enabled)
        super().set_overrides(enabled)

    def add_writes(self, transaction: ParameterTransaction) -> None:
        """Add to `transaction` a copy of each staged shard or tensor, which allocates nothing."""
        self._session.run_collectives(lambda: None)  # ends a diagnosis that another rank abandoned
        local_values = dict(transaction.values)  # the state of parametrizations
        shared_values = self._iterate_shared_values(local_values, local_values.__getitem__)
        transaction.values.update(self._unsharded_values | dict(shared_values))
        if self._pager is not None:
            shards = self._pager.shards
            for name, shard in shards.staged_shards.items():
                transaction.add_write(partial(copy_tensor, shards.live_shards[name], shard))

    def _should_repeat_staging(self) -> bool:
        return False  # the other ranks would not repeat their collectives

    def _generate_value(self, recipe: Recipe, target: Tensor) -> Tensor:
        # A `RegeneratedTensor` calls this below the pager, which then does not see the operators.
        if self._pager is not None and is_original_required(recipe):
            self._pager.load_tensors(target)
        return super()._generate_value(recipe, target)

    def _select_shards(self, is_staged: bool) -> None:
        if self._pager is not None and self._pager.reads_staged_values != is_staged:
            self.adapter.set_overrides({})  # reverts the last trace's writes to the placeholders
            self._pager.evict_all()
            self._pager.reads_staged_values = is_staged

    def _iterate_shared_values(
        self, names: Collection[str], materialize: Callable[[str], Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield each name in any rank's `names`, with the first such rank's `materialize(name)`."""
        source_indices: dict[str, int] = {}
        for index, rank_names in enumerate(self._session.gather_values("names", list(names))):
            for name in rank_names:
                source_indices.setdefault(name, index)
        group = self._session.group

        def broadcast_values(values: Mapping[str, Tensor]) -> None:
            for name, value in values.items():
                group.broadcast_tensor(value, source_indices[name])

        for targets in self._iterate_batches(source_indices):
            values = {
                name: materialize(name).contiguous()
                if source_indices[name] == group.index
                else torch.empty(target.shape, dtype=target.dtype, device=target.device)
                for name, target in targets.items()
            }
            self._session.run_collectives(partial(broadcast_values, values))
            while values:
                yield values.popitem()

    def _iterate_batches(self, names: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """Yield the model's tensors with `names`, in batches that are no larger than a bucket."""
        max_bytes = MAX_BUCKET_BYTES if self._pager is None else self._pager.shards.max_bucket_bytes
        batch: dict[str, Tensor] = {}
        byte_count = 0
        for name in names:
            target = self.adapter.get_array(name)
            if batch and byte_count + target.nbytes > max_bytes:
                yield batch
                batch = {}
                byte_count = 0
            batch[name] = target
            byte_count += target.nbytes
        if batch:
            yield batch
