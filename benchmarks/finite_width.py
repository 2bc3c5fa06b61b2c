"""Compare finite-width predictions, outliers and `compare` with simulations of random networks.

    python -m benchmarks.finite_width [accuracy] [coverage] [speed] [--first-seed SEED] [--count N]

accuracy  The pass rates of the predicted medians, standard deviations and outliers, and of
          `compare`. The checks of medians and standard deviations also allow for sampling error.
coverage  How many networks are too narrow to predict at width 128.
speed     The time of a prediction, against a simulation of the same accuracy.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import logsumexp

import isometry as iso
from benchmarks.harness import (
    add_selection_argument,
    create_parser,
    format_duration,
    format_pass_count,
    measure_seconds,
    print_header,
    print_row,
    print_table,
)
from isometry.network.activations import ACTIVATION_NAMES

MAX_SPREAD_PER_WIDTH = 5.0  # the documented range of `predict(network, width)`
# The cost of a case is trials * depth * (width^3 + OVERHEAD_WIDTH^3). The limit is about 2 s.
MAX_SIMULATION_COST = 1.5e9
OVERHEAD_WIDTH = 60
MIN_TRIAL_COUNT = 24
MAX_TRIAL_COUNT = 200

MEDIAN_TOLERANCE_IN_STDS = 0.5
MIN_MEDIAN_TOLERANCE = 0.05  # in ln s
STD_RELATIVE_TOLERANCE = 0.25
SAMPLING_STANDARD_ERRORS = 3  # added to both tolerances
MIN_OUTLIER_WIDTH = 64
OUTLIER_RELATIVE_TOLERANCE = 0.05
MIN_OUTLIER_TOLERANCE = 0.1  # in ln s
LOG_MEAN_OFFSET = math.log(1.25)  # of the incorrect prediction that `compare` must reject
MIN_DETECTABLE_STANDARD_ERRORS = 4

COVERAGE_WIDTH = 128
EQUIVALENT_TRIAL_COUNT = 32  # estimates a standard deviation to 25%, at two standard errors


def sample_depth(rng: np.random.Generator) -> int:
    """Return a depth from 2 to 1,000, sampled log-uniformly with `rng`."""
    return round(2 * 500 ** rng.random())


def sample_network(rng: np.random.Generator, depth: int) -> iso.Network:
    """Sample from `rng` an MLP of `depth` layers that is residual, critical or nearly critical."""
    activations = ["tanh", "relu", "gelu", "linear", *rng.choice(ACTIVATION_NAMES, 4)]
    activation = str(rng.choice(activations))
    weights = str(rng.choice(["orthogonal", "gaussian"]))
    selector = rng.random()
    if selector < 0.3:
        branch_scale = 10 ** rng.uniform(-0.5, 0.2) / math.sqrt(depth)
        norm = rng.choice([None, "rms"])
        return iso.mlp(depth, activation, weights=weights, residual=branch_scale, norm=norm)
    try:
        critical_network = iso.critical(activation, depth, weights=weights)
    except iso.NoCriticalPoint:
        return iso.mlp(depth, activation, weights=weights)
    if selector < 0.6 and critical_network.criticality.stable:
        return critical_network
    sigma_w = critical_network.sigma_w * rng.uniform(0.9, 1.1)
    sigma_b = rng.choice([0, 0.05, 0.3])
    return iso.mlp(depth, activation, weights=weights, sigma_w=sigma_w, sigma_b=sigma_b)


def sample_case(seed: int) -> tuple[iso.Network, int, int]:
    """Return a network, width and trial count for `seed`, costing at most `MAX_SIMULATION_COST`."""
    rng = np.random.default_rng(seed)
    while True:
        width = round(2 ** rng.uniform(4, 10))
        depth = sample_depth(rng)
        affordable_trial_count = int(MAX_SIMULATION_COST / depth / (width**3 + OVERHEAD_WIDTH**3))
        if affordable_trial_count < MIN_TRIAL_COUNT:
            continue
        network = sample_network(rng, depth)
        if iso.predict(network).spread <= MAX_SPREAD_PER_WIDTH * width:
            return network, width, min(affordable_trial_count, MAX_TRIAL_COUNT)


def check_singular_values(
    prediction: iso.Spectrum, trials: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each ln s in `trials` has the median and standard deviation of `prediction`.

    The two boolean arrays omit the singular values that are zero in any trial.
    """
    trial_count = len(trials)
    is_nonzero = np.isfinite(trials).all(axis=0)
    log_values = np.array(trials)[:, is_nonzero]
    std = log_values.std(axis=0, ddof=1)

    median_error = abs(prediction.typical[is_nonzero] - np.median(log_values, axis=0))
    median_standard_error = std * math.sqrt(math.pi / 2 / trial_count)
    median_tolerance = np.maximum(MEDIAN_TOLERANCE_IN_STDS * std, MIN_MEDIAN_TOLERANCE)
    median_tolerance += SAMPLING_STANDARD_ERRORS * median_standard_error

    std_error = abs(prediction.scatter[is_nonzero] - std)
    kurtosis = ((log_values - log_values.mean(axis=0)) ** 4).mean(axis=0) / (std**4 + 1e-300)
    relative_standard_error = np.sqrt((kurtosis.clip(3) - 1) / (4 * trial_count))
    std_tolerance = STD_RELATIVE_TOLERANCE + SAMPLING_STANDARD_ERRORS * relative_standard_error
    return median_error <= median_tolerance, std_error <= std_tolerance * std + 1e-9


