"""A jaxpr as a list of instructions, with its calls inlined and its arrays lifted to inputs.

Equal computations give equal lists, whichever layer or weights they were traced from. That is what
lets them share one executable.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from isometry.jax.primitives import (
    CUSTOM_DERIVATIVE_PRIMITIVES,
    INLINED_PRIMITIVES,
    get_inner_jaxpr,
    has_custom_derivative,
    interpret_jaxpr,
)

# A program is not differentiated again, so a custom derivative is a plain call.
_CALL_PRIMITIVES = CUSTOM_DERIVATIVE_PRIMITIVES | {"jit", "closed_call", "core_call"}


class Instruction(NamedTuple):
    """One equation, whose operands and results are indices of registers."""

    primitive: Any
    parameters: dict[str, Any]
    context: Any
    operands: tuple[int, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class FlatProgram:
    """A sequence of `instructions` over numbered registers. It holds no array but scalars.

    Attributes:
        instructions: The instructions, in execution order.
        types: The abstract value of each register.
        literals: The scalar in each register that holds one.
        inputs: The registers that the caller fills.
        outputs: The computed registers that the caller reads.
    """

    instructions: tuple[Instruction, ...]
    types: tuple[Any, ...]
    literals: dict[int, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def interpret(
        self,
        inputs: Sequence[Any],
        literals: dict[int, Any],
        execute: Callable[[Instruction, list[Any]], Sequence[Any]],
    ) -> list[Any]:
        """Return the outputs for `inputs` and `literals`, with `execute` run per instruction."""
        registers = literals | dict(zip(self.inputs, inputs, strict=True))
        for instruction in self.instructions:
            results = execute(instruction, [registers[index] for index in instruction.operands])
            registers.update(zip(instruction.results, results, strict=True))
        return [registers[index] for index in self.outputs]


class ArgumentIndex(int):
    """The position of an array among the flattened arguments of a traced function."""


class OutputIndex(int):
    """The position of an array among the outputs of a `FlatProgram`."""


class Flattening(NamedTuple):
    """A `program`, with the origins of its inputs and of the results of its jaxpr.

    An origin is an `ArgumentIndex`, an `OutputIndex` or an array that the jaxpr closed over.
    """

    program: FlatProgram
    input_origins: list[Any]
    result_origins: list[Any]


@dataclass(eq=False, slots=True)
class _Value:
    """A variable of an inlined jaxpr. Its `origin` is None if an equation computes it."""

    aval: Any
    origin: Any = None
    is_literal: bool = False


class _Step(NamedTuple):
    equation: Any
    operands: list[_Value]
    results: list[_Value]


def flatten_jaxpr(jaxpr: Any) -> Flattening:
    """Return `jaxpr` as a `FlatProgram`, without the equations that no result needs."""
    steps, results = _inline_calls(jaxpr)
    registers: dict[_Value, int] = {}

    def assign_registers(values: list[_Value]) -> tuple[int, ...]:
        return tuple(registers.setdefault(value, len(registers)) for value in values)

    instructions = tuple(
        Instruction(
            step.equation.primitive,
            _remove_derivative_rules(step.equation).params,
            step.equation.ctx,
            assign_registers(step.operands),
            assign_registers(step.results),
        )
        for step in _remove_dead_steps(steps, results)
    )
    inputs = [value for value in registers if value.origin is not None and not value.is_literal]
    outputs = sorted({registers[value] for value in results if value.origin is None})
    output_indices = {register: OutputIndex(index) for index, register in enumerate(outputs)}
    program = FlatProgram(
        instructions=instructions,
        types=tuple(value.aval for value in registers),
        literals={index: value.origin for value, index in registers.items() if value.is_literal},
        inputs=tuple(registers[value] for value in inputs),
        outputs=tuple(outputs),
    )
    result_origins = [
        output_indices[registers[value]] if value.origin is None else value.origin
        for value in results
    ]
    return Flattening(program, [value.origin for value in inputs], result_origins)


def _inline_calls(jaxpr: Any) -> tuple[list[_Step], list[_Value]]:
    """Return the equations of `jaxpr` and of the jaxprs that it calls, and its results."""
    steps: list[_Step] = []

    def inline_jaxpr(jaxpr: Any, operands: list[_Value]) -> list[_Value]:
        constant_types = (variable.aval for variable in jaxpr.constvars)
        constants = map(_Value, constant_types, jaxpr.consts, strict=True)
        return interpret_jaxpr(jaxpr, [*constants, *operands], convert_literal, record_equation)

    def convert_literal(literal: Any) -> _Value:
        return _Value(literal.aval, literal.val, is_literal=True)

    def record_equation(equation: Any, operands: list[_Value]) -> list[_Value]:
        if _is_plain_call(equation):
            return inline_jaxpr(get_inner_jaxpr(equation), operands)
        platforms = equation.params.get("branches_platforms")  # of `lax.platform_dependent`
        if platforms and jax.default_backend() == "cpu":  # where NumPy may run the program
            branch = equation.params["branches"][_find_cpu_branch(platforms)]
            return inline_jaxpr(branch, operands[1:])
        if _is_identity(equation):
            return operands
        results = [_Value(variable.aval) for variable in equation.outvars]
        steps.append(_Step(equation, operands, results))
        return results

    arguments = [_Value(aval, ArgumentIndex(index)) for index, aval in enumerate(jaxpr.in_avals)]
    return steps, inline_jaxpr(jaxpr, arguments)


def _is_plain_call(equation: Any) -> bool:
    """Return whether `equation` only calls a jaxpr, and is no optimization barrier."""
    name = equation.primitive.name
    is_remat = name in INLINED_PRIMITIVES and "prevent_cse" in equation.params
    return name in _CALL_PRIMITIVES or (is_remat and equation.params["prevent_cse"] is False)


def _remove_derivative_rules(equation: Any) -> Any:
    """Return `equation` with a plain call in place of each custom derivative, at any depth.

    A rule is a Python closure, through which a cached program would keep the model alive.
    """

    def convert_parameter(value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            return value.replace(eqns=list(map(_remove_derivative_rules, value.eqns)))
        return tuple(map(convert_parameter, value)) if type(value) is tuple else value

    if not has_custom_derivative(equation):
        return equation
    if equation.primitive.name in CUSTOM_DERIVATIVE_PRIMITIVES:
        parameters = {"call_jaxpr": convert_parameter(get_inner_jaxpr(equation))}
        return equation.replace(primitive=core.primitives.closed_call_p, params=parameters)
    parameters = {name: convert_parameter(value) for name, value in equation.params.items()}
    return equation.replace(params=parameters)


def _find_cpu_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    return next(index for index, names in enumerate(platforms) if not names or "cpu" in names)


def _is_identity(equation: Any) -> bool:
    """Return whether `equation` rounds to its own dtype, as `remat` does with a residual."""
    if equation.primitive.name != "reduce_precision":
        return False
    limits = jnp.finfo(equation.invars[0].aval.dtype)
    bits = equation.params["exponent_bits"], equation.params["mantissa_bits"]
    return limits.bits >= 32 and bits == (limits.nexp, limits.nmant)  # XLA widens a narrower dtype


def _remove_dead_steps(steps: list[_Step], results: list[_Value]) -> list[_Step]:
    live_values = set(results)
    live_steps = []
    for step in reversed(steps):
        if step.equation.effects or not live_values.isdisjoint(step.results):
            live_values.update(step.operands)
            live_steps.append(step)
    return live_steps[::-1]
