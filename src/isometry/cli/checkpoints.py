"""Reads checkpoints, and merges reinitialized tensors back into them.

`init` writes the source checkpoint with the changed tensors replaced, and not the model's state
dict. The state dict lacks the tensors that the model class does not use, and has been converted
to the model's dtype and names.
"""

import argparse
import hashlib
import json
import pickle
import stat
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy import torch
lazy from safetensors import SafetensorError
lazy from safetensors.torch import load_file, save_file

from isometry.cli.checkpoint_keys import map_keys
from isometry.errors import InvalidInput

# In the order in which `from_pretrained` looks for them.
_WEIGHT_FILENAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# A trainer saves the weights under one of these entries. An average is used only if it is alone.
_STATE_ENTRIES = (
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "module",
    "net",
    "network",
    "state_dict_ema",
    "model_ema",
)
_MAX_ENTRY_DEPTH = 4  # Entries nest, and a pickle can contain a reference cycle.
_METADATA = {"format": "pt"}  # Transformers checks this entry when it loads a file.


@dataclass(frozen=True)
class SourceCheckpoint:
    """The contents of the weight files that a model was loaded from.

    Attributes:
        state: The state dict, without the key prefixes of wrappers.
        source_keys: For keys of `state`, the key in the file, which includes those prefixes.
    """

    state: dict[str, Any]
    source_keys: dict[str, str] = field(default_factory=dict)


class WeightWriter:
    """Saves `model` after a change, keeping the rest of its source `checkpoint` bit-identical.

    Create the writer before changing `model`. If `checkpoint` is None, it saves the state dict.
    """

    def __init__(self, model: Any, checkpoint: SourceCheckpoint | None) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._initial_digests: dict[str, bytes] = {}
        if checkpoint is not None:
            self._initial_digests = _compute_digests(_export_tensors(model, checkpoint.state))

    def save_weights(self, path: Path) -> None:
        """Write the weights to `path` in the safetensors format, or raise `OSError`."""
        tensors = _separate_storage(self._collect_tensors())
        # safetensors replaces `path` with a file of mode 0600, whatever the umask is.
        path.touch()
        mode = stat.S_IMODE(path.stat().st_mode)
        try:
            save_file(tensors, str(path), _METADATA)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        with suppress(PermissionError):  # Some file systems have no modes.
            path.chmod(mode)

    def _collect_tensors(self) -> dict[str, Any]:
        """Return the tensors to save, by their keys in the output file."""
        model_state = _select_tensors(self._model.state_dict())
        if self._checkpoint is None:
            return model_state
        tensors = _select_tensors(self._checkpoint.state)
        model_tensors = _export_tensors(self._model, self._checkpoint.state)
        for name, digest in _compute_digests(model_tensors).items():
            if digest != self._initial_digests.get(name):
                dtype = tensors.get(name, model_tensors[name]).dtype
                tensors[name] = model_tensors[name].to(dtype)
        source_keys = self._checkpoint.source_keys
        output = {source_keys.get(name, name): tensor for name, tensor in tensors.items()}
        prefixes = {source_keys.get(name, name).removesuffix(name) for name in tensors}
        if len(prefixes) == 1:
            prefix = prefixes.pop()
            aliases = _find_omitted_aliases(tensors, model_state)
            output |= {prefix + name: tensor for name, tensor in aliases.items()}
        return output


def read_checkpoint(path: Path, model: Any) -> SourceCheckpoint:
    """Return the state dict at `path`, without the prefixes of wrappers of `model`.

    `path` is a weight file, the index of a sharded checkpoint, or a directory with one of those.
    """
    state: dict[str, Any] = {}
    for weight_path in list_weight_files(path):
        state |= read_weight_file(weight_path)
    for _ in range(_MAX_ENTRY_DEPTH):
        entries = (state.get(name) for name in _STATE_ENTRIES)
        state = next((entry for entry in entries if isinstance(entry, dict)), state)
    state = {str(key): value for key, value in state.items()}
    names = map_keys(state, model)
    return SourceCheckpoint(
        {name: state[key] for key, name in names.items()},
        {name: key for key, name in names.items()},
    )


def find_weight_file(directory: Path) -> Path | None:
    """Return the weight file or the index in `directory`, or None if it has neither."""
    paths = (directory / filename for filename in _WEIGHT_FILENAMES)
    return next((path for path in paths if path.is_file()), None)


def list_weight_files(path: Path) -> list[Path]:
    """Return the files that hold the tensors of `path`: a file, an index or a directory."""
    weight_path = find_weight_file(path) if path.is_dir() else path
    if weight_path is None:
        raise InvalidInput(f"{path} has none of the weight files {', '.join(_WEIGHT_FILENAMES)}")
    if weight_path.suffix.lower() != ".json":
        return [weight_path]
    return [weight_path.parent / shard for shard in _read_shard_names(weight_path)]


