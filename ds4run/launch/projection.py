"""One matrix of each pair's expert times that pair's input, by whichever kernel suits."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass

from ds4run.backends.formats import ExpertFormat, row_bytes
from ds4run.backends.instances import instance
from ds4run.launch import tiles
from ds4run.launch.activations import Activations, dot_layout, tile_layout
from ds4run.launch.dense import BLOCK_THREADS, RESIDENT_BLOCKS, may_prefetch, team_lanes
from ds4run.launch.memory import Array, ceil_div
from ds4run.launch.queue import Queue
from ds4run.launch.routing import SortedPairs
from ds4run.launch.signatures import Argument, Field, constant

_RESIDENT_LANES = RESIDENT_BLOCKS * BLOCK_THREADS

# A longer list of pairs, whose length may be known only on the device, is looped over.
_LEADERS_AT_ONCE = 256

# A launch of `grouped_matvec` has up to three times the blocks that an H100 holds at once. With
# one or two times, V4 Flash's step of 16 tokens is 10% or 3% slower on an H200.
_GROUPED_BLOCKS = 3 * 132  # for each that fits on a multiprocessor

_RUN = 16  # values that are quantized together, and so must be the results of one block

Copies = Mapping[str, Field]
"""The arguments of `gather`, for a GPU launch that copies experts while it computes with others."""


def expert_lanes(queue: Queue, weights: ExpertFormat, token_rows: int, columns: int) -> int:
    """Teams narrow when one token's rows, of all its experts, cannot be in flight together."""
    lanes = team_lanes(queue, weights, columns)
    return max(lanes // 2, 8) if token_rows * lanes > _RESIDENT_LANES else lanes


def takes_pairs_alone(queue: Queue, ids: Array, weights: int) -> bool:
    """Whether a step forms no groups, where it reads so many weights for each pair."""
    (tokens, top_k), tuning = ids.shape, queue.traits.tuning
    return tokens <= tuning.lone_tokens and (tokens - 1) * top_k * weights <= tuning.lone_products


@dataclass(frozen=True)
class _Product:
    """What every kernel of a projection is given."""

    weights: ExpertFormat
    matrices: int
    x: Activations
    pairs: int
    rows: int
    quantized: Array | None
    arguments: Mapping[str, Argument]


@dataclass(frozen=True)
class Projection:
    """Multiplies each pair's input by a matrix of its expert. Inputs are by token or by pair."""

    queue: Queue
    table: Array
    ids: Array
    order: SortedPairs | None
    clamp: float
    hot: bool  # whether to launch the kernel for the hotlist
    cold: bool  # and the one for the other pairs, which are all of them without `order`
    fixed: bool = False  # whether every row of `ids` counts up from zero, in a constant table
    gelu: bool = False  # in place of SiLU

    def gate_up(
        self,
        gate: ExpertFormat,
        up: ExpertFormat,
        x: Activations,
        mid: Array,
        copies: Copies | None = None,
        quantized: Array | None = None,
    ) -> None:
        """Fused only within one format: every pair of formats would take minutes to compile."""
        if gate == up:
            self.project(gate, "GATE", x, mid, matrices=2, copies=copies, quantized=quantized)
        else:
            self.project(gate, "GATE", x, mid, copies=copies)
            self.project(up, "UP", x, mid, gate=mid, quantized=quantized)

    def project(
        self,
        weights: ExpertFormat,
        matrix: str,
        x: Activations,
        out: Array,
        matrices: int = 1,
        gate: Array | None = None,
        copies: Copies | None = None,
        quantized: Array | None = None,
    ) -> None:
        """`quantized` gets the result as Q8Row too, in rows of one pair or several."""
        queue, order, (pairs, rows) = self.queue, self.order, out.shape
        if quantized and (order or not queue.traits.gpu):
            raise ValueError("only a GPU's products of unsorted pairs can quantize their results")
        if copies and not (self.cold and queue.traits.gpu):
            raise ValueError("only a GPU's dot products can carry copies")
        arguments: dict[str, Argument] = {
            "table": self.table,
            "gate": gate,
            "out": out,
            "pairs_per_input": pairs // x.rows,
            "matrix": constant(matrix),
            "rows": rows,
            "columns": x.columns,
            "clamp": self.clamp,
            "gelu": self.gelu,
        }
        product = _Product(weights, matrices, x, pairs, rows, quantized, arguments)
        if self.hot and order and (layout := tile_layout(queue, weights)):
            self._by_tiles(product, order, x.allowed(layout))
        if not self.cold or (order and order.all_hot and not copies):
            return
        if self._takes_groups(product):
            with queue.scratch.scope() if order and self.hot else nullcontext():
                self._by_groups(product, copies)
        else:
            self._pair_by_pair(product, copies)

    def _takes_groups(self, product: _Product) -> bool:
        queue, columns = self.queue, product.x.columns
        weights = product.matrices * product.rows * columns
        if not queue.traits.gpu:
            return False
        if self.order or not takes_pairs_alone(queue, self.ids, weights):
            return True
        # Where all tokens share every matrix, reading it for each pays only in idle lanes.
        lanes = product.pairs * product.rows * team_lanes(queue, product.weights, columns)
        return self.fixed and len(self.ids) > 1 and lanes > _RESIDENT_LANES

    def _by_tiles(self, product: _Product, order: SortedPairs, layout: str) -> None:
        width = tiles.tile_width(self.queue, product.weights, order.tile_rows)
        self.queue.launch(
            instance("expert_matmul", product.weights, layout, product.matrices, *width),
            (ceil_div(product.rows, tiles.TILE_SIZE // product.matrices), len(order.tiles)),
            hot=order.hot,
            tiles=order.tiles,
            tile_count=order.tile_count,
            x=product.x.in_layout(self.queue, layout),
            **product.arguments,
        )

    def _by_groups(self, product: _Product, copies: Copies | None) -> None:
        layout, lanes, arguments = self._for_dots(product)
        tokens, top_k = self.ids.shape
        leaders = top_k * (ceil_div(tokens, constant("GROUP_PAIRS")) if self.fixed else tokens)
        stride = min(leaders, _LEADERS_AT_ONCE)
        turn_rows = max(2 * BLOCK_THREADS // lanes // product.matrices, _RUN)
        turns = ceil_div(product.rows, turn_rows)
        kernel = instance("grouped_matvec", product.weights, layout, product.matrices)
        most = max(_GROUPED_BLOCKS * kernel.blocks_per_unit // stride, 1)
        parts = ceil_div(turns, ceil_div(turns, most))
        self.queue.launch(
            kernel,
            (_copying_blocks(copies) + stride * parts, 1),
            turn_rows=turn_rows,
            turns=turns,
            parts=parts,
            fixed_experts=top_k if self.fixed else 0,
            leaders=leaders,
            stride=stride,
            copies=copies,
            **arguments,
        )

    def _pair_by_pair(self, product: _Product, copies: Copies | None) -> None:
        """The CPU groups the pairs for itself."""
        layout, lanes, arguments = self._for_dots(product)
        block_rows, matrices = max(BLOCK_THREADS // lanes, _RUN), product.matrices
        width = ceil_div(product.rows, block_rows)
        each = row_bytes(product.weights, product.x.columns)
        fits = may_prefetch(self.ids.shape[1] * width, matrices * block_rows * each)
        self.queue.launch(
            instance("expert_matvec", product.weights, layout, matrices),
            (width, self.ids.size + bool(copies)),
            block_rows=block_rows,
            row_bytes=each,
            early=matrices if self.fixed and fits else 0,
            copies=copies and {**copies, "blocks": min(_copying_blocks(copies), width)},
            **arguments,
        )

    def _for_dots(self, product: _Product) -> tuple[str, int, dict[str, Argument]]:
        """The layout of the inputs, the lanes of a team, and the arguments."""
        queue, order, x = self.queue, self.order, product.x
        layout = x.allowed(dot_layout(queue, product.weights))
        if order and self.hot and queue.traits.gpu and layout == "Q8Row":
            inputs = x.quantized_for(queue, order.cold, order.cold_count, product.pairs // x.rows)
        else:
            inputs = x.in_layout(queue, layout)
        lanes = expert_lanes(queue, product.weights, self.ids.shape[1] * product.rows, x.columns)
        own: dict[str, Argument] = {
            "ids": self.ids,
            "pairs": product.pairs,
            "list": order.cold if order else None,
            "count": order.cold_count if order else None,
            "x": inputs,
            "lanes": lanes,
            "quantized": product.quantized,
            "joined": product.pairs // len(product.quantized) if product.quantized else 1,
        }
        return layout, lanes, {**product.arguments, **own}


def _copying_blocks(copies: Copies | None) -> int:
    if not copies:
        return 0
    blocks = copies["blocks"]
    if not isinstance(blocks, int) or blocks < 1:
        raise ValueError(f"copies need one block or more, not {blocks}")
    return blocks
