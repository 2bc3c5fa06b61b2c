"""Tables: laws stored as arrays of panels, built from a mesh, from atoms or from any density."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.polynomial import polynomial

from isometry.array_types import FloatArray
from isometry.errors import NotResolved
from isometry.laws.mesh import ArrayFunction, Mesh, MonotoneSegment, build_mesh
from isometry.laws.panels import (
    ATOMS,
    DENSITY,
    MAX_NARROW_WIDTH,
    PANEL,
    build_atom_panels,
    build_density_panels,
    concatenate_panels,
)
from isometry.laws.quadrature import NODE_COUNT, compute_gauss_rule, compute_panel_rule

_MAX_MASS_DEFECT = 1e-6  # between the integral of a density and the mass that its law states
_MIN_TAIL_MASS = 1e-20  # a tail is truncated where it holds less
# Distances below the high end of a wide panel, in ln t: powers of t concentrate at that end.
_GRADED_BREAKPOINTS = np.r_[0.0, 2.0 ** np.arange(7), np.inf]


@dataclass(frozen=True, eq=False)
class Table:
    """A law of total mass 1, stored as panels of polynomial density and of atoms.

    Attributes:
        panels: An array of PANEL records, ascending by their high ends.
        bands: The intervals of the true support in y, including tails too light to have a panel.
        logarithmic: Whether the panels' variable y is ln t, rather than the value t itself.
    """

    panels: np.ndarray
    bands: tuple[tuple[float, float], ...]
    logarithmic: bool

    @cached_property
    def low(self) -> float:
        """The least y of any panel."""
        return float(self.panels["low"].min())

    @cached_property
    def high(self) -> float:
        """The largest y of any panel."""
        return float(self.panels["high"][-1])

    @property
    def support_length(self) -> float:
        """The length of the support in t, relative to the largest t if `logarithmic`."""
        return -math.expm1(self.low - self.high) if self.logarithmic else self.high - self.low

    @cached_property
    def center(self) -> float:
        """ln E t if `logarithmic`. Otherwise the median node, which is robust to a heavy tail."""
        points, masses = self.quadrature_rule
        if not self.logarithmic:
            order = np.argsort(points)
            return float(points[order][np.searchsorted(np.cumsum(masses[order]), 0.5)])
        relative_mean_minus_1 = masses @ np.expm1(points - self.high)
        if relative_mean_minus_1 > -0.5:
            return self.high + float(np.log1p(relative_mean_minus_1))
        return self.high + float(np.log(masses @ np.exp(points - self.high)))

    @cached_property
    def centered_atoms(self) -> list[tuple[float, float]]:
        """The pair (y - `center`, mass) of each atom."""
        atom_panels = self.panels[self.panels["kind"] == ATOMS]
        points = atom_panels["low"][:, None] + atom_panels["y_offsets"] - self.center
        masses = atom_panels["weights"][:, DENSITY]
        return list(zip(points[masses > 0].tolist(), masses[masses > 0].tolist(), strict=True))

    @cached_property
    def quadrature_rule(self) -> tuple[FloatArray, FloatArray]:
        """Points y and masses that integrate polynomials in y and low powers of t."""
        if not self.logarithmic:
            return _get_node_rule(self.panels)
        is_wide = self.panels["high"] - self.panels["low"] > MAX_NARROW_WIDTH
        points, masses = _get_node_rule(self.panels[~is_wide])
        if not is_wide.any():
            return points, masses
        wide_points, wide_masses = _compute_graded_rule(self.panels[is_wide])
        return np.r_[points, wide_points], np.r_[masses, wide_masses]

    @cached_property
    def proxy_panel(self) -> np.ndarray:
        """One panel with the Gauss rule of the whole law in t, for poles far from the support."""
        points, masses = self.quadrature_rule
        t_offsets = np.expm1(points - self.high) if self.logarithmic else points - self.high
        nodes, weights = compute_gauss_rule(
            t_offsets, masses.clip(0), NODE_COUNT, self.support_length, tolerance=1e-30
        )
        panel = np.zeros(1, PANEL)
        panel["kind"] = ATOMS
        panel["low"] = panel["high"] = self.high
        panel["mass"] = 1
        panel["prefix_high"], panel["suffix_low"] = np.inf, -np.inf  # no far-field expansion
        panel["weights"][0, DENSITY, : len(nodes)] = weights
        panel["t_offsets"][0, : len(nodes)] = nodes
        if self.logarithmic:
            panel["y_offsets"] = np.log1p(panel["t_offsets"].clip(-1 + 1e-16))
        else:
            panel["y_offsets"] = panel["t_offsets"]
        return panel


def _get_node_rule(panels: np.ndarray) -> tuple[FloatArray, FloatArray]:
    """Return the y and the mass of every node of `panels`."""
    points = panels["low"][:, None] + panels["y_offsets"]
    return points.ravel(), panels["weights"][:, DENSITY].ravel()


def _compute_graded_rule(panels: np.ndarray) -> tuple[FloatArray, FloatArray]:
    """Return points y and masses for wide `panels`, refined toward the high end of each."""
    width = (panels["high"] - panels["low"])[:, None]
    distances, weights = compute_panel_rule(np.minimum(_GRADED_BREAKPOINTS, width))
    coefficients = panels["coefficients"][:, DENSITY].T[..., None]
    density = polynomial.polyval(1 - 2 * distances / width, coefficients, tensor=False) * 2 / width
    return (panels["high"][:, None] - distances).ravel(), (density * weights).ravel()


def build_table(
    continuous: tuple[Mesh, FloatArray] | None,
    atoms: Sequence[tuple[float, float]] | FloatArray,
    bands: Sequence[tuple[float, float]],
    logarithmic: bool,
    expected_mass: float | None = None,
) -> Table:
    """Return the table of a density and some atoms, normalized to a total mass of 1.

    Args:
        continuous: A mesh and the Legendre coefficients of the density on it, or None.
        atoms: The pair (y, mass) of each atom.
        bands: The intervals of the density's support, in y.
        logarithmic: Whether y is ln t.
        expected_mass: The total mass before the normalization, if it is known.

    Raises:
        NotResolved: If the total mass differs from `expected_mass`.
    """
    points, masses = np.reshape(atoms, (-1, 2)).T
    total_mass = masses.sum()
    panel_arrays = []
    if continuous:
        mesh, coefficients = continuous
        kind, low, high = mesh.kind, mesh.low, mesh.high
        total_mass += 2 * coefficients[:, 0].sum()
        is_valid = (high > low) & (coefficients[:, 0] > 0)
        if not is_valid.all():  # a panel of zero width becomes an atom
            points = np.concatenate([points, low[~is_valid]])
            masses = np.concatenate([masses, 2 * coefficients[~is_valid, 0]])
            kind, low, high = kind[is_valid], low[is_valid], high[is_valid]
            coefficients = coefficients[is_valid]
        panel_arrays.append(
            build_density_panels(kind, low, high, coefficients / total_mass, logarithmic)
        )
    if expected_mass is not None and not abs(total_mass - expected_mass) < _MAX_MASS_DEFECT:
        raise NotResolved(
            f"the density and the atoms integrate to {total_mass:.9g}, expected {expected_mass:.9g}"
        )
    if (masses > 0).any():
        points, masses = merge_atoms(points, masses)
        panel_arrays.insert(0, build_atom_panels(points, masses / total_mass, logarithmic))
    if len(panel_arrays) == 1:
        return Table(panel_arrays[0], tuple(bands), logarithmic)
    panels = concatenate_panels(panel_arrays)
    return Table(panels.take(np.argsort(panels["high"], kind="stable")), tuple(bands), logarithmic)


def merge_atoms(points: FloatArray, masses: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the distinct `points` with positive `masses`, ascending, and the total of each."""
    distinct_points, inverse = np.unique(points[masses > 0], return_inverse=True)
    return distinct_points, np.bincount(inverse, masses[masses > 0])


