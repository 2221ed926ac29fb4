"""Chooses what each pass holds. This is policy alone: it runs on any `Stage`, in one thread."""

from bisect import insort
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from numpy.typing import NDArray

from ds4run.engine.drafts.speculation import Speculation
from ds4run.engine.sampling import Choice, Sampler
from ds4run.engine.stage import Cancelled, Output, Retry, Span, Stage
from ds4run.engine.state.pool import SequencePool
from ds4run.engine.state.sequence import TokenSequence
from ds4run.errors import DeviceError
from ds4run.launch.places import PAGE_TOKENS

# Tokens from one checkpoint to the next, at least. A short step takes less time than a copy.
_SPAN_CHECKPOINT_TOKENS = 512
_DECODE_CHECKPOINT_TOKENS = 1024

# A prompt gets a chunk after so many of shorter ones, or a stream of those would starve it.
_PATIENCE_CHUNKS = 8

next_rank = count().__next__


@dataclass(eq=False)
class Job:
    """Appends `ids` to a sequence, or with `fork` makes them all that it holds."""

    sequence: TokenSequence
    ids: list[int]
    fork: int | None = None  # where the next turn's prompt will probably part from this one
    all_logits: bool = False
    sampler: Sampler | None = None  # with one the result is a token, and not logits
    follow: Callable[[Choice], bool] | None = None  # takes each token; True asks for another
    # If its sampler needs no word from the tokens' reader: whether that may want more after these.
    goes_on: Callable[[Sequence[int]], bool] | None = None
    watched: bool = True  # whether someone waits for each token, so that long pauses matter
    rank: int = field(default_factory=next_rank)  # the lower has the first claim on memory
    cancelled: bool = False  # any thread may set it


@dataclass(frozen=True)
class Reading:
    """How far a job of more than one batch has come."""

    done: int
    total: int


@dataclass(frozen=True)
class Finished:
    result: NDArray[np.float32] | Choice
    further: Sequence[Choice] = ()  # that a draft has given. The token before each awaits `append`


Event = Reading | Finished | BaseException
"""A job's last is one of the latter two."""


@dataclass(eq=False)
class Task:
    """A job that has been added."""

    job: Job
    left: list[int]  # the ids that the sequence lacks
    total: int = 0  # the rows that it had before it when it first ran
    stops: tuple[int, ...] = ()  # positions at which a pass ends, for a checkpoint
    logits: NDArray[np.float32] | None = None
    has_sampled: bool = False
    passed_over: int = 0  # the chunks of other prompts since its own last
    ahead: int = 0  # of its rows, those that are on their way through a pipeline

    @property
    def rows(self) -> int:
        sequence = self.job.sequence
        return len(sequence.tokens) - sequence.position + len(self.left)

    @property
    def replying(self) -> Sampler | None:
        """Its sampler, if all that it has to do is go on from the token which that chose last."""
        is_next = self.rows == 1 and (self.job.fork is None or self.has_sampled)
        return self.job.sampler if is_next and not self.ahead else None

    def poll(self) -> None:
        if self.job.cancelled or self.job.sequence.closed:
            raise Cancelled


Chosen = list[tuple[Task, int]]
"""The tasks of a pass, with their rows."""


