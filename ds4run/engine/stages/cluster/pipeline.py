"""A pipeline of Ray actors. Each is given the result of the one before as an argument."""

import logging
import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ds4run.backends import host
from ds4run.engine.device_stage import Snapshot
from ds4run.engine.draws import Draw
from ds4run.engine.memory_plan import MemoryPlan
from ds4run.engine.options import Options
from ds4run.engine.report import Profiling
from ds4run.engine.sampling import Choice, Sampler
from ds4run.engine.stage import Cancelled, Lost, Output, Span
from ds4run.engine.stages.batcher import Flight
from ds4run.engine.stages.cluster import placement
from ds4run.engine.stages.cluster.actor import OpenFiles, Original, Pass, RemoteStation, packed
from ds4run.engine.stages.cluster.actors import Actors, RayLink, unwrapped
from ds4run.engine.stages.cluster.revival import Revival
from ds4run.engine.stages.link import Link, call_all
from ds4run.engine.stages.pipeline import Pipeline, Poll, Samplers
from ds4run.engine.stages.station import Station, Summary
from ds4run.engine.stages.whole import WholeModel
from ds4run.engine.stats import Stats
from ds4run.errors import DeviceError, Error, InputError
from ds4run.launch.logits import Leaders
from ds4run.progress import Progress, silent

_log = logging.getLogger(__name__)

_WAIT_VARIABLE, _WAIT_SECONDS = "DS4RUN_RAY_WAIT", 120  # for a lost machine to be back in Ray
_IDLE_SECONDS = 2.0  # with no job for so long, the next one starts that wait anew


@dataclass(frozen=True)
class _RemoteRow:
    """The `Row` that the last stage has kept for a slot."""

    link: Link
    slot: int

    def read(self, penalties: NDArray[Any] | None = None) -> NDArray[np.float32]:
        slot = self.slot
        return self.link.call(lambda station: _remote(station).logits(slot).read(penalties))

    def leaders(self) -> Leaders:
        slot = self.slot
        return self.link.call(lambda station: _remote(station).logits(slot).leaders())


