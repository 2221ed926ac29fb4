"""Dense weights: decoding, products and norms."""

from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES

from ds4run.backends.formats import MATVEC_TOKENS, ExpertFormat, Format, is_float
from ds4run.backends.instances import instance
from ds4run.launch import tiles
from ds4run.launch.activations import (
    BLOCK_QUAD_COLUMNS,
    FEW_TOKENS,
    Activations,
    dot_layout,
    tile_layout,
)
from ds4run.launch.memory import Array, ceil_div
from ds4run.launch.queue import Queue

BLOCK_THREADS = 256

_BUSY_LANES = 1 << 16  # two blocks for each of an H100's multiprocessors, and six for Strix Halo's


@dataclass(frozen=True)
class Matrix:
    """Weights as GGUF stores them: bytes [rows, bytes of a row]."""

    blocks: Array
    format: Format

    @property
    def rows(self) -> int:
        return len(self.blocks)

    @property
    def columns(self) -> int:
        values, nbytes = GGML_QUANT_SIZES[self.format]
        return self.blocks.shape[1] // nbytes * values


def team_lanes(queue: Queue, weights: ExpertFormat, columns: int) -> int:
    """The lanes that share a row: as many as leaves each a few pieces to load together."""
    least = queue.traits.tuning.lane_pieces
    return next((lanes for lanes in (32, 16) if _pieces(weights, columns) >= least * lanes), 8)


def _pieces(weights: ExpertFormat, columns: int) -> int:
    return columns // (8 if is_float(weights) else 32)


def _dense_lanes(queue: Queue, weights: Matrix, token_groups: int) -> int:
    """Few rows, such as a router's, take wider teams, which would otherwise leave the card idle."""
    lanes = team_lanes(queue, weights.format, weights.columns)
    least_pieces = max(queue.traits.tuning.lane_pieces // 2, 1)
    widest = min(BLOCK_THREADS, _pieces(weights.format, weights.columns) // least_pieces)
    while 32 <= lanes <= widest // 2 and token_groups * weights.rows * lanes < _BUSY_LANES:
        lanes *= 2
    return lanes


def zeros(queue: Queue, rows: int, columns: int, out: Array | None = None) -> Array:
    out = queue.scratch.take((rows, columns)) if out is None else out.expect(rows, columns)
    queue.launch(instance("clear"), (rows, 1), out=out, rows=rows, columns=columns)
    return out


def dequantize(queue: Queue, matrix: Matrix, scale: float = 1.0) -> Array:
    out = queue.scratch.take((matrix.rows, matrix.columns))
    queue.launch(
        instance("dequantize", matrix.format),
        (matrix.rows, 1),
        blocks=matrix.blocks,
        out=out,
        rows=matrix.rows,
        columns=matrix.columns,
        scale=scale,
    )
    return out


def rms_norm(queue: Queue, x: Array, gain: Array, epsilon: float) -> Activations:
    out = Activations(queue.scratch.take(x.shape))
    parts = 1 if out.rows > FEW_TOKENS else ceil_div(out.columns, BLOCK_QUAD_COLUMNS)
    queue.launch(
        instance("rms_norm"),
        (out.rows, parts),
        x=x,
        gain=gain.expect(out.columns),
        out=out.values,
        quantized=out.room_to_quantize(queue),
        rows=out.rows,
        columns=out.columns,
        parts=parts,
        epsilon=epsilon,
    )
    return out


def linear(
    queue: Queue,
    x: Activations,
    weights: Matrix,
    scale: float = 1.0,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """scale * x weights^T, stored in `out` or, with `accumulate`, added to it."""
    tokens, rows, columns = x.rows, weights.rows, weights.columns
    x.values.expect(tokens, columns)
    out = queue.scratch.take((tokens, rows)) if out is None else out.expect(tokens, rows)

    if layout := tile_layout(queue, weights.format) if tokens > FEW_TOKENS else None:
        layout = x.allowed(layout)
        kernel = instance("matmul", weights.format, layout)
        inputs = x.in_layout(queue, layout)
        tiles.matmul(queue, kernel, weights.blocks, inputs, columns, scale, out, accumulate)
        return out

    layout = x.allowed(dot_layout(queue, weights.format))
    at_once = MATVEC_TOKENS[0] if tokens == 1 else MATVEC_TOKENS[-1]
    lanes = _dense_lanes(queue, weights, ceil_div(tokens, at_once))
    kernel = instance("matvec", weights.format, layout, *[at_once] * queue.traits.gpu)
    grid = (ceil_div(rows * lanes, BLOCK_THREADS), ceil_div(tokens, at_once))
    queue.launch(
        kernel,
        grid,
        weights=weights.blocks,
        x=x.in_layout(queue, layout),
        residual=out if accumulate else None,
        out=out,
        tokens=tokens,
        rows=rows,
        columns=columns,
        row_bytes=weights.blocks.shape[1],
        lanes=lanes,
        scale=scale,
    )
    return out
