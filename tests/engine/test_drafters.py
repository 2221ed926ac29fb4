"""Lookup against a plain search, and the policy on devices of known costs."""

import random

import numpy as np
import pytest

from ds4run.engine.drafts.lookup import Lookup, LookupDrafter, MatchChances
from ds4run.engine.drafts.neural import Guess, NeuralDrafter
from ds4run.engine.drafts.policy import DraftPolicy
from ds4run.engine.drafts.speculation import Speculation
from ds4run.engine.sampling import Sampler, Sampling
from ds4run.engine.stage import Span


def match_length(history, end):
    """Of the tokens before `end`, with the history's last."""
    pairs = zip(reversed(history[:end]), reversed(history), strict=False)
    return next((n for n, (a, b) in enumerate(pairs) if a != b), end)


@pytest.mark.parametrize("vocabulary", [3, 12, 200])
def test_lookup_copies_what_followed_the_longest_match(vocabulary):
    rng, lookup = random.Random(vocabulary), Lookup(MatchChances())
    history = [rng.randrange(vocabulary) for _ in range(40)]
    for _ in range(150):
        start = rng.randrange(len(history))
        history += rng.choice([[rng.randrange(vocabulary)], history[start : start + 4]])
        draft = lookup.propose(history, 1)
        lengths = {end: match_length(history, end) for end in range(1, len(history))}
        longest = max(lengths.values())
        best = {history[end] for end, length in lengths.items() if length == longest > 0}
        assert set(draft.tokens) <= best and bool(draft.tokens) == bool(best)


def test_a_repetition_is_drafted_past_the_present():
    draft = Lookup(MatchChances()).propose([9, 1, 2, 1, 2, 1], 5)
    assert draft.tokens == [2, 1, 2, 1, 2]
    assert draft.chances == sorted(draft.chances, reverse=True)


@pytest.mark.parametrize(("period", "least", "most"), [(7, 0.95, 1), (None, 0, 0.25)])
def test_lookup_learns_how_often_it_is_right(period, least, most):
    rng, history, lookup = random.Random(0), [0], Lookup(MatchChances())
    chances = []
    for position in range(1500):
        history.append(position % period if period else rng.randrange(10))
        chances += lookup.propose(history, 1).chances
    assert least <= sum(chances[-200:]) / 200 <= most


class Guessing(NeuralDrafter):
    """The true text is all zeros. Each pass moves the clock on."""

    most_replies = 8

    def __init__(self, device, acceptance, pass_cost, knows_itself=False):
        super().__init__()
        self.device, self.acceptance, self.pass_cost = device, acceptance, pass_cost
        self.knows_itself = knows_itself

    def _guess(self, drafts):
        self.device.spend(self.pass_cost)
        rights = [self.device.rng.random() < self.acceptance for _ in drafts]
        return [Guess(int(not right), right if self.knows_itself else 0.5) for right in rights]


class Device:
    """Its steps slow down as the context grows, and some stall."""

    def __init__(self, row_cost, stalls=False):
        self.rng, self.row_cost, self.stalls = random.Random(0), row_cost, stalls
        self.seconds, self.cost, self.unit = 0.0, 0.0, 1.0

    def spend(self, cost):
        stall = 30 if self.stalls and self.rng.random() < 0.03 else 1
        self.seconds += self.unit * cost * stall * self.rng.uniform(0.95, 1.05)
        self.cost += cost

    def gain(self, speculation, replies=1, steps=600):
        """Over no drafts."""
        samplers, before = [Sampler(Sampling(), [0]) for _ in range(replies)], self.cost
        for _ in range(steps):
            self.unit += 1 / steps
            spans = [Span(slot, 0, np.zeros(1, np.int32), 1) for slot in range(replies)]
            spans = speculation.extend(spans, samplers, [100] * replies)
            speculation.think_ahead()
            self.spend(1 + self.row_cost * (sum(len(span.ids) for span in spans) - 1))
            speculation.note(spans, samplers)
            for sampler in samplers:
                sampler.accept(0)
                while speculation.accept(sampler, 0) is not None:
                    sampler.accept(0)
        tokens = sum(len(sampler.history) - 1 for sampler in samplers)
        return tokens / (self.cost - before) * (1 + self.row_cost * (replies - 1)) / replies

    def speculation(self, *drafters):
        return Speculation(drafters, 100, lambda: self.seconds)


