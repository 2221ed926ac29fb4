from functools import cache

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from ds4run import tensor_types
from ds4run.backends.formats import FLOAT_FORMATS, FORMATS
from ds4run.launch.activations import Activations, dot_tokens
from ds4run.launch.dense import Matrix, add_norm, dequantize, linear, rms_norm
from ds4run.launch.memory import Arena
from ds4run.tensor_types import F8_E4M3, GGML_QUANT_SIZES, Q2_0
from tests.kernels import cases
from tests.support import ggml
from tests.support.rig import relative_error


@cases.every_format
def test_dequantize_equals_gguf(rig, kind):
    matrix, expected = rig.matrix(kind, 3, cases.ragged_width(kind, 8500))
    np.testing.assert_array_equal(rig.get(dequantize(rig.queue, matrix, scale=2.0)), 2 * expected)


@cache
def quantized_by_llama_cpp(kind):
    """Rows of many sizes, some with outliers, offsets or blocks of zeros."""
    rng = np.random.default_rng(0)
    values = rng.standard_t(3, (8, 512)) * np.geomspace(1e-3, 30, 8)[:, None]
    values[3] += 0.2
    values[4, 64:320] = 0
    return ggml.quantize(values, kind, importance=rng.uniform(0.1, 1, 512))


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.thorough] * (kind in ggml.SLOW_TO_START))
        for kind in FORMATS
    ],
    ids=lambda kind: kind.name,
)
def test_dequantize_equals_gguf_on_what_llama_cpp_quantized(rig, kind):
    blocks = quantized_by_llama_cpp(kind)
    actual = rig.get(dequantize(rig.queue, Matrix(rig.put(blocks), kind)))
    # Q2_0's one step is a block's largest value, so most of the others become zero.
    assert np.count_nonzero(actual) > actual.size / (16 if kind == Q2_0 else 2)
    np.testing.assert_array_equal(actual, tensor_types.dequantize(blocks, kind))


@cases.every_format
@cases.both_precisions
@pytest.mark.parametrize(
    ("tokens", "rows", "width"),
    [(1, 37, 4500), (1, 67, 1100), (6, 41, 200), (37, 139, 700), (69, 41, 300)],
)
def test_linear(rig, kind, precise, tokens, rows, width):
    rig.queue.precise = precise
    rig.tune(float_dot_products=0, narrow_pairs=64)
    matrix, weights = rig.matrix(kind, rows, cases.ragged_width(kind, width))
    x = rig.normal(tokens, matrix.columns)
    actual = rig.get(linear(rig.queue, rig.activations(x), matrix))
    assert relative_error(actual, x @ weights.T) < cases.product_error(kind, precise)


@pytest.mark.parametrize("tokens", [1, 40])
def test_an_input_is_converted_again_once_the_scope_of_its_conversion_has_ended(rig, tokens):
    rig.queue.scratch = scratch = Arena(rig.backend.allocate(1 << 20), 1 << 20)
    matrix, _ = rig.matrix(Q.Q8_0, 45, 512)
    x = rig.activations(rig.normal(tokens, 512))
    with scratch.scope():
        first = rig.get(linear(rig.queue, x, matrix))
    rig.backend.write(scratch.address, np.full(scratch.size, 0xFF, np.uint8))
    assert np.isfinite(first).all()
    np.testing.assert_array_equal(rig.get(linear(rig.queue, x, matrix)), first)


@cases.every_format
@pytest.mark.parametrize("tokens", [1, 19, 50, 131])
def test_linear_adds_no_error_to_that_of_its_input(rig, kind, tokens):
    rig.tune(narrow_pairs=64)
    matrix, weights = rig.matrix(kind, 45, 512)
    x, residual = cases.exact_in_8_bits(rig.rng, tokens, 512), rig.normal(tokens, 45)
    out = rig.put(residual)
    linear(rig.queue, rig.activations(x), matrix, scale=0.5, out=out, accumulate=True)
    tiled = rig.queue.traits.matrix_cores and tokens > dot_tokens(rig.queue.traits)
    rounds_weights = tiled and kind not in FLOAT_FORMATS
    limit = cases.HALF_ERROR if rounds_weights else cases.FLOAT_ERROR
    assert relative_error(rig.get(out), residual + 0.5 * x @ weights.T) < limit


