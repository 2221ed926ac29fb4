"""Dense weights: decoding, products and norms."""

from dataclasses import dataclass

from ds4run.backends.formats import ExpertFormat, Format, is_float, matvec_shapes
from ds4run.backends.instances import instance
from ds4run.launch import tiles
from ds4run.launch.activations import (
    BLOCK_QUAD_COLUMNS,
    FEW_TOKENS,
    Activations,
    dot_layout,
    dot_tokens,
    tile_layout,
)
from ds4run.launch.memory import Array, ceil_div, round_up
from ds4run.launch.queue import Queue
from ds4run.tensor_types import GGML_QUANT_SIZES

BLOCK_THREADS = 256
RESIDENT_BLOCKS = 4 * 132  # that an H100 holds at once

_BUSY_LANES = 1 << 16  # two blocks for each of an H100's multiprocessors, and six for Strix Halo's

# What the blocks that an H100 holds at once may prefetch between them. Its L2 cache has two halves
# of 25 MB. V4 Flash's two output projections, of 36 MB each, are 5 us slower with it on an H200.
_PREFETCHED_BYTES = 20 << 20

# Tokens times weights, from which a step's tiles repay their three launches on an H200.
_STEP_TILE_PRODUCTS = 3 << 26


@dataclass(frozen=True)
class Matrix:
    """Weights as GGUF stores them: bytes [rows, bytes of a row]."""

    blocks: Array
    format: Format
    scale: float = 1.0  # of every weight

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


def _dense_lanes(queue: Queue, weights: Matrix) -> int:
    """Few rows, such as a router's, take wider teams, which would otherwise leave the card idle.
    So do long rows, or the last blocks of a launch would run alone for long.

    The team fixes the order of sums, so it must not depend on the number of tokens.
    """
    lanes = team_lanes(queue, weights.format, weights.columns)
    pieces, least = _pieces(weights.format, weights.columns), queue.traits.tuning.lane_pieces
    widest = min(BLOCK_THREADS, pieces // max(least // 2, 1))
    while 32 <= lanes <= widest // 2 and (
        weights.rows * lanes < _BUSY_LANES or pieces > 4 * least * lanes
    ):
        lanes *= 2
    return lanes


def may_prefetch(blocks: int, block_bytes: int) -> bool:
    """Whether a launch's blocks are to ask for their weights while the one before it runs."""
    return min(blocks, RESIDENT_BLOCKS) * block_bytes <= _PREFETCHED_BYTES


def zeros(queue: Queue, rows: int, columns: int, out: Array | None = None) -> Array:
    out = queue.scratch.take((rows, columns)) if out is None else out.expect(rows, columns)
    queue.launch(instance("clear"), (rows, 1), out=out, rows=rows, columns=columns)
    return out


def dequantize(
    queue: Queue, matrix: Matrix, scale: float = 1.0, chosen: Array | None = None
) -> Array:
    """All rows, or those that are `chosen` on the device."""
    rows = matrix.rows if chosen is None else len(chosen)
    out = queue.scratch.take((rows, matrix.columns))
    queue.launch(
        instance("dequantize", matrix.format),
        (rows, 1),
        blocks=matrix.blocks,
        chosen=chosen,
        out=out,
        rows=rows,
        columns=matrix.columns,
        scale=scale * matrix.scale,
    )
    return out


def rms_norm(queue: Queue, x: Array, gain: Array, epsilon: float, groups: int = 1) -> Activations:
    """Each of a row's `groups` runs of columns is normalised by itself."""
    out = Activations(queue.scratch.take(x.shape))
    quantized = None if out.columns // groups % 32 else out.room_to_quantize(queue)
    _norm(queue, x, gain, epsilon, out.values, groups=groups, quantized=quantized)
    return out


def add_norm(
    queue: Queue, out: Array, x: Array, gain: Array, epsilon: float, scale: float = 1.0
) -> None:
    """out = scale * (out + the norm of x)"""
    _norm(queue, x, gain, epsilon, out.expect(*x.shape), residual=out, scale=scale)


