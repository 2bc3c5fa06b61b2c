"""The choice of each module's `training` flag during a trace."""

from collections.abc import Callable

from torch import nn

from isometry.errors import UnsupportedModel
from isometry.graph.adapter import ExecutionMode
from isometry.graph.graph import Graph
from isometry.torch.batch_norm import (
    BatchNormTracking,
    disable_synchronization,
    is_batch_norm,
)


class TrainingModeSelector:
    """The `training` flags that `mode` implies for the modules of `root`.

    If `root` is already in training mode, a submodule in evaluation mode is taken to be deliberate.
    `tracking` identifies the BatchNorm layers that have never seen data.

    Attributes:
        forces_batch_statistics: Whether a BatchNorm in evaluation mode was set to training mode.
    """

    def __init__(self, root: nn.Module, mode: ExecutionMode, tracking: BatchNormTracking) -> None:
        self.forces_batch_statistics = False
        self._root = root
        self._mode = mode
        self._tracking = tracking
        self._is_resolved = mode is ExecutionMode.EVALUATION
        self._evaluation_modules: set[nn.Module] = set()
        self._training_modules: set[nn.Module] = set()
        if mode is ExecutionMode.TRAINING and not root.training:
            self._training_modules = _find_unfrozen_modules(root)

    @property
    def is_training(self) -> bool:
        """Whether the model as a whole is traced in training mode."""
        if self._mode is ExecutionMode.EVALUATION:
            return False
        return self._root.training or bool(self._training_modules)

    def set_training_flag(self, module: nn.Module) -> None:
        """Set the mode of `module` for the next trace. The caller restores its attributes."""
        if self._mode is ExecutionMode.EVALUATION or module in self._evaluation_modules:
            module.training = False
        elif module in self._training_modules:
            module.training = True
        elif is_batch_norm(module) and not module.training:
            is_trainable = any(parameter.requires_grad for parameter in module.parameters())
            is_requested = self._mode is not ExecutionMode.CURRENT and is_trainable
            module.training = is_requested or self._tracking.is_untrained(module)
            self.forces_batch_statistics |= module.training
        disable_synchronization(module)

    def run_trace(self, create_graph: Callable[[], Graph]) -> Graph:
        """Return `create_graph()`. Until a call succeeds, it may retry with other flags."""
        if self._is_resolved:
            return create_graph()
        try:
            graph = create_graph()
        except UnsupportedModel:
            if not self._training_modules:
                raise
            self._training_modules.clear()  # training needs more than x, as a detector's targets
            graph = create_graph()
        self._is_resolved = True
        return self._disable_layer_drop(graph, create_graph)

    def _disable_layer_drop(self, graph: Graph, create_graph: Callable[[], Graph]) -> Graph:
        """Set the nearest ancestors of skipped layers to evaluation mode, if more layers run.

        `create_graph` retraces the model after each change. Return the last graph that gained
        parameters, or `graph` if none did.
        """
        while self.is_training:
            ancestors = self._find_ancestors_of_skipped(graph)
            if not ancestors:
                break
            previous_modules = self._evaluation_modules
            names = self._find_traced_parameters(previous_modules.union(ancestors), create_graph)
            if len(names) <= len(graph.parameters):
                self._evaluation_modules = previous_modules
                break
            # An outer module keeps its own training behavior, such as SpecAugment, if it can.
            for count in range(1, len(ancestors) + 1):
                modules = previous_modules.union(ancestors[:count])
                if count == len(ancestors) or names <= self._find_traced_parameters(
                    modules, create_graph
                ):
                    self._evaluation_modules = modules
                    break
            graph = create_graph()
        return graph

    def _find_traced_parameters(
        self, evaluation_modules: set[nn.Module], create_graph: Callable[[], Graph]
    ) -> set[str]:
        """Set `evaluation_modules`, and return the parameters of a trace, or none if it fails."""
        self._evaluation_modules = evaluation_modules
        try:
            return set(create_graph().parameters)
        except UnsupportedModel:
            return set()

    def _find_ancestors_of_skipped(self, graph: Graph) -> list[nn.Module]:
        """Return the modules that ran in `graph` and contain a layer that did not, deepest first.

        Those that this selector has already set to evaluation mode are omitted.
        """
        executed_paths: set[str] = set()
        for name in graph.parameters:
            if name.rpartition(".")[0] not in executed_paths:
                executed_paths.update(_list_ancestor_paths(name))
        paths: set[str] = set()
        for name, _ in self._root.named_parameters():
            if name.rpartition(".")[0] not in executed_paths:
                paths |= executed_paths.intersection(_list_ancestor_paths(name))
        paths_by_depth = sorted(paths, key=lambda path: (-path.count("."), not path, path))
        modules = map(self._root.get_submodule, paths_by_depth)
        return [module for module in modules if module not in self._evaluation_modules]


def _list_ancestor_paths(parameter_name: str) -> list[str]:
    parts = parameter_name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]


def _find_unfrozen_modules(root: nn.Module) -> set[nn.Module]:
    """Return the modules of `root`, except those with only frozen parameters and their children."""
    frozen_modules: set[nn.Module] = set()
    for module in root.modules():
        if {parameter.requires_grad for parameter in module.parameters()} == {False}:
            frozen_modules.update(module.modules())
    return set(root.modules()) - frozen_modules
