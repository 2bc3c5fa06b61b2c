"""Newton's method for the subordination equations, restricted to their physical solution.

For Im z > 0 the equations have exactly one solution with -pi <= Im v <= 0 and 0 <= Im omega <= pi.
These strips are twice as wide inside a residual branch, and are half-planes for a free sum. Every
iterate is reflected into its strip, so an iteration that converges has found that solution. On the
real axis outside the support a second, spurious real root exists, which the sign of dm / dz
identifies. equations.py defines the notation.
"""

import math

import numpy as np

from isometry.free.equations import (
    MAX_GAP_SENSITIVITY,
    Equations,
    compute_block_transforms,
    compute_newton_step,
    get_half_plane_sign,
)
from isometry.laws.complex_math import compute_phase_minus_1, l1_norm, reciprocal
from isometry.laws.jit import compile_inline, compile_kernel
from isometry.laws.panels import Record

_STEP_TOLERANCE = 1e-7  # on the last relative step: the remaining error is about its square
_MAX_ITERATIONS = 22  # a shorter continuation step is cheaper than more iterations
_MAX_REFINEMENTS = 6  # iterations after convergence, for the relative accuracy of a tiny density
_MAX_CONTRACTION_RATIO = 0.9  # of consecutive steps: a larger ratio means stagnation
_MAX_STRIP_VIOLATION = 1.5  # in radians: an iterate farther outside is on another Riemann sheet
_MAX_ABS_V = 345.0  # exp(2 v) must not overflow
_REAL_AXIS_TOLERANCE = 1e-9  # in radians: a branch's z this close to the real axis is on it
_SECTOR_TOLERANCE = 1e-5  # in radians: how far rounding may move a point out of its sector


@compile_kernel
def _reflect_into_strip(
    unknown: Record, is_tabulated: bool, is_in_branch: bool, logarithmic: bool
) -> float:
    """Reflect `unknown` into its strip. Return how far outside it was, or NaN if it diverged.

    Im omega, the unknown if `is_tabulated`, is nonnegative, and Im v is nonpositive. If
    `logarithmic`, the strip has the width pi, or 2 pi if `is_in_branch`. Otherwise it is a
    half-plane.
    """
    imag, half_turns = unknown["value"].imag, unknown["half_turns"]
    strip_width = 2.0 if is_in_branch else 1.0  # in units of pi
    violation = 0.0
    if is_tabulated:
        if imag < 0.0:
            violation = -imag
            imag = -imag
        elif logarithmic and imag > strip_width * math.pi:
            violation = imag - strip_width * math.pi
            imag = 2.0 * strip_width * math.pi - imag
    else:
        if logarithmic and abs(imag) > 0.5 * math.pi:  # measure from the nearest multiple of pi
            change = min(max(half_turns - np.rint(imag / math.pi), 0.0), strip_width) - half_turns
            imag += change * math.pi
            half_turns += change
        if (half_turns == 0.0 and imag > 0.0) or (half_turns == strip_width and imag < 0.0):
            violation = abs(imag)
            imag = -imag
    unknown["value"] = complex(unknown["value"].real, imag)
    unknown["half_turns"] = half_turns
    is_representable = is_tabulated or abs(unknown["value"].real) < _MAX_ABS_V
    if logarithmic and not (violation < _MAX_STRIP_VIOLATION and is_representable):
        return math.nan
    return violation


@compile_kernel
def apply_step(equations: Equations, state: np.ndarray) -> float:
    """Add the stored `step` field to each unknown in the `state` of `equations`.

    Return the largest step relative to its unknown's length scale, or inf if an unknown diverged.
    """
    nodes, logarithmic = equations.nodes, equations.logarithmic
    max_relative_step = 0.0
    for i in range(len(nodes)):
        unknown = state[i]
        unknown["value"] += unknown["step"]
        is_tabulated = nodes[i]["is_tabulated"] == 1
        is_in_branch = nodes[i]["parent"] > 0 if is_tabulated else i > 0
        violation = _reflect_into_strip(unknown, is_tabulated, is_in_branch, logarithmic)
        relative_step = l1_norm(unknown["step"]) / unknown["length_scale"]
        if logarithmic:
            relative_step += 0.01 * violation
        if not relative_step < 1e100:  # also true for NaN
            return math.inf
        max_relative_step = max(max_relative_step, relative_step)
    return max_relative_step


@compile_kernel
def is_deep_in_gap(product: Record) -> bool:
    """Return whether `product` is so deep in a gap that m is constant to rounding.

    It is then constant from the start contour to the real axis, and its derivative is unreliable.
    """
    return l1_norm(product["dzeta_dv"]) > 0.1 * MAX_GAP_SENSITIVITY


@compile_kernel
def is_real_solution(root: Record) -> bool:
    """Return whether |Im v| of `root` is below 1e-30 times its length scale."""
    return abs(root["value"].imag) < 1e-30 * root["length_scale"]


