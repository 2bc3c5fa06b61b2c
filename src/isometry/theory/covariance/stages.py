"""The mean and the spread of a Jacobian over positions, from a forward and a backward pass.

Cut the network between two stages. Let C be the Gram matrix, over positions, of tangents propagated
from the input to the cut, and R that of gradients propagated back to it. Then tr C R is the sum of
the s^2. Weights make the two sides free with amalgamation over the positions. The sum of the s^4 is
therefore the sum of tr (C R)^2 / width over the cuts between weights, minus the same sum over the
skip connections. For one position this is the Fuss-Catalan number L + 1.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isometry.array_types import FloatArray
from isometry.theory.covariance.groups import (
    Gram,
    PositionGroups,
    ScaledGram,
    compute_within_group_variance,
)
from isometry.theory.covariance.linear_maps import LinearMap

_MAX_EXPONENT = 700.0  # exp overflows a little above this


@dataclass(frozen=True)
class WeightStage:
    """A weight matrix that multiplies the mean square of each entry by exp(`log_gain`).

    A convolution also averages a Gram matrix over its kernel, by the self-adjoint `gram_map`.
    """

    fan_in: int
    fan_out: int
    log_gain: float
    is_haar: bool
    gram_map: Callable[[Gram], Gram] = lambda gram: gram


@dataclass(frozen=True)
class UnitwiseStage:
    """A stage that applies to each unit its own, possibly random, matrix over the positions.

    Attributes:
        width: The number of units.
        gram_map: The map of the tangents' Gram matrix, divided by exp(`log_gain`).
        log_gain: ln of the scalar factor of that map.
        spread: The relative variance of the squared gain between units.
        excess_variance: The map from C to any further variance of the output's diagonal.
    """

    width: int
    gram_map: LinearMap
    log_gain: float = 0.0
    spread: float = 0.0
    excess_variance: Callable[[Gram], FloatArray] | None = None


@dataclass(frozen=True)
class ResidualStage:
    """A skip connection around `branch`, whose scale has the square exp(`log_gain`)."""

    width: int
    branch: Sequence[Stage]
    log_gain: float


type Stage = WeightStage | UnitwiseStage | ResidualStage


class Cut(NamedTuple):
    """The Gram matrices at a cut: `tangent` is C per unit, and `gradient` is R over all units."""

    tangent: ScaledGram
    gradient: ScaledGram

    @property
    def log_scale(self) -> float:
        return self.tangent.log_scale + self.gradient.log_scale


@dataclass(frozen=True)
class JacobianMoments:
    """The moments of a Jacobian, over as many singular values as the input has entries.

    Attributes:
        groups: The partition of the positions.
        cuts: The cut before each stage outside the branches, and the cut after the last stage.
        log_mean: ln E s^2.
        spread: Var(s^2) / (E s^2)^2.
        mode_fourth_moment: The part of E s^4 / (E s^2)^2 that the modes contribute.
    """

    groups: PositionGroups
    cuts: list[Cut]
    log_mean: float
    spread: float
    mode_fourth_moment: float

    def compute_mode_gains(self) -> FloatArray:
        """Return each mode's E s^2 relative to the overall mean, in descending order.

        The gains are those of the cut at which the largest gain is maximal.
        """

        def compute_gains(cut: Cut) -> FloatArray:
            tangent, gradient = (self.groups.to_mode_matrix(side.gram) for side in cut)
            eigenvalues = np.sort(np.linalg.eigvals(tangent @ gradient).real)[::-1]
            return eigenvalues * math.sqrt(_compute_squared_scale(cut.log_scale - self.log_mean))

        return max(map(compute_gains, self.cuts), key=lambda gains: gains[0])


class _ForwardRecord(NamedTuple):
    """The `tangent` at the input of a stage, and the records of the stage's `branch`, if any."""

    tangent: ScaledGram
    branch: list[_ForwardRecord]


def compute_jacobian_moments(
    groups: PositionGroups, stages: Sequence[Stage], input_width: int
) -> JacobianMoments:
    """Return the moments of the Jacobian that consists of `stages`.

    Its input has `input_width` units at each of the positions that `groups` partitions.
    """
    identity = groups.build_identity_gram()
    records = _propagate_tangent(groups, stages, ScaledGram(identity, 0.0))
    fan_outs = (stage.fan_out for stage in reversed(stages) if isinstance(stage, WeightStage))
    gradient = ScaledGram(identity, math.log(next(fan_outs, input_width) / input_width))
    log_mean = records[-1].tangent.log_scale + gradient.log_scale
    backward_pass = _BackwardPass(groups, input_width, log_mean)
    cuts, fourth_moment = backward_pass.propagate_gradient(stages, records, gradient)
    fourth_moment += backward_pass.compute_cut_term(cuts[0], input_width)
    spread = max(0.0, float(fourth_moment.sum()) - 1)
    return JacobianMoments(groups, cuts, log_mean, spread, float(fourth_moment[0]))


