"""Adaptive meshes for the law of y(x), where x has a smooth density and y is piecewise monotone.

Most of the work is to invert y(x) at the nodes of each panel, which does not depend on the density
of x. A mesh that resolves a few densities can therefore be reused for any density between them, at
the cost of one evaluation per node. panels.py defines the panels and their coordinate X.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from isometry.array_types import FloatArray
from isometry.errors import NotResolved
from isometry.laws.panels import (
    EDGE_AT_HIGH,
    EDGE_AT_LOW,
    LINEAR,
    MAX_NARROW_WIDTH,
    NODES,
    TO_LEGENDRE,
    UNIT_NODES,
    WEIGHTS,
)
from isometry.laws.quadrature import NODE_COUNT

type ArrayFunction = Callable[[FloatArray], FloatArray]

EPSILON = float(np.finfo(float).eps)

_MAX_PANELS_PER_SEGMENT = 20_000
_MAX_NEWTON_ITERATIONS = 8
_SPLIT_FRACTIONS = np.array([[0.45], [0.7]])  # three parts need fewer passes than bisection
# In ln t. The Cauchy integral requires narrow edge panels. It is fastest on narrow panels
# elsewhere too, so only a panel that would split into many of them stays wide.
_MAX_EDGE_WIDTH, _MIN_WIDE_WIDTH = 1.5, 24.0
# Bounds on a panel's rounding error, relative to its width. Above the first, its mass is computed
# separately from its fit. Above the second, its density is taken to be constant.
_MAX_ERROR_FOR_MASS, _MAX_ERROR_FOR_SHAPE = 1e-9, 1e-2

# The matrix that maps values at the nodes to their derivatives in X.
_DIFFERENTIATION_MATRIX = TO_LEGENDRE @ legendre.legval(NODES, legendre.legder(np.eye(NODE_COUNT)))
_LEGENDRE_AT_MINUS_1 = (-1.0) ** np.arange(NODE_COUNT)


@dataclass(frozen=True, kw_only=True)
class MonotoneSegment:
    """An interval of a parameter u on which y is monotone.

    Segments with the same `to_y` may differ only in `breakpoints` and `is_extremum`.

    Attributes:
        to_y: The map from u to y.
        breakpoints: The ascending u of the initial panels. The first and last bound the segment.
        to_x: The map from u to x.
        abs_dx_du: |dx/du| as a function of u.
        is_extremum: For each end of the segment, whether y has a quadratic extremum there.
        y_error: A bound on the error of y beyond its own rounding, as a function of u.
        mass_between: The mass between two values of u. Only a singular density needs it.
        relative_tolerance: The error allowed on a panel, relative to the panel's mass.
        absolute_tolerance: The error allowed on a panel in addition to the relative one.
    """

    to_y: ArrayFunction
    breakpoints: FloatArray
    to_x: ArrayFunction = np.asarray
    abs_dx_du: ArrayFunction = np.ones_like
    is_extremum: tuple[bool, bool] = (False, False)
    y_error: Callable[[FloatArray], FloatArray | float] = lambda u: 0.0
    mass_between: Callable[[FloatArray, FloatArray], FloatArray] | None = None
    relative_tolerance: float = 1e-11
    absolute_tolerance: float = 1e-25


class Mesh(NamedTuple):
    """The geometry of a set of panels, without a density. Each field has one row per panel.

    Attributes:
        kind: LINEAR, EDGE_AT_LOW or EDGE_AT_HIGH.
        low: The least y of the panel.
        high: The largest y of the panel.
        is_descending: Whether the nodes of a linear panel descend in y, opposite to X.
        rounding_error: The rounding error of the nodes, relative to the panel's width.
        points: The x of the nodes.
        jacobians: |dx/dX| at the nodes.
        mass_points: The x of a Gauss rule in u, which gives the mass despite any rounding error.
        mass_weights: The weights of that rule.
    """

    kind: FloatArray
    low: FloatArray
    high: FloatArray
    is_descending: FloatArray
    rounding_error: FloatArray
    points: FloatArray
    jacobians: FloatArray
    mass_points: FloatArray
    mass_weights: FloatArray

    def select_panels(self, index: FloatArray) -> Mesh:
        """Return the mesh of the panels at `index`, which is a mask or an array of indices."""
        return Mesh(*(field[index] for field in self))

    def fit_density(
        self, density: ArrayFunction, compute_masses: ArrayFunction | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the Legendre coefficients of each panel's mass per unit X, and their error.

        Args:
            density: The density of x.
            compute_masses: A map from a mask of panels to their masses, for a singular `density`.
        """
        coefficients = (density(self.points) * self.jacobians) @ TO_LEGENDRE
        error = np.abs(coefficients[:, -2:]).max(axis=1)
        is_unresolved = error > np.maximum(1e-3, self.rounding_error) * coefficients[:, 0]
        coefficients[is_unresolved, 1:] = 0.0  # a constant keeps a light tail's density positive

        # At a soft edge the fit must vanish, or its error would become a singular density.
        edge_value = coefficients @ _LEGENDRE_AT_MINUS_1
        is_soft_edge = (self.kind != LINEAR) & (np.abs(edge_value) < 50 * error) & ~is_unresolved
        coefficients[:, -1] += np.where(is_soft_edge, edge_value, 0.0)

        is_noisy = ~(self.rounding_error <= _MAX_ERROR_FOR_MASS)  # true for NaN
        if is_noisy.any():
            if compute_masses:
                masses = compute_masses(is_noisy)
            else:
                masses = np.vecdot(density(self.mass_points[is_noisy]), self.mass_weights[is_noisy])
            coefficients[is_noisy] = _denoise_fit(
                coefficients[is_noisy], self.rounding_error[is_noisy, None], masses
            )
        coefficients[self.is_descending, 1::2] *= -1
        return coefficients, error


