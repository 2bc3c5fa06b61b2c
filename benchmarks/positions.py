"""Compare predictions for transformers, CNNs and BatchNorm with randomly sampled networks.

    python -m benchmarks.positions [layers] [laws] [models] [speed] [--first-seed SEED]

layers  Each layer's mean square, cosine similarity and mean of s^2, against simulation.
laws    The CDF of the singular values, against the dense SVD of a simulated Jacobian.
models  The spread and largest singular value, against `measure` on library models.
speed   The time and memory of `predict` for large networks.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
lazy import torch
lazy import transformers

import isometry as iso
from benchmarks.harness import (
    MIB,
    add_selection_argument,
    create_parser,
    format_duration,
    format_pass_count,
    measure_peak_memory,
    measure_seconds,
    print_header,
    print_row,
)
from isometry.simulation.jacobians import FactorList
from isometry.simulation.rules import simulate_layers
from isometry.simulation.state import ForwardState, sample_input
from isometry.simulation.trial import Trial
from isometry.theory.propagation import group_layers
lazy import isometry.torch as isot

LAYER_NETWORK_COUNT = 30
LAYER_WIDTH = 1024
LAYER_TRIAL_COUNT = 6
PROBE_COUNT = 2
# A layer passes if it is within either of these bounds of the mean over trials.
MAX_LAYER_RELATIVE_ERROR = 0.03
MAX_STANDARD_ERRORS = 3

CDF_NETWORK_COUNT = 15
CDF_WIDTH = 64  # limited by the cost of a dense Jacobian
MAX_CDF_ERROR = 0.02
RESOLVED_LOG_RANGE = 25  # of ln s below the largest value; smaller values are rounding noise
JACOBIAN_CHUNK_COUNT = 32

MODEL_COUNT = 15
MODEL_TRIAL_COUNT = 3
MAX_MODEL_RELATIVE_ERROR = 0.15


def choose_option[T](rng: np.random.Generator, *options: T) -> T:
    """Sample one of `options` uniformly with `rng`, without converting it to a NumPy type."""
    return options[rng.integers(len(options))]


def sample_transformer(
    rng: np.random.Generator, width: int, head_size: int, token_counts: Sequence[int]
) -> iso.Network:
    choose = partial(choose_option, rng)
    return iso.transformer(
        depth=choose(2, 4, 6, 8),
        width=width,
        heads=width // head_size,
        tokens=choose(*token_counts),
        causal=choose(False, True),
        rotary=choose(False, True),
        qk_norm=choose(False, False, True),
        gated=choose(False, True),
        activation=choose(None, "relu", "gelu"),
        norm=choose("layer", "rms"),
        post_norm=choose(False, False, True),
        scaling=choose(None, None, "gpt2", "deepnorm"),
        logit_scale=10 ** rng.uniform(-0.6, 0.35),
        weights=choose("gaussian", "gaussian", "orthogonal"),
        input_similarity=choose(0.0, 0.3),
    )


def sample_cnn(rng: np.random.Generator) -> iso.Network:
    """Sample a CNN with 64 positions from `rng`: 64 pixels, or 32 pixels in a batch of 2."""
    choose = partial(choose_option, rng)
    activation = choose("relu", "tanh", "gelu")
    norm = choose(None, None, "batch")
    return iso.cnn(
        depth=choose(4, 8, 12),
        activation=activation,
        pixels=choose(32, (4, 8)) if norm else choose(64, (8, 8)),
        kernel=choose(3, 3, 5),
        padding=choose("zeros", "zeros", "circular"),
        weights="gaussian",
        sigma_w=1.1 if activation == "tanh" else 1.5,
        sigma_b=choose(0.0, 0.2),
        norm=norm,
        batch=2 if norm else None,
        residual=choose(None, None, 0.3),
    )


def sample_network(
    seed: int, width: int, head_size: int, token_counts: Sequence[int] = (64, 96, 128)
) -> iso.Network:
    """Return a random CNN if `seed` is a multiple of 3, and otherwise a random transformer.

    The transformer has `width` units, heads of size `head_size`, and one of `token_counts` as its
    sequence length.
    """
    rng = np.random.default_rng(seed)
    if seed % 3 == 0:
        return sample_cnn(rng)
    return sample_transformer(rng, width, head_size, token_counts)


def create_state(network: iso.Network, width: int, seed: int) -> ForwardState:
    """Return the simulator's initial state, from `seed`, for one sample of `network` at `width`."""
    trial = Trial(np.random.SeedSequence(seed), width / (network.input_width or 1))
    signal = sample_input(network, trial)
    return ForwardState(network, trial, signal, FactorList(signal.shape))


