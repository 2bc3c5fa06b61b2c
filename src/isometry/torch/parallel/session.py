"""The protocol with which all ranks run one job, and then all return or all raise.

The ranks' control flow may differ, since their examples do. So a rank never starts a collective by
itself. It enters a *round*, an all-gather of each rank's state, and every rank derives the same
next step from those states. The first matching row applies:

    Some rank is busy       Nothing happens. A busy rank's heartbeat thread joined the round.
    Some rank has failed    All ranks receive the first error, and the session ends.
    Some ranks request      All ranks serve each distinct request, and the requesters continue.
    All wait in one state   They run that state's collectives, and continue.
    They wait in several    Those in the earliest state raise, since the others will not return.

A rank takes part in rounds until the session ends, even if its own job has finished or failed.
Buffers are allocated before a round, so that a rank that is out of memory can still report it.
"""

import logging
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import distributed

from isometry.errors import UnsupportedModel
from isometry.torch.allocation import raise_if_out_of_memory
from isometry.torch.parallel.ranks import RankGroup

logger = logging.getLogger(__name__)

# Far below any practical collective timeout, which a process group does not expose publicly.
_HEARTBEAT_SECONDS = 0.25
# Pickled values are sent in chunks, through a buffer of this size plus a minimum for each rank.
_MESSAGE_BUFFER_BYTES = 2**20
_MIN_CHUNK_BYTES = 2**12


class _State(IntEnum):
    """What a rank is doing. The states from `GATHERING` on wait, and are in the order of a job."""

    BUSY = 0
    FAILED = 1
    REQUESTING = 2
    GATHERING = 3
    SYNCHRONIZING = 4
    RETURNING = 5
    FINISHED = 6


class _Status(NamedTuple):
    """A rank's message in a round. `argument` is a request, or the byte count of a pickle."""

    rank: int
    state: int
    argument: int


class _Failure(NamedTuple):
    """The error of `rank`, as text and as a pickle. An interrupt or an exit has no pickle."""

    rank: int
    description: str
    pickled_error: bytes | None


class _SessionAborted(BaseException):
    """The signal that unwinds a job after another rank has failed, past any `except Exception`."""


class _InterruptHandler:
    """A SIGINT handler that defers the signal, so that no round is left half done.

    Attributes:
        is_deferring: Whether a SIGINT is deferred, instead of passed to the previous handler.
        error: The exception that the previous handler raised, if any.
    """

    def __init__(self) -> None:
        self.is_deferring = True
        self.error: BaseException | None = None
        self._is_pending = False
        self._previous_handler: Any = None

    def __enter__(self) -> None:
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            self._previous_handler = handler
            signal.signal(signal.SIGINT, self._handle_interrupt)

    def __exit__(self, *_: object) -> None:
        if self._previous_handler is not None:
            signal.signal(signal.SIGINT, self._previous_handler)
        self.allow_interrupts()

    def allow_interrupts(self) -> None:
        """Stop deferring SIGINT, and deliver a pending one."""
        self.is_deferring = False
        if self._is_pending:
            self._is_pending = False
            signal.raise_signal(signal.SIGINT)

    def _handle_interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        if self.is_deferring:
            self._is_pending = True
            return
        self.is_deferring = True  # a second interrupt must not prevent the report of the first
        try:
            self._previous_handler(signal_number, frame)
        except BaseException as error:
            self.error = error
            raise
        self.is_deferring = False


