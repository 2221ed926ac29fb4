"""Choosing the next token. The device draws it, unless that takes more than the leading few."""

import math
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.random import default_rng
from numpy.typing import NDArray

from ds4run.checks import integer, number
from ds4run.engine.draws import Draw, Logits, Row, queue_draws
from ds4run.engine.penalties import Penalties
from ds4run.errors import InputError, ModelError
from ds4run.launch import logits as on_device

MAX_LOGPROBS = 100

_GREEDY_BELOW = 1e-6


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: bias, penalties, temperature, top-k, top-p, then min-p."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    seed: int | None = None
    logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        number("temperature", self.temperature, least=0)
        object.__setattr__(self, "top_k", max(integer("top_k", self.top_k, least=-1), 0))
        number("top_p", self.top_p, least=0, most=1)
        number("min_p", self.min_p, least=0, most=1)
        number("repeat_penalty", self.repeat_penalty, least=0.01, most=100)
        integer("repeat_last_n", self.repeat_last_n, least=0)
        if self.seed is not None:
            integer("seed", self.seed, least=0)
        if self.logprobs is not None:
            integer("logprobs", self.logprobs, least=0, most=MAX_LOGPROBS)
        number("presence_penalty", self.presence_penalty, least=-2, most=2)
        number("frequency_penalty", self.frequency_penalty, least=-2, most=2)
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))

    def require_vocabulary(self, size: int) -> None:
        if (last := max(self.logit_bias, default=0)) >= size:
            raise InputError(f"logit_bias names token {last}; ids run from 0 to {size - 1}.")


def _checked_bias(given: object) -> dict[int, float]:
    """A copy. An id may be written as text, as JSON has it."""
    if not isinstance(given, Mapping):
        raise InputError(
            f"logit_bias is of type {type(given).__name__}; it must map token ids to numbers, "
            "as in {100: -5}."
        )
    checked = {}
    for key, bias in given.items():
        is_digits = isinstance(key, str) and re.fullmatch("[0-9]{1,10}", key)
        token = integer("A token id in logit_bias", int(key) if is_digits else key, least=0)
        checked[token] = number(f"logit_bias[{token}]", bias, least=-100, most=100)
    return checked


@dataclass(frozen=True)
class Choice:
    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Chooser(Protocol):
    """A `Sampler`, or what stands in for one on another machine."""

    def begin(self) -> Draw: ...

    def foresee(self, drafted: Sequence[int]) -> list[Draw]: ...

    def choose(self, logits: Logits, token: int) -> Choice: ...

    def accept(self, token: int) -> None: ...


class Sampler:
    """One reply's choices. Each takes one random number, however it is reached.

    `allowed` is asked before each choice. The tokens that it rules out are dropped first.
    `instead_of` is asked after it, which is cheaper where a token is seldom ruled out. If it gives
    tokens, the choice is made again among those, with a second random number.
    """

    def __init__(
        self,
        settings: Sampling,
        prompt: Sequence[int],
        allowed: Callable[[], NDArray[np.bool_] | None] = lambda: None,
        instead_of: Callable[[int], NDArray[np.bool_] | None] = lambda _: None,
    ) -> None:
        self.history = list(prompt)  # and the tokens that have been chosen
        self._settings = settings
        self._penalties = Penalties(
            prompt,
            bias=settings.logit_bias,
            repeat=settings.repeat_penalty,
            repeat_last_n=settings.repeat_last_n,
            presence=settings.presence_penalty,
            frequency=settings.frequency_penalty,
        )
        self._ask_allowed = allowed
        self.instead_of = instead_of
        self._random = default_rng(settings.seed)
        self._coming: deque[float] = deque()  # its next numbers, at which `foresee` has looked
        self._is_greedy = settings.temperature < _GREEDY_BELOW
        self._sharpness, self._cuts = 1.0, on_device.BEST_ONLY
        if not self._is_greedy:
            self._sharpness = 1 / settings.temperature
            self._cuts = on_device.Cuts(settings.top_k, settings.top_p, settings.min_p)
        self.allowed: NDArray[np.bool_] | None = None  # for the choice that has been begun
        self._chance = 0.0
        self._has_begun = False

    def begin(self) -> Draw:
        """The device's part of a choice, whose result `choose` takes.

        One that is begun again keeps its random number.
        """
        self.allowed = self._ask_allowed()
        if not (self._is_greedy or self._has_begun):
            self._chance = self._next_chance()
        self._has_begun = True
        return Draw(self._penalties.table, self._sharpness, self._cuts, self._chance)

    def foresee(self, drafted: Sequence[int]) -> list[Draw]:
        """The draws that will probably follow the one begun, if it and they give these tokens."""
        draws, penalties = [], self._penalties
        for ahead, token in enumerate(drafted):
            if ahead == len(self._coming):
                self._coming.append(self._random.random())
            penalties = penalties.after(token)
            chance = self._chance if self._is_greedy else self._coming[ahead]
            draws.append(Draw(penalties.table, self._sharpness, self._cuts, chance))
        return draws

    def choose(self, logits: Row, token: int) -> Choice:
        if token == on_device.NOT_A_NUMBER:
            raise _not_a_number()
        if self.allowed is not None or token == on_device.PAST_THE_LEADERS:
            token = self._sample_on_host(logits)
        if (others := self.instead_of(token)) is not None:
            self.allowed, self._chance = others, self._next_chance()
            token = self._sample_on_host(logits)
        if self._settings.logprobs is None:
            return Choice(token)
        return _with_logprobs(token, logits, self._settings.logprobs)

    def accept(self, token: int) -> None:
        self._has_begun = False
        self.history.append(token)
        self._penalties.add(token)

    def _next_chance(self) -> float:
        return self._coming.popleft() if self._coming else self._random.random()

    def _sample_on_host(self, logits: Row) -> int:
        """For when the candidates may be far from the lead."""
        values = logits.read(self._penalties.table)
        if self.allowed is None:
            return _draw_from_all(values, self._settings, self._chance)
        ids = np.flatnonzero(self.allowed)
        values = values[ids]
        if not np.isfinite(values.max()):
            raise _not_a_number()
        if self._is_greedy:
            return int(ids[values.argmax()])
        return int(ids[_draw_from_all(values, self._settings, self._chance)])


