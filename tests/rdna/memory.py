"""The GPU's address space.

Device addresses lie where this process has nothing mapped, so the host cannot use one by mistake,
nor a kernel a host address. Only pinned memory has one address for both, as in AMD's HIP. None is
given out twice, so a use after free always faults.
"""

import ctypes
import mmap
import os
from bisect import bisect_right
from dataclasses import dataclass
from functools import cache
from typing import BinaryIO

import numpy as np

FIRST_ADDRESS = 0x2000_0000_0000
GUARD = 16 << 20  # at least this much lies between two allocations
POISON = b"\xff"  # NaN in every float format, at any alignment
POISON_SIZE = 32 << 20
MAP_FIXED, MAP_NORESERVE = 0x10, 0x4000
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def memory_file(name: str, contents: bytes) -> BinaryIO:
    file = os.fdopen(os.memfd_create(name), "r+b")
    file.write(contents)
    file.flush()
    return file


@cache
def poison_file() -> BinaryIO:
    return memory_file("poison", POISON * POISON_SIZE)


def map_pages(address: int | None, size: int, protection: int, flags: int, file: int) -> int:
    mapped = libc.mmap(address, size, protection, mmap.MAP_PRIVATE | MAP_NORESERVE | flags, file, 0)
    if mapped == -1:
        raise MemoryError(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return mapped


def poison(address: int, size: int) -> None:
    """Maps poison copy-on-write, so that only the pages that are written take memory."""
    for offset in range(0, size, POISON_SIZE):
        piece = min(POISON_SIZE, size - offset)
        map_pages(address + offset, piece, READ_WRITE, MAP_FIXED, poison_file().fileno())


def map_copy(file: BinaryIO, size: int) -> int:
    return map_pages(None, size, READ_WRITE, 0, file.fileno())


def map_poisoned(size: int) -> int:
    address = map_pages(None, size, 0, mmap.MAP_ANONYMOUS, -1)
    poison(address, size)
    return address


@dataclass(eq=False)
class Allocation:
    kind: str  # "device", "pinned", "registered", "module" or "arguments"
    address: int  # as kernels see it
    size: int
    host: int  # where its bytes are in this process
    writable: bool = True
    flags: int = 0
    device: int = 0
    live: bool = True

    def __str__(self) -> str:
        state = "" if self.live else "freed "
        return f"the {state}{self.kind} allocation of {self.size} bytes at {self.address:#x}"

    def array(self) -> np.ndarray:
        """Its bytes, in place."""
        return np.frombuffer((ctypes.c_char * self.size).from_address(self.host), np.uint8)


class AddressSpace:
    next_address = FIRST_ADDRESS  # shared by all instances

    def __init__(self):
        self.first_address = AddressSpace.next_address
        self.history: list[Allocation] = []  # in order of address, the freed ones included
        self.live: dict[int, Allocation] = {}
        self._regions = None

    def allocate(self, kind: str, size: int, host: int | None = None, **details) -> Allocation:
        """New poisoned memory, or a device address for the memory at `host`."""
        if kind == "pinned":
            poison(host := AddressSpace.next_address, size)
        elif host is None:
            host = map_poisoned(size)
        address = AddressSpace.next_address + host % mmap.PAGESIZE
        AddressSpace.next_address += (size // GUARD + 2) * GUARD
        allocation = Allocation(kind, address, size, host, **details)
        self.history.append(allocation)
        self.live[address] = allocation
        self._regions = None
        return allocation

    def free(self, allocation: Allocation) -> None:
        allocation.live = False
        del self.live[allocation.address]
        self._regions = None
        if allocation.kind == "pinned":
            poison(allocation.host, allocation.size)  # a stale view reads NaN and does not crash
        elif allocation.kind != "registered":
            libc.munmap(allocation.host, allocation.size)

    def regions(self) -> np.ndarray:
        """The live allocations, as an array of the executor's Region."""
        if self._regions is None:
            rows = [(a.address, a.size, a.host, a.writable) for a in self.live.values()]
            self._regions = np.array(rows, np.uint64)
        return self._regions

    def nearest(self, address: int) -> Allocation | None:
        """The allocation, live or freed, that a device address is in or next to."""
        index = bisect_right(self.history, address + GUARD // 2, key=lambda a: a.address) - 1
        if index < 0 or address >= self.history[index].address + self.history[index].size + GUARD:
            return None
        return self.history[index]

    def on_host(self, address: int) -> Allocation | None:
        """The pinned or registered allocation that a host address is in."""
        for allocation in reversed(self.history):
            visible = allocation.kind == "pinned" or (
                allocation.kind == "registered" and allocation.live
            )
            if visible and 0 <= address - allocation.host < allocation.size:
                return allocation
        return None

    def describe(self, address: int) -> str:
        if allocation := self.nearest(address):
            return f"offset {address - allocation.address} of {allocation}"
        if allocation := self.on_host(address):
            return f"a host address in {allocation}; kernels need hipHostGetDevicePointer's"
        return "not near any allocation"
