"""A model, or a range of its layers, on a device: loading it, and running passes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.base import Backend
from ds4run.backends.tuning import Tuning
from ds4run.engine.drafts.pending import PendingRows
from ds4run.engine.draws import Logits
from ds4run.engine.graphs import Graph, Graphs
from ds4run.engine.inputs import InputWriter
from ds4run.engine.memory_plan import MemoryPlan, with_experts
from ds4run.engine.meter import Meter
from ds4run.engine.outputs import collect_outputs
from ds4run.engine.passes import Passes, Shape, trial_row
from ds4run.engine.plan import Blueprint
from ds4run.engine.sampling import Choice, Chooser, KeptRow
from ds4run.engine.stage import STEP_ROWS, Cancelled, Hidden, Output, Retry, Span
from ds4run.engine.state.fingerprint import coarse_fingerprint
from ds4run.engine.state.storage import DeviceStorage, Lender
from ds4run.engine.stats import Stats
from ds4run.experts.census import Census
from ds4run.experts.hot_set import HotSet
from ds4run.experts.loans import Loan
from ds4run.experts.residency import Residency
from ds4run.experts.store import Stalled
from ds4run.launch.activations import FEW_TOKENS
from ds4run.launch.memory import round_up
from ds4run.launch.places import span_places
from ds4run.launch.queue import Queue
from ds4run.progress import Progress

# Python takes longer to launch a shorter prompt than an H100 takes to run it. So a GPU pads it to a
# size that has a graph. Those are STEP_ROWS apart, and twice as far in the upper half.
_PADDED_ROWS = 512

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Queued:
    """A pass under way. A model's last stage collects it, and any other hands it on."""

    collect: Callable[[Sequence[Chooser | None]], list[Output]]
    hand_on: Callable[[], Hidden]


@dataclass(frozen=True)
class Snapshot:
    """A stage between two passes."""

    plan: MemoryPlan
    experts: Census
    totals: Stats  # of all sequences, since the model was loaded


