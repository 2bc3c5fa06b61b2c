"""Published initializations. Each modifies a default model in place, with gradients disabled."""

import math

import torch
from torch import Tensor, nn

# The widths for which the default standard deviation of 0.02 was chosen.
TRANSFORMER_REFERENCE_WIDTH = 768
CONVNEXT_REFERENCE_WIDTH = 96  # of the first stage
# Substrings of the name of the last matrix in a residual branch.
BRANCH_OUTPUT_NAMES = ("c_proj.weight", "o_proj.weight", "down_proj", ".o.weight", ".wo.weight")


def get_weight_matrices(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.ndim > 1}


def get_branch_output_weights(model: nn.Module) -> list[Tensor]:
    return [
        weight
        for name, weight in get_weight_matrices(model).items()
        if any(substring in name for substring in BRANCH_OUTPUT_NAMES)
    ]


def apply_width_scaling(model: nn.Module) -> None:
    """Multiply every matrix of `model` by sqrt(reference width / width)."""
    if hasattr(model.config, "hidden_sizes"):
        width_ratio = CONVNEXT_REFERENCE_WIDTH / model.config.hidden_sizes[0]
    else:
        width_ratio = TRANSFORMER_REFERENCE_WIDTH / model.config.hidden_size
    for weight in get_weight_matrices(model).values():
        weight.mul_(math.sqrt(width_ratio))


def apply_depth_scaling(model: nn.Module) -> None:
    """Divide the output weights of the N residual branches of `model` by sqrt(N)."""
    weights = get_branch_output_weights(model)
    for weight in weights:
        weight.div_(math.sqrt(len(weights)))


def apply_gpt2_init(model: nn.Module) -> None:
    """Apply width scaling to `model`, and GPT-2's depth scaling (Radford et al., 2019)."""
    apply_width_scaling(model)
    apply_depth_scaling(model)


def apply_speedrun_init(model: nn.Module) -> None:
    """Apply the nanoGPT speedrun's initialization to `model`: zero branch outputs and a zero head.

    A tied embedding cannot have variance 1 and also be zero, so it is sampled as a hidden matrix.
    """
    embedding = model.get_input_embeddings().weight
    head_weight = model.get_output_embeddings().weight
    fan_in = embedding.shape[1]  # of every matrix except the branch outputs
    for weight in get_weight_matrices(model).values():
        weight.normal_(std=math.sqrt(0.33 / fan_in))
    for weight in get_branch_output_weights(model):
        weight.zero_()
    if head_weight is not embedding:
        embedding.normal_()
        head_weight.zero_()


def apply_deepnorm_init(model: nn.Module) -> None:
    """Apply DeepNorm (Wang et al., arXiv:2203.00555) to the BERT `model`.

    A hook divides each branch by alpha, since norm(alpha * x + f(x)) = norm(x + f(x) / alpha).
    """
    blocks = model.bert.encoder.layer
    alpha = (2 * len(blocks)) ** 0.25
    beta = (8 * len(blocks)) ** -0.25
    apply_width_scaling(model)
    for name, module in blocks.named_modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_normal_(module.weight, 1 if name.endswith(("query", "key")) else beta)
        if name.endswith("output.dense"):
            module.register_forward_hook(lambda _module, _inputs, output: output / alpha)


def sample_mimetic_factors(
    width: int, rank: int, noise_scale: float, identity_scale: float
) -> tuple[Tensor, Tensor]:
    """Return A and B with `rank` rows, where A^T B approximates noise plus a scaled identity.

    The target is `noise_scale` * Z + `identity_scale` * I, with Z Gaussian of variance 1 / `width`.
    """
    noise = noise_scale * torch.randn(width, width) / math.sqrt(width)
    left, singular_values, right = torch.linalg.svd(noise + identity_scale * torch.eye(width))
    roots = singular_values[:rank, None].sqrt()
    return roots * left.T[:rank], roots * right[:rank]


def initialize_mimetic_attention(attention: nn.Module, width: int, head_count: int) -> None:
    """Set the four projections of `attention` so that Q^T K and O V are near scaled identities.

    The projections have `width` features, divided among `head_count` heads.
    """
    query, key, value, output = (
        module for module in attention.modules() if isinstance(module, nn.Linear)
    )
    head_factors = [
        sample_mimetic_factors(width, width // head_count, noise_scale=0.7, identity_scale=0.7)
        for _ in range(head_count)
    ]
    query_factors, key_factors = zip(*head_factors, strict=True)
    query.weight.copy_(torch.cat(query_factors))
    key.weight.copy_(torch.cat(key_factors))
    value_factor, output_factor = sample_mimetic_factors(
        width, width, noise_scale=0.4, identity_scale=-0.4
    )
    value.weight.copy_(value_factor)
    output.weight.copy_(output_factor.T)


def create_sinusoidal_embedding(patch_count: int, width: int) -> Tensor:
    """Return the 2-D sinusoidal position embedding of a square grid of `patch_count` patches.

    Each patch has `width` features.
    """
    coordinates = torch.arange(math.isqrt(patch_count))
    frequencies = 1e-4 ** torch.linspace(0, 1, width // 4)
    angles = (torch.cartesian_prod(coordinates, coordinates)[:, :, None] * frequencies).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def apply_mimetic_init(model: nn.Module) -> None:
    """Apply mimetic initialization (Trockman and Kolter, arXiv:2305.09828) to the ViT `model`."""
    apply_width_scaling(model)
    width = model.config.hidden_size
    for name, module in model.named_modules():
        if name.endswith("attention") and name.count("attention") == 1:
            initialize_mimetic_attention(module, width, model.config.num_attention_heads)
    patch_embedding = model.vit.embeddings.position_embeddings[0, 1:]  # omits the class token
    patch_embedding.copy_(create_sinusoidal_embedding(len(patch_embedding), width))


def apply_zero_gamma_init(model: nn.Module) -> None:
    """Zero the last BatchNorm scale in each block of `model` (Goyal et al., arXiv:1706.02677)."""
    for name, parameter in model.named_parameters():
        if name.endswith("layer.1.normalization.weight"):
            parameter.zero_()


def apply_cait_init(model: nn.Module) -> None:
    """Apply width scaling to `model`, and set each LayerScale to 0.1.

    That is CaiT's value for up to 18 blocks (Touvron et al., arXiv:2103.17239).
    """
    apply_width_scaling(model)
    for name, parameter in model.named_parameters():
        if "layer_scale" in name:
            parameter.fill_(0.1)


def apply_keras_init(model: nn.Module) -> None:
    """Apply Keras's defaults to the LSTM `model`.

    These are Glorot input weights, orthogonal recurrent weights, and a forget gate bias of 1
    (Jozefowicz et al., 2015).
    """
    for name, parameter in model.lstm.named_parameters():
        if name.startswith("weight_hh"):
            nn.init.orthogonal_(parameter)
        elif name.startswith("weight_ih"):
            nn.init.xavier_uniform_(parameter)
        else:
            parameter.zero_()
        if name.startswith("bias_ih"):
            _, forget_gate_bias, _, _ = parameter.chunk(4)
            forget_gate_bias.fill_(1)
    nn.init.xavier_uniform_(model.head.weight)
    model.head.bias.zero_()
