"""The rows of a step with drafts, which the rolling states have yet to take in."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ds4run.backends.base import Backend
from ds4run.engine.graphs import Graphs
from ds4run.engine.passes import Passes
from ds4run.engine.stage import Span
from ds4run.errors import DeviceError
from ds4run.launch.places import span_places
from ds4run.launch.signatures import PLACE


class PendingRows:
    """They are committed before any state is next used, as far as they are accepted by then."""

    def __init__(self, backend: Backend, passes: Passes, graphs: Graphs) -> None:
        self._backend, self._passes, self._graphs = backend, passes, graphs
        self._spans: Sequence[Span] = ()
        self._offsets: Sequence[tuple[int, int]] = ()
        self._accepted: dict[int, int] = {}  # by slot

    def __contains__(self, slot: int) -> bool:
        return slot in self._accepted

    def hold(self, spans: Sequence[Span], offsets: Sequence[tuple[int, int]]) -> None:
        """`offsets` has the state and pages of each span."""
        self._spans, self._offsets = spans, offsets
        self._accepted = {span.slot: 0 for span in spans}

    def accept(self, slot: int) -> None:
        self._accepted[slot] += 1

    def commit_early(self) -> None:
        """Gives a GPU work while it waits for the host. `commit` repeats a launch that fails."""
        if not (self._spans and self._backend.traits.gpu):
            return
        self._passes.queue.scratch.used = 0
        with suppress(DeviceError):
            if self._graphs.get_commit(sum(len(span.ids) for span in self._spans)):
                self.commit()

    def commit(self) -> None:
        if not self._spans:
            return
        places = []
        for span, offsets in zip(self._spans, self._offsets, strict=True):
            kept = len(span.ids) - span.drafted + self._accepted[span.slot]
            places += span_places(*offsets, span.start, kept, len(span.ids))
        self._backend.send(self._passes.tables.commit_places.address, np.array(places, PLACE))
        self._passes.queue.scratch.used = 0
        if graph := self._graphs.get_commit(len(places)):
            graph.recording.run()
        else:
            self._passes.commit(len(places))
        self._spans, self._accepted = (), {}
