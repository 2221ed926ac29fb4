"""The drafts of an engine's replies, from their proposal until they are accepted or dropped.

A step computes the logits after each drafted token, and the stage keeps them. The reply is then
sampled token by token as ever. While the sampled token is the drafted one, the next logits are
already there. So drafts change when logits are computed, and nothing else.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ds4run.engine.drafts.drafter import Draft, Drafter, Request
from ds4run.engine.drafts.policy import MOST_ROWS, DrafterCost, DraftPolicy
from ds4run.engine.sampling import Sampler
from ds4run.engine.stage import Retry, Span

_BEYOND_THE_PLAN = 2  # tokens that a drafter may add, when it is sure of those before

# After so many steps without a draft, planning waits until a step is under way. That costs no time,
# but the next draft then comes one step late.
_STEPS_BEFORE_REST = 16


class _Verified(NamedTuple):
    """A drafted token whose step has run."""

    position: int
    token: int
    row: int  # of the kept logits after it

    def was_chosen(self, reply: Sampler) -> bool:
        return self.position < len(reply.history) and reply.history[self.position] == self.token


@dataclass(frozen=True)
class _Order:
    drafter: Drafter
    lengths: list[int]  # the most for each request
    least_chance: float
    is_trial: bool


class _Drafted(NamedTuple):
    drafts: list[Draft]  # none, or one for each request
    seconds: float


_Step = tuple[Sequence[Span], Sequence[Sampler | None], Sequence[int]]  # as `extend` gets it
_Occasion = tuple[int, int, int]


def _occasion(rows: int, request: Request) -> _Occasion:
    """What a reply's draft depends on. Its history only ever grows."""
    return rows, len(request.history), request.most


