"""Conversion of results to standard JSON data and to text."""

import math
from typing import Any

import numpy as np

_MAX_FLOAT_LOG = 700  # exp() overflows a little above this
_MAX_DECIMAL_LOG = 1e9  # beyond this the exponent is long, and the mantissa inaccurate


def to_json_data(value: Any) -> Any:
    """Return `value` as built-in lists, dicts and numbers, with None for non-finite floats."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: to_json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_data(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_exp(log_value: float) -> str:
    """Return exp(`log_value`) to 4 significant digits, even beyond the range of a float.

    >>> format_exp(-1000.0)
    '5.076e-435'
    """
    if not math.isfinite(log_value) or abs(log_value) < _MAX_FLOAT_LOG:
        return f"{math.exp(log_value):.4g}"
    if abs(log_value) >= _MAX_DECIMAL_LOG:
        return f"exp({log_value:.4g})"
    exponent, fraction = divmod(log_value / math.log(10), 1)
    return f"{10**fraction:.4g}e{exponent:+.0f}"
