"""What runs on a stage's machine."""

import pickle
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from ds4run.backends.base import Backend
from ds4run.backends.choice import open_suitable
from ds4run.engine.draws import Draw, Logits
from ds4run.engine.sampling import Choice, Chooser
from ds4run.engine.stage import Cancelled, Hidden, Span
from ds4run.engine.stages.station import Order, Station
from ds4run.engine.state.fingerprint import fingerprint
from ds4run.errors import DeviceError, ModelError
from ds4run.modelfile import ModelFile

ASIDE = "aside"  # the concurrency group of the calls that do not wait for a pass

OpenFiles = Callable[[ExitStack], tuple[ModelFile, ModelFile | None]]
"""Opens a machine's own copies of a model and of its draft file."""


@dataclass(frozen=True)
class Failure:
    """An error as a result. Raised, it would keep the next stage from getting its chores."""

    error: Exception


@dataclass(frozen=True)
class Pass:
    serial: int
    chores: Sequence[Order[object]]
    spans: Sequence[Span]
    draws: Sequence[Draw | None] | None  # for the last stage alone


def packed(message: object) -> bytes:
    """Ray takes bytes as they are. On an EPYC core it takes 0.4 ms longer over a dict of arrays."""
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


@dataclass(frozen=True)
class Original:
    """The engine's files, of which every machine must have copies."""

    fingerprints: tuple[str | None, ...]

    @staticmethod
    def of(*files: ModelFile | None) -> "Original":
        found = (fingerprint(file) if file else None for file in files)
        return Original(tuple(found))


class RemoteStation(Station):
    """A reply's sampler stays with the engine, and seldom needs more than the device's token.

    For those times, the latest row of each slot's logits is kept here.
    """

    def __init__(self, file: ModelFile, draft_file: ModelFile | None, backend: Backend) -> None:
        super().__init__(file, draft_file, backend)
        self._rows: dict[int, NDArray[np.float32]] = {}

    def chooser(self, slot: int, draw: Draw) -> Chooser:
        return _Drawing(draw, partial(self._rows.__setitem__, slot))

    def logits(self, slot: int) -> Logits:
        return self.stage.upload_logits(self._rows[slot])


@dataclass(frozen=True)
class _Drawing:
    draw: Draw
    keep: Callable[[NDArray[np.float32]], None]

    def begin(self) -> Draw:
        return self.draw

    def foresee(self, drafted: Sequence[int]) -> list[Draw]:
        return []

    def choose(self, logits: Logits, token: int) -> Choice:
        self.keep(logits.read())
        return Choice(token)

    def accept(self, token: int) -> None:
        pass


class StageActor:
    def __init__(self) -> None:
        self._files = ExitStack()
        self._cancelled: set[int] = set()
        self._station: RemoteStation

    def machine(self) -> str:
        """It is also how the engine asks whether this actor is still there."""
        return f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"

    def cancel(self, serial: int) -> None:
        self._cancelled.add(serial)

    def open(
        self, device: str, needs_gpu: bool, open_files: OpenFiles, original: Original
    ) -> Failure | None:
        try:
            files = open_files(self._files)
            _require_copies(files, original)
            self._station = RemoteStation(*files, _open_device(device, needs_gpu))
        except Exception as error:
            return Failure(error)
        return None

    def carry_out(self, chores: Sequence[Order[object]], order: Order[Any]) -> Any:
        try:
            return self._station.carry_out(chores, order)
        except Exception as error:
            return Failure(error)

    def run(self, packed_pass: bytes, packed_hidden: bytes | None = None) -> bytes:
        """Takes a `Pass` and the result of the stage before, both `packed`, as its own is."""
        own: Pass = pickle.loads(packed_pass)
        hidden: Hidden | Failure | None = pickle.loads(packed_hidden) if packed_hidden else None
        self._cancelled.difference_update([n for n in list(self._cancelled) if n < own.serial])
        return packed(self.carry_out(own.chores, lambda _: self._run(own, hidden)))

    def _run(self, own: Pass, hidden: Hidden | Failure | None) -> object:
        def poll() -> None:
            if own.serial in self._cancelled:
                raise Cancelled

        station = self._station
        if isinstance(hidden, Failure):
            return hidden
        if own.draws is None:
            return station.hand_on(own.spans, poll, hidden)
        pairs = zip(own.spans, own.draws, strict=True)
        choosers = [station.chooser(span.slot, draw) if draw else None for span, draw in pairs]
        return station.conclude(own.spans, poll, hidden, choosers)


def _require_copies(files: Sequence[ModelFile | None], original: Original) -> None:
    found = Original.of(*files).fingerprints
    for file, ours, theirs in zip(files, found, original.fingerprints, strict=True):
        if ours != theirs:
            raise ModelError(
                f"Its {file.path if file else 'draft file'} differs from the engine's. "
                "Copy that file to it again."
            )


def _open_device(device: str, needs_gpu: bool) -> Backend:
    """Ray shows an actor only the card that it has given it."""
    backend, _, passed_over = open_suitable(device, 1, lambda backend: None)
    if needs_gpu and not backend.traits.gpu:
        backend.close()
        reasons = " ".join(passed_over) or "Run `ds4run doctor` there."
        raise DeviceError(f"Ray counts a GPU on it that ds4run cannot use. {reasons}")
    return backend
