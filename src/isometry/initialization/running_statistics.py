"""Reset of the running statistics of normalization layers whose inputs `init_` changes."""

from collections import defaultdict
from collections.abc import Collection, Container, Sequence

from isometry.array_types import Array
from isometry.diagnostics.actions import format_name_list
from isometry.graph.adapter import ModelAdapter, RunningStatistics
from isometry.graph.graph import Graph
from isometry.graph.paths import is_within_module
from isometry.graph.primitives import Node
from isometry.initialization.staging_area import StagingArea


def stage_statistics_reset(
    adapter: ModelAdapter,
    graph: Graph,
    layers: Sequence[RunningStatistics],
    kept_names: Container[str],
    staging: StagingArea,
) -> list[str]:
    """Stage the initial statistics of each of `layers` downstream of the arrays in `staging`.

    A layer keeps its statistics if they are in `kept_names`, or if `graph` does not contain it: its
    input may be unchanged, and a reset cannot be undone. A shared layer is in `layers` once for
    each of its paths. Returns sentences for the report. `adapter` reads the arrays.
    """
    used_layers = _select_updated_layers(adapter, layers)
    if not used_layers:
        return []
    changed_nodes = graph.find_descendants(graph.parameters[name] for name in staging.recipes)
    consumers: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for source in node.inputs:
            consumers[source].append(node)
    uses_by_names: defaultdict[tuple[str, ...], list[RunningStatistics]] = defaultdict(list)
    for layer in used_layers:
        uses_by_names[tuple(layer.arrays)].append(layer)
    reset_paths, stale_paths, untraced_paths = [], [], []
    for uses in uses_by_names.values():
        layer = uses[0]
        inputs = [_find_inputs(graph, use, consumers) for use in uses]
        if all(nodes is not None and changed_nodes.isdisjoint(nodes) for nodes in inputs):
            if not any(inputs):
                untraced_paths.append(layer.path)
            continue
        if any(name in kept_names for name in layer.arrays):
            stale_paths.append(layer.path)
            continue
        reset_paths.append(layer.path)
        for name in layer.arrays:
            staging.assign_array(name, layer.initial_values[name])
    sentences = []
    if reset_paths:
        sentences.append(f"the running statistics of {format_name_list(reset_paths)} are reset")
    if stale_paths:
        sentences.append(
            f"the inputs of {format_name_list(stale_paths)} change, but the running statistics "
            "are kept: they are frozen or not selected"
        )
    if untraced_paths:
        sentences.append(
            f"the running statistics of {format_name_list(untraced_paths)} are kept and may be "
            "stale: the output on x does not depend on them, so their inputs are unknown"
        )
    return sentences


def _select_updated_layers(
    adapter: ModelAdapter, layers: Sequence[RunningStatistics]
) -> list[RunningStatistics]:
    """Return those `layers` of `adapter` whose statistics differ from their initial values."""
    backend = adapter.backend
    initial_values = [dict(layer.initial_values) for layer in layers]

    def compare_arrays(layer_arrays: list[dict[str, Array]]) -> list[list[Array]]:
        return [
            [backend.xp.any(array != values[name]) for name, array in arrays.items()]
            for arrays, values in zip(layer_arrays, initial_values, strict=True)
        ]

    results = backend.run_program(compare_arrays, [dict(layer.arrays) for layer in layers])
    differences = backend.to_host(results)
    return [layer for layer, flags in zip(layers, differences, strict=True) if any(flags)]


def _find_inputs(
    graph: Graph, layer: RunningStatistics, consumers: defaultdict[Node, list[Node]]
) -> Collection[Node] | None:
    """Return the nodes of `graph` that `layer` normalizes, or None if they cannot be determined.

    `consumers` maps each node to the nodes that read it.
    """
    if layer.has_traced_path:
        nodes = {
            node for node in graph.nodes if node.path and is_within_module(node.path, layer.path)
        }
        return {
            source
            for node in nodes
            for source in node.inputs
            if source in graph.input_dependent_nodes
        } - nodes
    # Without module paths, follow the layer's parameters to the first node that reads the data.
    worklist = [
        graph.parameters[name] for name in layer.parameter_names if name in graph.parameters
    ]
    data_consumers: list[Node] = []
    while worklist:
        for consumer in consumers[worklist.pop()]:
            if consumer in graph.input_dependent_nodes:
                data_consumers.append(consumer)
            else:
                worklist.append(consumer)
    if not data_consumers:
        return () if layer.parameter_names else None
    first_consumer = min(data_consumers, key=lambda node: node.index)
    return [source for source in first_consumer.inputs if source in graph.input_dependent_nodes]
