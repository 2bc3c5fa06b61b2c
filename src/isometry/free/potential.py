"""The survival function of a free convolution, in closed form from a solution of its equations.

The logarithmic potential E log(1 - t / z) has the derivative m in zeta = log z. At a real z, its
imaginary part is pi times the mass above z. Integrating m along the equation for zeta expresses the
potential through those of the factors at their subordination points, so the density need not be
integrated. docs/solver.md gives the formula, and equations.py the notation.
"""

import math

import numpy as np

from isometry.free.equations import (
    TERM_POTENTIAL_WEIGHT,
    TERM_RANK_RATIO,
    Equations,
    compute_block_transforms,
    evaluate_term,
    reduce_pole,
    select_panel_range,
    unwrap_angle,
    update_transforms,
)
from isometry.laws.cauchy import compute_mean_argument
from isometry.laws.complex_math import reciprocal
from isometry.laws.jit import compile_inline, compile_kernel
from isometry.laws.panels import Record


@compile_inline
def _compute_closed_form_potential(terms: np.ndarray, node: Record, product: Record) -> float:
    """Return the imaginary part of the potential of the closed-form terms of `product`.

    These are the rows of `terms` that belong to `node`, the NODE record of `product`.
    """
    m = product["m"]
    potential = node["total_exponent"] * m.imag
    for index in range(node["start"], node["stop"]):
        term = evaluate_term(product, terms[index, TERM_RANK_RATIO])[0]
        potential += terms[index, TERM_POTENTIAL_WEIGHT] * term.imag
    if node["smooth_spread"] != 0.0 or node["sparse_spread"] != 0.0:
        one_plus_m = 1.0 - node["rank"] + product["rank_plus_m"]
        argument = -abs(math.atan2(one_plus_m.imag, one_plus_m.real))
        potential += node["smooth_spread"] * m.real * m.imag
        potential += node["sparse_spread"] * (argument + reciprocal(one_plus_m).imag)
    return potential


@compile_kernel
def _compute_block_potential(
    node: Record, branch: Record, product: Record, parent_rank: float
) -> float:
    """Return Im [2 log(1 + m_A) + log((1 + c) / (1 + u))] for the residual block of `branch`.

    `node` is the block's NODE record, and `product` is the state of its parent, whose rank is
    `parent_rank`.
    """
    _, one_plus_u, one_plus_m = compute_block_transforms(node, branch, product, parent_rank)
    argument = math.atan2(one_plus_m.imag, one_plus_m.real)
    if branch["half_turns"] != 1.0:  # near the branch cut, the sheet determines the sign
        argument = abs(argument) * (branch["half_turns"] - 1.0)
    ratio = 1.0 - branch["m"] * reciprocal(one_plus_u)
    return 2.0 * argument + unwrap_angle(math.atan2(ratio.imag, ratio.real), product)


@compile_kernel
def compute_mass_above(equations: Equations, state: np.ndarray) -> float:
    """Return the mass above the real point at which `state` solves `equations`."""
    nodes, terms, panels, _, scratch, logarithmic = equations
    for i in range(len(nodes)):
        if not nodes[i]["is_tabulated"]:
            update_transforms(nodes[i], state[i], logarithmic)
            state[i]["potential"] = _compute_closed_form_potential(terms, nodes[i], state[i])
    root = state[0]
    # The potentials of a free sum are relative to arg(1 / G).
    base_argument = 0.0 if logarithmic else math.atan2(abs(root["value"].imag), -root["value"].real)
    for i in range(len(nodes) - 1, 0, -1):
        node = nodes[i]
        product = state[node["parent"]]
        parent_rank = nodes[node["parent"]]["rank"]
        if node["is_tabulated"]:
            pole, is_conjugated = reduce_pole(node, state[i]["value"], logarithmic)
            start, stop = select_panel_range(node, pole, logarithmic)
            argument = compute_mean_argument(panels[start:stop], pole, logarithmic, scratch)
            potential = (-argument if is_conjugated else argument) - base_argument
        else:
            block_potential = _compute_block_potential(node, state[i], product, parent_rank)
            potential = state[i]["potential"] + block_potential
        product["potential"] += node["count"] * parent_rank / node["rank_ratio"] * potential
    return (root["potential"] + base_argument) / math.pi
