"""The device's part of sampling. Neighbouring rows with the same settings share its launches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.base import Backend
from ds4run.launch import logits as on_device
from ds4run.launch.memory import Array
from ds4run.launch.queue import Queue


@dataclass(frozen=True)
class Draw:
    """The device's part of a choice, as plain data."""

    penalties: NDArray[Any]  # of TOKEN_PENALTY
    sharpness: float
    cuts: on_device.Cuts
    chance: float

    def is_same(self, other: "Draw") -> bool:
        return (self.sharpness, self.cuts, self.chance) == (
            other.sharpness,
            other.cuts,
            other.chance,
        ) and self.penalties.tobytes() == other.penalties.tobytes()


class Row(Protocol):
    """One row of logits, wherever it is."""

    def read(self, penalties: NDArray[Any] | None = None) -> NDArray[np.float32]: ...

    def leaders(self) -> on_device.Leaders: ...


@dataclass(frozen=True)
class Logits:
    """A `Row` on a device of this process."""

    backend: Backend
    queue: Queue
    values: Array

    def read(self, penalties: NDArray[Any] | None = None) -> NDArray[np.float32]:
        with self.queue.scratch.scope():
            values = self.values if penalties is None else _penalized(self, [penalties])
            return values.read(self.backend).ravel()

    def leaders(self) -> on_device.Leaders:
        with self.queue.scratch.scope():
            summary = on_device.summarize(self.queue, self.values, 1.0)
            self.queue.mark("sampling")
            return on_device.read_leaders(self.backend, summary, 1.0)


def queue_draws(wanted: Sequence[tuple[Logits, Draw]], tokens: Array) -> None:
    """`tokens` gets one for each."""
    for start, stop in _runs(wanted):
        (first, settings), draws = wanted[start], [draw for _, draw in wanted[start:stop]]
        queue, out = first.queue, tokens.rows(start, stop)
        with queue.scratch.scope():
            rows = _penalized(first, [draw.penalties for draw in draws])
            chances = [draw.chance for draw in draws]
            on_device.draw(queue, rows, settings.sharpness, settings.cuts, chances, out)


def sampling_scratch(queue: Queue, logits: Array) -> None:
    """Takes as much scratch as choosing a token for each of these rows can."""
    scratch, rows = queue.scratch, min(len(logits), on_device.DRAW_ROWS)
    tokens, changed = scratch.take((len(logits),), np.int32), scratch.take((rows, logits.shape[1]))
    on_device.penalize(queue, changed, scratch.take(logits.shape[1:], on_device.TOKEN_PENALTY))
    on_device.draw(queue, changed, 1.0, on_device.BEST_ONLY, [0.0] * rows, tokens.rows(0, rows))


def _runs(wanted: Sequence[tuple[Logits, Draw]]) -> Iterator[tuple[int, int]]:
    """The start and stop of each stretch that one launch can take."""
    start = 0
    for stop in range(1, len(wanted) + 1):
        is_full = stop in (len(wanted), start + on_device.DRAW_ROWS)
        if is_full or not _follows(wanted[stop], wanted[stop - 1]):
            yield start, stop
            start = stop


def _follows(later: tuple[Logits, Draw], earlier: tuple[Logits, Draw]) -> bool:
    (row, draw), (last_row, last_draw) = later, earlier
    is_next = row.values.address == last_row.values.address + last_row.values.nbytes
    return is_next and (draw.sharpness, draw.cuts) == (last_draw.sharpness, last_draw.cuts)


def _penalized(first: Logits, tables: Sequence[NDArray[Any]]) -> Array:
    """A row for each table, from `first` on. They are a copy if any table changes one."""
    backend, queue = first.backend, first.queue
    rows = replace(first.values, shape=(len(tables), first.values.size))
    if not any(map(len, tables)):
        return rows
    changed = queue.scratch.take(rows.shape)
    backend.copy(changed.address, rows.address, rows.nbytes)
    for row, table in enumerate(tables):
        if len(table):
            with queue.scratch.scope():
                penalties = queue.scratch.take(table.shape, table.dtype)
                backend.send(penalties.address, table)
                on_device.penalize(queue, changed.rows(row, row + 1), penalties)
    return changed
