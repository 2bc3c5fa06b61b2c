"""The ranks that hold a model, and the ways to shard or replicate it that are not supported.

No function here communicates.
"""

import gc
from collections.abc import Collection, Iterator
from typing import Any

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from isometry.errors import UnsupportedModel
from isometry.torch.model_tensors import get_direct_parameters, is_dtensor, is_fsdp_module

_COMPOSABLE_DDP_MODULE = "torch.distributed._composable.replicate"
# An optimizer has its parameters in a list, in a dict, in a list that is one of its attributes.
_MAX_CONTAINER_DEPTH = 4
_FSDP1_MESSAGE = (
    "FSDP1 (FullyShardedDataParallel) is not supported: {name} is part of a flat parameter. Use "
    "fully_shard, or pass the model before it is wrapped."
)
# The error message for each attribute with which a library marks the parameters that it manages.
_MESSAGE_BY_PARAMETER_ATTRIBUTE = {
    "_is_flat_param": _FSDP1_MESSAGE,
    "_fsdp_flattened": _FSDP1_MESSAGE,
    "ds_id": (
        "DeepSpeed ZeRO-3 is not supported: {name} is partitioned. Pass a model that was built "
        "outside deepspeed.zero.Init, before deepspeed.initialize."
    ),
    "_st_info": (
        "DDP over tensor parallelism is not supported: {name} is a local shard. Use fully_shard "
        "for the data-parallel axis."
    ),
}


def validate_layout(model: nn.Module) -> None:
    """Raise `UnsupportedModel` if a library other than DDP or DTensor manages `model`'s weights."""
    for name, parameter in model.named_parameters():
        for attribute in vars(parameter):
            if attribute in _MESSAGE_BY_PARAMETER_ATTRIBUTE:
                raise UnsupportedModel(_MESSAGE_BY_PARAMETER_ATTRIBUTE[attribute].format(name=name))


def validate_replication(model: nn.Module, is_sharded: bool) -> None:
    """Raise `UnsupportedModel` if `init_` would give the replicas of `model` different weights.

    That happens with composable DDP, and with DDP if the model `is_sharded`.
    """
    for module_class in {type(module) for module in model.modules()}:
        if is_sharded and issubclass(module_class, DistributedDataParallel):
            raise UnsupportedModel(
                "DDP around sharded parameters is not supported, since each replica would get "
                "different weights. Use fully_shard with a 2-D mesh."
            )
        if any(base.__module__ == _COMPOSABLE_DDP_MODULE for base in module_class.__mro__):
            raise UnsupportedModel(
                "composable DDP (replicate) is not supported, since each replica would get "
                "different weights. Use DistributedDataParallel, or call init_ before replicate."
            )


def validate_no_gathered_parameters(model: nn.Module) -> None:
    """Raise `UnsupportedModel` if an FSDP2 module around `model` has gathered its parameters.

    They are then temporary copies, and resharding would discard what `init_` writes to them.
    """
    fsdp_modules = filter(is_fsdp_module, model.modules())
    resharded_ids = {id(module) for parent in fsdp_modules for module in parent.modules()}
    for path, module in model.named_modules():
        if id(module) in resharded_ids or not getattr(module, "_is_fsdp_managed_module", False):
            continue
        for key, parameter in get_direct_parameters(module):
            if not is_dtensor(parameter):
                name = f"{path}.{key}".removeprefix(".")
                raise UnsupportedModel(
                    f"{name} is a temporary copy that an enclosing FSDP2 module has gathered. Pass "
                    "that module, with only= to select the layers, or call its reshard() first."
                )


def find_largest_mesh(model: nn.Module) -> Any:
    """Return the largest device mesh among the parameters of the sharded `model`.

    Raises:
        UnsupportedModel: If that mesh does not include this rank.
    """
    mesh = max(_find_meshes(model), key=lambda mesh: mesh.size())
    if distributed.get_rank() not in get_mesh_ranks(mesh):
        validate_meshes(model)
    return mesh


