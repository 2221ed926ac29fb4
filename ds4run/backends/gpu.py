"""The GPU back end, over either vendor's driver."""

import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds4run.backends import host
from ds4run.backends.base import Backend, Grid, HostBlock, Replay, Traits, as_bytes, bytes_at
from ds4run.backends.cpu import CpuBackend
from ds4run.backends.driver import Direction, Driver, Handle
from ds4run.backends.instances import Instance
from ds4run.backends.tuning import tuning_for
from ds4run.errors import DeviceError
from ds4run.progress import Progress
from ds4run.sizes import format_bytes

# Every copy passes through pinned memory of our own. ROCm pins the source of a direct copy, and
# reclaiming the pages of a mapped file that it has pinned can hang the machine.
_STAGING_BYTES = 8 << 20

# One core fills it from a mapped file at 3 GB/s, which would be most of a resident start.
_LEAST_SHARED_WRITE = 2 << 20
# Before a read the threads are asleep. On 2 cores, waking them for 2.4 MB of logits was slower.
_LEAST_SHARED_READ = 4 << 20
_COPYING_THREADS = 8


class GpuBackend(Backend):
    def __init__(self, driver: Driver) -> None:
        gpu = driver.gpu
        self.card = f"{gpu.model}, {gpu.processor}"
        tuning = tuning_for(gpu.vendor, self.card)
        self.traits = Traits(
            gpu=True,
            matrix_cores=driver.matrix_cores,
            shares_host_memory=gpu.integrated,
            tuning=tuning,
            pins_files=driver.pins_files,
            forks_graphs=driver.forks_graphs,
            takes_tails=not driver.overlaps_launches,
        )
        self.name = gpu.name
        self.description = f"{gpu.model}, {gpu.architecture}, {format_bytes(gpu.memory)}"
        self.ticks_per_second = driver.ticks_per_second
        self._driver = driver
        self._functions: dict[Instance, Handle] = {}
        self._sizes: dict[int, int] = {}
        self._releases: dict[object, Callable[[], None]] = {driver: driver.close}
        self._streams: list[Handle] = []
        self._copier: CpuBackend | None = None
        self._forked = self._recording = False
        self._sent_bytes = 0  # of the second staging buffer, which `send` fills between waits
        try:
            self._renew_streams()
            self._fork_event = self._own(driver.create_event(), driver.destroy_event)
            self._join_event = self._own(driver.create_event(), driver.destroy_event)
            self._staging = [self.allocate_host(_STAGING_BYTES) for _ in range(2)]
        except BaseException:
            self.close()
            raise

    @property
    def stream_address(self) -> int:
        return int(self._main)

    def activate(self) -> None:
        self._driver.activate()

    def free_memory(self) -> int:
        return self._driver.free_memory()

    def _device_memory(self, nbytes: int) -> int:
        try:
            return self._driver.allocate(-(-max(nbytes, 1) // 16) * 16)  # loads take whole words
        except DeviceError as error:
            raise DeviceError(
                f"{self.name} refused {format_bytes(nbytes)} of memory. Close other programs that "
                f"use it, or lower --context or --expert-cache. ({error})"
            ) from error

    def allocate(self, nbytes: int) -> int:
        address = self._device_memory(nbytes)
        self._releases["device", address] = partial(self._driver.free, address)
        self._sizes[address] = nbytes
        self._count_allocation(nbytes)
        return address

    def free(self, address: int) -> None:
        self._count_allocation(-self._sizes.pop(address))
        self._release(("device", address))

    def allocate_host(self, nbytes: int) -> HostBlock:
        with self._pinning(nbytes):
            address, device_address = self._driver.allocate_host(nbytes)
        self._releases["host", address] = partial(self._driver.free_host, address)
        return HostBlock(bytes_at(address, nbytes), address, device_address)

    def allocate_filled(self, nbytes: int, fill: Callable[[int], None]) -> HostBlock:
        """A driver clears its own memory on one thread, and holds up all other calls meanwhile."""
        if not self._driver.registers_memory:
            block = self.allocate_host(nbytes)
            fill(block.address)
            return block
        with self._pinning(nbytes):
            data = host.huge_pages(nbytes)
        address = data.ctypes.data
        fill(address)
        with self._pinning(nbytes):
            self._driver.register(address, nbytes, read_only=False)
            # This keeps the memory until it has been unregistered.
            self._releases["map", address] = lambda: self._driver.unregister(data.ctypes.data)
            return HostBlock(data, address, self._driver.device_address(address))

    def pin_mapping(self, address: int, nbytes: int) -> int:
        try:
            self._driver.register(address, nbytes, read_only=True)
            self._releases["map", address] = partial(self._driver.unregister, address)
            return self._driver.device_address(address)
        except DeviceError as error:
            raise DeviceError(
                f"{self.name} cannot pin {format_bytes(nbytes)} of the model's file. "
                f"Use --no-pin-file. ({error})"
            ) from error

    def free_host(self, block: HostBlock) -> None:
        self._release(("host", block.address))

    def write(self, address: int, data: NDArray[Any]) -> None:
        if self._sent_bytes:
            self.synchronize()
        source = as_bytes(data)
        for index, start in enumerate(range(0, source.nbytes, _STAGING_BYTES)):
            piece = source[start : start + _STAGING_BYTES]
            staging = self._staging[index % 2]
            # While the other buffer is on its way.
            self._copy_on_host(staging.data[: piece.nbytes], piece, _LEAST_SHARED_WRITE)
            if index:
                self.synchronize()
            self.upload(address + start, staging.address, piece.nbytes)
        self.synchronize()

    def send(self, address: int, data: NDArray[Any]) -> None:
        start, end = self._sent_bytes, self._sent_bytes + data.nbytes
        if end > _STAGING_BYTES:
            self.write(address, data)
            return
        self._sent_bytes, staging = end, self._staging[1]
        staging.data[start:end] = as_bytes(data)
        self.upload(address, staging.address + start, data.nbytes)

    def read(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        result = np.empty(nbytes, np.uint8)
        staging = self._staging[0]
        for start in range(0, nbytes, _STAGING_BYTES):
            size = min(_STAGING_BYTES, nbytes - start)
            self._driver.copy(staging.address, address + start, size, Direction.TO_HOST, self._main)
            if not start:
                result[:: mmap.PAGESIZE] = 0  # faults, while the device is busy
            self._driver.synchronize(self._main)
            self._sent_bytes = 0
            self._copy_on_host(
                result[start : start + size], staging.data[:size], _LEAST_SHARED_READ
            )
        return result

    def copy(self, address: int, source: int, nbytes: int) -> None:
        self._driver.copy(address, source, nbytes, Direction.ON_DEVICE, self._current)

    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        self._driver.copy(address, host_address, nbytes, Direction.TO_DEVICE, self._current)

    def load_kernels(self, kernels: Iterable[Instance], progress: Progress) -> None:
        wanted = list(kernels)
        self._driver.compile(wanted, progress)
        for done, kernel in enumerate(wanted):
            progress("Loading kernels", done, len(wanted))
            self._function(kernel)
        progress("Loading kernels", len(wanted), len(wanted))

    def launch(self, kernel: Instance, grid: Grid, arguments: bytes) -> None:
        self._driver.launch(self._function(kernel), grid, kernel.threads, arguments, self._current)

    @contextmanager
    def aside(self) -> Iterator[None]:
        self._driver.record_event(self._fork_event, self._main)
        self._driver.wait_event(self._side, self._fork_event)
        self._forked = True
        self._current = self._side
        try:
            yield
        finally:
            self._current = self._main

    def join(self) -> None:
        if self._forked:
            self._driver.record_event(self._join_event, self._side)
            self._driver.wait_event(self._main, self._join_event)
            self._forked = False

    def begin_recording(self) -> None:
        if self.traits.takes_tails and not self.arrivals:
            self.arrivals = self._own(self._device_memory(4), self._driver.free)
            self.write(self.arrivals, np.zeros(1, np.uint32))
        self.synchronize()  # so that no work is lost if the streams have to be replaced
        self._driver.begin_capture(self._main)
        self._recording = True

    def end_recording(self) -> Replay:
        self.join()
        self._recording = False
        try:
            graph = self._own(self._driver.end_capture(self._main), self._driver.destroy_graph)
        except DeviceError:
            self._renew_streams()  # ROCm 6.3 leaves the streams of a failed capture unusable
            raise

        def run() -> None:
            self._driver.launch_graph(graph, self._main)

        return Replay(run, release=partial(self._release, id(graph)))

    def abandon_recording(self) -> None:
        if not self._recording:
            return
        with suppress(DeviceError):  # whatever broke the recording may have invalidated it
            self.join()
        self._forked = False
        with suppress(DeviceError):
            self.end_recording().release()

    def synchronize(self) -> None:
        self.join()
        self._driver.synchronize(self._main)
        self._sent_bytes = 0

    def close(self) -> None:
        if not self._releases:
            return
        steps = [self._driver.activate]
        steps += [partial(self._driver.synchronize, stream) for stream in self._streams]
        steps += reversed(self._releases.values())
        self._releases = {}
        for step in steps:
            with suppress(DeviceError):  # after a fault every call fails, and nothing can be done
                step()

    def _copy_on_host(self, to: NDArray[np.uint8], source: NDArray[np.uint8], least: int) -> None:
        """Threads share a copy of at least so many bytes."""
        if source.nbytes < least:
            to[:] = source
            return
        if not self._copier:
            self._copier = CpuBackend(min(host.core_count(), _COPYING_THREADS))
            self._releases[self._copier] = self._copier.close
        self._copier.copy(to.ctypes.data, source.ctypes.data, source.nbytes)

    @contextmanager
    def _pinning(self, nbytes: int) -> Iterator[None]:
        try:
            yield
        except (DeviceError, OSError) as error:
            raise DeviceError(
                f"{format_bytes(nbytes)} of host memory could not be pinned for {self.name}. "
                f"Free some RAM, or raise the limit on locked memory. ({error})"
            ) from error

    def _renew_streams(self) -> None:
        driver, old = self._driver, self._streams
        self._streams = [self._own(driver.create_stream(), driver.destroy_stream) for _ in range(2)]
        self._main, self._side = self._streams
        self._current = self._main
        for stream in old:
            with suppress(DeviceError):
                self._releases.pop(id(stream))()

    def _function(self, kernel: Instance) -> Handle:
        if kernel not in self._functions:
            self._functions[kernel] = self._driver.function(kernel)
        return self._functions[kernel]

    def _own(self, handle: Handle, destroy: Callable[[Handle], None]) -> Handle:
        self._releases[id(handle)] = partial(destroy, handle)
        return handle

    def _release(self, key: object) -> None:
        self.synchronize()
        self._releases.pop(key)()
