"""Reduces the sizes in any `transformers` configuration, by one table of upper bounds.

Only sizes change. Initialization scales, dropout rates and architecture options keep their
default values.
"""

from collections.abc import Sequence
from typing import Any

from support.zoo.base import HEAD_COUNT, HEAD_SIZE, IMAGE_SIZE, LAYER_COUNT, WIDTH

VOCABULARY_SIZE = 320
SPECIAL_TOKEN_COUNT = 4  # lower ids are reserved for padding and other special tokens
EXPERT_COUNT = 4
STATE_SIZE = 16
MAX_STAGE_DEPTH = 2

# Pairs of an upper bound and the fields that it applies to. Models name one size in many ways.
FIELD_BOUNDS = (
    (WIDTH, "hidden_size d_model n_embd dim emb_dim embed_dim word_embed_proj_dim"),
    (WIDTH, "attention_hidden_size output_hidden_size pooler_hidden_size lru_width"),
    (WIDTH, "moe_intermediate_size shared_expert_intermediate_size output_embedding_size"),
    (4 * WIDTH, "intermediate_size ffn_dim d_ff dff n_inner hidden_dim ffn_hidden_size"),
    (4 * WIDTH, "encoder_ffn_dim decoder_ffn_dim"),
    (WIDTH // 2, "embedding_size input_embedding_size kv_lora_rank q_lora_rank"),
    (HEAD_COUNT, "num_attention_heads n_head n_heads num_heads attention_heads num_kv_heads"),
    (HEAD_COUNT, "encoder_attention_heads decoder_attention_heads"),
    (HEAD_SIZE, "head_dim d_kv v_head_dim"),
    (HEAD_SIZE // 2, "rotary_dim qk_rope_head_dim qk_nope_head_dim"),
    (LAYER_COUNT, "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers"),
    (LAYER_COUNT, "num_encoder_layers num_decoder_layers"),
    (STATE_SIZE, "state_size mamba_d_state chunk_size mamba_chunk_size"),
    (VOCABULARY_SIZE, "vocab_size decoder_vocab_size"),
    (EXPERT_COUNT, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (EXPERT_COUNT // 2, "num_experts_per_tok moe_k"),
    (1, "n_group topk_group n_groups first_k_dense_replace"),
    (IMAGE_SIZE, "image_size"),
)
MAX_FIELD_VALUES = {name: bound for bound, names in FIELD_BOUNDS for name in names.split()}
STAGE_WIDTH_FIELDS = ("hidden_sizes", "conv_dim")
PER_LAYER_FIELDS = ("layer_types", "mlp_layer_types", "no_rope_layers")


def shrink_config(config: Any, **overrides: Any) -> Any:
    """Return a small configuration of the same class as `config`, with `overrides` applied.

    The constructor receives only the changed fields, so it recomputes the derived ones.
    """
    changes = {}
    for name, default in config.to_dict().items():
        value = shrink_field(name, default, config)
        if value != default:
            changes[name] = value
    for name in config.sub_configs:
        if (sub_config := getattr(config, name, None)) is not None:
            changes[name] = shrink_config(sub_config).to_dict()
    return type(config)(**changes | overrides)


def shrink_field(name: str, value: Any, config: Any) -> Any:
    """Return the reduced `value` of the field `name` of `config`."""
    if isinstance(value, list | tuple):
        return shrink_list_field(name, value)
    if type(value) is not int:  # isinstance would accept bool
        return value
    if name == "num_key_value_heads":
        if value == config.num_attention_heads:
            return HEAD_COUNT
        return min(value, HEAD_COUNT // 2)  # grouped-query attention stays grouped
    if name.endswith(("_token_id", "_index")) and value >= VOCABULARY_SIZE:
        return value % SPECIAL_TOKEN_COUNT
    return min(value, MAX_FIELD_VALUES.get(name, value))


def shrink_list_field(name: str, values: Sequence[Any]) -> Sequence[Any]:
    """Return the reduced `values` of the field `name`, which has one entry per layer or stage."""
    if name in PER_LAYER_FIELDS:
        return values[:LAYER_COUNT]
    if name == "depths":
        return [min(depth, MAX_STAGE_DEPTH) for depth in values]
    if name in STAGE_WIDTH_FIELDS:
        # Dividing by a power of two keeps the widths divisible by the head and group counts.
        max_divisor = max(min(values) // (WIDTH // 2), 1)
        divisor = 2 ** (max_divisor.bit_length() - 1)
        return [width // divisor for width in values]
    return values
