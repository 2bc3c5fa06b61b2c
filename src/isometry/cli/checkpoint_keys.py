"""Maps the keys of a checkpoint to those of a model, by removing what wrappers added to them."""

from collections import defaultdict
from typing import Any

from isometry.errors import InvalidInput

# DataParallel, torch.compile, activation checkpointing and FSDP wrap a module at any depth.
_WRAPPER_NAMES = frozenset(
    {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)
# If a checkpoint has several copies of the model, these attributes hold the one being trained.
_PRIMARY_NAMES = _WRAPPER_NAMES | {"model", "net", "network"}


def map_keys(state: dict[str, Any], model: Any) -> dict[str, str]:
    """Return a distinct name for each key of `state`, which is its name in `model` if it has one.

    Raises:
        InvalidInput: If `state` has several copies of `model` and none is the primary one.
    """
    model_state = model.state_dict()
    wrapper_names = _WRAPPER_NAMES - {part for key in model_state for part in key.split(".")}
    names = {
        key: ".".join(part for part in key.split(".") if part not in wrapper_names) for key in state
    }
    if len(set(names.values())) < len(names):
        names = {key: key for key in state}
    prefix = _find_prefix({names[key]: value for key, value in state.items()}, model)
    inner_names = {name.removeprefix(prefix) for name in names.values() if name.startswith(prefix)}
    for key, name in names.items():
        if name.startswith(prefix):
            names[key] = name.removeprefix(prefix)
        elif name in inner_names or name in model_state:  # A wrapper's own tensor of that name.
            names[key] = f"{name} (outside {prefix.removesuffix('.')})"
    return names


def _find_prefix(state: dict[str, Any], model: Any) -> str:
    """Return the prefix under which `state` has the most tensors of `model`."""
    model_state = model.state_dict()
    # Transformers also loads the checkpoint of a base model into a model with a head.
    base_prefix = f"{getattr(model, 'base_model_prefix', '')}."
    model_keys = {key.removeprefix(base_prefix): key for key in model_state}
    model_keys |= {key: key for key in model_state}
    shape_matches: dict[str, dict[str, bool]] = defaultdict(dict)
    for key, value in state.items():
        starts = [0, *(index + 1 for index, character in enumerate(key) if character == ".")]
        for start in starts:
            if model_key := model_keys.get(key[start:]):
                expected_shape = getattr(model_state[model_key], "shape", None)
                is_match = getattr(value, "shape", None) == expected_shape
                shape_matches[key[:start]][model_key] = is_match
    if not shape_matches:
        return ""
    scores = {
        prefix: (len(matches), sum(matches.values())) for prefix, matches in shape_matches.items()
    }
    best_score = max(scores.values())
    prefixes = [prefix for prefix in scores if scores[prefix] == best_score]
    prefixes.sort(key=lambda prefix: (prefix.count("."), prefix))  # "model." precedes "net.".
    for prefix in prefixes:
        if _PRIMARY_NAMES.issuperset(prefix.split(".")[:-1]):
            return prefix
    # With one matching tensor of several, the error about missing keys is more informative.
    is_copy = best_score[0] > 1 or len(model_state) == 1
    if is_copy and not all(prefix.startswith(prefixes[0]) for prefix in prefixes):
        raise InvalidInput(
            f"--checkpoint must contain one copy of the model, got copies under the prefixes "
            f"{', '.join(map(repr, prefixes))}; save one of them to its own file"
        )
    return prefixes[0]
