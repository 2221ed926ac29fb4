"""Passes that are recorded once for each shape, as a HIP or CUDA graph or a CPU command list."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from ds4run.arch.decoder import DraftOutput
from ds4run.backends.base import Backend, Replay
from ds4run.engine.graph_probe import INPUT_BYTES, probe
from ds4run.engine.passes import Passes, Shape
from ds4run.errors import DeviceError
from ds4run.launch.memory import Array

_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_Key = TypeVar("_Key", Shape, int)


@dataclass(frozen=True)
class Graph(Generic[_Result]):
    recording: Replay
    result: _Result
    scratch: int  # the bytes that are then in use


class Graphs:
    def __init__(self, backend: Backend, passes: Passes) -> None:
        self.trusted = True
        self._backend = backend
        self._passes = passes
        self._probe_inputs = backend.allocate_host(INPUT_BYTES) if backend.traits.gpu else None
        self._graphs: dict[Shape | int, Graph[Any]] = {}  # commits by their rows

    def get(self, shape: Shape) -> Graph[Array] | None:
        """Records it on first use, in empty scratch. None where graphs do not work."""
        return self._get(self._passes.forward, shape)

    def get_draft(self, shape: Shape) -> Graph[DraftOutput] | None:
        return self._get(self._passes.draft, shape)

    def get_commit(self, rows: int) -> Graph[None] | None:
        return self._get(self._passes.commit, rows)

    def forget(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].recording.release()

    def check(self, logits_of: Callable[[int, bool], bytes], forks: bool) -> None:
        """Some ROCm releases run graphs wrongly, with no error. Then plain launches are used.

        `logits_of` runs a step of one token, as a graph or not.
        """
        tokens = (0, self._passes.model.vocabulary - 1)  # two, so that stale results cannot pass
        expected = [logits_of(token, False) for token in tokens]
        run_probe = partial(probe, self._backend, forks=forks, inputs=self._probe_inputs)
        launched = run_probe(replayed=False)
        with suppress(DeviceError):
            probed = np.array_equal(run_probe(replayed=True), launched)
            if probed and [logits_of(token, True) for token in tokens] == expected:
                return
        if self.trusted:
            self._distrust("does not replay graphs correctly")

    def _get(self, work: Callable[[_Key], _Result], key: _Key) -> Graph[_Result] | None:
        if (graph := self._graphs.get(key)) or not self.trusted:
            return graph
        try:
            self._graphs[key] = self._record(partial(work, key))
        except DeviceError as error:
            self._distrust(f"cannot record a graph ({error})")
        return self._graphs.get(key)

    def _record(self, work: Callable[[], _Result]) -> Graph[_Result]:
        queue, results = self._passes.queue, []
        with queue.scratch.scope():
            recording = queue.record(self._backend, lambda: results.append(work()))
            return Graph(recording, results[0], queue.scratch.used)

    def _distrust(self, reason: str) -> None:
        self.trusted = False
        _log.warning(
            "%s %s, so each kernel is launched by itself, which is slower. "
            "A newer driver may help.",
            self._backend.name,
            reason,
        )
        self.forget()
