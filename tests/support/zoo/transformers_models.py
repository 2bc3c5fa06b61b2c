"""Zoo models from `transformers`, named by their `model_type`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from support.zoo.base import (
    BATCH_SIZE,
    CLASS_COUNT,
    HEAD_COUNT,
    HEAD_SIZE,
    IMAGE_BATCH_SIZE,
    IMAGE_SIZE,
    SEQUENCE_LENGTH,
    WIDTH,
    Batch,
    Builder,
    BuildersByFamily,
    ModelAndBatch,
)
from support.zoo.transformers_configs import (
    EXPERT_COUNT,
    SPECIAL_TOKEN_COUNT,
    VOCABULARY_SIZE,
    shrink_config,
)

AUDIO_SAMPLE_COUNT = 8000  # half a second at 16 kHz, which the convolutions reduce to 24 frames
MEL_FRAME_COUNT = 2 * SEQUENCE_LENGTH
MEL_BIN_COUNT = 80

# Model types, separated by whitespace.
DECODERS = """gpt2 llama bloom qwen2 gemma falcon opt gpt_neox gptj qwen3 gemma2 gemma3_text phi
    phi3 olmo olmo2 mistral gpt_neo gpt_bigcode codegen mpt stablelm starcoder2 cohere granite
    persimmon nemotron glm4 smollm3 xglm biogpt openai-gpt ctrl helium exaone4"""
ENCODERS = """bert roberta albert deberta deberta-v2 electra modernbert distilbert mpnet roformer
    convbert megatron-bert ernie fnet nystromformer rembert roberta-prelayernorm data2vec-text"""
ENCODER_DECODERS = """t5 bart marian pegasus mt5 mbart blenderbot m2m_100 umt5 longt5 plbart mvp"""
MOE_DECODERS = """mixtral qwen2_moe olmoe qwen3_moe deepseek_v2 deepseek_v3 granitemoe phimoe
    gpt_oss glm4_moe ernie4_5_moe"""
STATE_SPACE_MODELS = """mamba mamba2 jamba rwkv falcon_mamba recurrent_gemma bamba"""
VISION_TRANSFORMERS = """vit beit swin swinv2 dinov2 data2vec-vision ijepa poolformer"""
CNNS = """resnet convnext convnextv2 regnet bit mobilenet_v1 mobilenet_v2"""
WAVEFORM_MODELS = """wav2vec2 hubert wav2vec2-conformer wavlm data2vec-audio unispeech sew"""

# A size needs an override if it has no default, if it depends on another size, or if
# `shrink_config` would remove a layer type from the model.
MAMBA_OVERRIDES = {"intermediate_size": 2 * WIDTH}  # the default expansion factor
SWIN_OVERRIDES = {"embed_dim": 24, "window_size": 2}
CONFIG_OVERRIDES: dict[str, dict[str, Any]] = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "nemotron": {"num_key_value_heads": HEAD_COUNT},
    "deepseek_v2": {"num_experts_per_tok": EXPERT_COUNT // 2, "head_dim": HEAD_SIZE // 2},
    "deepseek_v3": {"head_dim": HEAD_SIZE // 2},
    "mamba": MAMBA_OVERRIDES,
    "falcon_mamba": MAMBA_OVERRIDES,
    "mamba2": {"num_heads": 2 * HEAD_COUNT},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"mamba_n_heads": 2 * HEAD_COUNT, "mamba_d_head": "auto", "attn_layer_indices": [2]},
    "recurrent_gemma": {"lru_width": WIDTH},
    "swin": SWIN_OVERRIDES,
    "swinv2": SWIN_OVERRIDES,
    "bit": {"num_groups": 2},
    "wav2vec2-conformer": {"vocab_size": VOCABULARY_SIZE},
    "whisper": {"max_source_positions": MEL_FRAME_COUNT // 2},
}


def sample_token_ids() -> Tensor:
    return torch.randint(SPECIAL_TOKEN_COUNT, VOCABULARY_SIZE, (BATCH_SIZE, SEQUENCE_LENGTH))


def sample_text_batch() -> Batch:
    return {"input_ids": sample_token_ids()}


def sample_seq2seq_batch() -> Batch:
    return {"input_ids": sample_token_ids(), "decoder_input_ids": sample_token_ids()}


def sample_image_batch() -> Batch:
    return {"pixel_values": torch.randn(IMAGE_BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE)}


def sample_waveform_batch() -> Batch:
    return {"input_values": torch.randn(BATCH_SIZE, AUDIO_SAMPLE_COUNT)}


def sample_spectrogram_batch() -> Batch:
    features = torch.randn(BATCH_SIZE, MEL_BIN_COUNT, MEL_FRAME_COUNT)
    return {"input_features": features, "decoder_input_ids": sample_token_ids()}


# The keys are the suffixes of the `AutoModelFor` classes.
BATCH_SAMPLERS: dict[str, Callable[[], Batch]] = {
    "CausalLM": sample_text_batch,
    "MaskedLM": sample_text_batch,
    "Seq2SeqLM": sample_seq2seq_batch,
    "ImageClassification": sample_image_batch,
    "SpeechSeq2Seq": sample_spectrogram_batch,
    "CTC": sample_waveform_batch,
}


def build_task_model(model_type: str, task: str) -> ModelAndBatch:
    """Return a small model of `model_type` with the head for `task`, and a batch for that task."""
    import transformers

    default_config = transformers.AutoConfig.for_model(model_type)
    config = shrink_config(default_config, **CONFIG_OVERRIDES.get(model_type, {}))
    if task == "ImageClassification":
        config.num_labels = CLASS_COUNT
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    return model, BATCH_SAMPLERS[task]()


def create_builders(model_types: str, task: str) -> dict[str, Builder]:
    """Return a builder for each name in `model_types`, with the head for `task`."""
    return {name: partial(build_task_model, name, task) for name in model_types.split()}


FAMILIES: BuildersByFamily = {
    "decoder": create_builders(DECODERS, "CausalLM"),
    "encoder": create_builders(ENCODERS, "MaskedLM"),
    "encoder-decoder": create_builders(ENCODER_DECODERS, "Seq2SeqLM"),
    "experts": {
        **create_builders(MOE_DECODERS, "CausalLM"),
        **create_builders("switch_transformers", "Seq2SeqLM"),
    },
    "state-space": create_builders(STATE_SPACE_MODELS, "CausalLM"),
    "vit": create_builders(VISION_TRANSFORMERS, "ImageClassification"),
    "cnn": create_builders(CNNS, "ImageClassification"),
    "speech": create_builders("whisper", "SpeechSeq2Seq") | create_builders(WAVEFORM_MODELS, "CTC"),
}
