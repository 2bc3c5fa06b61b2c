"""The panel: a record that holds one piece of a law in a form that compiled code can integrate.

A panel is either a group of atoms or a polynomial density on low <= y <= high. A density panel has
a local coordinate -1 <= X <= 1, and y is linear in X on most panels. At an edge of the support, a
density behaves like the square root of the distance from the edge, or like its reciprocal. An edge
panel therefore makes that distance proportional to s^2, with s = (1 + X) / 2, so that the mass per
unit X is smooth. The polynomial coefficients are in X on a linear panel, and in s on an edge panel.

In a *logarithmic* table y = ln t, where t is the value of the law. Otherwise y = t.
"""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial import legendre, polynomial

from isometry.array_types import FloatArray
from isometry.laws.quadrature import NODE_COUNT

COEFFICIENT_COUNT = NODE_COUNT + 2  # the CUMULATIVE integrand has a higher degree than the density
MOMENT_COUNT = 13  # the length of the far-field expansions; see far_field.py
MAX_NARROW_WIDTH = 4.0  # in ln t: the nodes of a wider panel do not resolve the Cauchy kernel

# The kinds of panel. The value of an edge kind is the sign of dy/dX.
LINEAR, EDGE_AT_LOW, EDGE_AT_HIGH, ATOMS = 0, 1, -1, 2
# The integrands. DENSITY is the mass per unit X, and CUMULATIVE is its integral times dy/dX.
DENSITY, CUMULATIVE = 0, 1
# The sides of the far-field moments: over this panel and all below it, or all above it.
BELOW, ABOVE = 0, 1

PANEL = np.dtype(
    [
        ("kind", "i8"),
        ("low", "f8"),
        ("high", "f8"),
        ("mass", "f8"),
        ("prefix_high", "f8"),  # the largest y up to this panel: the origin of the moments BELOW
        ("suffix_low", "f8"),  # the least y from this panel on: the origin of the moments ABOVE
        ("y_offsets", "f8", NODE_COUNT),  # y - low at the nodes
        ("t_offsets", "f8", NODE_COUNT),  # t / t_low - 1 if logarithmic, and otherwise y - low
        ("weights", "f8", (2, NODE_COUNT)),  # the quadrature weights times each integrand
        ("coefficients", "f8", (2, COEFFICIENT_COUNT)),  # the polynomial of each integrand
        ("moments", "f8", (2, MOMENT_COUNT)),  # for each side
    ]
)
type Record = np.void  # one element of a structured array, such as a PANEL

NODES, WEIGHTS = legendre.leggauss(NODE_COUNT)
UNIT_NODES = (1 + NODES) / 2  # on [0, 1]
# The matrix that maps values at the nodes to Legendre coefficients.
TO_LEGENDRE = legendre.legvander(NODES, NODE_COUNT - 1) * WEIGHTS[:, None]
TO_LEGENDRE *= np.arange(NODE_COUNT) + 0.5

# (y - low) / (high - low) at the nodes, indexed by the kind of panel.
_RELATIVE_OFFSETS = np.array([UNIT_NODES, UNIT_NODES**2, 1 - UNIT_NODES**2])
# NumPy copies raw bytes many times faster than structured records.
_PANEL_BYTES = np.dtype((np.void, PANEL.itemsize))


