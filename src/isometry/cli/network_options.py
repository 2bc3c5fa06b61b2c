"""The flags that describe a network, and the decorator that adds them to a command."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import isometry as iso
from isometry.cli.options import parse_numbers
from isometry.cli.paths import check_figure_path, check_no_overwrite, check_outside_trials
from isometry.errors import InvalidNetwork
lazy from isometry.network.serialization import build_design

type Command = Callable[..., None]

# The flags of networks with positions (tokens, pixels or a batch), which cannot be --critical.
POSITION_FLAGS = (
    "design", "heads", "key_value_heads", "tokens", "hidden", "causal", "rotary",
    "qk_norm", "gated", "post_norm", "scaling", "logit_scale", "pixels", "kernel", "padding",
    "batch", "input_similarity",
)  # fmt: skip
_CRITICAL_FLAGS = ("spread", "q_star", "at_width")
_INTEGER_LIST_FLAGS = ("widths", "pixels", "kernel")
_OUTPUT_FLAGS = ("output", "save", "plot")


def add_network_flags(
    *, exclude: Collection[str] = (), **fixed_values: Any
) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's first parameter with the network flags.

    The decorated command checks its output paths, builds the network from the flags and passes it
    as the first argument. Flags in `exclude` are omitted, and `fixed_values` replace their flags.
    """

    def decorate_command(command: Command) -> Command:
        flags = {
            name: parameter
            for name, parameter in inspect.signature(_declare_network_flags).parameters.items()
            if name not in exclude and name not in fixed_values
        }
        _, *command_parameters = inspect.signature(command).parameters.values()

        @functools.wraps(command)
        def run_with_network(**options: Any) -> None:
            _check_output_paths(options)
            flag_values = {name: options.pop(name) for name in flags} | fixed_values
            command(_build_network(flag_values, options.get("width")), **options)

        # Typer creates the options from the signature and the annotations.
        parameters = [*flags.values(), *command_parameters]
        run_with_network.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_with_network.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_with_network

    return decorate_command


def _declare_network_flags(
    file: Annotated[
        Path | None, Argument(help="A .toml or .json network file, instead of the network flags.")
    ] = None,
    design: Annotated[
        str | None, Option(help="Architecture: mlp (default), transformer or cnn.")
    ] = None,
    depth: Annotated[float | None, Option(metavar="N", help="Number of layers or blocks.")] = None,
    widths: Annotated[
        str | None, Option(metavar="N,N,...", help="Width of the input, then of each layer.")
    ] = None,
    activation: Annotated[
        str | None,
        Option(help="Activation function, such as relu or 'leaky_relu(0.2)'. [default: tanh]"),
    ] = None,
    weights: Annotated[
        str | None,
        Option(help="Weight distribution: orthogonal (default), gaussian, uniform or rademacher."),
    ] = None,
    sigma_w: Annotated[
        float | None, Option(help="Weight scale: the variance is sigma_w^2 / fan_in. [default: 1]")
    ] = None,
    sigma_b: Annotated[
        float | None, Option(help="Standard deviation of the biases. [default: 0]")
    ] = None,
    biases: Annotated[
        str | None, Option(help="Bias distribution: gaussian (default), uniform or rademacher.")
    ] = None,
    input_variance: Annotated[
        float | None, Option(help="Mean square of the input. [default: 1]")
    ] = None,
    residual: Annotated[
        str | None,
        Option(metavar="SCALE", help="Use residual blocks x + SCALE f(x); 'auto' with --critical."),
    ] = None,
    dropout: Annotated[float | None, Option(help="Dropout rate after each activation.")] = None,
    norm: Annotated[str | None, Option(help="Normalization: layer, rms or batch.")] = None,
    readout: Annotated[
        bool, Option("--readout", help="Omit the activation of the last layer.")
    ] = False,
    heads: Annotated[
        int | None, Option(help="Number of attention heads. [default: one per 64 channels]")
    ] = None,
    key_value_heads: Annotated[
        int | None, Option(help="Number of key-value heads, for grouped-query attention.")
    ] = None,
    tokens: Annotated[int | None, Option(help="Sequence length. [default: 128]")] = None,
    hidden: Annotated[int | None, Option(help="Hidden width of a transformer's MLP.")] = None,
    causal: Annotated[bool, Option("--causal", help="Use a causal attention mask.")] = False,
    rotary: Annotated[bool, Option("--rotary", help="Use rotary position embeddings.")] = False,
    qk_norm: Annotated[bool, Option("--qk-norm", help="Normalize queries and keys.")] = False,
    gated: Annotated[bool, Option("--gated", help="Use a gated MLP, such as SwiGLU.")] = False,
    post_norm: Annotated[
        bool, Option("--post-norm", help="Normalize after each residual sum.")
    ] = False,
    scaling: Annotated[
        str | None, Option(help="Scaling of the residual branches: gpt2 or deepnorm.")
    ] = None,
    logit_scale: Annotated[
        float | None, Option(help="Standard deviation of the attention logits. [default: 1]")
    ] = None,
    pixels: Annotated[
        str | None, Option(metavar="N[,N]", help="Spatial shape of a CNN's input. [default: 32,32]")
    ] = None,
    kernel: Annotated[
        str | None, Option(metavar="N[,N]", help="Convolution kernel size. [default: 3]")
    ] = None,
    padding: Annotated[
        str | None, Option(help="Convolution padding: zeros (default) or circular.")
    ] = None,
    batch: Annotated[int | None, Option(help="Batch size, for BatchNorm.")] = None,
    input_similarity: Annotated[
        float | None,
        Option(help="Cosine similarity of two input tokens, pixels or examples. [default: 0]"),
    ] = None,
    critical: Annotated[
        bool, Option("--critical", help="Choose the scales that make the network critical.")
    ] = False,
    spread: Annotated[
        float | None,
        Option(
            help="Target variance of s^2 over its squared mean, for a critical network. "
            "[default: the attainable value nearest 1]"
        ),
    ] = None,
    q_star: Annotated[
        float | None,
        Option(help="Pre-activation variance of a critical network, instead of --spread."),
    ] = None,
    at_width: Annotated[
        int | None, Option(help="Finite width at which a critical network has --spread.")
    ] = None,
) -> None:
    """Declare the network flags. Only the signature is used."""


