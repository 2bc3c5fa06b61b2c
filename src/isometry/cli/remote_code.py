"""Prevents a Transformers configuration from loading hub kernels or a repository's code.

`trust_remote_code=False` covers only the top-level `auto_map`. Transformers also downloads and
imports code for an attention or experts implementation, for most quantization methods, for the
default kernels of `from_pretrained`, and in the constructors of a few models such as RWKV.
`load_config` removes the values that request code, and `disable_hub_kernels` blocks the rest.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
lazy from unittest import mock

lazy import transformers

from isometry.errors import InvalidInput

# The implementations that use PyTorch alone. "flash_attention_2" falls back to a hub kernel.
_BUILTIN_IMPLEMENTATIONS = ("eager", "sdpa", "grouped_mm", "batched_mm")
_IMPLEMENTATION_KEYS = ("attn_implementation", "experts_implementation")
_REMOTE_CODE_KEYS = ("auto_map", "custom_pipelines", "trust_remote_code")
# The quantization methods whose weights Transformers converts to floats without a kernel.
_DEQUANTIZABLE_METHODS = ("fp8", "mxfp4")


def load_config(model_name: str, loads_weights: bool) -> Any:
    """Return the configuration of `model_name`, without the values that would load code.

    Raises:
        InvalidInput: If `loads_weights` is true and the weights need a quantization kernel.
    """
    config = transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)
    values, _ = transformers.PreTrainedConfig.get_config_dict(model_name)
    safe_values = _remove_code_requests(values, loads_weights)
    return config if safe_values == values else type(config).from_dict(safe_values)


@contextmanager
def disable_hub_kernels() -> Iterator[None]:
    """Make every attempt by Transformers to load a hub kernel fail inside the context."""
    from transformers.integrations import hub_kernels

    def reject_kernel(repository: str, *args: object, **kwargs: object) -> NoReturn:
        raise InvalidInput(
            f"the model requires the hub kernel {repository!r}, and isometry runs no downloaded "
            "code; build the model in a factory, package.module:function"
        )

    # The variable turns off the optional kernels, but `get_kernel` does not consult it.
    with (
        mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"),
        mock.patch.object(hub_kernels, "get_kernel_hub", reject_kernel, create=True),
    ):
        yield


def _remove_code_requests(value: Any, loads_weights: bool) -> Any:
    """Return a copy of the JSON `value` without the entries that load code, at any depth.

    A quantization configuration becomes a dequantization request if `loads_weights`, and is
    otherwise removed.
    """
    if isinstance(value, list):
        return [_remove_code_requests(item, loads_weights) for item in value]
    if not isinstance(value, dict):
        return value
    safe_entries = {}
    for key, item in value.items():
        if key == "quantization_config":
            if item and loads_weights:
                safe_entries[key] = _request_dequantization(item)
        elif not _is_code_request(str(key), item):
            safe_entries[key] = _remove_code_requests(item, loads_weights)
    return safe_entries


def _is_code_request(key: str, value: Any) -> bool:
    if any(name in key for name in _IMPLEMENTATION_KEYS):
        return value not in _BUILTIN_IMPLEMENTATIONS
    return key in _REMOTE_CODE_KEYS


def _request_dequantization(quantization: dict[str, Any]) -> dict[str, Any]:
    method = quantization.get("quant_method")
    # Either of these keys selects bitsandbytes, whatever quant_method says.
    if quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        method = "bitsandbytes"
    if method not in _DEQUANTIZABLE_METHODS:
        raise InvalidInput(
            f"weights quantized with quant_method={method!r} can load kernels from the hub, and "
            "isometry runs no downloaded code; use unquantized weights, --fresh or a factory"
        )
    return quantization | {"dequantize": True}
