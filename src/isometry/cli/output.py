"""Prints a command's result as a text summary or as JSON, and saves its figure."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

lazy import numpy as np

lazy from isometry.atomic_files import write_atomically
lazy from isometry.plot.axes import save_figure
lazy from isometry.spectrum.formatting import format_exp, to_json_data
lazy from isometry.spectrum.sample import SampleSpectrum
lazy from isometry.spectrum.spectrum import FiniteSpectrum, Spectrum
lazy from isometry.studies.convergence import Convergence
lazy from isometry.theory.attention_phases import AttentionPhases
lazy from isometry.theory.phase_diagram import PhaseDiagram
lazy from isometry.theory.propagation import Propagation

_LABEL_WIDTH = 19
_MAX_ATOM_COUNT = 4
_MAX_LAYER_ROWS = 24  # The JSON has every layer.
_CRITICAL_LINE_ROWS = 9
_PROPAGATION_COLUMNS = (
    "layer", "activation mean square", "gradient mean square", "mean of s^2", "similarity",
    "entropy",
)  # fmt: skip
_QUANTILE_LEVELS = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
# The JSON's density spans these quantiles of the nonzero singular values.
_DENSITY_LEVELS = (0.001, 0.9999)
_DENSITY_POINT_COUNT = 201
_SAMPLE_FIELDS = ("log_mean_error", "spread_error", "width", "error")
_FINITE_WIDTH_FIELDS = (
    "width", "rank", "log_condition_number", "log_mean_scatter", "spread_scatter", "typical",
    "scatter",
)  # fmt: skip


def print_json(data: dict[str, Any]) -> None:
    """Print `data` as strict JSON, with null for every number that is not finite."""
    print(json.dumps(to_json_data(data), allow_nan=False))


def write_figure(path: Path | None, draw_figure: Callable[[Any], object]) -> None:
    """Save to `path`, unless that is None, the figure that `draw_figure` draws on new axes.

    Commands call this after printing their result, so a full disk loses only the figure.
    """
    if path is not None:
        with write_atomically(path) as temporary_path:
            save_figure(draw_figure, temporary_path, path.suffix[1:].lower())


def format_row(label: str, value: str) -> str:
    """Return a line of a summary, with `value` aligned in the column after `label`."""
    return f"{label:<{_LABEL_WIDTH - 1}} {value}"


def serialize_spectrum(spectrum: Spectrum) -> dict[str, Any]:
    """Return the JSON fields of `spectrum`, in which every location is a value of ln s."""
    law = spectrum.log_singular_values
    data = {
        "log_mean": spectrum.log_mean,
        "spread": spectrum.spread,
        "support": law.support(),
        "atoms": [
            {"log_singular_value": location, "mass": mass} for location, mass in law.atoms.items()
        ],
        "quantiles": dict(zip(map(str, _QUANTILE_LEVELS), law.ppf(_QUANTILE_LEVELS), strict=True)),
    }
    if isinstance(spectrum, SampleSpectrum):
        data |= {name: getattr(spectrum, name) for name in _SAMPLE_FIELDS}
        return data | {
            "trials": len(spectrum.trials),
            "log_singular_values": spectrum.log_singular_values.values,
        }
    data |= {"outliers": spectrum.outliers, "cdf_error": spectrum.cdf_error}
    if isinstance(spectrum, FiniteSpectrum):
        return data | {name: getattr(spectrum, name) for name in _FINITE_WIDTH_FIELDS}
    zero_mass = law.atoms.get(-math.inf, 0.0)
    if zero_mass == 1:
        return data
    low, high = law.ppf(zero_mass + (1 - zero_mass) * np.array(_DENSITY_LEVELS))
    grid = np.linspace(low, high, _DENSITY_POINT_COUNT)
    return data | {
        "bands": law.bands,
        "density": {"log_singular_value": grid, "pdf": law.pdf(grid), "cdf": law.cdf(grid)},
    }


def format_spectrum(spectrum: Spectrum) -> str:
    """Return the summary of `spectrum`: its moments, range, quantiles and largest atoms."""
    return "\n".join(format_row(label, value) for label, value in _list_spectrum_rows(spectrum))


def format_log_mean(log_mean: float, precision: int, decimal_count: int) -> str:
    """Format `log_mean` with `precision` significant digits.

    It is first rounded to `decimal_count` decimals, so that rounding error prints as 0.
    """
    return f"{round(log_mean, decimal_count):z.{precision}g}"


def _list_spectrum_rows(spectrum: Spectrum) -> Iterator[tuple[str, str]]:
    law = spectrum.log_singular_values
    log_mean = format_log_mean(spectrum.log_mean, precision=6, decimal_count=8)
    log_mean += _format_uncertainty(spectrum, "log_mean")
    yield "mean of s^2", f"{format_exp(spectrum.log_mean)}  (log_mean {log_mean})"
    yield "spread", f"{spectrum.spread:.6g}{_format_uncertainty(spectrum, 'spread')}"
    yield "range of s", " to ".join(map(format_exp, spectrum.effective_log_range))
    if isinstance(spectrum, FiniteSpectrum):
        smallest, largest = spectrum.scatter[[-spectrum.rank, -1]]
        yield (
            "std of ln s",
            f"{smallest:.2g} for the smallest nonzero s, {largest:.2g} for the largest",
        )
        yield "rank", f"{spectrum.rank:,} of {len(spectrum.typical):,}"
        yield "condition number", format_exp(spectrum.log_condition_number)
    elif len(spectrum.outliers):
        yield "outliers", "s = " + ", ".join(map(format_exp, spectrum.outliers))
    if spectrum.cdf_error:
        yield "approximate", f"the error of the CDF is up to {spectrum.cdf_error:.2g}"
    yield "s at 1, 50, 99%", ", ".join(map(format_exp, law.ppf([0.01, 0.5, 0.99])))
    if atoms := sorted(law.atoms.items(), key=lambda atom: -atom[1])[:_MAX_ATOM_COUNT]:
        descriptions = (f"{mass:.4g} at s = {format_exp(location)}" for location, mass in atoms)
        yield "atoms", ", ".join(descriptions)


def _format_uncertainty(spectrum: Spectrum, field: str) -> str:
    """Format the standard error of `field` in `spectrum`, or else its finite-width scatter."""
    scatter = getattr(spectrum, f"{field}_scatter", math.nan)
    uncertainty = getattr(spectrum, f"{field}_error", scatter)
    return f" +- {uncertainty:.2g}" if math.isfinite(uncertainty) else ""


def format_propagation(propagation: Propagation) -> str:
    """Return a table of the layers of `propagation`, subsampled for a deep network."""
    rows: list[tuple[str, ...]] = [_PROPAGATION_COLUMNS]
    for index in _select_layer_indices(len(propagation.chi)):
        rows.append(
            (
                str(index + 1),
                format_exp(propagation.log_power[index]),
                format_exp(propagation.log_gradient[index]),
                format_exp(propagation.log_mean[index]),
                _format_unless_nan(propagation.similarity[index]),
                _format_unless_nan(propagation.entropy[index]),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("   ".join(map(str.rjust, row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def _select_layer_indices(layer_count: int) -> list[int]:
    if layer_count <= _MAX_LAYER_ROWS:
        return list(range(layer_count))
    # Layers are selected in pairs because a transformer alternates attention and MLP blocks.
    even_indices = np.linspace(0, layer_count - 1, _MAX_LAYER_ROWS // 2).astype(int) // 2 * 2
    return [index for index in np.union1d(even_indices, even_indices + 1) if index < layer_count]


def _format_unless_nan(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.4g}"


def format_convergence(study: Convergence) -> str:
    """Return the Kolmogorov-Smirnov distance at each width of `study`, and the fitted rate."""
    lines = [
        format_row(
            f"width {width:,}",
            f"KS {distances.mean():.4f}  (from {distances.min():.4f} to {distances.max():.4f})",
        )
        for width, distances in zip(study.widths, study.distances, strict=True)
    ]
    rate = f"width^{-study.rate:.2f} +- {study.rate_error:.2f}" if study.constant else "exact"
    return "\n".join([*lines, format_row("rate", rate)])


def format_critical_line(diagram: PhaseDiagram) -> str:
    """Return points of the critical line of `diagram`, at evenly spaced values of sigma_b."""
    points = diagram.critical_line
    points = points[points[:, 1] <= diagram.sigma_b[-1]]
    if not len(points):
        return f"{diagram.activation} has no critical point in this range of sigma_b"
    targets = np.linspace(diagram.sigma_b[0], diagram.sigma_b[-1], _CRITICAL_LINE_ROWS)
    nearest_indices = np.abs(points[:, 1, None] - targets).argmin(axis=0)
    lines = [
        format_row(f"sigma_b {sigma_b:.4f}", f"sigma_w {sigma_w:.4f}")
        for sigma_w, sigma_b in points[np.unique(nearest_indices)]
    ]
    return "\n".join([f"the critical line of {diagram.activation}", *lines])


def format_attention_phases(diagram: AttentionPhases) -> str:
    """Return a grid that marks rank collapse and entropy collapse at each point of `diagram`."""
    lines = [
        "C: rank collapse of the tokens. F: frozen attention (entropy collapse).",
        "Rows are branch scales, and columns are logit scales.",
        format_row("branch scale", "".join(f"{scale:>6.2g}" for scale in diagram.logit_scale)),
    ]
    marks = np.where(diagram.collapsed, "C", "") + np.where(diagram.frozen, "F", "")
    for scale, row in zip(diagram.branch_scale[::-1], marks[::-1], strict=True):
        lines.append(format_row(f"{scale:.2g}", "".join(f"{mark or '.':>6}" for mark in row)))
    return "\n".join(lines)
