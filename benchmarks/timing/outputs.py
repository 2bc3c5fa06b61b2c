"""Timing cases for network files, plots and the paper's claims. These have no baseline."""

import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import isometry as iso
import isometry.torch as isot
from benchmarks.timing.case import TimingCase

SMALL_CLAIM_WIDTHS = (16, 32, 48)
LARGE_CLAIM_WIDTHS = (160, 320, 480)


def build_network(weight_scales: np.ndarray) -> iso.Network:
    """Return a network with one arctan layer for each `sigma_w` in `weight_scales`."""
    return iso.Network([iso.Dense(None, "arctan", sigma_w=scale) for scale in weight_scales])


def render_plot(plot_function: Callable, *results: object) -> None:
    """Plot `results` with `plot_function`, and render the figure as a PNG in memory."""
    figure = Figure()
    plot_function(*results, ax=figure.add_subplot())
    figure.savefig(io.BytesIO(), format="png")


def evaluate_claims(widths: Sequence[int]) -> list[iso.studies.Claim]:
    return [evaluate_claim(widths) for evaluate_claim in iso.studies.CLAIMS.values()]


def list_file_cases(directory: Path) -> Iterator[TimingCase]:
    for depth in (1000, 10_000):
        weight_scales = np.random.default_rng(3).uniform(0.9, 1.1, depth)
        network = build_network(weight_scales)
        yield TimingCase(f"Network of {depth:,} Dense", partial(build_network, weight_scales))
        yield TimingCase(f"predict, {depth:,} listed layers", partial(iso.predict, network))
        for path in (directory / "net.toml", directory / "net.json"):
            iso.save(network, path)
            label = f"{depth:,} layers, {path.suffix}"
            yield TimingCase(f"save, {label}", partial(iso.save, network, path))
            yield TimingCase(f"load, {label}", partial(iso.load, path))


def list_plot_cases() -> Iterator[TimingCase]:
    for size_name, scale in (("small", 1), ("large", 10)):
        network = iso.critical("erf", 12 * scale)
        model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(12 * scale)))
        arguments_by_plot = {
            "spectrum": (iso.predict(network), iso.simulate(network, 64, 2 * scale, seed=0)),
            "law": (iso.free_power(iso.laws.marchenko_pastur(0.7), 2 * scale),),
            "convergence": (iso.converge(network, [16, 32, 64], 2 * scale, seed=0),),
            "phase": (iso.phase_diagram("erf", 60 * scale, 60 * scale),),
            "propagation": (iso.propagate(network),),
            "report": (isot.diagnose(model, torch.randn(8, 16)),),
        }
        for name, arguments in arguments_by_plot.items():
            function = partial(render_plot, getattr(iso.plot, name), *arguments)
            yield TimingCase(f"plot.{name}, {size_name}", function)


def list_claim_cases() -> Iterator[TimingCase]:
    for widths in (SMALL_CLAIM_WIDTHS, LARGE_CLAIM_WIDTHS):
        yield TimingCase(f"all claims, widths to {widths[-1]}", partial(evaluate_claims, widths))
    claim = evaluate_claims(SMALL_CLAIM_WIDTHS)[0]
    yield TimingCase("plot.claim", partial(render_plot, iso.plot.claim, claim))


def list_cases() -> Iterator[TimingCase]:
    with tempfile.TemporaryDirectory() as directory:
        yield from list_file_cases(Path(directory))
    yield from list_plot_cases()
    yield from list_claim_cases()
