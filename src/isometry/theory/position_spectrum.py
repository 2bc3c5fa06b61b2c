"""The approximate spectrum of a Jacobian whose layers mix positions.

The exact law is a free product with amalgamation over the positions. Here the bulk is the ordinary
free product of a typical position's factors, which has the correct mean of ln s. Attention adds a
band for each mode over the tokens that it amplifies, such as their mean. The exact mean and spread,
from `covariance.stages`, then determine the widths of the bulk and of the bands.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from isometry.errors import InvalidInput
from isometry.free.convolutions import FreeProduct
from isometry.free.factors import Factor, Product, ResidualBlockLaw
from isometry.laws.derived import ExpTransformed, Mixture
from isometry.network.network import Network
from isometry.network.traversal import iterate_trunk
from isometry.spectrum.spectrum import Spectrum
from isometry.theory.covariance.groups import ScaledGram
from isometry.theory.covariance.stages import (
    JacobianMoments,
    Stage,
    compute_jacobian_moments,
    propagate_within_groups,
)
from isometry.theory.jacobian_factors import FactorAccumulator, assemble_product
from isometry.theory.rules.base import get_rule
from isometry.theory.traversal import (
    build_step,
    compute_input_moments,
    compute_value_fraction,
    has_exposed_mask,
    partition_positions,
)

_MAX_WEAK_BLOCK_SPREAD = 0.05
_MIN_ADDED_SPREAD = 1e-9  # a smaller spread is rounding error
# The aspect ratio of a band's Wishart factors, between a square matrix's and a weak block's.
_BAND_ASPECT_RATIO = 2.0
# The largest fourth moment of the bands, including partial modes, relative to that of the modes.
_MAX_FOURTH_MOMENT_RATIO = 1.5
# A partial mode is a direction that follows a mode through only some of the layers. Its gain
# exceeds the bulk's by this fraction of the largest mode's excess.
_PARTIAL_MODE_GAIN = 0.3
_MIN_MODE_GAIN = 1.05  # relative to the bulk's mean; a mode with a smaller gain joins the bulk
_BASE_CDF_ERROR = 0.02  # measured by benchmarks/positions.py; few positions add to it


class _TargetMoments(NamedTuple):
    """ln E s^2, E s^4 / (E s^2)^2, and the modes' part of the latter, over the singular values."""

    log_mean: float
    fourth_moment: float
    mode_fourth_moment: float


class _Component(NamedTuple):
    """A component of the mixture: the bulk or a band."""

    mass: float
    product: Product


class _EigenvalueMixture(ExpTransformed):
    """A mixture of free products and an atom at 0, whose moments need no quadrature."""

    def __init__(self, laws: list[tuple[float, FreeProduct]], zero_mass: float) -> None:
        super().__init__(Mixture([(mass, law.log_law) for mass, law in laws], zero_mass), 2.0)
        self._laws = laws

    def _compute_moment(self, order: int) -> float:
        return math.fsum(mass * law.moment(order) for mass, law in self._laws)

    def var(self) -> float:
        return self.moment(2) - self.mean() ** 2 if self.moment(2) < math.inf else math.inf


def predict_with_positions(network: Network) -> Spectrum:
    """Return the approximate spectrum of `network`, which has tokens, pixels, a batch or gates."""
    if has_exposed_mask(network.layers):
        raise InvalidInput(
            "predict does not support a Dropout that directly follows a Residual or begins its "
            "branch in a network with tokens, pixels, a batch or gated layers"
        )
    width = network.input_width or 1
    groups = partition_positions(network)
    factors = FactorAccumulator()
    step = build_step(network.layers, width, factors, groups=groups)
    step(compute_input_moments(network, groups), 1.0)
    bulk = assemble_product(factors, width)
    jacobian = compute_jacobian_moments(groups, factors.stages, width)
    fraction = compute_value_fraction(network)
    if fraction < 1:
        bulk = bulk.restrict_to_top(fraction)
    zero_mass = _compute_removed_fraction(network) if bulk.rank == 1 else 0.0
    target = _TargetMoments(
        log_mean=jacobian.log_mean - math.log(fraction),
        fourth_moment=fraction * (1 + jacobian.spread),
        mode_fourth_moment=fraction * jacobian.mode_fourth_moment,
    )

    bands: list[_Component] = []
    if network.tokens and len(groups) < groups.position_count:
        log_bulk_mean = _compute_within_group_log_mean(jacobian, factors.stages)
        _add_weak_blocks(bulk, 2 * (log_bulk_mean - math.log(fraction) - bulk.log_scale))
        bulk.log_scale = log_bulk_mean - math.log(fraction)
        bands = _fit_bands(bulk, math.exp(log_bulk_mean - jacobian.log_mean), jacobian, target)
    if not bands:
        _fit_bulk(bulk, target.log_mean, target.fourth_moment - 1)

    components = [_Component(1 - sum(band.mass for band in bands), bulk), *bands]
    laws = [(mass * (1 - zero_mass), FreeProduct(product)) for mass, product in components]
    eigenvalues = _EigenvalueMixture(laws, zero_mass)
    position_count = groups.position_count
    return Spectrum(
        log_singular_values=eigenvalues.log_law,
        singular_values=ExpTransformed(eigenvalues.log_law, 1.0),
        eigenvalues=eigenvalues,
        log_mean=target.log_mean + math.log1p(-zero_mass),
        spread=max(0.0, target.fourth_moment / (1 - zero_mass) - 1),
        cdf_error=_BASE_CDF_ERROR + (1 / position_count if position_count > 1 else 0.0),
        bulk_spread=bulk.spread,
        value_count=round(fraction * width) * position_count if network.input_width else None,
    )


