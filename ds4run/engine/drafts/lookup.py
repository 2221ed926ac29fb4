"""Drafts by lookup: what followed the latest tokens the last time that they were in the context."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, cycle, islice
from operator import mul
from weakref import WeakKeyDictionary

import numpy as np

from ds4run.engine.drafts.drafter import Draft, Request
from ds4run.engine.sampling import Sampler

# For a match of at least so many tokens, the chance that the next one matches too, until measured.
_FIRST_CHANCES = {1: 0.15, 2: 0.3, 3: 0.4, 4: 0.5, 6: 0.6, 8: 0.7, 12: 0.8, 16: 0.85, 32: 0.9}
_LENGTHS = tuple(_FIRST_CHANCES)
_MEMORY = 32  # in tokens, for each length


class MatchChances:
    """How often a match goes on, by its length. It learns from every token, drafted or not."""

    def __init__(self) -> None:
        self._chances = list(_FIRST_CHANCES.values())

    def of(self, length: int) -> float:
        return self._chances[bisect_right(_LENGTHS, length) - 1]

    def learn(self, length: int, went_on: bool) -> None:
        kind = bisect_right(_LENGTHS, length) - 1
        self._chances[kind] += (went_on - self._chances[kind]) / _MEMORY


class LookupDrafter:
    def __init__(self) -> None:
        self._chances = MatchChances()
        self._lookups: WeakKeyDictionary[Sampler, Lookup] = WeakKeyDictionary()

    def expect(self, requests: Sequence[Request]) -> list[Sequence[float]]:
        return [self._lookup(each).expect(each.history, each.most) for each in requests]

    def passes(self, length: int) -> int:
        return 0

    def propose(self, requests: Sequence[Request], least_chance: float = 0.0) -> list[Draft]:
        return [self._lookup(each).propose(each.history, each.most) for each in requests]

    def _lookup(self, request: Request) -> "Lookup":
        if not (lookup := self._lookups.get(request.reply)):
            lookup = self._lookups[request.reply] = Lookup(self._chances)
        return lookup


class Lookup:
    """Follows one reply, whose history only ever grows."""

    def __init__(self, chances: MatchChances) -> None:
        self._chances = chances
        self._tokens = np.empty(0, np.int32)
        self._count = 0  # of the history's tokens that it has taken
        self._source = 0  # the position of the token that the match predicts
        self._length = 0  # of the match; 0 if there is none

    def expect(self, history: Sequence[int], most: int) -> list[float]:
        if len(history) > self._count:
            self._take(history[self._count :])
            if not self._length:
                self._search()
        lengths = range(self._length, self._length + most) if self._length else ()
        return list(accumulate(map(self._chances.of, lengths), mul))

    def propose(self, history: Sequence[int], most: int) -> Draft:
        chances = self.expect(history, most)
        # A match that runs into the present goes on as a repetition.
        following = cycle(history[self._source : self._source + most])
        return Draft(list(islice(following, len(chances))), chances)

    def _take(self, new: Sequence[int]) -> None:
        end = self._count + len(new)
        if end > len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * end)
        self._tokens[self._count : end], self._count = new, end
        for token in new:
            if not self._length:
                break
            went_on = bool(self._tokens[self._source] == token)
            self._chances.learn(self._length, went_on)
            self._source, self._length = self._source + 1, (self._length + 1) * went_on

    def _search(self) -> None:
        """Finds the longest match of the history's end, and of equals the latest."""
        tokens = self._tokens[: self._count]
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        while len(ends) and self._length < _LENGTHS[-1]:
            self._source, self._length = int(ends[-1]) + 1, self._length + 1
            ends = ends[ends >= self._length]
            ends = ends[tokens[ends - self._length] == tokens[-1 - self._length]]
