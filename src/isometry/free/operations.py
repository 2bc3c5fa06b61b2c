"""The public free convolutions: products, sums and their real powers, of any laws."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from isometry.array_types import FloatArray
from isometry.errors import InvalidLaw
from isometry.free.convolutions import FreeProduct, FreeSum
from isometry.free.factors import Factor, Product, TabulatedLaw
from isometry.laws import Law, discrete, empirical, from_scipy
from isometry.laws.closed_form import MarchenkoPastur
from isometry.laws.derived import ExpTransformed
from isometry.laws.discrete_laws import Discrete
from isometry.laws.scipy_adapter import ScipyContinuous
from isometry.validation import validate_real

MAX_EXPONENT = 1e7  # the rounding error of a mass grows in proportion to the exponent


def free_product(*laws: Any) -> Law:
    """Return the free multiplicative convolution of `laws`.

    For two laws, it is the eigenvalue law of A^(1/2) B A^(1/2), where the positive semidefinite
    matrices A and B have those laws and are free, as they are when one is randomly rotated.

    Args:
        *laws: One or more laws on [0, inf). Each is a `Law`, a frozen SciPy distribution or a
            vector of samples.

    Returns:
        The law of the product. It is solved for when one of its methods is called.

    Raises:
        InvalidLaw: If `laws` is empty, or one of them is invalid or has negative values.
        NotResolved: If the density of an argument cannot be tabulated accurately.

    Example:
        >>> projection = discrete([0, 1])
        >>> free_product(projection, projection).atoms
        {0.0: 0.5}
    """
    return _multiply_laws(_count_laws(laws, "free_product"))


def free_power(law: Any, exponent: float) -> Law:
    """Return the free multiplicative convolution of `exponent` copies of `law`.

    Args:
        law: A law on [0, inf): a `Law`, a frozen SciPy distribution or a vector of samples.
        exponent: A real number from 1 to 1e7. It need not be an integer.

    Returns:
        The law whose S-transform is that of `law` to the power `exponent`.

    Raises:
        InvalidLaw: If `law` is invalid or has negative values, or `exponent` is out of range.
        NotResolved: If the density of `law` cannot be tabulated accurately.

    Example:
        >>> from isometry.laws import marchenko_pastur
        >>> round(free_power(marchenko_pastur(0.5), 3).var(), 6)
        1.5
    """
    exponent = validate_real("exponent", exponent, 1.0, MAX_EXPONENT, InvalidLaw)
    return _multiply_laws({to_law(law): exponent})


def free_sum(*laws: Any) -> Law:
    """Return the free additive convolution of `laws`.

    For two laws, it is the eigenvalue law of A + B, where the symmetric matrices A and B have those
    laws and are free, as they are when one is randomly rotated.

    Args:
        *laws: One or more laws. Each is a `Law`, a frozen SciPy distribution or a vector of
            samples.

    Returns:
        The law of the sum. It is solved for when one of its methods is called.

    Raises:
        InvalidLaw: If `laws` is empty, or one of them is invalid or has mass at -inf.
        NotResolved: If the density of an argument cannot be tabulated accurately.

    Example:
        >>> from isometry.laws import semicircle
        >>> round(free_sum(semicircle(1), semicircle(3)).var(), 6)
        4.0
    """
    return _add_laws(_count_laws(laws, "free_sum"))


def free_sum_power(law: Any, exponent: float) -> Law:
    """Return the free additive convolution of `exponent` copies of `law`.

    Divided by `exponent`, it is the eigenvalue law of a principal submatrix that keeps the fraction
    1 / exponent of the rows of a randomly rotated matrix with `law`.

    Args:
        law: A `Law`, a frozen SciPy distribution or a vector of samples.
        exponent: A real number from 1 to 1e7. It need not be an integer.

    Returns:
        The law whose R-transform is that of `law` times `exponent`.

    Raises:
        InvalidLaw: If `law` is invalid or has mass at -inf, or `exponent` is out of range.
        NotResolved: If the density of `law` cannot be tabulated accurately.

    Example:
        >>> free_sum_power(discrete([-1, 1]), 2.5).var()
        2.5
    """
    law = to_law(law)
    return _add_laws({law: validate_real("exponent", exponent, 1.0, MAX_EXPONENT, InvalidLaw)})


def to_law(law: Any) -> Law:
    """Return `law` as a `Law`. It may also be a frozen SciPy distribution or a sample."""
    if isinstance(law, Law):
        return law
    if hasattr(law, "eigenvalues"):
        raise InvalidLaw("expected a law, got a Spectrum. Pass its .eigenvalues.")
    return from_scipy(law) if hasattr(law, "cdf") else empirical(law)


def _count_laws(laws: Sequence[Any], function_name: str) -> dict[Law, float]:
    """Return each distinct object in `laws`, converted once to a `Law`, with its multiplicity.

    `function_name` identifies the caller in the error for empty `laws`.
    """
    if not laws:
        raise InvalidLaw(f"{function_name} requires at least one law, got no arguments")
    laws_by_id = {id(law): law for law in laws}
    return {to_law(laws_by_id[key]): count for key, count in Counter(map(id, laws)).items()}


def _add_laws(counts: Mapping[Law, float]) -> Law:
    """Return the free sum of the laws in `counts`, with nested sums flattened."""
    summands: Counter[Law] = Counter()
    for law, count in counts.items():
        nested: Mapping[Any, Any] = law.summands if isinstance(law, FreeSum) else {law: 1}
        summands.update({summand: count * copies for summand, copies in nested.items()})
    if any(-math.inf in law.atoms for law in summands):
        raise InvalidLaw("a free sum requires laws of finite values, got one with mass at -inf")
    if all(law.table.low == law.table.high for law in summands):
        return discrete([sum(count * law.table.low for law, count in summands.items())])
    return FreeSum(summands)


def _multiply_laws(counts: Mapping[Law, float]) -> Law:
    """Return the free product of the laws in `counts`, with nested products flattened."""
    product = Product()
    has_zero_factor = False
    for law, count in counts.items():
        if isinstance(law, Discrete):
            law = _round_to_exact_zeros(law)
        if isinstance(law, FreeProduct):
            product.add_product(law.product, count)
        elif isinstance(law, MarchenkoPastur):
            product.add_wishart(1 / law.ratio, count)
        else:
            _validate_nonnegative(law)
            rank = 1 - law.atoms.get(0.0, 0.0)
            if rank > 0:
                product.add_product(_to_product(law, rank), count)
            else:
                has_zero_factor = True
    return discrete([0.0]) if has_zero_factor else FreeProduct(product)


def _validate_nonnegative(law: Law) -> None:
    if isinstance(law, ExpTransformed):  # it is nonnegative, and its support is costly to find
        return
    low, _ = law.support()
    if low < -100 * law.location_error:
        raise InvalidLaw(
            "a free product requires laws on the half-line [0, inf), "
            f"got one whose support starts at {low:g}"
        )


def _round_to_exact_zeros(law: Discrete) -> Law:
    """Return `law` with its points near 0 set to 0, if the negative ones are only rounding error.

    The computed eigenvalues of a singular n x n matrix lie on both sides of 0, within n roundings.
    """
    tolerance = len(law.points) * np.finfo(float).eps * law.points[-1]
    if not -tolerance <= law.points[0] < 0:
        return law
    return discrete(np.where(law.points > tolerance, law.points, 0.0), law.masses)


def _to_product(law: Law, rank: float) -> Product:
    """Return `law` as a scale, a projection of `rank`, and the law of its positive values."""
    table = law.log_table
    product = Product(table.center + math.log(rank))
    product.add_projection(1.0, rank, 1.0)
    if table.high > table.low:
        log_points, masses = table.quadrature_rule
        spread = float(masses @ np.expm1(log_points - table.center) ** 2)
        compute_cumulants = None
        if isinstance(law, ScipyContinuous):
            compute_cumulants = partial(_compute_normalized_cumulants, law, table.center)
        # Unlike a lambda, a partial can be pickled.
        tabulated = TabulatedLaw(spread, partial(getattr, law, "log_table"), compute_cumulants)
        product.factors.append(Factor(tabulated, 1.0, rank))
    return product


def _compute_normalized_cumulants(law: Law, log_mean: float, count: int) -> FloatArray:
    """Return the first `count` free cumulants of `law` divided by exp(`log_mean`)."""
    return law.free_cumulants(count) * np.exp(-log_mean * np.arange(1, count + 1))
