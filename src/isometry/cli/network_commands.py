"""The commands that take a network description: predictions, simulations and their comparison.

Typer shows each command's docstring as its help text, and names the flags after its parameters.
"""

import functools
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
lazy import numpy as np
lazy from numba.core import event

import isometry as iso
from isometry.cli.network_options import POSITION_FLAGS, add_network_flags
from isometry.cli.options import Json, Plot, Seed, Verbose, parse_numbers
from isometry.cli.output import (
    format_attention_phases,
    format_convergence,
    format_critical_line,
    format_log_mean,
    format_propagation,
    format_row,
    format_spectrum,
    print_json,
    serialize_spectrum,
    write_figure,
)
from isometry.cli.paths import check_figure_path, check_no_overwrite
from isometry.errors import InvalidInput
lazy from isometry.cli.cluster import open_executor
lazy from isometry.network.serialization import serialize_network
lazy from isometry.network.traversal import iterate_leaves

_CONVERGENCE_WIDTH_COUNT = 5  # A single --width N stands for N, N/2, ..., N/16.
_DEFAULT_PHASE_POINTS = 200
_DEFAULT_ATTENTION_POINTS = 12  # Each point propagates the whole network.
_DEFAULT_ACTIVATION = "tanh"
_DEFAULT_WEIGHTS = "orthogonal"
_DEFAULT_SIGMA_B_RANGE = "0,1"

# Typer evaluates annotations, and `iso.Network` would import NumPy for --help.
type NetworkArgument = Any
SampleWidth = Annotated[
    int | None, Option(help="Width of the input. [default: the network's, or 256]")
]
Trials = Annotated[int, Option(help="Number of independent networks to sample.")]
TrialDirectory = Annotated[
    Path | None,
    Option(metavar="DIRECTORY", help="Save finished trials here, and resume from them."),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run the trials on this Dask scheduler.")
]
Device = Annotated[str | None, Option(help="Simulate with PyTorch on this device, such as cuda.")]


@add_network_flags()
def run_predict(
    network: NetworkArgument,
    width: Annotated[int | None, Option(help="Width of the input. [default: infinite]")] = None,
    json: Json = False,
    plot: Plot = None,
    verbose: Verbose = 0,
) -> None:
    """Predict the spectrum at infinite or finite width."""
    _register_compilation_notice()
    if network.has_positions and width is not None:
        prediction = iso.predict(network.at_width(width))
    else:
        prediction = iso.predict(network, width)
    _output_spectrum(prediction, json, plot)


@add_network_flags()
def run_propagate(
    network: NetworkArgument,
    width: Annotated[int | None, Option(help="Width of the input.")] = None,
    json: Json = False,
    plot: Plot = None,
    verbose: Verbose = 0,
) -> None:
    """Predict the activation and gradient scale of each layer."""
    propagation = iso.propagate(network if width is None else network.at_width(width))
    if json:
        print_json(asdict(propagation))
    else:
        print(format_propagation(propagation))
    write_figure(plot, lambda ax: iso.plot.propagation(propagation, ax))


@add_network_flags()
def run_simulate(
    network: NetworkArgument,
    width: SampleWidth = None,
    trials: Trials = 1,
    seed: Seed = 0,
    output: TrialDirectory = None,
    scheduler: Scheduler = None,
    device: Device = None,
    json: Json = False,
    plot: Plot = None,
    verbose: Verbose = 0,
) -> None:
    """Compute the spectrum of randomly sampled networks."""
    with open_executor(scheduler) as executor:
        sample = iso.simulate(
            network, width, trials, seed, executor=executor, output=output, device=device
        )
    _output_spectrum(sample, json, plot)