@compile_kernel
def _is_spurious_root(product: Record, imag_zeta: float, logarithmic: bool) -> bool:
    """Return whether `product` is on the spurious real root, along which m increases with z.

    `imag_zeta` is Im zeta at the solved point, and zeta is ln z if `logarithmic`.
    """
    if abs(product["value"].imag) > 1e-6 * product["length_scale"] or is_deep_in_gap(product):
        return False
    is_conjugated = logarithmic and imag_zeta > math.pi
    imag_offset = math.tau - imag_zeta if is_conjugated else imag_zeta
    if logarithmic and imag_offset > 1.0:
        return False
    dm_dzeta = product["dm_dv"] * reciprocal(product["dzeta_dv"])
    imag_m = (product["m"] + product["dm_dv"] * product["step"]).imag
    scaled_density = imag_m if is_conjugated else -imag_m
    # m may also increase on the physical root, but only where there is enough density.
    min_ratio_on_axis = 1e-3 if logarithmic else math.inf
    min_ratio = 0.5 * imag_offset if imag_offset > 0.0 else min_ratio_on_axis
    return dm_dzeta.real > abs(dm_dzeta.imag) and scaled_density < min_ratio * dm_dzeta.real


@compile_kernel
def _is_physical_branch(
    node: Record, branch: Record, product: Record, parent_rank: float, logarithmic: bool
) -> bool:
    """Return whether the state `branch` of a residual block is on the physical solution.

    It must not be a spurious root, and the subordination points of the branch and of the block must
    lie in their sectors. `node` is the block's NODE record, and `product` is the state of its
    parent, whose rank is `parent_rank`. `logarithmic` is as in `Equations`.
    """
    angle = branch["zeta"].imag
    is_off_axis = _REAL_AXIS_TOLERANCE < angle < math.tau - _REAL_AXIS_TOLERANCE
    is_spurious = _is_spurious_root(branch, angle if is_off_axis else 0.0, logarithmic)
    if is_spurious and abs(angle - math.pi) > 2.0:
        return False
    _, one_plus_u, one_plus_m = compute_block_transforms(node, branch, product, parent_rank)
    point = one_plus_u * (1.0 + compute_phase_minus_1(0.5 * angle)) * reciprocal(one_plus_m)
    margin = min(point.imag, point.real * get_half_plane_sign(product))
    is_in_quadrant = margin > -_SECTOR_TOLERANCE * l1_norm(point)
    return is_in_quadrant and -_SECTOR_TOLERANCE < angle < math.tau + _SECTOR_TOLERANCE


@compile_inline
def _has_small_backward_error(root: Record, target: complex, logarithmic: bool) -> bool:
    """Return whether `root` solves the equations at a zeta within rounding of `target`.

    If `logarithmic`, zeta is ln z, and the tolerance has an absolute term as well.
    """
    backward_error = l1_norm(root["step"] * root["dzeta_dv"])
    magnitude = l1_norm(root["magnitude"])
    scale = min(l1_norm(target) + 2 * magnitude, 1e7) + 1.0 if logarithmic else 10 * magnitude
    return backward_error < 1e-15 * scale


@compile_kernel
def run_newton(equations: Equations, state: np.ndarray, target: complex) -> bool:
    """Solve `equations` at zeta = `target` by Newton's method, updating `state` in place.

    Return whether the iteration converged to the physical solution.
    """
    nodes, logarithmic = equations.nodes, equations.logarithmic
    root = state[0]
    previous_step = math.inf
    refinement_count = 0
    for iteration in range(_MAX_ITERATIONS):
        compute_newton_step(equations, state, target)
        step = apply_step(equations, state)
        if step < _STEP_TOLERANCE:
            # In a tail, Im v gives the density but is far below the tolerance.
            has_accurate_density = abs(root["step"].imag) <= 1e-4 * abs(root["value"].imag)
            refinement_count += 1
            if (
                has_accurate_density
                or refinement_count > _MAX_REFINEMENTS
                or is_real_solution(root)
            ):
                break
            continue
        if step == math.inf:
            return False
        is_last = iteration >= _MAX_ITERATIONS - _MAX_REFINEMENTS - 1
        has_stagnated = iteration > 2 and step > _MAX_CONTRACTION_RATIO * previous_step
        if is_last or has_stagnated:
            # Near an edge of the support, rounding causes stagnation at an acceptable solution.
            if step < 1e-2 and _has_small_backward_error(root, target, logarithmic):
                break
            return False
        previous_step = step
    for i in range(1, len(nodes)):
        if not nodes[i]["is_tabulated"]:
            parent = nodes[i]["parent"]
            parent_rank = nodes[parent]["rank"]
            if not _is_physical_branch(nodes[i], state[i], state[parent], parent_rank, logarithmic):
                return False
    root["solved_zeta"] = target
    return not _is_spurious_root(root, target.imag, logarithmic)