class RayPipeline(Pipeline):
    def __init__(
        self, whole: WholeModel, options: Options, open_files: OpenFiles, original: Original
    ) -> None:
        assert options.ray
        self._patience = _patience()
        placement.connect(options.ray)
        self._actors = actors = Actors(placement.stage_devices(options.device))
        self._open_files, self._original = open_files, original
        self._serials = count()
        self._profilings: Sequence[Profiling | None] = ()
        self._peak = 0
        self._revivals: dict[RayLink, Revival] = {}
        self._waiting_since = self._asked_at = 0.0
        with ExitStack() as on_failure:
            on_failure.callback(actors.close)
            self._start()
            super().__init__(whole, actors.links, options)
            on_failure.pop_all()
        self._summaries = [stage.summary for stage in self._stages]
        self._checkpoint_bytes = self.checkpoints * options.sessions * self.layout.state_bytes
        self.spare_host_bytes = min(self.spare_host_bytes, host.available_memory())

    @property
    def plan(self) -> MemoryPlan:
        return replace(super().plan, checkpoints=self._checkpoint_bytes)

    @property
    def peak_memory(self) -> int:
        """As of loading, or of the latest snapshot."""
        return self._peak

    def snapshot(self) -> Snapshot:
        self._note_peak()
        return super().snapshot()

    def report(self, totals: Stats) -> str:
        try:
            return super().report(totals)
        except DeviceError as error:
            return f"ds4run has no profile. {error}"

    def is_whole(self) -> bool:
        return not self._actors.lost

    def restore(self) -> bool:
        now, actors = time.monotonic(), self._actors
        if now > self._asked_at + _IDLE_SECONDS:
            self._waiting_since = now
        try:
            if all([self._revive(link) for link in actors.lost]):  # noqa: C419 (each must advance)
                self._resume()
                return True
        finally:
            self._asked_at = time.monotonic()
        if all(revival.has_machine for revival in self._revivals.values()):
            self._waiting_since = now
        if now >= self._waiting_since + self._patience:
            self._asked_at = 0.0
            raise DeviceError(
                f"{actors.describe_loss()} It has not come back in {self._patience:g} s. Start Ray "
                f"on it again, and repeat the request. {_WAIT_VARIABLE} sets that wait."
            )
        return False

    def close(self) -> None:
        try:
            with suppress(DeviceError):  # which saves their hot sets
                call_all(self._links, Station.close)
        finally:
            self._actors.close()

    def _start(self) -> None:
        links = self._actors.links
        for link in links:
            link.start()
        for link, machine in zip(links, self._actors.first_answers(), strict=True):
            link.machine = machine
        for link, result in [(link, self._open(link)) for link in links]:
            with _blaming(link):
                self._actors.wait(result)

    def _open(self, link: RayLink) -> Any:
        needs_gpu = link.device != "cpu"
        return link.actor.open.remote(link.device, needs_gpu, self._open_files, self._original)

    def _load(self, progress: Progress, profilings: Sequence[Profiling | None]) -> None:
        self._profilings, links = profilings, self._actors.links
        answers = [link.ask(self._loading(link)) for link in links]
        for done, (link, answer) in enumerate(zip(links, answers, strict=True)):
            progress("Loading stages", done, len(links))
            with _blaming(link):
                answer()
        progress("Loading stages", len(links), len(links))
        self._note_peak()

    def _loading(self, link: RayLink) -> Callable[[Station], None]:
        profiling = self._profilings[self._links.index(link)]
        return partial(Station.load, progress=silent, profiling=profiling)

    def _note_peak(self) -> None:
        self._peak = sum(call_all(self._links, lambda station: station.backend.peak_allocated))

    def _run(self, spans: Sequence[Span], poll: Poll, samplers: Samplers) -> list[Output]:
        return self._send(spans, poll, samplers).land()

    def _send(self, spans: Sequence[Span], poll: Poll, samplers: Samplers) -> Flight:
        self._actors.require_whole()
        serial, links = next(self._serials), self._actors.links
        pairs = zip(spans, samplers, strict=True)
        begun = [_begin(sampler) if span.outputs else None for span, sampler in pairs]
        draws = [each if isinstance(each, Draw) else None for each in begun]
        before: list[Any] = []
        for link in links:
            own = Pass(serial, link.take_chores(), spans, draws if link is links[-1] else None)
            before = [link.actor.run.remote(packed(own), *before)]

        def abandon() -> None:
            with suppress(DeviceError):
                self._actors.require_whole()
                for link in links:
                    link.cancel(serial)

        def land() -> list[Output]:
            try:
                outputs = unwrapped(pickle.loads(self._actors.wait(before[0], poll)))
            except Cancelled:
                abandon()
                raise
            return [
                failure if isinstance(failure, Exception) else self._choose(span.slot, sampler, out)
                for span, sampler, failure, out in zip(spans, samplers, begun, outputs, strict=True)
            ]

        return Flight(land, abandon)

    def _sample_kept(self, slot: int, row: int, sampler: Sampler) -> Choice | Exception:
        if not isinstance(draw := _begin(sampler), Draw):
            return cast(Exception, draw)
        drawn = self._links[-1].call(partial(_draw_kept, slot=slot, row=row, draw=draw))
        return cast(Choice | Exception, self._choose(slot, sampler, drawn))

    def _choose(self, slot: int, sampler: Sampler | None, output: Output) -> Output:
        """Completes a choice of which the last stage has done the device's part."""
        if not (sampler and isinstance(output, Choice)):
            return output
        try:
            choice = sampler.choose(_RemoteRow(self._links[-1], slot), output.token)
        except Exception as error:
            return error
        sampler.accept(choice.token)
        return choice

    def _stats_of_stages(self, slot: int) -> list[Stats]:
        try:
            return super()._stats_of_stages(slot)
        except Lost:
            return []

    def _revive(self, link: RayLink) -> bool:
        if link not in self._revivals:
            self._revivals[link] = Revival(link, self._reload)
        stage, revival = self._links.index(link), self._revivals[link]
        try:
            with _blaming(link):
                if not revival.advance():
                    return False
                _require_same_drafter(revival.results[1], self._summaries[stage])
        except Exception:
            del self._revivals[link]  # the next job tries again
            link.stop()
            raise
        self._summaries[stage] = revival.results[1]
        return True

    def _reload(self, link: RayLink) -> list[Any]:
        """The second result is the stage's new summary."""
        options = self._stages[self._links.index(link)].options
        orders = [partial(Station.draw_up, options=options), Station.take_threads]
        orders.append(self._loading(link))
        return [self._open(link), *(link.actor.carry_out.remote([], order) for order in orders)]

    def _resume(self) -> None:
        """A stage that has stayed may have missed chores, which went with passes that failed."""
        machines = " and ".join(link.machine for link in self._actors.lost)
        _log.warning("The stage on %s is back. Conversations are read again.", machines)
        self._actors.lost, self._revivals, self._accepting = [], {}, set()
        self.storage.slots = min(each.slots for each in self._summaries)
        for link in self._links:
            link.chores = [_release_pages]


@contextmanager
def _blaming(link: RayLink) -> Iterator[None]:
    try:
        yield
    except Lost:
        raise
    except Error as error:
        error.args = (f"The machine {link.machine} cannot run its stage. {error}",)
        raise


def _patience() -> float:
    setting = os.environ.get(_WAIT_VARIABLE) or str(_WAIT_SECONDS)
    if not setting.isdecimal():
        raise InputError(f"{_WAIT_VARIABLE} is {setting!r}; it must be a whole number of seconds.")
    return float(setting)


def _begin(sampler: Sampler | None) -> Draw | Exception | None:
    try:
        return sampler.begin() if sampler else None
    except Exception as error:
        return error


def _require_same_drafter(new: Summary, old: Summary) -> None:
    if new.plan.drafter != old.plan.drafter:
        raise DeviceError("It no longer has room for the draft layers. Free some of its memory.")


def _remote(station: Station) -> RemoteStation:
    assert isinstance(station, RemoteStation)
    return station


def _draw_kept(station: Station, slot: int, row: int, draw: Draw) -> Choice | Exception:
    return station.stage.sample_kept(slot, row, _remote(station).chooser(slot, draw))


def _release_pages(station: Station) -> None:
    for page in range(station.stage.storage.pages):
        station.stage.storage.release(page)
