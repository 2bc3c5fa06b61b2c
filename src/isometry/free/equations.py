"""The subordination equations of a free convolution, linearized for Newton's method.

For a free product, let m = E t / (z - t), let `rank` be the mass of the nonzero t, and let
v = log(m / (rank + m)). A factor's `rank_ratio` r is the product's rank over the factor's
dimension, and L_r = log(1 - (1 - r) exp(v)). The equation for zeta = log z is

    zeta = shift - v + sum of exponent L_r               over closed-form terms
                     + sum of count (omega + T(v))       over tabulated laws
                     + sum of count log h                over residual blocks
                     + smooth_spread m + sparse_spread m / (1 + m)

where the last line stands for infinitely many factors near the identity. Each tabulated law adds
the equation V(omega) = T(v) for its subordination point omega = log w. Here T = v + log r - L_r,
and V = log(E k / E (1 + k)) with the Cauchy kernel k of laws/cauchy.py. A free sum has the same
form, with zeta = z, v = T = -1 / G(z), omega = w and V = -1 / E k.

The unknowns form a tree. The branch of a residual block is a product too, and its v depends on its
parent's. Gaussian elimination from the leaves to the root makes a Newton step linear in the number
of factors.

Im v lies in [-pi, 0], or in [-2 pi, 0] in a branch. It is stored as v = value - i pi half_turns,
so that its distance from the nearest multiple of pi, which determines the density, keeps its
relative accuracy.

docs/solver.md derives these equations.
"""

import math
from typing import NamedTuple

import numpy as np

from isometry.laws.cauchy import integrate_kernel
from isometry.laws.complex_math import (
    complex_log,
    complex_log1p,
    compute_exp_and_expm1,
    compute_phase_minus_1,
    l1_norm,
    reciprocal,
)
from isometry.laws.jit import compile_inline, compile_kernel, to_runtime_int
from isometry.laws.panels import ATOMS, DENSITY, Record

# The constants of one node of the tree. A node is a tabulated law, whose unknown is omega, or a
# product, whose unknown is v. A product is the root, or the branch of a residual block.
NODE = np.dtype(
    [
        ("is_tabulated", "i8"),
        ("parent", "i8"),
        ("start", "i8"),  # the slice of a tabulated law's panels, or of a product's terms
        ("stop", "i8"),
        ("support_length", "f8"),  # of a table whose proxy panel follows its panels; otherwise 0
        ("band_start", "i8"),  # the slice of a tabulated law's bands
        ("band_stop", "i8"),
        ("count", "f8"),  # the multiplicity of this factor in its parent
        ("rank_ratio", "f8"),
        ("center", "f8"),  # subtracted from this factor's log h, to normalize its mean to 1
        ("low", "f8"),  # the range of a table, or the range of Re v outside of which a
        ("high", "f8"),  # product's tails count as empty
        ("rank", "f8"),
        ("shift", "f8"),
        ("total_exponent", "f8"),  # of the Wishart factors: the coefficient of m in the potential
        ("smooth_spread", "f8"),
        ("sparse_spread", "f8"),
        ("initial_value", "c16"),
        ("mass_tolerance", "f8"),  # root only: off the support, a mass this near 0 or rank is that
    ]
)
# The columns of a closed-form term: r, and the coefficients of L_r in zeta and in the potential.
TERM_RANK_RATIO, TERM_EXPONENT, TERM_POTENTIAL_WEIGHT = range(3)

# The variables of one node.
STATE = np.dtype(
    [
        ("value", "c16"),  # omega, or v + i pi half_turns
        ("half_turns", "f8"),
        ("step", "c16"),  # the Newton step is step + sensitivity * the parent's step
        ("sensitivity", "c16"),
        ("length_scale", "f8"),  # the change of the value over which the equations are nonlinear
        ("tangent", "c16"),  # d value / d zeta, and the predictor's next two Taylor coefficients
        ("quadratic", "c16"),
        ("cubic", "c16"),
        # Of the root only:
        ("solved_zeta", "c16"),  # the zeta at which this state solves the equations
        ("step_size", "f8"),  # the length of the continuation step that led there
        # Of a product only:
        ("exp_v", "c16"),
        ("expm1_v", "c16"),
        ("m", "c16"),
        ("rank_plus_m", "c16"),  # computed without cancellation
        ("dm_dv", "c16"),
        ("zeta", "c16"),  # the right-hand side of the equation for zeta
        ("dzeta_dv", "c16"),
        ("magnitude", "c16"),  # of the summands of Re zeta and Im zeta, which sets their rounding
        ("potential", "f8"),  # the imaginary part of the logarithmic potential
    ]
)


