"""Keeps sharded arrays sharded, with the compiler's own propagation.

On a mesh with Explicit axes, a sharding is part of an array's type, and operations such as a
reshape or a gather raise an error unless they are annotated. So only the model is traced with those
types. A replay reads the same buffers through a mesh with Auto axes, and the model's annotations
become sharding constraints.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


@cache
def to_auto_mesh(mesh: Mesh) -> Mesh:
    """Return the devices of `mesh` as a mesh with only Auto axes."""
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def has_explicit_axes(array: Any) -> bool:
    """Return whether `array`, or an abstract value, is on a mesh with an Explicit axis."""
    sharding = get_named_sharding(array)
    return sharding is not None and bool(sharding.mesh.explicit_axes)


def to_auto_axes(array: Any) -> Any:
    """Return a view of the buffers of `array` whose mesh has only Auto axes."""
    if not has_explicit_axes(array):
        return array
    return jax.device_put(array, array.sharding.update(mesh=to_auto_mesh(array.sharding.mesh)))


def restore_axis_types(array: Any, like: Any) -> Any:
    """Return `array`, which replaces `to_auto_axes(like)`, on the mesh of `like`."""
    return jax.device_put(array, like.sharding) if has_explicit_axes(like) else array


def find_mesh(arrays: Iterable[Any]) -> Mesh | None:
    """Return the mesh of the first of `arrays` that has one, or None."""
    meshes = (sharding.mesh for sharding in map(get_named_sharding, arrays) if sharding is not None)
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)


def get_named_sharding(array: Any) -> NamedSharding | None:
    """Return the sharding of `array` if it is on a mesh, and otherwise None."""
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def get_row_sharding(array: Any) -> NamedSharding | None:
    """Return the sharding of the first axis of `array` alone, or None if it is on no mesh."""
    sharding = get_named_sharding(array)
    return sharding and sharding.update(spec=PartitionSpec(*sharding.spec[:1]))


def fit_sharding(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """Return `sharding`, but replicated along each axis of `shape` that it does not divide."""

    def count_shards(entry: Any) -> int:
        names = entry if isinstance(entry, tuple) else [entry]
        return math.prod(sharding.mesh.shape[name] for name in names if name in sharding.mesh.shape)

    pairs = zip(sharding.spec, shape, strict=False)
    entries = (None if length % count_shards(entry) else entry for entry, length in pairs)
    return sharding.update(spec=PartitionSpec(*entries))


def shard_last_axis(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """Return the sharding that splits the last axis of `shape` as `sharding` splits a vector."""
    spec = PartitionSpec(*[None] * (len(shape) - 1), *sharding.spec)
    return fit_sharding(sharding.update(spec=spec), shape)


def constrain_sharding(array: Any, sharding: NamedSharding | None) -> Any:
    """Return the traced `array` with `sharding`, if there is one, as far as its shape allows."""
    if sharding is None or not isinstance(array, jax.core.Tracer) or sharding.num_devices == 1:
        return array
    return jax.lax.with_sharding_constraint(array, fit_sharding(sharding, array.shape))
