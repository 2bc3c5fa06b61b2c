"""Groups of similar positions, and the Gram matrices that are constant on those groups.

A `Gram` array has one row for each group, with the entries between two distinct positions, and a
last row with the diagonal. The full matrix splits into a small matrix on the group means (the
modes) and, within each group, a multiple of the identity (the within-group variance). The number
of groups grows only as the logarithm of the number of positions.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import numpy as np
lazy from scipy.interpolate import make_interp_spline

from isometry.array_types import FloatArray
from isometry.theory.covariance.linear_maps import (
    IDENTITY,
    LinearMap,
    build_contraction_map,
    build_gather_map,
)

type Gram = FloatArray

# A causal token varies with the logarithm of its index, and a pixel with the logarithm of its
# distance from the border. These are the ratios of those coordinates between neighboring groups.
_TOKEN_RATIO = 1.35
_PIXEL_RATIO = 1.6
_MAX_UNGROUPED_LENGTH = 12  # on an image axis of at most this length, every pixel is a node


class ScaledGram(NamedTuple):
    """The matrix exp(`log_scale`) * `gram`, where `gram` has a mean diagonal of 1."""

    gram: Gram
    log_scale: float


@dataclass(frozen=True, eq=False)
class ImageAxis:
    """An axis of `length` pixels, on which functions are splines through values at the `nodes`."""

    length: int
    nodes: FloatArray

    @cached_property
    def counts(self) -> FloatArray:
        """The number of pixels that each node represents."""
        return self.build_interpolation_matrix(np.arange(self.length)).sum(axis=0)

    def build_interpolation_matrix(self, coordinates: FloatArray) -> FloatArray:
        """Return the matrix from node values to values at `coordinates`, 0 outside the image."""
        node_count = len(self.nodes)
        spline = make_interp_spline(self.nodes, np.eye(node_count), min(3, node_count - 1))
        is_inside = (coordinates >= 0) & (coordinates < self.length)
        return np.asarray(spline(coordinates) * is_inside[:, None])


@dataclass(frozen=True, eq=False)
class PositionGroups:
    """A partition of the positions, with the algebra of Gram matrices that are constant on it.

    Attributes:
        counts: The number of positions in each group.
        axes: For pixels with a border, the image axes. The groups are the grid of their nodes.
    """

    counts: FloatArray
    axes: tuple[ImageAxis, ...] = ()

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def position_count(self) -> int:
        return round(self.counts.sum())

    @cached_property
    def fractions(self) -> FloatArray:
        """The fraction of the positions in each group."""
        return self.counts / self.position_count

    @cached_property
    def multiplicities(self) -> FloatArray:
        """The number of entries of the full matrix that each entry of a `Gram` represents."""
        distinct_pairs = np.outer(self.counts, self.counts) - np.diag(self.counts)
        return np.vstack([distinct_pairs, self.counts])

    @cached_property
    def _inverse_multiplicities(self) -> FloatArray:
        counts = self.multiplicities
        return np.divide(1, counts, np.zeros_like(counts), where=np.abs(counts) > 1e-9)

    def build_uniform_gram(self, similarity: float) -> Gram:
        """Return the Gram matrix with a unit diagonal and `similarity` everywhere else."""
        return np.vstack([np.full((len(self), len(self)), similarity), np.ones(len(self))])

    def build_identity_gram(self) -> Gram:
        return self.build_uniform_gram(0.0)

    def normalize_gram(self, gram: Gram, log_scale: float = 0.0) -> ScaledGram:
        """Return exp(`log_scale`) * `gram` as a `ScaledGram`.

        Entries are clipped to the Cauchy-Schwarz bound, which the approximation of a saturated
        softmax can violate.
        """
        bound = build_outer_gram(np.sqrt(gram[-1].clip(0)))
        gram = gram.clip(-bound, bound)
        mean_square = self.compute_mean_square(gram)
        if not mean_square > 0:
            return ScaledGram(self.build_identity_gram(), -math.inf)
        return ScaledGram(gram / mean_square, log_scale + math.log(mean_square))

    def compute_mean_square(self, gram: Gram) -> float:
        """Return the mean of the diagonal of `gram` over all positions."""
        return float(self.fractions @ gram[-1])

    def compute_similarity(self, gram: Gram) -> float:
        """Return the mean off-diagonal entry of `gram` divided by its mean diagonal entry."""
        if self.position_count == 1:
            return math.nan
        pair_count = self.position_count * (self.position_count - 1)
        mean_product = np.vdot(self.multiplicities[:-1], gram[:-1]) / pair_count
        return float(mean_product / self.compute_mean_square(gram))

    def to_mode_matrix(self, gram: Gram) -> FloatArray:
        """Return `gram` restricted to the orthonormal basis of the group means."""
        roots = np.sqrt(self.counts)
        within = np.diag(compute_within_group_variance(gram))
        return np.asarray(roots[:, None] * gram[:-1] * roots + within)

    def compute_trace_of_square(self, first: Gram, second: Gram) -> FloatArray:
        """Return tr (`first` `second`)^2 in two terms: over the modes, and within the groups."""
        product = self.to_mode_matrix(first) @ self.to_mode_matrix(second)
        within = compute_within_group_variance(first) * compute_within_group_variance(second)
        return np.array([np.vdot(product, product.T), (self.counts - 1) @ within**2])

    def apply_adjoint(self, linear_map: LinearMap, gram: Gram) -> Gram:
        """Apply to `gram` the adjoint of `linear_map` under the full matrices' inner product."""
        image = linear_map.backward(self.multiplicities * gram) * self._inverse_multiplicities
        image[:-1] = (image[:-1] + image[:-1].T) / 2
        return image

    # The layers' linear maps are composed from the following ones.

    @cached_property
    def _flat_indices(self) -> FloatArray:
        return np.arange(self.multiplicities.size).reshape(self.multiplicities.shape)

    @cached_property
    def off_diagonal_map(self) -> LinearMap:
        """The map from a `Gram` to its square matrix of entries between distinct positions."""
        return build_gather_map(self._flat_indices[:-1], self.multiplicities.shape)

    @cached_property
    def diagonal_map(self) -> LinearMap:
        """The map from a `Gram` to its diagonal."""
        return build_gather_map(self._flat_indices[-1], self.multiplicities.shape)

    @cached_property
    def within_group_map(self) -> LinearMap:
        """The map from a `Gram` to its within-group variances."""
        same_group = build_gather_map(np.diagonal(self._flat_indices), self.multiplicities.shape)
        return self.diagonal_map - same_group

    @cached_property
    def expansion_map(self) -> LinearMap:
        """The map from a matrix over the groups to a `Gram` with no within-group variance."""
        indices = self._flat_indices[:-1]
        return build_gather_map(np.vstack([indices, np.diagonal(indices)]), indices.shape)

    @cached_property
    def centering_map(self) -> LinearMap:
        """The map of a `Gram` under subtraction of the mean over all positions."""
        size = len(self)
        average = LinearMap(lambda x: x @ self.fractions, lambda y: np.outer(y, self.fractions))
        row_means = self.within_group_map * (1 / self.position_count)
        row_means += average @ self.off_diagonal_map
        # Rows and columns each add back half of the grand mean.
        offsets = build_contraction_map(np.eye(size) - self.fractions / 2) @ row_means
        columns = np.broadcast_to(np.arange(size), self.multiplicities.shape)
        rows = np.vstack([columns[:-1].T, columns[-1]])
        broadcast = build_gather_map(rows, (size,)) + build_gather_map(columns, (size,))
        return IDENTITY - broadcast @ offsets


