"""The all-or-nothing update of a model: rollback and an uninterruptible commit."""

import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from isometry.array_types import Array

type Action = Callable[[], object]

# An exception inside these methods would leave a context manager half entered or half exited.
_UNINTERRUPTIBLE_METHODS = frozenset({"__enter__", "__exit__", "enter_context"})


class ParameterTransaction:
    """One update of a model, which ends with either all its writes or all its rollbacks executed.

    Every action must be idempotent, since an action that raises is repeated. It may allocate only
    memory whose availability was proved before the first write.

    Attributes:
        dry_run: Whether to roll back even if staging succeeds.
        values: The staged arrays that have no recipe, such as a spectral norm's vectors, by name.
        has_pending_interrupt: Whether a SIGINT was deferred and has not been delivered yet.
    """

    def __init__(self, dry_run: bool = False) -> None:
        self.dry_run = dry_run
        self.values: dict[str, Array] = {}
        self.has_pending_interrupt = False
        self._writes: list[Action] = []
        self._rollbacks: list[Action] = []
        self._is_accepted = False
        self._is_deferring = False
        self._interrupt_error: BaseException | None = None
        self._previous_handler: Callable[[int, FrameType | None], object] | None = None

    def add_write(self, action: Action) -> None:
        """Register `action` to run at the commit. Writes run in reverse order."""
        self._writes.append(action)

    def add_rollback(self, action: Action) -> None:
        """Register `action` to run if there is no commit. Rollbacks run in reverse order."""
        self._rollbacks.append(action)

    def defer_interrupts(self) -> None:
        """Defer SIGINT until the transaction has ended, so that it cannot prevent the commit."""
        self._is_deferring = True

    def execute[T](self, stage: Callable[[], T]) -> T:
        """Return the result of `stage` after the commit, or roll back if `stage` raises."""
        try:
            try:
                self._install_handler()
                result = stage()
                if self._interrupt_error is not None:  # a finalizer or a bare except swallowed it
                    raise self._interrupt_error
                if not self._is_deferring:
                    self._deliver_interrupt()
                self._is_accepted = not self.dry_run
            except (KeyboardInterrupt, MemoryError) as error:
                # This frees memory, and closes suspended context managers before the rollback.
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                self._run_actions()
        finally:
            try:
                self._run_actions()  # resumes the first call if an exception stopped it
            finally:
                self._restore_handler()
                self._deliver_interrupt()
        return result

    def _run_actions(self) -> None:
        self._is_deferring = True
        actions = self._writes if self._is_accepted else self._rollbacks
        while actions:
            actions[-1]()
            actions.pop()
        self._writes.clear()
        self._rollbacks.clear()
        self.values.clear()
        self._restore_handler()

    def _install_handler(self) -> None:
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            self._previous_handler = handler
            signal.signal(signal.SIGINT, self._handle_interrupt)

    def _restore_handler(self) -> None:
        if self._previous_handler is not None:
            signal.signal(signal.SIGINT, self._previous_handler)

    def _handle_interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        assert self._previous_handler is not None
        if self._interrupt_error is not None:
            return  # the first interrupt is still propagating
        if self._is_deferring or _is_uninterruptible(frame):
            self.has_pending_interrupt = True
            return
        self.has_pending_interrupt = False
        try:
            self._previous_handler(signal_number, frame)
        except BaseException as error:
            self._interrupt_error = error
            raise

    def _deliver_interrupt(self) -> None:
        if self.has_pending_interrupt:
            self.has_pending_interrupt = False
            signal.raise_signal(signal.SIGINT)


def _is_uninterruptible(frame: FrameType | None) -> bool:
    """Return whether the transaction is entering or exiting a context manager at `frame`."""
    while frame is not None and frame.f_code is not ParameterTransaction.execute.__code__:
        if frame.f_code.co_name in _UNINTERRUPTIBLE_METHODS:
            return True
        frame = frame.f_back
    return False
