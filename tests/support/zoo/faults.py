"""Fault injection for the zoo's models, with the modules that a diagnosis must report.

To add a fault, write a function `inject_KIND(model, layout)` and yield it from
`list_applicable_injectors`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from support.zoo import ZOO_MODELS
from support.zoo.base import ModelAndBatch
from support.zoo.layouts import LAYOUTS, Layout

DEAD_UNIT_BIAS = -100.0  # low enough that GELU also returns exactly zero
ONE_HOT_LOGIT_STD = 300.0
POSITION_EMBEDDING_FACTOR = 1e4
HEAD_FACTOR = 1e4
BRANCH_FACTOR = 1e5
MAX_FLOAT16_WEIGHT = 6e4  # below float16's maximum of 65504, so that only the sums overflow

type Injector = Callable[[nn.Module, Layout], None]


@dataclass(frozen=True, kw_only=True)
class InjectedFault:
    """One fault in one architecture.

    Attributes:
        architecture: A key of `ZOO_MODELS` and of `LAYOUTS`.
        expected_paths: A correct finding names one of these modules or a submodule of one.
        injector: Modifies the model in place.
    """

    architecture: str
    expected_paths: tuple[str, ...]
    injector: Injector

    @property
    def kind(self) -> str:
        """The name of `injector` without its prefix, such as "dead_units"."""
        return self.injector.__name__.removeprefix("inject_")

    @property
    def is_fault(self) -> bool:
        """Whether the finding must be a fault, and not a remark.

        Identical layers in series diverge at the first training step, so they are a remark.
        """
        return self.injector is not inject_identical_layers

    def is_expected_layer(self, layer: str | None) -> bool:
        """Return whether `layer` is in `expected_paths` or is a submodule of one of them."""
        return layer is not None and any(
            layer == path or layer.startswith(f"{path}.") for path in self.expected_paths
        )

    def build_model(self, seed: int = 0) -> ModelAndBatch:
        """Return the zoo model for `seed` with the fault injected, and a batch in its dtype."""
        model, x = ZOO_MODELS[self.architecture].build_model(seed)
        with torch.no_grad():
            self.injector(model, LAYOUTS[self.architecture])
        batch = {
            name: value.to(model.dtype) if value.is_floating_point() else value
            for name, value in x.items()
        }
        return model, batch


def list_injected_faults() -> Iterator[InjectedFault]:
    """Yield every kind of fault for every architecture that it applies to."""
    for architecture, layout in LAYOUTS.items():
        for injector, paths in list_applicable_injectors(layout):
            yield InjectedFault(architecture=architecture, expected_paths=paths, injector=injector)


def list_applicable_injectors(layout: Layout) -> Iterator[tuple[Injector, tuple[str, ...]]]:
    """Yield each injector that `layout` has the modules for, with the expected paths."""
    block_paths = (layout.block,)
    yield inject_detached_branch, block_paths
    yield inject_zero_multiplier, block_paths
    yield inject_equal_rows, block_paths
    yield inject_two_zero_matrices, block_paths
    yield inject_float16_overflow, block_paths
    yield inject_large_head, (layout.head,)
    if layout.hidden_bias_module:
        yield inject_dead_units, block_paths
    if layout.get_query_key_weights:
        yield inject_one_hot_attention, block_paths
    if not (layout.branch_output_norm or layout.has_layer_scale):  # either cancels the factor
        yield inject_large_branch, block_paths
    if layout.trunk_norm:
        parent_path = layout.trunk_norm.rpartition(".")[0]
        is_in_block = parent_path.startswith(layout.block)
        yield inject_zero_trunk_norm, block_paths if is_in_block else (parent_path,)
    if layout.token_embeddings:
        yield inject_zero_token_embedding, layout.token_embeddings
    if layout.position_embedding:
        embedding_paths = (layout.token_embeddings[0], layout.position_embedding)
        yield inject_large_position_embedding, embedding_paths
    if layout.head in layout.token_embeddings and not layout.has_unit_variance_embedding:
        yield inject_large_tied_embedding, layout.token_embeddings
    if layout.previous_block:
        yield inject_identical_layers, (layout.previous_block, layout.block)


def inject_detached_branch(model: nn.Module, layout: Layout) -> None:
    """Detach the output of the MLP branch that `layout` locates in `model` from autograd."""
    module = layout.get_branch_output_module(model)
    module.register_forward_hook(lambda _module, _inputs, output: output.detach())


def inject_zero_multiplier(model: nn.Module, layout: Layout) -> None:
    """Multiply the output of the MLP branch that `layout` locates in `model` by a constant zero."""
    module = layout.get_branch_output_module(model)
    module.register_forward_hook(lambda _module, _inputs, output: 0.0 * output)


def inject_equal_rows(model: nn.Module, layout: Layout) -> None:
    """Copy the first unit's weights and bias to every unit of `layout.up_projection` in `model`."""
    layer = layout.get_block_submodule(model, layout.up_projection)
    is_transposed = type(layer).__name__ == "Conv1D"  # GPT-2 stores one unit per column
    rows = layer.weight.T if is_transposed else layer.weight
    rows.copy_(rows[0].clone())
    if layer.bias is not None:
        layer.bias.fill_(layer.bias[0].item())


