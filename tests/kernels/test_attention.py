import gguf
import numpy as np
import pytest

from ds4run.launch import kv_cache
from ds4run.launch.attention import HeadNorms, Selection, attend, mla_store, rope_store
from ds4run.launch.kv_cache import KvCache, room_for_pass
from ds4run.launch.places import PAGE_TOKENS, Parts
from tests.kernels import cases
from tests.support.paging import Sequences
from tests.support.rig import relative_error


def rotations(rig, angles):
    return rig.put(np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32))


def page_shape(kv_heads, head_dim, kv_type):
    return KvCache.place(Parts(), kv_heads, head_dim, kv_type).keys.shape


def empty_cache(sequences, kv_heads, head_dim, kv_type="f16"):
    shape = page_shape(kv_heads, head_dim, kv_type)
    keys, values = (sequences.empty_rows(shape, np.float16) for _ in range(2))
    return KvCache(keys, values, head_dim, kv_type)


def by_token(sequences, array):
    return np.ascontiguousarray(sequences.get_rows(array)[0].transpose(1, 0, 2))


def rotated(x, angles, adjacent):
    half = x.shape[-1] // 2
    first, second = (
        (np.s_[..., ::2], np.s_[..., 1::2]) if adjacent else (np.s_[..., :half], np.s_[..., half:])
    )
    turned = (x[first] + 1j * x[second]) * np.exp(1j * angles[:, None])
    out = np.empty(x.shape)
    out[first], out[second] = turned.real, turned.imag
    return out


@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize(("head_dim", "normed"), [(24, True), (64, False), (128, True)])
def test_rope_store(rig, adjacent, head_dim, normed):
    tokens, heads, kv_heads, first, context = 5, 6, 3, 254, 260
    q, k, v = (rig.normal(tokens, count, head_dim) for count in (heads, kv_heads, kv_heads))
    v[0, 0, 0] = 1e6
    gains = [rig.normal(head_dim), rig.normal(head_dim)]
    angles = rig.rng.uniform(0, 7, (tokens, head_dim // 2))
    sequences = Sequences(rig, context)
    cache = empty_cache(sequences, kv_heads, head_dim)
    inputs = [rig.put(each.reshape(tokens, -1)) for each in (q, k, v)]
    where = sequences.at(first, tokens), rotations(rig, angles)
    norms = HeadNorms(*map(rig.put, gains), epsilon=0.01) if normed else None
    rope_store(rig.queue, *inputs, cache, *where, adjacent, norms)

    if normed:
        q, k = normalized(q, gains[0], 0.01), normalized(k, gains[1], 0.01)
    queries = rig.get(inputs[0]).reshape(q.shape)
    assert relative_error(queries, rotated(q, angles, adjacent)) < cases.FLOAT_ERROR
    keys, values = (by_token(sequences, each) for each in (cache.keys, cache.values))
    written = np.s_[first : first + tokens]
    assert relative_error(keys[written], rotated(k, angles, adjacent)) < cases.HALF_ERROR
    np.testing.assert_array_equal(values[written], v.clip(-65504, 65504).astype(np.float16))
    assert np.isnan(np.delete(keys, written, axis=0)).all()


def q8_0_numbers(x):
    """The scales and codes that the gguf package gives rows of any length."""
    padded = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[-1] % 32)]).astype(np.float32)
    blocks = gguf.quantize(padded, gguf.GGMLQuantizationType.Q8_0).reshape(*x.shape[:2], -1, 34)
    codes = blocks[..., 2:].reshape(padded.shape)[..., : x.shape[-1]].view(np.int8)
    return blocks[..., :2].copy().view(np.float16)[..., 0], codes


