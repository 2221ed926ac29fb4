"""What a sequence has done so far."""

import operator
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ds4run.engine.runtime import Runtime
from ds4run.launch.memory import Array
from ds4run.launch.profile import FETCH

Stage = tuple[str, str]  # the phase, which is prefill or decode, and the stage's name


@dataclass
class Stats:
    """Running totals. Each choice of an expert by a token is one hit or one miss."""

    expert_hits: int = 0
    expert_misses: int = 0
    fetched_bytes: int = 0  # brought into the expert cache
    reused_tokens: int = 0  # of prompts, found in the context
    prefill_tokens: int = 0  # evaluated in batches
    prefill_seconds: float = 0.0
    decode_tokens: int = 0  # evaluated one by one
    decode_seconds: float = 0.0
    file_bytes: int = 0  # those of `fetched_bytes` that were read from the file
    expert_calls: int = 0  # one for each layer of experts in each pass

    # Only when profiling:
    split_calls: int = 0  # that found some of their experts cached and some missing
    stage_seconds: Mapping[Stage, float] = field(default_factory=dict)
    stage_calls: Mapping[Stage, int] = field(default_factory=dict)
    fetch_seconds: float = 0.0  # while `fetched_bytes` were on their way

    cpu_bytes: int = 0  # of missing experts that the CPU computed for a GPU, so were not fetched

    @property
    def hit_rate(self) -> float:
        return self.expert_hits / max(self.expert_hits + self.expert_misses, 1)

    @property
    def host_bytes(self) -> int:
        """Those of `fetched_bytes` that were found in host memory."""
        return max(self.fetched_bytes - self.file_bytes, 0)

    def __add__(self, other: "Stats") -> "Stats":
        return self._combine(other, operator.add)

    def __sub__(self, other: "Stats") -> "Stats":
        return self._combine(other, operator.sub)

    def _combine(self, other: "Stats", how: Callable[[Any, Any], Any]) -> "Stats":
        def combined(ours: Any, theirs: Any) -> Any:
            if not isinstance(ours, Mapping):
                return how(ours, theirs)
            return {key: how(ours.get(key, 0), theirs.get(key, 0)) for key in {**ours, **theirs}}

        theirs = vars(other)
        return Stats(**{name: combined(ours, theirs[name]) for name, ours in vars(self).items()})


class Meter:
    """Keeps one sequence's totals. `counters` has the device's misses and bytes for each layer."""

    def __init__(self, runtime: Runtime, counters: Array) -> None:
        self._runtime = runtime
        self._counters = counters
        self._totals = Stats()
        self._pairs = 0
        self._layer_misses = np.zeros(len(counters), np.uint64)

    def count_reused(self, tokens: int) -> None:
        self._totals.reused_tokens += tokens

    @contextmanager
    def batch(self, tokens: int) -> Iterator[None]:
        """Surrounds one pass."""
        self._take_stages()  # those of sampling
        runtime, totals = self._runtime, self._totals
        pairs = tokens * runtime.model.sizes.top_k
        self._pairs += pairs * runtime.expert_layers
        totals.expert_calls += runtime.expert_layers
        started, read_before = time.perf_counter(), runtime.read_bytes
        computed_before = runtime.computed_bytes
        try:
            yield
        finally:
            totals.file_bytes += runtime.read_bytes - read_before
            totals.cpu_bytes += runtime.computed_bytes - computed_before
        seconds = time.perf_counter() - started
        if tokens == 1:
            totals.decode_tokens += 1
            totals.decode_seconds += seconds
        else:
            totals.prefill_tokens += tokens
            totals.prefill_seconds += seconds
        if runtime.queue.profile:
            misses = self._counters.read(runtime.backend)[:, 0]
            new, self._layer_misses = misses - self._layer_misses, misses
            totals.split_calls += int(((new > 0) & (new < pairs)).sum())
            self._take_stages()

    def read_device(self) -> None:
        with self._runtime.exclusive():
            misses, fetched = self._counters.read(self._runtime.backend).sum(axis=0).tolist()
            self._take_stages()
        self._totals.expert_misses, self._totals.fetched_bytes = misses, fetched
        self._totals.expert_hits = self._pairs - misses

    def totals(self) -> Stats:
        return replace(self._totals)

    def _take_stages(self) -> None:
        if profile := self._runtime.queue.profile:
            stages = profile.take()
            fetches = [stages.pop(key)[0] for key in list(stages) if key[1] == FETCH]
            self._totals += Stats(
                fetch_seconds=sum(fetches),
                stage_seconds={stage: seconds for stage, (seconds, _) in stages.items()},
                stage_calls={stage: calls for stage, (_, calls) in stages.items()},
            )
