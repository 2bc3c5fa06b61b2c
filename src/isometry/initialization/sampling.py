"""The data-independent steps of a plan, staged as edits that each have a seed of their own."""

from isometry.initialization.plan import FillStep, InitPlan, OrthogonalStep
from isometry.initialization.recipes import Assign, Edit, SampleIsometry, SampleNoise
from isometry.initialization.staging_area import StagingArea
from isometry.validation import create_generator

_SEED_COUNT = 2**31  # JAX passes a seed as an int32, and PyTorch's CPU generator reads only 32 bits


def stage_random_values(plan: InitPlan, staging: StagingArea, seed: int | None) -> None:
    """Add to `staging` the fill steps and orthogonal steps of `plan`, with seeds from `seed`.

    The seeds are consecutive, so no two steps share one.
    """
    first_seed = int(create_generator(seed).integers(_SEED_COUNT))
    for index, fill_step in enumerate(plan.fill_steps.values(), start=1):
        edit = _create_fill_edit(fill_step, (first_seed - index) % _SEED_COUNT)
        staging.add_edit(fill_step.destination.name, edit)
    for index, step in enumerate(plan.orthogonal_steps.values()):
        edit = _create_orthogonal_edit(step, (first_seed + index) % _SEED_COUNT)
        staging.add_edit(step.destination.name, edit)


def _create_fill_edit(step: FillStep, seed: int) -> Edit:
    layout = step.destination.indices
    offset = step.destination.offset
    if step.std or step.has_random_signs:
        operation = SampleNoise(layout, offset, step.is_mirrored, step.has_random_signs)
        return Edit(operation, (seed, step.mean, float(step.std)))
    factors = (step.mean,) if step.projection is None else (step.mean, step.projection)
    return Edit(Assign(layout, offset), factors)


def _create_orthogonal_edit(step: OrthogonalStep, seed: int) -> Edit:
    operation = SampleIsometry(
        step.destination.indices,
        step.destination.offset,
        step.shape,
        step.has_mirrored_input,
        step.has_mirrored_output,
    )
    return Edit(operation, (seed, float(step.gain), step.reserved_units, step.reserved_value))
