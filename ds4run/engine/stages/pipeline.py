"""Several stages, which the batcher and the pool use as one."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ds4run.engine.batcher import Batcher
from ds4run.engine.device_stage import Snapshot
from ds4run.engine.drafts.drafter import Drafter
from ds4run.engine.drafts.lookup import LookupDrafter
from ds4run.engine.drafts.neural import Growing, Guess
from ds4run.engine.drafts.speculation import Speculation
from ds4run.engine.memory_plan import MemoryPlan, joined_plan
from ds4run.engine.meter import count_accepted, count_span
from ds4run.engine.options import Options
from ds4run.engine.report import Profiling
from ds4run.engine.sampling import Choice, Sampler
from ds4run.engine.stage import Limits, Output, Pending, Span, Stage
from ds4run.engine.stages.batcher import Flight, PipelinedBatcher
from ds4run.engine.stages.drafter import StagedDrafter, drafter_sizes
from ds4run.engine.stages.link import Link, call_all
from ds4run.engine.stages.planning import plan_stages, session_checkpoints
from ds4run.engine.stages.runner import Runner
from ds4run.engine.stages.station import Station
from ds4run.engine.stages.storage import SplitStorage
from ds4run.engine.stages.whole import WholeModel
from ds4run.engine.state.layout import Layout
from ds4run.engine.state.pool import SequencePool
from ds4run.engine.stats import Stats
from ds4run.experts.census import joined_census
from ds4run.progress import Progress

Poll = Callable[[], None]
Samplers = Sequence[Sampler | None]


@dataclass(frozen=True)
class _Queued:
    collect: Callable[[Samplers], list[Output]]


class Pipeline(Runner):
    """An `OverlappingStage`. Its subclasses say how a pass gets from one stage to the next."""

    def __init__(self, whole: WholeModel, links: Sequence[Link], options: Options) -> None:
        self.depth = len(links)
        self._links, self._options = links, options
        self._stages = stages = plan_stages(whole, links, options)
        summaries = [stage.summary for stage in stages]
        if not summaries[-1].has_draft_layers:
            whole.drop_draft()
        self.description = "; ".join(call_all(links, Station.take_threads))
        self.has_gpu = any(stage.room.gpu for stage in stages)
        self.shares_host_memory = all(stage.room.shares_host_memory for stage in stages)
        self.model, self.layout = whole.model, Layout(whole.model)
        self.expert_layers = whole.expert_layers
        self.checkpoints = session_checkpoints(whole, options)
        self.spare_host_bytes = sum(each.spare_host_bytes for each in summaries)
        self.limits = _common_limits([each.limits for each in summaries])
        rolls = self.layout.rolling_bytes > 0
        self.storage = SplitStorage(links, summaries, rolls, self._note_commit)
        self._plans = [each.plan for each in summaries]
        self._defers = any(each.defers for each in summaries)
        self._accepting: set[int] = set()  # the slots that can still accept drafted tokens
        self._counted: defaultdict[int, Stats] = defaultdict(Stats)  # tokens and time, by slot
        self._taken = Stats()
        self._landed: dict[int, float] = {}  # when each slot's latest pass did

    @property
    def plan(self) -> MemoryPlan:
        return self._joined(self._plans)

    def load(self, progress: Progress, profiling: Profiling | None) -> Stage:
        self._load(progress, [profiling and profiling.of_stage(n) for n in range(self.depth)])
        return self

    def batcher(self, pool: SequencePool) -> Batcher:
        found: list[Drafter] = []
        if self._options.draft in ("auto", "lookup"):
            found.append(LookupDrafter())
        if sizes := self._links[-1].call(drafter_sizes):
            found.append(StagedDrafter(sizes, self._guess))
        speculation = Speculation(found, self.plan.context) if found else None
        return PipelinedBatcher(self, pool, speculation)

    def activate(self) -> None:
        """Each order activates its own device."""

    def submit(self, spans: Sequence[Span], poll: Poll) -> Pending:
        started = time.perf_counter()
        self._note_commit()

        def collect(samplers: Samplers) -> list[Output]:
            outputs = self._run(spans, poll, samplers)
            self._count(spans, started)
            if any(span.drafted for span in spans):
                self._accepting = {span.slot for span in spans}
            return outputs

        return _Queued(collect)

    def send(self, spans: Sequence[Span], poll: Poll, samplers: Samplers) -> Flight:
        started = time.perf_counter()
        self._note_commit()
        flight = self._send(spans, poll, samplers)

        def land() -> list[Output]:
            outputs = flight.land()
            self._count(spans, started)
            return outputs

        return replace(flight, land=land)

    def can_accept(self, slot: int) -> bool:
        return slot in self._accepting

    def accept(self, slot: int) -> None:
        count_accepted(self._counted[slot])
        for link in self._links if self._defers else ():
            link.chores.append(partial(_accept, slot=slot))

    def sample_kept(self, slot: int, row: int, sampler: Sampler) -> Choice | Exception:
        started = time.perf_counter()
        choice = self._sample_kept(slot, row, sampler)
        self._counted[slot].decode_seconds += time.perf_counter() - started
        return choice

    def end_drafts(self) -> None:
        """Each stage commits with its next order."""

    def take_stats(self, slot: int) -> Stats:
        of_stages = self._stats_of_stages(slot)
        self._taken += (own := self._counted.pop(slot, Stats()))
        return sum(map(_without_tokens, of_stages), own)

    def is_whole(self) -> bool:
        return True

    def restore(self) -> bool:
        raise AssertionError("only another machine can be lost")

    def snapshot(self) -> Snapshot:
        parts = call_all(self._links, lambda station: station.stage.snapshot())
        self._plans = [part.plan for part in parts]
        totals = [*self._counted.values(), *(_without_tokens(part.totals) for part in parts)]
        census = joined_census([part.experts for part in parts])
        return Snapshot(self.plan, census, sum(totals, self._taken))

    def load_further(self) -> float | None:
        shares = call_all(self._links, lambda station: station.stage.load_further())
        return min((share for share in shares if share is not None), default=None)

    def keep_no_hot_set(self) -> None:
        call_all(self._links, lambda station: station.stage.experts.keep_no_hot_set())

    def report(self, totals: Stats) -> str:
        titles = [f"{plan.device}, {plan.layer_names.lower()}" for plan in self.plan.stages]
        pairs = zip(self._links, titles, strict=True)
        return "\n".join(link.call(partial(_report, title=title)) for link, title in pairs)

    @abstractmethod
    def _load(self, progress: Progress, profilings: Sequence[Profiling | None]) -> None: ...

    @abstractmethod
    def _run(self, spans: Sequence[Span], poll: Poll, samplers: Samplers) -> list[Output]:
        """A pass while no other is on its way."""

    @abstractmethod
    def _send(self, spans: Sequence[Span], poll: Poll, samplers: Samplers) -> Flight: ...

    @abstractmethod
    def _sample_kept(self, slot: int, row: int, sampler: Sampler) -> Choice | Exception: ...

    def _stats_of_stages(self, slot: int) -> list[Stats]:
        return call_all(self._links, lambda station: station.stage.take_stats(slot))

    def _joined(self, plans: Sequence[MemoryPlan]) -> MemoryPlan:
        pairs = zip(plans, self._stages, strict=True)
        return joined_plan([replace(plan, device=stage.room.name) for plan, stage in pairs])

    def _guess(self, drafts: list[Growing]) -> list[Guess | None]:
        return self._links[-1].call(partial(Station.guess, drafts=drafts))

    def _note_commit(self) -> None:
        """The rolling states are about to take in what has been accepted, and then no more."""
        if self._defers:
            self._accepting = set()

    def _count(self, spans: Sequence[Span], started: float) -> None:
        """The chunks of a prompt overlap, and no moment counts twice."""
        now = time.perf_counter()
        for span in spans:
            since = max(started, self._landed.get(span.slot, 0))
            count_span(self._counted[span.slot], span, now - since)
            self._landed[span.slot] = now


def _accept(station: Station, slot: int) -> None:
    station.stage.accept(slot)


def _report(station: Station, title: str) -> str:
    return station.report(title, station.stage.snapshot().totals)


def _without_tokens(stats: Stats) -> Stats:
    """Every stage counts the same tokens, and their times overlap."""
    return replace(
        stats,
        prefill_tokens=0,
        prefill_seconds=0.0,
        decode_tokens=0,
        decode_seconds=0.0,
        drafted_tokens=0,
        accepted_tokens=0,
    )


def _common_limits(limits: Sequence[Limits]) -> Limits:
    """A stage with an expert cache wants whole batches, and the CPU the shorter steps."""
    return replace(
        limits[0],
        short_span=min(each.short_span for each in limits),
        chunk=max(each.chunk for each in limits),
    )
