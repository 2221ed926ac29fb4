"""The batcher's and the pool's policy, with no device."""

import random

import numpy as np
import pytest

from ds4run.engine.batcher import Batcher, Finished, Job, Reading
from ds4run.engine.stage import Cancelled, Limits
from ds4run.engine.state.pages import on_device
from ds4run.engine.state.pool import SequencePool
from ds4run.engine.state.sequence import TokenSequence
from ds4run.errors import DeviceError
from ds4run.launch.places import PAGE_TOKENS
from tests.support.fake_stage import FakeStage, expected_logits, expected_reply
from tests.support.running import random_ids

LIMITS = Limits(step=32, short_span=32, batch=1024, chunk=100)
CHECKPOINTS, SESSIONS = 3, 2

both_kinds_of_state = pytest.mark.parametrize("rolls", [False, True], ids=["kv", "rolling"])
all_kinds_of_state = pytest.mark.parametrize(
    ("rolls", "slack"), [(False, 0), (True, 0), (True, 150)], ids=["kv", "rolling", "ring"]
)


class Bench:
    def __init__(self, pages=64, slots=64, rolls=False, limits=LIMITS, slack=0):
        self.stage = FakeStage(limits, pages, slots, rolls, slack)
        self.pool = SequencePool(self.stage, CHECKPOINTS, SESSIONS, shares=True, slack=slack)
        self.batcher = Batcher(self.stage, self.pool)
        self.running, self.ends, self.replies = set(), {}, {}

    def sequence(self):
        self.pool.add(sequence := TokenSequence())
        return sequence

    def add(self, job):
        self.running.add(job)
        self.batcher.add(job)
        return job

    def reply(self, prompt, count, sequence=None, **options):
        tokens = []

        def follow(choice):
            tokens.append(choice.token)
            return len(tokens) < count

        sequence = sequence or self.sequence()
        job = Job(sequence, prompt, len(prompt) - 1, sampler=object(), follow=follow, **options)
        self.replies[job] = tokens, expected_reply(prompt, count)
        return self.add(job)

    def step(self):
        passes, events = self.batcher.passes, self.batcher.step()
        assert events or self.batcher.passes > passes, "every job waits for another"
        for job, event in events:
            if not isinstance(event, Reading):
                self.running.remove(job)
                self.ends[job] = event

    def finish(self):
        while self.running:
            self.step()
        for job, (tokens, expected) in self.replies.items():
            is_whole = isinstance(self.ends[job], Finished)
            assert tokens == (expected if is_whole else expected[: len(tokens)])

    @property
    def all_finished(self):
        return all(isinstance(event, Finished) for event in self.ends.values())


def test_short_spans_share_a_step():
    bench, texts = Bench(), [random_ids(count, seed=count) for count in (1, 5, 20)]
    jobs = [bench.add(Job(bench.sequence(), ids, all_logits=True)) for ids in texts]
    bench.finish()
    assert bench.stage.passes == [[1, 5, 20]]
    for job, ids in zip(jobs, texts, strict=True):
        np.testing.assert_array_equal(bench.ends[job].result, expected_logits(ids))


def test_more_replies_than_a_step_holds_advance_evenly():
    bench = Bench()
    for seed in range(40):
        bench.reply(random_ids(1, seed=seed), 50)
    for _ in range(20):
        bench.step()
    assert bench.stage.passes == [[1] * 32] * 20
    assert {len(tokens) for tokens, _ in bench.replies.values()} <= {15, 16, 17}


def test_a_long_prompt_goes_whole_when_it_is_alone():
    bench = Bench()
    bench.reply(random_ids(1500), 1)
    bench.finish()
    assert bench.stage.passes == [[1024], [476]]


def test_a_long_prompt_goes_in_chunks_between_the_steps_of_a_reply():
    bench = Bench()
    bench.reply([1], 4)
    bench.reply(random_ids(1500), 1)
    bench.finish()
    assert bench.stage.passes == [[1], [100], [1], [100], [1], [100], [1], [1024], [176]]


