"""The predicted spectrum of a network's Jacobian: at infinite width, or at a finite width.

At infinite width, the law of J^T J is the free multiplicative convolution of the laws of the
layers' factors (Pennington, Schoenholz and Ganguli, 2017; Pastur, 2022). At a fixed spread, that
law tends to one of three universal limits as the depth grows.
"""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, overload

import numpy as np

from isometry.array_types import FloatArray
from isometry.errors import InvalidInput
from isometry.free.convolutions import FreeProduct
from isometry.free.factors import Product
from isometry.free.system import estimate_mass_error
from isometry.laws.derived import ExpTransformed
from isometry.laws.discrete_laws import Discrete
from isometry.network.network import Network, validate_network
from isometry.network.traversal import compute_output_width
from isometry.spectrum.sample import SampleSpectrum
from isometry.spectrum.spectrum import FiniteSpectrum, Spectrum
from isometry.theory.dropout_masks import IDENTITY_MASK_MAP, bound_cdf_error, compute_excess_spread
from isometry.theory.finite_width.coarse_network import CoarseNetwork
from isometry.theory.finite_width.order_statistics import (
    OrderStatistics,
    build_finite_spectrum,
    predict_order_statistics,
)
from isometry.theory.finite_width.outliers import find_outliers
from isometry.theory.jacobian_factors import FactorAccumulator, ZeroJacobian, assemble_product
from isometry.theory.position_spectrum import predict_with_positions
from isometry.theory.rules.base import is_input_dependent
from isometry.theory.traversal import (
    build_parts,
    build_step,
    compute_input_moments,
    compute_value_fraction,
    get_max_dropout_rate,
    has_exposed_mask,
    is_dense_at_each_position,
    to_dense_equivalent,
)
from isometry.validation import resolve_name, validate_integer, validate_real

logger = logging.getLogger(__name__)

MAX_FINITE_WIDTH = 10**6  # the result has one entry for each singular value
_MIN_RANK = 1e-12  # as a fraction of the width, this is less than one unit at any width
# A floor for the mask that represents the excess spread. At this floor `cdf_error` is nearly 1.
_MIN_KEEP_PROBABILITY = 1e-6


@overload
def predict(network: Network, width: None = None) -> Spectrum: ...
@overload
def predict(network: Network, width: int | bool) -> FiniteSpectrum: ...
def predict(network: Network, width: int | bool | None = None) -> Spectrum:
    """Return the singular value spectrum of the input-output Jacobian of `network`.

    Args:
        network: The architecture and its initialization, such as `mlp` returns.
        width: The input width, from 1 to 1,000,000. The other layers keep their ratios to it.
            `True` selects `network.input_width`. The default is the infinite-width limit.

    Returns:
        Without `width`, the limiting `Spectrum`. With `width`, a `FiniteSpectrum` that has the
        median and the standard deviation of each singular value over sampled networks. The `spread`
        of either is the squared coefficient of variation of s^2.

    Raises:
        InvalidNetwork: `network` is not a `Network`.
        InvalidInput: `width` is out of range, or `network` has tokens, pixels, a batch or gated
            layers together with `width` or with a dropout mask next to a skip connection.
        NotResolved: An activation is saturated past the supported variance, or the derivative of a
            custom activation is not resolved over its inputs.

    Example:
        >>> from isometry import mlp
        >>> predict(mlp(depth=4, activation="relu", sigma_w=2**0.5)).singular_values.atoms
        {0.0: 0.5}
    """
    validate_network(network)
    has_positions = network.has_positions
    if width is not None:
        if has_positions:
            raise InvalidInput(
                f"width={width!r} is not supported for a network with tokens, pixels, a batch or "
                "gated layers; call predict(network.at_width(n)) instead"
            )
        if width is True and network.input_width:
            width = network.input_width
        width = validate_integer("width", width, 1, MAX_FINITE_WIDTH)
        return NetworkPredictor(network).predict_at_width(width)

    logger.info("Predicting the infinite-width spectrum of %d layers", network.depth)
    try:
        if has_positions and not is_dense_at_each_position(network):
            spectrum = predict_with_positions(network)
        else:
            spectrum = _predict_dense(network)
    except ZeroJacobian:
        return _build_zero_spectrum()
    if spectrum.log_mean == -math.inf:
        return spectrum
    if not has_positions:
        return replace(spectrum, finite_width_predictor=NetworkPredictor(network))
    if dense_network := to_dense_equivalent(network):
        return replace(spectrum, dense_equivalent_predictor=NetworkPredictor(dense_network))
    return spectrum


def deep_limit(kind: str, spread: float = 1.0) -> Spectrum:
    """Return the infinite-depth limit of the spectra of `critical` networks with this `spread`.

    | `kind`        | S-transform              | Networks                               |
    |---------------|--------------------------|----------------------------------------|
    | `"smooth"`    | exp(-spread u)           | tanh, erf, sin, GELU and similar       |
    | `"hard_tanh"` | exp(-spread u / (1 + u)) | Derivatives that are 1, or rarely 0    |
    | `"residual"`  | exp(-spread (u + 1/2))   | Blocks x + a f(x), for any branch f    |

    Args:
        kind: The universality class, from the table.
        spread: The squared coefficient of variation of s^2, from 1e-12 to 1e6.

    Returns:
        The limiting `Spectrum`.

    Raises:
        InvalidInput: `kind` is unknown, or `spread` is out of range.

    Example:
        >>> deep_limit("residual", spread=2.0).log_mean
        1.0
    """
    kind = resolve_name("deep limit", kind, ("smooth", "hard_tanh", "residual"), error=InvalidInput)
    spread = validate_real("spread", spread, 1e-12, 1e6)
    if kind == "hard_tanh":
        return _to_spectrum(Product(sparse_spread=spread))
    log_mean = spread / 2 if kind == "residual" else 0.0
    return _to_spectrum(Product(log_mean, smooth_spread=spread))


