"""The shards of a model's parameters, and their all-gather in buckets.

A *bucket* is a few consecutive parameters that are sharded over the same ranks. It is gathered with
one collective per mesh axis, so the number of rounds in a pass does not grow with the depth.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, Shard

from isometry.errors import UnsupportedModel
from isometry.torch.parallel.ranks import RankGroup
from isometry.torch.parallel.session import Session

# A bucket holds at most this fraction of the parameters' bytes, or else a single parameter.
_MAX_BUCKET_FRACTION = 1 / 32
MAX_BUCKET_BYTES = 2**29  # an all-gather of this size takes far longer than a round
_ALIGNMENT_BYTES = 16  # the size of the widest dtype

type _Subscript = tuple[slice, ...]


@dataclass(frozen=True)
class _ShardLayout:
    """The entries of a parameter that one rank holds.

    Attributes:
        shape: The shape of the shard.
        blocks: For each contiguous block, its subscripts in the parameter and in the shard.
    """

    shape: tuple[int, ...]
    blocks: tuple[tuple[_Subscript, _Subscript], ...]


@dataclass
class _Bucket:
    """Parameters that are gathered together, into a matrix of bytes with a row for each rank.

    Attributes:
        group: The ranks over which the parameters are sharded, without replicas.
        offsets: The column at which each parameter's shard starts, by name.
        row_bytes: The number of columns.
        byte_count: The total size of the whole parameters.
    """

    group: RankGroup
    offsets: dict[str, int] = field(default_factory=dict)
    row_bytes: int = 0
    byte_count: int = 0


class ShardStore:
    """This rank's shards of `parameters`, which it serves to the other ranks of `session`.

    A parameter that is not a `DTensor` counts as replicated.

    Attributes:
        parameters: The model's parameters, by name.
        live_shards: This rank's shard of each parameter, by name.
        staged_shards: This rank's shard of each new value that `init_` has staged, by name.
        buckets: The names of the parameters in each bucket.
        max_bucket_bytes: The size that a bucket of several parameters does not exceed.
    """

    def __init__(self, parameters: Mapping[str, Tensor], session: Session) -> None:
        for name, parameter in parameters.items():
            if isinstance(parameter, DTensor):
                _validate_sharding(name, parameter)
        self.parameters = parameters
        self.live_shards = {name: _get_local_shard(value) for name, value in parameters.items()}
        self.staged_shards: dict[str, Tensor] = {}
        total_bytes = sum(value.numel() * value.itemsize for value in parameters.values())
        self.max_bucket_bytes = min(MAX_BUCKET_BYTES, _MAX_BUCKET_FRACTION * total_bytes)
        self._session = session
        self._layouts = {name: _get_layouts(value) for name, value in parameters.items()}
        self._buckets = self._create_buckets()
        self.buckets = [list(bucket.offsets) for bucket in self._buckets]
        devices = (value.device for value in parameters.values() if isinstance(value, DTensor))
        self._buffer = torch.empty(
            max(bucket.group.size * bucket.row_bytes for bucket in self._buckets),
            dtype=torch.uint8,
            device=next((device for device in devices if device.type != "meta"), "cpu"),
        )
        self._pending_request: tuple[int, Mapping[str, Tensor]] | None = None
        session.serve_request = self._serve_request

    def gather_bucket(self, index: int, is_staged: bool, targets: Mapping[str, Tensor]) -> None:
        """Copy the whole parameters of bucket `index` into the tensors `targets`, by name.

        If `is_staged`, a staged value takes precedence over the parameter's own.
        """
        request = index + len(self._buckets) if is_staged else index
        self._pending_request = request, targets
        try:
            self._session.send_request(request)
        finally:
            self._pending_request = None

    def stage_shard(self, name: str, full_tensor: Tensor) -> None:
        """Stage a copy of this rank's shard of `full_tensor`, the new value of `name`."""
        shard = torch.empty_like(self.live_shards[name])
        layout = self._layouts[name][_get_shard_group(self.parameters[name]).index]
        for full_subscript, shard_subscript in layout.blocks:
            shard[shard_subscript].copy_(full_tensor[full_subscript])
        self.staged_shards[name] = shard

    def _create_buckets(self) -> list[_Bucket]:
        buckets = []
        open_buckets: dict[RankGroup, _Bucket] = {}
        for name, parameter in self.parameters.items():
            group = _get_shard_group(parameter)
            byte_count = parameter.numel() * parameter.itemsize
            bucket = open_buckets.get(group)
            if bucket is None or bucket.byte_count + byte_count > self.max_bucket_bytes:
                bucket = open_buckets[group] = _Bucket(group)
                buckets.append(bucket)
            shard_size = max(math.prod(layout.shape) for layout in self._layouts[name])
            shard_bytes = shard_size * parameter.itemsize
            bucket.offsets[name] = bucket.row_bytes
            bucket.row_bytes += shard_bytes + -shard_bytes % _ALIGNMENT_BYTES
            bucket.byte_count += byte_count
        return buckets

    def _serve_request(self, request: int) -> None:
        """All-gather the bucket of `request`, and unpack it if this rank made that request."""
        is_staged, index = divmod(request, len(self._buckets))
        bucket = self._buckets[index]
        if not bucket.row_bytes:
            return
        rows = self._buffer[: bucket.group.size * bucket.row_bytes].view(-1, bucket.row_bytes)
        for name, offset in bucket.offsets.items():
            shard = self.live_shards[name]
            if is_staged:
                shard = self.staged_shards.get(name, shard)
            _view_bytes(rows[bucket.group.index], offset, shard.dtype, shard.shape).copy_(shard)
        bucket.group.gather_rows(rows)
        if self._pending_request is None or self._pending_request[0] != request:
            return
        for name, offset in bucket.offsets.items():
            target = self._pending_request[1][name]
            for row, layout in zip(rows.unbind(), self._layouts[name], strict=True):
                shard = _view_bytes(row, offset, target.dtype, layout.shape)
                for full_subscript, shard_subscript in layout.blocks:
                    target[full_subscript].copy_(shard[shard_subscript])


