"""The options that several commands share, and the logging that `--verbose` enables."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from isometry.errors import InvalidInput

_LIBRARY_LOGGER = logging.getLogger("isometry")
_LOG_HANDLER_NAME = "isometry --verbose"
_LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


def parse_numbers[T](flag: str, text: str, convert: Callable[[str], T]) -> list[T]:
    """Split `text`, the value of `flag`, at commas or spaces and parse each part with `convert`."""
    try:
        return [convert(part) for part in text.replace(",", " ").split()]
    except ValueError:
        expected = "integers" if convert is int else "numbers"
        raise InvalidInput(f"{flag} must be comma-separated {expected}, got {text!r}") from None


@contextmanager
def preserve_logging_state() -> Iterator[None]:
    """Undo the effect of `--verbose` on exit, for callers that run several commands."""
    level = _LIBRARY_LOGGER.level
    try:
        yield
    finally:
        _remove_log_handler()
        _LIBRARY_LOGGER.setLevel(level)


def _enable_logging(verbosity: int) -> int:
    """Log to stderr: INFO records at `verbosity` 1, and DEBUG records too above that."""
    if verbosity:
        _remove_log_handler()  # --verbose may appear both before and after the command.
        handler = logging.StreamHandler()
        handler.name = _LOG_HANDLER_NAME
        handler.setFormatter(logging.Formatter(_LOG_FORMAT, "%H:%M:%S"))
        _LIBRARY_LOGGER.addHandler(handler)
        _LIBRARY_LOGGER.setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)
    return verbosity


def _remove_log_handler() -> None:
    for handler in list(_LIBRARY_LOGGER.handlers):
        if handler.name == _LOG_HANDLER_NAME:
            _LIBRARY_LOGGER.removeHandler(handler)


Json = Annotated[bool, Option("--json", help="Print strict JSON instead of the summary.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Write a .png, .svg or .pdf figure.")]
Seed = Annotated[int, Option(help="Random seed. The same seed gives the same result.")]
Verbose = Annotated[
    int,
    Option(
        "--verbose",
        "-v",
        count=True,
        callback=_enable_logging,
        metavar="",
        show_default=False,
        help="Log progress on stderr. Repeat for debug messages.",
    ),
]
