"""The routed-expert layer in both regimes, with every expert resident."""

from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from ds4run.backends.formats import FLOAT_FORMATS, FORMATS
from ds4run.backends.tuning import CHOICES
from ds4run.experts.layer import RoutedExperts
from ds4run.experts.store import ResidentExperts
from ds4run.experts.tensors import ExpertLayer
from ds4run.launch.moe import ExpertShape
from ds4run.launch.routing import HOT_ROWS, Route
from ds4run.progress import silent
from tests.kernels import cases
from tests.support.references import reference_experts
from tests.support.rig import relative_error

# Activations are quantized twice, and SwiGLU multiplies two inexact products.
Q8_LAYER_ERROR = 3 * cases.Q8_ERROR


def layer_error(rig, shape, ids, x=None, hot_rows=HOT_ROWS):
    rig.tune(hot_rows=hot_rows)
    x = rig.normal(len(ids), shape.dim) if x is None else x
    gate, up = (
        rig.weights(kind, shape.count, shape.hidden, shape.dim) for kind in (shape.gate, shape.up)
    )
    down = rig.weights(shape.down, shape.count, shape.dim, shape.hidden)
    tensors = tuple(
        SimpleNamespace(data=blocks, nbytes=blocks.nbytes) for blocks, _ in (gate, up, down)
    )
    layer = ExpertLayer(0, shape, tensors)
    store = ResidentExperts([layer])
    store.load(rig.backend, silent)

    weights = rig.rng.uniform(0.2, 1, ids.shape).astype(np.float32)
    matrices = gate[1], up[1], down[1]
    expected = 0.5 * reference_experts(x, ids, weights, *matrices, shape.clamp, shape.gelu)
    residual = (np.abs(expected).mean(-1, keepdims=True) * rig.normal(*x.shape)).astype(np.float32)
    out = rig.put(residual)
    experts = RoutedExperts(rig.queue, store, rig.put(np.zeros(2, np.uint64)))
    route = Route(rig.put(ids.astype(np.int32)), rig.put(weights))
    experts.add(layer, rig.activations(x), route, out, scale=0.5)
    return relative_error(rig.get(out) - residual.astype(np.float64), expected)


def hot_and_cold(tokens):
    """With many tokens, experts 2 and 3 are hot, 0 is cold, and 1 is never chosen."""
    return np.array([[2, 0] if token % 6 == 1 else [3, 2] for token in range(tokens)])


def ragged_shape(kind):
    dim, hidden = cases.ragged_width(kind, 200), cases.ragged_width(kind, 100)
    return ExpertShape(4, dim, hidden, kind, kind, kind)


def limit_for(precise, *kinds):
    exact = precise or all(kind in FLOAT_FORMATS for kind in kinds)
    return cases.FLOAT_ERROR if exact else Q8_LAYER_ERROR


@cases.every_format
@cases.both_precisions
@pytest.mark.parametrize("tokens", [1, 5, 33])
def test_one_format(rig, kind, precise, tokens):
    rig.queue.precise = precise
    assert layer_error(rig, ragged_shape(kind), hot_and_cold(tokens)) < limit_for(precise, kind)


@cases.every_format
def test_one_format_pair_by_pair(rig, kind):
    """As NVIDIA takes a few tokens. Some formats have another kernel for that than for one."""
    rig.tune(lone_tokens=2)
    assert layer_error(rig, ragged_shape(kind), hot_and_cold(2)) < limit_for(False, kind)


@cases.every_format
def test_one_format_in_wide_tiles(rig, kind):
    rig.tune(narrow_pairs=0)
    assert layer_error(rig, ragged_shape(kind), hot_and_cold(33)) < limit_for(False, kind)


@cases.every_format
@pytest.mark.parametrize(("tokens", "precise"), [(1, False), (1, True), (33, False)])
def test_three_formats_with_a_clamp(rig, kind, tokens, precise):
    rig.queue.precise = precise
    kinds = [FORMATS[(FORMATS.index(kind) + step) % len(FORMATS)] for step in range(3)]
    shape = ExpertShape(4, 256, 256, *kinds, clamp=1.0)
    assert layer_error(rig, shape, hot_and_cold(tokens)) < limit_for(precise, *kinds)


@pytest.mark.parametrize("tokens", [1, 11, 33])
def test_fused_clamp(rig, tokens):
    shape = ExpertShape(4, 64, 40, Q.F16, Q.F16, Q.F16, clamp=0.5)
    assert layer_error(rig, shape, hot_and_cold(tokens)) < cases.FLOAT_ERROR


