"""Arrays in a device's memory, laid out before that memory is taken."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ds4run.backends.base import Backend, bytes_at

ALIGNMENT = 256


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


@dataclass
class Scope:
    is_open: bool = True


class Arena:
    """One allocation. Arrays are placed in it first, which measures it, and get addresses later."""

    def __init__(self, address: int = 0, size: int = 0) -> None:
        self.address = address
        self.size = size
        self.used = 0
        self.innermost = Scope()

    def take(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> "Array":
        array = Array(self, self.used, shape, np.dtype(dtype))
        end = self.used + round_up(array.nbytes, ALIGNMENT)
        if self.address and end > self.size:
            raise RuntimeError(f"{end} bytes were asked of an arena planned for {self.size}")
        self.used = end
        self.size = max(self.size, end)
        return array

    def has_spare(self, *sizes: int) -> bool:
        """Whether arrays of these bytes fit in what was planned. Never while it is measured."""
        needed = sum(round_up(nbytes, ALIGNMENT) for nbytes in sizes)
        return bool(self.address) and self.used + needed <= self.size

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Arrays taken inside give their room back at the end."""
        used, outer, self.innermost = self.used, self.innermost, Scope()
        try:
            yield
        finally:
            self.innermost.is_open = False
            self.used, self.innermost = used, outer

    def allocate(self, backend: Backend) -> None:
        self.address = backend.allocate(self.size)

    def free(self, backend: Backend) -> None:
        address, self.address = self.address, 0
        if address:
            backend.free(address)


@dataclass(frozen=True, slots=True)
class Array:
    """A contiguous array in an arena."""

    arena: Arena
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def at(address: int, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> "Array":
        """A view of memory that something else owns."""
        return Array(Arena(address), 0, shape, np.dtype(dtype))

    @property
    def address(self) -> int:
        return self.arena.address + self.offset

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def rows(self, start: int, stop: int) -> "Array":
        if not 0 <= start <= stop <= len(self):
            raise IndexError(f"rows {start} to {stop} of {len(self)}")
        row_bytes = prod(self.shape[1:]) * self.dtype.itemsize
        shape = (stop - start, *self.shape[1:])
        return Array(self.arena, self.offset + start * row_bytes, shape, self.dtype)

    def view(
        self, shape: tuple[int, ...], dtype: DTypeLike | None = None, start: int = 0
    ) -> "Array":
        """The bytes from `start` on, with another shape and perhaps another type."""
        viewed = Array(self.arena, self.offset + start, shape, np.dtype(dtype or self.dtype))
        if start + viewed.nbytes > self.nbytes:
            raise ValueError(f"{shape} at byte {start} does not fit in {self.shape}")
        return viewed

    def expect(self, *shape: int) -> "Array":
        if self.shape != shape:
            raise ValueError(f"an array has shape {self.shape}; the operation needs {shape}")
        return self

    def write(self, backend: Backend, values: NDArray[Any]) -> None:
        self.expect(*values.shape)
        backend.write(self.address, values.astype(self.dtype, copy=False))

    def read(self, backend: Backend) -> NDArray[Any]:
        return backend.read(self.address, self.nbytes).view(self.dtype).reshape(self.shape)

    def host_view(self) -> NDArray[Any]:
        """The same memory as a numpy array. Only for arrays of the CPU back end."""
        return bytes_at(self.address, self.nbytes).view(self.dtype).reshape(self.shape)
