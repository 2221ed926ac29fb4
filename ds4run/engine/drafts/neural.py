"""What drafters with weights share: drafting token by token, and learning how far to trust it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import sqrt
from weakref import WeakKeyDictionary

from ds4run.engine.drafts.drafter import Draft, Request
from ds4run.engine.drafts.policy import MOST_ROWS
from ds4run.engine.sampling import Sampler

_FIRST_CHANCE = 0.75  # until measured
_GRADES = 5  # of confidence
_FIRST_WEIGHT, _LEAST_WEIGHT, _TRIED, _MEMORY = 4, 12, 64, 128  # in tokens
_APPROACH = 16  # in drafts


@dataclass(frozen=True)
class Guess:
    token: int
    confidence: float  # the drafter's own, from 0 to 1

    @property
    def grade(self) -> int:
        return min(int(self.confidence * _GRADES), _GRADES - 1)


@dataclass
class Growing:
    """A draft in the making."""

    request: Request
    guesses: list[Guess] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)

    @property
    def last(self) -> int:
        return self.guesses[-1].token if self.guesses else self.request.history[-1]

    @property
    def position(self) -> int:
        """Of `last`."""
        return len(self.request.history) - 1 + len(self.guesses)


@dataclass
class _Rate:
    value: float
    weight: int = _FIRST_WEIGHT
    seen: int = _FIRST_WEIGHT

    def learn(self, was_right: bool) -> None:
        self.seen += 1
        self.weight = min(self.weight + 1, _MEMORY)
        self.value += (was_right - self.value) / self.weight

    @property
    def hope(self) -> float:
        """A standard error higher at first, or an unlucky start would end its learning."""
        doubt = sqrt(self.value * (1 - self.value) / self.seen) if self.seen < _TRIED else 0.0
        return min(self.value + doubt, 1.0)

    def age(self) -> None:
        """While it learns nothing, so that the few trials count for more."""
        self.weight = max(self.weight - 1, min(self.weight, _LEAST_WEIGHT))

    def approach(self, other: "_Rate") -> None:
        """The same, for a rate that is probably near another. Bad luck is then tried again."""
        self.age()
        self.value += (other.value - self.value) / _APPROACH


class NeuralDrafter(ABC):
    """It learns from each guess whose outcome a reply shows, be it verified or not."""

    most_replies: int  # in one step
    longest = MOST_ROWS - 1

    def __init__(self) -> None:
        self._first, self._later = _Rate(_FIRST_CHANCE), _Rate(_FIRST_CHANCE)  # tokens of a draft
        self._graded = [_Rate((grade + 0.5) / _GRADES) for grade in range(_GRADES)]
        self._latest: WeakKeyDictionary[Sampler, tuple[int, list[Guess]]] = WeakKeyDictionary()

    def expect(self, requests: Sequence[Request]) -> list[Sequence[float]]:
        for request in requests:
            self._learn(request)
        longest = self.longest if len(requests) <= self.most_replies else 0
        first, later = self._first.hope, self._later.value
        chances = [first * later**ahead for ahead in range(longest)]
        return [chances[: request.most] for request in requests]

    def passes(self, length: int) -> int:
        return length

    def propose(self, requests: Sequence[Request], least_chance: float = 0.0) -> list[Draft]:
        drafts = [Growing(request) for request in requests]
        growing = [each for each in drafts if each.request.most]
        while growing:
            guesses = self._guess(growing)
            growing = [
                draft
                for draft, guess in zip(growing, guesses, strict=True)
                if guess and self._extend(draft, guess) >= least_chance
                if len(draft.guesses) < min(draft.request.most, self.longest)
            ]
        for each in drafts:
            self._latest[each.request.reply] = len(each.request.history), each.guesses
        return [Draft([guess.token for guess in each.guesses], each.chances) for each in drafts]

    def guess(self, drafts: Sequence[Growing]) -> list[Guess | None]:
        """For a drafter that stands in for this one, away from its device."""
        return self._guess(drafts)

    @abstractmethod
    def _guess(self, drafts: Sequence[Growing]) -> list[Guess | None]:
        """The next token of each. All have the same length. None if it has no number."""

    def _extend(self, draft: Growing, guess: Guess) -> float:
        """Returns the chance that one more token would have."""
        so_far = draft.chances[-1] if draft.chances else 1.0
        draft.guesses.append(guess)
        draft.chances.append(so_far * self._graded[guess.grade].value)
        return draft.chances[-1] * self._later.value

    def _learn(self, request: Request) -> None:
        start, guesses = self._latest.pop(request.reply, (0, []))
        if not guesses:
            self._first.age()
        elif len(guesses) == 1:
            self._later.approach(self._first)
        outcomes = request.history[start : start + len(guesses)]
        for ahead, (guess, token) in enumerate(zip(guesses, outcomes, strict=False)):
            for rate in (self._later if ahead else self._first), self._graded[guess.grade]:
                rate.learn(guess.token == token)
            if guess.token != token:
                break
