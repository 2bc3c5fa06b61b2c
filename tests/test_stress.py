"""Random networks and free convolutions. `--stress N` checks N networks and N / 5 convolutions.

A seed identifies a case, so the order of the random calls in this file must not change.
"""

import math

import numpy as np
import pytest
from scipy import stats

import isometry as iso
from isometry.network.activations import ACTIVATION_NAMES
from isometry.network.layers import BIAS_LAWS, WEIGHT_LAWS
from isometry.network.traversal import iterate_leaves
from isometry.theory.jacobian_factors import FactorAccumulator
from isometry.theory.traversal import build_step, compute_input_moments

from support.laws import assert_law_identities

ACTIVATIONS = [*ACTIVATION_NAMES, "leaky_relu(0.3)", "leaky_relu(-1)", "elu(2)", "sin(30)"]
# Difficult cases that always run: far tails, wide gaps, narrow peaks, and very many blocks.
HARD_NETWORK_SEEDS = (73, 145, 211, 461, 712, 917, 1024, 1472, 1768, 1905, 2310, 2836, 3245, 3489)
HARD_NETWORK_SEEDS += (3670, 4188, 4477, 5694, 5855, 5962, 6408, 6803, 7047, 7141, 8912, 9195)
HARD_NETWORK_SEEDS += (9335, 9943, 9953)
SLOW_NETWORK_SEEDS = (9784,)  # as costly as 30 others, so it runs only with --all
HARD_CONVOLUTION_SEEDS = (1048, 1691)
MAX_LOG_VARIANCE = 200  # the documented limit for the input of a bounded activation


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("stress")
    slow_seeds = SLOW_NETWORK_SEEDS if metafunc.config.getoption("all") else ()
    seeds_by_parameter = {
        "network_seed": {*range(count), *HARD_NETWORK_SEEDS, *slow_seeds},
        "convolution_seed": {*range(count // 5), *HARD_CONVOLUTION_SEEDS},
    }
    for name, seeds in seeds_by_parameter.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, sorted(seeds))


class NetworkSampler:
    """A seeded generator of random networks.

    Half of the seeds give scales from 1e-3 to 1e3. The others give scales near 1, where more of the
    networks can be simulated accurately.
    """

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.max_log10_scale = self.sample_choice([0.3, 3.0])
        self.has_widths = self.sample_bernoulli(0.3)

    def sample_choice(self, options):
        return options[self.rng.integers(len(options))]

    def sample_bernoulli(self, probability):
        return self.rng.random() < probability

    def sample_scale(self):
        return 10 ** self.rng.uniform(-self.max_log10_scale, self.max_log10_scale)

    def sample_width(self):
        return round(100 * 10 ** self.rng.uniform(-1, 1)) if self.has_widths else None

    def sample_singular_values(self):
        return [self.sample_choice([0.0, 1.0]), self.sample_scale(), self.sample_scale()]

    def sample_dense(self, width):
        weights = self.sample_choice(["orthogonal"] * 3 + [*WEIGHT_LAWS])
        has_singular_values = weights == "orthogonal" and self.sample_bernoulli(0.1)
        return iso.Dense(
            width,
            self.sample_choice(ACTIVATIONS),
            weights=weights,
            sigma_w=self.sample_scale(),
            sigma_b=self.sample_scale() * self.sample_choice([0.0, 0.3, 1.0]),
            biases=self.sample_choice(["gaussian"] * 5 + [*BIAS_LAWS]),
            norm=self.sample_choice([None] * 18 + ["layer", "rms"]),
            singular_values=self.sample_singular_values() if has_singular_values else None,
        )

    def sample_weightless_layers(self):
        options = [iso.Dropout(self.rng.uniform(0, 0.9)), iso.LayerNorm(), iso.RMSNorm()]
        return [layer for layer in options if self.sample_bernoulli(0.05)]

    def sample_stack(self, width, nesting_depth=0):
        """Return layers whose input and output both have `width`.

        `nesting_depth` is the number of enclosing residual blocks, which is at most 2.
        """
        layers = self.sample_weightless_layers()
        if self.sample_bernoulli(0.25):
            layers.append(self.sample_dense(self.sample_width()))
            layers += self.sample_weightless_layers()
            layers.append(self.sample_dense(width))
        elif nesting_depth < 2 and self.sample_bernoulli(0.3):
            branch = self.sample_stack(width, nesting_depth + 1)
            layers.append(iso.Residual(branch, self.sample_scale()))
            if nesting_depth:
                layers.append(self.sample_dense(width))
        else:
            layers.append(self.sample_dense(width))
        return layers + self.sample_weightless_layers()

    def sample_network(self):
        width = self.sample_width()
        body = self.sample_stack(width)
        depth = 1 if self.sample_bernoulli(0.3) else 10 ** self.rng.uniform(0, 6)
        repeat_count = max(1, int(depth / iso.Network(body, input_width=width).depth))
        layers = [iso.Repeat(body, repeat_count)]
        if self.sample_bernoulli(0.25):
            layers.append(self.sample_dense(self.sample_width()))
        return iso.Network(layers, input_width=width, input_variance=self.sample_scale() ** 2)


def sample_law(rng, is_nonnegative):
    def sample_scale(exponent=1.0):
        return 10 ** (exponent * rng.uniform(-2, 2))

    def sample_atom_location():
        scale = sample_scale()
        return scale if rng.random() < 0.8 else 0.0

    atom_count = rng.integers(1, 6)
    factories = [
        lambda: iso.laws.discrete(
            [sample_atom_location() for _ in range(atom_count)],
            [sample_scale() for _ in range(atom_count)],
        ),
        lambda: iso.laws.marchenko_pastur(sample_scale()),
        lambda: iso.laws.empirical(rng.gamma(sample_scale(0.3), sample_scale(), 20 * atom_count)),
        lambda: stats.uniform(sample_scale(), sample_scale()),
        lambda: stats.beta(0.3 + sample_scale(0.5), 0.3 + sample_scale(0.5)),
        lambda: stats.gamma(sample_scale(0.5)),
        lambda: stats.lognorm(sample_scale(0.2)),
        lambda: stats.pareto(sample_scale(0.3)),
    ]
    if not is_nonnegative:
        factories += [
            lambda: iso.laws.semicircle(sample_scale(), sample_scale()),
            lambda: stats.norm(-sample_scale(), sample_scale()),
            lambda: stats.t(sample_scale(0.15) + 0.5),
        ]
    return factories[rng.integers(len(factories))]()


def is_saturated(network):
    """Return whether a bounded activation in the trunk of `network` exceeds `MAX_LOG_VARIANCE`."""
    factors = FactorAccumulator()
    step = build_step(network.layers, network.input_width or 1, factors)
    step(compute_input_moments(network), 1.0)
    return any(
        max(visits[::2], default=0) > MAX_LOG_VARIANCE
        and not key.activation.compute_derivative([-1e9, 1e9]).round(9).any()
        for key, visits in factors.derivatives.items()
    )


def assert_quantiles_bracket_mean(spectrum):
    """Assert that the Riemann sums of the quantiles bracket the mean of `spectrum`.

    The mean comes from the layers' moments, so this detects a solver that is on the wrong root.
    """
    tails = 10.0 ** -np.arange(2, 7)
    probabilities = np.r_[tails[::-1], np.linspace(0.02, 0.98, 49), 1 - tails]
    law = spectrum.log_singular_values
    log_quantiles = 2 * np.r_[-np.inf, law.ppf(probabilities), law.support()[1]] - spectrum.log_mean
    log_masses = np.log(np.diff(np.r_[0, probabilities, 1]))
    tolerance = 1e-6 + 1e-14 * abs(spectrum.log_mean)
    assert np.logaddexp.reduce(log_masses + log_quantiles[:-1]) < tolerance
    assert np.logaddexp.reduce(log_masses + log_quantiles[1:]) > -tolerance


def assert_density_is_cdf_derivative(law):
    """Assert that central differences of `law.cdf`, computed from a potential, equal `law.pdf`."""
    zero_mass = law.atoms.get(-math.inf, 0.0)
    probabilities = np.linspace(0.0713, 0.9371, 9)  # a round probability may fall on an edge
    x = law.ppf(zero_mass + (1 - zero_mass) * probabilities)
    x = x[np.isfinite(x)]
    spacings = np.diff(np.unique(x))
    if not len(spacings):
        return
    max_step = min(1e-4 * np.median(spacings), 1e-5 / (law.pdf(x).max() + 1e-300))
    if max_step < 1e-10 * np.abs(x).max() or max_step < 1e-13:
        return
    x = x[[all(abs(point - atom) > 2 * max_step for atom in law.atoms) for point in x]]
    for step in max_step / 10.0 ** np.arange(4):  # use the largest on which a density is linear
        left, density, right = law.pdf([x - step, x, x + step])
        is_linear = np.abs(left + right - 2 * density) < 1e-5 * density
        if is_linear.any():
            break
    assert is_linear.any() or not density.any()  # the latter if every point is on an atom
    masses = law.cdf(x + step) - law.cdf(x - step)
    expected = 2 * step * density[is_linear]
    tolerance = 1e-11 + 10 * law.mass_error
    np.testing.assert_allclose(masses[is_linear], expected, rtol=1e-3, atol=tolerance)


def test_shallow_networks_agree_with_simulation(pytestconfig):
    """One comparison in twenty fails by chance, so the failures are tested against that rate."""
    verdicts = []
    for seed in range(pytestconfig.getoption("stress")):
        network = NetworkSampler(seed).sample_network()
        if network.depth > 4 or is_saturated(network):
            continue
        input_width = network.input_width or 1
        widths = [getattr(layer, "width", 0) or 0 for layer, _ in iterate_leaves(network.layers)]
        width = math.ceil(128 * input_width / max(input_width, *widths))
        sample = iso.simulate(network, width, 3, seed)
        comparison = iso.compare(iso.predict(network), sample)
        if not comparison.too_narrow:
            verdicts.append(comparison.consistent)
    print(f"{sum(verdicts)} of {len(verdicts)} are consistent")
    assert len(verdicts) >= 8
    assert verdicts.count(False) <= stats.binom.ppf(0.99, len(verdicts), 0.05)


def test_random_network_has_a_self_consistent_spectrum(network_seed):
    network = NetworkSampler(network_seed).sample_network()
    if is_saturated(network):
        with pytest.raises(iso.NotResolved, match="every unit is saturated"):
            iso.predict(network)
        return
    spectrum = iso.predict(network)
    assert_law_identities(spectrum.log_singular_values)
    if spectrum.log_mean > -math.inf:
        assert_density_is_cdf_derivative(spectrum.log_singular_values)
        assert_quantiles_bracket_mean(spectrum)


def test_random_convolution_is_self_consistent(convolution_seed):
    rng = np.random.default_rng(convolution_seed)
    is_product = rng.random() < 0.5
    operands = [sample_law(rng, is_nonnegative=is_product) for _ in range(rng.integers(2, 4))]
    if is_product and rng.random() < 0.2:
        operands[0] = iso.free_power(operands[0], 10 ** rng.uniform(0, 0.7))
    law = iso.free_product(*operands) if is_product else iso.free_sum(*operands)
    assert_law_identities(law)
    assert_density_is_cdf_derivative(law)
    if not is_product:  # the support of a sum lies within the sum of the supports
        low, high = np.sum([operand.support() for operand in operands], axis=0, dtype=float)
        assert low - 1e-9 * (1 + abs(low)) <= law.support()[0] <= law.support()[1]
        assert law.support()[1] <= high + 1e-9 * (1 + abs(high))
