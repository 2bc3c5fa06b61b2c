"""A cache of block trees by the structure of their graphs, for repeated traces of one model.

A parse depends on three things, and each is checked before a cached tree is used:

1. The structure of the graph, which is the key.
2. Which constants are scalars, and their values. They are read again, in one transfer.
3. The results of probes. A probe never reads a parameter's values. It runs again if it reads any
   other array, or executes a call whose key does not identify its function across traces.

An entry has the positions of nodes in place of the nodes, so it keeps no model or array alive.
"""

import dataclasses
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

from isometry.graph.blocks import ActivationBlock, Block
from isometry.graph.graph import Graph
from isometry.graph.lru_cache import LruCache
from isometry.graph.operands import OperandView
from isometry.graph.pointwise import get_pointwise_function
from isometry.graph.primitives import Constant, Node, PortableKey
from isometry.graph.probes import Prober
from isometry.graph.tree import BlockTree

_MAX_TREE_COUNT = 8  # one call traces a model on a few batch sizes and in up to two modes


class _NodePosition(int):
    """The position of a node in `Graph.nodes`."""


class _CacheEntry(NamedTuple):
    """The fields of a `BlockTree` and the facts that they depend on, with `_NodePosition`s."""

    tree_fields: Any
    scalar_nodes: tuple[_NodePosition, ...]
    scalar_values: list[float | None]
    probe_records: tuple[Any, ...]


_entries: LruCache[_CacheEntry] = LruCache(_MAX_TREE_COUNT)


def get_or_parse(graph: Graph, parse: Callable[[Prober], BlockTree]) -> BlockTree:
    """Return the cached tree for the structure of `graph` if it is valid, or else call `parse`."""
    prober = Prober(graph)
    positions = {node: _NodePosition(position) for position, node in enumerate(graph.nodes)}
    key = _compute_structure_key(graph, positions)
    entry = _entries.get(key)
    if entry is not None and _is_valid(entry, prober):
        converter = _TreeConverter(graph.nodes.__getitem__, prober)
        chains, owners, origins = converter.convert(entry.tree_fields)
        owners_by_node = dict(zip(*owners, strict=True))
        return BlockTree(graph, prober, chains, owners_by_node, dict(zip(*origins, strict=True)))
    tree = parse(prober)
    converter = _TreeConverter(positions.__getitem__, None)
    owners = tuple(tree.owners), tuple(tree.owners.values())
    origins = tuple(tree.origins), tuple(tree.origins.values())
    _entries[key] = _CacheEntry(
        converter.convert((tree.chains, owners, origins)),
        converter.convert(tuple(prober.scalar_values)),
        list(prober.scalar_values.values()),
        tuple(
            record._replace(nodes=converter.convert(record.nodes))
            for record in prober.volatile_records
        ),
    )
    return tree


def clear_parse_cache() -> None:
    """Forget every cached tree."""
    _entries.clear()


def _compute_structure_key(graph: Graph, positions: dict[Node, _NodePosition]) -> Hashable:
    """Return a key for everything about `graph` that a parse reads, other than values."""
    call_numbers: dict[Hashable, int] = {}
    call_keys: list[Hashable] = []
    signal_nodes = graph.signal_nodes

    def number_call(node: Node) -> int:
        key = node.call.key
        number = call_numbers.get(key)
        if number is None:
            number = call_numbers[key] = len(call_keys)
            call_keys.append(key if isinstance(key, PortableKey) else None)
        return number

    nodes = tuple(
        (
            # A constant's primitive holds its buffer.
            node.primitive.is_random if isinstance(node.primitive, Constant) else node.primitive,
            number_call(node),
            tuple(map(positions.__getitem__, node.inputs)),
            node.shape,
            node.dtype_info,
            node.path,
            node.operation,
            node.result_index,
            node.is_fixed,
            node.passes_gradient,
            node in signal_nodes,
        )
        for node in graph.nodes
    )
    roots = tuple(positions[node] for node in (graph.start, *graph.outputs))
    return type(graph.backend), graph.backend.device, roots, tuple(call_keys), nodes


def _is_valid(entry: _CacheEntry, prober: Prober) -> bool:
    """Return whether the facts that `entry` depends on hold in `prober.graph`."""
    nodes: list[Any] = prober.graph.nodes
    scalar_nodes = [nodes[position] for position in entry.scalar_nodes]
    return prober.find_scalar_values(scalar_nodes) == entry.scalar_values and all(
        record.query(prober, *(nodes[position] for position in record.nodes)) == record.result
        for record in entry.probe_records
    )


class _TreeConverter:
    """A copier of blocks that replaces each node, or each position, by `convert_node` of it.

    With a `prober`, each activation gets its function in that prober's graph. Without, it has none.
    """

    def __init__(self, convert_node: Callable[[Any], Any], prober: Prober | None) -> None:
        self._convert_node = convert_node
        self._prober = prober
        self._records: dict[Block | OperandView, Any] = {}

    def convert(self, value: Any) -> Any:
        """Return a copy of `value`: a node, a block, a view, a collection, or plain data."""
        value_type = type(value)
        if value_type is Node or value_type is _NodePosition:
            return self._convert_node(value)
        if value_type is tuple or value_type is frozenset:
            return value_type([self.convert(item) for item in value])
        if not isinstance(value, Block | OperandView):
            return value
        if value not in self._records:
            self._records[value] = self._convert_record(value)
        return self._records[value]

    def _convert_record(self, record: Block | OperandView) -> Any:
        record_type: Any = type(record)
        fields = {
            name: self.convert(getattr(record, name)) for name in _get_field_names(record_type)
        }
        if isinstance(record, ActivationBlock):
            start, nodes = fields["operands"][0], fields["nodes"]
            fields["function"] = self._prober and get_pointwise_function(self._prober, start, nodes)
        return record_type(**fields)


@cache
def _get_field_names(record_type: type) -> list[str]:
    return [field.name for field in dataclasses.fields(record_type)]
