"""Arithmetic on truncated power series, and the conversion between moments and free cumulants.

A series is the vector of its coefficients, starting from the constant term.
"""

import numpy as np

from isometry.array_types import FloatArray


def multiply_series(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the product of the series `first` and `second`, truncated to the length of `first`."""
    return np.convolve(first, second)[: len(first)]


def compute_series_exp(series: FloatArray) -> FloatArray:
    """Return the series of exp(`series`)."""
    result = np.zeros(len(series))
    result[0] = np.exp(series[0])
    derivative = series * np.arange(len(series))
    for n in range(1, len(series)):
        result[n] = derivative[1 : n + 1] @ result[n - 1 :: -1] / n
    return result


def compute_series_log(series: FloatArray) -> FloatArray:
    """Return the series of log(`series`), whose constant term must be positive."""
    derivative = np.zeros(len(series))
    for n in range(1, len(series)):
        derivative[n] = (n * series[n] - derivative[1:n] @ series[n - 1 : 0 : -1]) / series[0]
    return np.r_[np.log(series[0]), derivative[1:] / np.arange(1, len(series))]


def compose_series(outer: FloatArray, inner: FloatArray) -> FloatArray:
    """Return the series of `outer`(`inner`(x)), where `inner` has no constant term."""
    result = np.zeros(len(inner))
    for coefficient in outer[::-1]:
        result = multiply_series(result, inner)
        result[0] += coefficient
    return result


def invert_series(log_ratio: FloatArray) -> FloatArray:
    """Return the series y(x) that solves y = x exp(`log_ratio`(y)), by Lagrange inversion.

    The result has one more coefficient than `log_ratio`.

    Example:
        >>> log_ratio = -compute_series_log(np.array([1.0, -1.0, 0.0, 0.0]))
        >>> invert_series(log_ratio).round(9)  # the Catalan numbers
        array([0., 1., 1., 2., 5.])
    """
    orders = range(1, len(log_ratio) + 1)
    return np.array([0.0, *(compute_series_exp(n * log_ratio[:n])[-1] / n for n in orders)])


def to_free_cumulants(moments: FloatArray) -> FloatArray:
    """Return the free cumulants of orders 1, 2, ... from the `moments` of orders 0, 1, 2, ...

    The generating functions M of the moments and C of the cumulants satisfy M(x) = C(x M(x)).

    Example:
        >>> to_free_cumulants(np.array([1.0, 1.0, 2.0, 5.0, 14.0])).round(9)
        array([1., 1., 1., 1.])
    """
    with np.errstate(invalid="ignore"):
        return compose_series(moments, invert_series(-compute_series_log(moments))[:-1])[1:]


def to_moments(free_cumulants: FloatArray) -> FloatArray:
    """Return the moments of orders 0, 1, 2, ... from the `free_cumulants` of orders 1, 2, ..."""
    with np.errstate(invalid="ignore"):
        return invert_series(compute_series_log(np.r_[1.0, free_cumulants]))[1:]
