"""Products with routed experts, which kernels reach through a table of addresses."""

from dataclasses import dataclass

from ds4run.backends.formats import NARROW_TILE, ExpertFormat, down_rows, tile_widths
from ds4run.backends.instances import instance
from ds4run.launch.activations import (
    BLOCK_QUAD_COLUMNS,
    Activations,
    dot_layout,
    dot_tokens,
    tile_layout,
)
from ds4run.launch.dense import BLOCK_THREADS
from ds4run.launch.memory import Array, ceil_div
from ds4run.launch.projection import Copies as Copies
from ds4run.launch.projection import Projection as Projection
from ds4run.launch.projection import expert_lanes, takes_pairs_alone
from ds4run.launch.queue import Queue
from ds4run.launch.routing import Route, SortedPairs, sort_pairs


@dataclass(frozen=True)
class ExpertShape:
    """One layer's experts: down(SwiGLU(gate(x), up(x)))."""

    count: int
    dim: int
    hidden: int
    gate: ExpertFormat
    up: ExpertFormat
    down: ExpertFormat
    clamp: float = 0.0  # on gate from above and up from both sides; 0 for none
    gelu: bool = False  # in place of SiLU

    def has_hotlist(self, queue: Queue) -> bool:
        return has_tiles(queue, self.gate, self.up, self.down)


@dataclass(frozen=True)
class Pairs:
    """The pairs of a batch. Those of many tokens come sorted."""

    route: Route
    sorted: SortedPairs | None = None

    @staticmethod
    def in_order(queue: Queue, shape: ExpertShape, route: Route) -> "Pairs":
        hotlist, formats = shape.has_hotlist(queue), (shape.gate, shape.up, shape.down)
        narrow = hotlist and all(NARROW_TILE in tile_widths(weights) for weights in formats)
        most = queue.traits.tuning.narrow_pairs if narrow else 0
        return Pairs(route, sort_pairs(queue, route.ids, shape.count, hotlist, narrow_pairs=most))


def gate_up(
    queue: Queue,
    shape: ExpertShape,
    table: Array,
    pairs: Pairs,
    x: Activations,
    mid: Array,
    copies: Copies | None = None,
    quantized: Array | None = None,
) -> None:
    """Fills the rows of `mid`, and of `quantized`, whose experts are in `table`."""
    x.values.expect(len(pairs.route.ids), shape.dim)
    mid.expect(pairs.route.ids.size, shape.hidden)
    _projection(queue, shape, table, pairs).gate_up(shape.gate, shape.up, x, mid, copies, quantized)


def down(
    queue: Queue, shape: ExpertShape, table: Array, pairs: Pairs, mid: Activations, out: Array
) -> None:
    """Fills the rows of `out` whose experts are in `table`, for `add_sum`."""
    mid.values.expect(pairs.route.ids.size, shape.hidden)
    out.expect(mid.rows, shape.dim)
    _projection(queue, shape, table, pairs).project(shape.down, "DOWN", mid, out)


def add_sum(
    queue: Queue,
    route: Route,
    products: Array,
    residual: Array,
    scale: float,
    table: Array | None = None,
) -> None:
    """Pairs with an id of -1 add nothing. Nor do those of experts outside `table`, if given."""
    add_weighted(queue, route.weights, products, residual, scale, route.ids, table)


def add_weighted(
    queue: Queue,
    weights: Array,
    products: Array,
    residual: Array,
    scale: float = 1.0,
    ids: Array | None = None,
    table: Array | None = None,
) -> None:
    (tokens, dim), top_k = residual.shape, weights.shape[1]
    queue.launch(
        instance("expert_sum"),
        (tokens, ceil_div(dim, BLOCK_QUAD_COLUMNS)),
        products=products.expect(tokens * top_k, dim),
        weights=weights.expect(tokens, top_k),
        table=table,
        ids=None if ids is None else ids.expect(tokens, top_k),
        residual=residual,
        out=residual,
        tokens=tokens,
        top_k=top_k,
        columns=dim,
        scale=scale,
    )


def add_down(
    queue: Queue,
    shape: ExpertShape,
    table: Array,
    route: Route,
    mid: Activations,
    residual: Array,
    scale: float,
    early: bool = False,
) -> None:
    """`down` and `add_sum` for pairs that are not sorted. Experts outside `table` add nothing.

    Few pairs take one launch. More take two, so that each expert is read once. `early` says that
    the experts never move, and that the launch before this one is not the router.
    """
    tokens = len(route.ids)
    mid.values.expect(route.ids.size, shape.hidden)
    layout = mid.allowed(dot_layout(queue, shape.down))
    inputs = mid.in_layout(queue, layout)
    if not takes_pairs_alone(queue, route.ids, shape.dim * shape.hidden):
        with queue.scratch.scope():
            products = queue.scratch.take((route.ids.size, shape.dim))
            down(queue, shape, table, Pairs(route), mid, products)
            add_sum(queue, route, products, residual, scale, table)
        return
    lanes = expert_lanes(queue, shape.down, route.top_k * shape.dim, shape.hidden)
    team_rows = down_rows(shape.down, layout, is_lone=tokens == 1)
    block_rows = team_rows * max(1, BLOCK_THREADS // lanes // route.top_k)
    queue.launch(
        instance("expert_down", shape.down, layout, *[team_rows] * queue.traits.gpu),
        (ceil_div(shape.dim, block_rows), tokens),
        table=table.expect(shape.count, 3),
        ids=route.ids,
        weights=route.weights,
        x=inputs,
        residual=residual.expect(tokens, shape.dim),
        out=residual,
        tokens=tokens,
        top_k=route.top_k,
        rows=shape.dim,
        columns=shape.hidden,
        lanes=lanes,
        block_rows=block_rows,
        early=early,
        scale=scale,
        tail=None,
    )


def add_experts(
    queue: Queue,
    shape: ExpertShape,
    table: Array,
    x: Activations,
    route: Route,
    residual: Array,
    scale: float = 1.0,
) -> None:
    """The whole layer in either regime, with every expert in `table`."""
    mid = Activations(queue.scratch.take((route.ids.size, shape.hidden)), eight_bits=x.eight_bits)
    if x.rows <= dot_tokens(queue.traits):
        quantized = mid.room_for_dots(queue, shape.down)
        gate_up(queue, shape, table, Pairs(route), x, mid.values, quantized=quantized)
        add_down(queue, shape, table, route, mid, residual, scale)
        return
    pairs = Pairs.in_order(queue, shape, route)
    products = queue.scratch.take((route.ids.size, shape.dim))
    gate_up(queue, shape, table, pairs, x, mid.values)
    down(queue, shape, table, pairs, mid, products)
    add_sum(queue, route, products, residual, scale)


def silu_and_mul(queue: Queue, x: Array, clamp: float) -> Array:
    rows, columns = len(x), x.shape[1] // 2
    out = queue.scratch.take((rows, columns))
    queue.launch(
        instance("silu_and_mul"),
        (rows, 1),
        x=x.expect(rows, 2 * columns),
        out=out,
        rows=rows,
        columns=columns,
        clamp=clamp,
    )
    return out


def has_tiles(queue: Queue, *formats: ExpertFormat) -> bool:
    return all(tile_layout(queue, weights) for weights in formats)


def _projection(queue: Queue, shape: ExpertShape, table: Array, pairs: Pairs) -> Projection:
    table.expect(shape.count, 3)
    hot = shape.has_hotlist(queue)
    ids, order = pairs.route.ids, pairs.sorted
    return Projection(queue, table, ids, order, shape.clamp, hot, cold=True, gelu=shape.gelu)
