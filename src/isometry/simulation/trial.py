"""The context of one Monte Carlo trial, and the sampling of its weights."""

import math
from functools import cached_property

import numpy as np

from isometry.array_types import Array
from isometry.linalg.backend import ArrayBackend, create_numpy_backend, create_torch_backend
from isometry.network.layers import Layer, scale_width
from isometry.simulation.factors import MatrixFactor, RotationFactor, WeightFactor


class Trial:
    """The random generator and the settings of one trial.

    Args:
        seed: The seed of everything that the trial samples.
        width_scale: The factor by which all widths of the network are multiplied.
        device: The PyTorch device of the matrices, or None for NumPy.
        decoupled: Whether each activation's derivatives come from an independent copy of the
            preceding weights.
    """

    def __init__(
        self,
        seed: np.random.SeedSequence,
        width_scale: float,
        device: str | None = None,
        decoupled: bool = False,
    ) -> None:
        self.rng = np.random.Generator(np.random.SFC64(seed))
        self.width_scale = width_scale
        self.device = device
        self.decoupled = decoupled
        self.host_backend = create_numpy_backend(self.rng)

    @cached_property
    def backend(self) -> ArrayBackend:
        """The backend of the matrices. It is created on first use, after the input is sampled."""
        if self.device is None:
            return self.host_backend
        return create_torch_backend(self.rng, self.device)

    def scale_width(self, nominal_width: int) -> int:
        """Return the simulated width for `nominal_width`, a width in the network's description."""
        return scale_width(nominal_width, self.width_scale)

    def compute_output_width(self, layer: Layer, input_width: int) -> int:
        """Return the simulated output width of `layer`, for a simulated `input_width`."""
        width = layer.fixed_width
        return self.scale_width(width) if width else input_width


def sample_entries(distribution: str, backend: ArrayBackend, *shape: int) -> Array:
    """Return a `backend` array of `shape` with independent entries of mean 0 and variance 1.

    `distribution` is "gaussian", "uniform" or "rademacher".
    """
    if distribution == "gaussian":
        return backend.sample_normal(*shape)
    centered = backend.sample_uniform(*shape) - 0.5
    if distribution == "uniform":
        return centered * math.sqrt(12)
    return backend.xp.sign(centered + 2.0**-55)  # the offset excludes a sign of 0


def sample_weights(
    distribution: str, rows: int, columns: int, log_gain: float, backend: ArrayBackend
) -> WeightFactor:
    """Return a `rows` x `columns` matrix from `distribution`, as an array of `backend`.

    Its entries have the standard deviation exp(`log_gain`) / sqrt(`columns`).
    """
    if distribution == "orthogonal":
        log_gain += max(0.0, math.log(rows / columns) / 2)
        return RotationFactor(rows, columns, log_gain, backend)
    matrix = sample_entries(distribution, backend, rows, columns)
    return MatrixFactor(matrix, log_gain - math.log(columns) / 2, backend)
