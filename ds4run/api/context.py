"""One sequence on a loaded model, as a thread that is not the engine's works with it."""

import stat
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ds4run.api.model import LoadedModel
from ds4run.api.turn import Chunk, Turn, require_room
from ds4run.engine.batcher import Finished, Job, Reading
from ds4run.engine.sampling import Choice, Sampler
from ds4run.engine.stage import Cancelled, Lost
from ds4run.engine.state.saved import SavedFile, private_file
from ds4run.engine.state.sequence import TokenSequence
from ds4run.engine.stats import Stats
from ds4run.engine.worker import Events
from ds4run.errors import InputError

_Result = TypeVar("_Result")

_READING = "Reading the prompt"


class Cancellation:
    """Lets another thread end a reply's job, even one that has not yet been submitted."""

    def __init__(self) -> None:
        self._is_cancelled = False
        self._job: Job | None = None

    def watch(self, job: Job) -> None:
        self._job = job
        if self._is_cancelled:
            job.cancelled = True

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._job:
            self._job.cancelled = True


class Context:
    """For one thread at a time, though any may close it. `Session` documents the methods."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self.sequence = sequence = TokenSequence()
        self.is_awaited = False  # whether a coroutine is waiting for a chunk
        self._turn = 0
        self._has_posted = False  # whether tokens may be on their way to the sequence
        model.worker.post(partial(model.pool.add, sequence))
        model.worker.require_open()
        weakref.finalize(self, model.worker.post, partial(model.pool.close, sequence))

    @property
    def tokens(self) -> list[int]:
        if self._has_posted:
            with suppress(InputError):
                self.model.worker.call(lambda: None)
            self._has_posted = False
        return self.sequence.tokens

    def stats(self) -> Stats:
        try:
            return self.model.worker.call(partial(self.model.pool.stats, self.sequence))
        except InputError:  # the engine is closed, and has left the totals
            return self.sequence.stats + Stats()

    def eval(self, ids: list[int], all_logits: bool) -> NDArray[np.float32]:
        self._begin_turn()
        before = len(self.tokens)
        require_room(self.model, before + len(ids), "These ids would bring the context to")
        try:
            logits = self.run(Job(self.sequence, ids, all_logits=all_logits))
            assert not isinstance(logits, Choice)
            return logits if all_logits else logits[0]
        except BaseException:
            with suppress(InputError):
                self.cut(before)  # so that the same call can be made again
            raise

    def reply(self, turn: Turn, cancellation: Cancellation | None = None) -> Iterator[Chunk]:
        """The sequence never runs ahead of the reader, so each step is a job of its own."""
        begun = self._begin_turn()
        if turn.limit == 0:
            yield Chunk("", None, "length")
            return
        job = self.prompt_job(turn)
        while True:
            job.goes_on = turn.may_go_on if turn.is_free else None
            if cancellation:
                cancellation.watch(job)
            finished = self._await(job)
            assert isinstance(finished.result, Choice)
            choices = [finished.result, *finished.further]
            for taken, choice in enumerate(choices, 1):
                yield (chunk := turn.take(choice))
                if chunk.finish_reason:
                    return
                self._require_turn(begun)
                if taken < len(choices):
                    self._has_posted = True
                    self.model.worker.post(partial(self.model.batcher.append, job, choice.token))
            job = Job(self.sequence, [choice.token], sampler=job.sampler, rank=job.rank)

    def prompt_job(self, turn: Turn) -> Job:
        sampler = Sampler(turn.settings, turn.ids, turn.allowed, turn.instead_of)
        return Job(self.sequence, turn.ids, fork=turn.fork, sampler=sampler)

    def run(self, job: Job) -> NDArray[np.float32] | Choice:
        """Waits for a job. If this raises, the job has ended too."""
        return self._await(job).result

    def _await(self, job: Job) -> Finished:
        events, progress, total = Events(), self.model.progress, 0
        try:
            self.model.worker.submit(job, events)
            while isinstance(event := events.get()[1], Reading):
                total = event.total
                progress(_READING, event.done, total)
            if isinstance(event, Finished | Cancelled):
                self.sequence.require_open()
            if isinstance(event, BaseException):
                raise event
            self._has_posted = False
            return event
        except BaseException:
            job.cancelled = True
            with suppress(InputError):
                self.call(lambda: None)
            raise
        finally:
            if total:
                progress(_READING, total, total)

    def call(self, action: Callable[[], _Result]) -> _Result:
        """Calls `action` on the engine's thread, once any job of this sequence has ended."""
        batcher, sequence = self.model.batcher, self.sequence

        def when_idle() -> _Result:
            batcher.cancel(sequence)
            sequence.require_open()
            return action()

        return self.model.worker.call(when_idle)

    def cut(self, length: int) -> None:
        self._begin_turn()
        self.call(partial(self.model.pool.cut, self.sequence, length))

    def reusable(self, prompt: Sequence[int]) -> int:
        return self.call(partial(self.model.pool.reusable, self.sequence, prompt))

    def take_prefix(self, prompt: Sequence[int]) -> None:
        """Keeps only what it holds of a prompt, or can share with another context."""
        self.call(partial(self.model.pool.take_prefix, self.sequence, prompt))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """After this block, and until the next, the engine may drop its tokens to make room."""
        self.call(partial(setattr, self.sequence, "disposable", False))
        try:
            yield
        finally:
            self.model.worker.post(partial(setattr, self.sequence, "disposable", True))

    def save(self, path: Path) -> None:
        self._despite_a_loss(partial(self._save, path))

    def load(self, path: Path) -> None:
        self._despite_a_loss(partial(self._load, path))

    def _despite_a_loss(self, action: Callable[[], None]) -> None:
        """A job with no tokens waits for a stage that was lost, and reads the context again."""
        try:
            action()
        except Lost:
            self.run(Job(self.sequence, []))
            action()

    def _save(self, path: Path) -> None:
        self.sequence.require_open()
        archive = self.model.archive
        with _explained("write", path):
            header, states = archive.describe(self.sequence, 0, len(self.tokens))
            if path.exists() and (not path.is_file() or self.model.file.is_stored_in(path)):
                kind = "the model itself" if path.is_file() else "not a regular file"
                raise InputError(f"{path} is {kind}. Save the session under another name.")
            with private_file(path.resolve()) as file:
                archive.save(self.sequence, file, header, states)

    def _load(self, path: Path) -> None:
        self.sequence.require_open()
        archive = self.model.archive
        with _explained("read", path):
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"{path} is not a regular file. Give a file from Session.save.")
            with path.open("rb") as file:
                saved = SavedFile(file, str(path))
                saved.require_origin(archive.origin(saved.version))
                if saved.header.start:
                    raise InputError(
                        f"{path} is one part of a prompt cache. Give a file from Session.save."
                    )
                require_room(self.model, saved.header.end, f"{path} has")
                states = archive.check(saved, saved.header.states)
                self._begin_turn()
                try:
                    archive.load(self.sequence, saved, states)
                finally:  # an interrupt may have left a page on its way
                    self.call(lambda: None)

    def close(self) -> None:
        self.sequence.closed = True  # which stops its pass at the next layer
        with suppress(InputError):
            self.model.worker.call(partial(self.model.pool.close, self.sequence))

    def _begin_turn(self) -> int:
        self.sequence.require_open()
        self._turn += 1
        return self._turn

    def _require_turn(self, begun: int) -> None:
        if begun != self._turn or self.sequence.closed:
            raise InputError(
                "This reply cannot go on, because its session has since been used or closed. "
                "Give each reply in progress its own session, from Engine.session()."
            )


@contextmanager
def _explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot {action} {path}: {error.strerror or error}. Check the path and its disk."
        ) from None
