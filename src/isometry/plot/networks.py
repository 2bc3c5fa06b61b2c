"""Figures of signal propagation: phase diagrams and statistics by layer."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from isometry.errors import InvalidInput
from isometry.plot.axes import COLORS, CRIMSON, ORANGE, add_legend, escape_label, prepare_axes
from isometry.theory.attention_phases import COLLAPSE_SIMILARITY, FROZEN_ENTROPY, AttentionPhases
from isometry.theory.phase_diagram import PhaseDiagram
from isometry.theory.propagation import Propagation

# The depth scale diverges on the critical line, so the color scale is clipped to this range.
_DEPTH_SCALE_RANGE = (0.3, 300)
# Contour levels. Only those inside the range of the data are drawn.
_SPREAD_LEVELS = (0.01, 0.03, 0.1, 0.3, 0.6, 1.1, 1.3, 2, 3, 10)
_LOG10_MEAN_LEVELS = (-4, -1, 1, 4, 16)
_CONTOUR_LINE_WIDTH = 0.7
_LIGHT_GRAY = "0.85"
_DARK_GRAY = "0.15"
_CRITICAL_LINE_COLOR = "#e03c31"


def phase(diagram: PhaseDiagram | AttentionPhases, ax: Axes | None = None) -> Axes:
    """Draw the phase diagram `diagram` of an activation function or of attention.

    For an activation function, the color is the correlation depth scale, the contours are the
    spread per layer (the squared coefficient of variation of s^2), and the line is critical. For
    attention, the color is the cosine similarity between output tokens, the contours are the mean
    of s^2, and the hatched regions have rank collapse or attention entropy collapse.

    Args:
        diagram: The result of `phase_diagram` or `attention_phases`.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        InvalidInput: If an attention diagram has fewer than two values along an axis.

    Example:
        >>> import isometry as iso
        >>> from matplotlib.figure import Figure
        >>> diagram = iso.phase_diagram("relu", [1.0, 1.3], [0.0, 0.1])
        >>> phase(diagram, Figure().add_subplot()).get_title()
        'relu'
    """
    ax = prepare_axes(ax)
    if isinstance(diagram, AttentionPhases):
        _draw_attention_phases(ax, diagram)
    else:
        _draw_activation_phases(ax, diagram)
    return ax


def propagation(result: Propagation, ax: Axes | None = None) -> Axes:
    """Draw the predicted statistics of each layer in `result`, as base-10 logarithms.

    The curves are the pre-activation variance, and the mean and the spread (the squared coefficient
    of variation) of s^2 up to the layer. For a network with positions, they are the mean squares of
    the activations and the gradient, one minus the cosine similarity between positions, and the
    effective number of keys that attention averages over.

    Args:
        result: The result of `propagate`.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Example:
        >>> import isometry as iso
        >>> from matplotlib.figure import Figure
        >>> propagation(iso.propagate(iso.mlp(3)), Figure().add_subplot()).get_xlabel()
        'layer'
    """
    ax = prepare_axes(ax)
    with np.errstate(divide="ignore"):
        if np.isnan(result.spread).any():  # With positions, only the last spread is known.
            log_curves = {
                "activation mean square": result.log_power,
                "gradient mean square": result.log_gradient,
                "1 $-$ cosine similarity": np.log((1 - result.similarity).clip(0)),
                "effective number of keys": result.entropy,
            }
        else:
            log_curves = {
                "pre-activation variance $q$": result.log_q,
                "mean of $s^2$": result.log_mean,
                "spread": np.log(result.spread),
            }
    layer_numbers = np.arange(1, len(result.chi) + 1)
    for (label, log_values), color in zip(log_curves.items(), COLORS, strict=False):
        is_defined = ~np.isnan(log_values)
        if is_defined.any():
            log10_values = log_values[is_defined] / math.log(10)
            ax.plot(layer_numbers[is_defined], log10_values, color=color, label=label)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.set(xlabel="layer", ylabel=r"$\log_{10}$ of the value")
    add_legend(ax)
    return ax


def _draw_activation_phases(ax: Axes, diagram: PhaseDiagram) -> None:
    sigma_w, sigma_b = diagram.sigma_w, diagram.sigma_b
    is_exploding = np.isinf(diagram.q)
    depth_scale = np.ma.masked_array(diagram.depth_scale.clip(*_DEPTH_SCALE_RANGE), is_exploding)
    color_norm = LogNorm(*_DEPTH_SCALE_RANGE)
    mesh = ax.pcolormesh(
        sigma_w, sigma_b, depth_scale, norm=color_norm, cmap="viridis", rasterized=True
    )
    ax.figure.colorbar(mesh, ax=ax, label="correlation depth scale, in layers")
    if is_exploding.any():
        ax.set_facecolor(_LIGHT_GRAY)
        ax.fill([], [], color=_LIGHT_GRAY, label="exploding activations")
    is_two_dimensional = min(diagram.spread.shape) > 1
    if is_two_dimensional:
        _draw_spread_contours(ax, diagram, np.ma.masked_array(diagram.spread, is_exploding))
    if point_count := len(diagram.critical_line):
        ax.plot(
            *diagram.critical_line.T,
            "o" if point_count == 1 else "-",
            color=_CRITICAL_LINE_COLOR,
            label=r"critical: $\chi = 1$",
            clip_on=point_count > 1,
        )
    ax.set(xlabel=r"$\sigma_w$", ylabel=r"$\sigma_b$", title=escape_label(diagram.activation))
    if is_two_dimensional:
        ax.set(xlim=(sigma_w.min(), sigma_w.max()), ylim=(sigma_b.min(), sigma_b.max()))
    add_legend(ax, frameon=True, loc="upper left", facecolor="0.7", framealpha=0.9)


def _draw_spread_contours(ax: Axes, diagram: PhaseDiagram, spread: np.ma.MaskedArray) -> None:
    if not spread.count():
        return
    if levels := [level for level in _SPREAD_LEVELS if spread.min() < level < spread.max()]:
        contours = ax.contour(
            diagram.sigma_w,
            diagram.sigma_b,
            spread,
            levels,
            colors="white",
            linewidths=_CONTOUR_LINE_WIDTH,
        )
        ax.clabel(contours, fontsize="x-small", fmt="%g")
        ax.plot([], [], color="white", linewidth=_CONTOUR_LINE_WIDTH, label="spread per layer")


def _draw_attention_phases(ax: Axes, diagram: AttentionPhases) -> None:
    logit_scale, branch_scale = diagram.logit_scale, diagram.branch_scale
    if min(len(logit_scale), len(branch_scale)) < 2:
        raise InvalidInput(
            "diagram must have at least two values along each axis, got "
            f"{len(logit_scale)} logit scales and {len(branch_scale)} branch scales"
        )
    grid = (logit_scale, branch_scale)
    ax.set(xscale="log", xlabel="attention logit scale")
    ax.set(yscale="log", ylabel="residual branch scale")
    ax.set_xlim(logit_scale.min(), logit_scale.max())
    ax.set_ylim(branch_scale.min(), branch_scale.max())
    shading = ax.contourf(*grid, diagram.similarity.clip(0, 1), np.linspace(0, 1, 11), cmap="Blues")
    ax.figure.colorbar(shading, ax=ax, label="cosine similarity between output tokens")
    regions = (
        ("rank collapse", diagram.similarity - COLLAPSE_SIMILARITY, ORANGE, "//"),
        ("attention entropy collapse", FROZEN_ENTROPY - diagram.entropy, CRIMSON, "\\\\"),
    )
    for label, excess, color, hatch in regions:
        if excess.max() > 0:
            region = ax.contourf(*grid, excess, [0, excess.max()], colors="none", hatches=[hatch])
            region.set(edgecolor=color, linewidth=1.2)
            ax.fill([], [], fill=False, edgecolor=color, hatch=hatch, label=label)
    _draw_mean_contours(ax, diagram)
    add_legend(ax, frameon=True, loc="lower left", framealpha=0.9)


def _draw_mean_contours(ax: Axes, diagram: AttentionPhases) -> None:
    log10_mean = diagram.log_mean / math.log(10)
    levels = [level for level in _LOG10_MEAN_LEVELS if log10_mean.min() < level < log10_mean.max()]
    if levels:
        contours = ax.contour(
            diagram.logit_scale,
            diagram.branch_scale,
            log10_mean,
            levels,
            colors=_DARK_GRAY,
            linewidths=_CONTOUR_LINE_WIDTH,
            linestyles="solid",
        )
        ax.clabel(contours, fontsize="x-small", fmt=lambda level: f"$10^{{{level:g}}}$")
        ax.plot([], [], color=_DARK_GRAY, linewidth=_CONTOUR_LINE_WIDTH, label="mean of $s^2$")
