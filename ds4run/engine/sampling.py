"""Choosing the next token. The device draws it, unless that takes more than the leading few."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.base import Backend
from ds4run.checks import integer, number
from ds4run.errors import ModelError
from ds4run.launch import logits as on_device
from ds4run.launch.memory import Array
from ds4run.launch.queue import Queue

MAX_LOGPROBS = 100

_GREEDY_BELOW = 1e-6
_BEST = on_device.Cuts(top_k=1)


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
    changed, ids = queue.scratch.take(logits.shape), queue.scratch.take(logits.shape, np.int32)
    on_device.penalize(queue, changed, ids, 1)
    on_device.draw(queue, changed, 1.0, _BEST, 0.0)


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
        on_device.penalize(self._queue, changed, ids, settings.repeat_penalty)
        return changed

    def _draw(self, logits: Array) -> int:
        settings = self._settings
        sharpness, cuts, chance = 1.0, _BEST, 0.0
        if settings.temperature >= _GREEDY_BELOW:
            sharpness, chance = 1 / settings.temperature, self._random.random()
            cuts = on_device.Cuts(settings.top_k, settings.top_p, settings.min_p)
        drawn = on_device.draw(self._queue, logits, sharpness, cuts, chance)
        self._queue.mark("sampling")
        token: int = drawn.read(self._backend).item()
        if token == on_device.NOT_A_NUMBER:
            raise _not_a_number()
        if token == on_device.PAST_THE_LEADERS:
            return _draw_from_all(logits.read(self._backend).ravel(), settings, chance)
        return token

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
        leaders = self._leaders(logits)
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

    def _leaders(self, logits: Array) -> on_device.Leaders:
        with self._queue.scratch.scope():
            summary = on_device.summarize(self._queue, logits, 1.0)
            self._queue.mark("sampling")
            leaders = on_device.read_leaders(self._backend, summary, 1.0)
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
    weights = np.exp((falling.astype(np.float64) - falling[0]) / settings.temperature)
    running, end = weights.cumsum(), np.count_nonzero(weights >= settings.min_p)
    if settings.top_p < 1:
        end = min(end, running.searchsorted(settings.top_p * running[-1]) + 1)
    place = running[: end - 1].searchsorted(chance * running[end - 1], side="right")
    ties = np.flatnonzero(logits == falling[place])
    return int(ties[place - np.count_nonzero(logits > falling[place])])
