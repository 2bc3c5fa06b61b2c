"""Integrals of a table against the Cauchy kernel, accurate up to and on the support.

On a logarithmic table, with w = exp(omega) and t = exp(y), the kernel is k = t / (w - t). On other
tables it is k = 1 / (omega - y). Both have a simple pole at y = omega. A panel far from the pole is
summed over its Gauss nodes. On a near panel, the singular part is integrated exactly against the
panel's polynomial (product integration). The result is the exact transform of a real measure, so
its imaginary part has the correct sign and is as small as the density, even far out in a tail.

panels.py defines the panels, their coordinates X and s, and the two integrands.
"""

import math

import numpy as np

from isometry.laws.complex_math import (
    complex_log,
    complex_sqrt,
    compute_exp_and_expm1,
    compute_phase_minus_1,
    l1_norm,
    reciprocal,
)
from isometry.laws.far_field import (
    KernelIntegrals,
    accumulate_moments,
    evaluate_far_field,
    evaluate_sommerfeld_expansion,
    find_near_panels,
)
from isometry.laws.jit import (
    MAX_WORK_PER_CALL,
    compile_entry_point,
    compile_inline,
    compile_kernel,
    compile_vectorized,
    to_runtime_int,
)
from isometry.laws.panels import (
    ABOVE,
    ATOMS,
    BELOW,
    COEFFICIENT_COUNT,
    CUMULATIVE,
    DENSITY,
    EDGE_AT_HIGH,
    LINEAR,
    MAX_NARROW_WIDTH,
    NODES,
    PANEL,
    WEIGHTS,
    Record,
)
from isometry.laws.quadrature import NODE_COUNT
from isometry.laws.table import Table

# The integral of X^k over [-1, 1].
_MONOMIAL_INTEGRALS = np.array(
    [2 / (k + 1) if k % 2 == 0 else 0.0 for k in range(COEFFICIENT_COUNT)]
)
# In ln t, relative to the pole: the subpanels into which a wide panel is divided.
_WINDOW_BREAKPOINTS = np.array([-40.0, -8.0, -2.0, 2.0, 8.0, 40.0])
_MAX_POLE_DISTANCE = 70.0  # in ln t: beyond it the logarithmic kernel is 0 or -1 to rounding
_MIN_IMAG_OFFSET = 1e-40  # keeps a real omega on the upper side of the branch cut


@compile_vectorized
def _sum_over_nodes(
    panel: Record, integrand: int, pole_offset: complex, t_slope: float
) -> tuple[complex, complex, complex]:
    """Return the Gauss sums of 1 / d, t / d and t / d^2 against the `integrand` of `panel`.

    At a node, d = `pole_offset` - t_offset and t = 1 + `t_slope` * t_offset.
    """
    cauchy_real = cauchy_imag = kernel_real = kernel_imag = squared_real = squared_imag = 0.0
    t_offsets, weights = panel["t_offsets"], panel["weights"]
    for i in range(NODE_COUNT):
        distance = pole_offset.real - t_offsets[i]
        scale = 1.0 / (distance * distance + pole_offset.imag * pole_offset.imag)
        real, imag = distance * scale, -pole_offset.imag * scale
        weight = weights[integrand, i]
        t_weight = weight * (1.0 + t_slope * t_offsets[i])
        cauchy_real += weight * real
        cauchy_imag += weight * imag
        kernel_real += t_weight * real
        kernel_imag += t_weight * imag
        squared_real += t_weight * (real * real - imag * imag)
        squared_imag += t_weight * 2.0 * real * imag
    return (
        complex(cauchy_real, cauchy_imag),
        complex(kernel_real, kernel_imag),
        complex(squared_real, squared_imag),
    )


