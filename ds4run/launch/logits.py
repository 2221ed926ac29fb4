"""The device's part of sampling, which spares copying the whole vocabulary back."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.base import Backend
from ds4run.backends.instances import instance
from ds4run.launch.dense import BLOCK_THREADS
from ds4run.launch.memory import Array, ceil_div
from ds4run.launch.queue import Queue
from ds4run.launch.signatures import constant

PAST_THE_LEADERS = constant("PAST_THE_LEADERS")
NOT_A_NUMBER = constant("NOT_A_NUMBER")
TOKEN_PENALTY = np.dtype([("id", "i4"), ("bias", "f4"), ("repeat", "f4"), ("deduction", "f4")])

_GROUPS, _BEST = constant("LOGIT_GROUPS"), constant("BEST_PER_GROUP")
_SUMMARY = 2 * _BEST + 1, _GROUPS


@dataclass(frozen=True)
class Cuts:
    """Which tokens a draw may give. A `top_k` of 0 stands for all."""

    top_k: int
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Leaders:
    """The most likely tokens, in falling order with ties to the lower id, and none left out."""

    ids: NDArray[np.int32]
    logits: NDArray[np.float32]
    mass: float  # the sum over the whole vocabulary of exp((logit - the best) * sharpness)


def penalize(queue: Queue, logits: Array, penalties: Array) -> None:
    """`penalties` has a TOKEN_PENALTY for each of some distinct tokens."""
    if penalties.dtype != TOKEN_PENALTY:
        raise TypeError(f"penalties must be an array of {TOKEN_PENALTY}, not {penalties}")
    count = penalties.size
    grid = (ceil_div(count, BLOCK_THREADS), 1)
    queue.launch(instance("penalize"), grid, logits=logits, penalties=penalties, count=count)


def summarize(queue: Queue, logits: Array, sharpness: float, out: Array | None = None) -> Array:
    """Ids, logits and masses of the groups in one array, so that `read_leaders` copies once."""
    summary = queue.scratch.take(_SUMMARY) if out is None else out.view(_SUMMARY)
    queue.launch(
        instance("top_logits"),
        (_GROUPS, 1),
        logits=logits,
        **_parts(summary),
        vocabulary=logits.size,
        sharpness=sharpness,
    )
    return summary


def summarize_rows(queue: Queue, logits: Array) -> Array:
    """A summary of each row, for `read_likeliest`."""
    summaries = queue.scratch.take((len(logits), *_SUMMARY))
    for row in range(len(logits)):
        summarize(queue, logits.rows(row, row + 1), 1.0, summaries.rows(row, row + 1))
    return summaries


def draw(
    queue: Queue,
    logits: Array,
    sharpness: float,
    cuts: Cuts,
    chance: float,
    out: Array | None = None,
) -> Array:
    """The token that `chance` falls on, unless it is PAST_THE_LEADERS or NOT_A_NUMBER."""
    token = queue.scratch.take((1,), np.int32) if out is None else out.expect(1)
    queue.launch(
        instance("draw"),
        (1, 1),
        **_parts(summarize(queue, logits, sharpness)),
        token=token,
        vocabulary=logits.size,
        top_k=min(cuts.top_k or logits.size, logits.size),
        sharpness=sharpness,
        top_p=cuts.top_p,
        min_p=cuts.min_p,
        chance=chance,
    )
    return token


def _parts(summary: Array) -> dict[str, Array]:
    return {
        "ids": summary.view((_GROUPS, _BEST), np.int32),
        "best": summary.rows(_BEST, 2 * _BEST),
        "masses": summary.rows(2 * _BEST, 2 * _BEST + 1),
    }


def read_likeliest(backend: Backend, summaries: Array) -> list[tuple[int, float] | None]:
    """A best token of each row, with its probability. None for a row that is not all numbers."""
    return [_likeliest(values) for values in summaries.read(backend).reshape(len(summaries), -1)]


def _likeliest(summary: NDArray[np.float32]) -> tuple[int, float] | None:
    listed = _GROUPS * _BEST
    firsts = summary[listed : 2 * listed : _BEST]
    group = int(firsts.argmax())
    if not math.isfinite(highest := firsts[group]):
        return None
    mass = float(summary[2 * listed :].dot(np.exp(firsts - highest)))
    token = int(summary.view(np.int32)[group * _BEST])
    return (token, 1 / mass) if 0 < mass < math.inf else None


def read_leaders(backend: Backend, summary: Array, sharpness: float) -> Leaders:
    values = summary.read(backend)
    ids = values[:_BEST].view(np.int32).reshape(-1, _BEST)
    logits = values[_BEST : 2 * _BEST].reshape(-1, _BEST)
    highest = logits[:, 0].max()
    mass = values[-1] @ np.exp((logits[:, 0].astype(np.float64) - highest) * sharpness)
    # A group may hold more tokens at or below its last listed one, so only those above are certain.
    certain = logits > logits[:, -1].max()
    if not certain.any():
        certain = ids == ids[logits == highest].min(initial=np.iinfo(np.int32).max)
    ids, logits = ids[certain], logits[certain]
    order = np.lexsort((ids, -logits))
    return Leaders(ids[order], logits[order], float(mass))