@add_network_flags()
def run_verify(
    network: NetworkArgument,
    width: SampleWidth = None,
    trials: Trials = 4,
    seed: Seed = 0,
    output: TrialDirectory = None,
    scheduler: Scheduler = None,
    device: Device = None,
    json: Json = False,
    plot: Plot = None,
    verbose: Verbose = 0,
) -> None:
    """Compare the predicted spectrum with a simulation."""
    _register_compilation_notice()
    prediction = iso.predict(network)
    with open_executor(scheduler) as executor:
        sample = iso.simulate(
            network, width, trials, seed, executor=executor, output=output, device=device
        )
    if network.has_positions:  # Its spectrum depends on the head size, and so on the width.
        prediction = iso.predict(network.at_width(sample.input_width or sample.width))
    comparison = iso.compare(prediction, sample)
    trial_noun = "trials" if trials > 1 else "trial"
    sample_label = f"simulated: width {sample.width:,}, {trials:,} {trial_noun}"
    distances = f"KS {comparison.ks:.4f}, Wasserstein {comparison.wasserstein:.3g}"
    if json:
        print_json(
            {
                **asdict(comparison),
                "log_mean": prediction.log_mean,
                "spread": prediction.spread,
                "theory": serialize_spectrum(prediction),
                "sample": serialize_spectrum(sample),
            }
        )
    else:
        verdict = "yes" if comparison.consistent else "no"
        if comparison.note:
            verdict += f" ({comparison.note})"
        print(f"predicted\n{format_spectrum(prediction)}\n")
        print(f"{sample_label}\n{format_spectrum(sample)}\n")
        print(format_row("distance", distances))
        print(format_row("consistent", verdict))

    def draw_comparison(ax: Any) -> None:
        iso.plot.spectrum(prediction, sample, labels=["predicted", sample_label], ax=ax)
        ax.set_title(f"Depth {network.depth:,}: {distances}")

    write_figure(plot, draw_comparison)


