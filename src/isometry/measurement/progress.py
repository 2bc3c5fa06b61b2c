"""The progress bar of `measure`."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)

# Receives the label of the current Jacobian, and the completed and total numbers of Jacobians.
ProgressCallback = Callable[[str, int, int], None]


@contextmanager
def show_progress(progress: bool | None) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a bar on stderr, and erase the bar on exit.

    If `progress` is None, the bar appears only on a terminal or in a notebook.
    """
    if not (_is_interactive() if progress is None else progress):
        yield lambda label, completed_count, total_count: None
        return
    with Progress(
        SpinnerColumn(),
        TextColumn("Measuring {task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda label, completed_count, total_count: bar.update(
            task, description=label, completed=completed_count, total=total_count
        )


def _is_interactive() -> bool:
    """Return whether stderr is a terminal, or this is a notebook that Rich can draw a bar in."""
    if "ipykernel" in sys.modules and Console().is_jupyter:
        return importlib.util.find_spec("ipywidgets") is not None
    return sys.stderr is not None and sys.stderr.isatty()
