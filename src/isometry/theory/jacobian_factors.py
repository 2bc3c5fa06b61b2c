"""The factors of a network's Jacobian, and their assembly into a free product.

Steps record their layers' factors in a `FactorAccumulator`. Free multiplicative convolution is
commutative, so the accumulator stores only counts of equal factors, in no order. `assemble_product`
converts the counts to the law of J^T J that the solver in `isometry.free` takes.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np
lazy from scipy import special

from isometry.array_types import FloatArray
from isometry.errors import NotResolved
from isometry.free.factors import Factor, Product, ResidualBlockLaw, TabulatedLaw
from isometry.laws.table import build_table
from isometry.network.activation_function import ActivationFunction
from isometry.network.layers import Dense
from isometry.theory.compression import compress_points
from isometry.theory.covariance.stages import Stage
from isometry.theory.derivative_law import build_derivative_table
from isometry.theory.preactivation import LOG_VARIANCE_RANGE, Bias, compute_derivative_moments

_MAX_SATURATED_LOG_VARIANCE = 200.0  # for an activation whose derivative vanishes in both tails
_MIN_RANK = 1e-100  # as a fraction of the input width; a Jacobian of lower rank counts as zero
_NEGLIGIBLE_SPREAD = 1e-26  # a factor with a smaller spread is a multiple of the identity
_MASK_GROUP_COUNT = 8  # groups of order statistics on each side of the median
_MIN_MEAN_CONTRIBUTION = 1e-290  # a smaller contribution to the mean of a diagonal may underflow
_LOG_BIN_WIDTH = 0.2  # of the squared entries of a `DiagonalFactor`


class ZeroJacobian(NotResolved):
    """The Jacobian is zero: less than 1e-20 of some layer's units have a nonzero derivative."""


class DerivativeKey(NamedTuple):
    """A diagonal of activation derivatives, merged with the dropout masks that follow it."""

    activation: ActivationFunction
    bias: Bias
    keep_probability: float
    width: int


class DiagonalFactor(NamedTuple):
    """A diagonal matrix whose squared entries take the values `squares` with these `masses`."""

    squares: FloatArray
    masses: FloatArray
    width: int


class ResidualFactors(Protocol):
    """The factors I + A that one residual block contributes over all its applications."""

    width: int

    def iterate_branch_laws(self) -> Iterator[tuple[Product, float]]:
        """Yield a few laws of A^T A, with counts, that represent all the applications."""


class FactorAccumulator:
    """The Jacobian factors that steps have recorded.

    Recording is the inner loop for deep networks. The lists are therefore flat, and each count is a
    one-element list, which a step looks up once and then increments in place.

    With positions, the factors are those of a typical position, and `stages` has the full Jacobian.

    Attributes:
        log_gains: ln of the square of each scalar factor.
        weights: The count of weight matrices for each (layer, fan_in, fan_out).
        masks: The count of masks for each (keep_probability, width). A mask divides the entries
            that it keeps by `keep_probability`.
        derivatives: For each diagonal of derivatives, alternating ln variances and counts.
        diagonals: Any other diagonal factors.
        residuals: The factors of each distinct residual block.
        stages: With positions, the linear maps of Gram matrices, in layer order.
    """

    def __init__(self) -> None:
        self.log_gains: list[float] = []
        self.weights: defaultdict[tuple[Dense, int, int], list[float]] = defaultdict(lambda: [0.0])
        self.masks: defaultdict[tuple[float, int], list[float]] = defaultdict(lambda: [0.0])
        self.derivatives: defaultdict[DerivativeKey, list[float]] = defaultdict(list)
        self.diagonals: list[DiagonalFactor] = []
        self.residuals: dict[Hashable, ResidualFactors] = {}
        self.stages: list[Stage] = []


def assemble_product(
    factors: FactorAccumulator, input_width: int, is_finite_width: bool = False
) -> Product:
    """Return the law of J^T J for the Jacobian J that consists of `factors`.

    With `is_finite_width`, each mask keeps a binomial number of units and not an exact fraction.
    Dimensions are relative to `input_width`.

    Raises:
        ZeroJacobian: Almost every unit of some layer has a zero derivative.
        NotResolved: A bounded activation is saturated past the supported variance.
    """
    product = Product(math.fsum(factors.log_gains))
    for (layer, fan_in, fan_out), (count,) in factors.weights.items():
        _add_weights(product, layer, fan_in / input_width, fan_out / input_width, count)
    finite_width = input_width if is_finite_width else None
    for (keep_probability, width), (count,) in factors.masks.items():
        _add_mask(product, width / input_width, keep_probability, count, finite_width)
        product.log_scale -= count * math.log(keep_probability)
    for key, records in factors.derivatives.items():
        if records:
            _add_derivatives(product, key, records, key.width / input_width, finite_width)
    for diagonal in factors.diagonals:
        _add_diagonal(product, diagonal, diagonal.width / input_width)
    for residual in factors.residuals.values():
        for branch_law, count in residual.iterate_branch_laws():
            law = ResidualBlockLaw(branch_law)
            product.log_scale += count * law.log_mean
            product.factors.append(Factor(law, count, residual.width / input_width))
    if product.factors:
        # A factor this close to a multiple of the identity changes only the rounding errors.
        min_spread = max(1e-18 * min(product.spread, 1.0), _NEGLIGIBLE_SPREAD)
        product.factors = [
            factor for factor in product.factors if factor.count * factor.law.spread > min_spread
        ]
    if not product.rank > _MIN_RANK:
        raise ZeroJacobian(
            "the Jacobian is zero: almost every unit of one layer has a zero derivative"
        )
    return product


