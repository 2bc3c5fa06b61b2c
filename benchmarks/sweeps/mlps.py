"""Sweeps of multilayer perceptrons on MNIST-1D. A depth counts the hidden layers, not the head."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from benchmarks.datasets import MNIST1D_CLASS_COUNT, MNIST1D_FEATURE_COUNT
from benchmarks.sweeps.points import SweepPoint, create_sweep
from benchmarks.sweeps.tasks import DIGIT_TASK

WIDTH = 64
RELU_GAIN = 2**0.5  # ReLU halves the mean square
DEAD_UNIT_BIAS = -100.0  # far below any preactivation, and more than Adam can undo in one run


def build_mlp(
    depth: int, *module_factories: Callable[[], nn.Module], width: int = WIDTH
) -> nn.Sequential:
    """Return `depth` linear layers of size `width` and a head, with the default initialization.

    Each hidden layer is followed by one module from each of `module_factories`.
    """
    model = nn.Sequential()
    fan_in = MNIST1D_FEATURE_COUNT
    for _ in range(depth):
        model.extend([nn.Linear(fan_in, width), *(factory() for factory in module_factories)])
        fan_in = width
    return model.append(nn.Linear(fan_in, MNIST1D_CLASS_COUNT))


def get_linear_layers(model: nn.Sequential) -> list[nn.Linear]:
    return [layer for layer in model if isinstance(layer, nn.Linear)]


def get_middle_layer(model: nn.Sequential) -> nn.Linear:
    hidden_layers = get_linear_layers(model)[:-1]
    return hidden_layers[len(hidden_layers) // 2]


def initialize_normal(weight: Tensor) -> None:
    """Fill `weight` with Gaussian entries of variance 1 / fan_in."""
    nn.init.kaiming_normal_(weight, nonlinearity="linear")


def initialize_orthogonal(weight: Tensor) -> None:
    """Fill `weight` with a scaled orthogonal matrix whose entries have mean square 1 / fan_in."""
    fan_out, fan_in = weight.shape
    nn.init.orthogonal_(weight, gain=max(1, fan_out / fan_in) ** 0.5)


def reinitialize_layers(
    model: nn.Sequential, initializer: Callable[[Tensor], None], gain: float
) -> nn.Sequential:
    """Return `model` with zero biases and weights from `initializer`, times `gain` if hidden."""
    layers = get_linear_layers(model)
    for layer in layers:
        layer.bias.zero_()
        initializer(layer.weight)
    for layer in layers[:-1]:
        layer.weight *= gain
    return model


def build_default_relu_mlp(depth: int) -> nn.Sequential:
    return build_mlp(depth, nn.ReLU)


def build_default_tanh_mlp(depth: int) -> nn.Sequential:
    return build_mlp(depth, nn.Tanh)


def build_kaiming_relu_mlp(depth: int, width: int = WIDTH) -> nn.Sequential:
    return reinitialize_layers(build_mlp(depth, nn.ReLU, width=width), initialize_normal, RELU_GAIN)


def build_orthogonal_tanh_mlp(depth: int, gain: float = 1) -> nn.Sequential:
    return reinitialize_layers(build_mlp(depth, nn.Tanh), initialize_orthogonal, gain)


def build_orthogonal_relu_mlp(depth: int) -> nn.Sequential:
    return reinitialize_layers(build_mlp(depth, nn.ReLU), initialize_orthogonal, RELU_GAIN)


def build_batch_norm_mlp(depth: int) -> nn.Sequential:
    return build_mlp(depth, partial(nn.BatchNorm1d, WIDTH), nn.ReLU)


def build_dropout_mlp(dropout_rate: float) -> nn.Sequential:
    model = build_mlp(20, nn.ReLU, partial(nn.Dropout, dropout_rate))
    return reinitialize_layers(model, initialize_normal, RELU_GAIN)


def build_with_scaled_layer(
    build_model: Callable[[int], nn.Sequential], scale: float
) -> nn.Sequential:
    """Return `build_model(8)` with the weight of its middle layer multiplied by `scale`."""
    model = build_model(8)
    get_middle_layer(model).weight *= scale
    return model


def build_with_dead_units(fraction: float) -> nn.Sequential:
    """Return a ReLU MLP in which `fraction` of the middle layer's units are never active."""
    model = build_kaiming_relu_mlp(4)
    get_middle_layer(model).bias[: round(fraction * WIDTH)] = DEAD_UNIT_BIAS
    return model


