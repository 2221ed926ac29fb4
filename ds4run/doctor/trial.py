"""A check, and the place where one side of it runs."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ds4run.backends.base import Backend, HostBlock
from ds4run.backends.formats import Format
from ds4run.errors import DeviceError
from ds4run.launch.activations import FEW_TOKENS, Activations
from ds4run.launch.dense import Matrix
from ds4run.launch.memory import Arena, Array, ceil_div
from ds4run.launch.places import PAGE_TOKENS, Places, span_places
from ds4run.launch.queue import Queue
from ds4run.launch.routing import HOT_ROWS
from ds4run.launch.signatures import PLACE
from ds4run.synthetic.blocks import random_blocks

Arrays = list[NDArray[Any]]
Work = Callable[["Trial"], Arrays]

FLOAT_ERROR = 2e-5  # sums of a few thousand float32 products, on both sides
HALF_ERROR = 2e-3  # two operands rounded to halves
Q8_ERROR = 1.2e-2  # 32 normal values in 8 bits are off by 0.55%; the worst row is allowed more


class Mode(StrEnum):
    """The kernels that a check selects. `--precise` uses only the first."""

    PRECISE = "precise"
    DOT = "dot"
    MATRIX = "matrix cores"


@dataclass(frozen=True)
class Check:
    family: str
    case: str
    work: Work
    limit: float  # on the worst row's relative error; integers must be equal
    mode: Mode = Mode.PRECISE
    oracle: Work | None = None  # gives what is expected, in place of `work` on the reference


class Trial(Arena):
    """Each trial draws the same random inputs. Its arrays start as NaN, to show a missing write."""

    def __init__(self, backend: Backend, mode: Mode) -> None:
        super().__init__()
        self.backend = backend
        self.rng = np.random.default_rng(0)
        self.queue = Queue(backend, self, precise=mode is Mode.PRECISE)
        tuning = replace(backend.traits.tuning, hot_rows=HOT_ROWS)  # so that both sides sort alike
        self.queue.traits = replace(backend.traits, matrix_cores=mode is Mode.MATRIX, tuning=tuning)
        self._cleanup = ExitStack()

    def take(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        poison = np.full(prod(shape) * np.dtype(dtype).itemsize, 0xFF, np.uint8)
        return self.put(poison.view(dtype).reshape(shape))

    def has_spare(self, *sizes: int) -> bool:
        return True

    def put(self, values: NDArray[Any]) -> Array:
        array = Array.at(self.reserve(values.nbytes), values.shape, values.dtype)
        array.write(self.backend, values)
        return array

    def reserve(self, nbytes: int) -> int:
        address = self.backend.allocate(nbytes)
        self._cleanup.callback(self.backend.free, address)
        return address

    def pin(self, nbytes: int) -> HostBlock:
        block = self.backend.allocate_host(nbytes)
        self._cleanup.callback(self.backend.free_host, block)
        return block

    def read(self, *arrays: Array) -> Arrays:
        return [array.read(self.backend) for array in arrays]

    def normal(self, *shape: int) -> NDArray[np.float32]:
        return self.rng.standard_normal(shape, np.float32)

    def activations(self, rows: int, columns: int) -> Activations:
        """They quantize to 8 bits without loss, which leaves no slack for a wrong weight."""
        codes = self.rng.integers(-126, 127, (rows, columns))
        codes[:, ::16] = 127 * self.rng.choice((-1, 1), (rows, columns // 16))
        scales = 2.0 ** self.rng.integers(-7, -5, (rows, columns // 32))
        return Activations(self.put((codes * scales.repeat(32, axis=1)).astype(np.float32)))

    def blocks(self, weights: Format, rows: int, columns: int) -> NDArray[np.uint8]:
        return random_blocks(weights, (rows, columns), columns**-0.5, self.rng)

    def matrix(self, weights: Format, rows: int, columns: int) -> Matrix:
        return Matrix(self.put(self.blocks(weights, rows, columns)), weights)

    def places(self, first: int, tokens: int, page_bytes: int = 0) -> Places:
        """Of one span, whose pages lie end to end."""
        context = first + tokens
        pages = np.arange(ceil_div(context, PAGE_TOKENS), dtype=np.int64) * page_bytes
        rows = np.array(span_places(0, 0, first, tokens, tokens), PLACE)
        return Places(self.put(rows), self.put(pages), context, is_prompt=tokens > FEW_TOKENS)

    def close(self) -> None:
        with suppress(DeviceError):  # after a fault, the memory goes with the back end
            self._cleanup.close()