def _add_weights(
    product: Product, layer: Dense, fan_in: float, fan_out: float, count: float
) -> None:
    """Multiply `product` by `count` weight matrices of `layer`.

    `fan_in` and `fan_out` are relative to the input width.
    """
    gain = layer.compute_weight_variance(fan_in, fan_out) * (fan_out / fan_in)
    product.log_scale += count * math.log(gain)
    if layer.weights != "orthogonal":
        product.add_wishart(fan_out, count)
        return
    rank = min(fan_in, fan_out)
    if layer.singular_values is not None:
        values = np.array(layer.singular_values)
        rank *= np.mean(values > 0)
        law = _build_equal_mass_law(2 * np.log(values[values > 0]))
        product.factors.append(Factor(law, count, rank))
    product.add_projection(fan_in, rank, count)


def _build_equal_mass_law(log_values: FloatArray) -> TabulatedLaw:
    """Return the law of a variable whose logarithm is uniform on `log_values`."""
    values = np.exp(log_values - log_values.max())
    atoms = np.c_[log_values, np.ones(len(log_values))]
    return build_atomic_law(atoms, values.var() / values.mean() ** 2)


def build_atomic_law(log_atoms: FloatArray, spread: float) -> TabulatedLaw:
    """Return the discrete law with this `spread` whose `log_atoms` are rows of (ln t, mass)."""
    return TabulatedLaw(spread, partial(build_table, None, log_atoms, [], logarithmic=True))


def _add_mask(
    product: Product,
    dimension: float,
    keep_probability: float,
    count: float,
    finite_width: int | None,
    nonzero_law: TabulatedLaw | None = None,
) -> None:
    """Multiply `product` by `count` masks whose squared nonzero entries follow `nonzero_law`.

    Each mask keeps a unit with `keep_probability`, and `dimension` is its size relative to the
    input width. If that width is given as `finite_width`, the number of kept units is binomial.
    """
    groups: Iterable[tuple[float, float]] = [(keep_probability, count)]
    if finite_width is not None and keep_probability < 1 - 1e-15 and count:
        groups = _group_binomial_masks(dimension * finite_width, keep_probability, count)
    for kept_fraction, group_count in groups:
        product.add_projection(dimension, dimension * kept_fraction, group_count)
        product.log_scale += group_count * math.log(kept_fraction / keep_probability)
        if nonzero_law and nonzero_law.spread > 0:
            product.factors.append(Factor(nonzero_law, group_count, dimension * kept_fraction))


def _group_binomial_masks(
    width: float, keep_probability: float, count: float
) -> Iterable[tuple[float, float]]:
    """Return (kept fraction, mask count) pairs that represent `count` masks over `width` units.

    Each mask keeps a binomial number of units, each with `keep_probability`, and the smallest
    number sets the Jacobian's rank. The masks are grouped by that number, and each group takes its
    median order statistic.
    """
    tail_ranks = np.geomspace(1, max(1, count / 8), _MASK_GROUP_COUNT)
    lower_ranks = np.rint(np.r_[tail_ranks, np.linspace(0, count / 2, _MASK_GROUP_COUNT)])
    if count < 2:
        lower_ranks[:] = 0
    boundaries = np.unique(np.r_[0, lower_ranks, count - lower_ranks, count].clip(0, count))
    levels = ((boundaries[1:] + boundaries[:-1]) / 2 + 0.2) / (count + 0.4)
    dropped = np.nan_to_num(special.bdtrik(1 - levels, width, 1 - keep_probability), nan=-1) + 0.5
    dropped[keep_probability**width >= 1 - levels] = 0.0
    kept_fractions = (1 - dropped / width).clip(min(keep_probability, 0.4 / width), 1)
    return zip(kept_fractions.tolist(), np.diff(boundaries).tolist(), strict=True)


class _DerivativeLaw(NamedTuple):
    """P(phi' != 0), ln E phi'^2, and the law of phi'^2 conditional on phi' != 0."""

    nonzero_fraction: float
    log_chi: float
    nonzero_law: TabulatedLaw


def _add_derivatives(
    product: Product,
    key: DerivativeKey,
    records: list[float],
    dimension: float,
    finite_width: int | None,
) -> None:
    """Multiply `product` by the diagonals of `records`, which alternate ln variance and count.

    `key` gives their activation, bias and keep probability. `dimension` and `finite_width` are as
    in `_add_mask`.
    """
    if key.activation.is_homogeneous:
        laws = [_build_tail_law(key.activation)]
        counts = [math.fsum(records[1::2])]
    else:
        log_variances, counts = _compress_log_variances(key.activation, np.array(records))
        laws = _build_derivative_laws(key.activation, log_variances, key.bias)
    for law, count in zip(laws, counts, strict=True):
        product.log_scale += count * (law.log_chi - math.log(key.keep_probability))
        keep_probability = law.nonzero_fraction * key.keep_probability
        _add_mask(product, dimension, keep_probability, count, finite_width, law.nonzero_law)