def _norm(
    queue: Queue,
    x: Array,
    gain: Array,
    epsilon: float,
    out: Array,
    *,
    groups: int = 1,
    quantized: Array | None = None,
    residual: Array | None = None,
    scale: float = 1.0,
) -> None:
    rows, columns = len(x), x.shape[1] // groups
    parts = ceil_div(columns, BLOCK_QUAD_COLUMNS) if rows <= dot_tokens(queue.traits) else 1
    queue.launch(
        instance("rms_norm"),
        (rows * groups, parts),
        x=x,
        gain=gain.expect(groups * columns),
        residual=residual,
        out=out,
        quantized=quantized,
        rows=rows,
        groups=groups,
        columns=columns,
        parts=parts,
        epsilon=epsilon,
        scale=scale,
    )


def linear(
    queue: Queue,
    x: Activations,
    weights: Matrix,
    scale: float = 1.0,
    out: Array | None = None,
    accumulate: bool = False,
    cuts: tuple[int, ...] = (),
) -> Array:
    """scale * x weights^T, stored in `out` or, with `accumulate`, added to it.

    A GPU can cut the result into parts, as kernels/common/parts.h describes.
    """
    tokens, rows, columns = x.rows, weights.rows, weights.columns
    x.values.expect(tokens, columns)
    out = queue.scratch.take((tokens, rows)) if out is None else out.expect(tokens, rows)

    if layout := tiled_layout(queue, x, weights):
        inputs, kind, scale = x.in_layout(queue, layout), weights.format, scale * weights.scale
        tiles.matmul(
            queue, kind, layout, weights.blocks, inputs, columns, scale, out, accumulate, cuts
        )
    else:
        matvec(queue, x, weights, out, scale, accumulate, cuts)
    return out


def tiled_layout(queue: Queue, x: Activations, weights: Matrix) -> str | None:
    """The layout in which tiles take `x`, unless dot products do."""
    layout = tile_layout(queue, weights.format) if _suits_tiles(queue, x.rows, weights) else None
    return layout and x.allowed(layout)


def _suits_tiles(queue: Queue, tokens: int, weights: Matrix) -> bool:
    values, most = weights.rows * weights.columns, dot_tokens(queue.traits)
    if tokens <= FEW_TOKENS or not queue.traits.gpu:
        return tokens > FEW_TOKENS
    if tokens <= most:
        # Steps choose as the largest does, or as one of half its size, and so fit in its scratch.
        return round_up(tokens, most // 2) * values >= _STEP_TILE_PRODUCTS
    return not is_float(weights.format) or tokens * values > queue.traits.tuning.float_dot_products


def matvec(
    queue: Queue,
    x: Activations,
    weights: Matrix,
    out: Array,
    scale: float = 1.0,
    accumulate: bool = False,
    cuts: tuple[int, ...] = (),
    team_shape: tuple[int, int] | None = None,
) -> None:
    """`linear` by dot products. `team_shape` is one of `matvec_shapes`, which agree to the bit."""
    layout, lanes = x.allowed(dot_layout(queue, weights.format)), _dense_lanes(queue, weights)
    shapes = matvec_shapes(weights.format, layout)
    shape = team_shape or _team_shape(shapes, x.rows, weights.rows * lanes)
    token_groups, block_rows = ceil_div(x.rows, shape[0]), BLOCK_THREADS // lanes * shape[1]
    blocks, row_bytes = ceil_div(weights.rows, block_rows), weights.blocks.shape[1]
    queue.launch(
        instance("matvec", weights.format, layout, *shape * queue.traits.gpu),
        (blocks * token_groups, 1),
        weights=weights.blocks,
        x=x.in_layout(queue, layout),
        residual=out if accumulate else None,
        out=out,
        tokens=x.rows,
        rows=weights.rows,
        columns=weights.columns,
        row_bytes=row_bytes if may_prefetch(blocks, block_rows * row_bytes) else 0,
        lanes=lanes,
        block_rows=block_rows,
        token_groups=token_groups,
        cuts=cuts,
        scale=scale * weights.scale,
        tail=None,
    )


def _team_shape(shapes: tuple[tuple[int, int], ...], tokens: int, lanes: int) -> tuple[int, int]:
    """A team takes all the tokens that it can, unless the card then has room for more teams.

    `lanes` is what the matrix takes with one token and one row for each team.
    """
    for at_once, rows in shapes:
        if at_once >= tokens or ceil_div(tokens, at_once) * lanes // rows <= _BUSY_LANES:
            return at_once, rows
    return shapes[-1]