class DeviceStage:
    """A `Stage`. It is loaded by any thread, and then used by one."""

    def __init__(self, backend: Backend, blueprint: Blueprint, progress: Progress) -> None:
        self.backend = backend
        self.limits = blueprint.limits
        self._plan, self._expert_memory = blueprint.plan, blueprint.expert_memory
        self._experts_a_layer = blueprint.model.sizes.experts
        self.is_resident_gpu = backend.traits.gpu and blueprint.plan.placement == "resident"
        self._defers = blueprint.deferred_inputs.size > 0
        self._kept: dict[int, KeptRow] = {}  # of the last step with drafts
        self._unsound = False  # whether a pass failed inside a layer
        self._unchecked = backend.traits.gpu  # whether graphs have yet to prove themselves

        model, tables, storage = blueprint.model, blueprint.tables, blueprint.storage
        with ExitStack() as on_failure:
            self.experts = experts = Residency(backend, blueprint.experts, _hot_set(blueprint))
            on_failure.callback(experts.close)
            blueprint.scratch.allocate(backend)
            tables.arena.allocate(backend)
            if self._defers:
                blueprint.deferred_inputs.allocate(backend)
            lender = Lender([experts.address_of(loan) for loan in storage.loans], self._lend)
            self.storage = DeviceStorage(backend, storage, tables.pages, lender, self._commit)
            inputs = blueprint.inputs
            block = backend.allocate_host(inputs.nbytes(max(self.limits.batch, STEP_ROWS)))
            self._writer = InputWriter(inputs, block)
            self.queue = queue = Queue(backend, blueprint.scratch, blueprint.experts.precise)
            self._passes = Passes(
                model=model,
                queue=queue,
                store=experts.store,
                inputs=inputs,
                inputs_address=block.address,
                caches=storage.layout.caches,
                tables=tables,
                context=storage.context,
                deferred_inputs=blueprint.deferred_inputs,
            )
            self.graphs = Graphs(backend, self._passes)
            self._pending = PendingRows(backend, self._passes, self.graphs)
            self._meter = Meter(backend, self._passes, blueprint.experts)
            experts.begin_loading()  # which may take all the memory that can still be pinned
            backend.load_kernels(blueprint.kernels, progress)
            blueprint.weights.load(backend, progress)
            experts.start(progress)
            with self._meter.uncounted():
                self._check_graphs()
                experts.seed(queue)
            on_failure.pop_all()

    @property
    def plan(self) -> MemoryPlan:
        """As it turned out, should pinning have failed."""
        if not (pinned := self.experts.pinned):
            return self._plan
        memory = replace(self._expert_memory, homes=pinned[0], pins_file=pinned[1])
        return with_experts(self._plan, memory, self._experts_a_layer)

    def submit(
        self,
        spans: Sequence[Span],
        poll: Callable[[], None],
        handed: Callable[[], Hidden] | None = None,
    ) -> Queued:
        """`handed` waits for the stage before. It is called once all else is ready to launch."""

        def between_blocks(done: int) -> None:
            self._meter.blocks_done = done
            poll()

        shape = self._shape(spans)
        self._commit()
        self._prepare()
        if self._unchecked and self.experts.is_replayable:
            with self._meter.uncounted(), self._first_page_and_state_kept():
                self._check_graphs()
        with self._guarded():
            graph = self._begin(spans, shape, self.graphs.get, handed)
            x = self._replay(graph) if graph else self._eager(spans).forward(shape, between_blocks)
        self._writer.read_ahead(spans)

        def collect(samplers: Sequence[Chooser | None]) -> list[Output]:
            passes, confirm = self._passes, self.experts.confirm
            with self._guarded():
                self.backend.join()
                outputs = collect_outputs(
                    self.backend, passes, x, spans, samplers, confirm, self._kept
                )
                self._finish(spans, shape)
            return outputs

        def hand_on() -> Hidden:
            rows, arrays = sum(len(span.ids) for span in spans), self._passes.handed_on[shape]
            with self._guarded():
                self.backend.join()
                hidden = {name: arrays[name].rows(0, rows).read(self.backend) for name in arrays}
                self._finish(spans, shape)
            return hidden

        return Queued(collect, hand_on)

    def run_draft(self, spans: Sequence[Span]) -> list[tuple[int, float] | None]:
        """The draft layers' `Likeliest` of each row. Rows that are pending stay so."""
        rows, phase = sum(len(span.ids) for span in spans), "draft" if self.queue.profile else ""
        shape = Shape(rows, False, phase, is_draft=True)
        self._prepare()
        with self._guarded():
            graph = self._begin(spans, shape, self.graphs.get_draft)
            output = self._replay(graph) if graph else self._eager(spans).draft(shape)
            self.backend.join()
            likeliest = output.likeliest.read(self.backend)
            self.experts.confirm()
            self._meter.end_draft()
        return likeliest

    def can_accept(self, slot: int) -> bool:
        return not self._defers or slot in self._pending

    def accept(self, slot: int) -> None:
        self._meter.note_accepted(slot)
        if self._defers:
            self._pending.accept(slot)

    def sample_kept(self, slot: int, row: int, sampler: Chooser) -> Choice | Exception:
        self._recover()
        started = time.perf_counter()
        if self.queue.profile:
            self.queue.profile.phase = "decode"
            self.queue.mark(None)
        choice = self._kept[row].sample(sampler)
        self._meter.note_sampling(slot, time.perf_counter() - started)
        return choice

    def end_drafts(self) -> None:
        self._pending.commit_early()

    def upload_logits(self, values: NDArray[np.float32]) -> Logits:
        """A row of an earlier pass, which lasts until the next."""
        self._recover()
        row = self.queue.scratch.take((1, len(values)))
        row.write(self.backend, values[None])
        return Logits(self.backend, self.queue, row)

    def load_further(self) -> float | None:
        """The share of the experts that have been loaded behind the passes. None once all are."""
        self._recover()
        with self._guarded():
            return self.experts.load_further(self.queue)

    def take_stats(self, slot: int) -> Stats:
        return self._meter.take(slot)

    def snapshot(self) -> Snapshot:
        self._recover()  # after a failed pass, the ledger may list experts that never arrived
        return Snapshot(self.plan, self.experts.store.census(), self._meter.totals())

    def retune(self, tuning: Tuning) -> None:
        self.graphs.forget()
        self.queue.traits = replace(self.queue.traits, tuning=tuning)

    def close(self) -> None:
        self.experts.close()
        self.backend.close()

    def _begin(
        self,
        spans: Sequence[Span],
        shape: Shape,
        graph_of: Callable[[Shape], Graph[_Result] | None],
        handed: Callable[[], Hidden] | None = None,
    ) -> Graph[_Result] | None:
        """Does all but launch a pass. Returns its graph, if it is to run as one."""
        if self.queue.profile:
            self.queue.profile.phase = shape.phase
        graph = graph_of(shape) if self._is_recorded(shape) else None
        self._meter.begin(spans)
        self._write_inputs(spans, shape)
        if handed:
            self._writer.write_handed(handed(), shape.rows)
        self.experts.before_pass(is_step=not shape.is_prompt, is_draft=shape.is_draft)
        return graph

    def _finish(self, spans: Sequence[Span], shape: Shape) -> None:
        """Once the device is idle."""
        self.experts.confirm()
        self._meter.end()
        if shape.defers:
            self._pending.hold(spans, [self.storage.offsets(span.slot) for span in spans])

    def _shape(self, spans: Sequence[Span]) -> Shape:
        rows, gpu = sum(len(span.ids) for span in spans), self.backend.traits.gpu
        is_prompt = len(spans) == 1 and rows > (STEP_ROWS if gpu else FEW_TOKENS)
        decodes = all(len(span.ids) - span.drafted == 1 for span in spans)
        phase = ("decode" if decodes else "prefill") if self.queue.profile else ""
        if gpu and is_prompt and rows <= _PADDED_ROWS:
            apart = STEP_ROWS if rows <= _PADDED_ROWS // 2 else 2 * STEP_ROWS
            rows = min(round_up(rows, apart), self.limits.batch)
        return Shape(rows, is_prompt, phase, self._defers and any(span.drafted for span in spans))

    def _is_recorded(self, shape: Shape) -> bool:
        """A cache's prompts wait for PCIe and not for Python, and can be cancelled meanwhile."""
        if shape.is_prompt:
            return self.is_resident_gpu and shape.rows <= _PADDED_ROWS
        return self.experts.is_replayable and not self._unchecked

    def _write_inputs(self, spans: Sequence[Span], shape: Shape) -> None:
        padding = shape.rows - sum(len(span.ids) for span in spans)
        places = []
        for span in spans:
            tokens = len(span.ids)
            places += span_places(
                *self.storage.offsets(span.slot), span.start, tokens, tokens + padding
            )
        self._writer.write(spans, places, shape.is_draft)

    def _replay(self, graph: Graph[_Result]) -> _Result:
        graph.recording.run()
        self.queue.scratch.used = graph.scratch
        return graph.result

    def _eager(self, spans: Sequence[Span]) -> Passes:
        """Launches that are not recorded need reach no further than these spans."""
        return replace(self._passes, context=max(span.start + len(span.ids) for span in spans))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A pass that is cancelled leaves the expert cache sound. Others have to be recovered."""
        try:
            yield
        except BaseException as error:
            self._unsound = True
            self._meter.abandon()
            if isinstance(error, Stalled):
                raise Retry from error
            if isinstance(error, Cancelled):
                self.experts.end_early(self.queue)
                self._unsound = False
            self.experts.rest()
            raise

    def _prepare(self) -> None:
        """Does what is no part of a pass's own time."""
        self._recover()
        with self._guarded():
            self.storage.give_back()
            if self.experts.between_passes(self.queue):
                self.graphs.forget()

    def _recover(self) -> None:
        self.queue.scratch.used = 0
        if self._unsound:
            self.experts.recover()
            self.backend.synchronize()
            self._unsound = False

    def _commit(self) -> None:
        self._pending.commit()

    def _lend(self, loans: Sequence[Loan]) -> None:
        self._recover()
        self.experts.lend(loans)

    @contextmanager
    def _first_page_and_state_kept(self) -> Iterator[None]:
        page, state = self.storage.read_page(0), self.storage.read_state(0)
        try:
            yield
        finally:
            self.storage.write_page(0, page)
            self.storage.write_state(0, state)

    def _check_graphs(self) -> None:
        """It overwrites the start of the first page, and the first state.

        While the disk is too slow for graphs, it is put off.
        """

        def logits_of(token: int, recorded: bool) -> bytes:
            self.queue.scratch.used = 0
            span = Span(self.storage.slots, 0, np.array([token], np.int32), outputs=1)
            passes, shape = self._passes, Shape(1, is_prompt=False)
            self._write_inputs([span], shape)
            if passes.inputs.handed:
                self._writer.write_handed(trial_row(passes.inputs.handed, token), 1)
            self.experts.before_pass(is_step=True, offloads=False)
            graph = self.graphs.get(shape) if recorded else None
            x = self._replay(graph) if graph else self._eager([span]).forward(shape)
            logits = (passes.head(x) if passes.model.has_head else x).read(self.backend).tobytes()
            self.experts.confirm()
            return logits

        if not (self._unchecked and self.experts.is_replayable):
            return
        profile, self.queue.profile = self.queue.profile, None
        self._unsound = True  # until the end, whatever error comes first
        try:
            with suppress(Stalled):
                self.graphs.check(logits_of, self.experts.forks)
                if not self.graphs.trusted:
                    self.experts.recover(distrusts_copies=True)
                self._unsound = self._unchecked = False
        finally:
            self.queue.profile = profile
        self._recover()


def _hot_set(blueprint: Blueprint) -> HotSet | None:
    layers = [layer for layer in blueprint.experts.layers if not layer.is_draft]
    if not (blueprint.experts.pools and layers):
        return None
    fingerprint, share = coarse_fingerprint(blueprint.weights.file), blueprint.share
    before, after = share.expert_layers_around
    own = slice(before, before + len(layers))
    return HotSet(fingerprint, own.stop + after, layers[0].shape.count, own)