def test_replies_that_nobody_watches_do_not_slow_a_prompt():
    bench = Bench()
    bench.reply([1], 3, watched=False)
    bench.reply(random_ids(1500), 1)
    bench.finish()
    assert bench.stage.passes == [[1], [1024], [1], [476], [1]]


def test_a_short_prompt_does_not_wait_behind_a_long_one():
    bench = Bench()
    bench.reply(random_ids(3000), 1)
    bench.step()
    bench.step()
    bench.reply(random_ids(60, seed=2), 1)
    bench.finish()
    assert bench.stage.passes == [[1024], [60], [1024], [952]]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    bench = Bench()
    document = bench.reply(random_ids(3000), 1)
    for seed in range(40):
        turn = bench.add(Job(bench.sequence(), random_ids(60, seed=seed)))
        while turn in bench.running:
            bench.step()
    assert document in bench.ends
    assert bench.stage.passes[:10] == [[60]] * 8 + [[1024], [60]]


@both_kinds_of_state
def test_conversations_with_a_common_start_share_its_pages(rolls):
    bench, start = Bench(rolls=rolls), random_ids(4 * PAGE_TOKENS + 9)
    jobs = [bench.reply([*start, *random_ids(40, seed=seed)], 5) for seed in range(2, 8)]
    bench.finish()
    # A rolling state is kept where two prompts part only once there are two.
    copies = 2 if rolls else 1
    assert len(on_device(job.sequence for job in jobs)) <= copies * 4 + len(jobs)
    assert sum(map(sum, bench.stage.passes)) <= copies * len(start) + len(jobs) * (9 + 40 + 5)
    assert bench.all_finished


def test_a_common_start_that_is_shorter_than_a_page_is_read_once():
    bench, start = Bench(), random_ids(56)
    jobs = [bench.reply([*start, *random_ids(10, seed=seed)], 5) for seed in range(2, 8)]
    bench.finish()
    assert sum(map(sum, bench.stage.passes)) == len(start) + len(jobs) * (10 + 4)
    assert bench.all_finished


def test_a_shared_page_is_copied_before_either_side_writes_it():
    bench, start = Bench(), random_ids(PAGE_TOKENS + 50)
    first = bench.reply(start, 1).sequence
    bench.finish()
    second = bench.reply([*start, 1], 1).sequence
    bench.finish()
    bench.reply([*start[:100], 2, 3], 9, first)
    bench.reply([*start, 1, 4], 9, second)
    bench.finish()
    assert second.stats.reused_tokens == 2 * len(start) + 1
    assert bench.all_finished


@both_kinds_of_state
@pytest.mark.parametrize(("pages", "slots"), [(3, 64), (64, 2)], ids=["pages", "slots"])
def test_replies_that_outgrow_the_pool_wait_and_end_whole(rolls, pages, slots):
    bench = Bench(pages, slots, rolls)
    prompts = [random_ids(length, seed=length) for length in (250, 240, 500, 3)]
    for prompt in prompts:
        bench.reply(prompt, 270 if len(prompt) < 500 else 20)
    bench.finish()
    assert bench.all_finished
    assert sum(map(sum, bench.stage.passes)) == sum(map(len, prompts)) + 3 * 269 + 19
    all_pages = sum(len(job.sequence.pages) for job in bench.replies)
    assert bench.stage.storage.pages_read <= 2 * all_pages, "the replies swap at every turn"


def test_an_idle_sequence_is_set_aside_unless_it_is_disposable():
    bench = Bench(pages=4)
    kept, dropped = (bench.reply(random_ids(500, seed=seed), 1).sequence for seed in (1, 2))
    bench.finish()
    dropped.disposable = True
    bench.reply(random_ids(300, seed=3), 1)
    bench.finish()
    assert (len(dropped.tokens), len(on_device([kept]))) == (0, 2)
    bench.reply(random_ids(1000, seed=4), 1)
    bench.finish()
    assert (len(kept.tokens), len(on_device([kept]))) == (500, 0)
    bench.reply([*kept.tokens, 1], 3, kept)
    bench.finish()
    assert bench.stage.passes[-3:] == [[1]] * 3