class Speculation:
    def __init__(
        self,
        drafters: Sequence[Drafter],
        context: int,
        clock: Callable[[], float] = time.perf_counter,
        rows_are_cheap: bool = False,
    ) -> None:
        """`rows_are_cheap` is for a GPU that holds all experts."""
        self.policy = DraftPolicy(rows_are_cheap)
        self.drafters = {drafter: DrafterCost(drafter) for drafter in drafters}
        self._context, self._clock = context, clock
        # For each reply, those that its sequence does not hold yet.
        self._ahead: WeakKeyDictionary[Sampler, deque[_Verified]] = WeakKeyDictionary()
        self._has_drafts = False  # from a step that has some, until they `have_ended`
        self._plain_steps = 0  # in a row
        self._may_pay = False  # whether the next step is to be planned before its launch
        self._unplanned: _Step | None = None
        self._early: WeakKeyDictionary[Sampler, tuple[_Occasion, _Drafted]] = WeakKeyDictionary()
        self._started = 0.0

    @property
    def holds_drafts(self) -> bool:
        """Unless it does, there is nothing to accept, and no draft to make early."""
        return bool(self._ahead)

    def accept(self, sampler: Sampler, token: int) -> int | None:
        """The kept row with the logits after this token, if it is the next of its reply's draft."""
        if not (ahead := self._ahead.get(sampler)):
            return None
        if (drafted := ahead.popleft()).token == token:
            return drafted.row
        ahead.clear()
        return None

    def kept_rows(self, sampler: Sampler) -> Iterator[int]:
        """Those after its drafted tokens, for as long as the sampler goes on to choose these."""
        for drafted in self._ahead.get(sampler, ()):
            if (drafted.position, drafted.token) != (len(sampler.history) - 1, sampler.history[-1]):
                return
            yield drafted.row

    def drop(self, sampler: Sampler) -> None:
        self._ahead.pop(sampler, None)

    def have_ended(self) -> bool:
        """True once for each step with drafts, when no reply has any more of it to accept."""
        if not self._has_drafts:
            return False
        ahead = self._ahead.items()
        self._has_drafts = any(left and left[0].was_chosen(reply) for reply, left in ahead)
        return not self._has_drafts

    def draft_early(self, sampler: Sampler, slot: int, end: int) -> None:
        """For the next step of a reply that is alone, while its reader takes the latest tokens.

        It is skipped unless the last step had a draft, and so the next will probably have one.
        """
        has_drafted = sampler in self._ahead and not self._plain_steps
        if not (has_drafted and (most := self._room(1, len(sampler.history) - 1, end))):
            return
        request = Request(sampler, slot, most)
        with suppress(Exception):  # `extend` then tries again, and has a job to tell
            self._early[sampler] = _occasion(1, request), self._timed_draft(1, [request])

    def extend(
        self, spans: Sequence[Span], samplers: Sequence[Sampler | None], ends: Sequence[int]
    ) -> list[Span]:
        """A step's spans, with the drafts that pay. None goes past its position in `ends`.

        A span has a sampler here if it is the next token of a reply.
        """
        self._unplanned = None
        if self._plain_steps >= _STEPS_BEFORE_REST and not self._may_pay:
            self._unplanned, extended = (spans, samplers, ends), list(spans)
        else:
            extended = self._with_drafts(spans, *self._requests(spans, samplers, ends))
        self._started = self._clock()
        return extended

    def think_ahead(self) -> None:
        """Called while the device runs the step that `extend` made."""
        self.policy.update_costs()
        if self._unplanned:
            (rows, requests), self._unplanned = self._requests(*self._unplanned), None
            self._may_pay = bool(requests and self._plan(rows, list(requests.values())))

    def note(self, spans: Sequence[Span], samplers: Sequence[Sampler | None]) -> None:
        """Takes the step that `extend` made, once it has run."""
        rows, row = sum(len(span.ids) for span in spans), 0
        if rows <= MOST_ROWS and any(samplers):
            drafted = any(span.drafted for span in spans)
            self.policy.learn(rows, drafted, self._clock() - self._started)
        for span, sampler in zip(spans, samplers, strict=True):
            if span.drafted and sampler:
                verified = map(_Verified, count(span.start + 1), span.draft, count(row + 1))
                self._ahead[sampler] = deque(verified)
                self._has_drafts = True
            row += span.outputs

    def _requests(
        self, spans: Sequence[Span], samplers: Sequence[Sampler | None], ends: Sequence[int]
    ) -> tuple[int, dict[int, Request]]:
        """The step's rows, and a request by the index of each span that has room for a draft."""
        rows, requests = sum(len(span.ids) for span in spans), {}
        for index, (span, sampler, end) in enumerate(zip(spans, samplers, ends, strict=True)):
            if sampler and (most := self._room(rows, span.start, end)):
                requests[index] = Request(sampler, span.slot, most)
        return rows, requests

    def _with_drafts(
        self, spans: Sequence[Span], rows: int, requests: dict[int, Request]
    ) -> list[Span]:
        extended, asked = list(spans), list(requests.values())
        if not asked:
            return extended
        self._plain_steps += 1
        drafts, seconds = self._take_early(rows, asked[0]) or self._timed_draft(rows, asked)
        lengths = self.policy.lengths(rows, drafts) if drafts else []
        for index, draft, length in zip(requests, drafts, lengths, strict=False):
            extended[index] = spans[index].with_draft(draft.tokens[:length], seconds)
        if any(lengths):
            self._plain_steps = 0
            self._ahead.clear()  # the stage keeps the logits of one step
        return extended

    def _room(self, rows: int, start: int, end: int) -> int:
        """For drafted tokens after the one at `start`, in a step that has so many rows."""
        return max(min(MOST_ROWS - rows, min(end, self._context) - start - 1), 0)

    def _take_early(self, rows: int, request: Request) -> _Drafted | None:
        made_for, early = self._early.pop(request.reply, (None, None))
        return early if made_for == _occasion(rows, request) else None

    def _timed_draft(self, rows: int, requests: list[Request]) -> _Drafted:
        began, drafts = self._clock(), self._draft(rows, requests)
        return _Drafted(drafts, self._clock() - began)

    def _plan(self, rows: int, requests: list[Request]) -> _Order | None:
        """For the drafter that promises most, or on trial for one that promises nothing."""
        chances = {drafter: drafter.expect(requests) for drafter in self.drafters}
        if not self.policy.unit:
            return None
        plans = {
            drafter: self.policy.plan(rows, chances[drafter], cost.of)
            for drafter, cost in self.drafters.items()
        }
        drafter, plan = max(plans.items(), key=lambda each: each[1].rate)
        lengths = [length and length + _BEYOND_THE_PLAN for length in plan.lengths]
        if any(lengths):
            return _Order(drafter, lengths, plan.least_chance, is_trial=False)
        firsts = {each: own[0][0] for each, own in chances.items() if own[0]}
        if tried := [each for each in firsts if self.drafters[each].affords_trial(firsts[each])]:
            return _Order(tried[0], [1, *lengths[1:]], plan.least_chance, is_trial=True)
        return None

    def _draft(self, rows: int, requests: list[Request]) -> list[Draft]:
        order, unit = self._plan(rows, requests), self.policy.unit
        self._may_pay = order is not None and not order.is_trial
        if not (order and unit):
            return []
        cost = self.drafters[order.drafter]
        if order.is_trial:
            cost.spend_savings()
        requests = [
            Request(request.reply, request.slot, min(request.most, length))
            for request, length in zip(requests, order.lengths, strict=True)
        ]
        with suppress(Retry):  # a draft leaves the model's own state alone
            began, drafts = self._clock(), order.drafter.propose(requests, order.least_chance)
            longest = max(len(draft.tokens) for draft in drafts)
            cost.learn(max(longest, 1), (self._clock() - began) / unit)
            return drafts
        return []
