"""Checks of every weight format: decoding, dense products and routed experts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.formats import (
    FLOAT_FORMATS,
    FORMATS,
    ExpertFormat,
    Format,
    Scaled,
    dot_layouts,
    matvec_shapes,
    tile_widths,
)
from ds4run.doctor.trial import FLOAT_ERROR, HALF_ERROR, Q8_ERROR, Arrays, Check, Mode, Trial
from ds4run.launch import dense, moe
from ds4run.launch.routing import Route, padded_pairs
from ds4run.launch.scaled import row_addresses, scaled_matrices
from ds4run.launch.tiles import LEAST_SPLIT_COLUMNS, TILE_SIZE
from ds4run.tensor_types import F8_E4M3, dequantize

_EXPERTS, _DIM = 4, 256
_MANY_TOKENS = 33  # which every device sorts
_ROUNDING = 2.0**-23  # a fused multiply-add may change the last bit


def product_checks(modes: list[Mode]) -> Iterator[Check]:
    for weights in FORMATS:
        oracle = partial(_decode_with_numpy, weights)
        yield Check("decode", weights.name, partial(_decode, weights), _ROUNDING, oracle=oracle)
    for mode in modes:
        for kind in (*FORMATS, *Scaled):
            yield from _checks_of(kind, mode)
    yield Check("experts", "single steps", _steps, FLOAT_ERROR)


def _checks_of(weights: ExpertFormat, mode: Mode) -> Iterator[Check]:
    rounds = mode is not Mode.PRECISE and weights not in FLOAT_FORMATS
    if isinstance(weights, Format):
        limit = HALF_ERROR if rounds and mode is Mode.MATRIX else FLOAT_ERROR
        yield Check("dense", weights.name, partial(_dense, weights, mode), limit, mode)
    limit = 2 * Q8_ERROR if rounds else FLOAT_ERROR  # SwiGLU's output has a long tail
    yield Check("experts", weights.name, partial(_experts, weights, mode), limit, mode)


def _tune(trial: Trial, **settings: int) -> None:
    traits = trial.queue.traits
    trial.queue.traits = replace(traits, tuning=replace(traits.tuning, **settings))


def _decode(weights: Format, trial: Trial) -> Arrays:
    return trial.read(dense.dequantize(trial.queue, trial.matrix(weights, 5, 2304)))


def _decode_with_numpy(weights: Format, trial: Trial) -> Arrays:
    return [dequantize(trial.blocks(weights, 5, 2304), weights)]


def _dense(weights: Format, mode: Mode, trial: Trial) -> Arrays:
    """No size fills a whole number of tiles, or of a team's tokens and rows."""
    queue = trial.queue
    if mode is Mode.MATRIX:
        _tune(trial, float_dot_products=0, narrow_pairs=64)
        matrix = trial.matrix(weights, TILE_SIZE + 11, 2 * LEAST_SPLIT_COLUMNS)
        inputs = [trial.activations(width + 3, matrix.columns) for width in tile_widths(weights)]
        return trial.read(*(dense.linear(queue, x, matrix) for x in inputs))
    results: Arrays = []
    # By the mode and not by the queue, because the reference is always precise.
    layout = "FloatRow" if mode is Mode.PRECISE else dot_layouts(weights)[0]
    for shape in matvec_shapes(weights, layout):
        tokens, columns = (1, 2304) if shape == (1, 1) else (shape[0] + 1, 1280)
        x, out = trial.activations(tokens, columns), queue.scratch.take((tokens, 37))
        dense.matvec(queue, x, trial.matrix(weights, 37, columns), out, team_shape=shape)
        results += trial.read(out)
    return results


def _experts(weights: ExpertFormat, mode: Mode, trial: Trial) -> Arrays:
    """With many tokens, experts 2 and 3 are hot, 0 is cold, and 1 is never chosen."""
    shape = moe.ExpertShape(_EXPERTS, _DIM, _DIM, weights, weights, weights)
    # Every matrix is square, so experts can differ by the parts that they give the same few.
    matrices = _square_matrices(weights, trial)
    table = trial.put(np.array([np.roll(matrices, expert)[:3] for expert in range(_EXPERTS)]))
    results: Arrays = []
    _tune(trial, lone_tokens=2)
    counts = [_MANY_TOKENS] * len(tile_widths(weights))
    for tokens in counts if mode is Mode.MATRIX else (1, 2, 5, _MANY_TOKENS):
        ids = np.array([[2, 0] if token % 16 == 1 else [3, 2] for token in range(tokens)], np.int32)
        shares = trial.rng.uniform(0.2, 1, ids.shape).astype(np.float32)
        route, x = Route(trial.put(ids), trial.put(shares)), trial.activations(tokens, _DIM)
        out = trial.put(0.1 * trial.normal(tokens, _DIM))
        moe.add_experts(trial.queue, shape, table, x, route, out, 0.5)
        results += trial.read(out)
        _tune(trial, narrow_pairs=0)  # so that a second batch takes wide tiles
    return results


def _square_matrices(weights: ExpertFormat, trial: Trial) -> NDArray[np.uint64]:
    """What a table points at, for as many matrices as there are experts."""
    if isinstance(weights, Format):
        blocks = trial.blocks(weights, _EXPERTS * _DIM, _DIM)
        return row_addresses(trial.put(blocks.reshape(_EXPERTS, -1)))
    values = trial.rng.integers(0, 256, (_EXPERTS, _DIM, _DIM), np.uint8)
    if weights is Scaled.FP8:
        values[np.isnan(dequantize(values, F8_E4M3))] = 0
    codes = trial.put(values)
    scales = trial.put(trial.rng.uniform(5e-4, 1e-3, (_EXPERTS, 2, 4)).astype(np.float32))
    return row_addresses(trial.put(scaled_matrices(row_addresses(codes), scales, (128, 64))))


def _steps(trial: Trial) -> Arrays:
    """The kernels that only `ds4run.ops` uses."""
    queue, ids = trial.queue, trial.put(np.array([[2, 0], [2, 3], [0, 2]], np.int32))
    gated = moe.silu_and_mul(queue, trial.put(2 * trial.normal(3, 600)), clamp=3.0)
    return trial.read(gated, dense.zeros(queue, 3, 300), *padded_pairs(queue, ids, 4, 4, 2))
