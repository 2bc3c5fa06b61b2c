"""Collective operations among the ranks that hold one model, which may be a subset of all ranks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class RankGroup:
    """A grid of ranks that includes this rank. A rank's *index* is its row-major position.

    A mesh has a process group for each axis, but none for all its ranks, and creating one would
    involve the ranks outside the mesh. A collective therefore runs along each axis in turn.

    Attributes:
        process_groups: This rank's process group on each axis of the grid.
    """

    process_groups: tuple[Any, ...]

    @classmethod
    def from_mesh(cls, mesh: Any, axes: Iterable[int]) -> RankGroup:
        """Return the ranks along `axes` of the `DeviceMesh` `mesh`, which includes this rank."""
        return cls(tuple(mesh.get_group(axis) for axis in axes if mesh.size(axis) > 1))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The number of ranks on each axis."""
        return tuple(map(distributed.get_world_size, self.process_groups))

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self.shape)

    @cached_property
    def index(self) -> int:
        """The index of this rank."""
        index = 0
        for process_group, rank_count in zip(self.process_groups, self.shape, strict=True):
            index = index * rank_count + distributed.get_rank(process_group)
        return index

    def select_message_device(self, model_devices: Iterable[torch.device]) -> torch.device:
        """Return the CPU if every process group can send its tensors, or else an accelerator.

        That is the first among `model_devices`, if any. DDP does not set the current device, so
        all ranks of a host may have the same one, which NCCL rejects.
        """
        if all("cpu:" in distributed.get_backend_config(group) for group in self.process_groups):
            return torch.device("cpu")
        accelerator = torch.accelerator.current_accelerator()
        assert accelerator is not None
        for device in model_devices:
            if device.type == accelerator.type:
                return device
        return torch.device(accelerator.type, torch.accelerator.current_device_index())

    def gather_rows(self, rows: Tensor) -> None:
        """Fill the contiguous `rows` in place with the row that each rank has at its own index."""
        row_count = 1
        for process_group, rank_count in zip(
            reversed(self.process_groups), reversed(self.shape), strict=True
        ):
            source = rows.narrow(0, self.index - self.index % row_count, row_count)
            row_count *= rank_count
            target = rows.narrow(0, self.index - self.index % row_count, row_count)
            distributed.all_gather_into_tensor(target.view(-1), source.view(-1), process_group)

    def broadcast_tensor(self, tensor: Tensor, source_index: int) -> None:
        """Overwrite the contiguous `tensor` with its values on the rank at `source_index`."""
        data = tensor.view(-1).view(torch.uint8)  # a backend may not support the dtype
        coordinates = np.unravel_index(source_index, self.shape) if self.shape else ()
        for process_group, coordinate in zip(self.process_groups, coordinates, strict=True):
            distributed.broadcast(data, group=process_group, group_src=int(coordinate))
