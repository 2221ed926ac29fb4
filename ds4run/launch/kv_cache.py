"""Where one layer's keys and values lie: in the pages, or for a window in a ring."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ds4run.backends.instances import instance
from ds4run.launch.memory import Array, ceil_div
from ds4run.launch.places import PAGE_TOKENS, Parts, Places
from ds4run.launch.queue import Queue
from ds4run.launch.signatures import constant

_LEAST_SLACK = 64  # more than any step's rows, and than most stop strings

# By arithmetic, the copy then takes under a tenth of the tiles' time, and saves them a fifth.
LEAST_WIDENING_TOKENS = 256
_WIDENING_BLOCKS = 128  # for a KV head's keys. Four heads then fill an H100


@dataclass(frozen=True)
class KvCache:
    """`keys` and `values` are [kv_heads, PAGE_TOKENS] rows of kv_rows.h, in the first page.

    With a window they are a *ring* of a few such pages, in the first slot's rolling state.
    """

    keys: Array
    values: Array
    head_dim: int
    type: str = "f16"
    latent_rank: int = 0  # in multi-head latent attention, the start of a key that is its value
    window: int | None = None  # the most keys that a query sees, its own among them
    in_scratch: bool = False  # whether the ring is one pass's, and not a sequence's

    @staticmethod
    def place(page: Parts, kv_heads: int, head_dim: int, kv_type: str = "f16") -> "KvCache":
        shape = _page_shape(kv_heads, head_dim, kv_type)
        keys, values = (page.take(name, shape, np.float16) for name in ("keys", "values"))
        return KvCache(keys, values, head_dim, kv_type)

    @staticmethod
    def place_ring(
        state: Parts, window: int, kv_heads: int, head_dim: int, kv_type: str = "f16"
    ) -> "KvCache":
        shape = (_ring_pages(window, _LEAST_SLACK), *_page_shape(kv_heads, head_dim, kv_type))
        keys, values = (state.take(name, shape, np.float16) for name in ("keys", "values"))
        return KvCache(keys, values, head_dim, kv_type, window=window)

    @staticmethod
    def place_latent(page: Parts, rank: int, rope_dims: int) -> "KvCache":
        rows = page.take("latents", (1, PAGE_TOKENS, rank + rope_dims), np.float16)
        return KvCache(rows, rows, rank + rope_dims, latent_rank=rank)

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[-3]

    @property
    def slack(self) -> int:
        """How many tokens a ring takes before it overwrites a row that the first of them sees."""
        assert self.window
        return len(self.keys) * PAGE_TOKENS - (self.window - 1)

    def arguments(self, tokens: int) -> dict[str, Array | int]:
        """Those of a kernel that stores or reads the rows of a pass."""
        if self.window and tokens > self.slack:
            raise ValueError(f"a ring has room for {self.slack} tokens at once, and not {tokens}")
        return {
            "key_cache": self.keys,
            "value_cache": self.values,
            "ring_pages": len(self.keys) if self.window else 0,
            "ring_in_state": not self.in_scratch,
        }


@contextmanager
def room_for_pass(queue: Queue, cache: KvCache, places: Places) -> Iterator[KvCache]:
    """The cache to store in and attend to. A prompt that would overrun a ring gets a longer one."""
    tokens = len(places.rows)
    if not cache.window or tokens <= cache.slack:
        yield cache
        return
    pages, kv_heads, _, pitch = cache.keys.shape
    shape = (_ring_pages(cache.window, tokens), kv_heads, PAGE_TOKENS, pitch)
    keys, values = (queue.scratch.take(shape, np.float16) for _ in range(2))

    def copy(rows: int, back: bool) -> None:
        queue.launch(
            instance("copy_ring"),
            (rows, 1),
            keys=cache.keys,
            values=cache.values,
            long_keys=keys,
            long_values=values,
            places=places.rows,
            tokens=tokens,
            kv_heads=kv_heads,
            pitch=pitch,
            ring_pages=pages,
            long_pages=len(keys),
            rows=rows,
            back=back,
        )

    copy(cache.window, back=False)
    yield replace(cache, keys=keys, values=values, in_scratch=True)
    copy(pages * PAGE_TOKENS, back=True)


def widened_if_room(queue: Queue, cache: KvCache, places: Places) -> tuple[KvCache, Places]:
    """A prompt's 8-bit cache as FP16, if the scratch has room. Tiles get the same bits from both.

    Whoever chose that cache is short of memory, so none is planned for this. The experts' scratch
    is usually enough, and idle during attention.
    """
    tokens, pages = len(places.rows), ceil_div(places.context, PAGE_TOKENS)
    if cache.type == "f16" or cache.window or tokens < LEAST_WIDENING_TOKENS:
        return cache, places
    shape = (pages, *_page_shape(cache.kv_heads, cache.head_dim, "f16"))
    if not queue.scratch.has_spare(2 * prod(shape), 2 * prod(shape), places.pages.nbytes):
        return cache, places
    keys, values = (queue.scratch.take(shape, np.float16) for _ in range(2))
    table = queue.scratch.take(places.pages.shape, np.int64)
    stride = min(ceil_div(places.context, constant("WIDENED_ROWS")), _WIDENING_BLOCKS)
    queue.launch(
        instance("widen_cache"),
        (stride, 2 * cache.kv_heads),
        key_cache=cache.keys,
        value_cache=cache.values,
        **places.paged(tokens),
        wide_keys=keys,
        wide_values=values,
        wide_pages=table,
        tokens=tokens,
        kv_heads=cache.kv_heads,
        head_dim=cache.head_dim,
        stride=stride,
    )
    return replace(cache, keys=keys, values=values, type="f16"), replace(places, pages=table)


def _page_shape(kv_heads: int, head_dim: int, kv_type: str) -> tuple[int, int, int]:
    pitch = head_dim if kv_type == "f16" else head_dim // 2 + 4 * ceil_div(head_dim, 128)
    return kv_heads, PAGE_TOKENS, pitch


def _ring_pages(window: int, slack: int) -> int:
    return ceil_div(window - 1 + slack, PAGE_TOKENS)
