"""In a pass of few tokens, each has the bits that it gets alone."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from ds4run.backends.formats import Scaled, matvec_shapes
from ds4run.launch import moe
from ds4run.launch.activations import FEW_TOKENS, Activations, dot_layout
from ds4run.launch.dense import linear, matvec, rms_norm
from ds4run.launch.fused_linear import JointMatrices, linears
from ds4run.launch.gates import Glu
from ds4run.launch.grouped_linear import FixedRoute, Stack, gated_linear, grouped_linear
from ds4run.launch.hyper_connections import HyperConnection, collapse, merge
from ds4run.launch.routing import SCORINGS, Route, Router, route
from ds4run.launch.scaled import row_addresses, scaled_matrices
from ds4run.synthetic import random_blocks
from tests.kernels import cases
from tests.support.rig import relative_error

COUNTS = (2, 3, 5, FEW_TOKENS)


def assert_as_alone(compute, *inputs, counts=COUNTS):
    """`compute` takes arrays with a row for each token, and returns one."""
    alone = [compute(*(rows[[token]] for rows in inputs)) for token in range(max(counts))]
    expected = np.concatenate(alone)
    assert np.isfinite(expected).all() and expected.any()
    for count in counts:
        together = compute(*(rows[:count] for rows in inputs))
        np.testing.assert_array_equal(together.view("u4"), expected[:count].view("u4"))


def addresses(rig, kind, count, rows, columns):
    """What a table points at, for so many random matrices."""
    if not isinstance(kind, Scaled):
        blocks = random_blocks(kind, (count, rows, columns), columns**-0.5, rig.rng)
        return row_addresses(rig.put(blocks))
    codes = rig.put(rig.rng.integers(0, 127, (count, rows, columns), np.uint8))
    scales = rig.put(rig.rng.uniform(5e-4, 1e-3, (count, rows, 1)).astype(np.float32))
    return row_addresses(rig.put(scaled_matrices(row_addresses(codes), scales, (1, columns))))


@cases.every_format
@cases.both_precisions
def test_linear_with_every_shape_of_team(rig, kind, precise):
    rig.queue.precise = precise
    matrix, _ = rig.matrix(kind, 7, cases.ragged_width(kind, 1100))

    def product(shape):
        def compute(x, residual):
            out, own = rig.put(residual), shape if len(x) > 1 else None
            matvec(rig.queue, rig.activations(x), matrix, out, 0.3, True, team_shape=own)
            return rig.get(out)

        return compute

    inputs = rig.normal(FEW_TOKENS, matrix.columns), rig.normal(FEW_TOKENS, 7)
    for shape in matvec_shapes(kind, dot_layout(rig.queue, kind)):
        assert_as_alone(product(shape), *inputs, counts=(3, FEW_TOKENS))


@pytest.mark.parametrize(
    ("kind", "rows", "columns"),
    [(Q.F32, 5, 4104), (Q.F16, 300, 2048), (Q.Q8_0, 8201, 32), (Q.Q4_K, 3, 16384)],
    ids=["a router", "teams of several warps", "a head", "long rows"],
)
def test_linear_of_any_size(rig, kind, rows, columns):
    matrix, _ = rig.matrix(kind, rows, columns)

    def compute(x):
        return rig.get(linear(rig.queue, rig.activations(x), matrix))

    assert_as_alone(compute, rig.normal(FEW_TOKENS, columns))


def joint_matrices(rig):
    """Five of them in two formats, and their values side by side."""
    (first, first_values), (second, second_values) = (
        rig.matrix(kind, rows, 256) for kind, rows in ((Q.Q4_K, 171), (Q.F16, 9))
    )
    parts = [(0, range(128)), (1, range(9)), (0, range(128, 132)), (0, range(132, 168))]
    parts.append((0, range(168, 171)))
    values = [(first_values, second_values)[index][rows] for index, rows in parts]
    return JointMatrices([first, second], parts), np.concatenate(values)


def test_linears_after_a_norm(rig):
    (weights, _), gain = joint_matrices(rig), rig.put(rig.normal(256))

    def compute(x):
        results = linears(rig.queue, rms_norm(rig.queue, rig.put(x), gain, 1e-6), weights)
        return np.hstack([rig.get(result) for result in results])

    assert_as_alone(compute, rig.normal(FEW_TOKENS, 256))


@pytest.mark.parametrize("tokens", [1, 7, 32, 40, 70])
def test_linears_give_each_matrix_its_own_result(rig, tokens):
    """Tiles can cut their result at row 128, and need another launch from row 132."""
    rig.tune(narrow_pairs=64)
    (weights, values), x = joint_matrices(rig), cases.exact_in_8_bits(rig.rng, tokens, 256)
    results = [rig.get(result) for result in linears(rig.queue, rig.activations(x), weights)]
    assert [result.shape[1] for result in results] == [128, 9, 4, 36, 3]
    assert relative_error(np.hstack(results), x @ values.T) < cases.HALF_ERROR


def assert_experts_as_alone(rig, shape, counts, lone_tokens=1):
    rig.tune(lone_tokens=lone_tokens)
    sizes = (shape.hidden, shape.dim), (shape.hidden, shape.dim), (shape.dim, shape.hidden)
    kinds = shape.gate, shape.up, shape.down
    columns = [addresses(rig, kind, 4, *size) for kind, size in zip(kinds, sizes, strict=True)]
    table = rig.put(np.stack(columns, axis=1))
    # Expert 0 has ten pairs, which is more than one group, 1 has five, 2 has one and 3 has none.
    ids = np.array([[0, 1], [1, 0], [0, 0], [2, 0], [0, 1], [0, 0], [1, 0], [0, 1]], np.int32)

    def compute(x, ids, weights, residual):
        out, chosen = rig.put(residual), Route(rig.put(ids), rig.put(weights))
        moe.add_experts(rig.queue, shape, table, rig.activations(x), chosen, out, 0.7)
        return rig.get(out)

    x, residual = rig.normal(2, FEW_TOKENS, shape.dim)
    assert_as_alone(compute, x, ids, rig.normal(FEW_TOKENS, 2), 0.01 * residual, counts=counts)


@cases.every_format
@cases.both_precisions
def test_experts(rig, kind, precise):
    rig.queue.precise = precise
    dim, hidden = cases.ragged_width(kind, 160), cases.ragged_width(kind, 100)
    assert_experts_as_alone(rig, moe.ExpertShape(4, dim, hidden, kind, kind, kind), [FEW_TOKENS])


@cases.both_precisions
@pytest.mark.parametrize(
    "kinds",
    [(Q.Q8_0, Q.Q4_0, Q.F16), (Scaled.INT8,) * 3, (Scaled.FP8,) * 3],
    ids=["three formats", "int8", "fp8"],
)
def test_other_experts(rig, kinds, precise):
    rig.queue.precise = precise
    assert_experts_as_alone(rig, moe.ExpertShape(4, 1056, 32, *kinds, clamp=1.5), COUNTS)


@pytest.mark.parametrize("down", [Q.Q6_K, Q.Q8_0], ids=lambda kind: kind.name)
def test_experts_that_form_no_groups(rig, down):
    shape = moe.ExpertShape(4, 256, 256, Q.Q4_K, Q.Q4_K, down)
    assert_experts_as_alone(rig, shape, COUNTS, lone_tokens=FEW_TOKENS)


def stack_of(rig, kinds, groups, rows, columns):
    table = np.zeros((groups, 3), np.uint64)
    for matrix, kind in enumerate(kinds):
        table[:, matrix] = addresses(rig, kind, groups, rows, columns)
    return Stack(rig.put(table), kinds, rows, columns)


def every_group(rig, tokens, groups):
    return FixedRoute.of(rig.queue, rig.put(np.tile(np.arange(groups, dtype="i4"), (tokens, 1))))


@pytest.mark.parametrize("kind", [Q.F16, Q.Q8_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("lone_tokens", [1, FEW_TOKENS])
def test_grouped_and_gated_linear(rig, kind, lone_tokens):
    rig.tune(lone_tokens=lone_tokens)
    groups, mlp = stack_of(rig, (kind,), 3, 32, 544), stack_of(rig, (kind, kind), 1, 21, 96)

    def compute(x):
        out = rig.memory.take((len(x), 96))
        grouped_linear(rig.queue, rig.put(x), groups, every_group(rig, len(x), 3), out)
        everyone = every_group(rig, len(x), 1)
        return rig.get(gated_linear(rig.queue, Activations(out), mlp, everyone, Glu()).values)

    assert_as_alone(compute, rig.normal(FEW_TOKENS, 3 * 544))


@pytest.mark.parametrize("scoring", SCORINGS)
def test_routing_weights(rig, scoring):
    router = Router(6, scoring, rig.put(rig.normal(72)))

    def compute(logits):
        return rig.get(route(rig.queue, rig.put(logits), router).weights)

    assert_as_alone(compute, rig.normal(FEW_TOKENS, 72))


def test_hyper_connections(rig):
    fn, base, scale = rig.matrix(Q.F16, 24, 4 * 1032)[0], rig.normal(24), rig.normal(3)
    weights = HyperConnection(fn, rig.put(base), rig.put(scale), 5, 1e-6, 1e-6)
    gain = rig.put(rig.normal(1032))

    def compute(x):
        streams = rig.put(x)
        collapsed, mixing = collapse(rig.queue, streams, weights, gain)
        merge(rig.queue, streams, collapsed.values, mixing)
        return rig.get(streams)

    assert_as_alone(compute, rig.normal(FEW_TOKENS, 4 * 1032))
