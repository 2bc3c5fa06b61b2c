"""The spread that freeness misses where a skip connection joins a dropout mask to a diagonal.

Diagonal factors commute, and only a weight matrix between them makes them free. If the diagonals
of J J^T and of the next factor's F^T F have the relative variances v and u, then the spread of F J
is that of their free product plus the excess u v.

Each layer is an affine map of three numbers: v; the part of v that is already counted, because no
residual block lies in between; and the excess spread divided by the input width. A mask map is the
4 x 4 matrix of such a map in homogeneous coordinates.
"""

import enum
import math

import numpy as np

from isometry.array_types import FloatArray

IDENTITY_MASK_MAP = np.eye(4)
_VARIANCE, _COUNTED_VARIANCE, _EXCESS, _CONSTANT = range(4)
_MAX_ENTRY = 1e200  # entries are clipped, so that a zero never multiplies an infinity


class MaskExposure(enum.Enum):
    """The state of the search, in layer order, for an exposed dropout mask.

    Exposure means that no weight matrix lies between a mask and the preceding end of a residual
    block or start of a branch. An exposed mask is not free from the diagonals that the skip
    connection joins to it.
    """

    SHIELDED = enum.auto()  # a weight matrix comes after the last skip connection
    EXPOSED = enum.auto()  # a residual block ended, or a branch began, after the last weight matrix
    DETECTED = enum.auto()  # a dropout layer was reached in the state EXPOSED


def compose_mask_maps(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the mask map that applies `first` and then `second`."""
    with np.errstate(all="ignore"):
        return second @ np.minimum(first, _MAX_ENTRY)


def build_dense_mask_map(derivative_spread: float) -> FloatArray:
    """Return the mask map of a dense layer whose squared derivatives have `derivative_spread`."""
    mask_map = np.eye(4)
    mask_map[[_VARIANCE, _COUNTED_VARIANCE]] = 0, 0, 0, np.nan_to_num(derivative_spread)
    return mask_map


def build_dropout_mask_map(rate: float, width: int) -> FloatArray:
    """Return the mask map of a dropout layer with this `rate` over `width` units."""
    odds = rate / (1 - rate)
    mask_map = np.eye(4)
    mask_map[_VARIANCE] = 1 + odds, 0, 0, odds
    mask_map[_COUNTED_VARIANCE] = 0, 1 + odds, 0, odds
    mask_map[_EXCESS] = odds / width, -odds / width, 1, 0
    return mask_map


def build_residual_mask_map(branch_map: FloatArray, log_gain: float) -> FloatArray:
    """Return the mask map of a residual block whose branch has the mask map `branch_map`.

    `log_gain` is the branch's ln E s^2.
    """
    skip_weight, branch_weight = np.exp(-2 * np.logaddexp(0, [log_gain, -log_gain]))
    branch = branch_weight * np.minimum(branch_map, _MAX_ENTRY)
    mask_map = np.eye(4)
    mask_map[_VARIANCE] = skip_weight, 0, 0, branch[_VARIANCE, _CONSTANT]
    mask_map[_COUNTED_VARIANCE] = 0
    mask_map[_EXCESS] = branch[_EXCESS, _VARIANCE], 0, 1, branch[_EXCESS, _CONSTANT]
    return mask_map


def compute_excess_spread(mask_map: FloatArray | None, input_width: int) -> float:
    """Return the spread that assuming freeness omits, for `mask_map` and `input_width`."""
    if mask_map is None:
        return 0.0
    excess = mask_map[_EXCESS, _CONSTANT] * input_width
    return max(0.0, float(np.nan_to_num(excess, nan=math.inf)))


def bound_cdf_error(max_dropout_rate: float, excess_spread: float, spread: float) -> float:
    """Return a bound on the CDF error of a law that has the exact `spread` but assumes free masks.

    The bound is empirical, from simulations. It is positive even if `excess_spread` is 0, because
    the mask and the derivatives of a strong branch can interact in the higher moments.
    `max_dropout_rate` is the largest dropout rate in the network.
    """
    return max(math.sqrt(1 - 1 / (1 + excess_spread)), max_dropout_rate * min(1.0, spread))