def _denoise_fit(
    coefficients: FloatArray, rounding_error: FloatArray, masses: FloatArray
) -> FloatArray:
    """Return `coefficients` without the terms below `rounding_error`, rescaled to `masses`."""
    constant = np.arange(NODE_COUNT) == 0
    shapes = np.where(rounding_error < _MAX_ERROR_FOR_SHAPE, coefficients, constant)
    shapes *= np.abs(shapes) >= np.fmin(rounding_error, 1) * shapes[:, :1] / 100
    return shapes * np.nan_to_num(masses / (2 * shapes[:, 0]))[:, None]


def build_mesh(
    segments: Iterable[MonotoneSegment], densities: Sequence[ArrayFunction], logarithmic: bool
) -> tuple[Mesh, FloatArray] | None:
    """Return a mesh of `segments` that resolves all `densities`, and the fit of the last density.

    The panels ascend by their high ends. If `logarithmic`, y is ln t and the panels' widths are
    restricted to suit the Cauchy integral. The result is None if there are no segments.

    Raises:
        NotResolved: If a density needs too many panels.
    """
    batches = defaultdict(list)  # segments with the same functions are refined together
    for segment in segments:
        batches[segment.to_y].append(segment)
    if not batches:
        return None
    with np.errstate(all="ignore"):
        fits = [
            fit
            for batch in batches.values()
            for fit in _refine_segments(batch, densities, logarithmic)
        ]
    meshes, coefficients = zip(*fits, strict=True)
    mesh = Mesh(*map(np.concatenate, zip(*meshes, strict=True)))
    order = np.argsort(mesh.high)
    return mesh.select_panels(order), np.concatenate(coefficients)[order]


