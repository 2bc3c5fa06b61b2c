"""Classification of PyTorch's ATen operators and recurrent functions as graph primitives."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isometry.graph.primitives import (
    Contract,
    Convolve,
    Elementwise,
    Gather,
    Other,
    Primitive,
    Recurrence,
    Reduce,
    View,
)
from isometry.torch.arguments import iterate_tensors
from isometry.torch.operator_overrides import DECOMPOSITIONS, expand_to_axes

aten = torch.ops.aten

# PyTorch's tags and schemas classify most operators. These tables list the exceptions.
_ELEMENTWISE_NAMES = {
    "_to_copy", "_prelu_kernel", "hardswish", "log_sigmoid_forward", "masked_fill",
}  # fmt: skip
_VIEW_NAMES = {
    "_unsafe_view", "cat", "flip", "im2col", "pixel_shuffle", "pixel_unshuffle", "repeat", "roll",
    "stack", "unsafe_split", "unsafe_split_with_sizes", "select_scatter", "slice_scatter",
    *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
}  # fmt: skip
_POOLING_NAMES = {
    f"{prefix}_pool{rank}d{suffix}"
    for prefix in ("avg", "_adaptive_avg", "adaptive_max", "max")
    for rank in (2, 3)
    for suffix in ("", "_with_indices")
}
_CONTRACTIONS = {
    "mm": Contract(((1,), (0,))),
    "mv": Contract(((1,), (0,))),
    "dot": Contract(((0,), (0,))),
    "bmm": Contract(((2,), (1,)), ((0,), (0,))),
}
# These write to their running statistics, although their schemas do not declare it.
_BATCH_NORM_OPERATORS = {
    aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default,
}  # fmt: skip

_GATE_COUNTS = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}
# For each recurrent layer or cell function, its key in `_GATE_COUNTS`.
RECURRENT_FUNCTIONS = {
    getattr(torch, name + suffix): name for name in _GATE_COUNTS for suffix in ("", "_cell")
}


class OperatorSchema(NamedTuple):
    """The properties of an operator that its schema and tags declare.

    Attributes:
        name: The operator's name, without the trailing underscore of an in-place variant.
        written_keys: The indices and keywords of the arguments that the operator overwrites.
        is_view: Whether the results share the storage of the first argument.
        is_random: Whether the operator generates random numbers.
        reads_values: False if the operator reads only the shapes and dtypes of its arguments.
        is_pure: Whether the operator reads values, and neither writes nor samples any.
        is_builtin: Whether the operator is part of ATen, so that its arguments determine its
            result, and it is tagged if it is random.
        argument_names: The names of the arguments, in order.
        is_batch_norm: Whether the operator also writes its running statistics, arguments 3 and 4.
        decomposition: The function of simpler operators that is traced instead, if any.
    """

    name: str
    written_keys: tuple[int | str, ...]
    is_view: bool
    is_random: bool
    reads_values: bool
    is_pure: bool
    is_builtin: bool
    argument_names: tuple[str, ...]
    is_batch_norm: bool
    decomposition: Callable[..., Any] | None

    def get_written_tensors(self, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        """Return the tensors among `args` and `kwargs` that the operator overwrites."""
        if not self.written_keys:
            return ()
        values = [kwargs[key] if isinstance(key, str) else args[key] for key in self.written_keys]
        return tuple(iterate_tensors(values))


@cache
def get_schema(operator: Any) -> OperatorSchema:
    """Return the properties of the ATen overload `operator`."""
    name = operator.overloadpacket.__name__
    written_keys = tuple(
        argument.name if argument.kwarg_only else index
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    if written_keys:
        name = name.removesuffix("_")
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    is_fill = bool(written_keys) and (name == "zero" or is_random or operator is aten.fill_.Scalar)
    is_factory = name.endswith("_like") or name.startswith("new_")
    reads_values = not (is_fill or is_factory) or "rrelu" in name
    return OperatorSchema(
        name,
        written_keys,
        is_view,
        is_random,
        reads_values,
        is_pure=reads_values and not (written_keys or is_random),
        is_builtin=operator.namespace == "aten",
        argument_names=tuple(argument.name for argument in operator._schema.arguments),
        is_batch_norm=operator in _BATCH_NORM_OPERATORS,
        decomposition=DECOMPOSITIONS.get(operator),
    )


def classify_operator(operator: Any, args: Sequence[Any]) -> Primitive:
    """Return the primitive that describes a call of `operator` on `args`."""
    schema = get_schema(operator)
    name = schema.name
    if _is_elementwise(operator):
        return Elementwise()
    if name in ("permute", "transpose", "t"):
        return View(permutation=_get_permutation(name, args))
    if schema.is_view or name in _VIEW_NAMES:
        return View()
    if name == "constant_pad_nd":
        tensor, pad_sizes = args[:2]  # (start, end) pairs, from the last axis backward
        unpadded_count = tensor.ndim - len(pad_sizes) // 2
        return View(padding=(0,) * unpadded_count + tuple(pad_sizes[-2::-2]))
    if name in _CONTRACTIONS:
        return _CONTRACTIONS[name]
    if name == "_grouped_mm" and (args[0].ndim, args[1].ndim) == (2, 3):
        return Contract(((1,), (1,)), ((), (0,)))
    if name == "convolution":
        return _classify_convolution(args)
    if name == "embedding":
        return Gather(padding_index=args[2] if len(args) > 2 and args[2] >= 0 else None)
    if name in ("index", "index_select", "gather"):
        return Gather()
    if name in _POOLING_NAMES:
        spatial_rank = 2 if "2d" in name else 3
        return Reduce(tuple(range(args[0].ndim - spatial_rank, args[0].ndim)))
    if _is_reduction(operator):
        return Reduce(_find_reduced_axes(schema, args))
    is_training_batch_norm = schema.is_batch_norm and args[5]
    state_count = len(list(iterate_tensors(args[3:5]))) if is_training_batch_norm else 0
    return Other(schema.is_builtin, state_count)


def _find_reduced_axes(schema: OperatorSchema, args: Sequence[Any]) -> tuple[int, ...] | None:
    axes = dict(zip(schema.argument_names, args, strict=False)).get("dim")
    axes = [axes] if isinstance(axes, int) else axes
    return tuple(axis % args[0].ndim for axis in axes) if axes and args[0].ndim else None


def _classify_convolution(args: Sequence[Any]) -> Convolve:
    _, kernel, _, stride, padding, dilation, is_transposed, _, groups = args
    spatial_axes = range(2, kernel.ndim)
    return Convolve(
        kernel_axes=(1, 0, *spatial_axes) if is_transposed else (0, 1, *spatial_axes),
        channel_axis=1,
        groups=groups,
        stride=expand_to_axes(stride, len(spatial_axes)),
        padding=expand_to_axes(padding, len(spatial_axes)),
        dilation=expand_to_axes(dilation, len(spatial_axes)),
        transposed=is_transposed,
        groups_split_inputs=is_transposed,
    )


@cache
def _is_elementwise(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags or get_schema(operator).name in _ELEMENTWISE_NAMES


@cache
def _is_reduction(operator: Any) -> bool:
    has_keepdim = any(argument.name == "keepdim" for argument in operator._schema.arguments)
    return has_keepdim or get_schema(operator).name in ("sum", "mean", "max", "min")


def _get_permutation(operator_name: str, args: Sequence[Any]) -> tuple[int, ...]:
    order = list(range(args[0].ndim))
    if operator_name == "permute":
        return tuple(order[axis] for axis in args[1])
    if len(order) > 1:
        first, second = args[1:] or (0, 1)
        order[first], order[second] = order[second], order[first]
    return tuple(order)


def classify_recurrence(function: Any, args: Sequence[Any]) -> Recurrence:
    """Return the primitive for a call of `function`, one of `RECURRENT_FUNCTIONS`, on `args`."""
    name = RECURRENT_FUNCTIONS[function]
    layer_roles = ["input weight", "state weight", "input bias", "state bias"]
    if function.__name__.endswith("_cell"):
        weights = list(iterate_tensors(args[2:]))
        time_axis = None
        step_count = 1
    else:
        # The signature is (data, [batch_sizes,] state, weights, has_biases, layer_count, dropout,
        # train, bidirectional[, batch_first]). Only a packed sequence has batch_sizes.
        is_packed = isinstance(args[3], list | tuple)
        start = 3 if is_packed else 2
        weights, has_biases, layer_count, _, _, is_bidirectional = args[start : start + 6]
        time_axis = None if is_packed else int(args[8])
        step_count = len(args[1]) if time_axis is None else args[0].shape[time_axis]
        direction_count = 2 if is_bidirectional else 1
        weights_per_layer = len(weights) // (layer_count * direction_count)
        layer_roles = [*layer_roles[: 4 if has_biases else 2], "projection"][:weights_per_layer]
    roles = ["data"] * (len(list(iterate_tensors(args))) - len(weights))
    roles += itertools.islice(itertools.cycle(layer_roles), len(weights))
    return Recurrence(tuple(roles), _GATE_COUNTS[name], step_count, time_axis, name == "rnn_relu")
