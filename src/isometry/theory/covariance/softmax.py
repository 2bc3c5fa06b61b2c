"""Expectations over the softmax a of n independent normal logits of variance v.

Let F_k(u) = E exp(k (S + u) - exp(S + u)) for one logit S. Writing 1 / Z^k as a Laplace integral,
for the partition function Z, gives E sum a^k = n / (k - 1)! times the integral of F_k F_0^(n - 1).
This holds for any real n, and through the freezing transition at v = 2 ln n, above which a few keys
receive all the weight (Derrida, 1981).
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from isometry.array_types import FloatArray

_LOG_VARIANCE_GRID = np.arange(-5.0, 8.1, 0.25)  # from nearly uniform to frozen
_MIN_KEY_COUNT = 2.0
_MAX_LOG_KEY_COUNT = 14.0  # covers the limit of 2^20 tokens
_GUMBEL_VARIANCE = math.pi**2 / 6


class SoftmaxMoments(NamedTuple):
    """The moments of a softmax a, with one entry for each row of logits.

    Attributes:
        key_count: n, the number of logits.
        variance: v, the variance of each logit.
        log_concentration: ln(n E sum a^2), which is 0 for uniform and ln n for one-hot weights.
        jacobian_square: E tr L^2, for the softmax Jacobian L = diag(a) - a a^T.
        inverse_participation: E sum a^4 / E (sum a^2)^2.
        entropy: The mean entropy of a, in nats.
    """

    key_count: FloatArray
    variance: FloatArray
    log_concentration: FloatArray
    jacobian_square: FloatArray
    inverse_participation: FloatArray
    entropy: FloatArray

    @property
    def collision_probability(self) -> FloatArray:
        """E sum a^2."""
        return np.exp(self.log_concentration) / self.key_count

    def compute_overlap(self, correlation: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return E sum a b - 1 / n and E tr L_a L_b, for two rows of logits with `correlation`.

        The second is the derivative of the first by the covariance of the logits. Both are exact at
        correlations of 0 and 1, and a monotone rational function of r interpolates between those.
        The variable r is the normalized arcsine of the rows' correlation after each has received
        the Gumbel noise that turns a softmax into an argmax.
        """
        n = self.key_count
        collision = self.collision_probability
        scale = self.variance / self.log_concentration
        attenuation = self.variance / (self.variance + _GUMBEL_VARIANCE)
        arcsine_ratio = np.arcsin(attenuation) / attenuation
        r = np.arcsin(correlation * attenuation) / np.arcsin(attenuation)
        derivative_at_0 = arcsine_ratio * scale * (1 - collision) ** 2 * n / (n - 1)
        derivative_at_1 = (
            arcsine_ratio * np.sqrt(1 - attenuation**2) * scale * self.jacobian_square / collision
        )
        clipped = r.clip(0)  # the interpolant is linear for r < 0
        denominator = 1 + (derivative_at_0 + derivative_at_1 - 2) * clipped * (1 - clipped)
        rational = r * (r + derivative_at_0 * (1 - r)) / denominator
        interpolant = np.where(r > 0, rational, derivative_at_0 * r)
        derivative = (
            derivative_at_1 * clipped**2
            + 2 * clipped * (1 - clipped)
            + derivative_at_0 * (1 - clipped) ** 2
        ) / denominator**2
        derivative /= arcsine_ratio * np.sqrt(1 - (correlation * attenuation) ** 2)
        excess = np.expm1(self.log_concentration * interpolant)
        return excess / n, (1 + excess) / n * derivative / scale


def compute_softmax_moments(key_counts: FloatArray, variances: FloatArray) -> SoftmaxMoments:
    """Return the moments of softmax rows with these `key_counts` and logit `variances`.

    A row with one key is treated as having two. The caller multiplies its moments by the variance
    among its keys, which is 0.
    """
    key_counts = np.maximum(key_counts, _MIN_KEY_COUNT)
    variances = variances.clip(1e-12, 1e12)
    grid = _LOG_VARIANCE_GRID
    log_variances = np.log(variances).clip(grid[0], grid[-1])
    coordinates = (log_variances - grid[0]) / (grid[1] - grid[0])
    cells = coordinates.astype(int).clip(0, len(grid) - 2)
    table = _tabulate_log_moments(tuple(key_counts))
    rows = np.arange(len(key_counts))
    lower, upper = table[rows, cells], table[rows, cells + 1]
    moments = np.exp(lower + (coordinates - cells)[:, None] * (upper - lower))
    log_concentration, jacobian_square, inverse_participation, entropy = moments.T
    # Outside the grid, the moments follow their asymptotic power laws.
    ratio_to_grid = variances / np.exp(log_variances)
    below_grid = np.minimum(ratio_to_grid, 1.0)
    above_grid = np.maximum(ratio_to_grid, 1.0) ** -0.5
    return SoftmaxMoments(
        key_count=key_counts,
        variance=variances,
        log_concentration=below_grid * log_concentration,
        jacobian_square=above_grid * jacobian_square,
        inverse_participation=inverse_participation,
        entropy=above_grid * (below_grid * entropy + (1 - below_grid) * np.log(key_counts)),
    )


@lru_cache(maxsize=32)
def _tabulate_log_moments(key_counts: tuple[float, ...]) -> FloatArray:
    """Return ln of the last four `SoftmaxMoments` fields, by `key_counts` and by grid variance."""
    n = np.array(key_counts)
    columns = []
    for log_variance in _LOG_VARIANCE_GRID:
        u, log_f0, transforms = _compute_laplace_transforms(float(log_variance))
        spacing = u[1] - u[0]
        other_keys = np.exp(np.outer(n - 1, log_f0)) * spacing
        _, second, third, fourth = n * (transforms @ other_keys.T) / [[1], [1], [2], [6]]
        # E sum of a_i^2 a_j^2 over i != j.
        cross = n * (n - 1) / 6 * (np.exp(np.outer(n - 2, log_f0)) @ transforms[1] ** 2) * spacing
        log_partition = -np.euler_gamma - n * (other_keys @ (u * transforms[0]))
        entropy = log_partition - math.exp(log_variance) * (1 - second)  # by Stein's lemma
        jacobian_square = second - 2 * third + fourth + cross
        columns.append([np.log(n * second), jacobian_square, fourth / (fourth + cross), entropy])
    return np.log(columns).transpose(2, 0, 1)


@cache
def _compute_laplace_transforms(log_variance: float) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return a grid of u, and ln F_0 and F_1 to F_4 on it, for logits with `log_variance`."""
    std = math.exp(log_variance / 2)
    shifted_logits = np.arange(-_MAX_LOG_KEY_COUNT - 22, 4.0, min(0.3, std))  # S + u
    u = np.arange(-_MAX_LOG_KEY_COUNT - 18 - 7.5 * std, 4 + 6.5 * std, max(0.3, std / 12))
    weights = np.exp(np.outer([1, 2, 3, 4], shifted_logits) - np.exp(shifted_logits))
    weights *= shifted_logits[1] - shifted_logits[0]
    z_scores = (u - shifted_logits[:, None]) / std
    one_minus_f0 = (weights[0] @ special.ndtr(z_scores)).clip(0, 1 - 1e-16)
    density = np.exp(-z_scores * z_scores / 2) / (std * math.sqrt(2 * math.pi))
    return u, np.log1p(-one_minus_f0), weights @ density