class Session:
    """One job that every rank of `group` runs, with `device` for the tensors of its rounds.

    Attributes:
        group: The ranks that take part.
        serve_request: The function that all ranks call together for each requested number.
        is_communicating: Whether the job is inside a round.
    """

    def __init__(self, group: RankGroup, device: torch.device) -> None:
        self.group = group
        self.serve_request: Callable[[int], None] | None = None
        self.is_communicating = False
        self._rank = distributed.get_rank()
        self._device = device
        self._chunk_bytes = max(_MIN_CHUNK_BYTES, _MESSAGE_BUFFER_BYTES // group.size)
        with torch.inference_mode(False):  # the heartbeat thread is never in inference mode
            create_tensor = partial(torch.empty, device=self._device)
            self._statuses = create_tensor((group.size, len(_Status._fields)), dtype=torch.int64)
            self._buffer = create_tensor(group.size * self._chunk_bytes, dtype=torch.uint8)
        self._interrupts = _InterruptHandler()
        self._lock = threading.Lock()  # held during a round
        self._last_round_time = time.monotonic()
        self._has_ended = threading.Event()
        self._first_failure: _Failure | None = None
        self._communication_error: BaseException | None = None

    def run_job[T](self, job: Callable[[], T]) -> T:
        """Return the result of `job` on this rank, once it has succeeded on every rank.

        Otherwise every rank raises the error of the first rank that failed. They all raise the same
        class, so that a caller that catches it and retries does so on every rank.
        """
        with self._interrupts:
            heartbeat = threading.Thread(target=self._send_heartbeats, name="isometry-heartbeat")
            heartbeat.start()
            try:
                try:
                    self._interrupts.allow_interrupts()
                    result = job()
                    if self._interrupts.error is not None:  # a finalizer swallowed it
                        raise self._interrupts.error
                    self._wait_for_ranks(_State.FINISHED, 0, lambda _: self._has_ended.set())
                finally:
                    self._interrupts.is_deferring = True
            except BaseException as error:
                shared_error = self._share_error(error)
                if shared_error is error:
                    raise
                raise shared_error from (None if isinstance(error, _SessionAborted) else error)
            finally:
                self._has_ended.set()
                heartbeat.join()
                self.serve_request = None  # a reference cycle would keep its buffers in memory
        return result

    def send_request(self, request: int) -> None:
        """Return once every rank has called `serve_request(request)`."""
        self._wait_for_ranks(_State.REQUESTING, request, lambda _: None)

    def gather_values[T](self, subject: str, value: T) -> list[T]:
        """Return the `value` of every rank, by index. All ranks must pass the same `subject`."""
        return self._gather_values(_State.GATHERING, subject, value)

    def share_result[T](self, result: T) -> T:
        """Return the first rank's `result`. This must be the last exchange of the job."""
        is_first = self.group.index == 0
        values = self._gather_values(_State.RETURNING, "result", [result] if is_first else [])
        return result if is_first else values[0][0]

    def run_collectives(self, action: Callable[[], None]) -> None:
        """Call `action` once every rank has made this call. It must not allocate a tensor."""
        self._wait_for_ranks(_State.SYNCHRONIZING, 0, lambda _: action())

    def _gather_values[T](self, state: _State, subject: str, value: T) -> list[T]:
        try:
            payload = pickle.dumps((subject, value))
        except Exception as error:
            raise_if_out_of_memory(error)
            raise UnsupportedModel(
                f"rank {self._rank} cannot pickle its {subject} for the other ranks: {error!r}"
            ) from error
        payloads = self._wait_for_ranks(state, len(payload), partial(self._gather_bytes, payload))
        subjects, values = zip(*map(pickle.loads, payloads), strict=True)
        if len(set(subjects)) > 1:
            raise UnsupportedModel(
                f"the ranks exchange {sorted(set(subjects))} at the same time; expected the same "
                "call on every rank"
            )
        return list(values)

    def _wait_for_ranks[T](
        self,
        state: _State,
        argument: int,
        action: Callable[[list[_Status]], T],
        failure: bytes = b"",
    ) -> T:
        """Run rounds in `state` with `argument` until this rank may continue with `action`.

        `action` receives the statuses, and runs inside the last round. `failure` is the pickled
        `_Failure` of a rank in the state `FAILED`.
        """
        while True:
            was_deferring = self._interrupts.is_deferring
            self._interrupts.is_deferring = True
            try:
                with self._lock:
                    if self._has_ended.is_set():
                        raise _SessionAborted
                    self.is_communicating = True
                    try:
                        statuses = self._exchange_statuses(state, argument)
                        if self._execute_round(statuses, state, failure):
                            return action(statuses)
                    except BaseException as error:  # the ranks' collectives may no longer match
                        self._communication_error = error
                        self._has_ended.set()
                        raise
                    finally:
                        self.is_communicating = False
                        self._last_round_time = time.monotonic()
            finally:
                if not (was_deferring or self._has_ended.is_set()):
                    self._interrupts.allow_interrupts()
            if state == min(status.state for status in statuses) >= _State.GATHERING:
                last_rank = max(statuses, key=lambda status: status.state).rank
                raise UnsupportedModel(
                    f"rank {last_rank} skipped an exchange for which rank {self._rank} waits; "
                    "expected the same call on every rank"
                )

    def _execute_round(self, statuses: list[_Status], state: _State, failure: bytes) -> bool:
        """Do what `statuses` require of all ranks, and return whether one in `state` continues."""
        states = {status.state for status in statuses}
        if _State.BUSY in states:
            return False
        if _State.FAILED in states:
            first = next(status for status in statuses if status.state == _State.FAILED)
            sizes = [
                status if status is first else status._replace(argument=0) for status in statuses
            ]
            payloads = self._gather_bytes(failure if first.rank == self._rank else b"", sizes)
            self._first_failure = pickle.loads(b"".join(payloads))
            self._has_ended.set()
            return state == _State.FAILED
        requests = {status.argument for status in statuses if status.state == _State.REQUESTING}
        for request in sorted(requests):
            assert self.serve_request is not None
            self.serve_request(request)
        return state == _State.REQUESTING or len(states) == 1

    def _exchange_statuses(self, state: _State, argument: int) -> list[_Status]:
        status = torch.tensor(_Status(self._rank, state, argument), device="cpu")
        self._statuses[self.group.index].copy_(status)
        self.group.gather_rows(self._statuses)
        return [_Status(*row) for row in self._statuses.tolist()]

    def _gather_bytes(self, payload: bytes, statuses: list[_Status]) -> list[bytearray]:
        """Return the `payload` of every rank. The arguments in `statuses` are their lengths."""
        payloads = [bytearray() for _ in statuses]
        max_length = max(status.argument for status in statuses)
        for start in range(0, max_length, self._chunk_bytes):
            width = min(self._chunk_bytes, max_length - start)
            rows = self._buffer[: self.group.size * width].view(self.group.size, width)
            if chunk := bytearray(payload[start : start + width]):
                rows[self.group.index, : len(chunk)].copy_(
                    torch.frombuffer(chunk, dtype=torch.uint8)
                )
            self.group.gather_rows(rows)
            for target, row, status in zip(payloads, rows.cpu().numpy(), statuses, strict=True):
                target += row[: max(0, status.argument - start)].tobytes()
        return payloads

    def _send_heartbeats(self) -> None:
        """Join a round whenever the job has not for a while, so that no other rank times out."""
        try:
            if self._device.type != "cpu":  # the current device is local to a thread
                torch.accelerator.set_device_index(self._device.index)
            while not self._has_ended.wait(_HEARTBEAT_SECONDS / 2):
                with self._lock:
                    is_due = time.monotonic() - self._last_round_time >= _HEARTBEAT_SECONDS
                    if is_due and not self._has_ended.is_set():
                        self._exchange_statuses(_State.BUSY, 0)
                        self._last_round_time = time.monotonic()
        except Exception as error:
            self._communication_error = error
            self._has_ended.set()

    def _share_error(self, error: BaseException) -> BaseException:
        """Report this rank's `error` unless the session has ended, and return the one to raise."""
        if not self._has_ended.is_set():
            if isinstance(error, MemoryError | torch.OutOfMemoryError):
                traceback.clear_frames(error.__traceback__)  # frees the job's tensors
            payload = pickle.dumps(_Failure(self._rank, repr(error), _pickle_error(error)))
            try:
                self._wait_for_ranks(_State.FAILED, len(payload), lambda _: None, payload)
            except _SessionAborted:
                logger.debug("The connection failed before %r was reported", error)
        if not isinstance(error, Exception | _SessionAborted):
            return error  # an interrupt or an exit
        if (failure := self._first_failure) is None:
            return self._communication_error or error
        if failure.pickled_error is not None:
            if failure.rank == self._rank:
                return error
            try:
                shared_error: BaseException = pickle.loads(failure.pickled_error)
            except Exception as pickle_error:
                logger.debug("Cannot unpickle %s: %r", failure.description, pickle_error)
            else:
                shared_error.add_note(f"The error occurred on rank {failure.rank}.")
                return shared_error
        return UnsupportedModel(f"rank {failure.rank} failed: {failure.description}")


def _pickle_error(error: BaseException) -> bytes | None:
    """Return the pickle of `error`, or None if other ranks cannot or should not raise it."""
    if not isinstance(error, Exception):
        return None
    try:
        payload = pickle.dumps(error)
        pickle.loads(payload)
    except Exception as pickle_error:
        logger.debug("Cannot pickle %r: %r", error, pickle_error)
        return None
    return payload
