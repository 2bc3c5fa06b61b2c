"""The description of an executed plan for its report, with the theory's predictions for it."""

import math
from dataclasses import dataclass

import numpy as np

from isometry.conversion.conversion import convert_orthogonal_chain
from isometry.errors import IsometryError
from isometry.graph.activations import identify_block_activation
from isometry.graph.blocks import AffineBlock, AttentionBlock, RecurrentBlock, iterate_blocks
from isometry.graph.replay import Replay
from isometry.graph.tree import BlockTree, find_scaling_blocks
from isometry.initialization.calibration import CalibrationResult
from isometry.initialization.operating_points import compute_mirrored_boundary_terms
from isometry.initialization.plan import InitPlan
from isometry.theory.propagation import propagate

_MIN_REACHED_FRACTION = 0.99  # a spread below this fraction of the requested one is reported


@dataclass(frozen=True)
class PlanSummary:
    """The decisions of a plan, and the Jacobian statistics that they should give the hidden stack.

    Attributes:
        choices: One sentence for each decision.
        log_mean: The logarithm of the mean squared singular value, or NaN if it is not predicted.
        spread: The squared coefficient of variation of the squared singular values, or NaN.
    """

    choices: tuple[str, ...]
    log_mean: float = math.nan
    spread: float = math.nan


def summarize_plan(plan: InitPlan, calibration: CalibrationResult) -> PlanSummary:
    """Return the summary of `plan`, whose data-dependent steps gave `calibration`."""
    context = plan.context
    fractions = [
        fraction
        for branch, fraction in context.residuals.fractions.items()
        if any(map(context.selection.is_selected, find_scaling_blocks(branch)))
    ]
    points = plan.activation_plan.points.values()
    choices = list(dict.fromkeys(point.description for point in points))
    if fractions:
        choices += _describe_branches(fractions, context.spread)
    if stem := calibration.whitened_stem:
        choices.append(f"{stem.name!r} whitens the patches of x")
    if head_count := calibration.offset_head_count:
        choices.append(f"{head_count} attention heads start by attending to a neighboring token")
    elif not context.selection.kept:  # the theory assumes that every weight is random
        choices += _describe_attention_prediction(plan.tree, calibration.replay)
    if stem or head_count or not _is_predictable_stack(plan):
        return PlanSummary(tuple(choices))
    log_mean, spread = _predict_plain_stack(plan)
    return PlanSummary(tuple(choices), log_mean + sum(fractions), spread + 2 * sum(fractions))


def _describe_branches(fractions: list[float], requested_spread: float | None) -> list[str]:
    """Return sentences on residual branches whose mean squares are `fractions` of the stream's.

    A second sentence reports a total spread that was reduced below `requested_spread`.
    """
    ratios = " or ".join(dict.fromkeys(f"{fraction**0.5:.3g}" for fraction in fractions))
    sentences = [
        f"{len(fractions)} residual branches, each with {ratios} times the RMS of the residual "
        "stream"
    ]
    spread = 2 * sum(fractions)
    is_reduced = requested_spread and spread < requested_spread * _MIN_REACHED_FRACTION
    if is_reduced and max(fractions) < 1:
        sentences.append(
            f"the branches reach a spread of {spread:.2g}, not {requested_spread:g}: larger "
            "branches with outputs of one sign would create an outlier singular value"
        )
    return sentences


def _predict_plain_stack(plan: InitPlan) -> tuple[float, float]:
    """Return the `log_mean` and spread of the activations in `plan` outside residual branches."""
    all_points = plan.activation_plan.points
    enclosing_branches = plan.context.residuals.enclosing_branches
    blocks = [block for block in all_points if block not in enclosing_branches]
    points = [all_points[block] for block in blocks]
    if not points:
        return 0.0, 0.0
    if len({point.is_mirrored for point in points}) > 1:
        return math.nan, math.nan
    last_point = points[-1]
    # The stack starts at an activation, so it has one weight layer fewer than it has activations.
    log_mean = sum(point.log_chi for point in points) - 2 * math.log(last_point.sigma_w)
    spread = sum(point.spread for point in points)
    if len(points) > 1 and last_point.is_mirrored:
        # Both units of each pair are visible at the two ends, where the Jacobian has half rank.
        phi, _ = identify_block_activation(blocks[-1])
        extra_log_mean, extra_spread = compute_mirrored_boundary_terms(phi, last_point)
        log_mean = log_mean + 2 * extra_log_mean - math.log(2)
        spread = 2 * (spread + 2 * extra_spread) + 1
    return log_mean, spread


def _is_predictable_stack(plan: InitPlan) -> bool:
    """Return whether `plan.tree` is a plain or residual stack of untied layers of one width."""
    tree = plan.tree
    context = plan.context
    hidden_blocks = [block for block in tree.trunk[1:] if block not in tree.heads]
    widths = {tree.graph.get_channel_count(block.end) for block in hidden_blocks}
    layers = tree.get_blocks(AffineBlock)
    return (
        len(tree.chains) == 1
        and len(widths) <= 1
        and not tree.get_blocks(RecurrentBlock)
        and all(context.traits[block].is_predictable for block in hidden_blocks)
        and all(map(context.selection.is_selected, layers))
        and all(layer.weight_parameter_names for layer in layers)
        and all(tree.count_weight_uses(layer) == 1 for layer in layers)
        and all(max(layer.shape.stride, default=1) == 1 for layer in layers[1:])
    )


def _describe_attention_prediction(tree: BlockTree, replay: Replay) -> list[str]:
    """Return the prediction for the residual blocks of `tree`, if they contain all attention.

    The prediction is a list of at most one sentence, for the values that `replay` computes.
    """
    if not tree.has_attention:
        return []
    indices = [index for index, block in enumerate(tree.trunk) if block.is_residual]
    blocks = tree.trunk[indices[0] : indices[-1] + 1] if indices else ()
    if not set(tree.get_blocks(AttentionBlock)).issubset(iterate_blocks(blocks)):
        return []
    stream = tree.trunk[indices[0] - 1].end if indices[0] else tree.graph.start
    try:
        prediction = propagate(convert_orthogonal_chain(tree, replay, blocks, stream))
    except IsometryError:
        return []
    return [
        f"in theory the blocks have a spread of {prediction.spread[-1]:.2g}, give a cosine "
        f"similarity of {prediction.similarity[-1]:.2f} between tokens, and attend to at least "
        f"{math.exp(np.nanmin(prediction.entropy)):.2g} keys"
    ]
