"""Reference singular values of matrix products, in arbitrary precision."""

import math

import mpmath
import numpy as np


def compute_exact_log_singular_values(matrices, digits):
    """Return the ascending ln s of the product of `matrices`, computed with `digits` digits.

    The first matrix is applied first. Values within 20 digits of the precision count as 0.
    """
    with mpmath.workdps(digits):
        product = mpmath.matrix(matrices[0].tolist())
        for matrix in matrices[1:]:
            product = mpmath.matrix(matrix.tolist()) * product
        values = sorted(mpmath.svd_r(product, compute_uv=False))
        floor = values[-1] * mpmath.mpf(10) ** (20 - digits)
        return np.array([float(mpmath.log(s)) if s > floor else -math.inf for s in values])
