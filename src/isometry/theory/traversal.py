"""The theory's one traversal of a network's layers, and the queries of the rule table.

`_iterate_layers` gives each layer its rule and its context. The propagation step and the
finite-width parts of a network are both built from that sequence.

Diagonal Jacobians commute and are therefore not free, so consecutive ones must enter the free
product as a single factor. The traversal merges their dropout masks, and first regroups each
`Repeat` so that no such sequence crosses its boundary.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from isometry.network.layers import Layer, Repeat
from isometry.network.network import Network
from isometry.network.traversal import compute_output_width, iterate_leaves, map_layers
from isometry.theory.activation_moments import ActivationMoments, Step
from isometry.theory.covariance.groups import PositionGroups, build_single_group
from isometry.theory.dropout_masks import MaskExposure
from isometry.theory.finite_width.parts import Part, build_scaling_part
from isometry.theory.jacobian_factors import FactorAccumulator
from isometry.theory.rules.base import LayerContext, LayerRule, get_rule, track_mask_exposure


def compute_input_moments(
    network: Network, groups: PositionGroups | None = None
) -> ActivationMoments:
    """Return the moments of the input of `network`, with a Gram matrix if `groups` is given."""
    gram = None if groups is None else groups.build_uniform_gram(network.input_similarity)
    return ActivationMoments(math.log(network.input_variance), gram=gram)


def compute_value_fraction(network: Network) -> float:
    """Return min(n_0, n_L) / n_0, the number of singular values of `network` per input entry."""
    width = network.input_width or 1
    return min(1.0, compute_output_width(network.layers, width) / width)


def build_step(
    layers: Sequence[Layer], width: int, factors: FactorAccumulator | None = None, **options: Any
) -> Step:
    """Return the step through `layers` with the input `width`, which records into `factors`.

    `options` are further fields of `LayerContext`.
    """
    context = _TraversalContext(width=width, factors=factors or FactorAccumulator(), **options)
    return context.build_step(layers)


def build_parts(network: Network) -> tuple[Part, ...]:
    """Return the finite-width parts of `network`."""
    context = _TraversalContext(
        width=network.input_width or 1,
        factors=FactorAccumulator(),
        is_pinned=network.q_star is not None,
    )
    return context.build_parts(network.layers, compute_input_moments(network))


class _TraversalContext(LayerContext):
    """A context through which the rules of `Repeat` and `Residual` reenter the traversal."""

    def build_step(self, layers: Sequence[Layer]) -> Step:
        steps = []
        for layer, rule, context in _iterate_layers(layers, self):
            if rule.is_diagonal and context.keep_probability < 1:
                steps.append(_build_mask_step(context))
            steps.append(rule.build_step(layer, context))
        if len(steps) == 1:
            return steps[0]

        def apply_steps(moments: ActivationMoments, count: float) -> ActivationMoments:
            for step in steps:
                moments = step(moments, count)
            return moments

        return apply_steps

    def build_parts(self, layers: Sequence[Layer], moments: ActivationMoments) -> tuple[Part, ...]:
        parts: list[Part] = []
        entries = list(_iterate_layers(layers, self))
        for index, (layer, rule, context) in enumerate(entries):
            if rule.is_diagonal and context.keep_probability < 1:
                mean = moments.normalized_mean
                parts.append(build_scaling_part(context.width, mean, 1.0, context.keep_probability))
            parts += rule.build_parts(layer, context, moments)
            if index + 1 < len(entries):
                moments = rule.build_step(layer, context)(moments, 0.0)
        return tuple(parts)


def _build_mask_step(context: LayerContext) -> Step:
    """Return a step that only records consecutive diagonal layers' merged mask in `context`."""
    mask_count = context.factors.masks[context.keep_probability, context.width]

    def record_mask(moments: ActivationMoments, count: float) -> ActivationMoments:
        mask_count[0] += count
        return moments

    return record_mask


def _iterate_layers(
    layers: Sequence[Layer], context: LayerContext
) -> Iterator[tuple[Layer, LayerRule[Any], LayerContext]]:
    """Yield each of the regrouped `layers` with its rule and its own context.

    That is `context` with the layer's input width and merged keep probability.
    """
    width = context.width
    layers = list(_regroup_repeats(layers, width))
    rules = [get_rule(layer) for layer in layers]
    for index, (layer, rule) in enumerate(zip(layers, rules, strict=True)):
        keep_probability = _merge_dropout_masks(layers, rules, index)
        if width != context.width or keep_probability != context.keep_probability:
            context = replace(context, width=width, keep_probability=keep_probability)
        yield layer, rule, context
        width = compute_output_width([layer], width)