@both_kinds_of_state
def test_a_pass_that_fails_ends_only_its_own_jobs(rolls):
    bench = Bench(rolls=rolls)
    spared, hit = bench.reply([1], 5), bench.reply(random_ids(900), 1)

    def fail_the_second_chunk():
        if bench.stage.passes == [[1], [100], [1], [100]]:
            raise DeviceError("a fault")

    bench.stage.midway = fail_the_second_chunk
    bench.finish()
    assert isinstance(bench.ends[spared], Finished)
    assert isinstance(bench.ends[hit], DeviceError)
    again = bench.reply(hit.ids, 3, hit.sequence)
    bench.finish()
    assert isinstance(bench.ends[again], Finished)


@pytest.mark.parametrize(
    ("lengths", "position"),
    [([280], 280), ([290, 280], 280), ([279], 0), ([290, 279], 0)],
    ids=str,
)
def test_a_ring_goes_back_by_its_slack_in_all(lengths, position):
    bench, ids = Bench(rolls=True, slack=20), random_ids(300)
    sequence = bench.add(Job(bench.sequence(), ids)).sequence
    bench.finish()
    for length in lengths:
        bench.pool.cut(sequence, length)
    assert sequence.position == bench.pool.reusable(sequence, ids) == position
    bench.reply(ids, 3, sequence)
    bench.finish()
    assert bench.all_finished


def run_a_random_schedule(bench, rng, mishaps, most_steps, lose=None):
    """`mishaps` is the chance that a pass fails. `lose` is one more thing that may happen."""
    texts = [[*random_ids(shared), *random_ids(900 - shared, seed=shared)] for shared in (2, 600)]
    sequences = [bench.sequence() for _ in range(6)]
    actions = ["reply"] * 5 + ["cut", "close", "dispose"] + ["reply", "reply", "lose"] * bool(lose)

    def fail_or_cancel():
        if rng.random() < mishaps:
            raise DeviceError("a fault")
        if rng.random() < 2 * mishaps:
            rng.choice(sorted(bench.running, key=lambda job: job.rank)).cancelled = True

    bench.stage.midway = fail_or_cancel
    for _ in range(60):
        sequence, action = sequences[index := rng.randrange(len(sequences))], rng.choice(actions)
        if action == "reply":
            prompt = rng.choice(texts)[: rng.choice([256, 257, 513, rng.randint(1, 900)])]
            bench.reply(prompt, rng.randint(1, 30), sequence)
        elif action == "lose":
            lose()
        elif action == "dispose":
            sequence.disposable = not sequence.disposable
        elif action == "cut":
            bench.batcher.land()  # as the worker does before any call
            bench.batcher.cancel(sequence)
            bench.pool.cut(sequence, rng.randint(0, len(sequence.tokens)))
        else:
            bench.batcher.land()
            bench.pool.close(sequence)
            sequences[index] = bench.sequence()
        for _ in range(rng.randrange(most_steps)):
            if bench.running:
                bench.step()
        assert sum(len(each.checkpoints.saved) for each in sequences) <= CHECKPOINTS * SESSIONS
    bench.finish()
    assert Finished in (kinds := set(map(type, bench.ends.values())))
    assert kinds <= {Finished, Cancelled, DeviceError}
    bench.pool.close_all()
    assert bench.pool.pages.free == bench.stage.storage.pages


@all_kinds_of_state
@pytest.mark.parametrize("seed", range(12))
def test_any_schedule_gives_the_right_tokens_and_loses_no_page(rolls, slack, seed):
    rng, limits = random.Random(seed), Limits(8, 4, 200, 60)
    bench = Bench(rng.choice([4, 5, 12]), rng.choice([1, 3, 8]), rolls, limits, slack)
    run_a_random_schedule(bench, rng, mishaps=0.02, most_steps=12)
