"""Predictor-corrector continuation of the physical solution to any point zeta.

A point is first tried in one step from the previous solution: a cubic Hermite extrapolation
predicts the unknowns, and Newton's method corrects them. That step fails across an edge of the
support, which is a branch point. The solution is then continued along the *start contour*, a
horizontal line that is clear of the support: the negative real axis of z for a product, and a line
high above the support for a sum. From there a vertical *descent* reaches the point, since no
singularity lies between the contour and the real axis.

docs/solver.md has the derivation, and equations.py the notation.
"""

import math
from typing import NamedTuple

import numpy as np

from isometry.free.equations import Equations, compute_newton_step
from isometry.free.newton import apply_step, is_deep_in_gap, run_newton
from isometry.laws.complex_math import l1_norm, reciprocal
from isometry.laws.jit import compile_inline, compile_kernel, to_runtime_int

# The slots of the stored solutions: at the last target, at the last point of the start contour,
# the trial of the step in progress, and at the first point of the start contour.
CURRENT, _CONTOUR, _TRIAL, _INITIAL = range(4)
SLOT_COUNT = 4

MIN_EMPTY_TAIL_V = 30.0  # beyond this |Re v|, a tail holds less than 1e-13 of the mass
_STEP_REDUCTION, _STEP_GROWTH = 0.25, 2.5  # of the step size, after a rejected or accepted step
_DESCENT_RATIO = 0.125  # of consecutive imaginary offsets in a descent
_MAX_CONTOUR_STEPS = 3000  # the start contour may span millions of units of ln z
_MAX_DESCENT_STEPS = 150  # a descent that needs more has run into a branch point


class ContinuationPath(NamedTuple):
    """The mutable state of a continuation.

    Attributes:
        equations: The equations that are solved.
        states: STATE records, with one row per stored solution and one column per node.
        slot_rows: The row of `states` for each slot. Swapping two rows' indices avoids a copy.
        width: The scale of the law, in zeta.
    """

    equations: Equations
    states: np.ndarray
    slot_rows: np.ndarray
    width: float


@compile_inline
def initialize_path(path: ContinuationPath) -> bool:
    """Solve `path` at its start contour's first point. Return whether Newton's method converged."""
    equations = path.equations
    nodes, logarithmic = equations.nodes, equations.logarithmic
    state = path.states[path.slot_rows[_CONTOUR]]
    for i in range(len(nodes)):
        state[i]["value"] = nodes[i]["initial_value"]
        state[i]["half_turns"] = 1.0 if logarithmic and not nodes[i]["is_tabulated"] else 0.0
    # First solve for the other unknowns at the root's fixed v, since depth amplifies their errors.
    zeta = 0j
    for _ in range(2):
        compute_newton_step(equations, state, zeta)
        zeta = state[0]["zeta"]
        compute_newton_step(equations, state, zeta)
        apply_step(equations, state)
    if not run_newton(equations, state, complex(zeta.real, math.pi) if logarithmic else zeta):
        return False
    for i in range(len(nodes)):
        path.states[path.slot_rows[_INITIAL]][i] = state[i]
    path.states[path.slot_rows[CURRENT]][0]["value"] = math.nan  # no target is solved yet
    return True


@compile_kernel
def _try_step(path: ContinuationPath, source: int, destination: int, target: complex) -> bool:
    """Take one predictor-corrector step of `path`, from the slot `source` to zeta = `target`.

    Return whether the step was accepted. Only then is its result stored in the slot `destination`.
    """
    equations, slot_rows = path.equations, path.slot_rows
    state, trial = path.states[slot_rows[source]], path.states[slot_rows[_TRIAL]]
    delta = target - state[0]["solved_zeta"]
    should_use_cubic = l1_norm(delta) < 3.0 * state[0]["step_size"]
    for i in range(len(state)):
        old, new = state[i], trial[i]
        slope = old["tangent"]
        if should_use_cubic:
            correction = delta * (old["quadratic"] + delta * old["cubic"])
            if l1_norm(correction) < l1_norm(slope):
                slope += correction
        new["step"] = delta * slope
        new["value"], new["half_turns"] = old["value"], old["half_turns"]
        new["length_scale"] = 1.0
    if apply_step(equations, trial) == math.inf or not run_newton(equations, trial, target):
        return False
    is_product_contour = destination == _CONTOUR and equations.logarithmic
    if is_product_contour and trial[0]["value"].real > equations.nodes[0]["high"] + 5.0:
        return False  # it overshot the end of the tail

    # The cubic Hermite interpolant of both solutions is the predictor of the next step.
    trial[0]["step_size"] = l1_norm(delta) if l1_norm(delta) > 1e-100 else 0.0
    inverse_delta = reciprocal(delta)
    for i in range(len(state)):
        old, new = state[i], trial[i]
        secant = (
            new["value"] - old["value"] - 1j * math.pi * (new["half_turns"] - old["half_turns"])
        )
        secant *= inverse_delta
        new["quadratic"] = (2.0 * new["tangent"] + old["tangent"] - 3.0 * secant) * inverse_delta
        new["cubic"] = (
            (new["tangent"] + old["tangent"] - 2.0 * secant) * inverse_delta * inverse_delta
        )
    slot_rows[destination], slot_rows[_TRIAL] = slot_rows[_TRIAL], slot_rows[destination]
    return True


