"""Products for many tokens: tiles on a GPU's matrix cores, and panels on the CPU."""

from ds4run.backends.instances import Instance
from ds4run.launch.memory import Array, ceil_div
from ds4run.launch.queue import Queue

TILE_SIZE = 128  # the rows and the tokens of a GPU block in kernels/gpu/matmul.hip


def matmul(
    queue: Queue,
    kernel: Instance,
    weights: Array,
    x: Array,
    columns: int,
    scale: float,
    out: Array,
    accumulate: bool,
) -> None:
    """The tiled half of `dense.linear`. `x` is in the kernel's layout."""
    tokens, rows = out.shape
    queue.launch(
        kernel,
        (ceil_div(rows, TILE_SIZE), ceil_div(tokens, TILE_SIZE)),
        weights=weights,
        x=x,
        residual=out if accumulate else None,
        out=out,
        tokens=tokens,
        rows=rows,
        columns=columns,
        scale=scale,
    )