def _build_integrand_matrix(kind: int) -> FloatArray:
    """Return the matrix from Legendre coefficients to both integrands of a unit panel of `kind`.

    Its columns hold the weights and then the coefficients, for DENSITY and then for CUMULATIVE.
    """
    is_linear = kind == LINEAR
    slope, intercept = (1, 0) if is_linear else (2, -1)  # of X in the polynomial's variable
    density = np.eye(NODE_COUNT, COEFFICIENT_COUNT)
    density[1, :2] = intercept, slope
    for k in range(1, NODE_COUNT - 1):  # Bonnet's recurrence
        times_x = intercept * density[k] + slope * np.roll(density[k], 1)
        density[k + 1] = ((2 * k + 1) * times_x - k * density[k - 1]) / (k + 1)
    mass = polynomial.polyint(density, lbnd=-1 if is_linear else 0, axis=1)[:, :-1] * slope
    cumulative = mass / 2 if is_linear else kind * np.roll(mass, 1, axis=1)
    density_weights = legendre.legval(NODES, np.eye(NODE_COUNT)) * WEIGHTS
    mass_weights = legendre.legval(NODES, legendre.legint(np.eye(NODE_COUNT), lbnd=-1)) * WEIGHTS
    dy_dx = 0.5 if is_linear else kind * UNIT_NODES
    return np.hstack([density_weights, density, mass_weights * dy_dx, cumulative])


_TO_INTEGRANDS = np.hstack(
    [_build_integrand_matrix(kind) for kind in (LINEAR, EDGE_AT_LOW, EDGE_AT_HIGH)]
)


def build_density_panels(
    kind: FloatArray, low: FloatArray, high: FloatArray, coefficients: FloatArray, logarithmic: bool
) -> np.ndarray:
    """Return panels whose mass per unit X has the Legendre `coefficients`, one row per panel.

    Each panel has its own `kind` and spans y from `low` to `high`. If `logarithmic`, y is ln t.
    """
    panel_count = len(low)
    width = (high - low)[:, None]
    shape = (panel_count, 3, 2, NODE_COUNT + COEFFICIENT_COUNT)  # panel, kind, integrand, entry
    integrands = (coefficients @ _TO_INTEGRANDS).reshape(shape)[np.arange(panel_count), kind]
    integrands[:, CUMULATIVE] *= width
    y_offsets = width * _RELATIVE_OFFSETS[kind]

    panels = np.empty(panel_count, PANEL)
    panels["kind"] = kind
    panels["low"], panels["high"] = low, high
    panels["mass"] = 2 * coefficients[:, 0]
    panels["y_offsets"] = y_offsets
    # The clip avoids an overflow on wide panels, which are subdivided and whose nodes are unused.
    panels["t_offsets"] = np.expm1(np.minimum(y_offsets, 100.0)) if logarithmic else y_offsets
    panels["weights"] = integrands[..., :NODE_COUNT]
    panels["coefficients"] = integrands[..., NODE_COUNT:]
    return panels


def build_atom_panels(points: FloatArray, masses: FloatArray, logarithmic: bool) -> np.ndarray:
    """Return panels whose nodes are the atoms with `masses` at the ascending `points`.

    Up to NODE_COUNT atoms get a panel each. More are packed together, so that sums over a sample
    vectorize. If `logarithmic`, the atoms in one panel are less than 1 apart in y.
    """
    index = np.arange(len(points))
    should_pack = len(points) > NODE_COUNT
    group = np.floor(points) if logarithmic else np.zeros(len(points))
    starts_group = np.r_[True, np.diff(group) != 0] | (not should_pack)
    column = (index - np.maximum.accumulate(np.where(starts_group, index, 0))) % NODE_COUNT
    row = np.cumsum(column == 0) - 1

    panels = np.zeros(row[-1] + 1, PANEL)
    panels["kind"] = ATOMS
    panels["low"] = points[column == 0]
    panels["high"][row] = points
    panels["y_offsets"][row, column] = points - panels["low"][row]
    panels["t_offsets"] = np.expm1(panels["y_offsets"]) if logarithmic else panels["y_offsets"]
    panels["weights"][row, DENSITY, column] = masses
    panels["mass"] = panels["weights"][:, DENSITY].sum(axis=1)
    return panels


def concatenate_panels(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return the concatenation of `arrays` of panels, of which there may be none."""
    views = [panels.view(_PANEL_BYTES) for panels in arrays]
    return np.concatenate([np.empty(0, _PANEL_BYTES), *views]).view(PANEL)
