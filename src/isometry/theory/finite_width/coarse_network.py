"""The free product of a coarse network's parts, and its subordination points.

Let m = E t / (z - t) over the eigenvalues t of J^T J. The squared derivatives t of each layer have
their own subordination point w, at which E t / (w - t) equals that same m (Belinschi and Bercovici,
2007). A residual branch has its own m.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from isometry.array_types import FloatArray
from isometry.free.convolutions import LogSingularValues
from isometry.free.factors import Factor, Product, ResidualBlockLaw
from isometry.theory.finite_width.parts import (
    DiagonalPart,
    NormPart,
    Part,
    RepeatedPart,
    ResidualPart,
    WeightPart,
)
from isometry.theory.jacobian_factors import build_atomic_law

_MIN_SPREAD = 1e-20  # a factor with a smaller spread is a multiple of the identity


@dataclass(frozen=True)
class Subordination:
    """The solution of a coarse network at several points z. Each array has one entry for each z.

    Attributes:
        m: E t / (z - t).
        dm_dlog_z: The derivative of m by ln z.
        inverse_points: 1 / w for each diagonal part that the solver has an unknown for.
        branch_m: The branch's own m for each residual part that the solver has an unknown for.
        perturbation: A small step of the signal's direction toward general position.
    """

    m: FloatArray
    dm_dlog_z: FloatArray
    inverse_points: dict[DiagonalPart, FloatArray]
    branch_m: dict[ResidualPart, FloatArray]
    perturbation: float = 0.0

    def compute_t_over_w(self, part: DiagonalPart, m: FloatArray) -> FloatArray:
        """Return t / w at the nodes of `part`, with one row for the transform `m` at each z."""
        # If all the nonzero derivatives are equal, w has a closed form.
        closed_form = part.nonzero_fraction * m / (part.nonzero_fraction + m)
        return self.inverse_points.get(part, closed_form)[:, None] * part.squared_derivatives

    def get_branch_m(self, part: ResidualPart, m: FloatArray) -> FloatArray:
        """Return the m of the branch of `part`, or zeros like `m` if the branch is negligible."""
        return self.branch_m.get(part, 0 * m)


AT_INFINITY = Subordination(np.zeros(1), np.zeros(1), {}, {})


class CoarseNetwork:
    """A network as a sequence of `parts`, with the input `width`.

    Attributes:
        parts: The parts, in layer order.
        width: The input width.
        product: The law of J^T J.
        law: The law of ln s, over as many singular values as the input has entries.
    """

    def __init__(self, parts: Sequence[Part], width: int) -> None:
        self.parts = parts
        self.width = width
        self.product, self._solved_parts = _assemble_parts(parts, width)
        self.law = LogSingularValues(self.product)

    def solve_subordination(self, log_z: FloatArray) -> Subordination:
        """Return the solution at the complex points `log_z`."""
        states = self.law.system.solve_states(log_z - self.product.log_scale)
        inverse_points, branch_m = {}, {}
        for part, state in zip(self._solved_parts, states.T[1:], strict=True):
            if isinstance(part, DiagonalPart):
                inverse_points[part] = np.exp(-state["value"])
            else:
                branch_m[part] = state["m"]
        root = states[:, 0]
        return Subordination(root["m"], root["dm_dv"] * root["tangent"], inverse_points, branch_m)


def _assemble_parts(
    parts: Sequence[Part], input_width: int
) -> tuple[Product, list[DiagonalPart | ResidualPart]]:
    """Return the product of `parts`, and the parts that have solver unknowns, in solver order.

    Dimensions in the product are relative to `input_width`.
    """
    product = Product()
    solved_parts: list[DiagonalPart | ResidualPart] = []
    for part in parts:
        match part:
            case RepeatedPart():
                body, body_parts = _assemble_parts(part.parts, input_width)
                product.add_product(body, part.times)
                solved_parts += body_parts
            case ResidualPart():
                branch, branch_parts = _assemble_parts(part.branch, part.width)
                branch.log_scale += part.log_gain
                block = ResidualBlockLaw(branch)
                product.log_scale += block.log_mean
                if block.spread > _MIN_SPREAD:
                    product.factors.append(Factor(block, 1.0, part.width / input_width))
                    solved_parts += [part, *branch_parts]
            case WeightPart():
                fan_in, fan_out = part.fan_in / input_width, part.fan_out / input_width
                product.log_scale += part.log_gain + math.log(fan_out / fan_in)
                if part.is_haar:
                    product.add_projection(fan_in, min(fan_in, fan_out), 1.0)
                else:
                    product.add_wishart(fan_out, 1.0)
            case DiagonalPart():
                dimension = part.width / input_width
                rank = dimension * part.nonzero_fraction
                product.log_scale += part.log_gain
                product.add_projection(dimension, rank, 1.0)
                if part.spread > _MIN_SPREAD:
                    squares = part.squared_derivatives
                    atoms = np.c_[np.log(squares[squares > 0]), part.masses[squares > 0]]
                    product.factors.append(Factor(build_atomic_law(atoms, part.spread), 1.0, rank))
                    solved_parts.append(part)
            case NormPart():
                product.log_scale += part.log_gain
    return product, solved_parts