def gain(row_cost, acceptance, pass_cost, replies=1, stalls=False, knows_itself=False):
    device = Device(row_cost, stalls)
    drafter = Guessing(device, acceptance, pass_cost, knows_itself)
    return device.gain(device.speculation(drafter), replies)


@pytest.mark.parametrize("stalls", [False, True])
@pytest.mark.parametrize("pass_cost", [0.01, 0.12, 0.6])
@pytest.mark.parametrize("row_cost", [0.2, 0.5, 1.0])
@pytest.mark.parametrize("acceptance", [0.2, 0.6, 0.75, 0.95])
def test_the_policy_comes_near_the_best_length_and_never_loses_much(
    row_cost, pass_cost, acceptance, stalls
):
    each = row_cost + pass_cost
    best = max(sum(acceptance**n for n in range(k + 1)) / (1 + each * k) for k in range(8))
    assert gain(row_cost, acceptance, pass_cost, stalls=stalls) >= max(0.97, 0.85 * best)


def test_many_replies_leave_no_room_for_drafts():
    assert gain(0.2, 0.95, 0.01, replies=2) > 1.5
    assert gain(0.2, 0.95, 0.01, replies=7) < 1.05


def test_a_drafters_confidence_cuts_its_drafts():
    assert gain(0.4, 0.7, 0.1, knows_itself=True) > 1.1 * gain(0.4, 0.7, 0.1)


def test_a_drafter_that_has_come_to_pay_is_taken_up_again():
    device = Device(row_cost=0.2)
    drafter = Guessing(device, acceptance=0.05, pass_cost=0.12)
    speculation = device.speculation(drafter)
    assert device.gain(speculation) < 1
    drafter.acceptance = 0.9
    assert device.gain(speculation) > 1.5


def test_a_poor_drafter_gets_few_trials():
    device = Device(row_cost=0.5)
    speculation = device.speculation(Guessing(device, acceptance=0.1, pass_cost=0.3))
    device.gain(speculation)
    assert 0.995 < device.gain(speculation) < 1


@pytest.mark.parametrize(("rows_are_cheap", "length"), [(False, 0), (True, 1)])
def test_a_middling_draft_is_tried_only_where_rows_are_cheap(rows_are_cheap, length):
    assert DraftPolicy(rows_are_cheap).plan(1, [[0.4]]).lengths == [length]


@pytest.mark.parametrize("seed", range(3))
def test_drafts_return_soon_after_a_spell_of_slow_rows(seed):
    device = Device(row_cost=0.2)
    device.rng.seed(seed)
    speculation = device.speculation(Guessing(device, acceptance=0.8, pass_cost=0.05))
    device.gain(speculation)
    device.row_cost = 3
    device.gain(speculation, steps=100)
    device.row_cost = 0.2
    assert device.gain(speculation) > 1.25


def test_drafts_grow_again_after_bad_luck_with_their_later_tokens():
    device = Device(row_cost=0.2)
    drafter = Guessing(device, acceptance=0.9, pass_cost=0.12)
    for _ in range(30):
        drafter._later.learn(False)
    assert device.gain(device.speculation(drafter)) > 1.55  # one token a step gives 1.44


def test_planning_waits_for_the_launch_while_no_draft_pays(monkeypatch):
    device, drafter, asked = Device(row_cost=0.2), LookupDrafter(), []
    speculation, expect = device.speculation(drafter), drafter.expect
    monkeypatch.setattr(drafter, "expect", lambda requests: asked.append(1) or expect(requests))
    sampler = Sampler(Sampling(), [0])

    def step(token):
        """Whether it planned before the launch, and whether it drafted."""
        asked.clear()
        sampler.accept(token)
        spans = speculation.extend([Span(0, 0, np.array([token]), 1)], [sampler], [100])
        was_asked = bool(asked)
        speculation.think_ahead()
        device.spend(1)
        speculation.note(spans, [sampler])
        assert len(asked) == 1
        return was_asked, spans[0].drafted > 0

    assert [step(token) for token in range(1, 40)][20:] == [(False, False)] * 19
    assert [step(token) for token in range(1, 30)][10:] == [(True, True)] * 19


def test_the_better_drafter_is_taken():
    device = Device(row_cost=0.2)
    assert device.gain(device.speculation(Guessing(device, 0.6, 0.12), LookupDrafter())) > 2.8
