"""The `Law` base class, and the affine and logarithmic transformations that its methods return."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from isometry.array_types import FloatArray
from isometry.errors import InvalidLaw
from isometry.laws.series import to_free_cumulants
from isometry.laws.table import Table, tabulate_density
from isometry.laws.transforms import compute_r_transform, compute_s_transform
from isometry.validation import (
    MAX_POINTS,
    Seed,
    create_generator,
    validate_integer,
    validate_points,
    validate_real,
)
lazy from isometry.laws.cauchy import compute_cauchy_transform  # importing it loads Numba

type Band = tuple[float, float]

MAX_ORDER = 200  # of a moment or a free cumulant
_MAX_EXP_ARGUMENT = 700  # exp overflows at 709.8


class Law(ABC):
    """A probability distribution on the real line, with the methods of a frozen SciPy distribution.

    The methods take a scalar or an array of any shape and order, and return the same shape. A law
    of logarithms may have an atom at -inf. Arithmetic with a number gives a new law: `3 * law + 1`
    is the law of 3 x + 1.

    A subclass implements `atoms`, `bands`, `_pdf`, `_cdf` and `_ppf`, which receive vectors of
    finite values. It overrides the general methods for which it has a closed form.

    Attributes:
        mass_error: The absolute error of `cdf`, where that exceeds rounding.
        location_error: The absolute error in x of the points at which the law is evaluated.
        unresolved_fraction: The fraction of the lowest values that a measurement did not resolve.

    Example:
        >>> from isometry.laws import semicircle
        >>> law = 3 * semicircle() + 1
        >>> law.support()
        (-5.0, 7.0)
        >>> float(law.cdf(1).round(6))
        0.5
    """

    mass_error = 0.0
    location_error = 0.0
    unresolved_fraction = 0.0

    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to the reflected operators

    @property
    @abstractmethod
    def atoms(self) -> dict[float, float]:
        """The point masses, as a dict from location to mass in ascending order of location."""

    @property
    @abstractmethod
    def bands(self) -> list[Band]:
        """The intervals (low, high) that support the density, ascending. Atoms are not listed."""

    @abstractmethod
    def _pdf(self, x: FloatArray) -> FloatArray: ...

    @abstractmethod
    def _cdf(self, x: FloatArray) -> FloatArray: ...

    @abstractmethod
    def _ppf(self, q: FloatArray) -> FloatArray: ...

    def _sf(self, x: FloatArray) -> FloatArray:
        return 1 - self._cdf(x)

    def pdf(self, x: ArrayLike) -> Any:
        """Return the probability density of the continuous part at `x`.

        Args:
            x: Real points.

        Returns:
            The density at each point. Atoms do not contribute.

        Raises:
            InvalidInput: If `x` is not real.
        """
        return _evaluate_with_limits(self._pdf, x, lambda: (0.0, 0.0))

    def cdf(self, x: ArrayLike) -> Any:
        """Return the cumulative distribution function at `x`.

        Args:
            x: Real points.

        Returns:
            The mass at or below each point, atoms included.

        Raises:
            InvalidInput: If `x` is not real.
        """
        return _evaluate_with_limits(self._cdf, x, lambda: (self._mass_at_minus_inf, 1.0))

    def sf(self, x: ArrayLike) -> Any:
        """Return the survival function 1 - cdf at `x`.

        Args:
            x: Real points.

        Returns:
            The mass strictly above each point, atoms included.

        Raises:
            InvalidInput: If `x` is not real.
        """
        return _evaluate_with_limits(self._sf, x, lambda: (1 - self._mass_at_minus_inf, 0.0))

    def ppf(self, q: ArrayLike) -> Any:
        """Return the quantile function at `q`: the least x with cdf(x) >= q.

        Args:
            q: Probabilities.

        Returns:
            The quantiles. They are the ends of the support at 0 and 1, and NaN outside [0, 1].

        Raises:
            InvalidInput: If `q` is not real.
            NotResolved: If a quantile is among the values that a measurement did not resolve.
        """
        q = validate_points(q)
        x = np.full(q.shape, np.nan)
        is_interior = (q > 0) & (q < 1)
        if is_interior.any():
            x[is_interior] = self._ppf(q[is_interior])
        if not is_interior.all():
            x[q == 0], x[q == 1] = self.support()
        return x[()]

    def isf(self, q: ArrayLike) -> Any:
        """Return the inverse survival function at `q`: the least x with sf(x) <= q.

        Args:
            q: Upper-tail probabilities.

        Returns:
            The quantiles at 1 - q.

        Raises:
            InvalidInput: If `q` is not real.
        """
        return self.ppf(1 - validate_points(q))

    def rvs(
        self,
        size: int | tuple[int, ...] | None = None,
        random_state: Seed = None,
        *,
        seed: Seed = None,
    ) -> Any:
        """Return independent random samples, by inverse transform sampling.

        Args:
            size: The shape of the result. None gives one scalar.
            random_state: An integer seed or a NumPy generator.
            seed: Another name for `random_state`, which takes precedence.

        Returns:
            The samples.

        Raises:
            InvalidInput: If `size` or the seed is invalid.
        """
        sample_count = math.prod(np.atleast_1d(size or 1).tolist())
        validate_integer("the number of samples in size", sample_count, 0, MAX_POINTS)
        return self.ppf(create_generator(random_state if seed is None else seed).random(size))

    def support(self) -> Band:
        """Return the smallest interval that contains all bands and atoms.

        Returns:
            The pair (low, high). Either end may be infinite.
        """
        endpoints = [*self.atoms, *(edge for band in self.bands for edge in band)]
        return min(endpoints), max(endpoints)

    def expect(self, func: Callable[[Any], Any] | None = None) -> Any:
        """Return the expectation of `func`(x), by quadrature.

        Args:
            func: A function of one scalar that is smooth on each band. None means the identity.

        Returns:
            E func(x), with the shape of the values of `func`.
        """
        if func is None:
            return self.mean()
        points, masses = self._quadrature_rule
        if -math.inf in self.atoms and points[0] > -math.inf:
            points = np.r_[-math.inf, points]
            masses = np.r_[self._mass_at_minus_inf, (1 - self._mass_at_minus_inf) * masses]
        values = np.array([func(point) for point in points[masses > 0]])
        return (values.T @ masses[masses > 0])[()]

    def moment(self, order: int) -> float:
        """Return the raw moment of the given `order`.

        Args:
            order: An integer from 0 to 200.

        Returns:
            E x^order, which is infinite where the integral diverges.

        Raises:
            InvalidInput: If `order` is not an integer in that range.
        """
        order = validate_integer("order", order, 0, MAX_ORDER)
        with np.errstate(over="ignore"):
            return float(self._compute_moment(order)) if order else 1.0

    def mean(self) -> float:
        """Return the mean.

        Returns:
            E x, which is infinite where the integral diverges.
        """
        return self.moment(1)

    def var(self) -> float:
        """Return the variance.

        Returns:
            E (x - E x)^2, which is infinite where the integral diverges.
        """
        if -math.inf in self.atoms:
            return math.inf
        points, masses = self._quadrature_rule
        return float(masses @ (points - masses @ points) ** 2)

    def std(self) -> float:
        """Return the standard deviation.

        Returns:
            The square root of `var()`.
        """
        return math.sqrt(self.var())

    def median(self) -> float:
        """Return the median.

        Returns:
            The quantile `ppf(0.5)`.
        """
        return float(self.ppf(0.5))

    def stieltjes(self, z: ArrayLike) -> Any:
        """Return the Stieltjes transform E 1 / (x - z) at `z`.

        Args:
            z: Complex points. A real point is taken as the limit from the upper half-plane.

        Returns:
            The complex value of the transform at each point.

        Raises:
            InvalidInput: If `z` is not numeric.
        """
        z = validate_points(z, complex)
        values = np.where(np.isnan(z), complex(np.nan, np.nan), 0j)
        is_finite = np.isfinite(z)
        if is_finite.any():
            upper_z = z.real[is_finite] + 1j * np.abs(z.imag[is_finite])
            values[is_finite] = self._compute_stieltjes(upper_z)
        return np.where(z.imag < 0, values.conj(), values)[()]

    def free_cumulants(self, count: int) -> FloatArray:
        """Return the first `count` free cumulants, which add under `free_sum`.

        Args:
            count: An integer from 1 to 200.

        Returns:
            A vector that starts with the mean and the variance.

        Raises:
            InvalidInput: If `count` is not an integer in that range.
        """
        return self._compute_free_cumulants(validate_integer("count", count, 1, MAX_ORDER))

    def r_transform(self, g: ArrayLike) -> Any:
        """Return Voiculescu's R-transform at `g`, which adds under `free_sum`.

        Args:
            g: Real or complex values of the Cauchy transform.

        Returns:
            R(g) = z - 1 / g, where E 1 / (z - x) = g. It is real if `g` has a real dtype.

        Raises:
            InvalidInput: If a value of `g` is not finite, or the transform is not defined there.
        """
        return compute_r_transform(self, g)

    def s_transform(self, u: ArrayLike) -> Any:
        """Return Voiculescu's S-transform at `u`, which multiplies under `free_product`.

        Args:
            u: Real or complex values of the moment generating function E x / (z - x).

        Returns:
            S(u) = (1 + u) / (u z), where E x / (z - x) = u. It is real if `u` has a real dtype.

        Raises:
            InvalidLaw: If the law has negative values, or no positive ones.
            InvalidInput: If a value of `u` is not finite, or the transform is not defined there.
        """
        return compute_s_transform(self, u)

    def compute_continuous_sf(self, x: FloatArray) -> FloatArray:
        """Return the survival function of the continuous part at `x`.

        Args:
            x: A vector of real points.

        Returns:
            The mass above each point, without the atoms.
        """
        atom_mass_above = sum(mass * (x < location) for location, mass in self.atoms.items())
        return np.asarray(self.sf(x) - atom_mass_above)

    def to_table(self, scale: float, logarithmic: bool) -> Table:
        """Return the law of y = `scale` * x as the piecewise polynomial that the solver integrates.

        Args:
            scale: A positive factor.
            logarithmic: Whether the table treats y as the logarithm of a value t.

        Returns:
            The table of y, conditioned on y being finite.

        Raises:
            NotResolved: If the density cannot be fitted accurately.
        """
        return tabulate_density(self, scale, logarithmic)

    @cached_property
    def table(self) -> Table:
        """The table of x, conditioned on x being finite."""
        return self.to_table(1.0, logarithmic=False)

    @cached_property
    def log_table(self) -> Table:
        """The logarithmic table of ln x, conditioned on x > 0."""
        return LogTransformed(self).to_table(1.0, logarithmic=True)

    @property
    def _mass_at_minus_inf(self) -> float:
        return self.atoms.get(-math.inf, 0.0)

    @property
    def _quadrature_rule(self) -> tuple[FloatArray, FloatArray]:
        """Points and masses that integrate smooth functions of x."""
        return self.table.quadrature_rule

    def _compute_moment(self, order: int) -> float:
        if -math.inf in self.atoms:
            return (-math.inf) ** order
        points, masses = self._quadrature_rule
        return float(masses @ points**order)

    def _compute_free_cumulants(self, count: int) -> FloatArray:
        """Return `count` free cumulants from the central moments, since raw moments may cancel."""
        points, masses = self._quadrature_rule
        mean = self.mean()
        with np.errstate(all="ignore"):
            central_moments = masses @ np.vander(points - mean, count + 1, increasing=True)
        return np.r_[mean, to_free_cumulants(central_moments)[1:]]

    def _compute_stieltjes(self, z: FloatArray) -> FloatArray:
        """Return the Stieltjes transform at a vector `z` of finite points with Im z >= 0."""
        finite_mass = 1 - self._mass_at_minus_inf
        if not finite_mass:
            return np.zeros_like(z)
        return -finite_mass * compute_cauchy_transform(self.table, z)

    def _apply_affine_map(self, scale: float, shift: float) -> Law:
        """Return the law of `scale` * x + `shift`."""
        return AffineTransformed(self, scale, shift)

    def __mul__(self, factor: float) -> Law:
        factor = _validate_operand("factor", factor, "free_product")
        if not factor:
            raise InvalidLaw("the factor must be nonzero, got 0. Use discrete([0]) for that law.")
        return self._apply_affine_map(factor, 0.0)

    def __add__(self, shift: float) -> Law:
        return self._apply_affine_map(1.0, _validate_operand("shift", shift, "free_sum"))

    __rmul__ = __mul__
    __radd__ = __add__

    def __neg__(self) -> Law:
        return self * -1.0

    def __sub__(self, shift: float) -> Law:
        return self + -_validate_operand("shift", shift, "free_sum")

    def __rsub__(self, shift: float) -> Law:
        return -self + shift

    def __truediv__(self, divisor: float) -> Law:
        return self * (1 / _validate_operand("divisor", divisor, "free_product"))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} law with median {self.median():.6g}>"


def _validate_operand(name: str, value: object, free_operation: str) -> float:
    """Return the operand `value` as a float. `name` identifies it in error messages.

    If `value` is a law, the error recommends `free_operation`.
    """
    if isinstance(value, Law):
        raise InvalidLaw(
            f"the {name} must be a number, got a law. Use {free_operation} to combine two laws."
        )
    return validate_real(f"the {name} of a law", value, -1e300, 1e300, InvalidLaw)


def _evaluate_with_limits(
    function: Callable[[FloatArray], FloatArray],
    x: ArrayLike,
    get_limits: Callable[[], tuple[float, float]],
) -> Any:
    """Return `function` at the finite `x`, `get_limits`() at -inf and inf, and NaN at NaN."""
    x = validate_points(x)
    is_finite = np.isfinite(x)
    if x.size and is_finite.all():
        return function(x.ravel()).reshape(x.shape)[()]
    values = np.full(x.shape, np.nan)
    values[x == -np.inf], values[x == np.inf] = get_limits()
    if is_finite.any():
        values[is_finite] = function(x[is_finite])
    return values[()]


class AffineTransformed(Law):
    """The law of y = `scale` * x + `shift`, where x has the law `base` and `scale` is nonzero."""

    def __init__(self, base: Law, scale: float, shift: float) -> None:
        if scale < 0 and -math.inf in base.atoms:
            raise InvalidLaw(
                f"the factor must be positive for a law with mass at -inf, got {scale:g}"
            )
        self.base = base
        self.scale = scale
        self.shift = shift
        self.mass_error = base.mass_error
        self.location_error = abs(scale) * base.location_error + 4e-16 * abs(shift)

    def _apply_affine_map(self, scale: float, shift: float) -> Law:
        return AffineTransformed(self.base, scale * self.scale, scale * self.shift + shift)

    def _to_y(self, x: Any) -> Any:
        return self.scale * x + self.shift

    def _to_x(self, y: FloatArray) -> FloatArray:
        """Return the preimage of `y`, which is exact at the atoms despite rounding."""
        x = (y - self.shift) / self.scale
        for location in self.base.atoms:
            x[y == self._to_y(location)] = location
        return x

    @cached_property
    def atoms(self) -> dict[float, float]:
        return dict(sorted((self._to_y(x), mass) for x, mass in self.base.atoms.items()))

    @cached_property
    def bands(self) -> list[Band]:
        images = ((self._to_y(low), self._to_y(high)) for low, high in self.base.bands)
        return sorted((min(edges), max(edges)) for edges in images)

    def _pdf(self, x: FloatArray) -> FloatArray:
        return np.asarray(self.base.pdf(self._to_x(x)) / abs(self.scale))

    def _cdf(self, x: FloatArray) -> FloatArray:
        if self.scale > 0:
            return np.asarray(self.base.cdf(self._to_x(x)))
        atom_mass = sum(mass * (x == location) for location, mass in self.atoms.items())
        return np.asarray(np.minimum(1.0, self.base.sf(self._to_x(x)) + atom_mass))

    def _ppf(self, q: FloatArray) -> FloatArray:
        return np.asarray(self._to_y(self.base.ppf(q if self.scale > 0 else 1 - q)))

    @property
    def _quadrature_rule(self) -> tuple[FloatArray, FloatArray]:
        points, masses = self.base._quadrature_rule
        return self._to_y(points), masses

    def _compute_moment(self, order: int) -> float:
        base_moment = self.base.moment(order)
        if not math.isfinite(base_moment) or not self.shift:
            return float(np.float64(self.scale) ** order * base_moment)
        return super()._compute_moment(order)

    def var(self) -> float:
        return self.scale**2 * self.base.var()

    def _compute_free_cumulants(self, count: int) -> FloatArray:
        cumulants = self.base.free_cumulants(count) * self.scale ** np.arange(1, count + 1)
        return np.r_[cumulants[0] + self.shift, cumulants[1:]]

    def _compute_stieltjes(self, z: FloatArray) -> FloatArray:
        # A negative scale maps z to the lower half-plane, so evaluate at the conjugate.
        base_z = (z.real - self.shift + 1j * z.imag * np.sign(self.scale)) / self.scale
        values = self.base.stieltjes(base_z)
        return np.asarray((values if self.scale > 0 else np.conj(values)) / self.scale)


class LogTransformed(Law):
    """The law of ln x, where x >= 0 has the law `base`."""

    def __init__(self, base: Law) -> None:
        self.base = base
        self.mass_error = base.mass_error
        self.location_error = 4e-16
        if base.location_error:
            self.location_error += base.location_error / max(base.support()[0], 1e-3 * base.mean())

    @cached_property
    def atoms(self) -> dict[float, float]:
        return {_to_log(x): mass for x, mass in self.base.atoms.items()}

    @cached_property
    def bands(self) -> list[Band]:
        return [(_to_log(low), _to_log(high)) for low, high in self.base.bands]

    def _pdf(self, x: FloatArray) -> FloatArray:
        exp_x = np.exp(x.clip(-_MAX_EXP_ARGUMENT, _MAX_EXP_ARGUMENT))
        with np.errstate(all="ignore"):
            density = np.nan_to_num(self.base.pdf(exp_x) * exp_x, posinf=0.0)
        return np.where(np.abs(x) < _MAX_EXP_ARGUMENT, density, 0.0)

    def _cdf(self, x: FloatArray) -> FloatArray:
        return np.asarray(self.base.cdf(np.exp(np.minimum(x, _MAX_EXP_ARGUMENT))))

    def _ppf(self, q: FloatArray) -> FloatArray:
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.base.ppf(q)))


def _to_log(x: float) -> float:
    return math.log(x) if x > 0 else -math.inf