class Batcher:
    """Steps of short spans, from all sequences, take turns with the chunks of one long span."""

    def __init__(
        self, stage: Stage, pool: SequencePool, speculation: Speculation | None = None
    ) -> None:
        self._speculation = speculation
        self._stage = stage
        self._limits = stage.limits
        self._pool = pool
        self._tasks: list[Task] = []  # by rank
        self._events: list[tuple[Job, Event]] = []
        self._clock = count(1)
        self.passes = 0
        self._chunk_is_next = False

    def add(self, job: Job) -> None:
        self.cancel(job.sequence)
        task = Task(job, job.ids)
        self._take_prefix(task)
        if task.rows > self._limits.batch:
            self._events.append((job, Reading(0, task.rows)))
        insort(self._tasks, task, key=lambda each: each.job.rank)

    def cancel(self, sequence: TokenSequence) -> None:
        """Ends its job, if it has one. The next `step` reports that."""
        for task in [each for each in self._tasks if each.job.sequence is sequence]:
            self._end(task, Cancelled())

    def append(self, job: Job, token: int) -> None:
        """Gives a finished job's sequence the drafted token before its next `further` choice.

        If the rolling state has given up on the draft meanwhile, the next job reads it again.
        """
        sequence = job.sequence
        assert self._speculation and job.sampler
        self._speculation.accept(job.sampler, token)
        if sequence.position == len(sequence.tokens) and self._accept(sequence):
            sequence.position += 1
        sequence.tokens.append(token)
        self.end_drafts()

    def step(self, company: bool = False) -> list[tuple[Job, Event]]:
        """Reports what there is to report, or else runs one pass.

        `company` says that the next job of some reply is on its way.
        """
        for task in list(self._tasks):
            if (task.job.cancelled or task.job.sequence.closed) and not task.ahead:
                self._end(task, Cancelled())
        for task in list(self._tasks) if self._drafting() else ():
            self._take_accepted(task)
        if not self._events:
            self.end_drafts()
            self._work(company)
        events, self._events = self._events, []
        return events

    def end_drafts(self) -> None:
        """If no more will be accepted, the device can commit them while the host gets ready."""
        if self._speculation and self._speculation.have_ended():
            self._stage.end_drafts()

    def draft_early(self, job: Job) -> None:
        """Uses the time that a reader takes over a finished job, if nothing else needs it."""
        sampler, sequence = job.sampler, job.sequence
        if self._tasks or not ((speculation := self._drafting()) and sampler and job.goes_on):
            return
        if sequence.slot is not None and job.goes_on(sampler.history):
            speculation.draft_early(sampler, sequence.slot, sequence.writable)

    def land(self) -> None:
        """Waits until no pass is under way. On one device, none outlasts a `step`."""

    def _work(self, company: bool) -> None:
        if chosen := self._choose(company):
            self._run(chosen)

    def _drafting(self) -> Speculation | None:
        """None while it holds no drafts, which spares plain steps most of its cost."""
        return self._speculation if self._speculation and self._speculation.holds_drafts else None

    def _take_accepted(self, task: Task) -> None:
        """Goes on with no pass, for as long as a reply's tokens are those of its draft."""
        speculation, sequence = self._speculation, task.job.sequence
        while speculation and task in self._tasks and (sampler := task.replying):
            row = speculation.accept(sampler, task.left[0])
            if row is None or task.job.cancelled or not self._accept(sequence):
                speculation.drop(sampler)
                return
            try:
                self._advance(task, 1, self._sample_kept(task.job, row))
            except Retry:
                speculation.drop(sampler)
            except BaseException as error:
                self._end(task, error)

    def _accept(self, sequence: TokenSequence) -> bool:
        if sequence.slot is None or not self._stage.can_accept(sequence.slot):
            return False
        self._stage.accept(sequence.slot)
        return True

    def _sample_kept(self, job: Job, row: int) -> Choice | Exception:
        assert job.sampler and job.sequence.slot is not None
        return self._stage.sample_kept(job.sequence.slot, row, job.sampler)

    def _choose_ahead(self, job: Job) -> list[Choice]:
        """As far as its draft was right, which spares the reader a job for each of these tokens.

        A choice that fails is left to the job that asks for it.
        """
        further: list[Choice] = []
        if not ((speculation := self._drafting()) and job.sampler and job.goes_on):
            return further
        with suppress(Retry, DeviceError):
            for row in speculation.kept_rows(job.sampler):
                if not job.goes_on(job.sampler.history):
                    break
                if not isinstance(choice := self._sample_kept(job, row), Choice):
                    break
                further.append(choice)
        return further

    def _choose(self, company: bool) -> Chosen:
        """For the next pass. They have been given room."""
        limits, waiting = self._limits, self._waiting()
        short = [each for each in waiting if self._rows(each, limits.batch) <= limits.short_span]
        long = [each for each in waiting if each not in short]
        chunk = limits.chunk if company or self._is_watched(short) else limits.batch
        chosen = self._choose_chunk(long, chunk) if self._chunk_is_next else []
        if not chosen and (chosen := self._choose_step(short)):
            self._chunk_is_next = True
            return chosen
        self._chunk_is_next = False
        return chosen or self._choose_chunk([each for each in long if each in self._tasks], chunk)

    def _waiting(self) -> list[Task]:
        """The tasks that could be in the next pass."""
        return self._tasks

    def _is_watched(self, short: list[Task]) -> bool:
        return any(each.job.watched for each in short)

    def _step_tasks(self, short: list[Task]) -> int:
        """How many of them one step may take."""
        return len(short)

    def _claims(self, task: Task) -> list[TokenSequence]:
        """Those with work to do. When the task needs room, only later ones give way to it."""
        return [each.job.sequence for each in self._tasks]

    def _choose_step(self, short: list[Task]) -> Chosen:
        """If not all fit, those that have waited longest."""
        room, most, fitting = self._limits.step, self._step_tasks(short), {}
        for task in sorted(short, key=lambda each: each.job.sequence.last_used):
            if (rows := self._rows(task, self._limits.batch)) <= room and self._admit(task, rows):
                fitting[task] = rows
                room -= rows
                if len(fitting) == most:
                    break
        # An older task may have taken back what a younger one was given a moment ago.
        return [(each, fitting[each]) for each in short if each in fitting and _is_ready(each)]

    def _choose_chunk(self, long: list[Task], most: int) -> Chosen:
        """The shortest goes first, so that an agent's turn does not wait behind a document."""
        for task in sorted(long, key=lambda each: (each.passed_over < _PATIENCE_CHUNKS, each.rows)):
            if not task.total:  # others may have read the start of its prompt meanwhile
                self._take_prefix(task)
            if self._admit(task, rows := self._rows(task, most)):
                for other in long:
                    other.passed_over = 0 if other is task else other.passed_over + 1
                return [(task, rows)]
        return []

    def _rows(self, task: Task, most: int) -> int:
        """A span ends at a stop, and where the tokens that are read again do."""
        position, held = task.job.sequence.position + task.ahead, len(task.job.sequence.tokens)
        rows = min(task.rows - task.ahead, most)
        for stop in (*task.stops, held):
            if position < stop < position + rows:
                rows = stop - position
        return rows

    def _take_prefix(self, task: Task) -> None:
        job, sequence = task.job, task.job.sequence
        if job.fork is None:
            return
        common = self._pool.take_prefix(sequence, job.ids)
        task.left = job.ids[len(sequence.tokens) :]
        if self._pool.rolls:
            sequence.checkpoints.fork = job.fork
            # With a checkpoint where two prompts part, a third can share what they have in common.
            worth_it = common - len(sequence.tokens) >= PAGE_TOKENS
            task.stops = (job.fork, common) if worth_it else (job.fork,)

    def _admit(self, task: Task, rows: int) -> bool:
        sequence = task.job.sequence
        try:
            end = sequence.position + task.ahead + rows
            needs_room = end > sequence.writable
            if needs_room and not self._pool.make_room(sequence, end, self._claims(task)):
                return False
            if self._pool.rolls and not task.ahead and self._wants_checkpoint(task, rows):
                self._pool.checkpoint(sequence)
        except Retry:
            return False
        except BaseException as error:
            self._end(task, error)
            return False
        sequence.last_used = next(self._clock)
        return True

    def _wants_checkpoint(self, task: Task, rows: int) -> bool:
        sequence = task.job.sequence
        since = sequence.position - sequence.checkpoints.latest(sequence.position)
        least = min(_SPAN_CHECKPOINT_TOKENS, self._limits.batch)
        return sequence.position in task.stops or since >= (
            least if rows > 1 else _DECODE_CHECKPOINT_TOKENS
        )

    def _run(self, chosen: Chosen) -> None:
        self.passes += 1
        spans = [self._span(task, rows) for task, rows in chosen]
        tasks = [task for task, _ in chosen]
        speculation, replying = self._speculation, [task.replying for task in tasks]
        try:
            if speculation:
                ends = [task.job.sequence.writable for task in tasks]
                spans = speculation.extend(spans, replying, ends)
            pending = self._stage.submit(spans, self._poll_of(tasks))
            if speculation:
                speculation.think_ahead()
            outputs = pending.collect([task.job.sampler for task in tasks])
        except BaseException as error:
            self._fail(tasks, error)
            return
        if speculation:
            speculation.note(spans, replying)
        self._deliver(tasks, spans, outputs)

    def _poll_of(self, tasks: list[Task]) -> Callable[[], None]:
        return tasks[0].poll if len(tasks) == 1 else lambda: None

    def _fail(self, tasks: list[Task], error: BaseException) -> None:
        for task in tasks:
            self._pool.rewind(task.job.sequence)
            if not isinstance(error, Retry):
                self._end(task, error)

    def _deliver(self, tasks: list[Task], spans: list[Span], outputs: list[Output]) -> None:
        for task, span, output in zip(tasks, spans, outputs, strict=True):
            if span.drafted:
                self._pool.note_draft(task.job.sequence, span.start + len(span.ids))
            try:
                self._advance(task, len(span.ids) - span.drafted, output)
            except BaseException as error:
                self._end(task, error)

    def _span(self, task: Task, rows: int) -> Span:
        job, sequence = task.job, task.job.sequence
        if not task.total:
            task.total = task.rows
            if job.fork is not None:
                sequence.stats.reused_tokens += len(sequence.tokens)
        assert sequence.slot is not None
        start, lookback = sequence.position + task.ahead, self._limits.lookback
        sent = max(start - len(sequence.tokens), 0)  # of `left`
        before = sequence.tokens[max(start - lookback, 0) : start]
        before += task.left[max(sent - lookback, 0) : sent]
        if again := sequence.tokens[start : start + rows]:
            return Span(sequence.slot, start, np.array(again, np.int32), outputs=0, before=before)
        end = sent + rows
        ids = np.array(task.left[sent:end], np.int32)
        upcoming = task.left[end : end + rows] if lookback else ()
        outputs = rows if job.all_logits else int(end == len(task.left))
        return Span(sequence.slot, start, ids, outputs, before=before, upcoming=upcoming)

    def _advance(self, task: Task, rows: int, output: Output) -> None:
        job, sequence = task.job, task.job.sequence
        if sequence.position == len(sequence.tokens):
            sequence.tokens += task.left[:rows]
            task.left = task.left[rows:]
        sequence.position += rows
        if task.total > self._limits.batch and task.left:
            self._events.append((job, Reading(task.total - task.rows, task.total)))

        if isinstance(output, Exception):
            self._end(task, output)
        elif isinstance(output, Choice):
            if job.follow and job.follow(output):
                task.left, task.total, task.has_sampled = [output.token], 1, True
            else:
                self._end(task, Finished(output, self._choose_ahead(job)))
        elif output is not None:
            self._take_logits(task, output)

    def _take_logits(self, task: Task, logits: NDArray[np.float32]) -> None:
        wanted = len(task.job.ids) if task.job.all_logits else 1
        if len(logits) < wanted:
            if task.logits is None:
                task.logits = np.empty((wanted, logits.shape[1]), np.float32)
            end = wanted - len(task.left)
            task.logits[end - len(logits) : end] = logits
        if not task.left:
            self._end(task, Finished(logits if task.logits is None else task.logits))

    def _end(self, task: Task, event: Event) -> None:
        self._tasks.remove(task)
        self._events.append((task.job, event))


def _is_ready(task: Task) -> bool:
    return task.job.sequence.writable > task.job.sequence.position