def simulate_layer_statistics(
    network: iso.Network, width: int, seed: int
) -> Iterator[tuple[float, float, float]]:
    """Simulate `network` at `width` with `seed`, and yield statistics for each row of `propagate`.

    They are the mean square, the cosine similarity and the mean of s^2.
    """
    state = create_state(network, width, seed)
    position_count = network.position_count
    pair_count = position_count * (position_count - 1)
    tangents = state.trial.rng.standard_normal((*state.signal.shape, PROBE_COUNT))
    tangents /= np.sqrt(np.mean(tangents**2))
    for layers in group_layers(network.layers):
        state = state.create_branch()
        simulate_layers(layers, state)
        tangents = state.jacobian.to_factor().apply(tangents)
        output = state.signal.to_values()
        mean_square = np.mean(output**2)
        cosine_sum = np.mean(output.sum(axis=0) ** 2) / mean_square - position_count
        yield mean_square, cosine_sum / pair_count, np.mean(tangents**2)


def report_layer_errors(first_seed: int) -> None:
    """Print how many layers `propagate` predicts within tolerance, for seeds from `first_seed`."""
    checks_by_network = []
    for seed in range(first_seed, first_seed + LAYER_NETWORK_COUNT):
        network = sample_network(seed, LAYER_WIDTH, head_size=64)
        propagation = iso.propagate(network)
        predicted = np.column_stack(
            [np.exp(propagation.log_power), propagation.similarity, np.exp(propagation.log_mean)]
        )
        samples = [
            list(simulate_layer_statistics(network, LAYER_WIDTH, trial_seed))
            for trial_seed in range(LAYER_TRIAL_COUNT)
        ]
        mean = np.mean(samples, axis=0)
        standard_error = np.std(samples, axis=0, ddof=1) / math.sqrt(LAYER_TRIAL_COUNT)
        tolerance = np.maximum(
            MAX_LAYER_RELATIVE_ERROR * abs(mean), MAX_STANDARD_ERRORS * standard_error
        )
        checks = abs(predicted - mean) <= tolerance
        checks_by_network.append(checks)
        print(seed, checks.all(axis=0), (predicted / mean)[-1].round(3), flush=True)
    print_header("quantity", "networks with every layer in tolerance", "layers in tolerance")
    for column, name in enumerate(("mean square", "similarity", "mean of s^2")):
        layer_checks = [checks[:, column] for checks in checks_by_network]
        print_row(
            name,
            format_pass_count([checks.all() for checks in layer_checks]),
            format_pass_count(np.concatenate(layer_checks)),
        )


def simulate_log_singular_values(network: iso.Network, width: int, seed: int) -> np.ndarray:
    """Return ln s, ascending, from the dense Jacobian of `network` at `width` with `seed`."""
    state = create_state(network, width, seed)
    input_shape = state.signal.shape
    input_size = math.prod(input_shape)
    simulate_layers(network.layers, state)
    basis = np.eye(input_size).reshape(*input_shape, -1)
    chunks = np.array_split(basis, JACOBIAN_CHUNK_COUNT, axis=-1)
    jacobian = np.concatenate(list(map(state.jacobian.to_factor().apply, chunks)), axis=-1)
    singular_values = np.linalg.svdvals(jacobian.reshape(input_size, -1))
    return np.log(singular_values.clip(1e-300))[::-1]


def report_cdf_errors(first_seed: int) -> None:
    """Print the Kolmogorov distances of predictions from samples, for seeds from `first_seed`."""
    distances = []
    for seed in range(first_seed, first_seed + CDF_NETWORK_COUNT):
        network = sample_network(seed, CDF_WIDTH, head_size=16, token_counts=[64])
        log_values = simulate_log_singular_values(network, CDF_WIDTH, seed)
        is_resolved = log_values > log_values[-1] - RESOLVED_LOG_RANGE
        empirical_cdf = (np.arange(len(log_values)) + 0.5) / len(log_values)
        predicted_cdf = iso.predict(network).log_singular_values.cdf(log_values[is_resolved])
        distances.append(abs(predicted_cdf - empirical_cdf[is_resolved]).max())
        print(seed, f"{distances[-1]:.3f}", flush=True)
    pass_count = format_pass_count([distance <= MAX_CDF_ERROR for distance in distances])
    print_header("quantity", "in tolerance", "median error", "maximum error")
    print_row("CDF", pass_count, f"{np.median(distances):.3f}", f"{max(distances):.3f}")


