"""The compiled entry point of the solver: transforms, tail masses and quantiles at many targets.

continuation.py finds the solution at each point. This module derives the results from it, and
finds quantiles by a safeguarded Halley iteration. equations.py defines the notation.
"""

import math

import numpy as np

from isometry.free.continuation import (
    CURRENT,
    MIN_EMPTY_TAIL_V,
    ContinuationPath,
    continue_to_target,
    initialize_path,
)
from isometry.free.equations import Equations
from isometry.free.newton import is_deep_in_gap, is_real_solution
from isometry.free.potential import compute_mass_above
from isometry.laws.complex_math import l1_norm
from isometry.laws.jit import compile_entry_point, compile_inline, compile_kernel, to_runtime_int
from isometry.laws.panels import Record

# The tasks: m at a complex point; m and the mass above a real point; the point with a given mass
# above it.
TRANSFORM, SURVIVAL, QUANTILE = range(3)

RESULT = np.dtype(
    [
        ("m", "c16"),
        ("rank_plus_m", "c16"),
        ("mass_above", "f8"),  # not set for TRANSFORM
        ("zeta", "f8"),  # the real part of the point
        ("is_in_band", "i8"),
        ("imag_offset", "f8"),  # how far above the point the descent stopped
    ]
)

_MAX_TABLE_MASS_ERROR = 1e-7  # the error of a mass that thousands of tables can accumulate
_MAX_QUANTILE_ITERATIONS = 600  # enough to expand to the largest float and bisect back to rounding
_BRACKET_GROWTH = 4.0  # of the step limit, until the quantile is bracketed


@compile_kernel
def _is_in_band(equations: Equations, state: np.ndarray, imag_offset: float) -> bool:
    """Return whether the real point at which `state` solves `equations` lies in a band.

    It does if m is complex or increasing, or if a subordination point lies in a band of its own
    law. `imag_offset` is the distance of the solution from the real axis.
    """
    nodes, bands = equations.nodes, equations.bands
    root = state[0]
    v_error = (2e-15 * l1_norm(root["magnitude"]) + 2.0 * imag_offset) * l1_norm(root["tangent"])
    tolerance = 1e-8 * root["length_scale"] + min(v_error, 1e-3 * root["length_scale"])
    if abs(root["value"].imag) > tolerance or (root["dm_dv"] * root["tangent"]).real > 1e-90:
        return True
    for i in range(1, len(nodes)):
        omega = state[i]["value"]
        axis_distance, length_scale = omega.imag, state[i]["length_scale"]
        if equations.logarithmic:
            axis_distance = min(axis_distance, abs(math.tau - omega.imag))
            length_scale = min(length_scale, 1.0)
        if axis_distance < 1e-3 * length_scale:
            for band in range(nodes[i]["band_start"], nodes[i]["band_stop"]):
                if bands[band, 0] < omega.real < bands[band, 1]:
                    return True
    return False


@compile_inline
def _compute_corrected_mass(equations: Equations, state: np.ndarray, result: Record) -> float:
    """Return the mass above the real point of `result`, corrected for its imaginary offset.

    `state` solves `equations` at that offset from the point. Outside the support, a mass within the
    error of 0 or of the rank is rounded to that value.
    """
    root, root_node = state[0], equations.nodes[0]
    mass = compute_mass_above(equations, state)
    correction = result["imag_offset"] * result["m"].real  # m is the derivative of the potential
    if abs(correction) < 1e-4 or (equations.logarithmic and is_deep_in_gap(root)):
        mass -= correction / math.pi
    limit = root_node["rank"] if mass > 0.5 * root_node["rank"] else 0.0
    if not result["is_in_band"] and abs(mass - limit) < root_node["mass_tolerance"]:
        return limit
    # v also diverges at one point of a gap, but the mass there is far from both limits.
    is_in_empty_tail = equations.logarithmic and abs(root["value"].real) > MIN_EMPTY_TAIL_V
    return limit if is_in_empty_tail and abs(mass - limit) < _MAX_TABLE_MASS_ERROR else mass