@compile_kernel
def _integrate_singular_part(
    panel: Record, integrand: int, from_low: complex, from_high: complex
) -> tuple[complex, complex]:
    """Return the exact integral of the `integrand` of `panel` against 1 / (omega - y).

    Its derivative in omega is returned too. `from_low` is omega - low, and `from_high` is
    omega - high. The integral of each monomial follows from the previous ones by a recurrence.
    """
    scale = 1.0 / (panel["high"] - panel["low"])
    coefficients = panel["coefficients"]
    value = derivative = 0j
    if panel["kind"] == LINEAR:  # the integrals of X^k / (x - X) over [-1, 1]
        x = scale * (from_low + from_high)
        monomial = complex_log(from_low * reciprocal(from_high))
        monomial_derivative = (reciprocal(from_low) - reciprocal(from_high)) / (2 * scale)
        for k in range(COEFFICIENT_COUNT):
            value += coefficients[integrand, k] * monomial
            derivative += coefficients[integrand, k] * monomial_derivative
            monomial_derivative = x * monomial_derivative + monomial
            monomial = x * monomial - _MONOMIAL_INTEGRALS[k]
        return 2.0 * scale * value, 4.0 * scale * scale * derivative

    # On an edge panel they are the integrals of s^k / (u - s^2) over [0, 1].
    from_edge, from_other_end = from_low, from_high
    if panel["kind"] == EDGE_AT_HIGH:
        scale = -scale
        from_edge, from_other_end = from_high, from_low
    u = scale * from_edge
    sqrt_u = complex_sqrt(u)
    inverse_u, inverse_u_minus_1 = reciprocal(u), reciprocal(scale * from_other_end)
    # ratio = (sqrt(u) + 1) / (sqrt(u) - 1). Outside the edge the real part of its logarithm is
    # tiny and determines the density, so it is computed without cancellation.
    ratio = (sqrt_u + 1.0) * (sqrt_u + 1.0) * inverse_u_minus_1
    squared_modulus_minus_1 = 4.0 * sqrt_u.real * abs((sqrt_u + 1.0) * inverse_u_minus_1) ** 2
    argument = math.copysign(math.atan2(ratio.imag, ratio.real), -sqrt_u.imag)
    log_ratio = complex(0.5 * math.log1p(squared_modulus_minus_1), argument)
    monomial = 0.5 * log_ratio * reciprocal(sqrt_u)
    monomial_derivative = -0.5 * inverse_u * (monomial + inverse_u_minus_1)
    next_monomial = 0.5 * complex_log(u * inverse_u_minus_1)
    next_derivative = -0.5 * inverse_u * inverse_u_minus_1
    for k in range(COEFFICIENT_COUNT):
        value += coefficients[integrand, k] * monomial
        derivative += coefficients[integrand, k] * monomial_derivative
        monomial_derivative, next_derivative = next_derivative, u * monomial_derivative + monomial
        monomial, next_monomial = next_monomial, u * monomial - 1.0 / (k + 1)
    return 2.0 * scale * value, 2.0 * scale * scale * derivative


@compile_kernel
def _integrate_regular_part(
    panel: Record, integrand: int, from_low: complex, pole_offset: complex
) -> tuple[complex, complex]:
    """Return the Gauss sums on `panel` of the smooth k - 1 / (omega - y) and of its derivative.

    The sums are weighted by `integrand`. `from_low` is omega - low, and `pole_offset` is
    exp(`from_low`) - 1.
    """
    value = derivative = 0j
    for i in range(NODE_COUNT):
        distance = from_low - panel["y_offsets"][i]
        if l1_norm(distance) < 0.3:  # the difference cancels, so use its Bernoulli series
            square = distance * distance
            higher_terms = 1 / 30240 + square * (-1 / 1209600 + square * (1 / 47900160))
            term = distance * (1 / 12 + square * (-1 / 720 + square * higher_terms)) - 0.5
            higher_terms = 1 / 6048 + square * (-1 / 172800)
            term_derivative = 1 / 12 + square * (-1 / 240 + square * higher_terms)
        else:
            k = (1.0 + panel["t_offsets"][i]) * reciprocal(pole_offset - panel["t_offsets"][i])
            singular_part = reciprocal(distance)
            term = k - singular_part
            term_derivative = singular_part * singular_part - k * (1.0 + k)
        value += panel["weights"][integrand, i] * term
        derivative += panel["weights"][integrand, i] * term_derivative
    return value, derivative