def _compress_log_variances(
    activation: ActivationFunction, records: FloatArray
) -> tuple[FloatArray, list[float]]:
    """Return a few ln variances and counts that represent all the `records` of `activation`."""
    log_variances, counts = records[::2], records[1::2]
    low, high = LOG_VARIANCE_RANGE
    if low < log_variances[0] < high and (log_variances == log_variances[0]).all():
        return log_variances[:1], [float(counts.sum())]
    largest = log_variances.max()
    is_periodic = activation.quarter_period < math.inf
    if largest > high and not _get_tail_derivatives(activation).any() and not is_periodic:
        high = _MAX_SATURATED_LOG_VARIANCE
        if largest > high:
            raise NotResolved(
                f"the input of a {activation.name} layer has a variance of exp({largest:.4g}), "
                f"above the limit of exp({high:g}): every unit is saturated"
            )
    # All layers past one end of the range have the same law. A Gauss rule would move them inward.
    is_inside = (log_variances > low) & (log_variances < high)
    has_zeros = any(derivative == 0 for _, _, derivative in activation.linear_intervals)
    nodes, weights = compress_points(log_variances[is_inside], counts[is_inside], has_zeros)
    nodes = np.r_[low, nodes, high]
    weights = np.r_[
        counts[log_variances <= low].sum(), weights, counts[log_variances >= high].sum()
    ]
    return nodes[weights > 0], weights[weights > 0].tolist()


def _get_tail_derivatives(activation: ActivationFunction) -> FloatArray:
    """Return the limits of the derivative of `activation` at -inf and at +inf."""
    intervals = activation.linear_intervals
    left = sum(derivative for low, _, derivative in intervals if low == -math.inf)
    right = sum(derivative for _, high, derivative in intervals if high == math.inf)
    return np.array([left, right], float)


@lru_cache(maxsize=64)
def _build_tail_law(activation: ActivationFunction) -> _DerivativeLaw:
    """Return the derivative law that has half of the units in each tail of `activation`.

    It is exact for a homogeneous activation, and it is the large-variance limit for any other.
    """
    squares = _get_tail_derivatives(activation) ** 2
    nonzero = squares[squares > 0]
    law = _build_equal_mass_law(np.log(nonzero))
    return _DerivativeLaw(len(nonzero) / 2, math.log(squares.mean()), law)


def _build_derivative_laws(
    activation: ActivationFunction, log_variances: FloatArray, bias: Bias
) -> list[_DerivativeLaw]:
    moments = compute_derivative_moments(activation, log_variances, bias)
    if not (moments.nonzero_fraction > 0).all():
        raise ZeroJacobian(
            f"the Jacobian is zero: every unit of a {activation.name} layer has a zero derivative"
        )
    has_tail_law = _get_tail_derivatives(activation).any()
    laws = []
    for log_variance, nonzero_fraction, log_chi, spread in zip(
        log_variances.tolist(),
        moments.nonzero_fraction.tolist(),
        moments.log_chi.tolist(),
        moments.spread.tolist(),
        strict=True,
    ):
        if has_tail_law and log_variance >= LOG_VARIANCE_RANGE[1]:
            laws.append(_build_tail_law(activation))
        else:
            build = partial(build_derivative_table, activation, log_variance, bias)
            law = TabulatedLaw(spread if spread > _NEGLIGIBLE_SPREAD else 0.0, build)
            laws.append(_DerivativeLaw(nonzero_fraction, log_chi, law))
    return laws


def _add_diagonal(product: Product, diagonal: DiagonalFactor, dimension: float) -> None:
    """Multiply `product` by `diagonal`, binned by ln of its squares with their mean preserved.

    `dimension` is its size relative to the input width.
    """
    squares, masses, _ = diagonal
    is_nonzero = squares * masses > _MIN_MEAN_CONTRIBUTION
    bins = np.unique(np.floor(np.log(squares[is_nonzero]) / _LOG_BIN_WIDTH), return_inverse=True)[1]
    bin_masses = np.bincount(bins, masses[is_nonzero])
    bin_values = np.bincount(bins, (masses * squares)[is_nonzero]) / bin_masses
    mean = bin_masses @ bin_values
    nonzero_fraction = bin_masses.sum() / masses.sum()
    if nonzero_fraction >= 1 - 1e-12:
        nonzero_fraction = 1.0
    product.log_scale += math.log(mean)
    product.add_projection(dimension, dimension * nonzero_fraction, 1.0)
    spread = bin_masses @ (nonzero_fraction * bin_values / mean - 1) ** 2 / nonzero_fraction
    law = build_atomic_law(np.c_[np.log(bin_values), bin_masses], float(spread))
    product.factors.append(Factor(law, 1.0, dimension * nonzero_fraction))
