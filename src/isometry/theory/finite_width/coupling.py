"""The coupling between layers through the signal's direction and the all-ones direction.

Freeness holds for directions in general position. These two are not, because each layer maps the
signal to the signal. They change det(1 - J^T J / z) by a finite factor, whose zeros are the
outliers.

Write that determinant as a Gaussian integral over a tangent vector. The other directions integrate
out, as in the cavity method, and leave a quadratic form on the two directions for each part: given
the components w at the part's input, its output is normal with mean T w and covariance C, and has
the weight exp(w^T B w / 2). Units are such that a direction in general position has C = 1 and
B = m / (1 + m). Far from the bulk m is 0, and T is the tangent map of the signal's mean and RMS.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from isometry.array_types import FloatArray
from isometry.theory.finite_width.coarse_network import Subordination
from isometry.theory.finite_width.parts import (
    DiagonalPart,
    NormPart,
    Part,
    RepeatedPart,
    ResidualPart,
    WeightPart,
    compute_power,
)

_IDENTITY = np.eye(2)


class QuadraticForm(NamedTuple):
    """The form that some parts leave on the two directions. Each array has one entry for each z.

    Attributes:
        transfer: T.
        covariance: C.
        reaction: B, the Onsager reaction term.
        log_det: ln of the factor on the determinant.
        log_h: ln of the factor on the units of variance.
        m: The m of the output's units.
    """

    transfer: FloatArray
    covariance: FloatArray
    reaction: FloatArray
    log_det: FloatArray
    log_h: FloatArray
    m: FloatArray


def compute_log_det_ratio(parts: Sequence[Part], solution: Subordination) -> FloatArray:
    """Return ln of the determinant for `parts` divided by that of the bulk, at each z.

    `solution` is the bulk's solution at those z. The result's imaginary part divided by pi counts
    the additional eigenvalues above z.
    """
    form = compute_form(parts, solution, solution.m)
    form = _compose_forms(_build_generic_form(solution.m), form)
    return _compose_forms(form, _build_generic_form(form.m)).log_det


def compute_form(parts: Sequence[Part], solution: Subordination, m: FloatArray) -> QuadraticForm:
    """Return the composed form of `parts`, whose input units have the transform `m`.

    `solution` provides the subordination points of the diagonals and the m of each branch.
    """
    forms = []
    for part in parts:
        match part:
            case RepeatedPart():
                body = compute_form(part.parts, solution, m)
                form = compute_power(_compose_forms, body, part.times)
            case WeightPart():
                form = _compute_weight_form(part, m, solution.perturbation)
            case DiagonalPart():
                form = _compute_diagonal_form(part, solution.compute_t_over_w(part, m), m)
            case ResidualPart():
                form = _compute_residual_form(part, solution, m)
            case NormPart():
                form = _compute_norm_form(part, m)
        forms.append(form)
        m = form.m
    return reduce(_compose_forms, forms) if forms else _build_deterministic_form(_IDENTITY, 0.0, m)


def _scale_matrix(scalars: FloatArray, matrix: FloatArray = _IDENTITY) -> FloatArray:
    """Return the stack of `matrix` times each of `scalars`."""
    return scalars[:, None, None] * matrix


def _invert_with_log_det(matrices: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the inverses of the 2 x 2 `matrices`, and ln of their determinants.

    The logarithm is summed over the eigenvalues, so its imaginary part may exceed pi.
    """
    (a, b), (c, d) = np.moveaxis(matrices + 0j, 0, -1)
    determinant = a * d - b * c
    root = np.sqrt((a - d) ** 2 + 4 * b * c)
    larger_eigenvalue = (a + d + np.where(((a + d).conj() * root).real < 0, -root, root)) / 2
    inverse = np.moveaxis(np.array([[d, -b], [-c, a]]) / determinant, -1, 0)
    return inverse, np.log(larger_eigenvalue) + np.log(determinant / larger_eigenvalue)


def _compose_forms(first: QuadraticForm, second: QuadraticForm) -> QuadraticForm:
    """Return the form of `first` followed by `second`, which is Redheffer's star product."""
    feedback, log_det = _invert_with_log_det(_IDENTITY - first.covariance @ second.reaction)
    inner_transfer = feedback @ first.transfer
    propagated_covariance = second.transfer @ feedback @ first.covariance @ second.transfer.mT
    return QuadraticForm(
        transfer=second.transfer @ inner_transfer,
        covariance=second.covariance + propagated_covariance,
        reaction=first.reaction + first.transfer.mT @ second.reaction @ inner_transfer,
        log_det=first.log_det + second.log_det + log_det + 2 * np.log1p(first.m),
        log_h=first.log_h + second.log_h,
        m=second.m,
    )


