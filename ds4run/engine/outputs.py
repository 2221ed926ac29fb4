"""The end of a pass: the head on the rows that are wanted, and then their logits or tokens."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.base import Backend
from ds4run.engine.draws import Logits
from ds4run.engine.passes import HEAD_ROWS, Passes
from ds4run.engine.sampling import Chooser, KeptRow, sample_rows
from ds4run.engine.stage import Output, Span
from ds4run.launch.activations import FEW_TOKENS
from ds4run.launch.memory import Array


def collect_outputs(
    backend: Backend,
    passes: Passes,
    x: Array,
    spans: Sequence[Span],
    samplers: Sequence[Chooser | None],
    confirm: Callable[[], None],
    kept: dict[int, KeptRow],
) -> list[Output]:
    """`x` has the final state of each row. All of this is queued while the pass still runs.

    `confirm` raises if the pass turns out to be void, before any sampler has used it. A step
    with drafts puts the rows after its drafted tokens in `kept`, by their place among its outputs.
    The device is idle afterwards.
    """
    if len(spans) == 1 and spans[0].outputs > FEW_TOKENS:
        rows = len(spans[0].ids)
        return [_logits_in_pieces(backend, passes, x.rows(rows - spans[0].outputs, rows))]
    outputs: list[Output] = [None] * len(spans)
    if not any(span.outputs for span in spans):
        backend.synchronize()
        return outputs

    into = passes.tables.kept_logits if any(span.drafted for span in spans) else None
    logits = passes.head(_wanted_rows(backend, passes, x, spans), into)
    bounds = list(pairwise(accumulate((span.outputs for span in spans), initial=0)))
    wanted = [index for index, span in enumerate(spans) if span.outputs]
    sampled = {index: sampler for index in wanted if (sampler := samplers[index])}

    def row_at(row: int) -> Logits:
        return Logits(backend, passes.queue, logits.rows(row, row + 1))

    requests = [(sampler, row_at(bounds[index][0])) for index, sampler in sampled.items()]
    later: list[list[KeptRow]] = []
    for index in sampled if into else ():
        rows_after = range(bounds[index][0] + 1, bounds[index][1])
        later.append(list(map(KeptRow, spans[index].draft, map(row_at, rows_after))))
        kept.update(zip(rows_after, later[-1], strict=True))
    for index, choice in zip(sampled, sample_rows(requests, confirm, later), strict=True):
        outputs[index] = choice
    if plain := [index for index in wanted if index not in sampled]:
        first, last = bounds[plain[0]][0], bounds[plain[-1]][1]
        values = logits.rows(first, last).read(backend)  # at once, since each read waits
        for index in plain:
            start, stop = bounds[index]
            outputs[index] = values[start - first : stop - first]
    return outputs


def _wanted_rows(backend: Backend, passes: Passes, x: Array, spans: Sequence[Span]) -> Array:
    """Side by side, so that the head's weights are read once."""
    runs: list[tuple[int, int]] = []
    for span, end in zip(spans, accumulate(len(span.ids) for span in spans), strict=True):
        if span.outputs:
            joins = runs and runs[-1][1] == end - span.outputs
            runs.append((runs.pop()[0] if joins else end - span.outputs, end))
    if len(runs) == 1:
        return x.rows(*runs[0])
    rows = passes.queue.scratch.take((sum(span.outputs for span in spans), x.shape[1]))
    address = rows.address
    for source in (x.rows(*run) for run in runs):
        backend.copy(address, source.address, source.nbytes)
        address += source.nbytes
    return rows


def _logits_in_pieces(backend: Backend, passes: Passes, x: Array) -> NDArray[np.float32]:
    """The last row goes by itself, so that it has the bits that it gets as the only output."""
    logits = np.empty((len(x), passes.model.vocabulary), np.float32)
    for start, stop in pairwise([*range(0, len(x) - 1, HEAD_ROWS), len(x) - 1, len(x)]):
        with passes.queue.scratch.scope():
            logits[start:stop] = passes.head(x.rows(start, stop)).read(backend)
    return logits
