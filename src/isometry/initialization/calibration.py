"""The data-dependent steps of a plan: scaling of layers, and offset attention.

One forward replay executes each scaling step when it reaches the step's node, and continues with
the rescaled signal. It reads nothing on the host: its factors are transferred together at the end,
and then become edits of the staged values.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import partial

from isometry.array_types import Array
from isometry.graph.blocks import AffineBlock, iterate_blocks
from isometry.graph.primitives import Node
from isometry.graph.replay import Replay, choose_precision
from isometry.initialization.offset_attention import (
    NamedEdit,
    OffsetAttentionFitter,
    OffsetFit,
    create_offset_edits,
)
from isometry.initialization.plan import CalibrationStep, InitPlan, OffsetAttentionStep
from isometry.initialization.recipes import Edit, Scale, promote_array
from isometry.initialization.staging_area import StagingArea
from isometry.initialization.whitening import whiten_stem


@dataclass(frozen=True)
class CalibrationResult:
    """The outcome of `calibrate_parameters`.

    Attributes:
        replay: An evaluator of the model with the staged parameters.
        whitened_stem: The convolution that was whitened, if any.
        offset_head_count: The number of attention heads that attend to a fixed offset.
    """

    replay: Replay
    whitened_stem: AffineBlock | None
    offset_head_count: int


def calibrate_parameters(plan: InitPlan, staging: StagingArea) -> CalibrationResult:
    """Execute the data-dependent steps of `plan`, and add the resulting edits to `staging`."""
    graph = plan.tree.graph
    backend = graph.backend
    is_whitened = whiten_stem(plan, staging)
    replay = Replay(graph, choose_precision(graph), staging.get_overrides(plan.staged_nodes))
    with backend.use_precision(replay.precision):
        factors, fits = backend.to_host(backend.run_program(partial(_run_pass, plan, replay)))
    for step, factor in zip(_get_distinct_steps(plan), factors, strict=True):
        for name, edit in _create_scaling_edits(step, float(factor)):
            staging.add_edit(name, edit)
    head_count = 0
    for offset_step, fit in zip(plan.offset_attention_steps.values(), fits, strict=True):
        if fit.is_accepted:
            head_count += offset_step.head_count // 2
            for name, edit in create_offset_edits(offset_step, fit):
                staging.add_edit(name, edit)
    replay = Replay(graph, replay.precision, staging.get_overrides(plan.staged_nodes))
    return CalibrationResult(replay, plan.stem if is_whitened else None, head_count)


def _create_scaling_edits(step: CalibrationStep, factor: Array | float) -> list[NamedEdit]:
    return [
        (destination.name, Edit(Scale(destination.indices, destination.offset), (factor,)))
        for destination in step.destinations
    ]


def _get_distinct_steps(plan: InitPlan) -> list[CalibrationStep]:
    """Return the scaling steps of `plan`, with only one for all the uses of a tied weight."""
    steps = {step.key: step for steps in plan.calibration_steps.values() for step in steps}
    return list(steps.values())


def _list_required_nodes(step: OffsetAttentionStep) -> list[Node]:
    return [*step.inputs, step.attention.operands[-1], *step.attention.score_inputs]


def _run_pass(plan: InitPlan, replay: Replay) -> tuple[list[Array], list[OffsetFit]]:
    """Return the factor of each distinct scaling step of `plan`, and each offset step's fit."""
    state = _CalibrationPass(plan, replay)
    replay.evaluate(replay.graph.outputs, hook=state.process_node)
    factors = [state.factors[step.key] for step in _get_distinct_steps(plan)]
    return factors, [state.fits[node] for node in plan.offset_attention_steps]


