"""The device's part of sampling, which spares copying the whole vocabulary back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.base import Backend
from ds4run.backends.instances import instance
from ds4run.launch.dense import BLOCK_THREADS
from ds4run.launch.memory import Arena, Array, ceil_div
from ds4run.launch.queue import Queue
from ds4run.launch.signatures import constant

PAST_THE_LEADERS = constant("PAST_THE_LEADERS")
NOT_A_NUMBER = constant("NOT_A_NUMBER")
TOKEN_PENALTY = np.dtype([("id", "i4"), ("bias", "f4"), ("repeat", "f4"), ("deduction", "f4")])

DRAW_ROWS = constant("DRAW_ROWS")

_GROUPS, _BEST = constant("LOGIT_GROUPS"), constant("BEST_PER_GROUP")


@dataclass(frozen=True)
class Cuts:
    """Which tokens a draw may give. A `top_k` of 0 stands for all."""

    top_k: int
    top_p: float = 1.0
    min_p: float = 0.0


BEST_ONLY = Cuts(top_k=1)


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


def summarize(queue: Queue, logits: Array, sharpness: float) -> Array:
    """Ids, logits and masses of the rows' groups in one array, so that one copy reads them."""
    rows, vocabulary = logits.shape
    summary = queue.scratch.take((2 * _BEST + 1, rows * _GROUPS))
    queue.launch(
        instance("top_logits"),
        (_GROUPS, rows),
        logits=logits,
        **_parts(summary),
        rows=rows,
        vocabulary=vocabulary,
        sharpness=sharpness,
    )
    return summary


def draw(
    queue: Queue,
    logits: Array,
    sharpness: float,
    cuts: Cuts,
    chances: Sequence[float],
    out: Array | None = None,
    best_shares: Array | None = None,
) -> Array:
    """For each row the token that its chance falls on, or PAST_THE_LEADERS or NOT_A_NUMBER."""
    rows, vocabulary = len(chances), logits.shape[1]
    tokens = queue.scratch.take((rows,), np.int32) if out is None else out.expect(rows)
    queue.launch(
        instance("draw"),
        (rows, 1),
        **_parts(summarize(queue, logits.expect(rows, vocabulary), sharpness)),
        tokens=tokens,
        best_shares=best_shares and best_shares.expect(rows),
        rows=rows,
        vocabulary=vocabulary,
        top_k=min(cuts.top_k or vocabulary, vocabulary),
        sharpness=sharpness,
        top_p=cuts.top_p,
        min_p=cuts.min_p,
        chances=tuple(chances),
    )
    return tokens


def _parts(summary: Array) -> dict[str, Array]:
    return {
        "ids": summary.view((_BEST, summary.shape[1]), np.int32),
        "best": summary.rows(_BEST, 2 * _BEST),
        "masses": summary.rows(2 * _BEST, 2 * _BEST + 1),
    }


@dataclass(frozen=True)
class Likeliest:
    """The best token of some rows of logits, and how sure each is. One copy reads both."""

    _both: Array  # [2, rows]
    are_log_odds: bool = False  # whether `confidences` are that, and not probabilities

    @staticmethod
    def take(scratch: Arena, rows: int, are_log_odds: bool = False) -> "Likeliest":
        return Likeliest(scratch.take((2, rows)), are_log_odds)

    @property
    def tokens(self) -> Array:
        return self._both.view(self._both.shape[1:], np.int32)

    @property
    def confidences(self) -> Array:
        return self._both.rows(1, 2).view(self._both.shape[1:])

    def find(self, queue: Queue, logits: Array, rows: range) -> None:
        """Fills in these rows. Log-odds are left to the caller."""
        for start in rows[::DRAW_ROWS]:
            own = start, min(start + DRAW_ROWS, rows.stop)
            tokens = self.tokens.rows(*own)
            shares = None if self.are_log_odds else self.confidences.rows(*own)
            with queue.scratch.scope():
                draw(queue, logits.rows(*own), 1.0, BEST_ONLY, [0.0] * len(tokens), tokens, shares)

    def read(self, backend: Backend) -> list[tuple[int, float] | None]:
        """Each token with a probability. None for a row that is not all numbers."""
        tokens, confidences = self._both.read(backend)
        if self.are_log_odds:
            confidences = (1 + np.tanh(confidences / 2)) / 2
        pairs = zip(tokens.view(np.int32).tolist(), confidences.tolist(), strict=True)
        return [(token, share) if token >= 0 and share >= 0 else None for token, share in pairs]


def read_leaders(backend: Backend, summary: Array, sharpness: float) -> Leaders:
    """Of one row."""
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
