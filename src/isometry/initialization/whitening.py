"""Whitening of the image patches that a model's first convolution reads.

Adjacent pixels are nearly equal, so an isometry transmits little but each patch's brightness. The
whitened weight normalizes the leading principal components of the patches, and rotates them by the
sampled matrix, which preserves any mirroring. A patch is small, so the host does the decomposition.
"""

import math

import numpy as np

from isometry.array_types import Array
from isometry.diagnostics.samples import sample_rows
from isometry.graph.blocks import AffineBlock
from isometry.graph.primitives import Precision
from isometry.graph.replay import Replay
from isometry.initialization.plan import InitPlan, ParameterSlice
from isometry.initialization.recipes import Assign, Edit
from isometry.initialization.staging_area import StagingArea


def whiten_stem(plan: InitPlan, staging: StagingArea) -> bool:
    """Make `plan.stem` whiten its patches in `staging`, and return whether the batch allowed it."""
    stem = plan.stem
    config = plan.config
    weight = plan.find_slice(stem.weight) if stem else None
    if not (stem and weight) or stem.end.size < config.min_patches_per_entry * weight.indices.size:
        return False
    graph = plan.tree.graph
    parameter = graph.parameters[weight.name]
    precision: Precision = "float32" if parameter.dtype_info.itemsize < 4 else None
    replay = Replay(graph, precision, staging.get_overrides(plan.staged_nodes))

    def measure_stem() -> tuple[Array, Array]:
        [values] = replay.evaluate([parameter])
        patches = _sample_patches(stem, weight, values, replay, config.whitening_patch_count)
        return weight.indices.read_values(values), patches.mT @ patches / len(patches)

    with graph.backend.use_precision(replay.precision):
        sampled_weight, covariance = graph.backend.to_host(graph.backend.run_program(measure_stem))
    sampled_matrix = sampled_weight.reshape(stem.shape.fan_out, -1)
    variances, components = np.linalg.eigh(covariance.astype(float))
    rank = int(np.linalg.matrix_rank(sampled_matrix))
    left, _, right = np.linalg.svd(sampled_matrix[:, :rank], full_matrices=False)
    scales = np.sqrt(variances[-rank:] + config.whitening_regularization * variances.mean())
    if not scales.all():
        return False
    matrix = left @ right @ (components[:, -rank:] / scales).T
    operation = Assign(weight.indices, weight.offset)
    staging.add_edit(weight.name, Edit(operation, (matrix.reshape(weight.indices.shape),)))
    return True


def _sample_patches(
    stem: AffineBlock, weight: ParameterSlice, values: Array, replay: Replay, count: int
) -> Array:
    """Return about `count` input patches of `stem`, as its outputs for one-hot filters.

    `values` holds the parameter that contains `weight`, and `replay` evaluates the layer.
    """
    xp = replay.backend.xp
    device = replay.backend.device  # that of a sharded JAX array fits only its own shape
    unit_count = stem.shape.fan_out
    patch_size = weight.indices.size // unit_count
    parameter = replay.graph.parameters[weight.name]
    [x] = replay.evaluate([stem.start])

    def sample_outputs(first_entry: int) -> Array:
        entries = xp.arange(patch_size, device=device)
        filters = entries == first_entry + xp.arange(unit_count, device=device)[:, None]
        filters = xp.reshape(xp.astype(filters, values.dtype), weight.indices.shape)
        one_hot_values = weight.indices.write_values(xp.zeros_like(values), filters)
        [output] = replay.evaluate([stem.end], {stem.start: x, parameter: one_hot_values})
        return sample_rows(output, replay.graph.channel_axes[stem.end], count)

    bias = sample_outputs(patch_size)  # every filter is zero
    block_count = math.ceil(patch_size / unit_count)
    column_blocks = [sample_outputs(index * unit_count) - bias for index in range(block_count)]
    return xp.concat(column_blocks, axis=1)[:, :patch_size]