class Equations(NamedTuple):
    """The arrays that define a convolution for the compiled solver. system.py builds them.

    Attributes:
        nodes: The NODE records, each after its parent.
        terms: The closed-form terms of all products, one per row.
        panels: The panels of all tabulated laws.
        bands: The intervals of their supports, one per row.
        scratch: A spare panel, for the subdivision of wide panels.
        logarithmic: True for a free product, and False for a free sum.
    """

    nodes: np.ndarray
    terms: np.ndarray
    panels: np.ndarray
    bands: np.ndarray
    scratch: Record
    logarithmic: bool


# Deep in a gap of the support, V' is below its rounding error. Clipping |d omega / dV| to this
# value there makes the steps of all tabulated laws equal.
MAX_GAP_SENSITIVITY = 1e22
_MAX_SENSITIVITY = 1e100  # elsewhere the clip only prevents an overflow
_MIN_ILL_CONDITIONED_SENSITIVITY = 2.0  # of |d omega / dV|, which is 1 in both tails
_RELATIVE_ROUNDING_ERROR = 5e-16
_MAX_TABLE_DISTANCE = 45.0  # in ln t: farther from a table, V is linear in omega to rounding
_MIN_BRANCH_ZETA = -300.0  # below this, G^2 overflows
_MIN_SINGULAR_M = 10.0  # a larger |m| indicates a nearby point of infinite density


@compile_kernel
def _compute_componentwise_abs(z: complex) -> complex:
    return complex(abs(z.real), abs(z.imag))


@compile_kernel
def _drop_rounding_error(residual: complex, magnitude: complex) -> complex:
    """Return `residual` without any part that is within the rounding error of `magnitude`.

    An ill-conditioned equation would amplify such a part.
    """
    return complex(
        0.0 if abs(residual.real) <= _RELATIVE_ROUNDING_ERROR * magnitude.real else residual.real,
        0.0 if abs(residual.imag) <= _RELATIVE_ROUNDING_ERROR * magnitude.imag else residual.imag,
    )


@compile_kernel
def evaluate_term(product: Record, rank_ratio: float) -> tuple[complex, complex]:
    """Return L_r for r = `rank_ratio` at the v of the state `product`, and its derivative in v."""
    scaled_exp_v = (1.0 - rank_ratio) * product["exp_v"]
    argument = rank_ratio - (1.0 - rank_ratio) * product["expm1_v"]
    value = complex_log1p(-scaled_exp_v) if l1_norm(scaled_exp_v) < 0.5 else complex_log(argument)
    if product["half_turns"] != 1.0:  # near the branch cut, the sheet determines the sign
        value = complex(value.real, abs(value.imag) * (1.0 - product["half_turns"]))
    return value, -scaled_exp_v * reciprocal(argument)


@compile_kernel
def update_transforms(node: Record, product: Record, logarithmic: bool) -> None:
    """Store m and the other functions of v in the state `product` of `node`.

    `logarithmic` is True for a free product, and False for a free sum.
    """
    v = product["value"]
    if not logarithmic:
        product["m"] = product["rank_plus_m"] = -reciprocal(v)
        product["dm_dv"] = product["m"] * product["m"]
        product["length_scale"] = l1_norm(v)
        return
    exp_v, expm1_v = compute_exp_and_expm1(v.real, compute_phase_minus_1(v.imag))
    product["length_scale"] = min(1.0, l1_norm(v))
    if product["half_turns"] == 1.0:
        exp_v, expm1_v = -exp_v, -exp_v - 1.0
        product["length_scale"] = 1.0
    geometric_sum = -reciprocal(expm1_v)  # 1 / (1 - exp(v))
    rank_plus_m = node["rank"] * geometric_sum
    m = complex((rank_plus_m * exp_v).real, rank_plus_m.imag)
    product["exp_v"], product["expm1_v"] = exp_v, expm1_v
    product["m"], product["rank_plus_m"] = m, rank_plus_m
    product["dm_dv"] = m * geometric_sum


