"""Spiked models: the outlier that a rank-one perturbation creates in a large random matrix.

The formulas are from Benaych-Georges and Nadakuditi, arXiv:0910.2120.
"""

import math
from dataclasses import dataclass
from typing import Any

from scipy import optimize

from isometry.errors import InvalidLaw
from isometry.free.operations import to_law
from isometry.validation import validate_real

_KINDS = ("additive", "multiplicative")
_COMPLEX_STEP = 1e-8  # for the derivative of the transform, relative to the distance from the edge
_EDGE_OFFSET = (
    1e-14  # where the transform's limit at the edge is taken, relative to the law's scale
)


@dataclass(frozen=True, kw_only=True)
class Spike:
    """The extreme eigenvalue and its eigenvector under a rank-one perturbation along a vector u.

    Attributes:
        location: The eigenvalue. It is the edge of the bulk if the strength is below `threshold`.
        threshold: The strength at which the eigenvalue leaves the bulk (the BBP transition).
        overlap: The squared inner product of the eigenvector with u. It is 0 below `threshold`.

    Example:
        >>> from isometry.laws import semicircle
        >>> weak = spike(semicircle(), 0.5)
        >>> weak.location, weak.overlap
        (2.0, 0.0)
    """

    location: float
    threshold: float
    overlap: float


def spike(law: Any, strength: float, kind: str = "additive") -> Spike:
    """Return the outlier of a large matrix X with `law`, under a rank-one perturbation.

    With P = strength * u u^T for a random unit vector u, the perturbed matrix is X + P or
    (I + P)^(1/2) X (I + P)^(1/2). Its outlier z solves E 1 / (z - x) = 1 / strength in the first
    case, and E x / (z - x) = 1 / strength in the second.

    Args:
        law: The eigenvalue law of X: a `Law`, a frozen SciPy distribution or a vector of samples.
        strength: The nonzero eigenvalue of P. A negative one acts on the lower edge of the bulk.
        kind: "additive" for X + P, or "multiplicative" for the second form, which requires a law
            on [0, inf) and a `strength` of at least -1.

    Returns:
        The outlier's location, the threshold strength, and the eigenvector's overlap with u.

    Raises:
        InvalidLaw: If `kind` is unknown, or if `law` or `strength` is invalid for that kind.

    Example:
        >>> from isometry.laws import semicircle
        >>> outlier = spike(semicircle(), 2.0)
        >>> round(outlier.location, 6), round(outlier.threshold, 6), round(outlier.overlap, 6)
        (2.5, 1.0, 0.75)
    """
    if kind not in _KINDS:
        raise InvalidLaw(f"kind must be 'additive' or 'multiplicative', got {kind!r:.50}")
    law = to_law(law)
    is_additive = kind == "additive"
    min_strength = -1e100 if is_additive else -1.0
    strength = validate_real("strength", strength, min_strength, 1e100, InvalidLaw)
    low, high = law.support()
    if not is_additive and low < 0:
        raise InvalidLaw(
            "kind='multiplicative' requires a law on the half-line [0, inf), "
            f"got one whose support starts at {low:g}"
        )
    edge, direction = (high, 1.0) if strength >= 0 else (low, -1.0)
    if math.isinf(edge):
        return Spike(location=edge, threshold=direction * math.inf, overlap=0.0)
    if not is_additive and edge == 0:
        return Spike(location=edge, threshold=-1.0, overlap=0.0)

    def compute_transform(z: complex) -> complex:
        cauchy = -complex(law.stieltjes(z))
        return cauchy if is_additive else z * cauchy - 1

    scale = max(abs(edge), abs(edge - law.median())) or 1.0
    inner_bound = edge + direction * _EDGE_OFFSET * scale
    threshold = 1 / compute_transform(inner_bound).real
    if abs(strength) <= abs(threshold):
        return Spike(location=edge, threshold=threshold, overlap=0.0)

    # The norm of P bounds the outlier. A margin of 0.1% keeps it strictly inside the bracket.
    if is_additive:
        outer_bound = edge + strength * 1.001
    else:
        outer_bound = edge + strength * (edge * 1.001 if direction > 0 else edge)
    location = optimize.brentq(
        lambda z: 1 / compute_transform(z).real - strength,
        inner_bound,
        outer_bound,
        xtol=1e-15 * scale,
    )
    step = _COMPLEX_STEP * abs(location - edge)
    derivative = compute_transform(location + 1j * step).imag / step
    normalization = 1.0
    if not is_additive:
        normalization = (1 + strength) / location if location else 0.0
    overlap = -normalization / (strength**2 * derivative)
    return Spike(location=location, threshold=threshold, overlap=overlap)
