"""Launches that do the work of the next one too. Each must give the bits of the two apart."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from ds4run.launch import moe
from ds4run.launch.activations import Activations
from ds4run.launch.attention import HeadNorms, attend, plan_rope_store
from ds4run.launch.dense import linear, rms_norm
from ds4run.launch.grouped_linear import FixedRoute, Stack, grouped_linear
from ds4run.launch.kv_cache import KvCache
from ds4run.launch.routing import Route, Router, route
from tests.kernels.test_attention import byte_rows, page_shape
from tests.support.paging import Sequences


@pytest.fixture
def launches(rig):
    """The templates of the kernels that reach the GPU."""
    if not rig.queue.traits.gpu:
        pytest.skip("the CPU's launches cost nothing")
    rig.backend.traits = replace(rig.backend.traits, takes_tails=True)
    names, launch = [], rig.backend.launch

    def noted(kernel, *rest):
        names.append(kernel.template)
        launch(kernel, *rest)

    with mock.patch.object(rig.backend, "launch", noted):
        yield names


def assert_recording_agrees(rig, launches, work, apart, fused):
    """A recording cannot allocate, so it takes the arrays of the plain run again."""
    taken, take = [], rig.memory.take
    with mock.patch.object(rig.memory, "take", lambda *a: taken.append(take(*a)) or taken[-1]):
        work()
    expected = [rig.get(array) for array in taken]
    assert launches == apart
    launches.clear()
    with mock.patch.object(rig.memory, "take", side_effect=taken):
        recording = rig.queue.record(rig.backend, work)
    assert launches == fused
    for _ in range(2):  # the count of arrivals must be zero again
        for array in taken:
            rig.backend.write(array.address, np.full(array.nbytes, 0xFF, np.uint8))
        recording.run()
        for array, values in zip(taken, expected, strict=True):
            assert rig.get(array).tobytes() == values.tobytes()
    recording.release()


def expert_table(rig, kind, experts, rows, columns):
    """Each expert has one matrix, which serves for all three."""
    addresses = [rig.matrix(kind, rows, columns)[0].blocks.address for _ in range(experts)]
    return rig.put(np.repeat(np.array(addresses, np.uint64)[:, None], 3, axis=1))


def quantized(rig, x):
    x.in_layout(rig.queue, "Q8Row")
    return x


def test_a_product_takes_a_norm_and_a_router_its_choice(rig, launches):
    projection, gate = rig.matrix(Q.Q4_K, 1056, 256)[0], rig.matrix(Q.F32, 70, 1056)[0]
    x, gain = quantized(rig, rig.activations(rig.normal(1, 256))), rig.put(rig.normal(1056))
    router = Router(6, "sigmoid", rig.put(rig.normal(70)))
    launches.clear()

    def work():
        h = rms_norm(rig.queue, linear(rig.queue, x, projection), gain, 1e-6)
        route(rig.queue, linear(rig.queue, h, gate), router)

    apart = ["matvec", "rms_norm", "matvec", "route"]
    assert_recording_agrees(rig, launches, work, apart, ["matvec", "matvec"])


def test_the_experts_sum_takes_a_norm(rig, launches):
    shape = moe.ExpertShape(3, 96, 64, Q.Q8_0, Q.Q8_0, Q.Q8_0)
    table, gain = expert_table(rig, Q.Q8_0, 3, 96, 64), rig.put(rig.normal(96))
    chosen = Route(rig.put(np.array([[2, 0]], np.int32)), rig.put(rig.normal(1, 2)))
    mid, x = quantized(rig, rig.activations(rig.normal(2, 64))), rig.put(rig.normal(1, 96))
    launches.clear()

    def work():
        residual = rms_norm(rig.queue, x, gain, 1e-6).values
        moe.add_down(rig.queue, shape, table, chosen, mid, residual, 0.5)
        rms_norm(rig.queue, residual, gain, 1e-6)

    apart = ["rms_norm", "expert_down", "rms_norm"]
    assert_recording_agrees(rig, launches, work, apart, apart[:2])


def test_several_tokens_have_no_tails(rig, launches):
    matrix, gain = rig.matrix(Q.F32, 32, 32)[0], rig.put(rig.normal(32))
    x = rig.activations(rig.normal(2, 32))

    def work():
        rms_norm(rig.queue, linear(rig.queue, x, matrix), gain, 1e-6)

    assert_recording_agrees(rig, launches, work, ["matvec", "rms_norm"], ["matvec", "rms_norm"])


@pytest.mark.parametrize("tokens", [1, 10])
@pytest.mark.parametrize("columns", [64, 4096], ids=["narrow teams", "wide teams"])
def test_experts_quantize_their_results(rig, launches, tokens, columns):
    stack = Stack(expert_table(rig, Q.Q4_0, 2, 48, columns), (Q.Q4_0,), 48, columns)
    groups = FixedRoute.of(rig.queue, rig.put(np.tile(np.arange(2, dtype=np.int32), (tokens, 1))))
    x, out = rig.put(rig.normal(tokens, 2 * columns)), rig.memory.take((tokens, 96))
    fused = grouped_linear(rig.queue, x, stack, groups, out).in_layout(rig.queue, "Q8Row")
    assert launches.count("quantize") == 1  # of the input
    apart = Activations(out).in_layout(rig.queue, "Q8Row")
    np.testing.assert_array_equal(rig.get(fused), rig.get(apart))


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize(
    ("spans", "padding", "heads", "head_dim", "adjacent"),
    [
        ([(0, 0, 1)], 0, 4, 64, True),
        ([(0, 64, 1)], 0, 40, 64, False),
        ([(0, 299, 1)], 0, 16, 128, False),
        ([(0, 253, 8)], 0, 4, 128, True),
        ([(1, 62, 3), (0, 0, 2)], 0, 6, 64, False),
        ([(0, 127, 3)], 1, 2, 64, False),
        ([(1, 572, 8)], 0, 34, 64, False),  # a block has several splits
    ],
    ids=str,
)
def test_a_few_tokens_are_rotated_by_their_attention(
    rig, launches, kv_type, spans, padding, heads, head_dim, adjacent
):
    if not rig.queue.traits.matrix_cores:
        pytest.skip("only the kernel for matrix cores does that")
    queue, sequences = rig.queue, Sequences(rig, 600, count=2)
    tokens = sum(count for _, _, count in spans)
    earlier = rig.normal(8, 600, head_dim).astype(np.float16)
    if kv_type == "q8_0":
        earlier = byte_rows(earlier, (8, 600, page_shape(2, head_dim, kv_type)[2]))
    earlier = earlier.reshape(2, 2, 2, 600, -1)
    for sequence, start, _ in spans:
        earlier[:, sequence, :, start:] = np.nan
    inputs = [rig.normal(tokens + padding, count * head_dim) for count in (heads, 2, 2)]
    rotations = rig.put(rig.normal(tokens + padding, head_dim // 2, 2))
    norms = HeadNorms(rig.put(rig.normal(head_dim)), rig.put(rig.normal(head_dim)), 0.01)
    if adjacent:
        norms = replace(norms, key=None, value=norms.key)

    def results(fused):
        cache = KvCache(*(sequences.put_rows(each) for each in earlier), head_dim, kv_type)
        (q, k, v), places = map(rig.put, inputs), sequences.places(*spans, padding=padding)
        rope = plan_rope_store(queue, q, k, v, cache, places, rotations, adjacent, norms)
        launches.clear()
        if not fused:
            queue.submit(rope)
        out = attend(queue, q, cache, places, 0.1, rope=rope if fused else None)
        assert ("rope_store" in launches) != fused
        rows = (sequences.get_rows(each).view("u2") for each in (cache.keys, cache.values))
        return rig.get(out.values)[:tokens], *rows

    together, apart = results(True), results(False)
    assert np.isfinite(apart[0]).all()
    for found, expected in zip(together, apart, strict=True):
        np.testing.assert_array_equal(found, expected)