class _CalibrationPass:
    """The state of the forward replay that executes a plan's scaling and offset attention steps.

    A factor scales the signal and not the weight, since the replay may read a tied weight again.

    Attributes:
        factors: The factor of each executed scaling step, by its key.
        fits: The result of each executed offset step, by the end of its block.
    """

    def __init__(self, plan: InitPlan, replay: Replay) -> None:
        self.factors: dict[Hashable, Array] = {}
        self.fits: dict[Node, OffsetFit] = {}
        self._plan = plan
        self._replay = replay
        self._xp = replay.backend.xp
        self._offset_fitter = OffsetAttentionFitter(plan, replay)
        # Later steps need the mean squares of some nodes, and the values of others.
        self._mean_squares: dict[Node, Array] = {}
        self._retained_values: dict[Node, Array] = {}
        self._reference_counts: Counter[Node] = Counter()
        for steps in plan.calibration_steps.values():
            for step in steps:
                for node in filter(None, (step.stream, *(step.averaging_nodes or ()))):
                    self._mean_squares[node] = math.nan
                if step.layer:
                    self._reference_counts.update(step.layer.operands)
        for offset_step in plan.offset_attention_steps.values():
            self._reference_counts.update(_list_required_nodes(offset_step))

    def process_node(self, node: Node, value: Array) -> Array:
        """Execute the steps at `node`, and return its `value` under the updated parameters."""
        if offset_step := self._plan.offset_attention_steps.get(node):
            value = self._execute_offset_step(offset_step, value)
        for step in self._plan.calibration_steps.get(node, ()):
            key = step.key
            if key not in self.factors:
                self.factors[key] = self._compute_rescaling_factor(step, value)
            value = self._rescale_output(step, value, self.factors[key])
            if step.layer:
                self._release_values(step.layer.operands)
        if node in self._mean_squares:
            self._mean_squares[node] = self._compute_mean_square(value)
        if self._reference_counts[node]:
            self._retained_values[node] = value
        return value

    def _compute_rescaling_factor(self, step: CalibrationStep, output: Array) -> Array:
        """Return the factor that gives `output` the target of `step`, or 1 if none does."""
        xp = self._xp
        signal = self._retained_values[step.layer.start] if step.layer else output
        actual = self._compute_mean_square(signal)
        target = xp.full_like(actual, step.mean_square)
        if step.stream:
            target = target * self._mean_squares[step.stream]
        target = target - step.bias_mean_square
        if step.averaging_nodes:
            before, after = (self._mean_squares[node] for node in step.averaging_nodes)
            target = xp.where(after < before, target * (after / before), target)
        is_scalable = (actual > 0) & (actual < math.inf) & (target > 0)
        factor = xp.where(is_scalable, xp.sqrt(target) / xp.sqrt(actual), 1.0)
        if step.layer and step.measures_output:  # the input may not be isotropic
            rescaled_output = self._rescale_output(step, output, factor)
            actual = self._compute_mean_square(rescaled_output) - step.bias_mean_square
            is_measurable = is_scalable & (actual > step.bias_mean_square)
            factor = xp.where(is_measurable, factor * xp.sqrt(target / actual), factor)
        return factor

    def _compute_mean_square(self, array: Array) -> Array:
        return self._replay.backend.compute_squared_norm(array) / max(1, math.prod(array.shape))

    def _rescale_output(self, step: CalibrationStep, output: Array, factor: Array) -> Array:
        """Return the value of `output` after the destinations of `step` are scaled by `factor`."""
        layer = step.layer
        if layer is None:
            return self._scale_array(output, factor)
        inputs = {node: self._retained_values[node] for node in layer.operands}
        inputs[layer.start] = self._scale_array(inputs[layer.start], factor)
        return self._replay.evaluate([layer.end], inputs)[0]

    def _scale_array(self, array: Array, factor: Array) -> Array:
        return self._xp.astype(promote_array(array) * factor, array.dtype, copy=False)

    def _execute_offset_step(self, step: OffsetAttentionStep, output: Array) -> Array:
        """Return the attention's output after `step`, which starts from calibrated projections.

        `output` holds its current value, and is returned if the fit is rejected.
        """
        projection_steps = {
            scaling_step.key: scaling_step
            for branch in step.attention.branches[:2]
            for block in iterate_blocks(branch)
            for scaling_step in self._plan.calibration_steps.get(block.end, ())
        }
        edits = [
            edit
            for key, scaling_step in projection_steps.items()
            for edit in _create_scaling_edits(scaling_step, self.factors[key])
        ]
        nodes = _list_required_nodes(step)
        inputs = {node: self._retained_values[node] for node in nodes}
        self._release_values(nodes)
        fit, new_output = self._offset_fitter.fit_heads(step, inputs, edits)
        self.fits[step.attention.end] = fit
        return self._xp.where(fit.is_accepted, new_output, output)

    def _release_values(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._reference_counts[node] -= 1
            if not self._reference_counts[node]:
                del self._retained_values[node]
