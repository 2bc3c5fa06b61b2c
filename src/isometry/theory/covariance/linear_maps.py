"""Composable linear maps with their transposes, so that no rule has to write a backward pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from isometry.array_types import FloatArray


@dataclass(frozen=True)
class LinearMap:
    """A linear map of arrays, as its `forward` function and that of its transpose, `backward`.

    `f @ g` applies g and then f. `f * array` multiplies the output of f elementwise.
    """

    forward: Callable[[FloatArray], FloatArray]
    backward: Callable[[FloatArray], FloatArray]

    def __call__(self, x: FloatArray) -> FloatArray:
        return self.forward(x)

    @property
    def transpose(self) -> LinearMap:
        return LinearMap(self.backward, self.forward)

    def __matmul__(self, inner: LinearMap) -> LinearMap:
        return LinearMap(
            lambda x: self.forward(inner.forward(x)), lambda y: inner.backward(self.backward(y))
        )

    def __add__(self, other: LinearMap) -> LinearMap:
        return LinearMap(
            lambda x: self.forward(x) + other.forward(x),
            lambda y: self.backward(y) + other.backward(y),
        )

    def __mul__(self, factor: FloatArray | float) -> LinearMap:
        return LinearMap(lambda x: factor * self.forward(x), lambda y: self.backward(factor * y))

    def __sub__(self, other: LinearMap) -> LinearMap:
        return self + other * -1.0


IDENTITY = LinearMap(lambda x: x, lambda y: y)


def build_gather_map(indices: FloatArray, input_shape: tuple[int, ...]) -> LinearMap:
    """Return the map from an array of `input_shape` to its entries at the flat `indices`."""
    flat_indices = indices.ravel()
    size = math.prod(input_shape)
    return LinearMap(
        lambda x: x.ravel()[indices],
        lambda y: np.bincount(flat_indices, y.ravel(), size).reshape(input_shape),
    )


def build_contraction_map(tensor: FloatArray) -> LinearMap:
    """Return the map that contracts a vector with the last axis of `tensor`."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return LinearMap(lambda x: tensor @ x, lambda y: y.ravel() @ rows)


def build_two_sided_map(left: FloatArray, right: FloatArray) -> LinearMap:
    """Return the map from a matrix x to `left` x `right`^T."""
    return LinearMap(lambda x: left @ x @ right.T, lambda y: left.T @ y @ right)
