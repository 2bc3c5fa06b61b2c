"""Atomic file writes: a reader sees either the complete file or no file."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TEMPORARY_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` when the block exits without an error.

    With `overwrite=False`, an existing `path` is kept, so the first of several concurrent writers
    wins. An `OSError` names `path` instead of the temporary file, which is always removed.
    """
    path = path.resolve()
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        yield temporary_path
        if overwrite:
            temporary_path.replace(path)
        else:
            _link_if_absent(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _link_if_absent(source: Path, target: Path) -> None:
    """Hard-link `source` to `target`, which tests for existence and creates in one atomic step."""
    try:
        os.link(source, target)
    except OSError:  # `target` exists, or the file system has no hard links
        if not target.exists():
            source.replace(target)