@compile_kernel
def _track_segment(path: ContinuationPath, source: int, destination: int, target: complex) -> bool:
    """Continue `path` from the slot `source` along a line to `target`, with adaptive steps.

    Return whether it succeeded. The last accepted solution is in the slot `destination`. On the
    start contour of a product, reaching an empty tail before `target` is a success too.
    """
    equations = path.equations
    root_node = equations.nodes[0]
    is_product_contour = equations.logarithmic and destination == _CONTOUR
    is_product_descent = equations.logarithmic and destination != _CONTOUR
    step_size = math.inf
    for _ in range(_MAX_DESCENT_STEPS if is_product_descent else _MAX_CONTOUR_STEPS):
        root = path.states[path.slot_rows[source]][0]
        zeta, real_v = root["solved_zeta"], root["value"].real
        remaining = target - zeta
        if is_product_contour and real_v * remaining.real < 0.0:  # moving out into a tail
            # Rounding, or the range of a branch's v, may end the tail before its nominal limit.
            has_stalled = abs(real_v) > MIN_EMPTY_TAIL_V and step_size < 1e-3 + 1e-15 * l1_norm(
                zeta
            )
            if has_stalled or not root_node["low"] < real_v < root_node["high"]:
                return True
        is_final_step = l1_norm(remaining) <= step_size
        next_zeta = target if is_final_step else zeta + remaining * (step_size / l1_norm(remaining))
        if not is_final_step and next_zeta == zeta:
            return False
        if not _try_step(path, source, destination, next_zeta):
            step_size = _STEP_REDUCTION * min(step_size, l1_norm(remaining))
        elif is_final_step:
            return True
        else:
            source = destination
            step_size *= _STEP_GROWTH
    return False


@compile_inline
def _get_min_imag_offset(path: ContinuationPath) -> float:
    """Return the distance from the real axis within which a stalled descent of `path` is accepted.

    An unknown diverges where G passes through 0, at a cusp, and at an edge of infinite density. At
    any other edge, only the rounding error of very many factors stalls a descent.
    """
    equations, width = path.equations, path.width
    state = path.states[path.slot_rows[CURRENT]]
    if not equations.logarithmic:
        scaled_g = width / l1_norm(state[0]["value"])
        if scaled_g < 1e-6:
            return width * 1e-4
        # At a cusp, G is the cube root of the offset.
        return width * (100 * scaled_g**3) if scaled_g < 1e-3 else 0.0
    for i in range(1, len(state)):
        node, value = equations.nodes[i], state[i]["value"]
        is_diverging = value.real < -14.0 or l1_norm(state[i]["m"]) > 1e3
        if not node["is_tabulated"] and is_diverging:
            return 1e-6 * width
        for band in range(node["band_start"], node["band_stop"]):
            low, high = equations.bands[band, 0], equations.bands[band, 1]
            if min(l1_norm(value - low), l1_norm(value - high)) < 1e-7:
                return 1e-7 * width
    return 1e-14 * l1_norm(state[0]["magnitude"])


@compile_inline
def continue_to_target(path: ContinuationPath, target: complex) -> bool:
    """Solve `path` at zeta = `target`, into the slot CURRENT. Return whether that succeeded.

    The solution's `solved_zeta` differs from `target` in two cases. In an empty tail it is the last
    point whose mass is representable, and at a singular point it is slightly above the real axis.
    """
    equations, width = path.equations, path.width
    current, contour = to_runtime_int(CURRENT), to_runtime_int(_CONTOUR)
    if _try_step(path, current, current, target):
        return True

    # Follow the start contour to the real part of the target.
    if equations.logarithmic:
        imag_offset = math.pi
    else:  # first raise the contour clear of the support
        imag_offset = max(width, abs(target.real), target.imag)
        zeta = path.states[path.slot_rows[_CONTOUR]][0]["solved_zeta"]
        raised_zeta = complex(zeta.real, max(imag_offset, zeta.imag))
        if not _track_segment(path, contour, contour, raised_zeta):
            return False
    contour_target = complex(target.real, imag_offset)
    # Rounding can prevent the return from a far tail. The contour then restarts at its first point.
    if not (
        _track_segment(path, contour, contour, contour_target)
        or _track_segment(path, to_runtime_int(_INITIAL), contour, contour_target)
    ):
        return False

    # Descend. At an edge or an atom the last step always fails, so stop within rounding of x.
    x = path.states[path.slot_rows[_CONTOUR]][0]["solved_zeta"].real
    rounding_error = 4e-16 * max(abs(x), 1.0 if equations.logarithmic else width)
    final_offset = min(rounding_error, 1e-6 * imag_offset)
    source = contour
    while not _try_step(path, source, current, complex(x, target.imag)):
        if imag_offset <= final_offset:
            return True
        imag_offset = max(_DESCENT_RATIO * imag_offset, target.imag)
        if not _track_segment(path, source, current, complex(x, imag_offset)):
            root = path.states[path.slot_rows[CURRENT]][0]
            if equations.logarithmic and root["solved_zeta"].real == x and is_deep_in_gap(root):
                return True
            has_descended = source == current
            return has_descended and imag_offset < max(
                1e4 * final_offset, _get_min_imag_offset(path)
            )
        if imag_offset == target.imag:
            return True
        source = current
    return True