@compile_kernel
def _evaluate_point(path: ContinuationPath, task: int, target: complex, result: Record) -> bool:
    """Continue `path` to zeta = `target`, and store the `result` of `task` there.

    Return whether the continuation succeeded.
    """
    equations = path.equations
    if not continue_to_target(path, target):
        return False
    state = path.states[path.slot_rows[CURRENT]]
    root = state[0]
    solved_zeta = root["solved_zeta"]

    # The last step omits a residual that may be rounding error. If small, it is the best estimate.
    full_step = (solved_zeta - root["zeta"]) * root["tangent"]
    is_small = equations.logarithmic and l1_norm(full_step) < 1e-3 * abs(root["value"].imag)
    delta_m = root["dm_dv"] * (full_step if is_small else root["step"])
    m, rank_plus_m = root["m"] + delta_m, root["rank_plus_m"] + delta_m

    imag_offset = solved_zeta.imag - target.imag
    is_in_band = _is_in_band(equations, state, imag_offset)
    # A sum's solution is real inside a band only in a tail, beyond the end of its tables.
    has_density = is_in_band and (equations.logarithmic or not is_real_solution(root))
    scaled_density = 0.0  # -Im m
    if target.real > solved_zeta.real:  # in the empty upper tail
        m = 0j
    elif target.real < solved_zeta.real:  # in the empty lower tail
        rank_plus_m = 0j
    elif has_density or target.imag > 0.0:
        # The last step may cross the axis where a table's density is below its rounding error.
        scaled_density = max(-m.imag, 0.0)

    result["m"] = complex(m.real, -scaled_density)
    result["rank_plus_m"] = complex(rank_plus_m.real, -scaled_density)
    result["zeta"] = target.real
    result["is_in_band"] = is_in_band
    result["imag_offset"] = imag_offset
    if task != TRANSFORM:
        result["mass_above"] = _compute_corrected_mass(equations, state, result)
    return True


@compile_inline
def _find_quantile(path: ContinuationPath, mass_above: float, x: float, result: Record) -> bool:
    """Store in `result` the least zeta with at most `mass_above` above it, starting from `x`.

    Each iterate is solved by continuing `path`. Halley's method is safeguarded by a bracket, which
    is first expanded and then bisected where the method is slow. Return whether it converged.
    """
    width = path.width
    low, high = -math.inf, math.inf
    max_step = width
    previous_step = math.inf
    for iteration in range(_MAX_QUANTILE_ITERATIONS):
        if not _evaluate_point(path, to_runtime_int(SURVIVAL), complex(x, 0.0), result):
            return False
        residual = result["mass_above"] - mass_above
        density = -result["m"].imag / math.pi
        if residual > (0.0 if result["is_in_band"] else 1e-14):
            low = x
        else:
            high = x
        step = math.inf if low == x else -math.inf
        if density > 0.0:
            root = path.states[path.slot_rows[CURRENT]][0]
            step = residual / density
            curvature = -0.5 * step * (root["dm_dv"] * root["tangent"]).imag / (math.pi * density)
            step /= 1.0 + max(-0.5, min(curvature, 1.0))
            is_linear = abs(curvature) < 1e-5 and abs(step) < 1e-4 * (width + abs(x))
            if abs(residual) < 1e-7 and is_linear:
                result["zeta"] = x + step
                return True
        if high - low <= 4e-16 * (abs(x) + width):
            result["zeta"] = high
            return True
        if high - low == math.inf:
            min_step = 1e-16 * 4.0**iteration * (abs(x) + width)  # escapes a peak of the density
            step = math.copysign(min(max(abs(step), min_step), max_step), step)
            if abs(step) == max_step:
                max_step *= _BRACKET_GROWTH
            if max_step > 1e100:
                return True
        elif not (low < x + step < high and abs(step) < 0.5 * previous_step):
            step = 0.5 * (low + high) - x
        x += step
        previous_step = abs(step)
    return False


@compile_entry_point
def solve_targets(
    nodes: np.ndarray,
    terms: np.ndarray,
    panels: np.ndarray,
    bands: np.ndarray,
    logarithmic: bool,
    width: float,
    states: np.ndarray,
    slot_rows: np.ndarray,
    scratch: np.ndarray,
    task: int,
    targets: np.ndarray,
    result_indices: np.ndarray,
    results: np.ndarray,
) -> int:
    """Solve `task` at each of `targets` in order, and return how many were solved before a failure.

    `nodes`, `terms`, `panels`, `bands`, `logarithmic` and `scratch` provide the fields of
    `Equations`, and `width`, `states` and `slot_rows` those of `ContinuationPath`. A target is a
    complex zeta, or for QUANTILE the mass above the quantile. The result for `targets[i]` is stored
    in `results[result_indices[i]]`.
    """
    equations = Equations(nodes, terms, panels, bands, scratch[0], logarithmic)
    path = ContinuationPath(equations, states, slot_rows, width)
    if not initialize_path(path):
        return 0
    previous_quantile = 0.0
    for i in range(len(targets)):
        result = results[result_indices[i]]
        if task == QUANTILE:
            if not _find_quantile(path, targets[i].real, previous_quantile, result):
                return i
            previous_quantile = result["zeta"]
        elif not _evaluate_point(path, task, targets[i], result):
            return i
    return len(targets)
