"""Timing cases for prediction and free probability, on one thread.

Each timed call builds its law again, so no call reuses the solution of an earlier one.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import freealg
import numpy as np
from scipy import stats
from threadpoolctl import threadpool_limits

import isometry as iso
from benchmarks.timing.case import TimingCase
from isometry.laws import discrete, marchenko_pastur, semicircle

type LawBuilder = Callable[[], iso.Law]

BASELINE_NAME = "T"  # the time unit of docs/performance.md
DENSITY_POINT_COUNT = 1000
ERROR_INTERVAL_COUNT = 200
QUADRATURE_ORDER = 20


def compute_baseline_density() -> np.ndarray:
    """Return freealg's Fuss-Catalan density of depth 2 at 1,000 points."""
    points = np.linspace(0.01, 6.7, DENSITY_POINT_COUNT)
    return freealg.distributions.FussCatalan(2).density(points)


def create_grid(law: iso.Law, point_count: int = DENSITY_POINT_COUNT) -> np.ndarray:
    """Return `point_count` equally spaced points over the central 98% of `law`'s finite values."""
    zero_mass = law.atoms.get(-math.inf, 0.0)
    lower, upper = law.ppf(zero_mass + (1 - zero_mass) * np.array([0.01, 0.99]))
    return np.linspace(lower, upper, point_count)