def _merge_dropout_masks(
    layers: Sequence[Layer], rules: Sequence[LayerRule[Any]], index: int
) -> float:
    """Return the keep probability of the masks that are merged into `layers[index]`.

    The masks of consecutive diagonal factors all belong to the layer that has the first factor.
    `rules` holds the rule of each layer.
    """
    if rules[index].ends_with_diagonal:
        index += 1
    elif index > 0 and (rules[index - 1].is_diagonal or rules[index - 1].ends_with_diagonal):
        return 1.0
    keep_probability = 1.0
    while index < len(layers) and rules[index].is_diagonal:
        keep_probability *= 1 - rules[index].get_dropout_rate(layers[index])
        index += 1
    return keep_probability


def _has_leading_diagonal(layer: Layer) -> bool:
    while isinstance(layer, Repeat):
        layer = layer.layers[0]
    return get_rule(layer).is_diagonal


def _regroup_repeats(
    layers: Sequence[Layer], width: int, precedes_diagonal: bool = False
) -> Iterator[Layer]:
    """Yield `layers` regrouped so that no `Repeat` changes the width or splits diagonal layers.

    `precedes_diagonal` says whether the layer after `layers` is diagonal.
    """
    for index, layer in enumerate(layers):
        if not isinstance(layer, Repeat):
            yield layer
        elif index + 1 < len(layers):
            yield from _regroup_repeat(layer, width, _has_leading_diagonal(layers[index + 1]))
        else:
            yield from _regroup_repeat(layer, width, precedes_diagonal)
        width = compute_output_width([layer], width)


def _regroup_repeat(repeat: Repeat, width: int, precedes_diagonal: bool) -> Iterator[Layer]:
    output_width = compute_output_width(repeat.layers, width)
    splits_diagonals = precedes_diagonal or _has_leading_diagonal(repeat)
    if repeat.times > 1 and output_width == width and not splits_diagonals:
        yield repeat
        return
    if repeat.times <= 2:
        yield from _regroup_repeats(repeat.layers * repeat.times, width, precedes_diagonal)
        return
    body = list(_regroup_repeats(repeat.layers, output_width, True))
    start = next((i for i, layer in enumerate(body) if not _has_leading_diagonal(layer)), None)
    if start is None:
        yield from body * repeat.times
        return
    # Peel off the first and the last iteration, and rotate the leading diagonals to the body's end.
    yield from _regroup_repeats(repeat.layers, width, True)
    yield from body[:start]
    yield Repeat((*body[start:], *body[:start]), repeat.times - 2)
    yield from body[start:]


def has_exposed_mask(layers: Sequence[Layer]) -> bool:
    """Return whether a dropout in `layers` follows a residual block or begins a branch.

    With no weight matrix in between, such a mask is not free from the factors before it.
    """
    return track_mask_exposure(layers, MaskExposure.SHIELDED) is MaskExposure.DETECTED


def get_max_dropout_rate(layers: Sequence[Layer]) -> float:
    """Return the largest dropout rate in `layers`."""
    return max(get_rule(layer).get_dropout_rate(layer) for layer, _ in iterate_leaves(layers))


def partition_positions(network: Network) -> PositionGroups:
    """Return the position groups of `network`: one group, unless a layer distinguishes more."""
    return _find_partition(network) or build_single_group(network.position_count)


def _find_partition(network: Network) -> PositionGroups | None:
    for layer, _ in iterate_leaves(network.layers):
        if groups := get_rule(layer).partition_positions(layer, network):
            return groups
    return None


def _has_dense_equivalent(network: Network) -> bool:
    leaves = iterate_leaves(network.layers)
    return all(get_rule(layer).has_dense_equivalent(layer) for layer, _ in leaves)


def is_dense_at_each_position(network: Network) -> bool:
    """Return whether the Jacobian of `network` has exactly the law of its dense equivalent."""
    return _has_dense_equivalent(network) and _find_partition(network) is None


def to_dense_equivalent(network: Network) -> Network | None:
    """Return the network that acts on one vector as `network` acts on equal positions, or None."""
    if not _has_dense_equivalent(network):
        return None
    layers = map_layers(
        lambda layer: get_rule(layer).to_dense_equivalent(layer, network), network.layers
    )
    return Network(layers, input_width=network.input_width, input_variance=network.input_variance)
