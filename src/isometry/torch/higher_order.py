"""Tracing of PyTorch's higher-order operators, which take functions as arguments.

Each control flow operator runs as its eager equivalent, so that the tracer records its steps, and
the parameters that its functions capture.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch._ops import HigherOrderOperator


def is_flex_attention(function: Any) -> bool:
    """Return whether `function` is the operator behind `flex_attention`."""
    return isinstance(function, HigherOrderOperator) and function.name() == "flex_attention"


def find_eager_equivalent(function: Any) -> Callable[..., Any] | None:
    """Return the replacement for `function` if it is a supported higher-order operator."""
    if isinstance(function, HigherOrderOperator):
        return _EAGER_EQUIVALENTS.get(function.name())
    return None


def _call_selected_branch(
    predicate: Any,
    true_branch: Callable[..., Any],
    false_branch: Callable[..., Any],
    operands: Sequence[Any],
) -> Any:
    return true_branch(*operands) if predicate else false_branch(*operands)


def _run_while_loop(
    should_continue: Callable[..., Any],
    body: Callable[..., Any],
    state: Sequence[Any],
    constants: Sequence[Any],
) -> tuple[Any, ...]:
    while should_continue(*state, *constants):
        state = body(*state, *constants)
    return tuple(state)


_EAGER_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "cond": _call_selected_branch,
    "while_loop": _run_while_loop,
}
