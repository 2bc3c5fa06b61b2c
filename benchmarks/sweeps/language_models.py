"""Sweeps of transformers on the text task.

Each `build_with_*` function takes `build_gpt2` or `build_llama`, and modifies the model that it
returns. By default, GPT-2's head is tied to its token embedding and Llama's is not.
"""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor, nn

from benchmarks.sweeps.architectures import (
    BLOCK_COUNT,
    WEIGHT_STD,
    WIDTH,
    Decoder,
    PostNormTransformer,
    build_bigram_model,
    build_gpt2,
    build_llama,
    get_weight_matrices,
)
from benchmarks.sweeps.points import SweepPoint, create_sweep
from benchmarks.sweeps.tasks import TEXT_TASK

type DecoderBuilder = Callable[..., Decoder]

DECODER_BUILDERS = {"GPT-2": build_gpt2, "Llama": build_llama}


def scale_weights(decoder: Decoder, weights: Iterable[Tensor | None], scale: float) -> nn.Module:
    """Multiply `weights` by `scale` in place, skipping None, and return the model of `decoder`."""
    for weight in weights:
        if weight is not None:
            weight.mul_(scale)
    return decoder.model


def build_with_defaults(build_decoder: DecoderBuilder) -> nn.Module:
    return build_decoder().model


def build_with_attention_logit_std(build_decoder: DecoderBuilder, std: float) -> nn.Module:
    """Return `build_decoder()` with attention logits whose standard deviation is about `std`.

    After a norm, query and key weights of standard deviation w give the logits WIDTH * w^2.
    """
    decoder = build_decoder()
    return scale_weights(decoder, decoder.query_key_weights, (std / WIDTH) ** 0.5 / WEIGHT_STD)


def build_with_scaled_head(build_decoder: DecoderBuilder, scale: float) -> nn.Module:
    decoder = build_decoder(is_tied=False)
    return scale_weights(decoder, [decoder.head_weight], scale)


def build_with_tied_embedding_std(build_decoder: DecoderBuilder, std: float) -> nn.Module:
    decoder = build_decoder(is_tied=True)
    return scale_weights(decoder, [decoder.token_embedding], std / WEIGHT_STD)


def build_with_scaled_embeddings(
    build_decoder: DecoderBuilder, scale: float, *, is_tied: bool
) -> nn.Module:
    decoder = build_decoder(is_tied=is_tied)
    return scale_weights(decoder, [decoder.token_embedding, decoder.position_embedding], scale)


def build_with_scaled_positions(build_decoder: DecoderBuilder, scale: float) -> nn.Module:
    decoder = build_decoder()
    return scale_weights(decoder, [decoder.position_embedding], scale)