@compile_kernel
def _integrate_panel(
    panel: Record, integrand: int, omega: complex, phase_minus_1: complex, logarithmic: bool
) -> KernelIntegrals:
    """Return the kernel integrals at `omega` of the `integrand` of a `panel` that is not wide.

    `logarithmic` selects the kernel, and `phase_minus_1` is exp(i Im `omega`) - 1.
    """
    from_low, from_high = omega - panel["low"], omega - panel["high"]
    width = panel["high"] - panel["low"]
    if panel["kind"] == LINEAR:  # near means inside the Bernstein ellipse of parameter 3
        major, minor = 0.6 * (from_low.real + from_high.real), 1.5 * omega.imag
        is_near = major * major + minor * minor < width * width
    else:
        from_edge = from_high if panel["kind"] == EDGE_AT_HIGH else from_low
        is_near = (
            panel["kind"] != ATOMS and from_edge.real**2 + from_edge.imag**2 < 3.2 * width * width
        )
    if logarithmic:  # w is in units of t_low
        w, pole_offset = compute_exp_and_expm1(from_low.real, phase_minus_1)
    else:
        w, pole_offset = 1.0 + 0j, from_low
    if not is_near:
        t_slope = 1.0 if logarithmic else 0.0
        cauchy_sum, value, squared_sum = _sum_over_nodes(panel, integrand, pole_offset, t_slope)
        return value, complex((w * cauchy_sum).real, value.imag), -w * squared_sum
    value, derivative = _integrate_singular_part(panel, integrand, from_low, from_high)
    if logarithmic:
        regular, regular_derivative = _integrate_regular_part(
            panel, integrand, from_low, pole_offset
        )
        value += regular
        derivative += regular_derivative
    return value, value + panel["mass"], derivative


@compile_kernel
def _compute_mass_below(panel: Record, x: float) -> float:
    """Return the mass of a linear `panel` between X = -1 and X = `x`."""
    antiderivative = antiderivative_at_low = 0.0
    for k in range(COEFFICIENT_COUNT - 1, -1, -1):
        coefficient = panel["coefficients"][DENSITY, k] / (k + 1)
        antiderivative = (antiderivative + coefficient) * x
        antiderivative_at_low = -(antiderivative_at_low + coefficient)
    return antiderivative - antiderivative_at_low


@compile_kernel
def _fill_subpanel(
    panel: Record, integrand: int, center: float, half_width: float, subpanel: Record
) -> None:
    """Store in `subpanel` the restriction of `panel` to |X - `center`| <= `half_width`.

    Only `integrand` is computed. The caller sets the `low` and `high` of `subpanel`.
    """
    coefficients = subpanel["coefficients"]
    for k in range(COEFFICIENT_COUNT):
        coefficients[integrand, k] = panel["coefficients"][integrand, k]
    power = half_width
    for degree in range(COEFFICIENT_COUNT):  # a Taylor shift to `center`, and a rescaling
        for k in range(COEFFICIENT_COUNT - 2, degree - 1, -1):
            coefficients[integrand, k] += center * coefficients[integrand, k + 1]
        coefficients[integrand, degree] *= power
        power = power * half_width if power > 1e-100 else 0.0
    subpanel["kind"] = LINEAR
    subpanel["mass"] = 0.0
    for i in range(NODE_COUNT):
        value = 0.0
        for k in range(COEFFICIENT_COUNT - 1, -1, -1):
            value = value * NODES[i] + coefficients[integrand, k]
        subpanel["weights"][integrand, i] = value * WEIGHTS[i]
        subpanel["mass"] += value * WEIGHTS[i]
        subpanel["y_offsets"][i] = 0.5 * (1.0 + NODES[i]) * (subpanel["high"] - subpanel["low"])
        subpanel["t_offsets"][i] = math.exp(subpanel["y_offsets"][i]) - 1.0


