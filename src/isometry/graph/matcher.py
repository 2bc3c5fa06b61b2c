"""The state of pattern matching on a graph, and the graph queries that patterns share."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypedDict

from isometry.graph.blocks import Block
from isometry.graph.graph import find_parameter_names, is_reshape, sort_nodes
from isometry.graph.paths import is_within_module
from isometry.graph.primitives import Node
from isometry.graph.probes import IDENTITY_MAP, Prober

_MAX_REGION_SIZE = 64  # nodes: more than any implementation of a norm or an activation has


class Region(NamedTuple):
    """Signal `nodes`, in execution order, with the single entry `start` and a single exit."""

    start: Node
    nodes: list[Node]


class BlockFields(TypedDict):
    """The constructor arguments that every block type has."""

    nodes: tuple[Node, ...]
    operands: tuple[Node, ...]
    parameter_names: tuple[str, ...]
    name: str


class Matcher:
    """The assignment of the signal nodes of `prober.graph` to the blocks matched so far.

    Attributes:
        graph: The graph that is being parsed.
        prober: The numerical tests on `graph`.
        nodes: The signal nodes, in execution order.
        owners: The block that has claimed each node.
    """

    def __init__(self, prober: Prober) -> None:
        graph = self.graph = prober.graph
        self.prober = prober
        self.nodes = [node for node in graph.nodes if node in graph.signal_nodes]
        self.owners: dict[Node, Block] = {}
        self._outputs = set(graph.outputs)
        self._identity_nodes = set(filter(self._is_identity, self.nodes))

    def _is_identity(self, node: Node) -> bool:
        operands = self.graph.get_signal_operands(node)
        return (
            len(operands) == 1
            and operands[0].size == node.size
            and (is_reshape(node) or self.prober.fit_affine_map(node) == IDENTITY_MAP)
        )

    def claim_nodes(self, block: Block) -> None:
        """Record `block` as the owner of its nodes."""
        self.owners.update(dict.fromkeys(block.nodes, block))

    def is_unclaimed(self, node: Node) -> bool:
        """Return whether no block has claimed `node`."""
        return node not in self.owners

    def is_passthrough(self, node: Node) -> bool:
        """Return whether `node` is an unclaimed reshape, copy or cast, which needs no block."""
        return node in self._identity_nodes and node not in self.owners

    def compute_origins(self) -> dict[Node, Node]:
        """Return, for each passthrough node, its nearest ancestor that is not a passthrough."""
        origins: dict[Node, Node] = {}
        for node in filter(self.is_passthrough, self.nodes):
            [operand] = self.graph.get_signal_operands(node)
            origins[node] = origins.get(operand, operand)
        return origins

    def get_only_consumer(self, node: Node) -> Node | None:
        """Return the consumer of `node` if it has exactly one and is not an output."""
        consumers = self.graph.consumers[node]
        return consumers[0] if len(consumers) == 1 and node not in self._outputs else None

    def iterate_successors(self, node: Node) -> Iterator[Node]:
        """Yield the unclaimed nodes in series after `node`, up to the next fork or join."""
        while (consumer := self.get_only_consumer(node)) and self.is_unclaimed(consumer):
            if len(self.graph.get_signal_operands(consumer)) > 1:
                return
            node = consumer
            yield node

    def find_region(self, end: Node) -> Region | None:
        """Return the unclaimed region from the immediate dominator of `end` to `end`.

        The result is None if there is no such region, if it has more than `_MAX_REGION_SIZE` nodes,
        or if one of its inner nodes has a consumer outside the region.
        """
        start = self.graph.dominators[end]
        if start is None:
            return None
        nodes = {end}
        worklist = [end]
        while worklist:
            for operand in self.graph.get_signal_operands(worklist.pop()):
                if operand is not start and operand not in nodes:
                    nodes.add(operand)
                    worklist.append(operand)
            if len(nodes) > _MAX_REGION_SIZE or not self.owners.keys().isdisjoint(nodes):
                return None
        if not self.is_consumed_only_by(nodes - {end}, nodes):
            return None
        return Region(start, sort_nodes(nodes))

    def is_consumed_only_by(self, nodes: Iterable[Node], allowed_nodes: Iterable[Node]) -> bool:
        """Return whether `nodes` are not outputs, and only `allowed_nodes` read them."""
        consumers = {consumer for node in nodes for consumer in self.graph.consumers[node]}
        return consumers.issubset(allowed_nodes) and self._outputs.isdisjoint(nodes)

    def find_learned_operand(self, node: Node) -> Node | None:
        """Return the operand with which `node` scales or shifts the signal by one parameter."""
        operands = [
            operand
            for operand in self.graph.get_side_operands([node])
            if self.prober.find_scalar_value(operand) is None
        ]
        if (
            len(operands) != 1
            or self.prober.fit_affine_map(node) is None
            or operands[0] in self.graph.input_dependent_nodes
        ):
            return None
        return operands[0] if len(find_parameter_names(operands)) == 1 else None

    def create_block_fields(
        self,
        nodes: Iterable[Node],
        operands: Iterable[Node] | None = None,
        name: str | None = None,
    ) -> BlockFields:
        """Return the common fields of a block that consists of `nodes`.

        `operands` defaults to the signal nodes that `nodes` read from outside, and `name` to the
        path of the block's module.
        """
        node_set = set(nodes)
        nodes = sort_nodes(node_set)
        if operands is None:
            operands = dict.fromkeys(
                operand
                for node in nodes
                for operand in self.graph.get_signal_operands(node)
                if operand not in node_set
            )
        parameter_names = tuple(
            dict.fromkeys(
                parameter_name
                for operand in self.graph.get_side_operands(nodes)
                for parameter_name in find_parameter_names([operand])
            )
        )
        return BlockFields(
            nodes=tuple(nodes),
            operands=tuple(operands),
            parameter_names=parameter_names,
            name=_choose_block_name(nodes[0], parameter_names) if name is None else name,
        )


def _choose_block_name(first_node: Node, parameter_names: tuple[str, ...]) -> str:
    """Return the path of the module that executed `first_node`, or else the node's operation.

    A submodule that owns the first of `parameter_names` takes precedence.
    """
    if parameter_names:
        owner_path = parameter_names[0].rpartition(".")[0]
        if is_within_module(owner_path, first_node.path) and "parametrizations" not in owner_path:
            return owner_path or parameter_names[0]
    return first_node.path or first_node.operation
