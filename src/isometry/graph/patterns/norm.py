"""The pattern for normalization layers: regions whose output is invariant to the input's scale."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from isometry.array_types import Array
from isometry.graph.blocks import NormBlock
from isometry.graph.graph import get_view_base
from isometry.graph.matcher import Matcher, Region
from isometry.graph.operands import OperandView
from isometry.graph.primitives import Contract, Elementwise, Node, Other, Reduce
from isometry.graph.probes import Prober
from isometry.graph.region_probe import compute_is_close, count_changes, create_region_probe

_INPUT_SCALE = 100.0  # large enough that any usual epsilon is negligible
_UNIFORM_TOLERANCE = 1e-2  # entries that differ by less, for outputs of size 1, count as equal


class _NormProperties(NamedTuple):
    """The probed fields of a `NormBlock`, with its parameters as indices in `find_parameters`."""

    is_centered: bool
    group_size: int
    group_channel_count: int
    scale_index: int | None
    shift_index: int | None
    scale_offset: float
    output_rms: float


class _NormResponses(NamedTuple):
    """Scalars that summarize how a scale-invariant function responds to changes of its arguments.

    Attributes:
        odd_maximum: The largest magnitude of the function's odd part.
        odd_mean_square: The mean square of the odd part.
        even_range: The difference between the extrema of the even part.
        is_centered: Whether a shift of the input leaves the output unchanged.
        group_size: The number of outputs that depend on the first input.
        group_lengths: For each axis of the input, the number of indices that those outputs have.
        parameter_changes: For each parameter, the range of the change that raising it causes, and
            the mean product of that change with the odd part.
    """

    odd_maximum: Array
    odd_mean_square: Array
    even_range: Array
    is_centered: Array
    group_size: Array
    group_lengths: list[Array]
    parameter_changes: list[tuple[Array, Array]]


def match_norm(node: Node, matcher: Matcher) -> list[NormBlock]:
    """Match the longest norm that ends at `node`, and any learned scale and shift after it."""
    prober = matcher.prober
    matches = [
        (region, properties)
        for region in iterate_normalizing_regions(node, matcher)
        if (properties := prober.run_probe(_probe_norm, region.start, node))
    ]
    if not matches:
        return []
    (start, nodes), properties = _extend_norm(*matches[-1], matcher)
    parameters = prober.find_parameters(start, nodes[-1])
    scale, shift = (
        None if index is None else OperandView(parameters[index])
        for index in (properties.scale_index, properties.shift_index)
    )
    block = NormBlock(
        **matcher.create_block_fields(nodes, [start]),
        is_centered=properties.is_centered,
        group_size=properties.group_size,
        group_channel_count=properties.group_channel_count,
        scale=scale,
        shift=shift,
        scale_offset=properties.scale_offset,
        output_rms=properties.output_rms,
    )
    return [block]


def iterate_normalizing_regions(end: Node, matcher: Matcher) -> Iterator[Region]:
    """Yield the candidate regions for a norm or a softmax that ends at `end`, shortest first.

    Each candidate preserves the size of its input, and contains a reduction or a fused operation.
    """
    is_fused = isinstance(end.primitive, Other)
    is_join = (
        isinstance(end.primitive, Elementwise) and len(matcher.graph.get_signal_operands(end)) > 1
    )
    if not end.is_real or not (is_join or is_fused):
        return
    start = end
    nodes: list[Node] = []
    while region := matcher.find_region(start):
        if region.start.size != end.size:
            return
        if nodes and not matcher.is_consumed_only_by([start], nodes):
            return
        # Before the division, a norm may only center, and a softmax only shift and exponentiate.
        reduction_types = Reduce if nodes else Reduce | Contract | Other
        has_reduction = any(isinstance(node.primitive, reduction_types) for node in region.nodes)
        if not has_reduction and (not nodes or is_fused):
            return
        start = region.start
        nodes = region.nodes + nodes
        if start.is_real and (has_reduction or not matcher.prober.fit_affine_map(nodes[0])):
            yield Region(start, nodes)


def _extend_norm(
    region: Region, properties: _NormProperties, matcher: Matcher
) -> tuple[Region, _NormProperties]:
    """Return `region` and `properties` extended by a per-unit scale and shift that follow."""
    start, nodes = region
    pending_nodes: list[Node] = []
    for successor in matcher.iterate_successors(nodes[-1]):
        pending_nodes.append(successor)
        affine_map = matcher.prober.fit_affine_map(successor)
        is_positive_factor = (
            affine_map and affine_map.is_constant_linear and affine_map.coefficients[0] > 0
        )
        if matcher.is_passthrough(successor) or is_positive_factor:
            continue
        operand = matcher.find_learned_operand(successor)
        if not operand or get_view_base(operand).size > max(operand.shape, default=1):
            break  # the operand is not a vector
        if not (extended_properties := matcher.prober.run_probe(_probe_norm, start, successor)):
            break
        properties = extended_properties
        nodes = nodes + pending_nodes
        pending_nodes = []
    return Region(start, nodes), properties


def _probe_norm(prober: Prober, start: Node, end: Node) -> _NormProperties | None:
    """Return the properties of the function from `start` to `end`, or None if it is not a norm."""
    probe = create_region_probe(prober.graph, start, end)

    def evaluate_at(factor: float, shift: float = 0.0, spike: float = 0.0) -> Array:
        scale = factor * _INPUT_SCALE
        return probe.evaluate(probe.create_input(scale, scale / 2 + shift, spike))

    x = probe.create_input(_INPUT_SCALE, _INPUT_SCALE / 2)
    y = probe.evaluate(x)
    if not probe.is_close(y, evaluate_at(2)):
        return None
    responses: _NormResponses = probe.reduce_arrays(
        partial(_summarize_responses, probe.shape),
        y,
        evaluate_at(-1),
        evaluate_at(1, shift=_INPUT_SCALE),
        evaluate_at(1, spike=100 * _INPUT_SCALE),
        [probe.evaluate(x, {parameter: 2.0}) for parameter in prober.find_parameters(start, end)],
    )
    # A norm is an odd function plus its shift, which is uniform since all parameters are 1.
    if (
        not responses.odd_maximum
        or responses.even_range > _UNIFORM_TOLERANCE * responses.odd_maximum
    ):
        return None
    # Raising a shift from 1 to 2 adds a constant. Raising a scale adds odd_part / (offset + 1).
    scale_increases: dict[int, float] = {}
    shift_indices: list[int] = []
    for index, (change_range, projection) in enumerate(responses.parameter_changes):
        if change_range > _UNIFORM_TOLERANCE:
            scale_increases[index] = projection / responses.odd_mean_square
        else:
            shift_indices.append(index)
    if len(scale_increases) > 1 or len(shift_indices) > 1:
        return None
    scale_index, scale_increase = next(iter(scale_increases.items()), (None, 1.0))
    scale_offset = round(float(1 / scale_increase - 1), 3) + 0.0  # + 0.0 turns -0.0 into 0.0
    return _NormProperties(
        is_centered=bool(responses.is_centered),
        group_size=int(responses.group_size),
        group_channel_count=int(responses.group_lengths[prober.graph.channel_axes[start]]),
        scale_index=scale_index,
        shift_index=next(iter(shift_indices), None),
        scale_offset=scale_offset,
        output_rms=float(f"{np.sqrt(responses.odd_mean_square) / (1 + scale_offset):.4g}"),
    )


def _summarize_responses(
    input_shape: tuple[int, ...],
    y: Array,
    at_negated: Array,
    at_shifted: Array,
    at_perturbed: Array,
    at_raised_parameters: list[Array],
) -> _NormResponses:
    """Return the comparison of the output `y` with the outputs for modified arguments."""
    odd_part = (y - at_negated) / 2
    even_part = y - odd_part
    changes = [output - y for output in at_raised_parameters]
    return _NormResponses(
        abs(odd_part).max(),
        (odd_part**2).mean(),
        even_part.max() - even_part.min(),
        compute_is_close(y, at_shifted),
        *count_changes(y.reshape(input_shape), at_perturbed.reshape(input_shape)),
        [(change.max() - change.min(), (change * odd_part).mean()) for change in changes],
    )
