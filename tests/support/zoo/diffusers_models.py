"""Zoo models from `diffusers`: denoising U-Nets, diffusion transformers and an autoencoder."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from support.zoo.base import (
    HEAD_COUNT,
    HEAD_SIZE,
    IMAGE_BATCH_SIZE,
    LAYER_COUNT,
    SEQUENCE_LENGTH,
    WIDTH,
    BuildersByFamily,
    ModelAndBatch,
)

LATENT_SIZE = 16
LATENT_CHANNELS = 4
TIMESTEP_COUNT = 1000
DIT_CLASS_COUNT = 1000
NORM_GROUP_COUNT = 8  # the default of 32 would leave one channel per group

LATENT_CONFIG = {
    "sample_size": LATENT_SIZE,
    "in_channels": LATENT_CHANNELS,
    "out_channels": LATENT_CHANNELS,
}
UNET_CONFIG = LATENT_CONFIG | {
    "block_out_channels": (32, 32, 64, 64),
    "layers_per_block": 1,
    "norm_num_groups": NORM_GROUP_COUNT,
}
TRANSFORMER_CONFIG = LATENT_CONFIG | {
    "num_layers": LAYER_COUNT,
    "num_attention_heads": HEAD_COUNT,
    "attention_head_dim": HEAD_SIZE,
}


def sample_latents() -> Tensor:
    return torch.randn(IMAGE_BATCH_SIZE, LATENT_CHANNELS, LATENT_SIZE, LATENT_SIZE)


def sample_timesteps() -> Tensor:
    return torch.randint(TIMESTEP_COUNT, (IMAGE_BATCH_SIZE,))


def sample_prompt_embeddings() -> Tensor:
    return torch.randn(IMAGE_BATCH_SIZE, SEQUENCE_LENGTH, WIDTH)


def build_unet(**overrides: Any) -> ModelAndBatch:
    from diffusers import UNet2DModel

    return UNet2DModel(**UNET_CONFIG, **overrides), (sample_latents(), sample_timesteps())


def build_conditional_unet() -> ModelAndBatch:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(**UNET_CONFIG, cross_attention_dim=WIDTH)
    return model, (sample_latents(), sample_timesteps(), sample_prompt_embeddings())


def build_dit() -> ModelAndBatch:
    from diffusers import DiTTransformer2DModel

    labels = torch.randint(DIT_CLASS_COUNT, (IMAGE_BATCH_SIZE,))
    model = DiTTransformer2DModel(**TRANSFORMER_CONFIG)
    return model, (sample_latents(), sample_timesteps(), labels)


def build_pixart() -> ModelAndBatch:
    from diffusers import PixArtTransformer2DModel

    model = PixArtTransformer2DModel(**TRANSFORMER_CONFIG, cross_attention_dim=WIDTH)
    return model, (sample_latents(), sample_prompt_embeddings(), sample_timesteps())


def build_sd3() -> ModelAndBatch:
    from diffusers import SD3Transformer2DModel

    model = SD3Transformer2DModel(
        **TRANSFORMER_CONFIG,
        joint_attention_dim=WIDTH,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=WIDTH,
    )
    latents = sample_latents()
    prompt_embeddings = sample_prompt_embeddings()
    pooled_embeddings = torch.randn(IMAGE_BATCH_SIZE, WIDTH)
    return model, (latents, prompt_embeddings, pooled_embeddings, sample_timesteps())


def build_autoencoder() -> ModelAndBatch:
    from diffusers import AutoencoderKL

    return AutoencoderKL(**LATENT_CONFIG, norm_num_groups=NORM_GROUP_COUNT), sample_latents()


FAMILIES: BuildersByFamily = {
    "diffusion": {
        "diffusers/unet": build_unet,
        "diffusers/dit": build_dit,
        "diffusers/conditional_unet": build_conditional_unet,
        "diffusers/unet_scale_shift": partial(build_unet, resnet_time_scale_shift="scale_shift"),
        "diffusers/autoencoder_kl": build_autoencoder,
        "diffusers/pixart": build_pixart,
        "diffusers/sd3": build_sd3,
    }
}