def build_with_identical_units(fraction: float) -> nn.Sequential:
    """Return a ReLU MLP in which `fraction` of each layer's units are copies of its first unit.

    The copies have equal incoming and outgoing weights and zero biases. They get equal gradients,
    so training cannot break the symmetry.
    """
    model = build_kaiming_relu_mlp(4)
    copies = slice(1, round(fraction * WIDTH))
    for layer, next_layer in pairwise(get_linear_layers(model)):
        layer.weight[copies] = layer.weight[:1]
        next_layer.weight[:, copies] = next_layer.weight[:, :1]
    return model


create_mlp_sweep = partial(create_sweep, DIGIT_TASK)

REFERENCE_POINT = SweepPoint(
    DIGIT_TASK, "MLP reference", "Kaiming ReLU, depth 4", partial(build_kaiming_relu_mlp, 4)
)
SWEEP_POINTS = [
    REFERENCE_POINT,
    SweepPoint(DIGIT_TASK, "MLP control", "linear classifier", partial(build_mlp, 0)),
    *create_mlp_sweep(
        "default ReLU", "depth", (2, 4, 6, 8, 10, 12, 16, 24, 50), build_default_relu_mlp
    ),
    *create_mlp_sweep("default tanh", "depth", (4, 8, 12, 16, 20, 30, 50), build_default_tanh_mlp),
    *create_mlp_sweep("Kaiming ReLU", "depth", (4, 8, 16, 24, 32, 50, 100), build_kaiming_relu_mlp),
    *create_mlp_sweep(
        "Kaiming ReLU, width 16", "depth", (8, 16, 32), partial(build_kaiming_relu_mlp, width=16)
    ),
    *create_mlp_sweep(
        "Kaiming ReLU, width 256", "depth", (32, 64), partial(build_kaiming_relu_mlp, width=256)
    ),
    *create_mlp_sweep(
        "orthogonal tanh, depth 12",
        "gain",
        (0.3, 0.45, 0.6, 0.8, 1, 1.5, 2.5, 4, 8),
        partial(build_orthogonal_tanh_mlp, 12),
    ),
    *create_mlp_sweep(
        "orthogonal tanh, depth 40",
        "gain",
        (0.7, 0.85, 1, 1.5, 2, 3),
        partial(build_orthogonal_tanh_mlp, 40),
    ),
    *create_mlp_sweep(
        "one tanh layer scaled down",
        "scale",
        (0.1, 1e-2, 1e-3, 1e-4, 1e-6, 0),
        partial(build_with_scaled_layer, build_orthogonal_tanh_mlp),
    ),
    *create_mlp_sweep(
        "one ReLU layer scaled up",
        "scale",
        (10, 30, 100, 1e3, 1e4),
        partial(build_with_scaled_layer, build_orthogonal_relu_mlp),
    ),
    *(
        SweepPoint(
            DIGIT_TASK,
            "input scaled",
            f"scale {scale:g}",
            partial(build_orthogonal_tanh_mlp, 12),
            input_scale=scale,
        )
        for scale in (1e-3, 1e-2, 0.1, 10, 30, 300)
    ),
    *create_mlp_sweep(
        "BatchNorm ReLU", "depth", (5, 10, 15, 20, 25, 30, 40, 60), build_batch_norm_mlp
    ),
    *create_mlp_sweep("dropout, depth 20", "p", (0, 0.1, 0.5), build_dropout_mlp),
    *create_mlp_sweep(
        "dead units", "fraction", (0.5, 0.75, 0.9, 0.95, 0.98, 1), build_with_dead_units
    ),
    *create_mlp_sweep(
        "identical units", "fraction", (0.5, 0.75, 0.9, 1), build_with_identical_units
    ),
]
