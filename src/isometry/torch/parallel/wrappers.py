"""Execution of a job on the plain module inside a compiled, replicated or sharded model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from isometry.errors import InvalidInput
from isometry.graph.adapter import ExecutionMode, ModelAdapter
from isometry.initialization.transaction import ParameterTransaction
from isometry.torch.adapter import TorchAdapter
from isometry.torch.allocation import convert_allocation_errors
from isometry.torch.model_tensors import is_dtensor, is_fsdp_module, is_sharded_model
from isometry.torch.parallel.jobs import Job, JobContext, run_distributed_job
from isometry.torch.parallel.layouts import (
    validate_layout,
    validate_no_gathered_parameters,
    validate_no_other_replicas,
    validate_replication,
)
from isometry.torch.staging import add_module_rollback


def unwrap_model(model: Any) -> Any:
    """Return the module inside the DDP, `DataParallel` and `torch.compile` wrappers of `model`.

    Its layers have their original paths, and calling it makes DDP broadcast no buffers.
    """
    while True:
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif isinstance(model, nn.Module) and set(dict(model.named_children())) == {"_orig_mod"}:
            model = next(model.children())
        else:
            return model


def reshard_model(model: nn.Module) -> None:
    """Replace the parameters that the FSDP2 modules of `model` have gathered with their shards.

    The root keeps its parameters gathered from a forward pass until the next backward pass.
    """
    fsdp_modules: Iterator[Any] = filter(is_fsdp_module, model.modules())
    for module in fsdp_modules:
        module.reshard()


def is_distributed(model: nn.Module) -> bool:
    """Return whether `model` is sharded or replicated over several processes."""
    return is_sharded_model(model) or _find_ddp_wrapper(model) is not None


def run_job[T](
    model: Any, x: Any, job: Job[T], transaction: ParameterTransaction | None = None
) -> T:
    """Return the result of `job` on the plain module of `model`, for this rank's examples `x`.

    Every rank must make this call if `model` is sharded, or if it is replicated and there is a
    `transaction`. They then all return the first rank's result, or all raise.
    """
    job = convert_allocation_errors(job)
    plain_model = unwrap_model(model)
    is_sharded = False
    if isinstance(plain_model, nn.Module):
        validate_layout(plain_model)
        reshard_model(plain_model)
        is_sharded = any(map(is_dtensor, plain_model.parameters()))
    if transaction is not None:
        validate_replication(model, is_sharded)
        validate_no_gathered_parameters(plain_model)
        add_module_rollback(plain_model, transaction)
    if is_sharded:
        return run_distributed_job(plain_model, x, job, transaction, ddp_group=None)
    if transaction is not None and (wrapper := _find_ddp_wrapper(model)) is not None:
        return run_distributed_job(plain_model, x, job, transaction, wrapper.process_group)
    if transaction is not None and not transaction.dry_run:
        validate_no_other_replicas(plain_model, ranks=None)
    return job(plain_model, JobContext())


def run_analysis[T](
    analyze_model: Callable[[ModelAdapter], T],
    model: Any,
    x: Any,
    mode: ExecutionMode,
    **adapter_options: Any,
) -> T:
    """Return the result of the read-only `analyze_model` on an adapter for `model` and `x`.

    The adapter runs the model in `mode`, and receives `adapter_options` as keyword arguments.
    """

    def run_on_adapter(plain_model: Any, context: JobContext) -> T:
        with TorchAdapter(plain_model, x, mode, **adapter_options) as adapter:
            adapter.peers = context.peers
            return analyze_model(adapter)

    return run_job(model, x, run_on_adapter)


@contextmanager
def share_argument_errors(model: Any, x: Any, is_init: bool = False) -> Iterator[None]:
    """Raise an `InvalidInput` from the block on every rank that will call `run_job` on `model`.

    The other ranks may have valid arguments, and would wait for this one. `x` is this rank's
    examples, and `is_init` is whether the job has a transaction.
    """
    try:
        yield
    except InvalidInput as error:

        def raise_error(*_: object, error: InvalidInput = error) -> None:
            raise error

        run_job(model, x, raise_error, ParameterTransaction(dry_run=True) if is_init else None)


def _find_ddp_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    wrappers = (module for module in model.modules() if isinstance(module, DistributedDataParallel))
    return next(wrappers, None)
