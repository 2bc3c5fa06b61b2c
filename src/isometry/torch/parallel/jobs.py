"""Execution of a job on every rank that holds a model, each on its own examples."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import distributed, nn

from isometry.errors import UnsupportedModel
from isometry.graph.adapter import Peers
from isometry.initialization.transaction import ParameterTransaction
from isometry.torch.adapter import TorchAdapter
from isometry.torch.allocation import raise_if_out_of_memory
from isometry.torch.parallel.layouts import (
    find_largest_mesh,
    get_mesh_ranks,
    validate_meshes,
    validate_no_other_replicas,
)
from isometry.torch.parallel.peers import SessionPeers
from isometry.torch.parallel.ranks import RankGroup
from isometry.torch.parallel.session import Session
from isometry.torch.staging_area import TorchStagingArea

# These import DTensor, which is slow.
lazy from isometry.torch.parallel.paging import CollectiveGuard, page_parameters
lazy from isometry.torch.parallel.shared_staging import SharedStagingArea

type Job[T] = Callable[[Any, JobContext], T]  # the first argument is the unwrapped model

_SEED_INCREMENT = 0x9E3779B97F4A7C15  # that of SplitMix64, so small seeds never collide
_SEED_MODULUS = 2**63


@dataclass(frozen=True)
class JobContext:
    """What a job needs to know about the other ranks. The defaults are for a single process.

    Attributes:
        peers: The ranks that have the other examples, or None if there are no other examples.
        create_staging_area: The factory of the staging area for `init_`.
        rank_index: The index of this rank among those that run the job.
    """

    peers: Peers | None = None
    create_staging_area: Callable[[TorchAdapter], TorchStagingArea] = TorchStagingArea
    rank_index: int = 0

    def derive_seed(self, seed: int) -> int:
        """Return `seed` on the first rank, and an unrelated seed on each other rank.

        With one seed, the experts that different ranks initialize would get the same weights.
        """
        if not self.rank_index:
            return seed
        return (seed + self.rank_index * _SEED_INCREMENT) % _SEED_MODULUS


def run_distributed_job[T](
    model: nn.Module, x: Any, job: Job[T], transaction: ParameterTransaction | None, ddp_group: Any
) -> T:
    """Run `job` on the unwrapped `model` on every rank, and return the first rank's result.

    `x` is this rank's examples. `model` is replicated over the process group `ddp_group`, or is
    sharded if that is None. With a `transaction`, this is the first phase of a two-phase commit:
    it returns only once every rank has staged its writes, and can no longer be interrupted.
    """
    if ddp_group is None:
        mesh = find_largest_mesh(model)
        ranks = get_mesh_ranks(mesh)
        group = RankGroup.from_mesh(mesh, range(mesh.ndim))
    else:
        ranks = distributed.get_process_group_ranks(ddp_group)
        group = RankGroup((ddp_group,))
    model_devices = (parameter.device for parameter in model.parameters())
    session = Session(group, group.select_message_device(model_devices))

    def run_local_job() -> T:
        with torch.inference_mode(False), ExitStack() as stack:
            if ddp_group is None:
                validate_meshes(model)
            if transaction is not None and not transaction.dry_run:
                validate_no_other_replicas(model, ranks)
            if ddp_group is None:
                pager = stack.enter_context(page_parameters(model, session))
            else:
                pager = None
                stack.enter_context(CollectiveGuard(session))
            # This first exchange also ensures that every rank is ready to serve its shards.
            peers = SessionPeers(session, model, x)
            context = JobContext(
                peers=peers if peers.count > 1 else None,
                create_staging_area=partial(SharedStagingArea, session, pager),
                rank_index=group.index,
            )
            return job(model, context)

    def run_and_share_result() -> T:
        try:
            result = session.share_result(run_local_job())
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise
        if transaction is not None:
            transaction.defer_interrupts()
            if transaction.has_pending_interrupt:
                raise UnsupportedModel(f"rank {distributed.get_rank()} was interrupted")
        return result

    return session.run_job(run_and_share_result)
