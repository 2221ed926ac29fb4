"""Choosing the next token. The device finds the leading tokens, and the host draws among them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.base import Backend
from ds4run.checks import integer, number
from ds4run.errors import ModelError
from ds4run.launch.logits import Leaders, penalize, read_leaders, summarize
from ds4run.launch.memory import Array
from ds4run.launch.queue import Queue

MAX_LOGPROBS = 100

_GREEDY_BELOW = 1e-6


@dataclass(frozen=True)
class Sampling:
    """Applied in the order of transformers: the penalty, temperature, top-k, top-p, then min-p."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    seed: int | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        number("temperature", self.temperature, least=0)
        integer("top_k", self.top_k, least=0)
        number("top_p", self.top_p, least=0, most=1)
        number("min_p", self.min_p, least=0, most=1)
        number("repeat_penalty", self.repeat_penalty, least=0.01, most=100)
        integer("repeat_last_n", self.repeat_last_n, least=0)
        if self.seed is not None:
            integer("seed", self.seed, least=0)
        if self.logprobs is not None:
            integer("logprobs", self.logprobs, least=0, most=MAX_LOGPROBS)


@dataclass(frozen=True)
class Choice:
    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


def sampling_scratch(queue: Queue, logits: Array) -> None:
    """Takes as much scratch as choosing a token can."""
    penalize(queue, queue.scratch.take(logits.shape), queue.scratch.take(logits.shape, np.int32), 1)
    summarize(queue, logits, 1.0)


class Sampler:
    """One reply's choices. Each takes one random number, however it is reached.

    `allowed` is asked before each choice. The tokens that it rules out are dropped first.
    """

    def __init__(
        self,
        settings: Sampling,
        backend: Backend,
        queue: Queue,
        allowed: Callable[[], NDArray[np.bool_] | None] = lambda: None,
    ) -> None:
        self.history_tokens = max(settings.repeat_last_n, 1)  # the most that `choose` looks at
        self._allowed = allowed
        self._settings = settings
        self._backend = backend
        self._queue = queue
        self._random = np.random.default_rng(settings.seed)

    def choose(self, logits: Array, history: Sequence[int]) -> Choice:
        allowed = self._allowed()
        with self._queue.scratch.scope():
            changed = self._penalized(logits, history)
            token = self._draw(changed) if allowed is None else self._draw_allowed(changed, allowed)
        if self._settings.logprobs is None:
            return Choice(token)
        return self._with_logprobs(token, logits, self._settings.logprobs)

    def _penalized(self, logits: Array, history: Sequence[int]) -> Array:
        settings, scratch = self._settings, self._queue.scratch
        if settings.repeat_penalty == 1 or settings.repeat_last_n == 0:
            return logits
        recent = np.unique(history[-settings.repeat_last_n :])
        changed, ids = scratch.take(logits.shape), scratch.take(recent.shape, np.int32)
        ids.write(self._backend, recent)
        self._backend.copy(changed.address, logits.address, logits.nbytes)
        penalize(self._queue, changed, ids, settings.repeat_penalty)
        return changed

    def _draw(self, logits: Array) -> int:
        settings = self._settings
        if settings.temperature < _GREEDY_BELOW:
            return int(self._leaders(logits, 1.0).ids[0])
        chance = self._random.random()
        leaders = self._leaders(logits, 1 / settings.temperature)
        weights = _weights(leaders.logits, settings)
        place = _place_drawn(weights, leaders.mass, logits.size, settings, chance)
        if place is None:
            return _draw_from_all(logits.read(self._backend).ravel(), settings, chance)
        return int(leaders.ids[place])

    def _draw_allowed(self, logits: Array, allowed: NDArray[np.bool_]) -> int:
        """On the host, since the allowed tokens may all be far from the lead."""
        ids = np.flatnonzero(allowed)
        values = logits.read(self._backend).ravel()[ids]
        if not np.isfinite(values.max()):
            raise _not_a_number()
        if self._settings.temperature < _GREEDY_BELOW:
            return int(ids[values.argmax()])
        return int(ids[_draw_from_all(values, self._settings, self._random.random())])

    def _with_logprobs(self, token: int, logits: Array, count: int) -> Choice:
        """Those of the model itself, before any penalty or temperature."""
        leaders = self._leaders(logits, 1.0)
        ids, values = leaders.ids, leaders.logits
        if len(ids) < count or token not in ids:
            values = logits.read(self._backend).ravel()
            wanted = values >= _highest(values, max(count, 1))[-1]
            wanted[token] = True
            order = np.argsort(-values[wanted], kind="stable")
            ids = np.flatnonzero(wanted)[order].astype(np.int32)
            values = values[ids]
        logprobs = values.astype(np.float64) - values[0] - np.log(leaders.mass)
        top = zip(ids[:count].tolist(), logprobs[:count].tolist(), strict=True)
        return Choice(token, float(logprobs[ids == token][0]), tuple(top))

    def _leaders(self, logits: Array, sharpness: float) -> Leaders:
        with self._queue.scratch.scope():
            summary = summarize(self._queue, logits, sharpness)
            self._queue.mark("sampling")
            leaders = read_leaders(self._backend, summary, sharpness)
        if not math.isfinite(leaders.mass) or not len(leaders.ids):
            raise _not_a_number()
        return leaders


def _not_a_number() -> ModelError:
    return ModelError(
        "The model's output is not a number, so its weights are probably damaged. "
        "Download or convert it again."
    )


def _highest(values: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """In falling order. A count of 0 stands for all."""
    if 0 < count < len(values):
        values = np.partition(values, -count)[-count:]
    return np.sort(values)[::-1]


def _draw_from_all(logits: NDArray[np.float32], settings: Sampling, chance: float) -> int:
    """The index drawn. Only the values are sorted, which is many times quicker than their order."""
    falling = _highest(logits, settings.top_k)
    weights = _weights(falling, settings)
    place = _place_drawn(weights, weights.sum(), len(weights), settings, chance) or 0
    ties = np.flatnonzero(logits == falling[place])
    return int(ties[place - np.count_nonzero(logits > falling[place])])


def _place_drawn(
    weights: NDArray[np.float64], mass: float, vocabulary: int, settings: Sampling, chance: float
) -> int | None:
    """The place that `chance`, in [0, 1), falls on, if the leading tokens' `weights` can tell.

    `mass` is the sum of the weights of the whole vocabulary.
    """
    known, top_k = len(weights), min(settings.top_k or vocabulary, vocabulary)
    if known < top_k < vocabulary:
        return None
    running = weights[:top_k].cumsum()
    if top_k <= known:
        mass = running[-1]
    end = top_k
    if weights[-1] < settings.min_p:
        end = min(end, int(np.count_nonzero(weights >= settings.min_p)))
    if settings.top_p < 1:
        end = min(end, int(running.searchsorted(settings.top_p * mass)) + 1)

    if end <= known:
        return int(running[: end - 1].searchsorted(chance * running[end - 1], side="right"))
    # The cut is out of sight. The mass before it has bounds, which mostly agree on the place.
    least = running[-1] if settings.min_p > 0 else settings.top_p * mass
    most = min(mass, settings.top_p * mass + weights[-1])
    first, last = running.searchsorted((chance * least, chance * most), side="right")
    return int(first) if first == last < known else None


def _weights(falling_logits: NDArray[np.float32], settings: Sampling) -> NDArray[np.float64]:
    weights: NDArray[np.float64] = falling_logits.astype(np.float64)
    weights -= weights[0]
    weights /= settings.temperature
    return np.exp(weights, out=weights)
