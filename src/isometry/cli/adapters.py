"""Merges a LoRA adapter in PEFT's directory format into the weights of its base model.

A weight W becomes W + (alpha / r) B A, where r is the rank. Rank-stabilized LoRA divides by
sqrt(r) instead, and DoRA then rescales each output unit's weights to a learned norm. PEFT itself
is not used, because an adapter's configuration can make it import modules and load other models.
"""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

lazy import torch

from isometry.cli.checkpoints import read_weight_file
from isometry.errors import InvalidInput

_CONFIG_FILENAME = "adapter_config.json"
_WEIGHT_FILENAMES = ("adapter_model.safetensors", "adapter_model.bin")
_KEY_PREFIX = "base_model.model."
_FACTOR_PATTERN = re.compile(
    r"(.+)\.lora_(?:embedding_)?(A|B|B\.bias|magnitude_vector)(?:\.weight)?"
)
# The options that the merge implements or that do not affect it. Any other must be unset.
_SUPPORTED_OPTIONS = frozenset({
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying",
    "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights",
    "layers_pattern", "layers_to_transform", "lora_alpha", "lora_bias", "lora_dropout",
    "megatron_core", "modules_to_save", "peft_type", "peft_version", "qalora_group_size", "r",
    "rank_pattern", "revision", "runtime_config", "target_modules", "task_type", "use_dora",
    "use_rslora",
})  # fmt: skip
# The others, such as PiSSA, also change the base weights, and the adapter does not record how.
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


def find_adapter(path: Path | None) -> Path | None:
    """Return the PEFT directory that `path` is, or whose adapter file it is, or else None."""
    if path is None:
        return None
    directory = path.parent if path.name in (_CONFIG_FILENAME, *_WEIGHT_FILENAMES) else path
    return directory if (directory / _CONFIG_FILENAME).is_file() else None


def read_base_name(directory: Path) -> str:
    """Return the name or path of the base model of the adapter in `directory`."""
    name = _read_config(directory).get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise InvalidInput(
            f"{directory / _CONFIG_FILENAME} must name a base_model_name_or_path, got {name!r}; "
            f"pass the base model, with --checkpoint {directory}"
        )
    return name


def merge_adapter(model: Any, directory: Path) -> None:
    """Change `model` in place to compute the function of the adapter in `directory`."""
    config = _read_config(directory)
    _check_supported(config, directory)
    paths = [directory / name for name in _WEIGHT_FILENAMES if (directory / name).is_file()]
    if not paths:
        raise InvalidInput(f"{directory} has none of the files {', '.join(_WEIGHT_FILENAMES)}")
    factors_by_module: dict[str, dict[str, Any]] = defaultdict(dict)
    with torch.no_grad():
        for key, tensor in read_weight_file(paths[0]).items():
            name = key.removeprefix(_KEY_PREFIX)
            if match := _FACTOR_PATTERN.fullmatch(name):
                factors_by_module[match[1]][match[2]] = tensor
            else:
                _load_saved_tensor(model, name, tensor, directory)
        for name, factors in factors_by_module.items():
            module = _get_module(model, name, directory)
            try:
                _merge_factors(module, factors, _compute_scale(config, name, len(factors["A"])))
            except (AttributeError, KeyError, RuntimeError, TypeError) as error:
                shapes = {factor: tuple(tensor.shape) for factor, tensor in factors.items()}
                raise InvalidInput(
                    f"{directory} does not match the model: cannot merge LoRA factors of shapes "
                    f"{shapes} into {name}, a {type(module).__name__}"
                ) from error


def _read_config(directory: Path) -> dict[str, Any]:
    path = directory / _CONFIG_FILENAME
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"cannot read {path}: {error}") from None


def _check_supported(config: dict[str, Any], directory: Path) -> None:
    options = [key for key, value in config.items() if value and key not in _SUPPORTED_OPTIONS]
    if config.get("init_lora_weights", True) not in _SUPPORTED_INITIALIZATIONS:
        options.append("init_lora_weights")
    if config.get("peft_type") != "LORA":
        options = ["peft_type"]
    if options:
        raise InvalidInput(
            f"{directory} must be a LoRA or DoRA adapter, got {options[0]}="
            f"{config.get(options[0])!r}; load it with PEFT in a factory, package.module:function"
        )


def _get_module(model: Any, name: str, directory: Path) -> Any:
    """Return the submodule `name` of `model`, with or without its Transformers base model prefix.

    If it is missing, raise an `InvalidInput` that names the adapter's `directory`.
    """
    base_prefix = f"{getattr(model, 'base_model_prefix', '')}."
    for candidate in (name, base_prefix + name, name.removeprefix(base_prefix)):
        try:
            return model.get_submodule(candidate)
        except AttributeError:
            continue
    raise InvalidInput(
        f"{directory} does not match the model: {type(model).__name__} has no module {name}"
    )


def _load_saved_tensor(model: Any, key: str, tensor: Any, directory: Path) -> None:
    """Load `tensor`, which the adapter stores in full, into the entry `key` of `model`.

    Examples are a bias and a head's weight. Errors name the adapter's `directory`.
    """
    module_name, _, name = key.replace(".base_layer.", ".").rpartition(".")
    module = _get_module(model, module_name, directory)
    target = getattr(module, name, None)
    if target is None or target.shape != tensor.shape:
        problem = "unexpected key" if target is None else "shape mismatch for"
        raise InvalidInput(f"{directory} does not match the model: {problem} {key}")
    if ".base_layer." in key or not isinstance(target, torch.nn.Parameter):
        target.copy_(tensor)
    elif not torch.equal(target, tensor.to(target)):
        _replace_parameter(module, name, tensor)


def _compute_scale(config: dict[str, Any], module_name: str, rank: int) -> float:
    alpha = config["lora_alpha"]
    for pattern, pattern_alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module_name):
            alpha = pattern_alpha
            break
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _merge_factors(module: Any, factors: dict[str, Any], scale: float) -> None:
    dtype = torch.promote_types(module.weight.dtype, torch.float32)
    factors = {name: tensor.to(module.weight.device, dtype) for name, tensor in factors.items()}
    # An embedding and Transformers' Conv1D, whose output size is `nf`, store (inputs, outputs).
    is_transposed = isinstance(module, torch.nn.Embedding) or hasattr(module, "nf")
    weight = module.weight.T if is_transposed else module.weight
    update = scale * factors["B"].flatten(1) @ factors["A"].flatten(1)
    if update.shape != weight.flatten(1).shape:
        raise RuntimeError(f"expected an update of shape {weight.shape}, got {update.shape}")
    rows = weight.flatten(1) + update
    if "magnitude_vector" in factors:
        rows *= factors["magnitude_vector"].reshape(-1, 1) / rows.norm(dim=1, keepdim=True)
    _replace_parameter(module, "weight", rows.T if is_transposed else rows.reshape(weight.shape))
    if "B.bias" in factors:
        _replace_parameter(module, "bias", module.bias + scale * factors["B.bias"])


def _replace_parameter(module: Any, name: str, value: Any) -> None:
    """Replace the parameter `name` of `module` with a new parameter that holds `value`.

    A module tied to `module` thus keeps its original value, as in PEFT.
    """
    original = getattr(module, name)
    value = value.to(original).contiguous()
    setattr(module, name, torch.nn.Parameter(value, original.requires_grad))
