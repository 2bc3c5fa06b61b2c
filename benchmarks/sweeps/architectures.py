"""Small character-level language models, built from the classes of transformers and PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
lazy import transformers

from benchmarks.sweeps.tasks import ALPHABET, CONTEXT_LENGTH

WIDTH = 64
HEAD_COUNT = 4
BLOCK_COUNT = 4
MLP_WIDTH = 4 * WIDTH
WEIGHT_STD = 0.02  # the default of transformers, for both GPT-2 and Llama
SHARED_CONFIG = {
    "vocab_size": len(ALPHABET),
    "hidden_size": WIDTH,
    "num_attention_heads": HEAD_COUNT,
    "num_hidden_layers": BLOCK_COUNT,
    "max_position_embeddings": CONTEXT_LENGTH,
    "initializer_range": WEIGHT_STD,
    "bos_token_id": None,
    "eos_token_id": None,
    "use_cache": False,
}


class Decoder(NamedTuple):
    """A language model, with uniform access to the weights that GPT-2 and Llama name differently.

    `position_embedding` is None for Llama, whose positions are rotary. The two lists of output
    weights hold the last matrix of each block's attention and of each block's MLP.
    """

    model: nn.Module
    blocks: nn.ModuleList
    token_embedding: Tensor
    position_embedding: Tensor | None
    head_weight: Tensor
    query_key_weights: list[Tensor]
    attention_output_weights: list[Tensor]
    mlp_output_weights: list[Tensor]


def build_gpt2(is_tied: bool = True) -> Decoder:
    """Return a GPT-2 without dropout. With `is_tied`, its head is its token embedding."""
    config = transformers.GPT2Config(
        **SHARED_CONFIG,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        resid_pdrop=0.0,
        tie_word_embeddings=is_tied,
    )
    model = transformers.GPT2LMHeadModel(config)
    blocks = model.transformer.h
    return Decoder(
        model=model,
        blocks=blocks,
        token_embedding=model.transformer.wte.weight,
        position_embedding=model.transformer.wpe.weight,
        head_weight=model.lm_head.weight,
        # The columns of c_attn are the query, key and value weights, concatenated.
        query_key_weights=[block.attn.c_attn.weight[:, : 2 * WIDTH] for block in blocks],
        attention_output_weights=[block.attn.c_proj.weight for block in blocks],
        mlp_output_weights=[block.mlp.c_proj.weight for block in blocks],
    )


def build_llama(is_tied: bool = False) -> Decoder:
    """Return a Llama. With `is_tied`, its head is its token embedding."""
    gated_width = 2 * MLP_WIDTH // 3  # three matrices with the parameter count of GPT-2's two
    config = transformers.LlamaConfig(
        **SHARED_CONFIG, intermediate_size=gated_width, tie_word_embeddings=is_tied
    )
    model = transformers.LlamaForCausalLM(config)
    blocks = model.model.layers
    return Decoder(
        model=model,
        blocks=blocks,
        token_embedding=model.model.embed_tokens.weight,
        position_embedding=None,
        head_weight=model.lm_head.weight,
        query_key_weights=[
            layer.weight
            for block in blocks
            for layer in (block.self_attn.q_proj, block.self_attn.k_proj)
        ],
        attention_output_weights=[block.self_attn.o_proj.weight for block in blocks],
        mlp_output_weights=[block.mlp.down_proj.weight for block in blocks],
    )


class PostNormTransformer(nn.Module):
    """A causal transformer that normalizes after each residual sum, as the original one did."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(len(ALPHABET), WIDTH)
        self.position_embedding = nn.Embedding(CONTEXT_LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEAD_COUNT, MLP_WIDTH, dropout=0.0, batch_first=True)
            for _ in range(depth)
        )
        self.head = nn.Linear(WIDTH, len(ALPHABET))
        for matrix in get_weight_matrices(self.layers):
            nn.init.xavier_uniform_(matrix)

    def forward(self, token_ids: Tensor) -> Tensor:
        length = token_ids.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        x = self.token_embedding(token_ids) + self.position_embedding(torch.arange(length))
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def build_bigram_model() -> nn.Module:
    """Return a model that predicts the next character from the current character alone."""
    return nn.Sequential(nn.Embedding(len(ALPHABET), WIDTH), nn.Linear(WIDTH, len(ALPHABET)))


def get_weight_matrices(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.ndim == 2]