def byte_rows(x, shape):
    scales, codes = q8_0_numbers(x)
    rows = np.full(shape, np.nan, np.float16)
    rows.view(np.int8)[..., : x.shape[-1]] = codes
    rows[..., x.shape[-1] // 2 :][..., : scales.shape[-1]] = scales
    return rows


def byte_values(rows, head_dim):
    scales = np.repeat(rows[..., head_dim // 2 :].astype(np.float64), 32, axis=-1)
    return rows.view(np.int8)[..., :head_dim] * scales[..., :head_dim]


@pytest.mark.parametrize(("head_dim", "adjacent"), [(24, True), (128, False), (168, False)])
def test_rope_store_into_bytes(rig, adjacent, head_dim):
    tokens, heads, kv_heads, first, context = 4, 4, 2, 255, 260
    q, k, v = (rig.normal(tokens, count, head_dim) for count in (heads, kv_heads, kv_heads))
    v[1, 0] = 0
    v[0, 0, 0] = 1e6
    angles = rig.rng.uniform(0, 7, (tokens, head_dim // 2))
    sequences = Sequences(rig, context)
    cache = empty_cache(sequences, kv_heads, head_dim, "q8_0")
    inputs = [rig.put(each.reshape(tokens, -1)) for each in (q, k, v)]
    where = sequences.at(first, tokens), rotations(rig, angles)
    rope_store(rig.queue, *inputs, cache, *where, adjacent)

    queries = rig.get(inputs[0]).reshape(q.shape)
    assert relative_error(queries, rotated(q, angles, adjacent)) < cases.FLOAT_ERROR
    written = np.s_[first : first + tokens]
    for array, exact in (cache.keys, rotated(k, angles, adjacent)), (cache.values, v):
        exact = exact.clip(-127 * 512, 127 * 512)
        rows = by_token(sequences, array)
        steps = np.repeat(q8_0_numbers(exact)[0].astype(np.float64), 32, axis=-1)[..., :head_dim]
        assert (abs(byte_values(rows[written], head_dim) - exact) <= 0.501 * steps).all()
        assert np.isnan(np.delete(rows, written, axis=0)).all()


@cases.both_precisions
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize(
    ("tokens", "first", "heads", "kv_heads", "head_dim"),
    [
        (1, 0, 4, 2, 64),
        (1, 1100, 8, 1, 128),
        (3, 70, 3, 3, 24),
        (2, 2300, 18, 1, 72),
        (2, 40, 2, 1, 256),
        (9, 0, 6, 2, 40),
        (75, 61, 6, 2, 64),
        (70, 0, 2, 2, 128),
        (10, 250, 8, 1, 96),
        (11, 250, 2, 1, 136),
        (2, 40, 8, 1, 512),
        (9, 30, 6, 2, 264),
    ],
)
def test_attend(rig, precise, kv_type, tokens, first, heads, kv_heads, head_dim):
    check_attention(rig, precise, kv_type, (tokens, first, heads, kv_heads, head_dim))


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize(
    ("shape", "splits"),
    [((1, 6100, 8, 1, 128), 8), ((8, 2000, 34, 2, 64), 8), ((1, 4000, 2, 1, 96), 32)],
    ids=["four blocks of keys to a split", "several splits to a block", "many splits"],
)
def test_a_step_at_depth(rig, kv_type, shape, splits):
    rig.tune(attention_splits=splits)
    check_attention(rig, False, kv_type, shape)


@cases.both_precisions
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 270, 12, 1, 64), 41),
        ((1, 3, 4, 2, 24), None),
        ((70, 213, 2, 2, 40), 5),
        ((1, 1100, 2, 2, 16), 300),
        ((9, 1020, 2, 2, 16), 300),
    ],
    ids=str,
)
def test_attend_with_a_window_and_sinks(rig, precise, kv_type, shape, window):
    sinks = 3 * rig.normal(shape[2])
    check_attention(rig, precise, kv_type, shape, window=window, sinks=sinks)


@cases.both_precisions
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("shape", [(2, 270, 4, 2, 256), (19, 245, 2, 1, 72)], ids=str)
def test_attend_with_a_window_and_wide_heads(rig, precise, kv_type, shape):
    check_attention(rig, precise, kv_type, shape, window=41)


@cases.both_precisions
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize(
    ("shape", "top_blocks"),
    [((2, 1299, 12, 1, 256), 70), ((13, 0, 4, 2, 40), 2), ((9, 250, 3, 1, 72), 9)],
    ids=str,
)
def test_attend_to_selected_blocks(rig, precise, kv_type, shape, top_blocks):
    check_attention(rig, precise, kv_type, shape, top_blocks=top_blocks)


@cases.both_precisions
@pytest.mark.parametrize(
    ("shape", "rank", "ratio"),
    [((2, 300, 20, 1, 576), 512, 1), ((9, 20, 3, 1, 64), 64, 4)],
    ids=str,
)
def test_attend_to_selected_latents(rig, precise, shape, rank, ratio):
    check_attention(rig, precise, "f16", shape, rank=rank, top_blocks=24 // ratio, ratio=ratio)


def random_selection(rig, first, tokens, top_blocks, ratio):
    blocks = np.full((tokens, top_blocks), 1 << 30, np.int32)
    for token, row in enumerate(blocks):
        chosen = np.sort(rig.rng.permutation((first + token + 1) // ratio)[:top_blocks])
        row[: len(chosen)] = chosen
    return blocks


@pytest.mark.parametrize(("kv_type", "window"), [("f16", 190), ("q8_0", 440)])
def test_a_ring_gives_the_bits_of_one_that_never_wraps(rig, kv_type, window):
    """Each prompt overruns it, and the first is padded. The step sees what they left."""
    passes, kv_heads, dim = [(75, 21), (300, 0), (200, 0), (2, 0)], 2, 8
    own = KvCache.place_ring(Parts(), window, kv_heads, dim, kv_type)
    assert own.slack < 75
    inputs = [rig.normal(4, tokens + padding, kv_heads * dim) for tokens, padding in passes]

    def results(pages):
        sequences, start = Sequences(rig, 600), 0
        empty = np.empty((1, kv_heads, 0, own.keys.shape[-1]), np.float16)
        keys, values = (sequences.put_ring(empty, pages) for _ in range(2))
        ring = KvCache(keys, values, dim, kv_type, window=window)
        for (tokens, padding), (*qkv, angles) in zip(passes, inputs, strict=True):
            places = sequences.places((0, start, tokens), padding=padding)
            (q, k, v), turns = map(rig.put, qkv), rotations(rig, angles[:, : dim // 2])
            with room_for_pass(rig.queue, ring, places) as cache:
                rope_store(rig.queue, q, k, v, cache, places, turns, adjacent=False)
                out = attend(rig.queue, q, cache, places, 0.5)
            yield rig.get(out.values)[:tokens]
            start += tokens

    found, expected = (np.concatenate(list(results(pages))) for pages in (len(own.keys), 4))
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_huge_sink_takes_everything(rig, tokens):
    sequences = Sequences(rig, tokens)
    keys, values = map(sequences.put_rows, rig.normal(2, 1, 1, tokens, 8).astype(np.float16))
    cache, places, sinks = (
        KvCache(keys, values, 8),
        sequences.at(0, tokens),
        rig.put(np.float32([500])),
    )
    out = attend(rig.queue, rig.put(rig.normal(tokens, 8)), cache, places, 1.0, sinks=sinks)
    assert abs(rig.get(out.values)).max() < 1e-30


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_attend_with_wide_heads_in_several_blocks(rig, kv_type):
    check_attention(rig, False, kv_type, (23, 14, 6, 2, 256))


@cases.both_precisions
@pytest.mark.parametrize(
    ("shape", "rank"),
    [((1, 37, 20, 1, 576), 512), ((2, 15, 3, 1, 80), 64), ((13, 9, 3, 1, 184), 168)],
    ids=str,
)
def test_attend_to_latents(rig, precise, shape, rank):
    check_attention(rig, precise, "f16", shape, rank=rank)


def check_attention(
    rig, precise, kv_type, shape, window=None, sinks=None, rank=0, top_blocks=0, ratio=4
):
    tokens, first, heads, kv_heads, head_dim = shape
    rig.queue.precise = precise
    seen, scale = first + tokens, 2 * head_dim**-0.5
    q = rig.normal(tokens, heads, head_dim)
    k, v = (rig.normal(kv_heads, seen + 3, head_dim).astype(np.float16) for _ in range(2))
    rows = k, v
    if kv_type == "q8_0":
        shape = (*k.shape[:2], page_shape(kv_heads, head_dim, kv_type)[2])
        rows = [byte_rows(each, shape) for each in rows]
        k, v = (byte_values(each, head_dim) for each in rows)
    k, v = (np.repeat(x[:, :seen].astype(np.float64), heads // kv_heads, axis=0) for x in (k, v))
    for each in rows:
        each[:, seen:] = np.nan  # what lies past the last token must never count,
        each[:, : max(first + 1 - (window or seen), 0)] = np.nan  # nor what no window reaches
    sequences = Sequences(rig, seen + 3)
    if window:
        pages = len(KvCache.place_ring(Parts(), window, kv_heads, head_dim).keys)
        keys, values = (sequences.put_ring(each[None], pages) for each in rows)
    else:
        keys, values = (sequences.put_rows(each[None]) for each in rows)
    cache = KvCache(keys, keys if rank else values, head_dim, kv_type, rank, window)
    queries, sink_scores = rig.put(q.reshape(tokens, -1)), None if sinks is None else rig.put(sinks)
    blocks = random_selection(rig, first, tokens, top_blocks, ratio) if top_blocks else ()
    selection = Selection(rig.put(blocks), ratio) if top_blocks else None
    places = sequences.at(first, tokens)
    out = attend(rig.queue, queries, cache, places, scale, sink_scores, selection=selection)

    scores = np.einsum("thd,hsd->hts", q, k) * scale
    ages = first + np.arange(tokens)[:, None] - np.arange(seen)
    scores[:, (ages < 0) | (ages >= (window or seen))] = -np.inf
    for token, chosen in enumerate(blocks):
        unfinished = (first + token + 1) // ratio
        scores[:, token, ~np.isin(np.arange(seen) // ratio, [*chosen, unfinished])] = -np.inf
    masses = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    if sinks is not None:
        masses = np.logaddexp(masses, sinks[:, None, None])
    expected = np.einsum("hts,hsd->thd", np.exp(scores - masses), k[..., :rank] if rank else v)
    # On matrix cores, both the queries and the weights are rounded to halves.
    in_tiles = tokens > 8 or rank or head_dim > 256
    uses_halves = rig.queue.traits.matrix_cores and not precise and in_tiles
    limit = 2 * cases.HALF_ERROR if uses_halves else cases.FLOAT_ERROR
    actual = rig.get(out.values).reshape(expected.shape)
    assert relative_error(actual, expected) < limit
    return actual


@pytest.mark.parametrize("shape", [(256, 270, 2, 2, 40), (257, 0, 1, 1, 128)], ids=str)
def test_a_prompt_widens_an_8_bit_cache_where_there_is_room(rig, monkeypatch, shape):
    if not rig.queue.traits.matrix_cores:
        pytest.skip("Only matrix cores need halves")
    monkeypatch.setattr(kv_cache, "_WIDENING_BLOCKS", 3)
    submit, launched, results = rig.queue.submit, [], []
    monkeypatch.setattr(rig.queue, "submit", lambda each: launched.append(each) or submit(each))
    for has_room in (False, True):
        monkeypatch.setattr(rig.memory, "has_spare", lambda *sizes, answer=has_room: answer)
        rig.rng = np.random.default_rng(1)
        results.append(check_attention(rig, False, "q8_0", shape))
    templates = [each.kernel.template for each in launched]
    assert templates == ["attend_tiles", "widen_cache", "attend_tiles"]
    np.testing.assert_array_equal(*results)


def normalized(x, gain, epsilon):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + epsilon) * gain


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize(("head_dim", "rope_dims", "adjacent"), [(72, 20, False), (32, 32, True)])
def test_rope_store_with_biases_and_part_of_a_head(rig, kv_type, head_dim, rope_dims, adjacent):
    tokens, counts, first = 3, (6, 2, 2), 2
    inputs = [rig.normal(tokens, count, head_dim) for count in counts]
    biases = [rig.normal(count, head_dim) for count in counts]
    gains = [rig.normal(head_dim), rig.normal(head_dim)]
    angles = rig.rng.uniform(0, 7, (tokens, rope_dims // 2))
    sequences = Sequences(rig, first + tokens)
    cache = empty_cache(sequences, counts[1], head_dim, kv_type)
    arrays = [rig.put(each.reshape(tokens, -1)) for each in inputs]
    where = sequences.at(first, tokens), rotations(rig, angles)
    norms, flat = HeadNorms(*map(rig.put, gains), 0.01), [rig.put(b.ravel()) for b in biases]
    rope_store(rig.queue, *arrays, cache, *where, adjacent, norms, flat)

    q, k, v = (x + bias for x, bias in zip(inputs, biases, strict=True))
    q, k = normalized(q, gains[0], 0.01), normalized(k, gains[1], 0.01)
    for x in (q, k):
        x[..., :rope_dims] = rotated(x[..., :rope_dims], angles, adjacent)
    assert relative_error(rig.get(arrays[0]).reshape(q.shape), q) < cases.FLOAT_ERROR
    for array, expected in (cache.keys, k), (cache.values, v):
        rows = by_token(sequences, array)[first : first + tokens]
        if kv_type == "f16":
            assert relative_error(rows, expected) < cases.HALF_ERROR
        else:
            assert relative_error(byte_values(rows, head_dim), expected) < cases.Q8_ERROR


def test_rope_store_with_a_norm_of_the_values(rig):
    q, k, v = rig.normal(3, 2, 1, 512)
    gains, angles = rig.normal(3, 512), rig.rng.uniform(0, 7, (2, 256))
    sequences = Sequences(rig, 2)
    cache, where = empty_cache(sequences, 1, 512), (sequences.at(0, 2), rotations(rig, angles))
    queries, keys, values = (rig.put(each[:, 0]) for each in (q, k, v))
    norms = HeadNorms(rig.put(gains[0]), rig.put(gains[1]), 0.01, rig.put(gains[2]))
    rope_store(rig.queue, queries, keys, values, cache, *where, False, norms)
    borrowing, none = rig.put(q[:, 0]), keys.view((2, 0))
    rope_store(rig.queue, borrowing, none, none, cache, *where, False, norms)

    np.testing.assert_array_equal(rig.get(borrowing), rig.get(queries))
    expected = rotated(normalized(k, gains[1], 0.01), angles, False), normalized(v, gains[2], 0.01)
    for array, rows in zip((cache.keys, cache.values), expected, strict=True):
        assert relative_error(by_token(sequences, array)[:2], rows) < cases.HALF_ERROR


def test_mla_store(rig):
    tokens, heads, rank, rope_dims, first = 3, 8, 88, 72, 254
    absorbed, turning = rig.normal(tokens, heads, rank), rig.normal(tokens, heads, rope_dims)
    keys, gain = rig.normal(tokens, 1, rank + rope_dims), rig.normal(rank)
    angles = rig.rng.uniform(0, 7, (tokens, rope_dims // 2))
    sequences = Sequences(rig, first + tokens)
    page = sequences.empty_rows((1, PAGE_TOKENS, rank + rope_dims), np.float16)
    cache = KvCache(page, page, rank + rope_dims, latent_rank=rank)
    where = sequences.at(first, tokens), rotations(rig, angles)
    inputs = [rig.put(each.reshape(tokens, -1)) for each in (absorbed, turning, keys)]
    queries = rig.memory.take((tokens, heads * cache.head_dim))
    mla_store(rig.queue, *inputs, rig.put(gain), 0.01, cache, *where, queries)

    expected = np.concatenate([absorbed, rotated(turning, angles, adjacent=True)], -1)
    assert relative_error(rig.get(queries).reshape(expected.shape), expected) < cases.FLOAT_ERROR
    parts = normalized(keys[..., :rank], gain, 0.01), rotated(keys[..., rank:], angles, True)
    rows, written = by_token(sequences, page)[:, 0], np.s_[first : first + tokens]
    assert relative_error(rows[written], np.concatenate(parts, -1)[:, 0]) < cases.HALF_ERROR
    assert np.isnan(np.delete(rows, written, axis=0)).all()
