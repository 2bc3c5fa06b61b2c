"""Network files in TOML and JSON.

A file holds either a list of `layers`, or the arguments of a `design`. A layer's type name, keys
and format version come from its class. A network is written in the oldest version that can
represent it: version 2 added positions and gated layers.
"""

import inspect
import itertools
import json
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

lazy import tomli_w

from isometry.atomic_files import write_atomically
from isometry.errors import InvalidInput, InvalidNetwork
from isometry.network.activation_function import ActivationFunction
from isometry.network.designs import cnn, mlp, transformer
from isometry.network.layers import LAYER_TYPES, Dense, Layer
from isometry.network.network import Network
from isometry.network.traversal import iterate_layers
from isometry.validation import resolve_name

_MAX_FILE_BYTES = 16 * 2**20
_POSITIONS_FORMAT_VERSION = 2
_POSITION_KEYS = ("input_similarity", "batch", "pixels", "tokens")
_NETWORK_KEYS = (*_POSITION_KEYS, "q_star", "input_variance", "input_width", "layers")  # as written
_DESIGNS: dict[str, Callable[..., Network]] = {"mlp": mlp, "transformer": transformer, "cnn": cnn}
_DESIGN_KEYS = {
    name: tuple(inspect.signature(build).parameters) for name, build in _DESIGNS.items()
}
_TOP_LEVEL_KEYS = dict.fromkeys(
    itertools.chain(("format_version", "design"), *_DESIGN_KEYS.values(), _NETWORK_KEYS)
)


