"""The stages of `init_` for a PyTorch module, run inside one `ParameterTransaction`."""

import logging
from functools import partial
from typing import Any

from torch import nn

from isometry.diagnostics.report import Report
from isometry.errors import InvalidInput
from isometry.graph.adapter import ExecutionMode
from isometry.initialization.initialization import InitOptions, create_plan, initialize_model
from isometry.initialization.transaction import ParameterTransaction
from isometry.torch.adapter import TorchAdapter
from isometry.torch.parallel.jobs import JobContext
from isometry.torch.parallel.wrappers import is_distributed, run_job, unwrap_model
from isometry.torch.shaped import create_wrappers, install_wrappers
from isometry.torch.staging import (
    add_tensor_writes,
    materialize_lazy_modules,
    stage_parametrization_state,
)
from isometry.validation import validate_integer

logger = logging.getLogger(__name__)

_MAX_SEED = 2**63


def validate_seed(seed: int) -> int:
    """Return `seed` if it is an integer that PyTorch's generators accept."""
    return validate_integer("seed", seed, 0, _MAX_SEED)


def run_init_transaction(model: nn.Module, x: Any, options: InitOptions, seed: int) -> Report:
    """Initialize `model` atomically for the batch `x` with `options` and `seed`."""
    if options.method == "shaped" and is_distributed(model):
        raise InvalidInput(
            "method='shaped' replaces modules, so call init_ before the model is wrapped in DDP "
            "or FSDP"
        )
    transaction = ParameterTransaction(options.dry_run)

    def stage_on_all_ranks() -> Report:
        stage_model = partial(_stage_model, x, options, seed, transaction)
        report = run_job(model, x, stage_model, transaction)
        add_tensor_writes(unwrap_model(model), transaction)
        return report

    return transaction.execute(stage_on_all_ranks)


def _stage_model(
    x: Any,
    options: InitOptions,
    seed: int,
    transaction: ParameterTransaction,
    model: nn.Module,
    context: JobContext,
) -> Report:
    """Stage the new values of the unwrapped `model` in `transaction`, and return their report.

    The values are computed for the batch `x` with `options` and `seed`, in a staging area from
    `context`.
    """
    seed = context.derive_seed(validate_seed(seed))
    materialize_lazy_modules(model, x, transaction)

    def create_adapter() -> TorchAdapter:
        adapter = TorchAdapter(model, x, ExecutionMode.TRAINING)
        adapter.peers = context.peers
        transaction.add_rollback(adapter.close)
        return adapter

    if options.method == "shaped":
        with create_adapter() as adapter:
            wrappers = create_wrappers(model, create_plan(adapter, options).activation_plan)
        logger.info("Wrapping %d activation modules", len(wrappers))
        install_wrappers(model, wrappers)

    def stage_values() -> Report:
        report = initialize_model(adapter, options, seed, staging)
        if not options.dry_run:
            values = {name: staging.get_value(name) for name in staging.recipes}
            values |= adapter.get_tied_values(values)
            stage_parametrization_state(model, values, transaction)
            staging.add_writes(transaction)
        return report

    with create_adapter() as adapter:
        staging = context.create_staging_area(adapter)
        return staging.run_staging(stage_values)