@pytest.mark.parametrize("kind", [Q.F16, Q.Q8_0, Q.Q4_K, Q.Q6_K], ids=lambda kind: kind.name)
@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("case", ["past half's range", "near 3000", "block of zeros", "all zeros"])
def test_linear_with_extreme_activations(rig, kind, tokens, case):
    matrix, weights = rig.matrix(kind, 40, 512)
    x = rig.normal(tokens, 512)
    if case == "past half's range":
        x *= 1e6
    elif case == "near 3000":
        x[:, 32:64] += 3000
    else:
        x[:, slice(64, 96) if case == "block of zeros" else slice(None)] = 0
    actual = rig.get(linear(rig.queue, rig.activations(x), matrix))
    assert relative_error(actual, x @ weights.T) < cases.product_error(kind, precise=False)


@pytest.mark.parametrize("size", [1e-5, 1e-3, 5e3])
def test_f32_weights_keep_their_bits_on_matrix_cores(rig, size):
    rig.tune(float_dot_products=0)
    weights, x = size * rig.normal(40, 200), rig.normal(36, 200)
    matrix = Matrix(rig.put(weights.view(np.uint8)), Q.F32)
    actual = rig.get(linear(rig.queue, rig.activations(x), matrix))
    assert relative_error(actual, x @ weights.astype(np.float64).T) < cases.FLOAT_ERROR


# Where a block keeps its codes, and the byte that makes them largest.
LARGEST_CODES = {
    Q.Q8_0: (np.s_[2:], 0x80),
    Q.Q4_0: (np.s_[2:], 0xFF),
    Q.Q4_1: (np.s_[4:], 0xFF),
    Q.Q5_0: (np.s_[2:], 0xFF),
    Q.Q5_1: (np.s_[4:], 0xFF),
    Q2_0: (np.s_[2:], 0xFF),
    Q.Q1_0: (np.s_[2:], 0xFF),
    Q.Q2_K: (np.s_[16:80], 0xFF),
    Q.Q3_K: (np.s_[:96], 0xFF),
    Q.Q4_K: (np.s_[16:], 0xFF),
    Q.Q5_K: (np.s_[16:], 0xFF),
    Q.Q6_K: (np.s_[:192], 0xFF),
    Q.IQ4_NL: (np.s_[2:], 0x00),
    Q.IQ4_XS: (np.s_[8:], 0x00),
    Q.MXFP4: (np.s_[1:], 0x77),
    Q.NVFP4: (np.s_[4:], 0xFF),
}


@pytest.mark.parametrize("tokens", [1, 4, 33])
@pytest.mark.parametrize("kind", LARGEST_CODES, ids=lambda kind: kind.name)
def test_largest_codes_do_not_overflow(rig, kind, tokens):
    """Every code and every activation at its limit, which is where 16-bit sums would saturate."""
    blocks, _ = rig.weights(kind, 16, 256)
    place, byte = LARGEST_CODES[kind]
    blocks.reshape(-1, GGML_QUANT_SIZES[kind][1])[:, place] = byte
    x = np.full((tokens, 256), -127, np.float32)
    actual = rig.get(linear(rig.queue, rig.activations(x), Matrix(rig.put(blocks), kind)))
    expected = x @ tensor_types.dequantize(blocks, kind).astype(np.float64).T
    assert relative_error(actual, expected) < cases.HALF_ERROR


def decode_q8_rows(rig, activations):
    rows, columns = rig.get(activations.in_layout(rig.queue, "Q8Row")), activations.columns
    codes, floats = rows[:, :columns].view(np.int8), rows[:, columns:].copy().view(np.float32)
    if rig.backend.name.startswith("cuda") and columns % 256 == 0:  # see Q8Row::place_of
        codes = codes[:, [column ^ 0x70 if column & 128 else column for column in range(columns)]]
    if rig.queue.traits.gpu:
        scales, sums = floats[:, 0::2].repeat(16, axis=1), floats[:, 1::2]
    else:
        scales, sums, _ = np.split(floats, [columns // 32, 3 * columns // 32], axis=1)
        scales = scales.repeat(32, axis=1)
    return codes * scales.astype(np.float64), sums


@pytest.mark.parametrize("columns", [32, 96, 512, 1056])
def test_quantize(rig, columns):
    x = rig.normal(3, columns)
    x[1, :32] = 0
    decoded, sums = decode_q8_rows(rig, rig.activations(x))
    run = 16 if rig.queue.traits.gpu else 32
    half_step = np.repeat(np.abs(x).reshape(3, -1, run).max(-1), run, axis=1) / 254
    assert (np.abs(decoded - x) <= half_step * 1.0001).all()
    np.testing.assert_allclose(sums, decoded.reshape(3, -1, 16).sum(-1), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("tokens", "columns"), [(1, 40), (3, 1056), (70, 352)])
def test_rms_norm(rig, tokens, columns):
    x, gain = rig.normal(tokens, columns) * 0.01, rig.normal(columns)
    out = rms_norm(rig.queue, rig.put(x), rig.put(gain), epsilon=1e-4)
    expected = x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 1e-4) * gain
    assert relative_error(rig.get(out.values), expected) < cases.FLOAT_ERROR
    if columns % 32 == 0:
        decoded, _ = decode_q8_rows(rig, out)
        assert relative_error(decoded, expected) < cases.Q8_ERROR


@pytest.mark.parametrize(("tokens", "columns"), [(2, 1056), (40, 40)])
def test_rms_norm_of_groups(rig, tokens, columns):
    x, gain = rig.normal(tokens, 4, columns) * rig.normal(4, 1), rig.normal(4, columns)
    out = rms_norm(rig.queue, rig.put(x.reshape(tokens, -1)), rig.put(gain.ravel()), 1e-4, groups=4)
    expected = x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 1e-4) * gain
    assert relative_error(rig.get(out.values), expected.reshape(tokens, -1)) < cases.FLOAT_ERROR
    assert relative_error(decode_q8_rows(rig, out)[0], rig.get(out.values)) < cases.Q8_ERROR


