"""Probability laws (distributions) on the real line: the `Law` interface and its constructors."""

from isometry.laws.base import Law
from isometry.laws.closed_form import marchenko_pastur, semicircle
from isometry.laws.discrete_laws import discrete, empirical
from isometry.laws.scipy_adapter import from_scipy

__all__ = ["Law", "discrete", "empirical", "from_scipy", "marchenko_pastur", "semicircle"]