class SupportsDensity(Protocol):
    """The members of `Law` that `tabulate_density` uses."""

    mass_error: float
    location_error: float

    @property
    def atoms(self) -> dict[float, float]: ...
    @property
    def bands(self) -> list[tuple[float, float]]: ...
    def pdf(self, x: Any) -> Any: ...
    def cdf(self, x: Any) -> Any: ...
    def ppf(self, q: Any) -> Any: ...
    def compute_continuous_sf(self, x: FloatArray) -> FloatArray: ...


def tabulate_density(law: SupportsDensity, scale: float, logarithmic: bool) -> Table:
    """Return the table of y = `scale` * x, where x has `law` and is conditioned to be finite.

    The table is fitted to the law's density. If `logarithmic`, the table treats y as ln t.
    """
    atoms = np.reshape([(x, mass) for x, mass in law.atoms.items() if x > -math.inf], (-1, 2))
    segments = _create_segments(law, scale, logarithmic)
    continuous = build_mesh(
        segments, [lambda x: np.nan_to_num(law.pdf(x), posinf=0.0)], logarithmic
    )
    finite_mass = 1 - law.atoms.get(-math.inf, 0.0)
    table = build_table(continuous, atoms * [scale, 1.0], [], logarithmic, finite_mass)
    return replace(table, bands=_split_bands(scale * np.reshape(law.bands, (-1, 2)), table.panels))