def _propagate_tangent(
    groups: PositionGroups, stages: Sequence[Stage], tangent: ScaledGram
) -> list[_ForwardRecord]:
    """Return a record for the input of each of `stages`, and one for their output.

    `tangent` is the Gram matrix, over `groups`, of the tangent at the first stage's input.
    """
    records = []
    for stage in stages:
        if isinstance(stage, ResidualStage):
            branch = _propagate_tangent(groups, stage.branch, tangent)
            records.append(_ForwardRecord(tangent, branch))
            tangent = _add_grams(tangent, branch[-1].tangent, stage.log_gain)
        else:
            records.append(_ForwardRecord(tangent, []))
            image = stage.gram_map(tangent.gram)
            tangent = groups.normalize_gram(image, tangent.log_scale + stage.log_gain)
    return [*records, _ForwardRecord(tangent, [])]


def propagate_within_groups(
    groups: PositionGroups, stages: Sequence[Stage], tangent: ScaledGram
) -> ScaledGram:
    """Return `tangent` after `stages`, keeping only its variance within `groups` at each stage."""
    for stage in stages:
        if isinstance(stage, ResidualStage):
            branch = propagate_within_groups(groups, stage.branch, tangent)
            tangent = _add_grams(tangent, branch, stage.log_gain)
        else:
            variances = compute_within_group_variance(stage.gram_map(tangent.gram)).clip(0)
            image = groups.build_identity_gram() * variances
            tangent = groups.normalize_gram(image, tangent.log_scale + stage.log_gain)
    return tangent


@dataclass(frozen=True)
class _BackwardPass:
    """The backward pass, which also sums the terms of E s^4 / (E s^2)^2.

    Each term is an array of two parts: that of the modes, and that within the groups.
    """

    groups: PositionGroups
    input_width: int
    log_mean: float

    def propagate_gradient(
        self, stages: Sequence[Stage], records: list[_ForwardRecord], gradient: ScaledGram
    ) -> tuple[list[Cut], FloatArray]:
        """Return the cuts around `stages`, and the sum of their terms, for an output `gradient`.

        `records` is the result of `_propagate_tangent` for `stages`.
        """
        cuts = [Cut(records[-1].tangent, gradient)]
        total = np.zeros(2)
        for stage, (tangent, branch_records) in zip(stages[::-1], records[-2::-1], strict=True):
            after = cuts[-1]
            gram = after.gradient.gram
            log_scale = after.gradient.log_scale + stage.log_gain
            if isinstance(stage, ResidualStage):
                branch_cuts, branch_total = self.propagate_gradient(
                    stage.branch, branch_records, ScaledGram(gram, log_scale)
                )
                before = Cut(tangent, _add_grams(after.gradient, branch_cuts[0].gradient, 0.0))
                total += branch_total + self.compute_cut_term(after, stage.width)
                total -= self.compute_cut_term(branch_cuts[-1], stage.width)
                total -= self.compute_cut_term(Cut(tangent, after.gradient), stage.width)
            elif isinstance(stage, WeightStage):
                before = Cut(tangent, self.groups.normalize_gram(stage.gram_map(gram), log_scale))
                isometric_fraction = 0.0
                if stage.is_haar:
                    isometric_fraction = stage.fan_out / max(stage.fan_in, stage.fan_out)
                total += (1 - isometric_fraction) * self.compute_cut_term(after, stage.fan_out)
            else:
                image = self.groups.apply_adjoint(stage.gram_map, gram)
                before = Cut(tangent, self.groups.normalize_gram(image, log_scale))
                total += self._compute_unitwise_term(stage, before, after)
            cuts.append(before)
        return cuts[::-1], total

    def compute_cut_term(self, cut: Cut, width: int) -> FloatArray:
        """Return tr (C R)^2 / `width` at `cut`, normalized like the fourth moment."""
        trace = self.groups.compute_trace_of_square(cut.tangent.gram, cut.gradient.gram)
        return self._normalize_term(trace, cut.log_scale, width)

    def _compute_unitwise_term(self, stage: UnitwiseStage, before: Cut, after: Cut) -> FloatArray:
        """Return the fourth-moment term of `stage`.

        The cuts `before` and `after` it count as one cut, with the mean of their terms.
        """
        if not stage.spread and not stage.excess_variance:
            return np.zeros(2)
        input_term = self.compute_cut_term(before, stage.width)
        output_term = self.compute_cut_term(after, stage.width)
        term = (1 + stage.spread) * (input_term + output_term) / 2 - input_term
        if stage.excess_variance:
            diagonal = stage.excess_variance(before.tangent.gram) * after.gradient.gram[-1] ** 2
            trace = np.array([diagonal.sum(), (self.groups.counts - 1) @ diagonal])
            log_scale = before.tangent.log_scale + after.gradient.log_scale + stage.log_gain
            term += self._normalize_term(trace, log_scale, stage.width)
        return term

    def _normalize_term(self, trace: FloatArray, log_scale: float, width: int) -> FloatArray:
        scale = _compute_squared_scale(log_scale - self.log_mean)
        return scale * trace / self.groups.position_count * self.input_width / width


def _compute_squared_scale(log_scale: float) -> float:
    return math.exp(min(2 * log_scale, _MAX_EXPONENT))


def _add_grams(first: ScaledGram, second: ScaledGram, log_gain: float) -> ScaledGram:
    """Return `first` + exp(`log_gain`) * `second`."""
    log_scale = float(np.logaddexp(first.log_scale, second.log_scale + log_gain))
    weight = math.exp(first.log_scale - log_scale) if log_scale > -math.inf else 1.0
    return ScaledGram(weight * first.gram + (1 - weight) * second.gram, log_scale)
