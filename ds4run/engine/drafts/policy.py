"""How many drafted tokens a step should verify, by what steps of each size have taken."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import median_low

from ds4run.engine.drafts.drafter import Draft, Drafter
from ds4run.launch.activations import FEW_TOKENS

MOST_ROWS = FEW_TOKENS  # up to which each row has the bits that it gets alone

# Of a further row, in single steps, until measured. Resident on an H200 it is 0.2 to 0.35, and with
# a small cache or on two cores about 0.5. Drafts that would not pay at this cost never measure it.
_FIRST_ROW_COST, _FIRST_CHEAP_ROW_COST = 0.45, 0.22
_LEAST_GAIN = 1.04
_MOST_DRAFTS_IN_A_ROW = 48  # and then a plain step is timed again
_FORGETTING_STEPS = 64  # without a draft, for half of the timings to go: they may have been unlucky

_FIRST_PASS_COST = 0.15  # of a drafter, until measured: one layer of some 40, and the head

# Of the time, for drafts that are made only to see how good they are. Between these bounds it
# follows their chance, and is greatest from about where the cheapest drafts begin to pay.
_LEAST_TRIAL_SHARE, _MOST_TRIAL_SHARE, _PROMISING_CHANCE = 0.0025, 0.01, 0.6


@dataclass(frozen=True)
class Plan:
    lengths: list[int]
    rate: float  # in tokens for a cost of 1
    least_chance: float  # at which one more token would pay for its drafting and its row


class DrafterCost:
    """What a drafter takes, and when to try one that does not pay, in case it has come to."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._timings = deque([_FIRST_PASS_COST], maxlen=15)
        self._pass = self._savings = _FIRST_PASS_COST

    def of(self, length: int) -> float:
        return self._drafter.passes(length) * self._pass

    def spend_savings(self) -> None:
        self._savings = 0.0

    def learn(self, length: int, cost: float) -> None:
        if passes := self._drafter.passes(length):
            self._timings.append(cost / passes)
            self._pass = median_low(self._timings)

    def affords_trial(self, chance: float) -> bool:
        """Called in each step without drafts, with the chance of a draft's first token."""
        share = _MOST_TRIAL_SHARE * min(chance / _PROMISING_CHANCE, 1)
        self._savings += max(share, _LEAST_TRIAL_SHARE)
        return 0 < self.of(1) <= self._savings


class DraftPolicy:
    """Costs are multiples of a single step, whose own time grows with the context.

    All figures are medians, since the system may stall any one step.
    """

    def __init__(self, rows_are_cheap: bool) -> None:
        self._first_row_cost = _FIRST_CHEAP_ROW_COST if rows_are_cheap else _FIRST_ROW_COST
        self._units: deque[float] = deque(maxlen=3)  # the seconds of a cost of 1, in plain steps
        self._timings: deque[tuple[int, float]] = deque(maxlen=31)  # rows and cost, with drafts
        self._recorded: set[tuple[int, bool]] = set()  # the kinds of step that have run
        self._follows_draft = False
        self._drafts_in_a_row = self._plain_steps = 0
        self._costs, self._is_stale = self._estimate(), False

    @property
    def unit(self) -> float | None:
        """The seconds of a cost of 1. None while a plain step is due, to measure that."""
        is_due = len(self._units) < 2 or self._drafts_in_a_row >= _MOST_DRAFTS_IN_A_ROW
        return None if is_due else median_low(self._units)

    def plan(
        self,
        rows: int,
        chances: Sequence[Sequence[float]],
        drafting: Callable[[int], float] = lambda length: 0.0,
    ) -> Plan:
        """The drafts that give a step of so many rows the most tokens a second.

        `drafting` is the cost of making them, by the length of the longest.
        """
        costs, lengths = self._costs, [0] * len(chances)
        best, best_rate, best_count = lengths.copy(), _LEAST_GAIN * rows / costs[rows], 0
        offers = sorted((-chance, which) for which, each in enumerate(chances) for chance in each)
        tokens, longest = float(rows), 0
        for count, (negated_chance, which) in enumerate(offers[: MOST_ROWS - rows], 1):
            lengths[which] += 1
            longest = max(longest, lengths[which])
            tokens -= negated_chance
            if (rate := tokens / (costs[rows + count] + drafting(longest))) > best_rate:
                best, best_rate, best_count = lengths.copy(), rate, count
        if not best_count:
            return Plan(best, best_rate, 0.0)
        row_cost = (costs[rows + best_count] - costs[rows]) / best_count
        further = drafting(max(best) + 1) - drafting(max(best))
        return Plan(best, best_rate, best_rate * (row_cost + further))

    def lengths(self, rows: int, drafts: Sequence[Draft]) -> list[int]:
        """How much to verify of drafts that have been made."""
        return self.plan(rows, [draft.chances for draft in drafts]).lengths

    def learn(self, rows: int, drafted: bool, seconds: float) -> None:
        """From a step of so many rows in all. The first of each size also records its graph."""
        follows_draft, self._follows_draft = self._follows_draft, drafted
        self._drafts_in_a_row += drafted
        if (rows, drafted) not in self._recorded:
            self._recorded.add((rows, drafted))
        elif not drafted and not follows_draft:  # whose commit it would include
            self._drafts_in_a_row = 0
            self._units.append(seconds / self._costs[rows])
            self._plain_steps += 1
            if self._timings and self._plain_steps % _FORGETTING_STEPS == 0:
                for _ in range(ceil(len(self._timings) / 2)):
                    self._timings.popleft()
                self._is_stale = True
        elif drafted and self._units:
            self._timings.append((rows, seconds / median_low(self._units)))
            self._is_stale = True

    def update_costs(self) -> None:
        """By what it has learnt. This takes long enough to be left until the device is busy."""
        if self._is_stale:
            self._costs, self._is_stale = self._estimate(), False

    def _estimate(self) -> list[float]:
        """By rows. A size with few timings of its own follows the others' cost of a row."""
        row_costs = [(cost - 1) / (rows - 1) for rows, cost in self._timings]
        row_cost = max(median_low([self._first_row_cost, *row_costs]), 0)

        def cost_of(size: int) -> float:
            own = [max(cost, 1) for rows, cost in self._timings if rows == size]
            return median_low([1 + row_cost * max(size - 1, 0), *own])

        return list(map(cost_of, range(MOST_ROWS + 1)))
