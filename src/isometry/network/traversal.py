"""Traversal of nested layers: iteration, transformation and width inference.

The functions rely on `Layer.sublayers`, so a new layer type needs no change here.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from isometry.errors import InvalidNetwork
from isometry.network.layers import Dense, Layer, Repeat
from isometry.network.limits import MAX_NESTING


def iterate_layers(
    layers: Iterable[Layer], repeat_count: int = 1, nesting: int = 0
) -> Iterator[tuple[Layer, int]]:
    """Yield every layer of `layers` in preorder, with the number of times that it is applied.

    `repeat_count` and `nesting` describe the enclosing layers. A `Repeat` is not unrolled.
    """
    if nesting > MAX_NESTING:
        raise InvalidNetwork(f"layers may be nested at most {MAX_NESTING} levels deep")
    for layer in layers:
        yield layer, repeat_count
        if layer.sublayer_field:
            inner_count = repeat_count * layer.repeat_count
            yield from iterate_layers(layer.sublayers, inner_count, nesting + 1)


def iterate_leaves(layers: Iterable[Layer]) -> Iterator[tuple[Layer, int]]:
    """Yield the items of `iterate_layers(layers)` whose layer contains no other layers."""
    return (item for item in iterate_layers(layers) if not item[0].sublayer_field)


def iterate_trunk(layers: Iterable[Layer]) -> Iterator[Layer]:
    """Yield each of `layers` once, entering a `Repeat` but not a residual branch."""
    for layer in layers:
        if isinstance(layer, Repeat):
            yield from iterate_trunk(layer.layers)
        else:
            yield layer


def iterate_unrolled(layers: Iterable[Layer]) -> Iterator[Layer]:
    """Yield `layers` in execution order, unrolling each `Repeat` outside residual branches."""
    for layer in layers:
        if isinstance(layer, Repeat):
            for _ in range(layer.times):
                yield from iterate_unrolled(layer.layers)
        else:
            yield layer


def map_layers(transform: Callable[[Layer], Layer], layers: Iterable[Layer]) -> tuple[Layer, ...]:
    """Return `layers` with `transform` applied to every layer, after the layers it contains."""

    def map_layer(layer: Layer) -> Layer:
        if layer.sublayer_field:
            layer = replace(layer, **{layer.sublayer_field: map_layers(transform, layer.sublayers)})
        return transform(layer)

    return tuple(map(map_layer, layers))


def map_dense_layers(
    transform: Callable[[Dense], Dense], layers: Iterable[Layer]
) -> tuple[Layer, ...]:
    """Return `layers` with `transform` applied to every `Dense` layer, subclasses included."""
    return map_layers(lambda layer: transform(layer) if isinstance(layer, Dense) else layer, layers)


def compute_output_width(layers: Iterable[Layer], width: int) -> int:
    """Return the width after `layers` for an input of `width`, which each layer validates."""
    for layer in layers:
        width = layer.compute_output_width(width)
    return width
