"""Where a forward pass sends its work: to a device, into a recording, or only to be measured."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ds4run.backends.base import Backend, Grid, Replay, Stream, Traits
from ds4run.backends.instances import Instance, instance
from ds4run.launch.memory import Arena
from ds4run.launch.profile import FETCH, Profile
from ds4run.launch.signatures import Argument, Launch
from ds4run.launch.tails import WithTails


class Rehearsal(Stream):
    """A stream that runs nothing. A pass through it sizes the scratch and lists the kernels."""

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.kernels: dict[Instance, None] = {}

    def launch(self, kernel: Instance, grid: Grid, arguments: bytes) -> None:
        self.kernels[kernel] = None

    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        pass

    def aside(self) -> AbstractContextManager[None]:
        return nullcontext()

    def join(self) -> None:
        pass


class Queue:
    def __init__(
        self, stream: Stream, scratch: Arena, precise: bool = False, profile: Profile | None = None
    ) -> None:
        self.stream = stream
        self.traits = stream.traits
        self.scratch = scratch
        self.precise = precise
        self.profile = profile
        self.is_recording = False

    @property
    def may_fork(self) -> bool:
        """Whether work may go to the second stream here. If not, it is to stay a chain."""
        return not self.is_recording or self.traits.forks_graphs

    def launch(self, kernel: Instance, grid: Grid, /, **arguments: Argument) -> None:
        """The CPU divides its own work, and ignores `grid`."""
        self.submit(Launch(kernel, grid, arguments))

    def submit(self, launch: Launch) -> None:
        if isinstance(self.stream, WithTails):
            self.stream.submit(launch)
        else:
            self.stream.launch(*launch.packed())

    @contextmanager
    def taking_from(self, arena: Arena) -> Iterator[None]:
        """Has it stand in for the scratch."""
        scratch, self.scratch = self.scratch, arena
        try:
            yield
        finally:
            self.scratch = scratch

    def mark(self, stage: str | None) -> None:
        """When profiling, gives `stage` the device's time since the previous mark."""
        if self.profile:
            total = self.profile.total(stage) if stage else None
            self.launch(instance("mark"), (1, 1), previous=self.profile.previous, total=total)
            if self.profile.trace:
                cell = self.profile.trace.cell(self.profile.phase, stage)
                self.launch(instance("mark"), (1, 1), previous=cell, total=None)

    def mark_fetch(self, ends: bool) -> None:
        """When profiling, times a fetch of experts, which runs beside the stages."""
        if self.profile:
            total = self.profile.total(FETCH) if ends else None
            self.launch(instance("mark"), (1, 1), previous=self.profile.fetch_start, total=total)

    def record(self, backend: Backend, work: Callable[[], object]) -> Replay:
        """Keeps what `work` queues, without running it."""
        collecting, self.is_recording = gc.isenabled(), True
        gc.disable()  # a collected engine would free memory, which breaks a graph's capture
        try:
            backend.begin_recording()
            with self._fusing(backend):
                work()
            return backend.end_recording()
        except BaseException:
            backend.abandon_recording()
            raise
        finally:
            self.is_recording = False
            if collecting:
                gc.enable()

    @contextmanager
    def _fusing(self, backend: Backend) -> Iterator[None]:
        """Only a recording can hold a launch back, since no result is read meanwhile."""
        if not backend.arrivals:
            yield
            return
        stream = self.stream
        self.stream = tails = WithTails(stream, backend.arrivals)
        try:
            yield
            tails.flush()
        finally:
            self.stream = stream
