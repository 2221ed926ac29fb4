"""RoPE, storing keys and values, and causal attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ds4run.backends.base import Grid
from ds4run.backends.instances import (
    ATTEND_DIMS,
    EXTRAS,
    KV_LAYOUTS,
    MANY_SPLITS,
    MLA_DIM,
    SINKS_DIM,
    WIDE_DIMS,
    WINDOWED_DIM,
    Instance,
    instance,
)
from ds4run.backends.tuning import CHOICES
from ds4run.launch.activations import FEW_TOKENS, Activations
from ds4run.launch.gates import sigmoid_gate
from ds4run.launch.kv_cache import KvCache, widened_if_room
from ds4run.launch.memory import Array, ceil_div
from ds4run.launch.places import Places
from ds4run.launch.queue import Queue
from ds4run.launch.signatures import Argument, Launch, constant

BLOCK_WARPS = 8
_BLOCK_QUERIES = 64  # of kernels/gpu/attention_tiles.hip and attention_wide.hip
_WIDEST_BLOCK_QUERIES = 32
_ROWS_THAT_FILL = 4  # an H100, at the tuning's number of splits
# Three blocks of `attend_step` fit on each of an H100's multiprocessors, and a long context needs
# all of them to keep enough loads in flight. So fewer KV heads than these take finer splits.
_STEP_BLOCKS, _STEP_KV_HEADS, _MOST_FINER = 384, 12, 3
_NO_WINDOW = 2**31 - 1


@dataclass(frozen=True)
class HeadNorms:
    """Gains for an RMSNorm over each head of the queries, the keys and the values."""

    query: Array
    key: Array | None
    epsilon: float
    value: Array | None = None


@dataclass(frozen=True)
class Selection:
    """The blocks of `ratio` keys that each token sees, besides its own unfinished one."""

    blocks: Array  # int32 [tokens, the most blocks], from `select_rows`
    ratio: int


class Splits:
    """A step's rows divide their keys, to fill the device. This holds the parts until `merge`."""

    def __init__(
        self,
        queue: Queue,
        out: Activations,
        heads: int,
        places: Places,
        finer: int = 1,
        enough: int | None = None,
    ) -> None:
        """A few rows have `finer` times as many splits as the tuning says.

        More rows have no more than are `enough` to fill the device.
        """
        self._queue, self._out = queue, out
        self.count = 1
        self.parts = out.values
        self.masses: Array | None = None
        if places.is_prompt:
            return
        # A graph's grid is fixed, so the count is the same at any length. It also fixes the order
        # of sums, so it falls only where rows need not have the bits that they get alone.
        rows, dim, most = out.rows, out.columns // heads, queue.traits.tuning.attention_splits
        self.count = finer * most
        if rows > FEW_TOKENS:
            self.count = max(min(most * _ROWS_THAT_FILL // rows, enough or most), 2)
        room = min(rows, FEW_TOKENS) * heads * finer * max(CHOICES["attention_splits"])
        self.parts = queue.scratch.take((room, dim)).view((rows, heads, self.count, dim))
        self.masses = queue.scratch.take((room,)).view((rows, heads, self.count))

    def merge(
        self,
        quantized: Array | None,
        rotations: Array | None = None,
        places: Places | None = None,
        window: int | None = None,
    ) -> None:
        """It also undoes `rotations`, of the end of each head.

        `quantized` may have several rows for each token, which then divide its columns.
        `attend_step` skips the splits that have no keys, so its `places` and `window` are needed.
        """
        if self.masses is None:
            return
        tokens, heads, _, head_dim = self.parts.shape
        are_many = places is not None and self.count > constant("FEW_SPLITS") * BLOCK_WARPS
        self._queue.launch(
            instance("merge_splits", *[MANY_SPLITS] * are_many),
            (tokens, ceil_div(self._out.columns, 4 * 32)),
            parts=self.parts,
            masses=self.masses,
            out=self._out.values,
            quantized=quantized,
            groups=len(quantized) // tokens if quantized else 1,
            tokens=tokens,
            heads=heads,
            head_dim=head_dim,
            splits=self.count,
            rotations=rotations,
            rope_dims=0 if rotations is None else 2 * rotations.shape[1],
            places=places.rows.expect(tokens) if places else None,
            window=window or _NO_WINDOW,
        )


def plan_rope_store(
    queue: Queue,
    queries: Array,
    keys: Array,
    values: Array,
    cache: KvCache,
    places: Places,
    rotations: Array,
    adjacent: bool,
    norms: HeadNorms | None = None,
    biases: Sequence[Array] | None = None,
) -> Launch:
    """What rotates `queries` in place, and appends the rotated keys and the values to the cache.

    `rotations` is [tokens, rotated dimensions / 2, (cos, sin)], and may cover only the start of a
    head. `biases` are of the queries, the keys and the values. Keys of no width store nothing.
    """
    kv_heads, head_dim = cache.kv_heads if keys.size else 0, cache.head_dim
    tokens, heads = len(queries), queries.shape[1] // head_dim
    rope_dims = min(2 * rotations.shape[1], head_dim)
    extras = biases is not None or rope_dims < head_dim or cache.window is not None
    arguments: dict[str, Argument] = {
        "queries": queries.expect(tokens, heads * head_dim),
        "keys": keys.expect(tokens, kv_heads * head_dim),
        "values": values.expect(tokens, kv_heads * head_dim),
        "query_gain": norms.query.expect(head_dim) if norms else None,
        "key_gain": norms.key.expect(head_dim) if norms and norms.key else None,
        "value_gain": norms.value.expect(head_dim) if norms and norms.value else None,
        "rotations": rotations.expect(tokens, rope_dims // 2, 2),
        **places.paged(tokens),
        **cache.arguments(tokens),
        "tokens": tokens,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "adjacent": adjacent,
        "epsilon": norms.epsilon if norms else 0.0,
        "rope_dims": rope_dims,
        "query_bias": biases[0].expect(heads * head_dim) if biases else None,
        "key_bias": biases[1].expect(kv_heads * head_dim) if biases else None,
        "value_bias": biases[2].expect(kv_heads * head_dim) if biases else None,
    }
    kernel = instance(
        "rope_store", KV_LAYOUTS[cache.type], *[EXTRAS] * (extras and queue.traits.gpu)
    )
    return Launch(kernel, (tokens, ceil_div(heads + 2 * kv_heads, BLOCK_WARPS)), arguments)


def rope_store(queue: Queue, *arguments: Any, **named: Any) -> None:
    """Launches `plan_rope_store`."""
    queue.submit(plan_rope_store(queue, *arguments, **named))


def mla_store(
    queue: Queue,
    absorbed: Array,
    turning: Array,
    keys: Array,
    gain: Array,
    epsilon: float,
    cache: KvCache,
    places: Places,
    rotations: Array,
    queries: Array,
) -> None:
    """Fills `queries` with each head's two parts, and appends `keys` to a latent cache."""
    rank, rope_dims = cache.latent_rank, cache.head_dim - cache.latent_rank
    tokens, heads = len(queries), queries.shape[1] // cache.head_dim
    queue.launch(
        instance("mla_store"),
        (tokens, ceil_div(heads + 1, BLOCK_WARPS)),
        absorbed=absorbed.expect(tokens, heads * rank),
        turning=turning.expect(tokens, heads * rope_dims),
        keys=keys.expect(tokens, cache.head_dim),
        gain=gain.expect(rank),
        rotations=rotations.expect(tokens, rope_dims // 2, 2),
        **places.paged(tokens),
        queries=queries.expect(tokens, heads * cache.head_dim),
        cache=cache.keys,
        tokens=tokens,
        heads=heads,
        rank=rank,
        rope_dims=rope_dims,
        epsilon=epsilon,
    )


def attend(
    queue: Queue,
    queries: Array,
    cache: KvCache,
    places: Places,
    scale: float,
    sinks: Array | None = None,
    gates: Array | None = None,
    selection: Selection | None = None,
    rope: Launch | None = None,
) -> Activations:
    """`gates` has the shape of `queries`, and its sigmoid multiplies the result.

    `rope`, from `plan_rope_store`, comes first. The queries may then be left as they were.
    """
    kv_heads, head_dim = cache.kv_heads, cache.head_dim
    tokens, heads = len(queries), queries.shape[1] // head_dim
    value_dim = cache.latent_rank or head_dim
    out = Activations(queue.scratch.take((tokens, heads * value_dim)))
    kernel, block_queries = _attention_kernel(queue, cache, places, sinks, selection)
    takes_rope = tokens <= constant("MOST_FRESH_TOKENS") and _can_rotate(kernel, rope, cache)
    if rope and not takes_rope:
        queue.submit(rope)
    by_steps = kernel.template == "attend_step"
    finer = max(_STEP_KV_HEADS // kv_heads, 1) if by_steps and not cache.window else 1
    blocks = ceil_div(heads // kv_heads, block_queries or 1)
    enough = ceil_div(_STEP_BLOCKS, kv_heads * tokens * blocks) if by_steps else None
    splits = Splits(queue, out, heads, places, min(finer, _MOST_FINER), enough)
    stride = min(splits.count, enough or splits.count)
    if block_queries and places.is_prompt and not selection:
        grid = (kv_heads, ceil_div(tokens * heads // kv_heads, block_queries))
    elif block_queries:
        grid = (kv_heads * stride, tokens * blocks)
    else:
        grid = _grid_of_floats(cache, tokens, heads, splits.count)
    with queue.scratch.scope():
        if kernel.template == "attend_tiles" and queue.traits.gpu:
            cache, places = widened_if_room(queue, cache, places)
            kernel, _ = _attention_kernel(queue, cache, places, sinks, selection)
        arguments: dict[str, Argument] = {
            "queries": queries.expect(tokens, heads * head_dim),
            **cache.arguments(tokens),
            **places.paged(tokens),
            "out": splits.parts,
            "masses": splits.masses,
            "tokens": tokens,
            "heads": heads,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "splits": splits.count,
            "scale": scale,
            "value_dim": value_dim,
            "window": cache.window or _NO_WINDOW,
            "sinks": None if sinks is None else sinks.expect(heads),
            "selected": selection.blocks if selection else None,
            "top_blocks": selection.blocks.shape[1] if selection else 0,
            "ratio": selection.ratio if selection else 1,
        }
        if by_steps:
            arguments = {
                "attend": arguments,
                "stride": stride,
                "rope": rope.arguments if rope and takes_rope else None,
            }
        queue.launch(kernel, grid, **arguments)
    quantizes = gates is None and not cache.latent_rank and not places.is_prompt
    quantized = out.room_to_quantize(queue) if quantizes else None
    splits.merge(quantized, places=places if by_steps else None, window=cache.window)
    if gates is not None:
        sigmoid_gate(queue, out, gates)
    return out


def _grid_of_floats(cache: KvCache, tokens: int, heads: int, splits: int) -> Grid:
    if cache.latent_rank:
        return tokens, ceil_div(heads * splits, BLOCK_WARPS)
    at_once = constant("ATTEND_HEADS") // (2 if cache.head_dim > WIDE_DIMS[0] else 1)
    return tokens, splits * cache.kv_heads * ceil_div(heads // cache.kv_heads, at_once)


def _can_rotate(kernel: Instance, rope: Launch | None, cache: KvCache) -> bool:
    """Whether a step's attention can do that launch's work too."""
    layout = KV_LAYOUTS[cache.type]
    if rope is None or kernel != instance("attend_step", layout, cache.head_dim):
        return False
    stores_keys = rope.arguments["kv_heads"] == cache.kv_heads
    return stores_keys and rope.kernel == instance("rope_store", layout)


def _attention_kernel(
    queue: Queue, cache: KvCache, places: Places, sinks: Array | None, selection: Selection | None
) -> tuple[Instance, int | None]:
    """With the queries in a block of it, if it takes them in tiles."""
    layout, head_dim, is_step = KV_LAYOUTS[cache.type], cache.head_dim, not places.is_prompt
    extras = bool(cache.window or sinks or selection)
    if extras and not cache.latent_rank and head_dim > (SINKS_DIM if sinks else WINDOWED_DIM):
        raise ValueError(f"a head of {head_dim} is too wide for its window, sinks or selection")
    if not queue.traits.gpu:
        return instance("attend" if is_step or selection else "attend_tiles", layout), None
    cores = queue.traits.matrix_cores and not queue.precise
    if cache.latent_rank:  # all heads share their keys, so even one token fills a tile
        if cores:
            return instance(
                "attend_wide", layout, MLA_DIM, *[EXTRAS] * extras
            ), _WIDEST_BLOCK_QUERIES
        return instance("attend_mla"), None
    dims = (WINDOWED_DIM,) if selection else (SINKS_DIM, WINDOWED_DIM) if extras else ATTEND_DIMS
    padded_dim = min(dim for dim in dims if dim >= head_dim)
    parameters: tuple[str | int, ...] = (layout, padded_dim, *[EXTRAS] * extras)
    if cores and padded_dim == WIDE_DIMS[-1]:  # which few KV heads have, so steps take tiles too
        return instance("attend_wide", *parameters), _WIDEST_BLOCK_QUERIES
    if is_step and cores and padded_dim not in WIDE_DIMS:
        return instance("attend_step", *parameters), constant("STEP_HEADS")
    if is_step or not cores:
        return instance("attend", *parameters), None
    template = "attend_wide" if padded_dim in WIDE_DIMS else "attend_tiles"
    return instance(template, *parameters), _BLOCK_QUERIES