@compile_kernel
def _integrate_wide_panel(
    panel: Record, integrand: int, omega: complex, phase_minus_1: complex, subpanel: Record
) -> KernelIntegrals:
    """Return the kernel integrals at `omega` of the `integrand` of a wide logarithmic `panel`.

    The kernel is a smoothed step, so only a window around the pole needs quadrature.
    `phase_minus_1` is exp(i Im `omega`) - 1, and `subpanel` is scratch space.
    """
    window_low, window_high = _WINDOW_BREAKPOINTS[0], _WINDOW_BREAKPOINTS[-1]
    if panel["low"] + window_high < omega.real < panel["high"] + window_low:
        return evaluate_sommerfeld_expansion(panel, integrand, omega)
    origin = min(max(omega.real, panel["low"]), panel["high"])
    low, high = panel["low"] - origin, panel["high"] - origin
    scale = 2.0 / (high - low)
    value = complement = derivative = 0j
    if high > window_high:
        value += _compute_mass_below(panel, (window_high - low) * scale - 1.0) - panel["mass"]
    if low < window_low:
        complement += _compute_mass_below(panel, (window_low - low) * scale - 1.0)
    # A wide panel is always linear. A literal True would compile `_integrate_panel` a second time.
    logarithmic = panel["kind"] == LINEAR
    for index in range(len(_WINDOW_BREAKPOINTS) - 1):
        start = max(_WINDOW_BREAKPOINTS[index], low)
        end = min(_WINDOW_BREAKPOINTS[index + 1], high)
        if start < end:
            subpanel["low"], subpanel["high"] = start, end
            center = (0.5 * (start + end) - low) * scale - 1.0
            _fill_subpanel(panel, integrand, center, 0.5 * (end - start) * scale, subpanel)
            integrals = _integrate_panel(
                subpanel, integrand, omega - origin, phase_minus_1, logarithmic
            )
            value += integrals[0]
            complement += integrals[1]
            derivative += integrals[2]
    return value, complement, derivative


@compile_kernel
def integrate_kernel(
    panels: np.ndarray, integrand: int, omega: complex, logarithmic: bool, scratch: Record
) -> KernelIntegrals:
    """Return E k, E (1 + k) and their derivative in `omega`, over the `panels` of one table.

    Im `omega` must be at least 0, and at most pi if `logarithmic`. `scratch` is a spare panel. For
    the CUMULATIVE `integrand` only the near panels are summed, and only Im E k is meaningful.
    """
    omega = complex(omega.real, max(omega.imag, _MIN_IMAG_OFFSET))
    phase_minus_1 = compute_phase_minus_1(omega.imag) if logarithmic else 0j
    value = complement = derivative = 0j
    start, stop = find_near_panels(panels, omega.real) if logarithmic else (0, len(panels))
    for index in range(max(start - 1, 0), min(stop + 1, len(panels))):
        panel = panels[index]
        if not start <= index < stop:
            if integrand == CUMULATIVE:
                continue
            side = BELOW if index < start else ABOVE
            integrals = evaluate_far_field(panel, side, omega.real, phase_minus_1)[0]
        elif logarithmic and panel["high"] - panel["low"] > MAX_NARROW_WIDTH:
            integrals = _integrate_wide_panel(panel, integrand, omega, phase_minus_1, scratch)
        else:
            integrals = _integrate_panel(panel, integrand, omega, phase_minus_1, logarithmic)
        value += integrals[0]
        complement += integrals[1]
        derivative += integrals[2]
    return value, complement, derivative