@compile_kernel
def _sum_closed_form_terms(terms: np.ndarray, node: Record, product: Record) -> None:
    """Initialize zeta, its derivative and its magnitude in `product` with the closed-form terms.

    These are the rows of `terms` that belong to `node`, the NODE record of `product`.
    """
    zeta = node["shift"] - product["value"] + 1j * math.pi * product["half_turns"]
    dzeta_dv = -1.0 + 0j
    magnitude = _compute_componentwise_abs(product["value"])
    magnitude += complex(abs(node["shift"]), math.pi * product["half_turns"])
    for index in range(node["start"], node["stop"]):
        exponent = terms[index, TERM_EXPONENT]
        if exponent != 0.0:
            term, derivative = evaluate_term(product, terms[index, TERM_RANK_RATIO])
            zeta += exponent * term
            dzeta_dv += exponent * derivative
            magnitude += _compute_componentwise_abs(exponent * term)
    smooth_spread, sparse_spread = node["smooth_spread"], node["sparse_spread"]
    if smooth_spread != 0.0 or sparse_spread != 0.0:
        inverse_one_plus_m = reciprocal(1.0 - node["rank"] + product["rank_plus_m"])
        term = product["m"] * (smooth_spread + sparse_spread * inverse_one_plus_m)
        derivative = smooth_spread + sparse_spread * inverse_one_plus_m * inverse_one_plus_m
        zeta += term
        dzeta_dv += derivative * product["dm_dv"]
        magnitude += _compute_componentwise_abs(term)
    product["zeta"] = zeta
    product["dzeta_dv"] = dzeta_dv
    product["magnitude"] = magnitude


@compile_kernel
def reduce_pole(node: Record, omega: complex, logarithmic: bool) -> tuple[complex, bool]:
    """Return `omega` mapped into the domain of `integrate_kernel`, and whether it was conjugated.

    The real part is clipped to the neighborhood of the table of `node`. A w in the lower half-plane
    is replaced by its conjugate. For a free sum, where `logarithmic` is False, `omega` is
    unchanged.
    """
    if not logarithmic:
        return omega, False
    is_conjugated = omega.imag > math.pi
    real = max(omega.real, node["low"] - _MAX_TABLE_DISTANCE)
    real = min(real, node["high"] + _MAX_TABLE_DISTANCE)
    return complex(real, math.tau - omega.imag if is_conjugated else omega.imag), is_conjugated


@compile_kernel
def select_panel_range(node: Record, pole: complex, logarithmic: bool) -> tuple[int, int]:
    """Return the start and stop indices of the panels of `node` to integrate for `pole`.

    Outside the support's Bernstein ellipse of parameter 3, the proxy panel alone is accurate. If
    `logarithmic`, `pole` is ln w, and the ellipse is in w.
    """
    if node["support_length"] > 0.0:
        offset = pole - node["high"]
        if logarithmic:
            offset = compute_exp_and_expm1(offset.real, compute_phase_minus_1(offset.imag))[1]
        major, minor = 0.6 * (2.0 * offset.real + node["support_length"]), 1.5 * offset.imag
        if major * major + minor * minor > node["support_length"] ** 2:
            return node["stop"], node["stop"] + 1
    return node["start"], node["stop"]


@compile_inline
def _is_in_gap(panels: np.ndarray, y: float) -> bool:
    """Return whether `y` lies outside every density panel in `panels`."""
    for i in range(len(panels)):
        if panels[i]["kind"] != ATOMS and panels[i]["low"] <= y <= panels[i]["high"]:
            return False
    return True