def _validate_sharding(name: str, parameter: DTensor) -> None:
    mesh = parameter.device_mesh
    device_type = _get_local_shard(parameter).device.type
    if device_type not in (mesh.device_type, "meta"):
        raise UnsupportedModel(
            f"CPU offload is not supported: {name} is stored on {device_type!r}, but its mesh is "
            f"on {mesh.device_type!r}. Shard the model without CPUOffloadPolicy."
        )
    placements: Sequence[Any] = parameter.placements
    for placement, rank_count in zip(placements, mesh.shape, strict=True):
        split_factor = _get_split_factor(placement)
        if split_factor is None:
            is_supported = type(placement) is Shard or placement.is_replicate()
        else:
            is_supported = parameter.shape[placement.dim] % (split_factor * rank_count) == 0
        if not is_supported:
            raise UnsupportedModel(
                f"{name} has the shape {tuple(parameter.shape)} and the placements "
                f"{parameter.placements}; expected only Shard, Replicate, and strided shards that "
                "divide their dimension evenly"
            )
    shard_shape = tuple(_get_local_shard(parameter).shape)
    expected_shape = _get_layouts(parameter)[_get_shard_group(parameter).index].shape
    is_empty = 0 in shard_shape and 0 in expected_shape  # FSDP2 gives such a shard any shape
    if shard_shape != expected_shape and not is_empty:
        raise UnsupportedModel(
            f"the shard of {name} on rank {distributed.get_rank()} has the shape {shard_shape}; "
            f"expected {expected_shape} for the placements {parameter.placements}"
        )


def _get_split_factor(placement: Any) -> int | None:
    """Return the number of blocks that a strided `placement` shards separately, or else None."""
    return getattr(placement, "split_factor", None)


def _get_sharded_axes(parameter: DTensor) -> list[int]:
    return [axis for axis, item in enumerate(parameter.placements) if not item.is_replicate()]


def _get_shard_group(parameter: Tensor) -> RankGroup:
    """Return the ranks that together hold one copy of `parameter`, including this rank."""
    if not isinstance(parameter, DTensor):
        return RankGroup(())
    return RankGroup.from_mesh(parameter.device_mesh, _get_sharded_axes(parameter))


def _get_layouts(parameter: Tensor) -> list[_ShardLayout]:
    """Return the layout of `parameter` on each rank of its shard group, by index."""
    splits = []
    if isinstance(parameter, DTensor):
        for axis in _get_sharded_axes(parameter):
            placement: Any = parameter.placements[axis]
            block_count = _get_split_factor(placement) or 1
            splits.append((placement.dim, parameter.device_mesh.size(axis), block_count))
    return _compute_layouts(tuple(parameter.shape), tuple(splits))


@cache
def _compute_layouts(
    shape: tuple[int, ...], splits: tuple[tuple[int, int, int], ...]
) -> list[_ShardLayout]:
    """Return the shards of a tensor of `shape` after `splits`, in row-major order.

    A split has a dimension, a number of ranks, and a number of blocks that are sharded separately.
    """
    layouts = []
    for coordinates in itertools.product(*(range(rank_count) for _, rank_count, _ in splits)):
        indices: list[Sequence[int]] = [range(size) for size in shape]
        for (dimension, rank_count, block_count), coordinate in zip(
            splits, coordinates, strict=True
        ):
            parent = indices[dimension]
            size = -(-len(parent) // (block_count * rank_count))  # rounded up
            if block_count == 1:
                indices[dimension] = parent[coordinate * size : (coordinate + 1) * size]
            else:
                starts = range(coordinate * size, len(parent), rank_count * size)
                indices[dimension] = [index for start in starts for index in parent[start:][:size]]
        blocks = tuple(
            (tuple(full for full, _ in runs), tuple(local for _, local in runs))
            for runs in itertools.product(*map(_find_runs, indices))
        )
        layouts.append(_ShardLayout(tuple(map(len, indices)), blocks))
    return layouts


def _find_runs(indices: Sequence[int]) -> list[tuple[slice, slice]]:
    """Return each run of consecutive `indices`, as a slice of values and a slice of positions."""
    if not indices:
        return []
    starts = [0]
    if not isinstance(indices, range):
        starts += [
            start for start in range(1, len(indices)) if indices[start] - indices[start - 1] > 1
        ]
    return [
        (slice(indices[start], indices[stop - 1] + 1), slice(start, stop))
        for start, stop in itertools.pairwise([*starts, len(indices)])
    ]


def _view_bytes(row: Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Return the bytes of `row` from `offset` on, as a tensor of `dtype` and `shape`."""
    return row[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(tuple(shape))


def _get_local_shard(parameter: Tensor) -> Tensor:
    with torch.no_grad():
        return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).detach()
