"""Time the predicted density of random networks that are off the critical line, on one thread.

    python -m benchmarks.off_critical [--count COUNT]

It prints the median, the 90th percentile and the maximum time in units of T, which is the time of
freealg's Fuss-Catalan density of depth 2.
"""

import numpy as np
from threadpoolctl import threadpool_limits

import isometry as iso
from benchmarks.harness import create_parser, measure_seconds, print_header, print_row
from benchmarks.timing.theory import compute_baseline_density, create_grid, predict_log_law
from isometry.network.activations import ACTIVATION_NAMES
from isometry.theory import activation_moments, derivative_law

FIRST_SEED = 1000
REPEAT_COUNT = 3


def sample_network(seed: int) -> iso.Network:
    """Return a random plain or residual MLP of depth 10 to 100. `seed` selects the activation."""
    rng = np.random.default_rng(seed)
    depth = int(10 ** rng.uniform(1, 2))
    return iso.mlp(
        depth,
        ACTIVATION_NAMES[seed % len(ACTIVATION_NAMES)],
        residual=depth**-0.5 if rng.random() < 0.5 else None,
        sigma_w=rng.uniform(0.9, 1.6),
        sigma_b=rng.choice([0, 0.1, 0.3]),
        weights=str(rng.choice(["orthogonal", "gaussian"])),
    )


def clear_activation_caches() -> None:
    """Discard the meshes that predictions with the same activation share."""
    derivative_law.build_table_layout.cache_clear()
    activation_moments.build_activation_map.cache_clear()


def measure_relative_times(network: iso.Network) -> tuple[float, float]:
    """Return the times of `network`'s density with cold and with warm caches, in units of T."""
    grid = create_grid(predict_log_law(network))

    def compute_density() -> np.ndarray:
        return predict_log_law(network).pdf(grid)

    cold_times, warm_times, baseline_times = [], [], []
    for _ in range(REPEAT_COUNT):
        clear_activation_caches()
        cold_times.append(measure_seconds(compute_density))
        warm_times.append(measure_seconds(compute_density))
        baseline_times.append(measure_seconds(compute_baseline_density))
    return min(cold_times) / min(baseline_times), min(warm_times) / min(baseline_times)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--count", type=int, default=95, help="the number of networks")
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().count)
    with threadpool_limits(1):
        times = np.array([measure_relative_times(sample_network(seed)) for seed in seeds])
    print_header("time", "median", "90th percentile", "maximum")
    for name, column in zip(("first call", "later calls"), times.T, strict=True):
        print_row(name, *(f"{ratio:.2g} T" for ratio in np.quantile(column, [0.5, 0.9, 1])))


if __name__ == "__main__":
    main()