@compile_inline
def _eliminate_tabulated_law(
    equations: Equations, node: Record, law: Record, product: Record
) -> None:
    """Linearize V(omega) = T(v) for the state `law`, and substitute it into `product`.

    `node` is the law's NODE record in `equations`.
    """
    logarithmic = equations.logarithmic
    omega = law["value"]
    pole, is_conjugated = reduce_pole(node, omega, logarithmic)
    start, stop = select_panel_range(node, pole, logarithmic)
    panels = equations.panels[start:stop]
    mean, complement, derivative = integrate_kernel(
        panels, to_runtime_int(DENSITY), pole, logarithmic, equations.scratch
    )
    if is_conjugated:
        mean, complement = mean.conjugate(), complement.conjugate()
        derivative = derivative.conjugate()

    # Evaluate `value` = V(omega) and `target` = T(v), with their derivatives.
    target, target_derivative = product["value"], 1.0 + 0j
    half_turns = product["half_turns"]
    magnitude = _compute_componentwise_abs(target)
    if logarithmic:
        inverse_complement = reciprocal(complement)
        ratio = complex((mean * inverse_complement).real, -inverse_complement.imag)
        derivative = derivative * inverse_complement * reciprocal(mean)
        # A long step would amplify an imaginary part that is only rounding error.
        if abs(derivative.imag) < 1e-13 * abs(derivative.real):
            derivative = complex(derivative.real, 0.0)
        if ratio.real < 0.0:
            law_half_turns = 1.0
            value = complex_log(-ratio)
        else:
            law_half_turns = 2.0 if is_conjugated else 0.0
            is_near_one = l1_norm(inverse_complement) < 0.5
            value = complex_log1p(-inverse_complement) if is_near_one else complex_log(ratio)
        value += complex(pole.real - omega.real, math.pi * (half_turns - law_half_turns))
        magnitude += 4.0 * law_half_turns
        if node["rank_ratio"] < 1.0:
            term, term_derivative = evaluate_term(product, node["rank_ratio"])
            target = target + math.log(node["rank_ratio"]) - term
            target_derivative = 1.0 - term_derivative
            magnitude += _compute_componentwise_abs(term) + 1.0
        length_scale = min(1.0, l1_norm(value) + law_half_turns) / l1_norm(derivative)
        law["length_scale"] = min(length_scale, 1.0 + 0.01 * abs(omega.real))
    else:
        value = -reciprocal(mean)
        derivative = derivative * value * value
        law["length_scale"] = l1_norm(value) / l1_norm(derivative)
    # The rounding error of omega propagates only where V is linear across it, so not at an edge.
    omega_magnitude = min(abs(omega.real), 1e13 * law["length_scale"])
    magnitude += (
        4.0 * _compute_componentwise_abs(value)
        + _compute_componentwise_abs(derivative) * omega_magnitude
        + 1j * l1_norm(derivative) * omega.imag
    )

    # Solve the linearized equation for the step of omega.
    is_flat = logarithmic and l1_norm(derivative) * MAX_GAP_SENSITIVITY < 1.0
    is_deep_in_gap = is_flat and _is_in_gap(panels, omega.real)
    limit = MAX_GAP_SENSITIVITY if is_deep_in_gap else _MAX_SENSITIVITY
    inverse_derivative = (
        reciprocal(derivative) if l1_norm(derivative) * limit > 1.0 else -limit + 0j
    )
    residual = target - value
    # A small residual is dropped only where it would be amplified, since the count multiplies it.
    if not logarithmic or l1_norm(inverse_derivative) > _MIN_ILL_CONDITIONED_SENSITIVITY:
        residual = _drop_rounding_error(residual, magnitude)
    law["step"] = residual * inverse_derivative
    law["sensitivity"] = target_derivative * inverse_derivative

    log_h = omega - node["center"] - 1j * math.pi * half_turns + target
    product["zeta"] += node["count"] * (log_h + law["step"])
    product["dzeta_dv"] += node["count"] * (law["sensitivity"] + target_derivative)
    product["magnitude"] += node["count"] * (
        _compute_componentwise_abs(omega) + _compute_componentwise_abs(target)
    )


@compile_kernel
def get_half_plane_sign(product: Record) -> float:
    """Return -1 if the state `product` has Im v < -pi, where all values are conjugated, else 1."""
    return -1.0 if product["half_turns"] - product["value"].imag / math.pi > 1.0 else 1.0


@compile_kernel
def unwrap_angle(angle: float, product: Record) -> float:
    """Return `angle` on the branch [-pi/2, pi], or [-pi, pi/2] if `product` is conjugated."""
    sign = get_half_plane_sign(product)
    return angle + math.tau * sign if sign * angle < -0.75 * math.pi else angle


@compile_kernel
def compute_block_transforms(
    node: Record, branch: Record, product: Record, parent_rank: float
) -> tuple[complex, complex, complex]:
    """Return u, 1 + u and 1 + m_A: u is the m of the block `node`, I + A, and A is `branch`.

    `product` is the state of the block's parent, whose rank is `parent_rank`.
    """
    inverse_dimension = node["rank_ratio"] / parent_rank
    u = inverse_dimension * product["m"]
    one_plus_u = 1.0 - node["rank_ratio"] + inverse_dimension * product["rank_plus_m"]
    return u, one_plus_u, 1.0 - node["rank"] + branch["rank_plus_m"]