def get_mesh_ranks(mesh: Any) -> list[int]:
    """Return the global ranks of the `DeviceMesh` `mesh`, in ascending order."""
    return sorted(mesh.mesh.flatten().tolist())


def validate_meshes(model: nn.Module) -> None:
    """Raise `UnsupportedModel` unless each mesh of `model` has this rank and is in the largest."""
    ranks_by_name = {name: get_mesh_ranks(mesh) for mesh, name in _find_meshes(model).items()}
    largest_ranks = max(ranks_by_name.values(), key=len)
    all_ranks = set(largest_ranks)
    rank = distributed.get_rank()
    if not all(rank in ranks and all_ranks.issuperset(ranks) for ranks in ranks_by_name.values()):
        raise UnsupportedModel(
            f"the parameters' device meshes have the ranks {ranks_by_name}; expected one mesh that "
            f"contains the others, and rank {rank} in each. Pass each pipeline stage separately, "
            "on its own ranks."
        )


def validate_no_other_replicas(model: nn.Module, ranks: Collection[int] | None) -> None:
    """Raise `UnsupportedModel` if `model` has replicas that `init_` on `ranks` would not update.

    `ranks` is None if this rank acts alone. A parameter has no reference to the wrapper or the
    optimizer that replicates it, so this searches the live objects for one that holds both a
    parameter of `model` and a process group with other ranks.
    """
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    ranks = {distributed.get_rank()} if ranks is None else set(ranks)
    if len(ranks) == distributed.get_world_size() or not _find_replicator(model, ranks):
        return
    gc.collect()  # a discarded wrapper may be in a reference cycle
    if replicator := _find_replicator(model, ranks):
        class_name, replica_ranks = replicator
        raise UnsupportedModel(
            f"{class_name} replicates the model's parameters on the ranks {replica_ranks}, but "
            f"init_ would update only the ranks {sorted(ranks)}. Pass the DistributedDataParallel "
            f"wrapper on every rank, or call init_ before {class_name} is created."
        )


def _find_meshes(model: nn.Module) -> dict[Any, str]:
    """Return each device mesh in `model`, with the name of a parameter on that mesh."""
    parameters: Iterator[tuple[str, Any]] = model.named_parameters()
    return {value.device_mesh: name for name, value in parameters if is_dtensor(value)}


def _find_replicator(model: nn.Module, ranks: set[int]) -> tuple[str, list[int]] | None:
    """Return the class name and the ranks of an object that replicates `model` outside `ranks`."""
    parameter_ids = set(map(id, model.parameters()))
    # A layer with a process group, such as SyncBatchNorm, communicates activations.
    layer_ids = {id(module) for path, module in model.named_modules() if path}
    for candidate in _find_wrappers_and_optimizers():
        if id(candidate) in layer_ids:
            continue
        attributes = list(getattr(candidate, "__dict__", {}).values())
        for group in attributes:
            if not issubclass(type(group), distributed.ProcessGroup):
                continue
            if isinstance(candidate, nn.Module):
                members = [value for child in candidate.children() for value in child.parameters()]
            else:
                members = list(_iterate_items(attributes, _MAX_CONTAINER_DEPTH))
            if parameter_ids.isdisjoint(map(id, members)):
                break
            if not ranks.issuperset(group_ranks := distributed.get_process_group_ranks(group)):
                return type(candidate).__name__, group_ranks
    return None


def _find_wrappers_and_optimizers() -> list[Any]:
    """Return every live module, and every live object that has `step` and `zero_grad`."""
    objects = gc.get_objects()
    classes = {
        cls
        for cls in set(map(type, objects))
        if issubclass(cls, nn.Module)
        or {"step", "zero_grad"} <= {name for base in cls.__mro__ for name in vars(base)}
    }
    return [item for item in objects if type(item) in classes]


def _iterate_items(value: Any, depth: int) -> Iterator[Any]:
    """Yield the items of `value`, through lists, tuples and dicts up to `depth` levels."""
    if type(value) not in (list, tuple, dict):
        yield value
    elif depth:
        for item in value.values() if type(value) is dict else value:
            yield from _iterate_items(item, depth - 1)