def build_with_scaled_mlp_output(build_decoder: DecoderBuilder, scale: float) -> nn.Module:
    """Return `build_decoder()` with its middle block's MLP output weight multiplied by `scale`."""
    decoder = build_decoder()
    return scale_weights(decoder, [decoder.mlp_output_weights[BLOCK_COUNT // 2]], scale)


def build_with_zero_token_embedding(build_decoder: DecoderBuilder) -> nn.Module:
    decoder = build_decoder(is_tied=False)
    return scale_weights(decoder, [decoder.token_embedding], 0)


def build_with_zero_branch_outputs(build_decoder: DecoderBuilder) -> nn.Module:
    decoder = build_decoder()
    return scale_weights(decoder, decoder.attention_output_weights + decoder.mlp_output_weights, 0)


def build_with_zero_branch_outputs_and_head(build_decoder: DecoderBuilder) -> nn.Module:
    decoder = build_decoder(is_tied=False)
    weights = [*decoder.attention_output_weights, *decoder.mlp_output_weights, decoder.head_weight]
    return scale_weights(decoder, weights, 0)


def build_with_zero_block_matrices(build_decoder: DecoderBuilder) -> nn.Module:
    decoder = build_decoder()
    return scale_weights(decoder, get_weight_matrices(decoder.blocks), 0)


def build_with_identical_blocks(build_decoder: DecoderBuilder) -> nn.Module:
    decoder = build_decoder()
    first_block, *later_blocks = decoder.blocks
    for block in later_blocks:
        block.load_state_dict(first_block.state_dict())
    return decoder.model


# A sweep's name, with the name of its parameter and the function that builds its models.
SWEEP_BUILDERS = {
    "attention logits": ("std", build_with_attention_logit_std),
    "untied head": ("scale", build_with_scaled_head),
    "tied token embedding": ("std", build_with_tied_embedding_std),
    "tied embeddings": ("scale", partial(build_with_scaled_embeddings, is_tied=True)),
    "untied embeddings": ("scale", partial(build_with_scaled_embeddings, is_tied=False)),
    "position embedding": ("scale", build_with_scaled_positions),
    "one MLP output": ("scale", build_with_scaled_mlp_output),
}
# Modifications that have no parameter to sweep.
VARIANT_BUILDERS = {
    "default": build_with_defaults,
    "zero untied token embedding": build_with_zero_token_embedding,
    "zero branch outputs": build_with_zero_branch_outputs,
    "zero branch outputs and head": build_with_zero_branch_outputs_and_head,
    "zero block matrices": build_with_zero_block_matrices,
    "identical blocks": build_with_identical_blocks,
}


def create_decoder_sweep(decoder_name: str, name: str, values: Iterable[float]) -> list[SweepPoint]:
    """Return the sweep `name` of `SWEEP_BUILDERS` over `values`, for the model `decoder_name`."""
    parameter_name, builder = SWEEP_BUILDERS[name]
    build_model = partial(builder, DECODER_BUILDERS[decoder_name])
    return create_sweep(TEXT_TASK, f"{decoder_name} {name}", parameter_name, values, build_model)


def create_decoder_variant(decoder_name: str, name: str) -> SweepPoint:
    """Return the variant `name` of `VARIANT_BUILDERS`, for the model `decoder_name`."""
    build_model = partial(VARIANT_BUILDERS[name], DECODER_BUILDERS[decoder_name])
    return SweepPoint(TEXT_TASK, decoder_name, name, build_model)


REFERENCE_POINT = SweepPoint(
    TEXT_TASK, "text reference", "GPT-2", partial(build_with_defaults, build_gpt2)
)
SWEEP_POINTS = [
    REFERENCE_POINT,
    SweepPoint(TEXT_TASK, "text control", "bigram", build_bigram_model),
    *create_decoder_sweep("GPT-2", "attention logits", (1, 3, 10, 30, 100, 1000)),
    *create_decoder_sweep("GPT-2", "untied head", (10, 30, 100, 300, 1e3, 1e4)),
    *create_decoder_sweep("GPT-2", "tied token embedding", (0.1, 0.3, 0.5, 1, 3)),
    *create_decoder_sweep("GPT-2", "tied embeddings", (0.01,)),
    *create_decoder_sweep("GPT-2", "untied embeddings", (50,)),
    *create_decoder_sweep("GPT-2", "position embedding", (10, 100, 1e3, 1e4)),
    *create_decoder_sweep("GPT-2", "one MLP output", (10, 100, 1e3, 1e4, 1e5)),
    create_decoder_variant("GPT-2", "zero untied token embedding"),
    create_decoder_variant("GPT-2", "zero branch outputs"),
    create_decoder_variant("GPT-2", "zero branch outputs and head"),
    create_decoder_variant("GPT-2", "zero block matrices"),
    create_decoder_variant("GPT-2", "identical blocks"),
    *create_decoder_sweep("Llama", "attention logits", (10, 1000)),
    *create_decoder_sweep("Llama", "untied head", (30, 1e3)),
    *create_decoder_sweep("Llama", "tied token embedding", (1,)),
    *create_decoder_sweep("Llama", "one MLP output", (100, 1e5)),
    create_decoder_variant("Llama", "default"),
    create_decoder_variant("Llama", "zero branch outputs"),
    create_decoder_variant("Llama", "zero block matrices"),
    *create_sweep(TEXT_TASK, "post-norm", "depth", (2, 6, 12, 18, 24, 48), PostNormTransformer),
]
