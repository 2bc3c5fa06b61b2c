"""Expansions of the logarithmic Cauchy kernel k = t / (w - t) that replace quadrature.

For t much smaller than |w|, k is a power series in t / w, and for t much larger it is one in w / t.
As in a multipole method, each panel stores the moments of all panels up to it and of all panels
from it on, so a binary search and two series replace the sum over all distant panels.

In the interior of a wide panel, k is a smoothed step function of y = ln t. Its integral against a
polynomial is again a polynomial, by the Sommerfeld expansion.
"""

import math

import numpy as np
from scipy.special import zeta

from isometry.laws.complex_math import compute_exp_and_expm1
from isometry.laws.jit import compile_entry_point, compile_kernel, to_runtime_int
from isometry.laws.panels import (
    ABOVE,
    BELOW,
    COEFFICIENT_COUNT,
    DENSITY,
    MAX_NARROW_WIDTH,
    MOMENT_COUNT,
    Record,
)
from isometry.laws.quadrature import NODE_COUNT

# E k, its complement E (1 + k), and the derivative of either in omega = log w. The complement is
# summed separately because E k is close to -1 for a pole far below the support.
type KernelIntegrals = tuple[complex, complex, complex]

# In ln t: from this distance on, the truncation error of the series is below exp(-37) = 1e-16.
_MIN_FAR_DISTANCE = 37.0 / (MOMENT_COUNT - 1)
# The Taylor coefficients of pi d / sin(pi d) in d^2. With d = d/dy, it maps a step to 1 + k.
_SOMMERFELD_COEFFICIENTS = np.array(
    [(2 - 4.0 ** (1 - j)) * zeta(2.0 * j) for j in range(COEFFICIENT_COUNT // 2 + 1)]
)


@compile_kernel
def _compute_panel_moments(panel: Record, side: int) -> None:
    """Store the moments of `panel` alone for one `side`.

    They are E (t / t_high)^n for BELOW, and E (t_low / t)^n for ABOVE.
    """
    moments = panel["moments"]
    width = panel["high"] - panel["low"]
    for n in range(MOMENT_COUNT):
        moments[side, n] = 0.0
    if width <= MAX_NARROW_WIDTH:
        low_over_high = math.exp(-width)
        for i in range(NODE_COUNT):
            t_over_low = 1.0 + panel["t_offsets"][i]
            ratio = t_over_low * low_over_high if side == BELOW else 1.0 / t_over_low
            term = panel["weights"][DENSITY, i]
            for n in range(MOMENT_COUNT):
                moments[side, n] += term
                term *= ratio
        return
    moments[side, 0] = panel["mass"]
    direction = 1.0 if side == BELOW else -1.0
    for n in range(1, MOMENT_COUNT):  # integration by parts gives a recurrence over the powers X^k
        decay_length = 2.0 / (n * width)
        boundary_term = math.exp(-n * width)
        sign = 1.0
        integral = 0.0
        for k in range(NODE_COUNT):
            integral = (1.0 - boundary_term - k * integral) * decay_length
            moments[side, n] += panel["coefficients"][DENSITY, k] * sign * integral
            boundary_term = -boundary_term
            sign *= direction


@compile_kernel
def _merge_moments(
    panel: Record, neighbor: Record, side: int, panel_shift: float, neighbor_shift: float
) -> None:
    """Add the moments of `neighbor` to those of `panel`, for one `side`.

    Their origins first move outward in y, by `neighbor_shift` and `panel_shift` respectively.
    """
    panel_ratio, neighbor_ratio = math.exp(-panel_shift), math.exp(-neighbor_shift)
    panel_power = neighbor_power = 1.0
    for n in range(MOMENT_COUNT):
        panel["moments"][side, n] = (
            panel_power * panel["moments"][side, n] + neighbor_power * neighbor["moments"][side, n]
        )
        # Tiny powers are flushed to zero, because subnormal numbers are slow.
        panel_power = panel_power * panel_ratio if panel_power > 1e-150 else 0.0
        neighbor_power = neighbor_power * neighbor_ratio if neighbor_power > 1e-150 else 0.0


@compile_entry_point
def accumulate_moments(panels: np.ndarray) -> None:
    """Store the far-field moments in the `panels` of one table, which ascend by their high ends."""
    below, above = to_runtime_int(BELOW), to_runtime_int(ABOVE)
    for index in range(len(panels)):
        panel = panels[index]
        panel["prefix_high"] = panel["high"]
        _compute_panel_moments(panel, below)
        if index:
            previous = panels[index - 1]
            _merge_moments(panel, previous, below, 0.0, panel["high"] - previous["high"])
    for index in range(len(panels) - 1, -1, -1):
        panel = panels[index]
        panel["suffix_low"] = panel["low"]
        _compute_panel_moments(panel, above)
        if index + 1 < len(panels):
            following = panels[index + 1]
            panel["suffix_low"] = origin = min(panel["low"], following["suffix_low"])
            _merge_moments(
                panel, following, above, panel["low"] - origin, following["suffix_low"] - origin
            )


@compile_kernel
def find_near_panels(panels: np.ndarray, y: float) -> tuple[int, int]:
    """Return the start and stop indices of the `panels` too close to `y` for an expansion."""
    start, stop = 0, len(panels)
    while start < stop:
        middle = (start + stop) // 2
        if y - panels[middle]["prefix_high"] > _MIN_FAR_DISTANCE:
            start = middle + 1
        else:
            stop = middle
    while stop < len(panels) and not panels[stop]["suffix_low"] - y > _MIN_FAR_DISTANCE:
        stop += 1
    return start, stop


@compile_kernel
def evaluate_far_field(
    panel: Record, side: int, y: float, phase_minus_1: complex
) -> tuple[KernelIntegrals, float]:
    """Return the integrals over `panel` and all panels on its `side`, and their E arg(1 - r).

    The pole is w = exp(`y`) (1 + `phase_minus_1`). r is t / w for BELOW, and w / t for ABOVE.
    """
    if side == BELOW:
        ratio = compute_exp_and_expm1(panel["prefix_high"] - y, phase_minus_1.conjugate())[0]
    else:
        ratio = compute_exp_and_expm1(y - panel["suffix_low"], phase_minus_1)[0]
    total = derivative = 0j
    argument = 0.0
    power = ratio
    for n in range(1, MOMENT_COUNT):
        term = panel["moments"][side, n] * power
        total += term
        derivative -= n * term
        argument -= term.imag * (1.0 / n)
        if abs(power.real) + abs(power.imag) < 1e-17 * (abs(ratio.real) + abs(ratio.imag)):
            break
        power *= ratio
    mass = panel["moments"][side, 0]
    if side == BELOW:
        return (total, total + mass, derivative), argument
    return (-mass - total, -total, derivative), argument


@compile_kernel
def evaluate_sommerfeld_expansion(panel: Record, integrand: int, omega: complex) -> KernelIntegrals:
    """Return the kernel integrals of the `integrand` of a wide `panel`.

    The pole `omega` must be far from both ends of the panel.
    """
    scale = 2.0 / (panel["high"] - panel["low"])
    x = complex((omega.real - panel["low"]) * scale - 1.0, (omega.imag - math.pi) * scale)
    coefficients = panel["coefficients"]
    antiderivative = derivative = 0j
    antiderivative_at_low = 0.0
    for k in range(COEFFICIENT_COUNT, -1, -1):  # Horner's rule on the smoothed antiderivative
        smoothed_coefficient = 0.0
        factor = 1.0
        for degree in range(k, COEFFICIENT_COUNT + 1, 2):
            if degree:
                weight = _SOMMERFELD_COEFFICIENTS[(degree - k) // 2] * factor
                smoothed_coefficient += weight * coefficients[integrand, degree - 1] / degree
            factor = (
                factor * (degree + 1) * (degree + 2) * scale * scale if factor > 1e-100 else 0.0
            )
        derivative = derivative * x + antiderivative
        antiderivative = antiderivative * x + smoothed_coefficient
        coefficient = coefficients[integrand, k - 1] / k if k else 0.0
        antiderivative_at_low = coefficient - antiderivative_at_low
    complement = antiderivative - antiderivative_at_low
    return complement - panel["mass"], complement, derivative * scale