@add_network_flags()
def run_converge(
    network: NetworkArgument,
    width: Annotated[
        str,
        Option(metavar="N,N,...", help="Widths to simulate. A single N means N/16, N/8, ..., N."),
    ] = "32,64,128,256,512",
    trials: Trials = 4,
    seed: Seed = 0,
    scheduler: Scheduler = None,
    device: Device = None,
    json: Json = False,
    plot: Plot = None,
    verbose: Verbose = 0,
) -> None:
    """Measure the rate of convergence to the infinite-width spectrum."""
    _register_compilation_notice()
    widths = parse_numbers("--width", width, int)
    if len(widths) == 1:  # The negations round each halved width up.
        widths = [-(-widths[0] // 2**exponent) for exponent in range(_CONVERGENCE_WIDTH_COUNT)]
    with open_executor(scheduler) as executor:
        study = iso.converge(network, widths, trials, seed, executor=executor, device=device)
    if json:
        print_json(asdict(study))
    else:
        print(format_convergence(study))
    write_figure(plot, lambda ax: iso.plot.convergence(study, ax))


@add_network_flags(exclude=("file", "input_variance", *POSITION_FLAGS), critical=True)
def run_critical(
    network: NetworkArgument,
    save: Annotated[
        Path | None, Option(metavar="FILE", help="Write the network as .toml or .json.")
    ] = None,
    json: Json = False,
    plot: Plot = None,
    verbose: Verbose = 0,
) -> None:
    """Find the weight and bias scales at which the mean of s^2 is 1."""
    _register_compilation_notice()
    prediction = iso.predict(network)
    criticality = network.criticality
    hidden_layer = _find_hidden_layer(network)
    parameters = {
        "sigma_w": hidden_layer.sigma_w,
        "sigma_b": hidden_layer.sigma_b,
        "input_variance": network.input_variance,
        "q_star": network.q_star,
        "branch_scale": criticality.branch_scale,
        "spread": criticality.spread if criticality.width else prediction.spread,
        "width": criticality.width,
    }
    if save is not None:
        iso.save(network, save)
    if json:
        print_json(
            {
                **parameters,
                "log_mean": prediction.log_mean,
                "slope": criticality.slope,
                "stable": criticality.stable,
                "input_range": criticality.input_range,
                "network": serialize_network(network),
            }
        )
    else:
        _print_critical_summary(parameters, prediction.log_mean, criticality)
    write_figure(plot, lambda ax: iso.plot.spectrum(prediction, ax=ax))


def run_phase(
    file: Annotated[
        Path | None, Argument(help="A network file with attention, to map its attention phases.")
    ] = None,
    activation: Annotated[
        str, Option(help="Activation function, such as relu or 'leaky_relu(0.2)'.")
    ] = _DEFAULT_ACTIVATION,
    weights: Annotated[
        str, Option(help="Weight distribution: orthogonal, gaussian, uniform or rademacher.")
    ] = _DEFAULT_WEIGHTS,
    sigma_w: Annotated[
        str | None,
        Option(metavar="LOW,HIGH", help="Range of sigma_w. [default: around the critical line]"),
    ] = None,
    sigma_b: Annotated[
        str, Option(metavar="LOW,HIGH", help="Range of sigma_b.")
    ] = _DEFAULT_SIGMA_B_RANGE,
    points: Annotated[
        int | None,
        Option(min=2, max=2000, help="Grid points per axis. [default: 200, or 12 for a file]"),
    ] = None,
    json: Json = False,
    plot: Plot = None,
    verbose: Verbose = 0,
) -> None:
    """Compute the phase diagram of an activation or of attention."""
    check_no_overwrite({"--plot": plot}, [file])
    check_figure_path(plot)
    diagram: Any
    if file is None:
        point_count = points or _DEFAULT_PHASE_POINTS
        diagram = iso.phase_diagram(
            activation,
            point_count if sigma_w is None else _parse_grid("--sigma-w", sigma_w, point_count),
            _parse_grid("--sigma-b", sigma_b, point_count),
            weights,
        )
    else:
        defaults = (_DEFAULT_ACTIVATION, _DEFAULT_WEIGHTS, None, _DEFAULT_SIGMA_B_RANGE)
        if (activation, weights, sigma_w, sigma_b) != defaults:
            raise InvalidInput(
                "--activation, --weights, --sigma-w and --sigma-b cannot be used with a network "
                f"file, got {file}"
            )
        point_count = points or _DEFAULT_ATTENTION_POINTS
        diagram = iso.attention_phases(iso.load(file), point_count, point_count)
    if json:
        print_json(asdict(diagram))
    else:
        print(format_critical_line(diagram) if file is None else format_attention_phases(diagram))
    write_figure(plot, lambda ax: iso.plot.phase(diagram, ax))


def _output_spectrum(spectrum: iso.Spectrum, as_json: bool, figure_path: Path | None) -> None:
    if as_json:
        print_json(serialize_spectrum(spectrum))
    else:
        print(format_spectrum(spectrum))
    write_figure(figure_path, lambda ax: iso.plot.spectrum(spectrum, ax=ax))


def _find_hidden_layer(network: iso.Network) -> iso.Dense:
    """Return the last nonlinear dense layer of `network`, or the first one if all are linear."""
    layers = [layer for layer, _ in iterate_leaves(network.layers) if isinstance(layer, iso.Dense)]
    nonlinear_layers = [layer for layer in layers if layer.activation.name != "linear"]
    return nonlinear_layers[-1] if nonlinear_layers else layers[0]


def _print_critical_summary(parameters: dict[str, Any], log_mean: float, criticality: Any) -> None:
    for name, value in parameters.items():
        if value is not None:
            print(format_row(name, f"{value:.12g}"))
    print(format_row("log_mean", format_log_mean(log_mean, precision=12, decimal_count=9)))
    if criticality.input_range:
        stability = "stable" if criticality.stable else "UNSTABLE"
        print(format_row("fixed point", f"{stability} (slope {criticality.slope:.6g})"))
        low, high = criticality.input_range
        tolerance = f"variances from {low:.4g} to {high:.4g} keep the mean of s^2 within 2x"
        print(format_row("input range", tolerance))


def _parse_grid(flag: str, text: str, point_count: int) -> Any:
    """Return `point_count` evenly spaced values over the range `text`, the value of `flag`."""
    bounds = parse_numbers(flag, text, float)
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] < math.inf:
        raise InvalidInput(f"{flag} must be a range LOW,HIGH with 0 <= LOW < HIGH, got {text!r}")
    return np.linspace(bounds[0], bounds[1], point_count)


@functools.cache
def _register_compilation_notice() -> None:
    """Print a notice on stderr the first time that Numba compiles, which a warm cache avoids."""

    class CompilationListener(event.Listener):  # type: ignore[misc]
        has_printed = False

        def on_start(self, compile_event: object) -> None:
            if not self.has_printed:
                message = "Compiling the solver. This happens once, and takes about 15 s."
                print(message, file=sys.stderr)
            self.has_printed = True

        def on_end(self, compile_event: object) -> None:
            pass

    event.register("numba:compile", CompilationListener())
