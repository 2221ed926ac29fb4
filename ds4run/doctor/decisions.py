"""Checks of the kernels that choose: routing, the cache's policy, sampling, and replay."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.base import Traits
from ds4run.doctor.transfers import empty_cache, transfer_checks
from ds4run.doctor.trial import FLOAT_ERROR, Arrays, Check, Trial
from ds4run.engine.graph_probe import probe
from ds4run.experts.policy import warming
from ds4run.launch import cache
from ds4run.launch.logits import TOKEN_PENALTY, Cuts, draw, penalize, read_leaders, summarize
from ds4run.launch.memory import Array
from ds4run.launch.profile import Profile
from ds4run.launch.routing import SCORINGS, Router, route, sort_pairs

REPLAY = "replay"


def decision_checks(traits: Traits) -> Iterator[Check]:
    for scoring in SCORINGS:
        yield Check("routing", scoring, partial(_route, scoring), FLOAT_ERROR)
    yield Check("routing", "sort", _sort, 0)
    yield Check("cache", "admit", _admit, 0)
    if traits.gpu:
        yield from transfer_checks()
    yield Check("sampling", "penalties, top logits and draws", _sample, FLOAT_ERROR)
    yield Check("profile", "clock", _marks, 0, oracle=lambda trial: [np.array([[True, 2]])])
    for case, forks in (("one stream", False), ("two streams", True)):
        if traits.forks_graphs or not forks:
            launched = partial(_replay, False, forks)
            yield Check(REPLAY, case, partial(_replay, True, forks), 0, oracle=launched)


def _route(scoring: str, trial: Trial) -> Arrays:
    logits, bias = trial.put(2 * trial.normal(5, 256)), trial.put(0.1 * trial.normal(256))
    results: Arrays = []
    for router in (Router(8, scoring), Router(6, scoring, bias, 8, 4, False, 2.5)):
        chosen = route(trial.queue, logits, router)
        results += trial.read(chosen.ids, chosen.weights)
    return results


def _skewed_ids(trial: Trial, tokens: int, experts: int) -> Array:
    return trial.put((experts * trial.rng.random((tokens, 4)) ** 3).astype(np.int32))


def _sort(trial: Trial) -> Arrays:
    """Back ends cut the hotlist into different tiles, so what the tiles list is compared."""
    order = sort_pairs(trial.queue, _skewed_ids(trial, 200, 60), 60)
    hot, tiles, tile_count = trial.read(order.hot, order.tiles, order.tile_count)
    cold, cold_count = trial.read(order.cold, order.cold_count)
    listed = [
        (expert, pair)
        for expert, first, count in tiles[: tile_count[0]].tolist()
        for pair in hot[first : first + count].tolist()
    ]
    return [np.array(listed), cold[: cold_count[0]]]


def _admit(trial: Trial) -> Arrays:
    """Every fourth layer is a prompt's, which then takes in all of the next."""
    layers, experts = 3, 16
    first = empty_cache(trial, layers, experts, slots=36)
    ledger, early = first.ledger, cache.place_fetch_list(trial, experts)
    results: Arrays = []
    for step in range(12):
        ids = _skewed_ids(trial, 20 if step % 4 == 0 else 1, experts)
        demand = cache.Demand(ids, range(experts), warming(len(ids)), warming(len(ids)))
        own = replace(first, layer=step % layers)
        if step % 4 == 1:
            cache.admit_layer(trial.queue, own, early)
            results.append(_listed(trial, early))
        cache.admit(trial.queue, own, demand, early if step % 4 == 1 else None)
        results.append(_listed(trial, ledger.fetches))
        results += trial.read(ledger.resident, ledger.portion(0), ledger.routed)
    return results + trial.read(ledger.heat, first.pool.owner, first.counters)


def _listed(trial: Trial, fetches: Array) -> NDArray[np.int32]:
    values = fetches.read(trial.backend)
    return values[1 : 1 + int(values[0, 0]), :2]


def _sample(trial: Trial) -> Arrays:
    logits = trial.put(3 * trial.normal(2, 40_003))
    table = np.empty(300, TOKEN_PENALTY)
    table["id"] = trial.rng.permutation(logits.size)[: len(table)]
    table["bias"], table["deduction"] = trial.normal(2, len(table))
    table["repeat"] = trial.rng.choice([1, 2], len(table))
    penalties = trial.take(table.shape, table.dtype)
    trial.backend.send(penalties.address, table)
    penalize(trial.queue, logits, penalties)
    leaders = read_leaders(trial.backend, summarize(trial.queue, logits.rows(0, 1), 1.25), 1.25)
    shares = trial.take((2,))
    tokens = draw(trial.queue, logits, 0.5, Cuts(40, 0.9, 0.05), (0.3, 0.8), best_shares=shares)
    found = trial.read(logits, tokens, shares)
    return [*found, leaders.ids, leaders.logits, np.array([leaders.mass])]


def _marks(trial: Trial) -> Arrays:
    """Whether time passes between marks, and how many were counted."""
    profile = trial.queue.profile = Profile(trial.backend)
    trial.queue.mark(None)
    for _ in range(2):
        trial.read(summarize(trial.queue, trial.put(trial.normal(1, 1000)), 1.0))
        trial.queue.mark("stage")
    return [np.array([[seconds > 0, calls] for seconds, calls in profile.read().values()])]


def _replay(replayed: bool, forks: bool, trial: Trial) -> Arrays:
    return [probe(trial.backend, replayed, forks)]