@dataclass
class KeptRow:
    """The logits after a drafted token, and what was drawn from them in case it is accepted."""

    drafted: int
    logits: Logits
    draw: Draw | None = None
    token: int = 0  # that `draw` gave

    def sample(self, sampler: Chooser) -> Choice | Exception:
        """The device is asked again only if the sampler's draw is not the foreseen one."""
        try:
            is_foreseen = self.draw and self.draw.is_same(sampler.begin())
        except Exception as error:
            return error
        if is_foreseen:
            return _choose(sampler, self.logits, self.token)
        return sample_rows([(sampler, self.logits)])[0]


def sample_rows(
    requests: Sequence[tuple[Chooser, Logits]],
    confirm: Callable[[], None] = lambda: None,
    kept: Sequence[Sequence[KeptRow]] = (),
) -> list[Choice | Exception]:
    """The rows are on one device, which is waited for once. An error spoils only its own row.

    `confirm` is called after that wait. If it raises, no sampler has chosen. `kept` has the rows
    of each request's draft, which are drawn from before the same wait.
    """
    if not requests:
        return []
    backend, queue = requests[0][1].backend, requests[0][1].queue
    begun: list[int | Exception] = []  # for each request, the place of its draw
    wanted: list[tuple[Logits, Draw]] = []
    foreseen: dict[int, KeptRow] = {}  # by place
    for row, (sampler, logits) in enumerate(requests):
        later = kept[row] if kept else ()
        try:
            first, draws = sampler.begin(), sampler.foresee([each.drafted for each in later])
        except Exception as error:
            begun.append(error)
            continue
        begun.append(len(wanted))
        wanted.append((logits, first))
        for each, draw in zip(later, draws, strict=False):
            foreseen[len(wanted)] = each
            wanted.append((each.logits, draw))
    tokens = queue.scratch.take((max(len(wanted), 1),), np.int32)  # reading it is the wait
    queue_draws(wanted, tokens)
    queue.mark("sampling")
    drawn = tokens.read(backend).tolist()
    confirm()
    for place, each in foreseen.items():
        each.draw, each.token = wanted[place][1], drawn[place]
    return [
        place if isinstance(place, Exception) else _choose(sampler, logits, drawn[place])
        for place, (sampler, logits) in zip(begun, requests, strict=True)
    ]


def _choose(sampler: Chooser, logits: Logits, token: int) -> Choice | Exception:
    try:
        choice = sampler.choose(logits, token)
        sampler.accept(choice.token)
    except Exception as error:
        return error
    return choice


def _with_logprobs(token: int, logits: Row, count: int) -> Choice:
    """Those of the model itself, before any penalty or temperature."""
    leaders = _leaders(logits)
    ids, values = leaders.ids, leaders.logits
    if len(ids) < count or token not in ids:
        values = logits.read()
        wanted = values >= _highest(values, max(count, 1))[-1]
        wanted[token] = True
        order = np.argsort(-values[wanted], kind="stable")
        ids = np.flatnonzero(wanted)[order].astype(np.int32)
        values = values[ids]
    logprobs = values.astype(np.float64) - values[0] - np.log(leaders.mass)
    top = zip(ids[:count].tolist(), logprobs[:count].tolist(), strict=True)
    return Choice(token, float(logprobs[ids == token][0]), tuple(top))


def _leaders(logits: Row) -> on_device.Leaders:
    leaders = logits.leaders()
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
