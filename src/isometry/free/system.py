"""The interface to the compiled solver: it packs factors into arrays, and solves in batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from isometry.array_types import FloatArray
from isometry.errors import NotResolved
from isometry.free.continuation import CURRENT, SLOT_COUNT
from isometry.free.equations import NODE, STATE
from isometry.free.factors import Factor, Product, ResidualBlockLaw
from isometry.free.solver import QUANTILE, RESULT, TRANSFORM, solve_targets
from isometry.laws.cauchy import prepare_panels
from isometry.laws.jit import MAX_WORK_PER_CALL
from isometry.laws.panels import PANEL, concatenate_panels
from isometry.laws.table import Table

# Beyond these |Re v| a tail counts as empty, since it holds less than exp(-|Re v|) of the mass.
# The second applies to the lower tail of a product with a truncated table.
_MAX_TAIL_V, _MAX_TRUNCATED_TAIL_V = 300.0, 37.0
_EVALUATIONS_PER_QUANTILE = 20  # an estimate, for the batch size
_MIN_PANELS_FOR_PROXY = 5  # fewer panels cost little more than their proxy


def estimate_mass_error(factor_count: float) -> float:
    """Return the typical rounding error of a mass in a convolution of `factor_count` factors."""
    return 2e-15 * (1 + factor_count)


@dataclass(frozen=True, eq=False)
class EquationSystem:
    """The packed equations of one free convolution.

    `width` is the scale of the law in zeta. The other fields are those of `Equations`.
    """

    nodes: np.ndarray
    terms: FloatArray
    panels: np.ndarray
    bands: FloatArray
    logarithmic: bool
    width: float

    def solve_task(self, task: int, targets: FloatArray) -> np.ndarray:
        """Return the RESULT record of `task` for each of `targets`, which may be in any order.

        Raises:
            NotResolved: If the solver does not converge at a target.
        """
        # Solve in descending order of zeta, so that each solution predicts the next.
        order = np.argsort(targets.real if task == QUANTILE else -targets.real, kind="stable")
        sorted_targets = targets[order].astype(complex, copy=False)
        results = np.empty(len(targets), RESULT)
        max_evaluations = 8 + MAX_WORK_PER_CALL // (len(self.panels) + len(self.terms))
        batch_size = 1 + max_evaluations // (_EVALUATIONS_PER_QUANTILE if task == QUANTILE else 1)
        for start in range(0, len(targets), batch_size):
            batch = slice(start, start + batch_size)
            self._solve_batch(task, sorted_targets[batch], order[batch], results)
        return results

    def solve_states(self, targets: FloatArray) -> np.ndarray:
        """Return the STATE records at the complex `targets`: a row per target, a column per node.

        The root is first. Each factor follows in order, and a block is followed by its own factors.
        """
        result_indices, results = np.zeros(1, int), np.empty(1, RESULT)
        batches = targets[:, None]
        return np.array(
            [self._solve_batch(TRANSFORM, batch, result_indices, results) for batch in batches]
        )

    def _solve_batch(
        self, task: int, targets: FloatArray, result_indices: np.ndarray, results: np.ndarray
    ) -> np.ndarray:
        """Solve `task` at `targets` into `results[result_indices]`, and return the final state."""
        states = np.zeros((SLOT_COUNT, len(self.nodes)), STATE)
        slot_rows = np.arange(SLOT_COUNT)
        system = (self.nodes, self.terms, self.panels, self.bands, self.logarithmic, self.width)
        workspace = (states, slot_rows, np.empty(1, PANEL))
        solved_count = solve_targets(*system, *workspace, task, targets, result_indices, results)
        if solved_count < len(targets):
            quantity = "upper-tail mass" if task == QUANTILE else "normalized point"
            raise NotResolved(
                "the free convolution did not converge "
                f"at the {quantity} {targets[solved_count]:.17g}"
            )
        return states[slot_rows[CURRENT]]


@dataclass
class _SystemBuilder:
    """The arrays of an `EquationSystem` while its nodes are added, each after its parent."""

    nodes: list[tuple[object, ...]] = field(default_factory=list)
    terms: list[tuple[float, float, float]] = field(default_factory=list)
    panel_arrays: list[np.ndarray] = field(default_factory=list)
    bands: list[tuple[float, float]] = field(default_factory=list)
    panel_count: int = 0

    def add_node(self, **fields: object) -> int:
        """Append a NODE with `fields`, whose other fields are 0, and return its index."""
        self.nodes.append(tuple(fields.get(name, 0) for name in NODE.names or ()))
        return len(self.nodes) - 1

    def add_table(
        self, table: Table, parent: int, count: float, rank_ratio: float, initial_offset: complex
    ) -> None:
        """Append the node of `table`, with omega at `initial_offset` from its center.

        The law occurs `count` times in the node at the index `parent`. `rank_ratio` is the parent's
        rank divided by the law's dimension.
        """
        # A Gauss rule in t loses all accuracy if the mean is far below the largest value.
        is_skewed = table.logarithmic and table.high - table.center > 3
        has_proxy = len(table.panels) >= _MIN_PANELS_FOR_PROXY and not is_skewed
        self.add_node(
            is_tabulated=1,
            parent=parent,
            start=self.panel_count,
            stop=self.panel_count + len(table.panels),
            support_length=table.support_length if has_proxy else 0.0,
            band_start=len(self.bands),
            band_stop=len(self.bands) + len(table.bands),
            count=count,
            rank_ratio=rank_ratio,
            center=table.center,
            low=table.low,
            high=table.high,
            initial_value=table.center + initial_offset,
        )
        panel_arrays = [prepare_panels(table)]
        if has_proxy:
            panel_arrays.append(table.proxy_panel)
        self.panel_arrays += panel_arrays
        self.panel_count += sum(map(len, panel_arrays))
        self.bands += table.bands

    def add_product(
        self, product: Product, initial_log_m: float, shift: float = 0.0, **branch_fields: object
    ) -> None:
        """Append the nodes of `product`, initialized far out on the negative axis.

        There m = -exp(`initial_log_m`). `shift` is added to the product's zeta, and `branch_fields`
        are the NODE fields of a residual branch.
        """
        rank = product.rank
        total_exponent = math.fsum(product.wishart_exponents.values())
        if not abs(total_exponent) > 1e-12 * product.factor_count:
            total_exponent = 0.0
        terms = _collect_terms(product, rank, total_exponent)
        is_truncated = any(_has_truncated_tail(factor, rank) for factor in product.factors)
        index = self.add_node(
            start=len(self.terms),
            stop=len(self.terms) + len(terms),
            rank=rank,
            shift=shift - math.log(rank),
            total_exponent=total_exponent,
            smooth_spread=product.smooth_spread,
            sparse_spread=product.sparse_spread,
            low=-_MAX_TAIL_V,
            high=_MAX_TRUNCATED_TAIL_V if is_truncated else _MAX_TAIL_V,
            initial_value=initial_log_m - math.log(rank),
            **branch_fields,
        )
        self.terms += terms
        for factor in product.factors:
            law = factor.law
            log_u = initial_log_m - math.log(factor.dimension)
            rank_ratio = _compute_rank_ratio(rank, factor.dimension)
            if isinstance(law, ResidualBlockLaw):
                self.add_product(
                    law.branch,
                    initial_log_m=log_u + law.branch.log_scale - law.log_mean,
                    shift=law.branch.log_scale,
                    parent=index,
                    count=factor.count,
                    rank_ratio=rank_ratio,
                    center=law.log_mean,
                )
            else:
                self.add_table(law.table, index, factor.count, rank_ratio, complex(-log_u, math.pi))

    def to_system(self, logarithmic: bool, width: float, factor_count: float) -> EquationSystem:
        """Return the system of the added nodes: a free product if `logarithmic`, else a free sum.

        `width` is the scale of the law in zeta, and `factor_count` sets the tolerance on masses.
        """
        nodes = np.array(self.nodes, NODE)
        nodes["mass_tolerance"][0] = 100 * estimate_mass_error(factor_count)
        return EquationSystem(
            nodes=nodes,
            terms=np.array(self.terms, float).reshape(-1, 3),
            panels=concatenate_panels(self.panel_arrays),
            bands=np.array(self.bands, float).reshape(-1, 2),
            logarithmic=logarithmic,
            width=width,
        )


def _compute_rank_ratio(rank: float, dimension: float) -> float:
    """Return `rank` / `dimension`, which is exactly 1 if they agree to rounding."""
    return 1.0 if dimension < rank * (1 + 1e-15) else rank / dimension


def _has_truncated_tail(factor: Factor, rank: float) -> bool:
    """Return whether `factor` limits the `rank`, and its table truncates an unbounded lower tail.

    Such a table ends abruptly, at a tail mass of 1e-20.
    """
    law = factor.law
    return (
        not isinstance(law, ResidualBlockLaw)
        and _compute_rank_ratio(rank, factor.dimension) == 1
        and law.table.low < -50
        and min(law.table.bands, default=(0,))[0] == -math.inf
    )


def _collect_terms(
    product: Product, rank: float, total_exponent: float
) -> list[tuple[float, float, float]]:
    """Return the closed-form terms of `product`: (rank ratio, exponent, potential weight).

    In the notation of equations.py, log(1 + m / a) = L_r - L_0 with r = `rank` / a, and L_1 = 0.
    `total_exponent` is the sum of the Wishart exponents of `product`.
    """
    # Each contribution is (dimension, exponent, potential weight). The first is the factor 1 + m.
    contributions = [
        (rows, exponent, -exponent * rows)
        for rows, exponent in [(1.0, 1.0), *product.wishart_exponents.items()]
    ]
    contributions += [
        (factor.dimension, 0.0, factor.count * factor.dimension)
        for factor in product.factors
        if not isinstance(factor.law, ResidualBlockLaw)
    ]
    terms = {0.0: [-total_exponent, -math.fsum(weight for _, _, weight in contributions)]}
    for dimension, exponent, weight in contributions:
        term = terms.setdefault(_compute_rank_ratio(rank, dimension), [0.0, 0.0])
        term[0] += exponent
        term[1] += weight
    terms.pop(1.0, None)
    return [(rank_ratio, exponent, weight) for rank_ratio, (exponent, weight) in terms.items()]


def _estimate_nonlinear_range(product: Product) -> float:
    """Return the distance in ln z above the mean of `product` at which its tail becomes linear."""
    factor_ranges = (
        _estimate_nonlinear_range(law.branch)
        if isinstance(law, ResidualBlockLaw)
        else law.table.high - law.table.center
        for law in (factor.law for factor in product.factors)
    )
    return max(factor_ranges, default=0.0) - math.log(product.rank)


def build_product_system(product: Product) -> EquationSystem:
    """Return the equations of `product`, in zeta = ln z - `product.log_scale`."""
    builder = _SystemBuilder()
    builder.add_product(product, initial_log_m=-_estimate_nonlinear_range(product) - 4.0)
    width = math.sqrt(product.spread) if 0 < product.spread < 1 else 1.0
    return builder.to_system(logarithmic=True, width=width, factor_count=product.factor_count)


def build_sum_system(summands: Sequence[tuple[Table, float]], width: float) -> EquationSystem:
    """Return the equations of the free sum of `summands`, which are pairs (table, count).

    zeta is z minus the sum of the tables' centers, and `width` is the scale of the sum.
    """
    imag_offset = 10 * max(table.high - table.low for table, _ in summands)
    builder = _SystemBuilder()
    root = builder.add_node(rank=1.0, initial_value=-1j * imag_offset)
    for table, count in summands:
        builder.add_table(table, root, count, rank_ratio=1.0, initial_offset=1j * imag_offset)
    factor_count = sum(count for _, count in summands)
    return builder.to_system(logarithmic=False, width=width, factor_count=factor_count)
