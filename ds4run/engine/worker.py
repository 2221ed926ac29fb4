"""The one thread that drives a device. Other threads send it messages.

Python runs signal handlers in the main thread alone, so no interrupt can land inside a pass. A
caller may be interrupted anywhere: all that it shares with this thread is queues and flags.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ds4run.engine.batcher import Batcher, Event, Finished, Job, Reading
from ds4run.engine.stage import Cancelled
from ds4run.errors import DeviceError, InputError

_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

Events = SimpleQueue[tuple[Job, Event]]

# A thread that has just been given a token usually asks for the next at once. The next step waits
# for it, though not for longer than this share of the last pass.
_PATIENCE_SHARE = 0.25
_LEAST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 0.001, 0.02

# For this long it still counts as reading a reply, so that a long prompt keeps to short chunks.
_READING_SECONDS = 0.5


@dataclass(frozen=True)
class _Submission:
    job: Job
    thread: int
    events: Events


@dataclass(frozen=True)
class _Call:
    action: Callable[[], object]
    answer: SimpleQueue[tuple[Any, BaseException | None]]


def _engine_closed() -> InputError:
    return InputError("The engine is closed. Open a new one.")


class Worker:
    def __init__(
        self, batcher: Batcher, start: Callable[[], None], finish: Callable[[], None]
    ) -> None:
        """The thread calls `start` first, and `finish` once it has been closed."""
        self.closed = False
        self._batcher = batcher
        self._start, self._finish = start, finish
        self._inbox: SimpleQueue[_Submission | _Call] = SimpleQueue()
        self._submitted: dict[Job, _Submission] = {}
        self._awaited: set[int] = set()  # the threads whose jobs the last pass finished
        self._patience = self._awaited_until = 0.0
        self._served: dict[int, float] = {}  # when each thread with no job was given its last
        self._start_thread()

    def submit(self, job: Job, events: Events) -> None:
        self._send(_Submission(job, threading.get_ident(), events))

    def call(self, action: Callable[[], _Result]) -> _Result:
        """Has the thread call `action` between two passes, and waits for the result."""
        message = _Call(action, SimpleQueue())
        self._send(message)
        result: _Result
        result, error = message.answer.get()
        if error:
            raise error
        return result

    def post(self, action: Callable[[], object]) -> None:
        """The same with no wait, which is safe in a finalizer."""
        if not self.closed:
            self._inbox.put(_Call(action, SimpleQueue()))

    def require_open(self) -> None:
        if self.closed:
            raise _engine_closed()

    def close(self) -> None:
        """Ends every job within a layer, and waits until the device is free."""
        self.closed = True
        for job in list(self._submitted):
            job.cancelled = True
        self._inbox.put(_Call(lambda: None, SimpleQueue()))
        if self._thread is not threading.current_thread():  # the collector runs on any thread
            self._thread.join()

    def _start_thread(self) -> None:
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="ds4run-engine", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise DeviceError(
                f"The engine's thread cannot be started ({error}). Raise the limit on processes."
            ) from error

    def _send(self, message: _Submission | _Call) -> None:
        if self._process != os.getpid():  # a fork copies no thread but the one that called it
            self._start_thread()
        self._inbox.put(message)
        self.require_open()  # after the put: if it is still open, the thread sees the message

    def _run(self) -> None:
        try:
            self._start()
            while not self.closed:
                self._receive()
                self._step()
        except Exception:
            _log.exception("The engine has stopped.")
        finally:
            self.closed = True
            try:
                self._batcher.land()
                self._finish()
            finally:
                self._refuse_the_rest()

    def _receive(self) -> None:
        """Takes messages until there is a job, and no other is likely to come in a moment."""
        while not self.closed:
            if not self._submitted:
                self._take(self._inbox.get())
                continue
            try:
                wait = self._awaited_until - time.monotonic() if self._awaited else 0
                self._take(self._inbox.get(timeout=max(wait, 0)))
            except Empty:
                return

    def _take(self, message: _Submission | _Call) -> None:
        if isinstance(message, _Call):
            try:
                self._batcher.land()
                message.answer.put((message.action(), None))
            except BaseException as error:
                message.answer.put((None, error))
            return
        now = time.monotonic()
        if not self._submitted and now > self._awaited_until:
            self._awaited.clear()
        if message.thread in self._awaited:
            self._awaited.remove(message.thread)
            self._awaited_until = now + self._patience
        self._served.pop(message.thread, None)
        self._submitted[message.job] = message
        self._batcher.add(message.job)

    def _step(self) -> None:
        if self.closed:
            return
        started, passes = time.monotonic(), self._batcher.passes
        if self._served and max(self._served.values()) < started - _READING_SECONDS:
            self._served.clear()
        events = self._batcher.step(company=bool(self._served))
        now = time.monotonic()
        if self._batcher.passes > passes:
            patience = _PATIENCE_SHARE * (now - started)
            self._patience = min(max(patience, _LEAST_PATIENCE_SECONDS), _MOST_PATIENCE_SECONDS)
            self._awaited, self._awaited_until = set(), now + self._patience
        for job, event in events:
            submission = self._submitted[job]
            if self.closed and isinstance(event, Cancelled):
                event = _engine_closed()
            if not isinstance(event, Reading):
                del self._submitted[job]
            if isinstance(event, Finished) and not job.follow:
                self._awaited.add(submission.thread)
                self._served[submission.thread] = now
            submission.events.put((job, event))
        if len(self._served) == 1 and len(events) == 1 and isinstance(events[0][1], Finished):
            self._batcher.draft_early(events[0][0])
        self._batcher.end_drafts()  # while the readers wake

    def _refuse_the_rest(self) -> None:
        while not self._inbox.empty():
            message = self._inbox.get()
            if isinstance(message, _Call):
                message.answer.put((None, _engine_closed()))
            else:
                self._submitted[message.job] = message
        while self._submitted:
            job, submission = self._submitted.popitem()
            submission.events.put((job, _engine_closed()))