def inject_two_zero_matrices(model: nn.Module, layout: Layout) -> None:
    """Zero both MLP weights that `layout` locates in `model`, so neither receives a gradient."""
    for path in (layout.up_projection, layout.down_projection):
        layout.get_block_submodule(model, path).weight.zero_()


def inject_float16_overflow(model: nn.Module, layout: Layout) -> None:
    """Convert `model` to float16, and scale `layout.up_projection` so its outputs overflow."""
    weight = layout.get_block_submodule(model, layout.up_projection).weight
    weight.mul_(MAX_FLOAT16_WEIGHT / weight.abs().max())
    model.half()


def inject_large_head(model: nn.Module, layout: Layout) -> None:
    """Multiply the weight of `layout.head` in `model` by `HEAD_FACTOR`.

    A tied embedding is left unchanged.
    """
    head = model.get_submodule(layout.head)
    head.weight = nn.Parameter(HEAD_FACTOR * head.weight)


def inject_dead_units(model: nn.Module, layout: Layout) -> None:
    """Set the biases of `layout.hidden_bias_module` in `model` to `DEAD_UNIT_BIAS`."""
    layout.get_block_submodule(model, layout.hidden_bias_module).bias.fill_(DEAD_UNIT_BIAS)


def inject_one_hot_attention(model: nn.Module, layout: Layout) -> None:
    """Scale the query and key weights of `layout.block` in `model`.

    The attention logits then have the standard deviation `ONE_HOT_LOGIT_STD`.
    """
    for weight in layout.get_query_key_weights(model.get_submodule(layout.block)):
        weight.mul_((ONE_HOT_LOGIT_STD / layout.attention_logit_std) ** 0.5)


def inject_large_branch(model: nn.Module, layout: Layout) -> None:
    """Multiply the weight of `layout.down_projection` in `model` by `BRANCH_FACTOR`."""
    layout.get_block_submodule(model, layout.down_projection).weight.mul_(BRANCH_FACTOR)


def inject_zero_trunk_norm(model: nn.Module, layout: Layout) -> None:
    """Zero the scale of `layout.trunk_norm` in `model`, which no skip connection bypasses."""
    model.get_submodule(layout.trunk_norm).weight.zero_()


def inject_zero_token_embedding(model: nn.Module, layout: Layout) -> None:
    """Zero `layout.token_embeddings[0]` in `model`, making the output independent of the input."""
    model.get_submodule(layout.token_embeddings[0]).weight.zero_()


def inject_large_position_embedding(model: nn.Module, layout: Layout) -> None:
    """Multiply `layout.position_embedding` in `model` by `POSITION_EMBEDDING_FACTOR`."""
    model.get_submodule(layout.position_embedding).weight.mul_(POSITION_EMBEDDING_FACTOR)


def inject_large_tied_embedding(model: nn.Module, layout: Layout) -> None:
    """Scale the tied `layout.token_embeddings[0]` in `model` to variance 1, for large logits."""
    weight = model.get_submodule(layout.token_embeddings[0]).weight
    weight.div_(weight.std())


def inject_identical_layers(model: nn.Module, layout: Layout) -> None:
    """Copy the parameters of `layout.previous_block` into `layout.block` in `model`."""
    previous_block = model.get_submodule(layout.previous_block)
    model.get_submodule(layout.block).load_state_dict(previous_block.state_dict())