@pytest.mark.parametrize("up", [Q.F16, Q.BF16], ids=["fused", "apart"])
@pytest.mark.parametrize("tokens", [1, 33])
def test_gelu(rig, tokens, up):
    shape = ExpertShape(4, 64, 40, Q.F16, up, Q.F16, gelu=True)
    assert layer_error(rig, shape, hot_and_cold(tokens)) < cases.FLOAT_ERROR


@pytest.mark.parametrize("tokens", [1, 64])
def test_the_last_of_512_experts_twice_for_one_token(rig, tokens):
    shape = ExpertShape(512, 32, 16, Q.F16, Q.F16, Q.F16)
    assert layer_error(rig, shape, np.tile([511, 0, 511], (tokens, 1))) < cases.FLOAT_ERROR


def test_only_hot_experts(rig):
    """Each fills one block of tokens, and starts another."""
    rig.tune(narrow_pairs=0)
    shape = ExpertShape(2, 160, 96, Q.Q8_0, Q.Q8_0, Q.Q8_0)
    assert layer_error(rig, shape, np.tile([1, 0], (131, 1))) < Q8_LAYER_ERROR


@pytest.mark.parametrize(
    ("hot_rows", "block_tokens"),
    list(zip(CHOICES["hot_rows"], CHOICES["block_tokens"], strict=True)),
)
def test_every_size_of_tile_and_of_hotlist(rig, hot_rows, block_tokens):
    """The experts' pairs end on each side of a threshold, a tile of 16 and a band of 32."""
    rig.tune(block_tokens=block_tokens)
    counts = [hot_rows - 1, hot_rows, 16, 17, 32, 33, 65, 97]
    ids = rig.rng.permutation(np.repeat(np.arange(len(counts)), counts))[:, None]
    shape = ExpertShape(len(counts), 72, 24, Q.F16, Q.F16, Q.F16)
    assert layer_error(rig, shape, ids, hot_rows=hot_rows) < cases.FLOAT_ERROR


def test_every_size_of_narrow_tile(rig):
    counts = [1, 15, 16, 17, 31, 32, 33, 65]
    ids = rig.rng.permutation(np.repeat(np.arange(len(counts)), counts))[:, None]
    shape = ExpertShape(len(counts), 160, 96, Q.Q8_0, Q.Q8_0, Q.Q8_0)
    limit = 3 * cases.HALF_ERROR if rig.queue.traits.matrix_cores else Q8_LAYER_ERROR
    assert layer_error(rig, shape, ids) < limit


@pytest.mark.parametrize("kind", [Q.F16, Q.Q8_0], ids=lambda kind: kind.name)
def test_every_size_of_group_in_a_step(rig, kind):
    """Its 288 pairs are more than a block scans at once."""
    counts = [*range(1, 10), 16, 17, 210]
    ids = rig.rng.permutation(np.repeat(np.arange(len(counts)), counts)).reshape(32, 9)
    shape = ExpertShape(len(counts), 64, 96, kind, kind, kind)
    assert layer_error(rig, shape, ids) < limit_for(False, kind)


def test_more_chosen_experts_than_a_block_has_teams(rig):
    shape = ExpertShape(32, 24, 520, Q.F16, Q.F16, Q.F16)
    assert layer_error(rig, shape, rig.rng.permutation(32)[None, :19]) < cases.FLOAT_ERROR


def test_more_than_65535_pairs(rig):
    ids = rig.rng.integers(0, 3, (8200, 8))
    ids[-1, -1] = 3
    shape = ExpertShape(4, 32, 8, Q.F16, Q.F16, Q.F16)
    assert layer_error(rig, shape, ids) < cases.FLOAT_ERROR


@pytest.mark.parametrize("tokens", [1, 64])
def test_activations_past_the_range_of_halves(rig, tokens):
    shape = ExpertShape(4, 256, 96, Q.Q4_K, Q.Q4_K, Q.Q8_0)
    x = 1e5 * rig.normal(tokens, 256)
    assert layer_error(rig, shape, hot_and_cold(tokens), x) < Q8_LAYER_ERROR


@pytest.mark.parametrize("blocks", [1, 32])
def test_the_members_of_a_group_divide_its_rows(rig, blocks, monkeypatch):
    """With these few blocks, each has several turns of rows, or a share that is no whole one."""
    monkeypatch.setattr("ds4run.launch.projection._GROUPED_BLOCKS", blocks)
    counts = [1, 2, 3, 7, 11]
    ids = rig.rng.permutation(np.repeat(np.arange(len(counts)), counts)).reshape(12, 2)
    shape = ExpertShape(len(counts), 288, 224, Q.Q8_0, Q.Q8_0, Q.Q8_0)
    assert layer_error(rig, shape, ids) < Q8_LAYER_ERROR
