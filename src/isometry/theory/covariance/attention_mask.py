"""The keys that each group of queries attends to, expressed as linear maps of Gram matrices.

M denotes uniform attention: row i of M averages over the keys that query i can attend to.
"""

from functools import cached_property, lru_cache

import numpy as np

from isometry.array_types import FloatArray
from isometry.theory.covariance.groups import Gram, PositionGroups
from isometry.theory.covariance.linear_maps import (
    IDENTITY,
    LinearMap,
    build_contraction_map,
    build_gather_map,
    build_two_sided_map,
)


class AttentionMask:
    """A causal or full attention mask over `groups` of consecutive tokens.

    Attributes:
        groups: The partition of the tokens.
        key_counts: For each group, the harmonic mean of its queries' numbers of keys.
        earlier_groups: For each entry of a `Gram`, the group of the query that has fewer keys.
        shared_fractions: For each entry, that query's key count divided by the other query's.
    """

    def __init__(self, groups: PositionGroups, is_causal: bool) -> None:
        self.groups = groups
        token_count = groups.position_count
        keys_per_query = np.arange(1.0, token_count + 1) if is_causal else np.array([token_count])
        self._keys_per_query = np.broadcast_to(keys_per_query, token_count)
        self.key_counts = 1 / _average_by_group(groups, 1 / self._keys_per_query)
        indices = np.arange(len(groups))
        self.earlier_groups = np.vstack([np.minimum.outer(indices, indices), indices])
        later_groups = np.vstack([np.maximum.outer(indices, indices), indices])
        self.shared_fractions = self.key_counts[self.earlier_groups] / self.key_counts[later_groups]

    def _average_rows(self, exponent: int) -> FloatArray:
        """Return the elementwise power M^`exponent`, with its rows averaged over each group."""
        averages = np.zeros((len(self.groups), self.groups.position_count))
        by_group = np.split(self._keys_per_query, _get_group_starts(self.groups)[1:])
        for row, counts in zip(averages, by_group, strict=True):
            by_last_key = np.bincount(counts.astype(int) - 1, counts ** -float(exponent), len(row))
            row[:] = np.cumsum(by_last_key[::-1])[::-1] / len(counts)
        return averages

    @cached_property
    def group_weights(self) -> FloatArray:
        """The fraction of each query group's uniform attention that each key group receives."""
        return _average_by_group(self.groups, self._average_rows(1)) * self.groups.counts

    @cached_property
    def mean_map(self) -> LinearMap:
        """The map from G to M G M^T."""
        groups, weights = self.groups, self.group_weights
        sizes = groups.counts
        blocks = np.split(self._average_rows(1), _get_group_starts(self.groups)[1:], axis=1)
        distinct_queries = np.stack([block @ block.T for block in blocks], axis=-1)
        same_query = _average_by_group(groups, self._average_rows(2)) * sizes
        same_group = np.diag_indices(len(groups))
        other_members = np.maximum(sizes - 1, 1)[:, None]
        distinct_queries[same_group] += (distinct_queries[same_group] - same_query) / other_members
        tensor = np.vstack([distinct_queries, same_query[None]])
        # A group of one token has no pair of distinct members, so that entry must cancel exactly.
        products = np.vstack([weights[:, None] * weights, weights[None] ** 2])
        tensor[..., sizes == 1] = products[..., sizes == 1]
        average = build_two_sided_map(weights, weights)
        between_groups = groups.expansion_map @ average @ groups.off_diagonal_map
        return between_groups + build_contraction_map(tensor) @ groups.within_group_map

    @cached_property
    def variance_map(self) -> LinearMap:
        """The map from G to the sample variance among the keys of each query group."""
        diagonal, counts = self.groups.diagonal_map, self.key_counts
        bessel_correction = np.where(counts > 1, counts / np.maximum(counts - 1, 1e-9), 0.0)
        mean_square = build_contraction_map(self.group_weights) @ diagonal
        return (mean_square - diagonal @ self.mean_map) * bessel_correction

    @cached_property
    def shared_variance_map(self) -> LinearMap:
        """The map from G to the sample variance among the keys that two query groups share."""
        return build_gather_map(self.earlier_groups, self.key_counts.shape) @ self.variance_map

    def build_drift_map(self, other: Gram) -> LinearMap:
        """Return the map from G to tr(L G L' `other`), minus its value for exchangeable keys.

        L and L' are the Jacobians of two uniform softmaxes. Under a causal mask the keys drift with
        their index, and logits that follow this drift move many attention weights together.
        """
        if len(self.groups) == 1:
            return IDENTITY * 0.0
        variance = self.shared_variance_map
        return self._build_trace_map(other) - variance * (self._identity_trace * variance(other))

    @cached_property
    def _identity_trace(self) -> Gram:
        """tr(L L') for each pair of query groups."""
        identity = self.groups.build_identity_gram()
        return self._build_trace_map(identity)(identity)

    def _build_trace_map(self, other: Gram) -> LinearMap:
        """Return the map from G to tr(L G L' `other`)."""
        groups, weights = self.groups, self.group_weights
        sizes = groups.counts
        identity = np.eye(len(groups))
        indices = np.arange(weights.size).reshape(weights.shape)
        to_diagonal_matrix = build_gather_map(np.diagonal(indices), weights.shape).transpose
        # The Gram matrix of the group means.
        to_means = groups.off_diagonal_map
        to_means += to_diagonal_matrix @ (groups.within_group_map * (1 / sizes))
        other_means = to_means(other)
        average = build_two_sided_map(weights, weights)
        cross_term = build_two_sided_map(weights, identity) @ (
            build_two_sided_map(identity, weights) * (other_means @ weights.T)
        )
        between = average @ (IDENTITY * other_means) + average * average(other_means)
        between -= (IDENTITY + build_gather_map(indices.T, weights.shape)) @ cross_term
        within = groups.within_group_map * (groups.within_group_map(other) * (sizes - 1) / sizes**2)
        return groups.expansion_map @ (between @ to_means + average @ to_diagonal_matrix @ within)


@lru_cache(maxsize=16)
def get_attention_mask(groups: PositionGroups, is_causal: bool) -> AttentionMask:
    """Return the cached mask over `groups`, so that all layers share its linear maps.

    With `is_causal`, a query attends to no later key.
    """
    return AttentionMask(groups, is_causal)


@lru_cache(maxsize=8)
def compute_rotary_factors(groups: PositionGroups, base: float, head_size: int) -> Gram:
    """Return the mean of cos(frequency * (i - j)) for each pair of `groups`.

    Rotary embeddings with `base` and `head_size` multiply a `Gram` by these factors.
    """
    indices = np.arange(groups.position_count)
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    means = np.array(
        [_average_by_group(groups, np.exp(1j * frequency * indices)) for frequency in frequencies]
    )
    factors = (means.conj().T @ means).real / len(frequencies)
    factors -= np.diag((1 - np.diagonal(factors)) / np.maximum(groups.counts - 1, 1))
    return np.vstack([factors, np.ones(len(groups))])


def _average_by_group(groups: PositionGroups, values: FloatArray) -> FloatArray:
    """Return the mean of `values` over each of the consecutive `groups`, along the last axis."""
    return np.asarray(np.add.reduceat(values, _get_group_starts(groups), axis=-1) / groups.counts)


def _get_group_starts(groups: PositionGroups) -> FloatArray:
    return (np.cumsum(groups.counts) - groups.counts).astype(int)
