"""Makes a lone token's norms and routers the tails of the products before them.

See TailArgs in kernels/signatures/products.h. A tail has the bits of the launch that it replaces.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import numpy as np

from ds4run.backends.base import Grid, Stream
from ds4run.backends.formats import FORMATS, Format, dot_layouts, down_rows, is_float
from ds4run.backends.instances import Instance, instance
from ds4run.launch.memory import Array
from ds4run.launch.signatures import Argument, Launch

_MOST_BLOCKS = 1024  # each of which counts itself in
_MOST_COLUMNS = 4096  # of a norm. A wider one is quicker on several blocks


def _heads(weights: Format) -> tuple[Instance, Instance]:
    layout = dot_layouts(weights)[0]
    down = instance("expert_down", weights, layout, down_rows(weights, layout, is_lone=True))
    return instance("matvec", weights, layout, 1, 1), down


# The kernels that can have a tail, and whether that may be a router.
_HEADS = {kernel: is_float(weights) for weights in FORMATS for kernel in _heads(weights)}


class WithTails(Stream):
    """Holds a product back until it knows what follows."""

    def __init__(self, stream: Stream, arrivals: int) -> None:
        self.traits = stream.traits
        self._stream = stream
        self._arrivals: Array | None = Array.at(arrivals, (1,), np.uint32)
        self._held: Launch | None = None

    def submit(self, launch: Launch) -> None:
        if self._held and (tail := self._as_tail(self._held, launch)):
            self._held = self._held._replace(arguments={**self._held.arguments, "tail": tail})
            self.flush()
        elif launch.kernel in _HEADS and prod(launch.grid) <= _MOST_BLOCKS:
            self.flush()
            self._held = launch
        else:
            self.launch(*launch.packed())

    def flush(self) -> None:
        held, self._held = self._held, None
        if held:
            self._stream.launch(*held.packed())

    def launch(self, kernel: Instance, grid: Grid, arguments: bytes) -> None:
        self.flush()
        self._stream.launch(kernel, grid, arguments)

    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        self.flush()
        self._stream.upload(address, host_address, nbytes)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """One count serves one stream, so nothing there has a tail."""
        self.flush()
        with self._stream.aside():
            arrivals, self._arrivals = self._arrivals, None
            try:
                yield
                self.flush()
            finally:
                self._arrivals = arrivals

    def join(self) -> None:
        self.flush()
        self._stream.join()

    def _as_tail(self, head: Launch, launch: Launch) -> dict[str, Argument] | None:
        template, arguments = launch.kernel.template, launch.arguments
        if launch.grid[0] > 1 or not self._arrivals:
            return None
        tail: dict[str, Argument] = {"arrivals": self._arrivals, "blocks": prod(head.grid)}
        if template == "route" and _HEADS[head.kernel]:
            return tail | {"norm": None, "route": arguments}
        columns = arguments.get("columns")
        if template == "rms_norm" and isinstance(columns, int) and columns <= _MOST_COLUMNS:
            return tail | {"norm": {**arguments, "parts": 1}, "route": None}
        return None
