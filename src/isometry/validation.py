"""Validation of arguments: numbers, seeds, option names and memory requirements.

Each function takes the parameter's `name` for its message, and most take the `error` class.
"""

import difflib
import math
import numbers
import os
from collections.abc import Collection, Mapping
lazy import resource

import numpy as np
from numpy.typing import ArrayLike

from isometry.array_types import FloatArray
from isometry.errors import InvalidInput, InvalidNetwork

MAX_POINTS = 10**8  # per call of a law's method: 800 MB of float64
_MAX_QUOTED_LENGTH = 100  # characters of an unknown name that are matched and quoted
_BYTES_PER_GIB = 2**30

Seed = int | np.random.Generator | np.random.SeedSequence | None


def validate_integer(
    name: str,
    value: object,
    low: int = 1,
    high: float = math.inf,
    error: type[InvalidInput] = InvalidInput,
) -> int:
    """Return `value` as an int in [`low`, `high`]. An integral float such as 1e6 is accepted.

    Any other value raises `error`, with a message that refers to it as `name`.
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
        raise error(f"{name} must be an integer, got {value!r}")
    number: int = int(value)  # type: ignore[call-overload]
    if number < low:
        raise error(f"{name} must be at least {low}, got {number}")
    if number > high:
        raise error(f"{name} must be at most {high:,.0f}, got {number:,}")
    return number


def validate_real(
    name: str,
    value: object,
    low: float = -math.inf,
    high: float = math.inf,
    error: type[InvalidInput] = InvalidInput,
) -> float:
    """Return `value` as a finite float in [`low`, `high`].

    Any other value raises `error`, with a message that refers to it as `name`.
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise error(f"{name} must be a number, got {value!r}")
    # float() raises OverflowError for a larger int.
    number = float(value) if abs(value) < 1e308 else math.nan  # type: ignore[operator]
    if not math.isfinite(number):
        raise error(f"{name} must be finite, got {value}")
    if number <= 0 < low:
        raise error(f"{name} must be positive, got {number:g}")
    if number < low:
        raise error(f"{name} must be at least {low:g}, got {number:g}")
    if number > high:
        raise error(f"{name} must be at most {high:g}, got {number:g}")
    return number


def validate_points(x: ArrayLike, dtype: type = float) -> FloatArray:
    """Return a law's evaluation points `x` as an array of `dtype`, which is float or complex."""
    x = np.asarray(x)
    if x.size > MAX_POINTS:
        raise InvalidInput(f"a law accepts at most {MAX_POINTS:,} points per call, got {x.size:,}")
    if not np.can_cast(x.dtype, dtype, "same_kind"):
        expected = "real numbers" if dtype is float else "numbers"
        raise InvalidInput(f"a law's evaluation points must be {expected}, got dtype {x.dtype}")
    return x.astype(dtype, copy=False)


def validate_memory(required_bytes: float, description: str) -> None:
    """Raise `InvalidInput` if `required_bytes` exceeds the physical memory or the address space.

    Failing early avoids swapping and the out-of-memory killer. `description` names the allocation.
    """
    if not hasattr(os, "sysconf"):  # Windows, which has no `resource` module either
        return
    available_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    address_space_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space_limit > 0:
        available_bytes = min(available_bytes, address_space_limit)
    if required_bytes > available_bytes:
        raise InvalidInput(
            f"{description} requires about {required_bytes / _BYTES_PER_GIB:,.1f} GiB of memory, "
            f"but only {available_bytes / _BYTES_PER_GIB:,.1f} GiB are available"
        )


def create_generator(seed: Seed) -> np.random.Generator:
    """Return a NumPy generator for `seed`. A generator is returned as is, and shares its state."""
    if seed is None or isinstance(
        seed, np.random.Generator | np.random.SeedSequence | np.random.RandomState
    ):
        return np.random.default_rng(seed)
    return np.random.default_rng(validate_integer("seed", seed, low=0))


def resolve_name(
    name: str,
    value: object,
    choices: Collection[str],
    aliases: Mapping[str, str] | None = None,
    error: type[InvalidInput] = InvalidNetwork,
) -> str:
    """Return the member of `choices` that matches `value`, ignoring case and word separators.

    `aliases` maps alternative names to members of `choices`. A value without a match raises
    `error`, with a message that refers to it as `name`.

    >>> resolve_name("activation", "HardTanh", ["hard_tanh", "relu"])
    'hard_tanh'
    """
    if not isinstance(value, str):
        raise error(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    if value in choices:
        return value
    choice_by_key = {_normalize_name(alias): choice for alias, choice in (aliases or {}).items()}
    choice_by_key |= {_normalize_name(choice): choice for choice in choices}
    key = _normalize_name(value)
    if key in choice_by_key:
        return choice_by_key[key]
    candidates = [candidate for candidate in choice_by_key if candidate[:1] == key[:1]]
    if matches := difflib.get_close_matches(key[:_MAX_QUOTED_LENGTH], candidates, n=1):
        hint = f"Did you mean {choice_by_key[matches[0]]!r}?"
    else:
        hint = f"Choose from {', '.join(choices)}."
    raise error(f"unknown {name} {value[:_MAX_QUOTED_LENGTH]!r}. {hint}")


def _normalize_name(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def set_frozen_fields(instance: object, **values: object) -> None:
    """Store validated `values` on the frozen dataclass `instance`, during its construction."""
    vars(instance).update(values)
