"""The `isometry` command line, which parses arguments, calls the library and prints the result.

Importing this package loads no numerical library, so `--help` and usage errors are fast. Its
modules use `lazy import` for everything but Typer and the standard library.
"""

import atexit
import gc
import sys
from typing import Annotated, NoReturn

import typer

import isometry as iso
from isometry.cli import model_commands, network_commands
from isometry.cli.network_options import Command
from isometry.cli.options import Verbose, preserve_logging_state
from isometry.errors import IsometryError

_FAILURE_STATUS = 1
_USAGE_STATUS = 2
# At the default threshold, garbage collection during imports and at exit is a fifth of a short run.
_GC_THRESHOLD = 200_000
_COMMANDS: dict[str, Command] = {
    "predict": network_commands.run_predict,
    "propagate": network_commands.run_propagate,
    "simulate": network_commands.run_simulate,
    "verify": network_commands.run_verify,
    "converge": network_commands.run_converge,
    "critical": network_commands.run_critical,
    "phase": network_commands.run_phase,
    "diagnose": model_commands.run_diagnose,
    "init": model_commands.run_init,
}


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and exit with its status.

    An error that the user can correct is printed as one line on stderr, without a traceback.
    """
    if arguments is None:
        arguments = sys.argv[1:]
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(_skip_final_collection)
    app = _create_app()
    try:
        with preserve_logging_state():
            status = app(arguments or ["--help"], prog_name="isometry", standalone_mode=False)
    except typer.TyperException as error:
        _exit_with_error(error.format_message(), _USAGE_STATUS)
    except IsometryError as error:
        is_invalid_input = isinstance(error, ValueError)
        _exit_with_error(str(error), _USAGE_STATUS if is_invalid_input else _FAILURE_STATUS)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        _exit_with_error(message, _FAILURE_STATUS)
    except MemoryError:
        _exit_with_error("out of memory; reduce --width, --trials or the input", _FAILURE_STATUS)
    sys.exit(status)


def _create_app() -> typer.Typer:
    app = typer.Typer(
        callback=_declare_global_options,
        help="Analyze and set the singular values s of a deep network's input-output Jacobian.",
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name, command in _COMMANDS.items():
        app.command(name)(command)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"isometry {iso.__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    verbose: Verbose = 0,
) -> None:
    """Declare the options that may precede the command. Their callbacks implement them."""


def _skip_final_collection() -> None:
    # With PyTorch loaded, its extension modules would report every frozen object as a leak.
    if "torch" not in sys.modules:
        gc.freeze()


def _exit_with_error(message: str, status: int) -> NoReturn:
    line = "".join(character if character.isprintable() else " " for character in message)
    print(f"error: {line}", file=sys.stderr)
    sys.exit(status)