def _check_output_paths(options: dict[str, Any]) -> None:
    outputs = {_to_flag(name): options.get(name) for name in _OUTPUT_FLAGS}
    check_no_overwrite(outputs, [options.get("file")])
    check_outside_trials(options.get("plot"), options.get("output"))
    check_figure_path(options.get("plot"))


def _build_network(flag_values: dict[str, Any], width: object) -> iso.Network:
    """Return the network that `flag_values` describe. `width` is the command's own `--width`."""
    arguments = {
        name: value
        for name, value in flag_values.items()
        if value is not None and value is not False
    }
    if (path := arguments.pop("file", None)) is not None:
        _reject_flags(arguments, list(arguments), "with a network file")
        return iso.load(path)
    for name in _INTEGER_LIST_FLAGS:
        if name in arguments:
            arguments[name] = parse_numbers(_to_flag(name), arguments[name], int)
    if arguments.pop("critical", False):
        return _build_critical_network(arguments)
    _reject_flags(arguments, _CRITICAL_FLAGS, "without --critical")
    if "residual" in arguments:
        arguments["residual"] = _parse_residual_scale(arguments["residual"])
    design = arguments.pop("design", "mlp")
    if isinstance(width, int) and design.lower() == "transformer":
        arguments["width"] = width
    return build_design(design, arguments, _to_flag)


def _build_critical_network(arguments: dict[str, Any]) -> iso.Network:
    _reject_flags(arguments, POSITION_FLAGS, "with a critical network, which has dense layers only")
    _reject_flags(arguments, ["input_variance"], "with a critical network, which determines it")
    residual = arguments.pop("residual", None)
    if residual is not None and residual.lower() != "auto":
        raise InvalidNetwork(
            f"a critical network determines its branch scale and needs --residual auto, "
            f"got {residual!r}"
        )
    width = arguments.pop("at_width", None)
    return iso.critical(width=width, residual=residual is not None, **arguments)


def _parse_residual_scale(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InvalidNetwork(
            f"--residual must be a number, or 'auto' with --critical, got {text!r}"
        ) from None


def _reject_flags(arguments: dict[str, Any], names: Collection[str], condition: str) -> None:
    if conflicts := sorted(arguments.keys() & names):
        raise InvalidNetwork(f"{_to_flag(conflicts[0])} cannot be used {condition}")


def _to_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