def _build_generic_form(m: FloatArray) -> QuadraticForm:
    """Return the form at `m` of a rotation that is independent of the signal."""
    zeros = 0 * m
    return QuadraticForm(
        _scale_matrix(zeros), _scale_matrix(1 + zeros), _scale_matrix(m / (1 + m)), zeros, zeros, m
    )


def _build_deterministic_form(
    transfer: FloatArray, log_gain: float, m: FloatArray
) -> QuadraticForm:
    """Return the form at `m` of a part that applies `transfer` and adds no noise.

    `log_gain` is ln of the part's squared gain.
    """
    zeros = _scale_matrix(0 * m)
    return QuadraticForm(zeros + transfer, zeros, zeros, -2 * np.log1p(m), log_gain + 0 * m, m)


def _to_unit_vector(cosine: float) -> FloatArray:
    """Return the unit vector in the plane whose first component is `cosine`."""
    return np.array([cosine, math.sqrt(max(0.0, 1 - cosine**2))])


def _marginalize_third_output(
    transfer: FloatArray,
    covariance: FloatArray,
    reaction: FloatArray,
    log_det: FloatArray,
    log_h: FloatArray,
    m: FloatArray,
) -> QuadraticForm:
    """Return the form at `m` of a part with three outputs, the last in general position.

    The outputs index the rows of `transfer` and `covariance`. `reaction`, `log_det` and `log_h` are
    the other fields of the form before the marginalization.
    """
    generic_reaction = m / (1 + m)
    pivot = 1 - generic_reaction * covariance[:, 2, 2]
    weight = generic_reaction / pivot
    last_row, last_column = transfer[:, 2:], covariance[:, :2, 2:]
    return QuadraticForm(
        transfer=transfer[:, :2] + _scale_matrix(weight, last_column @ last_row),
        covariance=covariance[:, :2, :2] + _scale_matrix(weight, last_column @ last_column.mT),
        reaction=reaction + _scale_matrix(weight, last_row.mT @ last_row),
        log_det=log_det + np.log(pivot) + np.log1p(m),
        log_h=log_h,
        m=m,
    )


def _compute_norm_form(part: NormPart, m: FloatArray) -> QuadraticForm:
    signal = _to_unit_vector(0.0 if part.subtracts_mean else part.input_mean)
    centering = np.diag([0.0, 1.0]) if part.subtracts_mean else _IDENTITY
    transfer = centering - (1 - part.radial_gain) * np.outer(signal, signal)
    return _build_deterministic_form(transfer, part.log_gain, m)


def _compute_weight_form(part: WeightPart, m: FloatArray, perturbation: float) -> QuadraticForm:
    """Return the form at `m` of `part`, which computes W x + b.

    With a bias, W x has a component outside both directions. `perturbation` moves the signal's
    direction slightly toward general position.
    """
    aspect_ratio = part.fan_out / part.fan_in
    output_m = m / aspect_ratio
    signal = _to_unit_vector(part.input_mean)
    image = np.r_[0.0, _to_unit_vector(math.sqrt(part.signal_fraction))]  # the direction of W x
    if part.is_haar:
        log_h = np.log1p(m) - np.log1p(output_m) if aspect_ratio > 1 else 0 * m
        image_variance = max(0.0, 1 - aspect_ratio) + 0 * m
    else:
        log_h = np.log1p(m)
        image_variance = 1 + 0 * m
    gain = math.sqrt(aspect_ratio) * np.exp(-log_h / 2)
    projection = _IDENTITY - (1 - perturbation) * np.outer(signal, signal)
    image_correction = _scale_matrix(image_variance - 1 + perturbation, np.outer(image, image))
    return _marginalize_third_output(
        transfer=_scale_matrix(gain, np.outer(image, signal)),
        covariance=np.eye(3) + image_correction,
        reaction=_scale_matrix(m / (1 + m), projection),
        # Conditioning on W x leaves the mean of the integral unchanged, which fixes this constant.
        log_det=-np.log1p(m) - np.log1p(output_m * (1 - image_variance - gain**2)),
        log_h=log_h + part.log_gain,
        m=output_m,
    )