@compile_kernel
def _compute_argument(
    real_offset: float, imag_offset: float, phase_minus_1: complex, logarithmic: bool
) -> float:
    """Return arg(1 - t / w) if `logarithmic`, and otherwise arg(omega - y).

    `real_offset` and `imag_offset` are the real and imaginary parts of omega - y. `phase_minus_1`
    is exp(i `imag_offset`) - 1.
    """
    if not logarithmic:
        return math.atan2(imag_offset, real_offset)
    ratio_minus_1 = compute_exp_and_expm1(min(-real_offset, _MAX_POLE_DISTANCE), phase_minus_1)[1]
    return math.atan2(ratio_minus_1.imag, -ratio_minus_1.real)


@compile_inline
def compute_mean_argument(
    panels: np.ndarray, omega: complex, logarithmic: bool, scratch: Record
) -> float:
    """Return E arg(1 - t / w) over `panels` if `logarithmic`, and otherwise E arg(`omega` - y).

    Integration by parts turns each near panel's share into a boundary term plus the integral of its
    cumulative mass against the kernel. `scratch` is a spare panel for the subdivision of wide
    panels.
    """
    imag_offset = max(omega.imag, _MIN_IMAG_OFFSET)
    phase_minus_1 = compute_phase_minus_1(imag_offset)
    cumulative = to_runtime_int(CUMULATIVE)
    total = integrate_kernel(panels, cumulative, omega, logarithmic, scratch)[0].imag
    start, stop = find_near_panels(panels, omega.real) if logarithmic else (0, len(panels))
    if start:
        below = to_runtime_int(BELOW)
        total += evaluate_far_field(panels[start - 1], below, omega.real, phase_minus_1)[1]
    if stop < len(panels):
        above = to_runtime_int(ABOVE)
        total += evaluate_far_field(panels[stop], above, omega.real, phase_minus_1)[1]
        total += panels[stop]["moments"][ABOVE, 0] * (math.pi - imag_offset)
    for index in range(start, stop):
        panel = panels[index]
        if panel["kind"] != ATOMS:
            end = panel["low"] if panel["kind"] == EDGE_AT_HIGH else panel["high"]
            argument = _compute_argument(omega.real - end, imag_offset, phase_minus_1, logarithmic)
            total += panel["mass"] * argument
            continue
        for i in range(NODE_COUNT):
            mass = panel["weights"][DENSITY, i]
            if mass > 0.0:
                offset = omega.real - panel["low"] - panel["y_offsets"][i]
                total += mass * _compute_argument(offset, imag_offset, phase_minus_1, logarithmic)
    return total


@compile_entry_point
def _integrate_in_place(
    panels: np.ndarray, logarithmic: bool, scratch: np.ndarray, omegas: np.ndarray
) -> None:
    """Overwrite each of `omegas` with E (1 + k) if `logarithmic`, and otherwise with E k.

    The expectation is over `panels`. `scratch` holds a spare panel for subdividing wide ones.
    """
    density = to_runtime_int(DENSITY)
    for i in range(len(omegas)):
        integrals = integrate_kernel(panels, density, omegas[i], logarithmic, scratch[0])
        omegas[i] = integrals[1] if logarithmic else integrals[0]


def prepare_panels(table: Table) -> np.ndarray:
    """Return a copy of the panels of `table`, with the moments that `integrate_kernel` needs."""
    panels = table.panels.copy()
    if table.logarithmic:
        accumulate_moments(panels)
    return panels


def compute_cauchy_transform(table: Table, z: np.ndarray) -> np.ndarray:
    """Return E 1 / (z - t) for the law of t in `table`, at a vector `z` with Im z >= 0."""
    values = np.log(z) if table.logarithmic else z.copy()
    panels = prepare_panels(table)
    batch_size = 1 + MAX_WORK_PER_CALL // len(panels)
    for start in range(0, len(z), batch_size):
        batch = values[start : start + batch_size]
        _integrate_in_place(panels, table.logarithmic, np.zeros(1, PANEL), batch)
    return values / z if table.logarithmic else values
