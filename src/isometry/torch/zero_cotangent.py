"""A flag for a backward pass that runs only to record its graph, from which J v follows.

The cotangent of that pass is zero, so an expensive backward function may return zeros at once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_zero = ContextVar("is_zero", default=False)


@contextmanager
def assume_zero_cotangent() -> Iterator[None]:
    """Declare that the backward passes of this thread have a cotangent of zero."""
    token = _is_zero.set(True)
    try:
        yield
    finally:
        _is_zero.reset(token)


def is_cotangent_zero() -> bool:
    """Return whether this thread is inside `assume_zero_cotangent`."""
    return _is_zero.get()