def _read_shard_names(index_path: Path) -> list[str]:
    try:
        return sorted(set(map(str, json.loads(index_path.read_bytes())["weight_map"].values())))
    except AttributeError, KeyError, TypeError, ValueError:
        raise InvalidInput(
            f"cannot read {index_path}: expected the JSON index of a sharded checkpoint, with a "
            "weight_map"
        ) from None


def read_pretrained(model_name: str, config: Any) -> SourceCheckpoint:
    """Return the checkpoint tensors of `model_name`, a Hugging Face directory or repository.

    `config` must specify no quantization, and may name the weight file.
    """
    from transformers.utils.hub import cached_file

    for sub_config in (config, config.get_text_config(decoder=True)):
        if getattr(sub_config, "quantization_config", None):
            raise InvalidInput(f"--only and --exclude need unquantized weights, got {model_name}")
    explicit_filename = getattr(config, "transformers_weights", None)
    for filename in [explicit_filename] if explicit_filename else _WEIGHT_FILENAMES:
        try:
            path = Path(cached_file(model_name, filename) or "")
        except OSError:
            continue
        if path.suffix != ".json":
            return SourceCheckpoint(read_weight_file(path))
        state: dict[str, Any] = {}
        for shard in _read_shard_names(path):
            state |= read_weight_file(Path(cached_file(model_name, shard) or shard))
        return SourceCheckpoint(state)
    raise InvalidInput(f"{model_name} has none of the weight files {', '.join(_WEIGHT_FILENAMES)}")


def _export_tensors(model: Any, checkpoint_keys: Collection[str]) -> dict[str, Any]:
    """Return the tensors of `model` in the names and layout of a checkpoint's `checkpoint_keys`.

    A tensor that the checkpoint lacks keeps its own name, unless it is tied to one that it has.
    """
    state = _select_tensors(model.state_dict())
    converted_state, prefix = state, ""
    if hasattr(model, "_weight_conversions"):  # `from_pretrained` renamed or fused tensors.
        from transformers.core_model_loading import revert_weight_conversion

        converted_state = revert_weight_conversion(model, state)
        prefix = f"{model.base_model_prefix}."
    candidates = state | converted_state
    exported = {}
    for key in checkpoint_keys:
        for name in (key, prefix + key, key.removeprefix(prefix)):
            if name in candidates:
                exported[key] = candidates[name]
                break
    exported_addresses = {tensor.data_ptr() for tensor in exported.values()}
    return exported | {
        name: tensor
        for name, tensor in converted_state.items()
        if tensor.data_ptr() not in exported_addresses
    }


def _find_omitted_aliases(tensors: dict[str, Any], model_state: dict[str, Any]) -> dict[str, Any]:
    """Return the tied tensors of `model_state` that `tensors` lacks for a strict load.

    The result is empty if `tensors` has other names, since a strict load fails in any case.
    """
    if not tensors.keys() <= model_state.keys():
        return {}
    names_by_address = {model_state[name].data_ptr(): name for name in tensors}
    aliases = {}
    for name, alias in model_state.items():
        if name not in tensors and (saved_name := names_by_address.get(alias.data_ptr())):
            saved_tensor = tensors[saved_name]
            is_same_view = alias.is_set_to(model_state[saved_name])
            aliases[name] = saved_tensor if is_same_view else alias.to(saved_tensor.dtype)
    return aliases


def _compute_digests(tensors: dict[str, Any]) -> dict[str, bytes]:
    """Return a hash of each of `tensors`, which detects a change without keeping a copy."""
    return {
        name: hashlib.sha256(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()).digest()
        for name, tensor in tensors.items()
    }


def _select_tensors(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def _separate_storage(tensors: dict[str, Any]) -> dict[str, Any]:
    """Return `tensors` contiguous and without shared storage, as safetensors requires."""
    separate_tensors = {}
    addresses = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        separate_tensors[name] = tensor.clone() if address in addresses else tensor
        addresses.add(address)
    return separate_tensors


def read_weight_file(path: Path) -> dict[str, Any]:
    """Return the entries of the safetensors or PyTorch file `path`, without executing code."""
    try:
        if path.suffix.lower() == ".safetensors":
            return dict(load_file(path))
        # timm and torchvision save their flags as a Namespace, which only holds attributes.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except ImportError as error:
        reason = f"this command needs {error.name}: install isometry's models extra"
    except pickle.UnpicklingError:
        reason = "it is not a checkpoint, or it contains objects that unpickling would execute"
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
    raise InvalidInput(f"cannot read {path}: {reason}")
