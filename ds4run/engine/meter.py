"""Counts what passes do, for each slot."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.base import Backend
from ds4run.engine.passes import Passes
from ds4run.engine.stage import Span
from ds4run.engine.stats import Stats
from ds4run.experts.residency import ExpertPlan
from ds4run.launch.profile import FETCH


def count_span(stats: Stats, span: Span, seconds: float) -> None:
    stats.drafted_tokens += span.drafted
    stats.decode_seconds += span.drafting_seconds
    if len(span.ids) - span.drafted == 1:
        stats.decode_tokens += 1
        stats.decode_seconds += seconds
    else:
        stats.prefill_tokens += len(span.ids)
        stats.prefill_seconds += seconds


def count_accepted(stats: Stats) -> None:
    stats.accepted_tokens += 1
    stats.decode_tokens += 1


class Meter:
    """The device counts misses by row. They are read only when the rows change hands, or on demand.

    Sequences that share a step each count its whole time. Its bytes go by their shares of its
    misses, and its profile to the first of them.
    """

    def __init__(self, backend: Backend, passes: Passes, experts: ExpertPlan) -> None:
        self.blocks_done = 0  # of a pass that is launched block by block
        self._backend, self._passes, self._tables = backend, passes, passes.tables
        self._is_cached = bool(experts.pools)
        self._draft_layers = sum(layer.is_draft for layer in experts.layers)
        self._layers, self._top_k = len(experts.layers) - self._draft_layers, experts.top_k
        self._stats: defaultdict[int, Stats] = defaultdict(Stats)
        self._taken = Stats()
        self._spans: Sequence[Span] = ()  # of the pass under way
        self._started = 0.0
        self._owners: tuple[int, ...] = ()  # the slot of each row, or of all
        self._pairs: Counter[int] = Counter()  # by slot, since the device was last read
        self._host_bytes = (0, 0)  # the store's totals when it was
        self._clear()

    def begin(self, spans: Sequence[Span]) -> None:
        owners: tuple[int, ...] = (spans[0].slot,)
        if len(spans) > 1:
            owners = tuple(span.slot for span in spans for _ in range(len(span.ids)))
        if owners != self._owners:
            self._settle()
            self._owners = owners
        self._spans, self._started, self.blocks_done = spans, time.perf_counter(), 0

    def end(self) -> None:
        seconds = time.perf_counter() - self._started
        for span in self._spans:
            count_span(self._stats[span.slot], span, seconds)
        self._note_profile(self._count_layers(self._layers))

    def end_draft(self) -> None:
        """Its time comes with the span that it drafts for."""
        self._note_profile(self._count_layers(self._draft_layers))

    def note_accepted(self, slot: int) -> None:
        count_accepted(self._stats[slot])

    def note_sampling(self, slot: int, seconds: float) -> None:
        """That follows a drafted token, and so is no part of a pass."""
        self._stats[slot].decode_seconds += seconds

    def abandon(self) -> None:
        """Counts the layers that a pass got through. Those without experts come first."""
        dense_blocks = len(self._passes.model.held_blocks) - self._layers
        self._count_layers(max(self.blocks_done - dense_blocks, 0))

    def take(self, slot: int) -> Stats:
        if slot in self._owners:
            self._settle()
        stats = self._stats.pop(slot, Stats())
        self._taken += stats
        return stats

    def totals(self) -> Stats:
        """Of all slots, since the model was loaded."""
        self._settle()
        return sum(self._stats.values(), self._taken)

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        self._settle()
        yield
        self._clear()

    def _count_layers(self, layers: int) -> int:
        """Ends the pass under way, and returns the pairs of one of its layers."""
        spans, self._spans = self._spans, ()
        for span in spans:
            self._pairs[span.slot] += len(span.ids) * self._top_k * layers
            self._stats[span.slot].expert_calls += layers
        return sum(len(span.ids) for span in spans) * self._top_k

    def _note_profile(self, pairs: int) -> None:
        if not (profile := self._passes.queue.profile):
            return
        misses, stages = self._tables.counters.read(self._backend)[:, 0], profile.take()
        self._settle()
        fetches = [stages.pop(key)[0] for key in list(stages) if key[1] == FETCH]
        self._stats[self._owners[0]] += Stats(
            split_calls=int(((misses > 0) & (misses < pairs)).sum()),
            fetch_seconds=sum(fetches),
            stage_seconds={stage: seconds for stage, (seconds, _) in stages.items()},
            stage_calls={stage: calls for stage, (_, calls) in stages.items()},
        )

    def _settle(self) -> None:
        """Gives what has been counted since the last call to the rows' owners."""
        misses: Counter[int] = Counter()
        if self._is_cached and self._pairs:
            missed, fetched = self._tables.counters.read(self._backend).sum(axis=0).tolist()
            by_row = [missed] if len(self._owners) == 1 else self._row_misses().tolist()
            for slot, count in zip(self._owners, by_row, strict=False):
                misses[slot] += count
            store, (read, computed) = self._passes.store, self._host_bytes
            totals = fetched, store.read_bytes - read, store.computed_bytes - computed
            self._clear()
            self._share_bytes(totals, misses)
        for slot, pairs in self._pairs.items():
            self._stats[slot].expert_misses += misses[slot]
            self._stats[slot].expert_hits += max(pairs - misses[slot], 0)
        self._pairs.clear()

    def _share_bytes(self, totals: tuple[int, int, int], misses: Counter[int]) -> None:
        weights = misses if misses.total() else Counter(self._owners)
        left, weight_left = totals, weights.total()
        for slot, weight in (+weights).items():
            fetched, read, computed = (nbytes * weight // weight_left for nbytes in left)
            left, weight_left = (
                (left[0] - fetched, left[1] - read, left[2] - computed),
                weight_left - weight,
            )
            self._stats[slot] += Stats(fetched_bytes=fetched, file_bytes=read, cpu_bytes=computed)

    def _row_misses(self) -> NDArray[np.uint32]:
        return self._tables.row_misses.read(self._backend)

    def _clear(self) -> None:
        for array in (self._tables.counters, self._tables.row_misses):
            array.write(self._backend, np.zeros(array.shape, array.dtype))
        self._host_bytes = self._passes.store.read_bytes, self._passes.store.computed_bytes