def _compute_removed_fraction(network: Network) -> float:
    """Return the fraction of a position's directions that the trunk norms of `network` remove."""
    trunk = iterate_trunk(network.layers)
    count = max(get_rule(layer).count_removed_directions(layer) for layer in trunk)
    return min(count / (network.input_width or math.inf), 0.5)


def _compute_within_group_log_mean(jacobian: JacobianMoments, stages: Sequence[Stage]) -> float:
    """Return ln E s^2 for the tangents that stay orthogonal to all the modes through `stages`.

    `jacobian` provides the position groups and the scale of the output gradient.
    """
    groups = jacobian.groups
    tangent = propagate_within_groups(groups, stages, ScaledGram(groups.build_identity_gram(), 0.0))
    variance = (groups.counts - 1) @ tangent.gram[-1] / (groups.position_count - len(groups))
    return tangent.log_scale + math.log(variance) + jacobian.cuts[-1].gradient.log_scale


def _add_weak_blocks(product: Product, spread: float) -> None:
    """Add `spread` to `product` by weak residual blocks, which lower E ln s^2 by `spread` / 2."""
    if spread > _MIN_ADDED_SPREAD:
        block_count = math.ceil(spread / _MAX_WEAK_BLOCK_SPREAD)
        # A block whose branch has the fraction f of its mean has the spread 2 f (1 - f) + f^2.
        branch_fraction = 1 - math.sqrt(1 - spread / block_count)
        branch = Product(math.log(branch_fraction / (1 - branch_fraction)), {1.0: 1.0})
        product.factors.append(Factor(ResidualBlockLaw(branch), block_count, 1.0))


def _fit_bulk(bulk: Product, log_mean: float, spread: float) -> None:
    """Give `bulk` this `log_mean` and, as far as that preserves its E ln s^2, this `spread`.

    For the same spread, a square Wishart factor lowers E ln s^2 twice as far as weak blocks do, so
    a combination of the two can match both targets.
    """
    rank = bulk.rank
    log_increase = max(0.0, log_mean - bulk.log_scale)
    removable_count = bulk.wishart_exponents.get(rank, 0.0) - 1
    wishart_count = 2 * log_increase - rank * (spread - bulk.spread)
    wishart_count = min(max(wishart_count, -max(0.0, removable_count) / 2), log_increase)
    if not removable_count + wishart_count >= 0:  # the solver needs an exponent of at least 1
        wishart_count = 0.0
    bulk.add_wishart(rank, wishart_count)
    _add_weak_blocks(bulk, 2 * (log_increase - wishart_count) / rank)
    bulk.log_scale = log_mean


def _fit_bands(
    bulk: Product, bulk_gain: float, jacobian: JacobianMoments, target: _TargetMoments
) -> list[_Component]:
    """Return bands that supply the mean and the spread that `bulk` lacks, and rescale `bulk`.

    `jacobian` provides the gains of the modes, and `target` the moments to match. `bulk_gain` and
    the other gains are means of s^2 divided by the overall mean.
    """
    gains = jacobian.compute_mode_gains()
    gains = gains[gains > _MIN_MODE_GAIN * bulk_gain]
    mode_count = len(gains)
    if not mode_count:
        return []
    position_count = jacobian.groups.position_count
    masses = np.full(mode_count, 1 / position_count)
    deficit = 1 - bulk_gain - masses @ (gains - bulk_gain)
    if deficit > 0:  # one more band, of partial modes, supplies the rest of the mean
        partial_excess = _PARTIAL_MODE_GAIN * (gains[0] - bulk_gain)
        partial_mass = min(deficit / partial_excess, (1 - masses.sum()) / 2)
        gains = np.r_[gains, bulk_gain + deficit / partial_mass]
        masses = np.r_[masses, partial_mass]
    else:
        bulk_gain /= 1 - deficit
        gains = gains / (1 - deficit)
    bulk.log_scale = target.log_mean + math.log(bulk_gain)

    # For weak bands, the fourth moment that the bulk lacks is a small difference of large terms.
    # The fourth moment of the modes therefore bounds it on both sides.
    bulk_fourth = bulk_gain**2 * (1 + bulk.spread)
    mode_excess = target.mode_fourth_moment - len(jacobian.groups) / position_count * bulk_fourth
    mode_fourth = max(0.0, mode_excess) + mode_count / position_count * bulk_fourth
    band_fourth = target.fourth_moment - (1 - masses.sum()) * bulk_fourth
    band_fourth = min(max(band_fourth, mode_fourth), _MAX_FOURTH_MOMENT_RATIO * mode_fourth)
    band_spread = band_fourth / (masses @ gains**2) - 1
    band = Product()
    if band_spread * _BAND_ASPECT_RATIO >= 1:
        band.add_wishart(_BAND_ASPECT_RATIO, _BAND_ASPECT_RATIO * band_spread)
    else:
        _add_weak_blocks(band, band_spread)
    return [
        _Component(mass, replace(band, log_scale=target.log_mean + math.log(gain)))
        for mass, gain in zip(masses, gains, strict=True)
    ]
