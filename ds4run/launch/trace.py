"""A timeline of stages, in the JSON format that Perfetto and Chrome open."""

import json
from collections import Counter
from pathlib import Path

import numpy as np

from ds4run.backends.base import Backend
from ds4run.files import atomic_path
from ds4run.launch.memory import Arena, Array

MAX_EVENTS = 200_000
_MAX_MARKS = 16384  # of one pass


class Trace:
    """Each mark of a pass writes the device's clock to a cell of its own, in replays too."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._cells: dict[tuple[str, str | None, int], int] = {}
        self._uses: Counter[str | None] = Counter()
        self._events: list[tuple[str, str, int, int]] = []
        self._latest = 0
        arena = Arena()
        self._ticks = arena.take((_MAX_MARKS,), np.uint64)
        arena.allocate(backend)
        self._ticks.write(backend, np.zeros(_MAX_MARKS, np.uint64))

    def cell(self, phase: str, stage: str | None) -> Array:
        if stage is None:
            self._uses.clear()
        self._uses[stage] += 1
        index = self._cells.setdefault((phase, stage, self._uses[stage]), len(self._cells))
        index = min(index, _MAX_MARKS - 1)
        return self._ticks.rows(index, index + 1)

    def collect(self) -> None:
        """Call before the marks of a pass can overwrite those of the last."""
        if len(self._events) >= MAX_EVENTS:
            return
        keys = list(self._cells)[: _MAX_MARKS - 1]
        ticks = self._ticks.rows(0, len(keys)).read(self._backend)
        new = np.flatnonzero(ticks > self._latest)
        for index in new[np.argsort(ticks[new], kind="stable")].tolist():
            (phase, stage, _), now = keys[index], int(ticks[index])
            if stage:
                self._events.append((phase, stage, self._latest, now))
            self._latest = now

    def write(self, path: Path) -> None:
        self.collect()
        microseconds = 1e6 / self._backend.ticks_per_second
        origin = self._events[0][2] if self._events else 0
        title = {"name": self._backend.name}
        events = [{"name": "process_name", "ph": "M", "pid": 0, "args": title}]
        for phase, stage, start, end in self._events[:MAX_EVENTS]:
            # Perfetto rounds both figures to nanoseconds, and drops a stage that then overlaps the
            # one before. Eighths are whole nanoseconds, and add up exactly.
            begins, ends = (round((t - origin) * microseconds * 8) / 8 for t in (start, end))
            span = {"ts": begins, "dur": ends - begins}
            events.append({"name": stage, "cat": phase, "ph": "X", "pid": 0, "tid": 0} | span)
        with atomic_path(path) as partial:
            partial.write_text(json.dumps({"traceEvents": events}))
