"""The new values of a model's arrays, held as recipes until the commit."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from isometry.array_types import Array
from isometry.graph.adapter import ModelAdapter
from isometry.graph.graph import Graph
from isometry.graph.layouts import StridedLayout
from isometry.graph.primitives import Node
from isometry.initialization.recipes import Assign, Edit, Recipe
from isometry.initialization.transaction import ParameterTransaction


class StagingArea(ABC):
    """The staged parameters and running statistics of the model of `adapter`.

    Each framework has a subclass, which generates the values on the device and caches them.

    Attributes:
        adapter: The model.
        recipes: The recipe of each staged array, by name.
    """

    def __init__(self, adapter: ModelAdapter) -> None:
        self.adapter = adapter
        self.recipes: dict[str, Recipe] = {}
        self._cache: dict[str, Array] = {}

    def add_edit(self, name: str, edit: Edit) -> None:
        """Append `edit` to the recipe of `name`. Earlier results of `get_value` become invalid."""
        self.recipes[name] = (*self.recipes.get(name, ()), edit)
        if name in self._cache:
            self._cache[name] = self._apply_edit(self._cache[name], edit)

    def assign_array(self, name: str, values: Array | float) -> None:
        """Replace the recipe of `name` with one that assigns `values`, and so retains them."""
        shape = tuple(self.adapter.get_array(name).shape)
        axes = tuple(range(len(shape)))
        layout = StridedLayout(shape, shape, tuple(map(range, shape)), axes, shape, shape, 0)
        self._cache.pop(name, None)
        self.recipes.pop(name, None)
        self.add_edit(name, Edit(Assign(layout, 0.0), (values,)))

    def get_overrides(self, nodes: Mapping[str, Node]) -> dict[Node, Array]:
        """Return the staged values of those `nodes` whose names are staged, for a `Replay`."""
        return {node: self.get_value(name) for name, node in nodes.items() if name in self.recipes}

    def set_overrides(self, enabled: bool) -> None:
        """Make later traces read the staged values if `enabled`, and else the model's own."""
        names = self.recipes if enabled else ()
        self.adapter.set_overrides({name: self.get_value(name) for name in names})

    def needs_new_trace(self, graph: Graph) -> bool:
        """Return whether a replay of `graph` with the staged values differs from a new trace.

        A replay reuses the traced running statistics, and discrete decisions such as a router's.
        """
        if not self.recipes.keys() <= graph.parameters.keys():
            return True
        changed_nodes = graph.find_descendants(graph.parameters[name] for name in self.recipes)
        return any(node.is_fixed for node in changed_nodes)

    def reserve_memory(self, graph: Graph) -> None:  # noqa: B027
        """Limit the cache, so that the replays of `graph` fit on the device beside it."""

    def finalize(self) -> None:  # noqa: B027
        """Handle the completion of the recipes, which precedes their diagnosis."""

    @abstractmethod
    def get_value(self, name: str) -> Array:
        """Return the staged `name`, with the shape, dtype and device of the model's array."""

    @abstractmethod
    def add_writes(self, transaction: ParameterTransaction) -> None:
        """Add to `transaction` the writes of all the staged values into the model."""

    @abstractmethod
    def _apply_edit(self, array: Array, edit: Edit) -> Array:
        """Return `array` after `edit`, in place if it is mutable."""
