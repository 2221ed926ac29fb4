"""The policy of a pipeline's batcher, with no device."""

import random

import pytest

from ds4run.engine.batcher import Job, Reading
from ds4run.engine.stage import Cancelled, Limits, Lost
from ds4run.engine.stages.batcher import Flight, PipelinedBatcher
from ds4run.errors import DeviceError
from tests.engine.test_batcher import (
    Bench,
    all_kinds_of_state,
    both_kinds_of_state,
    run_a_random_schedule,
)
from tests.support.running import random_ids


class FakePipeline:
    """A pass takes effect when it is sent, as all that follows it would see. It lands later."""

    def __init__(self, stage, depth):
        self.depth, self.limits, self.storage = depth, stage.limits, stage.storage
        self.take_stats = stage.take_stats
        self.on_the_way, self.overlaps = [], []  # the rows of each pass's spans; each such list
        self.absence = 0  # the calls of `restore` until a lost stage is back
        self._stage = stage

    def submit(self, spans, poll):
        assert not self.on_the_way
        self._require_whole()
        return self._stage.submit(spans, poll)

    def send(self, spans, poll, samplers):
        self._require_whole()
        self.on_the_way.append(rows := [len(span.ids) for span in spans])
        self.overlaps.append(list(self.on_the_way))
        try:
            result = self._stage.submit(spans, poll).collect(samplers)
        except (Cancelled, DeviceError) as error:
            result = error

        def land():
            self.on_the_way.remove(rows)
            self._require_whole()
            if isinstance(result, Exception):
                raise result
            return result

        return Flight(land, abandon=lambda: self.on_the_way.remove(rows))

    def lose(self, absence=3):
        self.absence = absence

    def is_whole(self):
        return not self.absence

    def restore(self):
        self.absence -= 1
        self.storage.rows[:] = self.storage.states[:] = -1
        return not self.absence

    def _require_whole(self):
        if self.absence:
            raise Lost("it is gone")


class PipelineBench(Bench):
    def __init__(self, depth, *arguments, **options):
        super().__init__(*arguments, **options)
        self.pipeline = FakePipeline(self.stage, depth)
        self.batcher = PipelinedBatcher(self.pipeline, self.pool)
        self._idle_steps = 0

    def step(self):
        passes, events = len(self.stage.passes), self.batcher.step()
        self._idle_steps = 0 if events or len(self.stage.passes) > passes else self._idle_steps + 1
        assert self._idle_steps < 20, "every job waits for another"
        for job, event in events:
            if not isinstance(event, Reading):
                self.running.remove(job)
                self.ends[job] = event


@pytest.mark.parametrize("depth", [2, 4])
def test_the_chunks_of_a_prompt_fill_every_stage(depth):
    bench = PipelineBench(depth)
    bench.reply(random_ids(8 * 1024 + 5), 3)
    bench.finish()
    assert bench.all_finished
    assert bench.stage.passes == [[1024]] * 8 + [[5], [1], [1]], "as on one device"
    assert [len(each) for each in bench.pipeline.overlaps] == [
        min(chunk, depth + 1) for chunk in range(1, 9)
    ]


def test_a_rolling_prompt_pauses_only_for_its_checkpoints():
    bench = PipelineBench(2, pages=80, rolls=True)
    job = bench.reply(random_ids(18 * 1024 + 1), 1)
    bench.finish()
    assert bench.all_finished
    assert sorted(job.sequence.checkpoints.saved) == [8 * 1024, 16 * 1024, 18 * 1024]


@pytest.mark.parametrize(("depth", "replies", "group"), [(2, 2, 1), (2, 8, 4), (3, 9, 3)])
def test_replies_are_divided_into_a_group_for_each_stage(depth, replies, group):
    bench = PipelineBench(depth)
    for token in range(replies):
        bench.reply([token], 10)
    bench.finish()
    assert bench.all_finished
    steady = bench.pipeline.overlaps[depth - 1 : 9 * depth]
    assert steady == [[[1] * group] * depth] * len(steady) != []


def test_a_reply_that_is_alone_is_not_sent_to_the_threads():
    bench = PipelineBench(2)
    bench.reply(random_ids(100), 5)
    bench.finish()
    assert bench.all_finished
    assert bench.pipeline.overlaps == []


@both_kinds_of_state
def test_an_older_job_gets_the_pages_of_replies_that_are_always_on_their_way(rolls):
    bench = PipelineBench(2, pages=4, rolls=rolls)
    older = bench.reply(random_ids(1000), 2)
    younger = [bench.reply([token], 200) for token in (1, 2)]
    while older in bench.running:
        bench.step()
    assert all(len(bench.replies[job][0]) < 100 for job in younger)
    bench.finish()
    assert bench.all_finished


@both_kinds_of_state
def test_lost_tokens_are_read_again_in_passes_like_their_first(rolls):
    bench = PipelineBench(2, rolls=rolls)
    job = bench.reply(random_ids(1500), 30)
    while len(bench.replies[job][0]) < 20:
        bench.step()
    prompt, before = [each for each in bench.stage.passes if each[0] > 8], len(bench.stage.passes)
    bench.pipeline.lose()
    bench.finish()
    assert bench.all_finished
    again = bench.stage.passes[before:]
    assert again[: len(prompt)] == prompt
    assert max(map(sum, again[len(prompt) :])) == 8


def test_a_job_with_no_tokens_only_catches_up():
    bench = PipelineBench(2)
    sequence = bench.add(Job(bench.sequence(), random_ids(300))).sequence
    bench.finish()
    bench.pipeline.lose()
    bench.add(Job(sequence, []))
    bench.finish()
    assert bench.all_finished
    assert (sequence.position, bench.stage.passes) == (300, [[300], [300]])


@all_kinds_of_state
@pytest.mark.parametrize("seed", range(16))
def test_any_schedule_gives_the_right_tokens_and_loses_no_page(rolls, slack, seed):
    rng, limits = random.Random(seed), Limits(16, 8, 100, 60)
    pages, slots = rng.choice([4, 5, 12]), rng.choice([1, 3, 8])
    bench = PipelineBench(rng.choice([1, 2, 4]), pages, slots, rolls, limits, slack)
    run_a_random_schedule(
        bench, rng, mishaps=0.01, most_steps=30, lose=lambda: bench.pipeline.lose(rng.randint(1, 4))
    )
    assert bench.pipeline.on_the_way == []
