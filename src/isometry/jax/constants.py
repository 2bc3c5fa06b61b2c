"""The stored arrays of a trace, and the folding of the equations that read only constants.

No equation runs on the device while a model is traced. A small one on literals runs in NumPy, a
broadcast is never materialized, and the others run together in one program after the trace.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from isometry.graph.primitives import Call, Precision
from isometry.jax.backend import JaxBackend
from isometry.jax.numpy_rules import broadcast_in_dim, can_use_numpy, evaluate_in_numpy
from isometry.jax.programs import is_tracing
from isometry.jax.replay import JaxCall, promote_array
from isometry.jax.sharding import constrain_sharding, get_row_sharding


@dataclass(eq=False)
class StoredArray:
    """A `Call` that returns the stored value of an input, a parameter or a constant.

    The `value` of a constant is a `jax.ShapeDtypeStruct` until `ConstantFolder` has computed it.
    """

    value: Any
    key: Hashable = None

    def __call__(self, operands: Sequence[Any], precision: Precision) -> Any:
        return promote_array(self.value, precision)


@dataclass(frozen=True, eq=False)
class BroadcastArray:
    """A `Call` that returns `base` broadcast to `shape`, with its own axes at `axes`."""

    base: StoredArray
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    key: Hashable = None

    def __call__(self, operands: Sequence[Any], precision: Precision) -> Any:
        value = self.base((), precision)
        if isinstance(value, np.ndarray) and not is_tracing():
            return broadcast_in_dim(value, shape=self.shape, broadcast_dimensions=self.axes)
        return jax.lax.broadcast_in_dim(value, self.shape, self.axes)


ConstantCall = StoredArray | BroadcastArray


class _DeferredCall(NamedTuple):
    call: Call
    operands: list[ConstantCall]
    results: list[StoredArray]


class ConstantFolder:
    """An evaluator of the calls whose operands are all constants, on `backend`."""

    def __init__(self, backend: JaxBackend) -> None:
        self._backend = backend
        self._deferred_calls: list[_DeferredCall] = []
        self._results: dict[Hashable, Sequence[ConstantCall]] = {}

    def fold_call(
        self, call: Call, operands: list[ConstantCall], types: Sequence[Any]
    ) -> Sequence[ConstantCall]:
        """Return the results, with `types`, of `call` on `operands`.

        Equal calls share their results, so that a mask which each layer builds is stored once.
        """
        if isinstance(call, JaxCall) and call.equation.effects:
            return self._create_results(call, operands, types)
        key = call.key, tuple(map(_get_operand_key, operands)), tuple(types)
        if key not in self._results:
            self._results[key] = self._create_results(call, operands, types)
        return self._results[key]

    def compute_values(self, constants: Sequence[ConstantCall], batch: Any) -> None:
        """Compute the deferred `constants`. One with a row per example is sharded like `batch`."""
        bases = dict.fromkeys(map(_get_base, constants))
        targets = [base for base in bases if isinstance(base.value, jax.ShapeDtypeStruct)]
        if not targets:
            return
        row_sharding = get_row_sharding(batch)
        shardings = [
            row_sharding if target.value.shape[:1] == batch.shape[:1] else None
            for target in targets
        ]
        program = partial(_run_deferred_calls, self._deferred_calls, targets, shardings)
        for target, value in zip(targets, self._backend.run_program(program), strict=True):
            target.value = value

    def _create_results(
        self, call: Call, operands: list[ConstantCall], types: Sequence[Any]
    ) -> Sequence[ConstantCall]:
        if isinstance(call, JaxCall):
            equation = call.equation
            all_types = [variable.aval for variable in (*equation.invars, *equation.outvars)]
            is_on_host = all(isinstance(_get_base(item).value, np.ndarray) for item in operands)
            if equation.primitive.name == "broadcast_in_dim":
                return [_broadcast_constant(operands[0], equation.params)]
            if is_on_host and can_use_numpy([equation.primitive], all_types):
                values = [operand((), None) for operand in operands]
                with np.errstate(all="ignore"):
                    values = evaluate_in_numpy(equation.primitive, equation.params, values, types)
                return list(map(StoredArray, values))
        results = [StoredArray(jax.ShapeDtypeStruct(aval.shape, aval.dtype)) for aval in types]
        self._deferred_calls.append(_DeferredCall(call, operands, results))
        return results


def _get_base(constant: ConstantCall) -> StoredArray:
    return constant.base if isinstance(constant, BroadcastArray) else constant


def _get_operand_key(constant: ConstantCall) -> Hashable:
    """Return a key for `constant`: its value if it is a literal, and otherwise its identity."""
    match constant:
        case StoredArray(np.ndarray(shape=()) as value):
            return value.dtype, value.tobytes()
        case _:
            return constant


def _broadcast_constant(constant: ConstantCall, parameters: dict[str, Any]) -> BroadcastArray:
    axes = tuple(parameters["broadcast_dimensions"])
    if isinstance(constant, BroadcastArray):
        axes = tuple(axes[axis] for axis in constant.axes)
    return BroadcastArray(_get_base(constant), tuple(parameters["shape"]), axes)


def _run_deferred_calls(
    calls: list[_DeferredCall], targets: list[StoredArray], shardings: list[Any]
) -> list[Any]:
    """Return the values of `targets`, which `calls` compute, constrained to `shardings`."""
    values: dict[StoredArray, Any] = {}

    def read_constant(constant: ConstantCall) -> Any:
        base = _get_base(constant)
        value = values.get(base, base.value)
        if isinstance(constant, BroadcastArray):
            return jax.lax.broadcast_in_dim(value, constant.shape, constant.axes)
        return value

    for call, operands, results in calls:
        outputs = call(list(map(read_constant, operands)), None)
        values.update(zip(results, outputs if len(results) > 1 else [outputs], strict=True))
    arrays = map(values.get, targets)
    return list(map(constrain_sharding, arrays, shardings, strict=True))