@compile_kernel
def _eliminate_residual_block(
    node: Record, branch: Record, product: Record, parent_rank: float
) -> None:
    """Linearize the equation of the state `branch`, and substitute it into its parent `product`.

    The symmetrized singular value law of I + A is the free sum of the symmetric Bernoulli law on -1
    and 1 and the symmetrized law of A. With c = u - m_A, their common Cauchy transform G satisfies
    G^2 = c (1 + c) = (1 + m_A)^2 / z_A, and the block's h is u (1 + u) / G^2. `node` is the block's
    NODE record, and `parent_rank` is the rank of `product`.
    """
    u, one_plus_u, one_plus_m = compute_block_transforms(node, branch, product, parent_rank)
    du_dv = product["dm_dv"] * node["rank_ratio"] / parent_rank
    m, dm_dv = branch["m"], branch["dm_dv"]
    c = u - m if l1_norm(m) < l1_norm(one_plus_m) else one_plus_u - one_plus_m
    one_plus_c = one_plus_u - m
    zeta = branch["zeta"] if branch["zeta"].real > _MIN_BRANCH_ZETA else complex(math.nan)
    inverse_z = compute_exp_and_expm1(-zeta.real, compute_phase_minus_1(-zeta.imag))[0]
    g_squared = one_plus_m * one_plus_m * inverse_z
    log_g_squared_derivative = 2.0 * dm_dv * reciprocal(one_plus_m) - branch["dzeta_dv"]

    # Solve c (1 + c) = G^2 for the step of the branch's v. Both sides diverge where the density
    # does, and there only their ratio is close to linear.
    one_plus_2c = c + one_plus_c
    is_singular = min(l1_norm(c), l1_norm(m)) > _MIN_SINGULAR_M
    common_value = c * one_plus_c if is_singular else g_squared
    inverse_derivative = reciprocal(one_plus_2c * dm_dv + common_value * log_g_squared_derivative)
    branch_magnitude = 4.0 + l1_norm(branch["magnitude"])
    magnitude = l1_norm(one_plus_c) * min(l1_norm(m), l1_norm(one_plus_m)) + l1_norm(c) * l1_norm(m)
    magnitude += l1_norm(g_squared) * branch_magnitude
    residual = c * one_plus_c - g_squared
    is_rounding_error = l1_norm(residual) <= _RELATIVE_ROUNDING_ERROR * magnitude
    step = 0j if is_rounding_error else residual * inverse_derivative
    sensitivity = one_plus_2c * du_dv * inverse_derivative
    branch["step"], branch["sensitivity"] = step, sensitivity

    # Evaluate log h, and its partial derivatives in the v of the parent and of the branch.
    m_over_u, m_over_one_plus_u = m * reciprocal(u), m * reciprocal(one_plus_u)
    if max(l1_norm(m_over_u), l1_norm(m_over_one_plus_u)) < 0.5:  # a weak branch: log h is small
        log_h = -complex_log1p(-m_over_u) - complex_log1p(-m_over_one_plus_u)
        parent_partial = (
            -(m_over_u * reciprocal(c) + m_over_one_plus_u * reciprocal(one_plus_c)) * du_dv
        )
        branch_partial = (reciprocal(c) + reciprocal(one_plus_c)) * dm_dv
        product["magnitude"] += node["count"] * branch_magnitude * _compute_componentwise_abs(log_h)
    else:
        log_h = complex_log(u * one_plus_u * reciprocal(g_squared))
        parent_partial = (reciprocal(u) + reciprocal(one_plus_u)) * du_dv
        branch_partial = -log_g_squared_derivative
        amplified = magnitude * l1_norm(branch_partial * inverse_derivative) if is_singular else 0.0
        product["magnitude"] += node["count"] * (branch_magnitude + amplified) * (1.0 + 1j)
    log_h = complex(log_h.real, -unwrap_angle(-log_h.imag, product))
    product["zeta"] += node["count"] * (log_h - node["center"] + branch_partial * step)
    product["dzeta_dv"] += node["count"] * (parent_partial + branch_partial * sensitivity)


@compile_kernel
def compute_newton_step(equations: Equations, state: np.ndarray, target: complex) -> None:
    """Store in `state` the Newton step of `equations` toward zeta = `target`, and the tangent."""
    nodes = equations.nodes
    for i in range(len(nodes)):
        if not nodes[i]["is_tabulated"]:
            update_transforms(nodes[i], state[i], equations.logarithmic)
            _sum_closed_form_terms(equations.terms, nodes[i], state[i])
    for i in range(len(nodes) - 1, 0, -1):  # elimination, from the leaves to the root
        parent = nodes[i]["parent"]
        if nodes[i]["is_tabulated"]:
            _eliminate_tabulated_law(equations, nodes[i], state[i], state[parent])
        else:
            _eliminate_residual_block(nodes[i], state[i], state[parent], nodes[parent]["rank"])
    root = state[0]
    root["tangent"] = reciprocal(root["dzeta_dv"])
    root["step"] = _drop_rounding_error(target - root["zeta"], root["magnitude"]) * root["tangent"]
    for i in range(1, len(nodes)):  # back substitution
        parent_state = state[nodes[i]["parent"]]
        state[i]["step"] += state[i]["sensitivity"] * parent_state["step"]
        state[i]["tangent"] = state[i]["sensitivity"] * parent_state["tangent"]