def check_outliers(prediction: iso.Spectrum, trials: Sequence[np.ndarray]) -> Iterator[bool]:
    """Yield whether the lowest and highest outliers of `prediction` are the extremes of `trials`.

    A side of the bulk that has no predicted outlier yields nothing.
    """
    medians = np.median(trials, axis=0)
    outliers = prediction.outliers[np.isfinite(prediction.outliers)]
    low_outliers = outliers[2 * outliers < prediction.log_mean]
    high_outliers = outliers[2 * outliers > prediction.log_mean]
    for side_outliers, index in ((low_outliers, 0), (high_outliers, -1)):
        if len(side_outliers):
            tolerance = max(MIN_OUTLIER_TOLERANCE, OUTLIER_RELATIVE_TOLERANCE * abs(medians[index]))
            yield abs(side_outliers[index] - medians[index]) <= tolerance


def check_comparisons(
    prediction: iso.Spectrum, samples: dict[str, iso.Spectrum]
) -> Iterator[tuple[str, bool]]:
    """Yield the name and result of each check of `compare` on `samples`, which are keyed by label.

    `compare` must accept `prediction`. It must reject a mean that is 25% too high, if the sample
    has enough trials to detect that.
    """
    all_trials = max((sample.trials for sample in samples.values()), key=len)
    log_mean_std = np.std([logsumexp(2 * trial) for trial in all_trials])
    incorrect_prediction = replace(prediction, log_mean=prediction.log_mean + LOG_MEAN_OFFSET)
    for label, sample in samples.items():
        yield f"accepts the law, {label}", iso.compare(prediction, sample).consistent
        standard_error = log_mean_std / math.sqrt(len(sample.trials))
        if MIN_DETECTABLE_STANDARD_ERRORS * standard_error < LOG_MEAN_OFFSET:
            is_rejected = not iso.compare(incorrect_prediction, sample).consistent
            yield f"rejects an incorrect mean, {label}", is_rejected


def report_accuracy(first_seed: int, network_count: int) -> None:
    """Print the pass rate of each check over `network_count` cases, from `first_seed` on."""
    checks = defaultdict(list)
    for seed in range(first_seed, first_seed + network_count):
        network, width, trial_count = sample_case(seed)
        # With one seed, the smaller samples are the first trials of the largest.
        samples = {
            label: iso.simulate(network, width, count, seed)
            for label, count in {"1 trial": 1, "8 trials": 8, "all trials": trial_count}.items()
        }
        trials = samples["all trials"].trials
        prediction = iso.predict(network)
        median_checks, std_checks = check_singular_values(iso.predict(network, width), trials)
        checks["networks, every median"].append(median_checks.all())
        checks["networks, every scatter"].append(std_checks.all())
        checks["networks, both"].append(median_checks.all() and std_checks.all())
        checks["single values, median"].extend(median_checks)
        checks["single values, scatter"].extend(std_checks)
        if width >= MIN_OUTLIER_WIDTH:
            name = f"outliers, from width {MIN_OUTLIER_WIDTH}"
            checks[name].extend(check_outliers(prediction, trials))
        for name, has_passed in check_comparisons(prediction, samples):
            checks[name].append(has_passed)
    rows = [(name, format_pass_count(results)) for name, results in sorted(checks.items())]
    print_table(("check", "passed"), rows)


def report_coverage(network_count: int) -> None:
    """Print how many of `network_count` random networks are too narrow at `COVERAGE_WIDTH`."""
    is_too_narrow = []
    for seed in range(network_count):
        rng = np.random.default_rng(seed)
        network = sample_network(rng, sample_depth(rng))
        is_too_narrow.append(iso.predict(network).spread > MAX_SPREAD_PER_WIDTH * COVERAGE_WIDTH)
    print_table(("width", "too narrow"), [(COVERAGE_WIDTH, format_pass_count(is_too_narrow))])


def measure_prediction_seconds(networks: Sequence[iso.Network], width: int) -> float:
    """Return the minimum time of a prediction at `width` over `networks`."""
    return min(measure_seconds(partial(iso.predict, network, width)) for network in networks)


def report_prediction_times() -> None:
    """Print the time of a finite-width prediction, and its speedup over simulation."""
    # Each call gets a slightly different network, so that it cannot reuse a cached derivative law.
    factors = [1 + index / 1000 for index in range(11)]
    networks_by_name = {
        "critical tanh": [iso.critical("tanh", 32, spread=factor) for factor in factors],
        "tanh off its fixed point": [
            iso.mlp(32, sigma_w=1.05 * factor, sigma_b=0.01) for factor in factors
        ],
    }
    print_header("network", "width 512", "speedup over simulation", "width 4,096")
    for name, networks in networks_by_name.items():
        trial_seconds = measure_seconds(partial(iso.simulate, networks[0], 512, 4, seed=0)) / 4
        narrow_seconds = measure_prediction_seconds(networks[:6], 512)
        wide_seconds = measure_prediction_seconds(networks[6:], 4096)
        speedup = f"{EQUIVALENT_TRIAL_COUNT * trial_seconds / narrow_seconds:.0f}x"
        print_row(name, format_duration(narrow_seconds), speedup, format_duration(wide_seconds))


def main() -> None:
    parser = create_parser(__doc__)
    add_selection_argument(parser, "reports", ("accuracy", "coverage", "speed"))
    parser.add_argument("--first-seed", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--count", type=int, default=300, help="the number of networks")
    arguments = parser.parse_args()
    if "accuracy" in arguments.reports:
        report_accuracy(arguments.first_seed, arguments.count)
    if "coverage" in arguments.reports:
        report_coverage(arguments.count)
    if "speed" in arguments.reports:
        report_prediction_times()


if __name__ == "__main__":
    main()