def _create_initial_panels(segment: MonotoneSegment) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the first u, last u and whether the first is an extremum, per panel of `segment`."""
    breakpoints = segment.breakpoints
    if len(breakpoints) == 2 and all(segment.is_extremum):
        breakpoints = np.linspace(breakpoints[0], breakpoints[1], 3)
    start, end = breakpoints[:-1].copy(), breakpoints[1:].copy()
    is_edge = np.zeros(len(start), bool)
    if segment.is_extremum[0]:
        is_edge[0] = True
    if segment.is_extremum[1]:
        start[-1], end[-1] = end[-1], start[-1]
        is_edge[-1] = True
    return start, end, is_edge


def _refine_segments(
    segments: list[MonotoneSegment], densities: Sequence[ArrayFunction], logarithmic: bool
) -> Iterator[tuple[Mesh, FloatArray]]:
    """Split the panels of `segments` repeatedly, and yield those that each pass resolves.

    A panel is resolved if it fits all `densities` and, if `logarithmic`, has a width that the
    kernel quadrature supports.
    """
    initial_panels = map(_create_initial_panels, segments)
    start, end, is_edge = map(np.concatenate, zip(*initial_panels, strict=True))
    segment = segments[0]
    max_panels = _MAX_PANELS_PER_SEGMENT * len(segments)
    panel_count = 0

    def compute_masses(mask: FloatArray) -> FloatArray:
        assert segment.mass_between is not None
        return segment.mass_between(np.minimum(start, end)[mask], np.maximum(start, end)[mask])

    while len(start):
        panel_count += len(start)
        if panel_count > max_panels:
            raise NotResolved(
                f"the density is too irregular near {start[0]:.6g} "
                f"to be resolved with {max_panels:,} panels"
            )
        mesh, is_done = _locate_nodes(segment, start, end, is_edge)
        for density in densities:
            coefficients, error = mesh.fit_density(
                density, compute_masses if segment.mass_between else None
            )
            mean_density = coefficients[:, 0]
            tolerance = np.maximum(
                (segment.relative_tolerance + mesh.rounding_error) * mean_density,
                np.minimum(1e-15, 1e-4 * mean_density),
            )
            is_done &= error <= tolerance + segment.absolute_tolerance
        if logarithmic:
            width = mesh.high - mesh.low
            is_narrow_or_wide = (width <= MAX_NARROW_WIDTH) | (width > _MIN_WIDE_WIDTH)
            is_done &= np.where(is_edge, width <= _MAX_EDGE_WIDTH, is_narrow_or_wide)
        is_done |= ~(mesh.rounding_error < _MAX_ERROR_FOR_SHAPE)
        yield mesh.select_panels(is_done), coefficients[is_done]

        start, end, is_edge = start[~is_done], end[~is_done], is_edge[~is_done]
        first_split, second_split = start + (end - start) * _SPLIT_FRACTIONS
        start = np.concatenate([start, first_split, second_split])
        end = np.concatenate([first_split, second_split, end])
        is_edge = np.concatenate([is_edge, np.zeros(2 * len(is_edge), bool)])


def _locate_nodes(
    segment: MonotoneSegment, start: FloatArray, end: FloatArray, is_edge: FloatArray
) -> tuple[Mesh, FloatArray]:
    """Return the panels from u = `start` to `end`, and whether the nodes of each converged.

    u is the parameter of `segment`, and `is_edge` marks the panels that start at an extremum of y.
    """
    y_start, y_end = segment.to_y(np.array([start, end]))
    delta_y, delta_u = y_end - y_start, end - start
    y_error = 4 * EPSILON * np.maximum(np.abs(y_start), np.abs(y_end))
    y_error = y_error + segment.y_error(start + delta_u / 2)
    u_error = EPSILON * np.maximum(np.abs(start), np.abs(end))
    rounding_error = y_error / np.abs(delta_y) + u_error / np.abs(delta_u)
    rounding_error = rounding_error * np.where(is_edge, 2e3, 200.0)

    # Newton's method finds the u of each node, with spectral derivatives from the nodes themselves.
    u_fraction = np.tile(UNIT_NODES, (len(start), 1))
    exponent = np.where(is_edge, 0.5, 1.0)[:, None]
    u = gauss_u = start[:, None] + delta_u[:, None] * u_fraction
    for _ in range(_MAX_NEWTON_ITERATIONS):
        s = ((segment.to_y(u) - y_start[:, None]) / delta_y[:, None]).clip(0, 1) ** exponent
        step = (UNIT_NODES - s) * (u_fraction @ _DIFFERENTIATION_MATRIX)
        step /= s @ _DIFFERENTIATION_MATRIX
        u_fraction = np.fmin(np.fmax(u_fraction + step, 0.0), 1.0)
        u = start[:, None] + delta_u[:, None] * u_fraction
        # The error that remains is about the square of the last step.
        has_converged = np.abs(step).max(axis=1) < 1e-7 + rounding_error
        if has_converged.all():
            break

    u_width = np.abs(delta_u)[:, None]
    edge_kind = np.where(delta_y > 0, EDGE_AT_LOW, EDGE_AT_HIGH)
    mesh = Mesh(
        kind=np.where(is_edge, edge_kind, LINEAR),
        low=np.minimum(y_start, y_end),
        high=np.maximum(y_start, y_end),
        is_descending=(delta_y < 0) & ~is_edge,
        rounding_error=rounding_error,
        points=segment.to_x(u),
        jacobians=segment.abs_dx_du(u) * u_width * (u_fraction @ _DIFFERENTIATION_MATRIX),
        mass_points=segment.to_x(gauss_u),
        mass_weights=segment.abs_dx_du(gauss_u) * u_width / 2 * WEIGHTS,
    )
    return mesh, has_converged
