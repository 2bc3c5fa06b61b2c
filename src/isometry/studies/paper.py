"""Numerical experiments on the claims of Pastur's paper (arXiv:2201.04543).

Each experiment in `CLAIMS` takes `widths`, the widths to simulate, and an integer `seed`, and
returns a `Claim`. Most include a control: a similar statement that is false, and must fail.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.polynomial import hermite_e

from isometry.array_types import FloatArray
from isometry.free.operations import free_product
from isometry.laws.discrete_laws import Empirical, discrete
from isometry.network.designs import mlp
from isometry.network.network import Network
from isometry.simulation.ensemble import simulate
from isometry.simulation.matrices import haar
from isometry.spectrum.distances import compute_kolmogorov_distance
from isometry.studies.convergence import compute_trial_distances, converge
from isometry.theory.criticality import critical
from isometry.theory.prediction import predict

_DEFAULT_WIDTHS = (32, 64, 128, 256, 512, 1024)
_TRIALS_PER_WIDTH = 3

Curves = dict[str, tuple[FloatArray, FloatArray]]


@dataclass(frozen=True, eq=False)
class Claim:
    """The result of an experiment in `CLAIMS`, which `isometry.plot.claim` draws.

    Attributes:
        title: The statement that the experiment tests.
        x_label: The quantity on the horizontal axis.
        y_label: The quantity on the vertical axis.
        curves: The measurements that support the claim, as (x, y) arrays by label.
        controls: The same measurements for false statements, which must fail.
        exact: The theoretical values that `curves` should match.
        logarithmic: Whether both axes are logarithmic.

    Example:
        >>> list(CLAIMS["dropping_a_row"](widths=(8, 16)).exact)
        ['2 / n']
    """

    title: str
    x_label: str
    y_label: str
    curves: Curves
    controls: Curves = field(default_factory=dict)
    exact: Curves = field(default_factory=dict)
    logarithmic: bool = True


def _create_distance_claim(
    title: str,
    widths: Sequence[int],
    curves: dict[str, FloatArray],
    controls: dict[str, FloatArray] | None = None,
    exact: dict[str, FloatArray] | None = None,
) -> Claim:
    """Return the claim `title`, whose `curves` are Kolmogorov distances at `widths`.

    `controls` holds the negative controls, and `exact` the theoretical values. All three are keyed
    by label.
    """

    def to_curves(distances: dict[str, FloatArray] | None) -> Curves:
        return {label: (np.array(widths), values) for label, values in (distances or {}).items()}

    return Claim(
        title=title,
        x_label="width",
        y_label="Kolmogorov distance",
        curves=to_curves(curves),
        controls=to_curves(controls),
        exact=to_curves(exact),
    )


def _measure_distances(
    simulated: Network,
    predicted: Network,
    widths: Sequence[int],
    seed: int,
    decoupled: bool = False,
) -> FloatArray:
    """Return the mean distance of trials of `simulated` from the limit of `predicted`.

    There is one value for each of `widths`. `seed` seeds the trials, and `decoupled` is passed to
    `simulate`.
    """
    limit = predict(predicted).log_singular_values
    rng = np.random.default_rng(seed)
    samples = (
        simulate(simulated, width, _TRIALS_PER_WIDTH, rng, decoupled=decoupled) for width in widths
    )
    return np.array([np.mean(compute_trial_distances(limit, sample)) for sample in samples])


def _create_tanh_network(depth: int = 3, weights: str = "orthogonal") -> Network:
    return mlp(depth, "tanh", weights=weights, sigma_w=1.2, sigma_b=0.3)


def _check_almost_sure_convergence(widths: Sequence[int] = _DEFAULT_WIDTHS, seed: int = 0) -> Claim:
    """Check over `widths` that every trial converges to the limit, and not only their average.

    `seed` seeds the trials.
    """
    network = _create_tanh_network()
    study = converge(network, widths, trials=8, seed=seed)
    curves = {
        "worst of 8 draws": study.distances.max(axis=1),
        "best of 8 draws": study.distances.min(axis=1),
    }
    control = _measure_distances(network, _create_tanh_network(depth=6), widths, seed)
    return _create_distance_claim(
        f"Single draws converge, at rate {study.rate:.2f}",
        widths,
        curves,
        controls={"against the limit for depth 6": control},
    )


def _check_replacement(widths: Sequence[int] = _DEFAULT_WIDTHS, seed: int = 0) -> Claim:
    """Check equation (2.12) over `widths`: independent weights' derivatives give the same limit.

    `seed` seeds the trials.
    """
    network, deeper_network = _create_tanh_network(), _create_tanh_network(depth=6)
    coupled = _measure_distances(network, network, widths, seed)
    decoupled = _measure_distances(network, network, widths, seed, decoupled=True)
    control = _measure_distances(network, deeper_network, widths, seed, decoupled=True)
    return _create_distance_claim(
        "The slopes' dependence on the weights does not matter",
        widths,
        {
            "slopes from the layer's own weights": coupled,
            "slopes from an independent copy": decoupled,
        },
        controls={"against the limit for depth 6": control},
    )


def _check_functional_equation(widths: Sequence[int] = _DEFAULT_WIDTHS, seed: int = 0) -> Claim:
    """Check equation (1.19), m(z) = m_K(z^(1/L) Psi), with Psi = (m / (1 + m))^(1 - 1/L).

    Here L is the depth, m the moment generating function of s^2, and m_K that of
    K = (sigma_w phi')^2. Nothing is simulated, so `widths` and `seed` are unused.
    """
    depth = 8
    network = critical("tanh", depth, spread=0.5)
    law = predict(network).eigenvalues
    z = np.geomspace(0.01, 0.9, 30) / law.support()[1]
    m = -1 - law.stieltjes(1 / z).real / z
    nodes, masses = hermite_e.hermegauss(150)
    k = network.sigma_w**2 / np.cosh(math.sqrt(network.q_star or 0.0) * nodes) ** 4

    def compute_residuals(psi_base: FloatArray) -> FloatArray:
        scaled_k = np.outer(z ** (1 / depth) * psi_base ** (1 - 1 / depth), k)
        return np.abs(scaled_k / (1 - scaled_k) @ masses / masses.sum() - m).clip(1e-17)

    return Claim(
        title="Equation (1.19), with Psi inverted",
        x_label="z",
        y_label="residual",
        curves={"corrected": (z, compute_residuals(m / (1 + m)))},
        controls={"as printed": (z, compute_residuals((1 + m) / m))},
    )


def _check_one_layer_step(widths: Sequence[int] = _DEFAULT_WIDTHS, seed: int = 0) -> Claim:
    """Check over `widths` that K^(1/2) O R O^T K^(1/2) tends to the free product.

    This holds although K depends on O. `seed` seeds the trials.
    """
    rng = np.random.default_rng(seed)
    network = mlp(1, "tanh", sigma_b=0.3)
    r_values = [1.0, 6.0]
    limit = free_product(predict(network).eigenvalues, discrete(r_values))

    def sample_distance(width: int, is_rotated: bool) -> float:
        rotation = haar(width, seed=rng)
        x = rng.standard_normal(width)
        bias = network.sigma_b * rng.standard_normal(width)
        derivatives = network.activation.compute_derivative(rotation @ x + bias)
        basis = rotation if is_rotated else np.eye(width)
        factor = derivatives[:, None] * basis * np.sqrt(np.resize(r_values, width))
        return compute_kolmogorov_distance(limit, Empirical(np.linalg.svdvals(factor) ** 2))

    def measure_curve(is_rotated: bool) -> FloatArray:
        distances = [
            [sample_distance(width, is_rotated) for _ in range(_TRIALS_PER_WIDTH)]
            for width in widths
        ]
        return np.mean(distances, axis=1)

    return _create_distance_claim(
        "One layer multiplies freely",
        widths,
        {"K depends on O": measure_curve(is_rotated=True)},
        controls={"R not rotated": measure_curve(is_rotated=False)},
    )


def _extract_inner_factor(rotation: FloatArray) -> FloatArray:
    """Return O_(n-1) in `rotation` = V_n diag(O_(n-1), 1).

    V_n is the plane rotation that maps the last axis to the last column of `rotation`.
    """
    identity = np.eye(len(rotation))
    last_axis, last_column = identity[-1], rotation[:, -1]
    bisector = last_column + last_axis
    outer_factor = (
        identity
        - np.outer(bisector, bisector) / (1 + last_column[-1])
        + 2 * np.outer(last_column, last_axis)
    )
    return (outer_factor.T @ rotation)[:-1, :-1]


def _check_factorization(widths: Sequence[int] = _DEFAULT_WIDTHS, seed: int = 0) -> Claim:
    """Check that O_(n-1) is Haar for any V_n: for n = 4, its angle a has CDF (a - sin a) / pi.

    It samples `8 * max(widths)` rotations with `seed`.
    """
    rng = np.random.default_rng(seed)
    rotations = [haar(4, seed=rng) for _ in range(8 * max(widths))]
    cosines = [(np.trace(_extract_inner_factor(rotation)) - 1) / 2 for rotation in rotations]
    angles = np.arccos(np.clip(cosines, -1, 1))
    is_obtuse = np.array([rotation[-1, -1] < 0 for rotation in rotations])  # the angle of V_n
    grid = np.linspace(0, math.pi, 25)
    return Claim(
        title="O(4) = V diag(O(3), 1), with O(3) Haar",
        x_label="angle of O(3)",
        y_label="CDF",
        curves={
            "V turns by less than a right angle": (grid, Empirical(angles[~is_obtuse]).cdf(grid)),
            "V turns by more": (grid, Empirical(angles[is_obtuse]).cdf(grid)),
        },
        exact={"Haar on SO(3)": (grid, (grid - np.sin(grid)) / math.pi)},
        logarithmic=False,
    )


def _check_row_removal(widths: Sequence[int] = _DEFAULT_WIDTHS, seed: int = 0) -> Claim:
    """Check equation (3.25): removing the last row and column moves the spectrum by O(1/n).

    The size n takes each value in `widths`, and `seed` seeds the rotations.
    """
    rng = np.random.default_rng(seed)
    distances = []
    for width in widths:
        rotation = haar(width, seed=rng)
        column_scales = np.sqrt(np.linspace(1, 3, width))
        derivatives = np.diag(np.cosh(rotation[:, -1] * math.sqrt(width)) ** -2.0)
        inner_factor = _extract_inner_factor(rotation)
        outer_factor = np.c_[rotation[:, :-1] @ inner_factor.T, rotation[:, -1]]
        full = derivatives @ rotation * column_scales
        conjugated = outer_factor.T @ derivatives @ outer_factor
        reduced = conjugated[:-1, :-1] @ inner_factor * column_scales[:-1]
        laws = (Empirical(np.linalg.svdvals(matrix)) for matrix in (full, reduced))
        distances.append(compute_kolmogorov_distance(*laws))
    return _create_distance_claim(
        "One row and column matter as 1/n",
        widths,
        {"n x n against (n - 1) x (n - 1)": np.array(distances)},
        exact={"2 / n": 2 / np.array(widths)},
    )


def _check_universality(widths: Sequence[int] = _DEFAULT_WIDTHS, seed: int = 0) -> Claim:
    """Check over `widths` that all independent weights have the Gaussian limit.

    The bias law, in contrast, changes K. `seed` seeds the trials.
    """

    def create_biased_network(biases: str) -> Network:
        return mlp(3, "tanh", sigma_w=0.6, sigma_b=1.0, biases=biases)

    gaussian_network = _create_tanh_network(weights="gaussian")
    curves = {}
    for weights in ("uniform", "rademacher"):
        network = _create_tanh_network(weights=weights)
        curves[f"{weights} weights"] = _measure_distances(network, gaussian_network, widths, seed)
    for biases in ("uniform", "rademacher"):
        network = create_biased_network(biases)
        curves[f"{biases} biases"] = _measure_distances(network, network, widths, seed)
    control = _measure_distances(
        create_biased_network("rademacher"), create_biased_network("gaussian"), widths, seed
    )
    return _create_distance_claim(
        "Other laws of weights and biases",
        widths,
        curves,
        controls={"rademacher biases against the Gaussian limit": control},
    )


def _check_bounded_spread(widths: Sequence[int] = _DEFAULT_WIDTHS, seed: int = 0) -> Claim:
    """Check that orthogonal weights keep the spread at 1, while Gaussian ones add 1 per layer.

    The simulated width is the largest of `widths`, capped at 512. `seed` seeds the trials.
    """
    depths = np.array([2, 4, 8, 16, 32, 64])
    width = min(max(widths), 512)
    curves, exact = {}, {}
    for weights in ("orthogonal", "gaussian"):
        networks = [critical("tanh", depth, weights=weights) for depth in depths]
        predicted = [predict(network).spread for network in networks]
        simulated = [simulate(network, width, trials=2, seed=seed).spread for network in networks]
        exact[f"{weights}, predicted"] = depths, np.array(predicted)
        curves[f"{weights}, width {width}"] = depths, np.array(simulated)
    return Claim(
        title="Critical tanh networks with the spread nearest 1",
        x_label="depth",
        y_label="spread",
        curves=curves,
        exact=exact,
    )


CLAIMS: dict[str, Callable[..., Claim]] = {
    "almost_sure_convergence": _check_almost_sure_convergence,
    "replacement": _check_replacement,
    "functional_equation": _check_functional_equation,
    "one_layer_step": _check_one_layer_step,
    "factorisation": _check_factorization,
    "dropping_a_row": _check_row_removal,
    "universality": _check_universality,
    "bounded_spread": _check_bounded_spread,
}
