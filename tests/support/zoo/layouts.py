"""The module paths at which faults are injected, for each of ten architectures."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from support.zoo.base import HEAD_COUNT, HEAD_SIZE, WIDTH

type WeightGetter = Callable[[nn.Module], list[Tensor]]  # block -> views of its weights

DEFAULT_WEIGHT_STD = 0.02  # the default `initializer_range` of transformers


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The module paths of one architecture. None or () means that it has no such module.

    Attributes:
        block: A block in the middle of the model.
        previous_block: The block before `block`, if its parameters have the same shapes.
        head: The output layer.
        token_embeddings: Every module that holds the token embedding, a tied head included.
        position_embedding: The learned position embedding.
        trunk_norm: A norm, other than the final one, that no skip connection bypasses.
        up_projection: The layer that computes the MLP's hidden units, relative to `block`.
        down_projection: The layer that consumes those units, relative to `block`.
        hidden_bias_module: The module whose bias is added directly before the MLP's activation,
            relative to `block`.
        branch_output_norm: A norm after `down_projection` in the same branch, relative to `block`.
        get_query_key_weights: Returns views of a block's query and key weights.
        attention_logit_std: The standard deviation of the default attention logits.
        has_layer_scale: Whether each branch ends in a LayerScale.
        has_unit_variance_embedding: Whether the default token embedding has variance 1, which the
            head compensates for.
    """

    block: str
    previous_block: str | None
    head: str
    token_embeddings: tuple[str, ...] = ()
    position_embedding: str | None = None
    trunk_norm: str | None = None

    up_projection: str
    down_projection: str
    hidden_bias_module: str | None = None
    branch_output_norm: str | None = None

    get_query_key_weights: WeightGetter | None = None
    attention_logit_std: float = DEFAULT_WEIGHT_STD**2 * WIDTH
    has_layer_scale: bool = False
    has_unit_variance_embedding: bool = False

    def get_block_submodule(self, model: nn.Module, path: str) -> nn.Module:
        """Return the submodule of `model` at `path`, which is relative to `block`."""
        return model.get_submodule(f"{self.block}.{path}")

    def get_branch_output_module(self, model: nn.Module) -> nn.Module:
        """Return the last module of the MLP branch in the `block` of `model`."""
        return self.get_block_submodule(model, self.branch_output_norm or self.down_projection)


def create_weight_getter(*paths: str) -> WeightGetter:
    """Return a function that gets the weights of a block's submodules at `paths`."""
    return lambda block: [block.get_submodule(path).weight for path in paths]


def get_concatenated_query_key_weights(block: nn.Module) -> list[Tensor]:
    """Return the query and key columns of the fused attention matrix of a GPT-2 `block`."""
    return [block.attn.c_attn.weight[:, : 2 * WIDTH]]


def get_interleaved_query_key_weights(block: nn.Module) -> list[Tensor]:
    """Return the query and key rows of a GPT-NeoX `block`, whose fused matrix is head-major."""
    fused_weight = block.attention.query_key_value.weight
    return [fused_weight.view(HEAD_COUNT, 3, HEAD_SIZE, WIDTH)[:, :2]]


def create_llama_layout(*token_embeddings: str) -> Layout:
    """Return the layout of a model with Llama's module names and the given `token_embeddings`."""
    return Layout(
        block="model.layers.2",
        previous_block="model.layers.1",
        head="lm_head",
        token_embeddings=token_embeddings,
        up_projection="mlp.up_proj",
        down_projection="mlp.down_proj",
        get_query_key_weights=create_weight_getter("self_attn.q_proj", "self_attn.k_proj"),
    )


LAYOUTS = {
    "gpt2": Layout(
        block="transformer.h.2",
        previous_block="transformer.h.1",
        head="lm_head",
        token_embeddings=("transformer.wte", "lm_head"),
        position_embedding="transformer.wpe",
        up_projection="mlp.c_fc",
        down_projection="mlp.c_proj",
        hidden_bias_module="mlp.c_fc",
        get_query_key_weights=get_concatenated_query_key_weights,
    ),
    "llama": create_llama_layout("model.embed_tokens"),
    "gemma": create_llama_layout("model.embed_tokens", "lm_head"),
    "opt": Layout(
        block="model.decoder.layers.2",
        previous_block="model.decoder.layers.1",
        head="lm_head",
        token_embeddings=("model.decoder.embed_tokens", "lm_head"),
        position_embedding="model.decoder.embed_positions",
        up_projection="fc1",
        down_projection="fc2",
        hidden_bias_module="fc1",
        get_query_key_weights=create_weight_getter("self_attn.q_proj", "self_attn.k_proj"),
    ),
    "gpt_neox": Layout(
        block="gpt_neox.layers.2",
        previous_block="gpt_neox.layers.1",
        head="lm_head",
        token_embeddings=("gpt_neox.embed_in",),
        up_projection="mlp.dense_h_to_4h",
        down_projection="mlp.dense_4h_to_h",
        hidden_bias_module="mlp.dense_h_to_4h",
        get_query_key_weights=get_interleaved_query_key_weights,
    ),
    "bert": Layout(
        block="bert.encoder.layer.2",
        previous_block="bert.encoder.layer.1",
        head="cls.predictions.decoder",
        token_embeddings=("bert.embeddings.word_embeddings", "cls.predictions.decoder"),
        position_embedding="bert.embeddings.position_embeddings",
        trunk_norm="bert.encoder.layer.2.output.LayerNorm",
        up_projection="intermediate.dense",
        down_projection="output.dense",
        hidden_bias_module="intermediate.dense",
        get_query_key_weights=create_weight_getter("attention.self.query", "attention.self.key"),
    ),
    "t5": Layout(
        block="encoder.block.2",
        previous_block="encoder.block.1",
        head="lm_head",
        token_embeddings=("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"),
        up_projection="layer.1.DenseReluDense.wi",
        down_projection="layer.1.DenseReluDense.wo",
        get_query_key_weights=create_weight_getter(
            "layer.0.SelfAttention.q", "layer.0.SelfAttention.k"
        ),
        attention_logit_std=1.0,
        has_unit_variance_embedding=True,
    ),
    "vit": Layout(
        block="vit.layers.2",
        previous_block="vit.layers.1",
        head="classifier",
        up_projection="mlp.fc1",
        down_projection="mlp.fc2",
        hidden_bias_module="mlp.fc1",
        get_query_key_weights=create_weight_getter("attention.q_proj", "attention.k_proj"),
    ),
    "resnet": Layout(
        block="resnet.encoder.stages.2.layers.1",
        previous_block=None,
        head="classifier.1",
        trunk_norm="resnet.embedder.embedder.normalization",
        up_projection="layer.1.convolution",
        down_projection="layer.2.convolution",
        hidden_bias_module="layer.1.normalization",
        branch_output_norm="layer.2.normalization",
    ),
    "convnext": Layout(
        block="convnext.encoder.stages.2.layers.1",
        previous_block="convnext.encoder.stages.2.layers.0",
        head="classifier",
        trunk_norm="convnext.encoder.stages.2.downsampling_layer.0",
        up_projection="pwconv1",
        down_projection="pwconv2",
        hidden_bias_module="pwconv1",
        has_layer_scale=True,
    ),
}
