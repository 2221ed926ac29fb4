"""Checks of norms, RoPE and attention."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ds4run.backends.formats import Format
from ds4run.backends.instances import ATTEND_DIMS, KV_LAYOUTS, MLA_DIM, SINKS_DIM, WINDOWED_DIM
from ds4run.doctor.trial import FLOAT_ERROR, HALF_ERROR, Q8_ERROR, Arrays, Check, Mode, Trial
from ds4run.launch.activations import FEW_TOKENS, Activations
from ds4run.launch.attention import HeadNorms, Selection, attend, mla_store, rope_store
from ds4run.launch.dense import add_norm, linear, rms_norm
from ds4run.launch.kv_cache import LEAST_WIDENING_TOKENS, KvCache, room_for_pass
from ds4run.launch.memory import Array
from ds4run.launch.places import PAGE_TOKENS, Parts

_HEADS, _KV_HEADS = 4, 2
_EARLIER_TOKENS = 70


def row_checks(modes: list[Mode]) -> Iterator[Check]:
    yield Check("norm", "rms", _norm, FLOAT_ERROR)
    yield Check("norm", "rms", _norm, Q8_ERROR, Mode.DOT)
    yield Check("norm", "groups, and onto a residual", _other_norms, FLOAT_ERROR)
    yield Check("rope", "adjacent", partial(_rope, True), HALF_ERROR)
    yield Check("rope", "halves", partial(_rope, False), HALF_ERROR)
    yield Check("rope", "biases, part of a head", partial(_rope, False, extras=True), HALF_ERROR)
    yield Check("rope", "q8_0 cache", _rope_into_bytes, Q8_ERROR)
    yield Check(
        "rope", "q8_0 cache, part of a head", partial(_rope_into_bytes, rope_dims=16), Q8_ERROR
    )
    work = partial(_attention, "f16", 64, (1,))
    yield Check("attention", "head 64", work, Q8_ERROR, Mode.DOT)
    for kv_type in KV_LAYOUTS:
        for dim in ATTEND_DIMS:
            work = partial(_attention, kv_type, dim, (1, FEW_TOKENS + 1))
            yield Check("attention", f"head {dim}, {kv_type}", work, FLOAT_ERROR)
        for dim in ATTEND_DIMS if Mode.MATRIX in modes else ():
            work = partial(_attention, kv_type, dim, (2, 37))
            yield Check("attention", f"head {dim}, {kv_type}", work, HALF_ERROR, Mode.MATRIX)
        for case, work in {
            "window and sinks": partial(_windowed, kv_type, SINKS_DIM),
            f"window, head {WINDOWED_DIM}": partial(_windowed, kv_type, WINDOWED_DIM),
            "selected keys": partial(_selected, kv_type),
        }.items():
            yield Check("attention", f"{case}, {kv_type}", work, FLOAT_ERROR)
            if Mode.MATRIX in modes:
                yield Check("attention", f"{case}, {kv_type}", work, HALF_ERROR, Mode.MATRIX)
    if Mode.MATRIX in modes:
        work = partial(_attention, "q8_0", ATTEND_DIMS[0], (LEAST_WIDENING_TOKENS,))
        yield Check("attention", "long prompt, q8_0", work, HALF_ERROR, Mode.MATRIX)
    yield Check("attention", "window, long prompt", _prompt_past_ring, HALF_ERROR)
    for mode in (mode for mode in modes if mode is not Mode.DOT):
        yield Check("attention", "multi-head latent", _multi_head_latent, HALF_ERROR, mode)


def _projected(trial: Trial, x: Activations) -> Arrays:
    """With a product, which reads the 8-bit copy that a kernel may have made as well."""
    return trial.read(x.values, linear(trial.queue, x, trial.matrix(Format.Q8_0, 96, x.columns)))


def _norm(trial: Trial) -> Arrays:
    x = trial.put(0.01 * trial.normal(3, 1056))
    gain = trial.put(1 + 0.2 * trial.normal(1056))
    return _projected(trial, rms_norm(trial.queue, x, gain, 1e-4))


def _other_norms(trial: Trial) -> Arrays:
    x, gain = trial.put(trial.normal(3, 1056)), trial.put(trial.normal(1056))
    out = rms_norm(trial.queue, x, gain, 1e-4, groups=4).values
    add_norm(trial.queue, out, x, gain, 1e-4, scale=0.7)
    return trial.read(out)


def _rotations(trial: Trial, tokens: int, dim: int) -> Array:
    angles = trial.rng.uniform(0, 7, (tokens, dim // 2))
    return trial.put(np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32))


def _filled_cache(trial: Trial, dim: int, kv_type: str = "f16") -> KvCache:
    """Of one page."""
    shape = KvCache.place(Parts(), _KV_HEADS, dim, kv_type).keys.shape
    rows = trial.normal(2, *shape).astype(np.float16)
    if kv_type == "q8_0":
        rows[:] = 2**-6  # the scales
        rows.view(np.int8)[..., :dim] = trial.rng.integers(-127, 128, (2, *shape[:2], dim))
    return KvCache(trial.put(rows[0]), trial.put(rows[1]), dim, kv_type)


def _filled_ring(trial: Trial, window: int, dim: int, kv_type: str) -> KvCache:
    """Of one page."""
    page = _filled_cache(trial, dim, kv_type)
    keys, values = (each.view((1, *each.shape)) for each in (page.keys, page.values))
    return replace(page, keys=keys, values=values, window=window)


def _rope_into_bytes(trial: Trial, rope_dims: int = 64) -> Arrays:
    """Read back through attention, since a code may round either way."""
    tokens, dim = 5, 64
    widths = (_HEADS * dim, _KV_HEADS * dim, _KV_HEADS * dim)
    queries, keys, values = (trial.put(trial.normal(tokens, width)) for width in widths)
    cache, places = _filled_cache(trial, dim, "q8_0"), trial.places(2, tokens)
    rotations = _rotations(trial, tokens, rope_dims)
    rope_store(trial.queue, queries, keys, values, cache, places, rotations, adjacent=False)
    return trial.read(attend(trial.queue, queries, cache, places, dim**-0.5).values)


def _rope(adjacent: bool, trial: Trial, extras: bool = False) -> Arrays:
    tokens, dim = 5, 128
    widths = (_HEADS * dim, _KV_HEADS * dim, _KV_HEADS * dim)
    queries, keys, values = (trial.put(trial.normal(tokens, width)) for width in widths)
    cache, places = _filled_cache(trial, dim), trial.places(7, tokens)
    rotations = _rotations(trial, tokens, 48 if extras else dim)
    norms = HeadNorms(trial.put(trial.normal(dim)), trial.put(trial.normal(dim)), 0.01)
    biases = [trial.put(trial.normal(width)) for width in widths] if extras else None
    inputs = queries, keys, values
    rope_store(
        trial.queue,
        *inputs,
        cache,
        places,
        rotations,
        adjacent,
        None if adjacent else norms,
        biases,
    )
    return trial.read(queries, cache.keys, cache.values)


def _attention(kv_type: str, dim: int, batches: tuple[int, ...], trial: Trial) -> Arrays:
    results: Arrays = []
    for tokens in batches:
        cache = _filled_cache(trial, dim, kv_type)
        places = trial.places(_EARLIER_TOKENS, tokens)
        queries = trial.put(trial.normal(tokens, _HEADS * dim))
        out = attend(trial.queue, queries, cache, places, dim**-0.5)
        results += _projected(trial, out) if tokens == 1 else trial.read(out.values)
    return results


def _windowed(kv_type: str, dim: int, trial: Trial) -> Arrays:
    results: Arrays = []
    for tokens in (1, FEW_TOKENS + 1):
        cache = _filled_ring(trial, 21, dim, kv_type)
        places = trial.places(PAGE_TOKENS + 5, tokens)
        queries = trial.put(trial.normal(tokens, _HEADS * dim))
        sinks = trial.put(trial.normal(_HEADS) + np.float32(3)) if dim == SINKS_DIM else None
        results += trial.read(attend(trial.queue, queries, cache, places, dim**-0.5, sinks).values)
    return results


def _selected(kv_type: str, trial: Trial) -> Arrays:
    results: Arrays = []
    for tokens in (1, FEW_TOKENS + 1):
        cache, places = _filled_cache(trial, WINDOWED_DIM, kv_type), trial.places(70, tokens)
        queries = trial.put(trial.normal(tokens, _HEADS * WINDOWED_DIM))
        blocks = trial.put(np.add.outer(range(tokens), [0, 3, 4, 8]).astype(np.int32))
        out = attend(trial.queue, queries, cache, places, 0.06, selection=Selection(blocks, 4))
        results += trial.read(out.values)
    return results


def _prompt_past_ring(trial: Trial) -> Arrays:
    """The longest window that a ring of one page takes leaves the least room for a prompt."""
    ring, dim = _filled_ring(trial, PAGE_TOKENS - 63, SINKS_DIM, "f16"), SINKS_DIM
    tokens = ring.slack + 1
    places, rotations = trial.places(PAGE_TOKENS - 30, tokens), _rotations(trial, tokens, dim)
    queries, keys, values = (trial.put(trial.normal(tokens, _KV_HEADS * dim)) for _ in range(3))
    with room_for_pass(trial.queue, ring, places) as cache:
        rope_store(trial.queue, queries, keys, values, cache, places, rotations, adjacent=False)
        out = attend(trial.queue, queries, cache, places, 0.1)
    return trial.read(out.values, ring.keys, ring.values)


def _multi_head_latent(trial: Trial) -> Arrays:
    results: Arrays = []
    earlier, rope_dims = 20, 64
    rank = MLA_DIM - rope_dims
    for tokens in (1, FEW_TOKENS + 1):
        rows = trial.put(trial.normal(1, PAGE_TOKENS, MLA_DIM).astype(np.float16))
        cache = KvCache(rows, rows, MLA_DIM, latent_rank=rank)
        places, rotations = trial.places(earlier, tokens), _rotations(trial, tokens, rope_dims)
        widths = (_HEADS * rank, _HEADS * rope_dims, MLA_DIM)
        absorbed, turning, keys = (trial.put(trial.normal(tokens, width)) for width in widths)
        gain, queries = trial.put(trial.normal(rank)), trial.take((tokens, _HEADS * MLA_DIM))
        mla_store(
            trial.queue, absorbed, turning, keys, gain, 1e-4, cache, places, rotations, queries
        )
        blocks = trial.put(np.add.outer(range(tokens), [0, 3, 4, 8]).astype(np.int32))
        for selection in (None, Selection(blocks, 1)):
            out = attend(trial.queue, queries, cache, places, 0.04, selection=selection)
            results += trial.read(rows, out.values)
    return results
