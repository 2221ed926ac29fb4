"""Dot products against matrix cores, over the tokens at which one takes over from the other."""

import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from ds4run.api.model import LoadedModel
from ds4run.backends.base import Traits
from ds4run.backends.formats import Format, matrix_core_layout
from ds4run.doctor.bench.launches import graph_seconds
from ds4run.doctor.bench.model import Scale
from ds4run.doctor.bench.tables import Skipped, Table, Values, measure_table
from ds4run.doctor.trial import Mode, Trial
from ds4run.experts.layer import RoutedExperts
from ds4run.experts.store import Work
from ds4run.launch import tiles
from ds4run.launch.activations import Activations, dot_tokens
from ds4run.launch.dense import Matrix, matvec
from ds4run.launch.queue import Queue
from ds4run.launch.routing import Route
from ds4run.progress import Progress

TOKENS = (2, 4, 8, 16, 32, 64)

_DENSE_FORMAT = Format.Q4_K

Seconds = Callable[[LoadedModel, Scale, Trial, int], float]  # for so many tokens


def product_table(model: LoadedModel, scale: Scale, progress: Progress) -> Table:
    """`model` is resident on a GPU."""

    def by_tokens(seconds: Seconds) -> Values:
        values = {}
        for tokens in TOKENS:
            with closing(Trial(model.stage.backend, Mode.DOT)) as trial:
                values[f"{tokens} tokens, µs"] = 1e6 * seconds(model, scale, trial, tokens)
        return values

    ways: dict[str, Seconds] = {
        "Dense, dot products": partial(_dense, _by_dots),
        "Dense, matrix cores": partial(_dense, _by_tiles),
        "Experts, dot products pair by pair": partial(_experts, _unsorted, max(TOKENS)),
        "Experts, dot products in groups": partial(_experts, _unsorted, 1),
        "Experts, sorted for matrix cores": partial(_experts, _sorted, 1),
    }
    cases: dict[str, Callable[[], Values]] = {
        name: partial(model.worker.call, partial(by_tokens, way)) for name, way in ways.items()
    }
    rows, columns = _dense_shape(scale)
    caption = (
        f"A {rows:,} x {columns:,} {_DENSE_FORMAT.name} matrix, and one layer's experts under "
        f"uniform routing. Experts now take dot products up to "
        f"{dot_tokens(model.stage.backend.traits)} tokens."
    )
    return measure_table("Products", caption, cases, progress)


def _dense_shape(scale: Scale) -> tuple[int, ...]:
    return next(each.shape for each in scale.preset.tensors if each.name == "blk.0.attn_q.weight")


def _dense(
    multiply: Callable[[Queue, Activations, Matrix], None],
    model: LoadedModel,
    scale: Scale,
    trial: Trial,
    tokens: int,
) -> float:
    rows, columns = _dense_shape(scale)
    blocks = trial.blocks(_DENSE_FORMAT, rows, columns)
    copies = max(scale.dense_bytes // blocks.nbytes, 1)
    matrices = [Matrix(trial.put(blocks), _DENSE_FORMAT) for _ in range(copies)]
    x = trial.put(trial.normal(tokens, columns))

    def work(queue: Queue) -> None:
        for matrix in matrices:
            with queue.scratch.scope():
                multiply(queue, Activations(x), matrix)

    return graph_seconds(trial.backend, trial.backend.traits, work, scale.repeats) / copies


def _by_dots(queue: Queue, x: Activations, weights: Matrix) -> None:
    matvec(queue, x, weights, queue.scratch.take((x.rows, weights.rows)))


def _by_tiles(queue: Queue, x: Activations, weights: Matrix) -> None:
    _require_matrix_cores(queue.traits)
    layout, out = matrix_core_layout(weights.format), queue.scratch.take((x.rows, weights.rows))
    inputs = x.in_layout(queue, layout)
    tiles.matmul(queue, weights.format, layout, weights.blocks, inputs, x.columns, 1.0, out, False)


def _experts(
    add: Callable[[RoutedExperts, Work], None],
    lone_tokens: int,
    model: LoadedModel,
    scale: Scale,
    trial: Trial,
    tokens: int,
) -> float:
    layers, top_k = model.blueprint.experts.layers, model.blueprint.experts.top_k
    shape, traits = layers[0].shape, trial.backend.traits
    tuning = replace(traits.tuning, lone_tokens=lone_tokens, lone_products=sys.maxsize)
    traits = replace(traits, tuning=tuning)
    ids = trial.rng.random((tokens, shape.count)).argsort()[:, :top_k].astype(np.int32)
    route = Route(trial.put(ids), trial.put(np.full(ids.shape, 1 / top_k, np.float32)))
    x, residual = (trial.put(trial.normal(tokens, shape.dim)) for _ in range(2))

    def work(queue: Queue) -> None:
        experts = RoutedExperts(queue, model.stage.experts.store, model.blueprint.tables.counters)
        for layer in layers:
            with queue.scratch.scope():
                add(experts, Work(layer, Activations(x), route, residual))

    return graph_seconds(trial.backend, traits, work, scale.repeats) / len(layers)


def _unsorted(experts: RoutedExperts, work: Work) -> None:
    experts.add_few(work)


def _sorted(experts: RoutedExperts, work: Work) -> None:
    _require_matrix_cores(experts.queue.traits)
    experts.add_sorted(work)


def _require_matrix_cores(traits: Traits) -> None:
    if not traits.matrix_cores:
        raise Skipped("This GPU's kernels use no matrix cores.")