def build_library_model(config_seed: int, weight_seed: int) -> tuple[torch.nn.Module, torch.Tensor]:
    """Return a GPT-2, Llama, BERT, ViT or CNN and one input, as `config_seed` modulo 5 selects.

    `config_seed` also determines the configuration, and `weight_seed` the weights and the input.
    """
    rng = np.random.default_rng(config_seed)
    torch.manual_seed(weight_seed)
    depth = int(rng.integers(2, 6))
    token_count = int(rng.choice([64, 80]))
    options = {
        "hidden_size": 384,
        "num_hidden_layers": depth,
        "num_attention_heads": 6,
        "initializer_range": float(rng.uniform(0.015, 0.045)),
    }
    vocabulary_size = 9000
    token_ids = torch.randint(5, vocabulary_size, (1, token_count))
    text_options = options | {"vocab_size": vocabulary_size}
    match config_seed % 5:
        case 0:
            return transformers.GPT2Model(transformers.GPT2Config(**text_options)), token_ids
        case 1:
            config = transformers.LlamaConfig(intermediate_size=1024, **text_options)
            return transformers.LlamaModel(config), token_ids
        case 2:
            config = transformers.BertConfig(intermediate_size=1024, **text_options)
            return transformers.BertModel(config), token_ids
        case 3:
            config = transformers.ViTConfig(
                image_size=96, patch_size=12, intermediate_size=1024, **options
            )
            return transformers.ViTModel(config), torch.randn(1, 3, 96, 96)
        case _:
            activation = torch.nn.Tanh() if config_seed % 2 else torch.nn.ReLU()
            return build_convolution_stack(2 * depth, activation)


def build_convolution_stack(
    depth: int, activation: torch.nn.Module
) -> tuple[torch.nn.Module, torch.Tensor]:
    """Return `depth` Kaiming-initialized convolutions with `activation`, and an 8 x 8 input."""
    channel_count = 192
    layers = [
        torch.nn.Conv2d(channel_count, channel_count, 3, padding=1, bias=False)
        for _ in range(depth)
    ]
    for layer in layers:
        torch.nn.init.kaiming_normal_(layer.weight)
    modules = itertools.chain.from_iterable((layer, activation) for layer in layers)
    return torch.nn.Sequential(*modules), torch.randn(1, channel_count, 8, 8)


def compute_prediction_ratios(model: torch.nn.Module, x: torch.Tensor) -> tuple[float, float]:
    """Return predicted over measured values for `model` at `x`: the spread and the largest s."""
    prediction = iso.predict(isot.describe(model, x))
    measurement = isot.measure(model, x, method="lanczos")
    predicted_largest = math.exp(prediction.effective_log_range[1])
    return prediction.spread / measurement.spread, predicted_largest / measurement.largest


def report_model_errors(first_seed: int) -> None:
    """Print the errors of predictions for library models, for seeds from `first_seed`."""
    mean_ratios = []
    for seed in range(first_seed, first_seed + MODEL_COUNT):
        ratios = []
        for weight_seed in range(MODEL_TRIAL_COUNT):
            model, x = build_library_model(seed, weight_seed)
            ratios.append(compute_prediction_ratios(model, x))
        mean_ratios.append(np.exp(np.log(ratios).mean(axis=0)))
        print(seed, type(model).__name__, mean_ratios[-1].round(3), flush=True)
    print_header("quantity", "in tolerance", "median error", "maximum error")
    for name, errors in zip(("spread", "largest s"), abs(np.array(mean_ratios).T - 1), strict=True):
        pass_count = format_pass_count(errors <= MAX_MODEL_RELATIVE_ERROR)
        print_row(name, pass_count, f"{np.median(errors):.0%}", f"{errors.max():.0%}")


def predict_range_and_cdf(network: iso.Network) -> tuple[tuple[float, float], np.ndarray]:
    prediction = iso.predict(network)
    points = np.linspace(-10, 10, 200)
    return prediction.effective_log_range, prediction.log_singular_values.cdf(points)


def report_prediction_times() -> None:
    """Print the time and peak memory of a prediction for five large networks."""
    predict_range_and_cdf(iso.transformer(1, causal=True))  # a warm-up
    build_transformer = partial(iso.transformer, width=12288, causal=True, rotary=True, gated=True)
    networks = {
        "96 blocks, 2,048 tokens": build_transformer(96, tokens=2048),
        "960 blocks, 2,048 tokens": build_transformer(960, tokens=2048),
        "96 blocks, 131,072 tokens": build_transformer(96, tokens=2**17),
        "96 convolutions, 32 x 32": iso.cnn(96, weights="gaussian", sigma_w=2**0.5),
        "96 convolutions, 224 x 224": iso.cnn(96, pixels=(224, 224), weights="gaussian"),
    }
    print_header("network", "time", "memory")
    for name, network in networks.items():
        predict = partial(predict_range_and_cdf, network)
        seconds, peak_bytes = measure_peak_memory(partial(measure_seconds, predict))
        print_row(name, format_duration(seconds), f"{peak_bytes / MIB:.0f} MiB")


REPORTS = {
    "layers": report_layer_errors,
    "laws": report_cdf_errors,
    "models": report_model_errors,
    "speed": lambda _first_seed: report_prediction_times(),
}


def main() -> None:
    parser = create_parser(__doc__)
    add_selection_argument(parser, "reports", REPORTS)
    parser.add_argument("--first-seed", type=int, default=1000, help="default: %(default)s")
    arguments = parser.parse_args()
    for name in arguments.reports:
        REPORTS[name](arguments.first_seed)


if __name__ == "__main__":
    main()