def compute_mass_error(law: iso.Law, grid: np.ndarray) -> float:
    """Return the largest difference of `law`'s integrated density and CDF on intervals of `grid`.

    The solver computes the CDF without integrating the density, so the two are independent.
    """
    nodes, weights = np.polynomial.legendre.leggauss(QUADRATURE_ORDER)
    edges = grid[:: len(grid) // ERROR_INTERVAL_COUNT]
    half_widths = np.diff(edges)[:, None] / 2
    masses = (half_widths * law.pdf(edges[:-1, None] + half_widths * (1 + nodes))) @ weights
    return np.abs(masses - np.diff(law.cdf(edges))).max()


def predict_log_law(network: iso.Network) -> iso.Law:
    """Return the predicted law of ln s for `network`."""
    return iso.predict(network).log_singular_values


def create_mlp_law_builder(*arguments, **options) -> LawBuilder:
    """Return a function that constructs `iso.mlp(*arguments, **options)` and predicts its law."""
    return lambda: predict_log_law(iso.mlp(*arguments, **options))


def create_critical_law_builder(depth: int) -> LawBuilder:
    """Return a function that predicts the law of a critical tanh network of `depth` layers.

    The search for the critical point runs here, so it is not timed.
    """
    return partial(predict_log_law, iso.critical("tanh", depth))


def create_density_case(
    name: str, build_law: LawBuilder, point_count: int = DENSITY_POINT_COUNT
) -> TimingCase:
    """Return the case `name`, which evaluates `build_law().pdf` at `point_count` points."""
    grid = create_grid(build_law(), point_count)
    return TimingCase(
        name,
        lambda: build_law().pdf(grid),
        BASELINE_NAME,
        compute_baseline_density,
        lambda _density, _baseline_density: compute_mass_error(build_law(), grid),
    )


def create_fuss_catalan_case(depth: int) -> TimingCase:
    """Return a density case for `depth` Gaussian linear layers, whose law has a closed form.

    With L = `depth` and an angle t in (0, pi / (L + 1)), the density of ln s at
    s^2 = sin((L + 1) t)^(L + 1) / (sin(t) sin(L t)^L) is 2 sin((L + 1) t) sin(t) / (pi sin(L t)).
    """
    angles = np.linspace(0.1, 0.99, DENSITY_POINT_COUNT) * math.pi / (depth + 1)
    log_sin = np.log(np.sin(angles))
    log_sin_depth = np.log(np.sin(depth * angles))
    log_sin_next = np.log(np.sin((depth + 1) * angles))
    points = ((depth + 1) * log_sin_next - log_sin - depth * log_sin_depth) / 2
    expected = 2 / math.pi * np.exp(log_sin_next + log_sin - log_sin_depth)
    build_law = create_mlp_law_builder(depth, "linear", weights="gaussian")
    return TimingCase(
        f"density, linear, depth {depth:,}",
        lambda: build_law().pdf(points),
        BASELINE_NAME,
        compute_baseline_density,
        lambda density, _: np.abs(density / expected - 1).max(),
    )


def create_quantile_case(name: str, build_law: LawBuilder) -> TimingCase:
    """Return a case that compares 100 quantiles of `build_law()` with 2,000 density values.

    `name` identifies the law in the case's label.
    """
    grid = create_grid(build_law(), 2000)
    levels = np.linspace(0.505, 0.995, 100)
    return TimingCase(
        f"100 quantiles, {name}",
        lambda: build_law().ppf(levels),
        "2,000 densities",
        lambda: build_law().pdf(grid),
        lambda quantiles, _: np.abs(build_law().cdf(quantiles) - levels).max(),
    )


def list_network_density_cases() -> Iterator[TimingCase]:
    for depth in (2, 1000):
        yield create_fuss_catalan_case(depth)
    for depth in (64, 10**6):
        build_law = create_mlp_law_builder(depth, "relu", sigma_w=2**0.5)
        yield create_density_case(f"density, ReLU, depth {depth:,}", build_law)
    for depth in (2, 32, 10**6):
        build_law = create_critical_law_builder(depth)
        yield create_density_case(f"density, critical tanh, depth {depth:,}", build_law)
    yield create_density_case(
        "density, critical tanh, 100,000 points", create_critical_law_builder(32), 100_000
    )
    for depth in (10_000, 100_000):
        build_law = create_mlp_law_builder(depth)
        yield create_density_case(f"density, {depth:,} tanh layers that all differ", build_law)
    for name, build_law in {
        "GELU, depth 12": create_mlp_law_builder(12, "gelu", sigma_w=1.45, sigma_b=0.2),
        "mish, depth 120": create_mlp_law_builder(120, "mish", sigma_w=1.5),
        "saturated erf, depth 5": create_mlp_law_builder(5, "erf", sigma_w=30.0),
        "a callable, depth 12": create_mlp_law_builder(12, np.arcsinh, sigma_b=0.2),
    }.items():
        yield create_density_case(f"density, {name}", build_law)
    residual_networks = ("tanh", 100), ("relu", 100), ("gelu", 100), ("elu", 1000), ("tanh", 10_000)
    for activation, depth in residual_networks:
        build_law = create_mlp_law_builder(depth, activation, residual=depth**-0.5)
        yield create_density_case(f"density, {depth:,} residual {activation} layers", build_law)


def list_law_method_cases() -> Iterator[TimingCase]:
    yield create_quantile_case("ReLU", create_mlp_law_builder(64, "relu"))
    yield create_quantile_case("critical tanh", create_critical_law_builder(32))
    network = iso.critical("softsign", 40)

    def call_method(name: str, *arguments):
        return getattr(iso.predict(network).eigenvalues, name)(*arguments)

    for point_count in (1000, 10_000):
        grid = create_grid(iso.predict(network).eigenvalues, point_count)
        transform_points = np.linspace(-0.3, 0.1, point_count // 10)
        for name, points in {
            "cdf": grid,
            "stieltjes": grid + 0.01j,
            "r_transform": transform_points,
            "s_transform": transform_points,
        }.items():
            yield TimingCase(f"{name}, {len(points):,} points", partial(call_method, name, points))
        yield TimingCase(f"rvs, {point_count:,}", partial(call_method, "rvs", point_count, 0))
    for order in (6, 60):
        yield TimingCase(f"moment {order}", partial(call_method, "moment", order))
        yield TimingCase(f"{order} free cumulants", partial(call_method, "free_cumulants", order))
    yield TimingCase("support", partial(call_method, "support"))
    yield TimingCase("mean of ln s", lambda: predict_log_law(network).mean())
    yield TimingCase(
        "activation, from a callable", lambda: iso.activation(lambda x: x / (1 + x * x))
    )


def list_free_convolution_cases() -> Iterator[TimingCase]:
    uniform = stats.uniform(1, 2)
    sample = np.random.default_rng(1).gamma(3, size=100_000)
    yield create_density_case(
        "uniform times Marchenko-Pastur", lambda: iso.free_product(uniform, marchenko_pastur(0.3))
    )
    for size in (10_000, 100_000):
        yield create_density_case(
            f"a sample of {size:,} times Marchenko-Pastur",
            lambda size=size: iso.free_product(sample[:size], marchenko_pastur(0.5)),
        )
    yield create_density_case(
        "free_power of two atoms", lambda: iso.free_power(discrete([1, 4]), 3.5)
    )
    yield create_density_case(
        "free_sum, normal and semicircle", lambda: iso.free_sum(stats.norm(), semicircle())
    )
    yield create_density_case(
        "free_sum of 20 uniform laws",
        lambda: iso.free_sum(*(stats.uniform(0, 1 + index / 7) for index in range(20))),
    )
    yield create_density_case(
        "deep_limit", lambda: iso.deep_limit("smooth", 2.0).log_singular_values
    )


def list_propagation_cases() -> Iterator[TimingCase]:
    for depth in (100, 10**6):
        yield TimingCase(
            f"critical, depth {depth:,}",
            partial(iso.critical, "erf", depth),
            compute_error=lambda network, _: abs(iso.predict(network).spread - 1),
        )
    yield TimingCase(
        "critical, 1,000 residual layers", partial(iso.critical, "tanh", 1000, residual=True)
    )
    for depth in (100, 1000):
        network = iso.mlp(depth, sigma_w=1.01)
        yield TimingCase(f"propagate, depth {depth:,}", partial(iso.propagate, network))
    network = iso.mlp(2, sigma_w=1.7, sigma_b=0.2)
    yield TimingCase("fixed_points", partial(iso.fixed_points, network))
    for size in (200, 600):
        yield TimingCase(
            f"phase_diagram, {size} x {size}", partial(iso.phase_diagram, "tanh", size, size)
        )


def list_cases() -> Iterator[TimingCase]:
    """Yield this suite's cases. The thread limit holds while the caller runs them."""
    with threadpool_limits(1):
        yield from list_network_density_cases()
        yield from list_law_method_cases()
        yield from list_free_convolution_cases()
        yield from list_propagation_cases()