def _create_segments(
    law: SupportsDensity, scale: float, logarithmic: bool
) -> list[MonotoneSegment]:
    """Return segments that cover the bands of `law`: one at each edge, and one between them.

    The segments map x to y = `scale` * x, which is ln t if `logarithmic`.
    """
    if logarithmic:
        resolution = 0.0
    else:  # ends the refinement toward a singularity at 0
        resolution = 1e-40 * min(abs(float(np.nan_to_num(law.ppf(0.999)))), 1e20)

    def create_segment(
        to_x: ArrayFunction, abs_dx_du: ArrayFunction, breakpoints: FloatArray, is_edge: bool
    ) -> MonotoneSegment:
        def compute_mass_above(u: FloatArray) -> FloatArray:
            x = to_x(u)
            # An edge, at u = 0, is known only to rounding, so evaluate just outside the band.
            magnitude = np.abs(x) + (1.0 if logarithmic else 0.0)
            outward_step = np.sign(x - to_x(u + 1)) * 1e-13 * magnitude
            return law.compute_continuous_sf(np.where(is_edge & (u == 0), x + outward_step, x))

        return MonotoneSegment(
            to_y=lambda u: scale * to_x(u),
            to_x=to_x,
            abs_dx_du=abs_dx_du,
            breakpoints=breakpoints,
            is_extremum=(is_edge, False),
            y_error=lambda u: scale * (law.location_error + resolution),
            mass_between=lambda low, high: np.abs(
                compute_mass_above(high) - compute_mass_above(low)
            ),
            relative_tolerance=1e-11 + 100 * law.mass_error,
            absolute_tolerance=1e-25 + law.mass_error,
        )

    def create_edge_segment(edge: float, end: float) -> MonotoneSegment:
        return create_segment(
            to_x=lambda u: edge + (end - edge) * u * u,
            abs_dx_du=lambda u: 2 * abs(end - edge) * u,
            breakpoints=np.arange(2.0),
            is_edge=True,
        )

    segments = []
    for low, high in law.bands:
        breakpoints = _choose_breakpoints(law, low, high)
        if breakpoints[0] == low:
            segments.append(create_edge_segment(low, breakpoints[1]))
        if breakpoints[-1] == high:
            segments.append(create_edge_segment(high, breakpoints[-2]))
        interior = breakpoints[(breakpoints > low) & (breakpoints < high)]
        if len(interior) > 1:
            segments.append(create_segment(lambda u: u, np.ones_like, interior, is_edge=False))
    return segments


def _choose_breakpoints(law: SupportsDensity, low: float, high: float) -> FloatArray:
    """Return breakpoints for the band of `law` from `low` to `high`.

    They lie at doubling distances from the band's median. On each side they end at the edge of the
    band, or where the tail becomes negligible.
    """
    cdf_low, cdf_high = law.cdf([low, high])
    cdf_high -= law.atoms.get(high, 0.0)
    left, center, right = law.ppf(cdf_low + (cdf_high - cdf_low) * np.array([0.2, 0.5, 0.8]))
    step = max(right - left, 1e-9 * min(high - low, 1.0)) / 2
    if not low < center < high:
        is_bounded = high - low < math.inf
        center = (low + high) / 2 if is_bounded else min(max(center, low + step), high - step)
    sides = []
    for edge, direction in ((low, -1.0), (high, 1.0)):
        distances = step * 2.0 ** np.arange(120)
        distances = distances[distances < 0.7 * abs(edge - center)]
        with np.errstate(all="ignore"):
            tail_masses = law.pdf(center + direction * distances) * distances
            significant = np.flatnonzero(tail_masses > _MIN_TAIL_MASS)
        point_count = significant[-1] + 2 if len(significant) else 1
        points = center + direction * distances[:point_count]
        reaches_edge = point_count >= len(distances) and math.isfinite(edge)
        sides.append(np.r_[points, edge] if reaches_edge else points)
    return np.r_[sides[0][::-1], center, sides[1]]


def _split_bands(bands: FloatArray, panels: np.ndarray) -> tuple[tuple[float, float], ...]:
    """Return `bands` split at the gaps between `panels`, where the density vanishes."""
    intervals = np.sort(panels[panels["kind"] != ATOMS][["low", "high"]], order="low")
    gaps = np.c_[intervals["high"][:-1], intervals["low"][1:]]
    gaps = gaps[np.diff(gaps)[:, 0] > 1e-9 * np.abs(gaps).max(axis=1)]
    split_bands: list[tuple[float, float]] = []
    for low, high in bands:
        edges = np.r_[low, gaps[(gaps[:, 0] > low) & (gaps[:, 1] < high)].ravel(), high].tolist()
        split_bands += zip(edges[::2], edges[1::2], strict=True)
    return tuple(split_bands)