def compute_network_product(network: Network) -> Product:
    """Return the law of the min(n_0, n_L) squared singular values of the Jacobian of `network`."""
    validate_network(network)
    return _restrict_to_singular_values(_compute_bulk(network).product, network)


class _Bulk(NamedTuple):
    """The law of J^T J at infinite width.

    Attributes:
        product: The law.
        cdf_error: A bound on the error of its CDF, which is 0 if all the factors are free.
        omitted_spread: The part of the exact spread that `product` does not have.
    """

    product: Product
    cdf_error: float = 0.0
    omitted_spread: float = 0.0


def _compute_bulk(network: Network, is_finite_width: bool = False) -> _Bulk:
    width, layers = network.input_width or 1, network.layers
    moments = compute_input_moments(network)
    factors = FactorAccumulator()
    is_pinned = network.q_star is not None
    step = build_step(
        layers, width, factors, is_pinned=is_pinned, depends_on_input=is_input_dependent(layers)
    )
    step(moments, 1.0)
    product = assemble_product(factors, width, is_finite_width)
    if not has_exposed_mask(layers):
        return _Bulk(product)
    output = build_step(layers, width)(moments._replace(mask_map=IDENTITY_MASK_MAP), 0.0)
    excess_spread = compute_excess_spread(output.mask_map, width)
    # Commuting masks act as one mask that keeps fewer units. One more mask makes the spread exact.
    product.add_projection(1.0, max(_MIN_KEEP_PROBABILITY, 1 / (1 + excess_spread)), 1.0)
    cdf_error = bound_cdf_error(get_max_dropout_rate(layers), excess_spread, product.spread)
    return _Bulk(product, cdf_error, max(0.0, 1 + excess_spread - 1 / _MIN_KEEP_PROBABILITY))


def _restrict_to_singular_values(product: Product, network: Network) -> Product:
    """Return `product` without the zero eigenvalues that a narrower output of `network` causes."""
    fraction = compute_value_fraction(network)
    return product.restrict_to_top(fraction) if fraction < 1 else product


def _predict_dense(network: Network) -> Spectrum:
    """Return the infinite-width spectrum of a `network` that treats each position separately."""
    bulk = _compute_bulk(network)
    spectrum = _to_spectrum(_restrict_to_singular_values(bulk.product, network))
    if spectrum.log_mean == -math.inf:
        return spectrum
    spread = spectrum.spread + bulk.omitted_spread * compute_value_fraction(network)
    return replace(spectrum, spread=spread, cdf_error=bulk.cdf_error)


def _to_spectrum(product: Product) -> Spectrum:
    if product.rank < _MIN_RANK + 10 * estimate_mass_error(product.factor_count):
        return _build_zero_spectrum()
    eigenvalues = FreeProduct(product)
    return Spectrum(
        log_singular_values=eigenvalues.log_law,
        singular_values=ExpTransformed(eigenvalues.log_law, 1.0),
        eigenvalues=eigenvalues,
        log_mean=float(product.log_scale),
        spread=float(product.spread),
    )


def _build_zero_spectrum() -> Spectrum:
    """Return the spectrum of a Jacobian that is zero."""
    zero = Discrete(np.zeros(1), np.ones(1))
    return Spectrum(
        log_singular_values=Discrete(np.array([-math.inf]), np.ones(1)),
        singular_values=zero,
        eigenvalues=zero,
        log_mean=-math.inf,
        spread=math.nan,
    )


@dataclass(frozen=True)
class NetworkPredictor:
    """The `FiniteWidthPredictor` of `network`, which a predicted `Spectrum` evaluates on demand."""

    network: Network

    @cached_property
    def outliers(self) -> FloatArray:
        """The values of ln s outside the bulk at infinite width, in ascending order."""
        coarse_network = CoarseNetwork(build_parts(self.network), self.network.input_width or 1)
        return np.concatenate(find_outliers(coarse_network))

    @property
    def limit(self) -> Spectrum:
        """The spectrum at infinite width."""
        return predict(self.network)

    def predict_for_sample(self, sample: SampleSpectrum) -> FiniteSpectrum:
        """Return the prediction at the width of `sample`."""
        width = sample.input_width or self.network.input_width or sample.width
        return self.predict_at_width(min(width, MAX_FINITE_WIDTH))

    def predict_at_width(self, width: int) -> FiniteSpectrum:
        """Return the prediction at the input `width`."""
        logger.info("Predicting the spectrum of %d layers at width %d", self.network.depth, width)
        network = self.network.at_width(width)
        value_count = min(width, compute_output_width(network.layers, width))
        statistics = OrderStatistics(*np.empty((3, 0)))
        try:
            bulk = _compute_bulk(network, is_finite_width=True)
            coarse_network = CoarseNetwork(build_parts(network), width)
        except ZeroJacobian:
            return build_finite_spectrum(statistics, width, value_count, self, 0.0)
        if rank := min(value_count, round(bulk.product.rank * width)):
            statistics = predict_order_statistics(bulk.product, coarse_network, rank)
        return build_finite_spectrum(statistics, width, value_count, self, bulk.cdf_error)