def _compute_diagonal_form(part: DiagonalPart, ratios: FloatArray, m: FloatArray) -> QuadraticForm:
    """Return the form at `m` of `part`, from the covariance of its two inputs and two outputs.

    `ratios` holds t / w. All other directions are in general position.
    """
    masses = part.masses
    unit_m = ratios / (1 - ratios)  # t / (w - t)
    log_h = np.log((1 + unit_m) @ (masses * part.squared_derivatives) / (1 + unit_m @ masses) + 0j)
    centered = part.outputs - masses @ part.outputs
    centered /= math.sqrt(masses @ centered**2) or 1.0
    vectors = np.array([1 + 0 * masses, part.inputs, part.derivatives, part.derivatives * centered])
    products = (vectors[:, None] * vectors * masses).reshape(16, -1)
    scales = np.exp(-np.outer(log_h, [0, 0, 0.5, 0.5]))
    correction = (unit_m @ products.T).reshape(-1, 4, 4)
    joint = (products.sum(axis=1).reshape(4, 4) + correction) * scales[:, None] * scales[:, :, None]
    outputs, cross = joint[:, 2:, 2:], joint[:, 2:, :2]
    # Remove the reaction that a generic next layer would exert on the outputs.
    generic_reaction = m / (1 + m)
    cavity, log_det = _invert_with_log_det(_IDENTITY + _scale_matrix(generic_reaction, outputs))
    excess = correction[:, :2, :2] - _scale_matrix(generic_reaction, cross.mT @ cavity @ cross)
    precision, input_log_det = _invert_with_log_det(_IDENTITY + excess)
    transfer = cavity @ cross @ precision
    covariance = cavity @ outputs - transfer @ (cavity @ cross).mT
    log_det += input_log_det - 4 * np.log1p(m)
    return QuadraticForm(
        transfer, covariance, excess @ precision, log_det, log_h + part.log_gain, m
    )


def _compute_residual_form(
    part: ResidualPart, solution: Subordination, m: FloatArray
) -> QuadraticForm:
    """Return the form at `m` of `part`, whose branch takes its own m from `solution`.

    It is computed in the span of the all-ones vector, the stream and the branch.
    """
    branch_m = solution.get_branch_m(part, m)
    branch = compute_form(part.branch, solution, branch_m)
    branch_input_variance = (1 + m) / (1 + branch_m)
    skip_variance = (1 + m) / (1 + m - branch_m)
    log_branch_variance = np.log(branch_input_variance + 0j) + branch.log_h + part.log_gain
    offset = np.maximum(log_branch_variance.real, 0.0)  # prevents overflow in the sum
    log_h = offset + np.log(skip_variance * np.exp(-offset) + np.exp(log_branch_variance - offset))
    branch_fraction = np.exp(log_branch_variance - log_h)

    embed_stream, embed_branch = np.eye(3)[:, :2], np.eye(3)[:, ::2]
    branch_gain = np.exp((branch.log_h + part.log_gain - log_h) / 2)
    transfer = _scale_matrix(np.exp(-log_h / 2), embed_stream)
    transfer = transfer + _scale_matrix(branch_gain, embed_branch @ branch.transfer)
    branch_covariance = embed_branch @ branch.covariance @ embed_branch.T + np.diag([0, 1, 0])
    covariance = _scale_matrix(branch_fraction, branch_covariance)
    covariance += _scale_matrix(1 - branch_fraction, np.diag([0, 0, 1]))

    # Rotate the second axis onto the centered sum of the stream and the branch.
    stream_std, branch_std = (
        rms * _to_unit_vector(mean)[1]
        for rms, mean in zip(part.relative_rms, part.means, strict=True)
    )
    angle = math.atan2(branch_std, stream_std)
    cosine, sine = math.cos(angle), math.sin(angle)
    rotation = np.array([[1, 0, 0], [0, cosine, sine], [0, -sine, cosine]])
    return _marginalize_third_output(
        transfer=rotation @ transfer,
        covariance=rotation @ covariance @ rotation.T,
        reaction=_scale_matrix(1 / branch_input_variance, branch.reaction),
        log_det=branch.log_det + 2 * np.log(skip_variance + 0j) - 2 * np.log1p(m),
        log_h=log_h,
        m=m,
    )