def load(path: str | Path) -> Network:
    """Return the network in the file at `path`.

    Args:
        path: A UTF-8 .toml or .json file with a list of layers, or with the arguments of `mlp`,
            `transformer` or `cnn`. Keys ignore case and hyphens.

    Returns:
        The description of the network.

    Raises:
        InvalidNetwork: If the file is malformed, exceeds 16 MiB or describes an invalid network.
        OSError: If the file cannot be read.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory, "network.toml")
        ...     _ = path.write_text("depth = 32")
        ...     load(path).depth
        32
    """
    path = Path(path)
    syntax = _get_syntax(path)
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    try:
        if len(content) > _MAX_FILE_BYTES:
            raise InvalidNetwork(f"a network file must be at most {_MAX_FILE_BYTES >> 20} MiB")
        text = content.decode("utf-8-sig")
        if syntax == "JSON":
            return deserialize_network(json.loads(text, object_pairs_hook=_create_unique_table))
        return deserialize_network(tomllib.loads(text))
    except UnicodeDecodeError:
        raise InvalidNetwork(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except InvalidInput as error:
        raise InvalidNetwork(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidNetwork(f"{path} is not valid {syntax}: {error}") from None


def save(network: Network, path: str | Path) -> None:
    """Write `network` to `path` atomically, so that `load` returns an equal network.

    Args:
        network: The network to save.
        path: The file to create or replace. Its suffix, .toml or .json, selects the syntax.

    Raises:
        InvalidNetwork: If the suffix is another, or an activation is a custom callable.
        OSError: If the file cannot be written.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     save(mlp(8, "relu"), f"{directory}/network.json")
        ...     load(f"{directory}/network.json") == mlp(8, "relu")
        True
    """
    path = Path(path)
    data = serialize_network(network)
    text = json.dumps(data, indent=2) + "\n" if _get_syntax(path) == "JSON" else tomli_w.dumps(data)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _get_syntax(path: Path) -> str:
    """Return "TOML" or "JSON", by the suffix of `path`."""
    if path.suffix.lower() not in (".toml", ".json"):
        raise InvalidNetwork(f"a network file must end in .toml or .json, got {str(path)!r}")
    return path.suffix[1:].upper()


def serialize_network(network: Network) -> dict[str, Any]:
    """Return the content of a file for `network`, as numbers, strings, lists and dicts."""
    fields = {key: getattr(network, key) for key in _NETWORK_KEYS}
    fields["input_similarity"] = network.input_similarity or None  # version 1 has no such key
    version = max(layer.format_version for layer, _ in iterate_layers(network.layers))
    if any(fields[key] for key in _POSITION_KEYS):
        version = max(version, _POSITIONS_FORMAT_VERSION)
    return {"format_version": version, **_serialize_fields(fields)}


def _serialize_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` without those that are None, which TOML cannot represent."""
    return {key: _serialize_value(value) for key, value in fields.items() if value is not None}


def _serialize_value(value: Any) -> Any:
    if isinstance(value, ActivationFunction):
        if not value.is_built_in:
            raise InvalidNetwork(
                f"only built-in activations can be saved, but {value.name} is a Python callable"
            )
        return value.name
    if isinstance(value, Layer):
        layer_type = type(value)
        if layer_type not in LAYER_TYPES.values():
            raise InvalidNetwork(f"{layer_type.__name__} cannot be saved: it has no own type_name")
        fields = {key: getattr(value, key) for key in inspect.signature(layer_type).parameters}
        return {"type": value.type_name, **_serialize_fields(fields)}
    if isinstance(value, tuple):
        return [_serialize_value(item) for item in value]
    return value


def deserialize_network(data: Any) -> Network:
    """Return the network that `data`, the parsed content of a file, describes."""
    _validate_format_version(data)  # first, since a later version may have other keys
    table = _normalize_keys(data, _TOP_LEVEL_KEYS, aliases={"version": "format_version"})
    table.pop("format_version", None)
    if "layers" not in table:
        return build_design(table.pop("design", "mlp"), table)
    for key in table:
        if key not in _NETWORK_KEYS:
            raise InvalidNetwork(f"the key {key!r} cannot be combined with 'layers'")
    return Network(_deserialize_layers(table.pop("layers")), **table)


def build_design(
    design: str, arguments: dict[str, Any], format_key: Callable[[str], str] = str
) -> Network:
    """Return the network that the constructor named `design` builds from `arguments`.

    `format_key` converts an argument's name to the user's notation, such as a flag, for errors.
    """
    design = resolve_name("design", design, _DESIGNS)
    for key in arguments:
        if key not in _DESIGN_KEYS[design]:
            designs = [name for name, keys in _DESIGN_KEYS.items() if key in keys]
            requirement = f"the design {' or '.join(designs)}" if designs else "a list of layers"
            raise InvalidNetwork(f"{format_key(key)} requires {requirement}")
    return _DESIGNS[design](**arguments)


def _validate_format_version(data: Any) -> None:
    if not isinstance(data, dict):
        return
    latest = max(layer_type.format_version for layer_type in LAYER_TYPES.values())
    for key, value in data.items():
        if key.lower().endswith("version") and (value is True or value not in range(1, latest + 1)):
            raise InvalidNetwork(
                f"format_version must be an integer from 1 to {latest} in this release, "
                f"got {value!r:.60}"
            )


def _create_unique_table(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in items:
        if key in table:
            raise InvalidNetwork(f"the key {key!r} appears twice")
        table[key] = value
    return table


def _normalize_keys(
    data: Any, valid_keys: Collection[str], aliases: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Return the table `data` with each key replaced by its canonical form in `valid_keys`.

    `aliases` maps alternative names to canonical keys.
    """
    if not isinstance(data, dict):
        raise InvalidNetwork(f"expected a table of keys and values, got {data!r:.60}")
    return _create_unique_table(
        (resolve_name("key", key, valid_keys, aliases), value) for key, value in data.items()
    )


def _deserialize_layers(data: Any) -> tuple[Layer, ...]:
    if not isinstance(data, list):
        raise InvalidNetwork(f"expected a list of layers, got {data!r:.60}")
    layers = []
    for number, entry in enumerate(data, start=1):
        try:
            layers.append(_deserialize_layer(entry, _find_layer_type(entry) or Dense))
        except InvalidInput as error:
            raise InvalidNetwork(f"layer {number}: {error}") from None
    return tuple(layers)


def _find_layer_type(data: Any) -> type[Layer] | None:
    """Return the class that `data` names, or None unless it is a table with a "type" key."""
    if isinstance(data, dict):
        for key, value in data.items():
            if key.lower() == "type":
                return LAYER_TYPES[resolve_name("layer type", value, LAYER_TYPES)]
    return None


def _deserialize_layer(data: Any, layer_type: type[Layer]) -> Layer:
    parameters = inspect.signature(layer_type).parameters
    arguments = _normalize_keys(data, ("type", *parameters))
    arguments.pop("type", None)
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise InvalidNetwork(f"a {layer_type.type_name} layer requires the key {key!r}")
    for key, value in arguments.items():
        if key == layer_type.sublayer_field:
            arguments[key] = _deserialize_layers(value)
        elif nested_type := _find_layer_type(value):  # such as the `norm` of a dense layer
            arguments[key] = _deserialize_layer(value, nested_type)
    return layer_type(**arguments)
