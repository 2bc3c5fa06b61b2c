"""The parameters and buffers of a module by name, with their ties and running statistics."""

import itertools
from collections.abc import Mapping

from torch import Tensor, nn

from isometry.graph.adapter import ParameterSharing, RunningStatistics
from isometry.torch.aliasing import find_aliasing

_INITIAL_STATISTICS = {"running_mean": 0.0, "running_var": 1.0, "num_batches_tracked": 0.0}


def get_named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `model` by name."""
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def get_direct_parameters(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """Return the named parameters of `module` itself, even if an overridden method hides some."""
    return [(name, value) for name, value in module._parameters.items() if value is not None]


def is_dtensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a `DTensor`, without the slow import of that class."""
    return hasattr(tensor, "placements")


def is_fsdp_module(module: nn.Module) -> bool:
    """Return whether `fully_shard` was applied to `module`, without the slow import of FSDP2."""
    return hasattr(module, "_get_fsdp_state")


def is_sharded_model(model: nn.Module) -> bool:
    """Return whether `model` has a `DTensor` parameter or an FSDP2 module, even a gathered one."""
    return any(map(is_fsdp_module, model.modules())) or any(map(is_dtensor, model.parameters()))


class ModelTensors:
    """The tensors of the module `root`, and the values that override them in a trace.

    Attributes:
        parameters: The parameters by name, except those that are views of other parameters.
        tied_parameters: The parameters that are such views, by name.
        buffers: The buffers by name.
        aliasing: The sharing of memory among all of these.
    """

    def __init__(self, root: nn.Module) -> None:
        self.parameters = dict(root.named_parameters())
        self.buffers = dict(root.named_buffers())
        self.aliasing = find_aliasing(self.parameters, self.buffers)
        self.tied_parameters = {name: self.parameters.pop(name) for name in self.aliasing.ties}
        self._root = root
        self._overrides: dict[int, Tensor] = {}  # by the id of the tensor that each replaces

    def get_tensor(self, name: str) -> Tensor:
        """Return the parameter or buffer `name`."""
        return self.parameters[name] if name in self.parameters else self.buffers[name]

    def set_overrides(self, overrides: Mapping[str, Tensor]) -> None:
        """Make `get_value` return `overrides` for the tensors with those names."""
        self._overrides = {id(self.get_tensor(name)): value for name, value in overrides.items()}

    def get_value(self, tensor: Tensor) -> Tensor:
        """Return the override of `tensor`, or else `tensor` itself."""
        return self._overrides.get(id(tensor), tensor)

    def get_sharing(self) -> ParameterSharing:
        """Return the aliases, ties and conflicts among the parameters."""
        ties = {name: tie.owner for name, tie in self.aliasing.ties.items()}
        owner_by_id = {id(value): name for name, value in self.parameters.items()}
        owner_by_id |= {id(value): ties[name] for name, value in self.tied_parameters.items()}
        owner_by_name = {
            f"{path}.{name}".removeprefix("."): owner_by_id[id(value)]
            for path, module in self._root.named_modules(remove_duplicate=False)
            for name, value in get_direct_parameters(module)
            if id(value) in owner_by_id
        }
        aliases = {name: owner for name, owner in owner_by_name.items() if name != owner}
        return ParameterSharing(aliases, ties, self.aliasing.conflicts)

    def get_running_statistics(self) -> list[RunningStatistics]:
        """Return the running statistics of each layer that updates them, once for each path."""
        layers = []
        name_by_id = {id(value): name for name, value in (self.parameters | self.buffers).items()}
        for path, module in self._root.named_modules(remove_duplicate=False):
            buffers = dict(module.named_buffers(recurse=False))
            if buffers.keys().isdisjoint({"running_mean", "running_var"}):
                continue
            parameters = get_direct_parameters(module)
            if not (parameters or isinstance(module, nn.modules.batchnorm._NormBase)):
                continue  # a frozen BatchNorm, as in detectors, which never updates its buffers
            initial_values = {
                name_by_id[id(buffers[key])]: value
                for key, value in _INITIAL_STATISTICS.items()
                if key in buffers
            }
            arrays = {name: self.buffers[name] for name in initial_values}
            names = tuple(name_by_id.get(id(value), f"{path}.{key}") for key, value in parameters)
            layers.append(RunningStatistics(path, arrays, initial_values, names))
        return layers
