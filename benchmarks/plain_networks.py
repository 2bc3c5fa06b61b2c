"""Train deep plain networks on MNIST-1D from each initialization, and compare their accuracy.

    python -m benchmarks.plain_networks [grid] [deepest] [--results FILE] [--figure FILE]

Every method searches the same learning rates. The best rate on the validation split, at seed 0, is
then run on two more seeds. Finished runs are stored in the results file, so the command resumes.
"""

import json
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import isometry.torch as isot
from benchmarks.datasets import (
    MNIST1D_CLASS_COUNT,
    MNIST1D_FEATURE_COUNT,
    Examples,
    load_mnist1d,
)
from benchmarks.harness import add_selection_argument, create_parser, print_header, print_row

WIDTH = 64
CHANNEL_COUNT = 16
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "gelu": nn.GELU, "linear": nn.Identity}
BASELINES = ("default", "kaiming", "orthogonal", "orthogonal, gain 1", "lsuv", "dks", "tat")
GRID_DEPTHS = (50, 200)

LEARNING_RATES = (3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
SEED_COUNT = 3
SEARCH_THREAD_COUNT = 4
BATCH_SIZE = 128
STEP_COUNT = 800
EVALUATION_INTERVAL = 100
EVALUATION_BATCH_SIZE = 500
CHANCE_ACCURACY = 1 / MNIST1D_CLASS_COUNT
MIN_USEFUL_ACCURACY = 0.12  # a run below this is at chance
MIN_STEPS_BEFORE_EARLY_STOP = 200


class TrainingCase(NamedTuple):
    """A network and the method that initializes it. `architecture` is "mlp" or "cnn"."""

    architecture: str
    depth: int
    activation: str
    method: str

    @property
    def step_count(self) -> int:
        return STEP_COUNT // 2 if self.depth == max(GRID_DEPTHS) else STEP_COUNT

    @property
    def is_plotted(self) -> bool:
        """Whether the figure shows this case, which then needs a full learning curve."""
        return self.depth not in GRID_DEPTHS or self.activation == "linear"


class SearchResult(NamedTuple):
    """The best learning rate, and its test accuracies with one row per seed."""

    learning_rate: float
    curves: np.ndarray


CONTROL_CASES = (
    TrainingCase("mlp", 50, "linear", "orthogonal"),
    TrainingCase("mlp", 2, "relu", "kaiming"),
)


class FunctionModule(nn.Module):
    """A module that applies a function without parameters."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def create_dks_activation(case: TrainingCase) -> Callable[[Tensor], Tensor]:
    """Return the activation of `case` as the `dks` package transforms it for DKS or TAT."""
    from dks.pytorch.activation_transform import get_transformed_activations

    def compose_layers(value: float, layer_map: Callable[[float], float]) -> float:
        for _ in range(case.depth):
            value = layer_map(value)
        return value

    name = case.activation
    if name == "gelu":
        name = "gelu_exact"
    elif name == "relu" and case.method == "tat":
        name = "leaky_relu"  # TAT replaces ReLU with a leaky ReLU
    activations = get_transformed_activations(
        [name], method=case.method.upper(), subnet_max_func=compose_layers
    )
    return activations[name]


def build_network(case: TrainingCase) -> nn.Sequential:
    """Return the network of `case` with PyTorch's default initialization."""
    create_activation = ACTIVATIONS[case.activation]
    if case.method in ("dks", "tat"):
        create_activation = partial(FunctionModule, create_dks_activation(case))
    if case.architecture == "mlp":
        model = nn.Sequential()
        for index in range(case.depth):
            in_features = WIDTH if index else MNIST1D_FEATURE_COUNT
            model.extend([nn.Linear(in_features, WIDTH), create_activation()])
        return model.append(nn.Linear(WIDTH, MNIST1D_CLASS_COUNT))
    model = nn.Sequential(nn.Unflatten(1, (1, MNIST1D_FEATURE_COUNT)))
    for index in range(case.depth):
        in_channels = CHANNEL_COUNT if index else 1
        model.extend([nn.Conv1d(in_channels, CHANNEL_COUNT, 3, padding=1), create_activation()])
    head = nn.Linear(MNIST1D_FEATURE_COUNT * CHANNEL_COUNT, MNIST1D_CLASS_COUNT)
    return model.extend([nn.Flatten(), head])


def initialize_with_gain(model: nn.Sequential, case: TrainingCase) -> None:
    """Give `model` zero biases, and the Gaussian or orthogonal weights of `case.method`.

    DKS and TAT get orthogonal weights of gain 1 from here, because the sampler of the `dks`
    package swaps fan-in and fan-out.
    """
    hidden_gain = 1.0
    if case.method in ("kaiming", "orthogonal"):
        nonlinearity = "relu" if case.activation == "gelu" else case.activation
        hidden_gain = nn.init.calculate_gain(nonlinearity)
    layers = [module for module in model if isinstance(module, nn.Linear | nn.Conv1d)]
    for layer in layers:
        nn.init.zeros_(layer.bias)
        gain = 1.0 if layer is layers[-1] else hidden_gain
        fan_in = layer.weight[0].numel()
        if case.method == "kaiming":  # equal to Xavier initialization for square layers
            nn.init.normal_(layer.weight, std=gain / math.sqrt(fan_in))
        else:
            # This factor preserves the variance in a layer that has more outputs than inputs.
            expansion_factor = math.sqrt(max(1, len(layer.weight) / fan_in))
            nn.init.orthogonal_(layer.weight, gain * expansion_factor)


def build_initialized_network(case: TrainingCase, x: Tensor, seed: int) -> nn.Sequential:
    """Return the network of `case`, initialized from `seed`. LSUV and `init_` use the batch `x`."""
    torch.manual_seed(seed)
    model = build_network(case)
    if case.method == "isometry":
        isot.init_(model, x, seed)
    elif case.method == "lsuv":
        from lsuv import lsuv_with_singlebatch

        lsuv_with_singlebatch(model, x, device=torch.device("cpu"), verbose=False)
    elif case.method != "default":
        initialize_with_gain(model, case)
    return model


@torch.no_grad()
def compute_accuracy(model: nn.Module, examples: Examples) -> float:
    inputs, labels = examples
    predictions = [model(batch).argmax(1) for batch in inputs.split(EVALUATION_BATCH_SIZE)]
    return int((torch.cat(predictions) == labels).sum()) / len(labels)


def train_network(case: TrainingCase, learning_rate: float, seed: int) -> dict:
    """Train `case`, and return its final "validation" accuracy and its "test" learning curve.

    Adam runs at `learning_rate`, and `seed` determines the weights and the batches.
    """
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # denormal gradients would make the steps many times slower
    splits = load_mnist1d()
    inputs, labels = splits.train
    model = build_initialized_network(case, inputs[:BATCH_SIZE], seed)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    generator = torch.Generator().manual_seed(seed)
    interval = EVALUATION_INTERVAL if case.is_plotted else case.step_count // 2
    curve = []
    for step in range(1, case.step_count + 1):
        indices = torch.randint(len(inputs), (BATCH_SIZE,), generator=generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[indices]), labels[indices]).backward()
        optimizer.step()
        if step % interval == 0:
            curve.append(compute_accuracy(model, splits.test))
            if curve[-1] < MIN_USEFUL_ACCURACY and step >= MIN_STEPS_BEFORE_EARLY_STOP:
                break
    curve += curve[-1:] * (case.step_count // interval - len(curve))  # pads after an early stop
    return {"validation": compute_accuracy(model, splits.validation), "test": curve}


class RunCache:
    """The results of `train_network`, stored in a JSON file. Several threads may share one."""

    def __init__(self, path: Path, executor: Executor) -> None:
        self.path = path
        self.executor = executor
        self.lock = Lock()
        self.results = json.loads(path.read_text()) if path.exists() else {}

    def get_or_train(self, case: TrainingCase, learning_rate: float, seed: int) -> dict:
        """Return the cached result for `case`, `learning_rate` and `seed`, training on a miss."""
        key = json.dumps([*case, learning_rate, seed])
        if key not in self.results:
            result = self.executor.submit(train_network, case, learning_rate, seed).result()
            with self.lock:
                self.results[key] = result
                self.path.write_text(json.dumps(self.results))
        return self.results[key]


def search_learning_rate(cache: RunCache, case: TrainingCase) -> SearchResult:
    """Hill-climb `LEARNING_RATES` to a local maximum of the validation accuracy of `case`.

    Runs are read from `cache`, which trains any that are missing.
    """

    def get_accuracy(index: int) -> float:
        return cache.get_or_train(case, LEARNING_RATES[index], 0)["validation"]

    index = LEARNING_RATES.index(3e-4 if case.depth <= 100 else 1e-4)
    while True:
        candidates = [i for i in (index, index - 1, index + 1) if 0 <= i < len(LEARNING_RATES)]
        best_index = max(candidates, key=get_accuracy)
        if get_accuracy(best_index) < MIN_USEFUL_ACCURACY:  # all at chance: try every lower rate
            best_index = max(range(index + 1), key=get_accuracy)
        if best_index == index or get_accuracy(best_index) < MIN_USEFUL_ACCURACY:
            break
        index = best_index
    learning_rate = LEARNING_RATES[index]
    curves = [cache.get_or_train(case, learning_rate, seed)["test"] for seed in range(SEED_COUNT)]
    return SearchResult(learning_rate, np.array(curves))


def list_grid_cases() -> Iterator[TrainingCase]:
    for depth in GRID_DEPTHS:
        for activation in ("tanh", "relu", "gelu"):
            for method in ("isometry", *BASELINES):
                if activation == "tanh" or method != "orthogonal, gain 1":
                    yield TrainingCase("mlp", depth, activation, method)
    yield from CONTROL_CASES


def list_deepest_cases() -> Iterator[TrainingCase]:
    for method in ("isometry", "default"):
        yield TrainingCase("mlp", 1000, "tanh", method)
    for method in ("isometry", "kaiming"):
        yield TrainingCase("cnn", 100, "relu", method)
    yield from CONTROL_CASES


def format_accuracy(accuracies: np.ndarray) -> str:
    """Return the mean and standard deviation of `accuracies`, in percent."""
    return f"{100 * accuracies.mean():.1f} ± {100 * accuracies.std(ddof=1):.1f}"


def format_suggested_learning_rate(case: TrainingCase) -> str:
    """Return the learning rate that `diagnose` suggests for `case`, or "" for a baseline."""
    if case.method != "isometry":
        return ""
    inputs, _ = load_mnist1d().train
    x = inputs[:BATCH_SIZE]
    return f"{isot.diagnose(build_initialized_network(case, x, 0), x).learning_rate:.2g}"


def print_results(results: dict[TrainingCase, SearchResult]) -> None:
    print_header(
        "network",
        "method",
        "learning rate",
        "accuracy at half the steps",
        "final accuracy",
        "suggested learning rate",
    )
    for case, (learning_rate, curves) in results.items():
        halfway_index = curves.shape[1] // 2 - 1
        print_row(
            f"{case.activation} {case.architecture} {case.depth}",
            case.method,
            f"{learning_rate:g}",
            format_accuracy(curves[:, halfway_index]),
            format_accuracy(curves[:, -1]),
            format_suggested_learning_rate(case),
        )


def get_curve_style(case: TrainingCase) -> tuple[str, str]:
    """Return the method's name in the legend and the line style for `case`."""
    if case.method == "isometry":
        return "init_", "-"
    if case in CONTROL_CASES:
        return "control", ":"
    return case.method, "--"


def save_learning_curves(results: dict[TrainingCase, SearchResult], path: Path) -> None:
    """Plot the mean and range over seeds of the curves in `results`, and save them to `path`."""
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), dpi=130, layout="constrained")
    ax = figure.add_subplot()
    steps = np.arange(0, STEP_COUNT + 1, EVALUATION_INTERVAL)
    for case, result in results.items():
        if not case.is_plotted:
            continue
        curves = 100 * np.insert(result.curves, 0, CHANCE_ACCURACY, axis=1)
        method, line_style = get_curve_style(case)
        label = f"{case.activation} {case.architecture.upper()}, depth {case.depth:,}: {method}"
        [line] = ax.plot(steps, curves.mean(0), line_style, label=label)
        ax.fill_between(steps, curves.min(0), curves.max(0), color=line.get_color(), alpha=0.15)
    ax.set(xlabel="Adam steps", ylabel="MNIST-1D test accuracy, %", ylim=(0, 100))
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    figure.savefig(path)


SUITES = {"grid": list_grid_cases, "deepest": list_deepest_cases}


def main() -> None:
    parser = create_parser(__doc__)
    add_selection_argument(parser, "suites", SUITES)
    parser.add_argument(
        "--results", type=Path, default=Path("training.json"), help="default: %(default)s"
    )
    parser.add_argument("--figure", type=Path, help="save the learning curves to this file")
    arguments = parser.parse_args()
    cases = list(dict.fromkeys(case for name in arguments.suites for case in SUITES[name]()))
    # Each search is sequential and runs in a thread. The training runs share a process pool.
    with (
        ProcessPoolExecutor(mp_context=get_context("spawn")) as process_pool,
        ThreadPoolExecutor(SEARCH_THREAD_COUNT) as thread_pool,
    ):
        search = partial(search_learning_rate, RunCache(arguments.results, process_pool))
        results = dict(zip(cases, thread_pool.map(search, cases), strict=True))
    print_results(results)
    if arguments.figure:
        save_learning_curves(results, arguments.figure)


if __name__ == "__main__":
    main()