def compute_within_group_variance(gram: Gram) -> FloatArray:
    """Return, for each group, the diagonal of `gram` minus its entry between two members."""
    return np.asarray(gram[-1] - np.diagonal(gram))


def build_outer_gram(values: FloatArray) -> Gram:
    """Return the outer product of the vector that takes one of `values` on each group."""
    return np.vstack([np.outer(values, values), values**2])


def to_correlations(gram: Gram) -> Gram:
    """Return `gram` rescaled to a unit diagonal."""
    return (gram / build_outer_gram(np.sqrt(gram[-1].clip(1e-300)))).clip(-1, 1)


@lru_cache(maxsize=16)
def build_single_group(position_count: int) -> PositionGroups:
    """Return the partition of `position_count` exchangeable positions."""
    return PositionGroups(np.array([float(position_count)]))


@lru_cache(maxsize=16)
def build_causal_groups(token_count: int) -> PositionGroups:
    """Return the partition of `token_count` tokens under a causal mask."""
    return PositionGroups(np.diff(_build_geometric_grid(token_count, _TOKEN_RATIO)))


@lru_cache(maxsize=16)
def build_border_groups(image_shape: tuple[int, ...], batch_size: int) -> PositionGroups:
    """Return the partition of `batch_size` images of `image_shape` under zero padding."""
    axes = []
    for length in image_shape:
        if length <= _MAX_UNGROUPED_LENGTH:
            nodes = np.arange(length)
        else:
            distances = np.r_[_build_geometric_grid(round(0.4 * length), _PIXEL_RATIO), 2, 3]
            nodes = np.r_[distances, length - 1 - distances]
        axes.append(ImageAxis(length, np.unique(nodes).astype(float)))
    counts = batch_size * reduce(np.kron, (axis.counts for axis in axes))
    return PositionGroups(counts, tuple(axes))


def _build_geometric_grid(stop: float, ratio: float) -> FloatArray:
    """Return integers from 0 to `stop` that are first consecutive and then grow by `ratio`."""
    point_count = math.ceil(math.log(max(stop, 1)) / math.log(ratio)) + 1
    return np.unique(np.r_[0, np.rint(np.geomspace(1, max(stop, 1), point_count))].clip(0, stop))