@pytest.mark.parametrize("tokens", [2, 40])
def test_add_norm(rig, tokens):
    (x, residual), gain = rig.normal(2, tokens, 1032), rig.normal(1032)
    add_norm(rig.queue, out := rig.put(residual), rig.put(x), rig.put(gain), 0.1, scale=0.7)
    normed = x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 0.1) * gain
    assert relative_error(rig.get(out), 0.7 * (residual + normed)) < cases.FLOAT_ERROR


def test_wrong_arguments_raise_before_a_launch(rig):
    matrix, _ = rig.matrix(Q.Q8_0, 8, 64)
    with pytest.raises(ValueError, match="shape"):
        linear(rig.queue, rig.activations(rig.normal(1, 32)), matrix)
    with pytest.raises(TypeError, match="gain must be an array of float32"):
        rms_norm(rig.queue, rig.put(rig.normal(1, 8)), rig.put(np.ones(8, np.int32)), 1e-6)


def test_every_mxfp4_value_under_every_finite_scale(rig):
    nibbles = np.arange(16) | np.arange(16)[::-1] << 4
    blocks = np.array([[exponent, *nibbles] for exponent in range(252)], np.uint8)
    actual = rig.get(dequantize(rig.queue, Matrix(rig.put(blocks), Q.MXFP4)))
    np.testing.assert_array_equal(actual, gguf.dequantize(blocks, Q.MXFP4))


def test_every_nvfp4_value_under_every_scale(rig):
    nibbles = np.arange(8) | np.arange(8, 16) << 4
    blocks = np.hstack([np.arange(256).reshape(64, 4), np.tile(nibbles, (64, 4))]).astype(np.uint8)
    actual = rig.get(dequantize(rig.queue, Matrix(rig.put(blocks), Q.NVFP4)))
    np.testing.assert_array_equal(actual, gguf.dequantize(blocks, Q.NVFP4))


@pytest.mark.parametrize("width", [8, 40])
@pytest.mark.parametrize("tokens", [1, 40])
def test_every_f8_e4m3_value(rig, tokens, width):
    """Each code is alone in its row, so a product with ones is its value."""
    rig.tune(float_dot_products=0)
    codes = np.arange(256, dtype=np.uint8)
    blocks = np.zeros((256, width), np.uint8)
    blocks[codes, codes % width] = codes
    matrix, expected = Matrix(rig.put(blocks), F8_E4M3), tensor_types.dequantize(blocks, F8_E4M3)
    np.testing.assert_array_equal(rig.get(dequantize(rig.queue, matrix)), expected)
    ones = rig.activations(np.ones((tokens, width), np.float32))
    np.testing.assert_array_equal(rig.get(linear(rig.queue, ones, matrix))[-1], expected.sum(1))


@pytest.mark.parametrize("layout", ["Q8Row", "HalfRow"])
def test_pairs_of_absent_experts_are_left_alone(rig, layout):
    if layout == "HalfRow" and not rig.queue.traits.matrix_cores:
        pytest.skip("only matrix cores take halves")
    table, ids = np.array([[0, 0, 0], [8, 8, 8]], np.uint64), np.array([1, 0, 1], np.int32)
    x = Activations(rig.put(rig.normal(3, 64)), rig.put(table), rig.put(ids))
    untouched = (rig.get(x.in_layout(rig.queue, layout)) == 0xFF).all(axis=1)
    assert untouched.tolist() == [False, True, False]
