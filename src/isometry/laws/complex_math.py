"""Compiled elementary functions of a complex argument, with componentwise relative accuracy.

A density is the imaginary part of a transform, and in a tail it is many orders of magnitude below
the real part. These functions keep the relative accuracy of each part separately. As in `cmath`,
an elementary function is named after its value.
"""

import math

from isometry.laws.jit import compile_kernel


@compile_kernel
def l1_norm(z: complex) -> float:
    """Return `abs(z.real) + abs(z.imag)`, which is within a factor of sqrt(2) of `abs(z)`."""
    return abs(z.real) + abs(z.imag)


@compile_kernel
def reciprocal(z: complex) -> complex:
    """Return 1 / `z`."""
    scale = 1.0 / (z.real * z.real + z.imag * z.imag)
    return complex(z.real * scale, -z.imag * scale)


@compile_kernel
def complex_log(z: complex) -> complex:
    """Return the principal logarithm of `z`."""
    return complex(0.5 * math.log(z.real * z.real + z.imag * z.imag), math.atan2(z.imag, z.real))


@compile_kernel
def complex_log1p(z: complex) -> complex:
    """Return log(1 + `z`), for |z| up to about 1/2."""
    squared_modulus_minus_1 = z.real * (2.0 + z.real) + z.imag * z.imag
    return complex(0.5 * math.log1p(squared_modulus_minus_1), math.atan2(z.imag, 1.0 + z.real))


@compile_kernel
def complex_sqrt(z: complex) -> complex:
    """Return the principal square root of `z`."""
    larger_part = math.sqrt(0.5 * (math.sqrt(z.real * z.real + z.imag * z.imag) + abs(z.real)))
    smaller_part = 0.5 * z.imag / larger_part
    if z.real >= 0.0:
        return complex(larger_part, smaller_part)
    return complex(abs(smaller_part), math.copysign(larger_part, z.imag))


@compile_kernel
def compute_phase_minus_1(angle: float) -> complex:
    """Return exp(i `angle`) - 1, without cancellation for a small angle."""
    sine, cosine = math.sin(0.5 * angle), math.cos(0.5 * angle)
    return complex(-2.0 * sine * sine, 2.0 * sine * cosine)


@compile_kernel
def compute_exp_and_expm1(x: float, phase_minus_1: complex) -> tuple[complex, complex]:
    """Return exp(z) and exp(z) - 1 for z = `x` + i angle, from `phase_minus_1` of that angle."""
    if abs(x) < 0.25:
        modulus_minus_1 = math.expm1(x)
        modulus = 1.0 + modulus_minus_1
    else:
        modulus = math.exp(x)
        modulus_minus_1 = modulus - 1.0
    real_shift, imag = modulus * phase_minus_1.real, modulus * phase_minus_1.imag
    return complex(modulus + real_shift, imag), complex(modulus_minus_1 + real_shift, imag)
