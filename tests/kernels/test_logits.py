import numpy as np
import pytest

from ds4run.launch.logits import (
    DRAW_ROWS,
    NOT_A_NUMBER,
    PAST_THE_LEADERS,
    TOKEN_PENALTY,
    Cuts,
    Likeliest,
    draw,
    penalize,
    read_leaders,
    summarize,
)
from ds4run.launch.profile import Profile


def leaders_of(rig, logits, sharpness=1.0):
    return read_leaders(
        rig.backend, summarize(rig.queue, rig.put(logits[None]), sharpness), sharpness
    )


@pytest.mark.parametrize("vocabulary", [1, 100, 700, 40_003, 270_000])
def test_leaders(rig, vocabulary):
    logits = 3 * rig.normal(vocabulary)
    leaders = leaders_of(rig, logits, sharpness=1.25)
    order = np.argsort(-logits, kind="stable")[: len(leaders.ids)]
    assert len(order) >= min(vocabulary, 40)
    np.testing.assert_array_equal(leaders.ids, order)
    np.testing.assert_array_equal(leaders.logits, logits[order])
    expected = np.exp(1.25 * (logits.astype(np.float64) - logits.max())).sum()
    assert leaders.mass == pytest.approx(expected, rel=1e-5)


def test_argmax_of_equal_logits_is_the_lowest_id(rig):
    logits = np.ones(2000, np.float32)
    logits[:130] = -np.inf
    assert leaders_of(rig, logits).ids.tolist() == [130]


def test_leaders_stop_where_a_crowded_group_may_hide_one(rig):
    logits = rig.normal(2000)
    logits[::128] = 100 - np.arange(16)
    assert leaders_of(rig, logits).ids.tolist() == [0, 128, 256, 384, 512]


@pytest.mark.parametrize(("rows", "vocabulary"), [(DRAW_ROWS + 1, 100), (5, 5003)])
def test_the_likeliest_of_each_row(rig, rows, vocabulary):
    logits = 3 * rig.normal(rows, vocabulary)
    logits[1, 77], logits[2, 77], logits[3] = np.nan, np.inf, -np.inf
    likeliest = Likeliest.take(rig.memory, rows)
    likeliest.find(rig.queue, rig.put(logits), range(rows))
    results = likeliest.read(rig.backend)
    assert results[1:4] == [None] * 3
    for found, row in zip([results[0], *results[4:]], [logits[0], *logits[4:]], strict=True):
        probability = 1 / np.exp(row.astype(np.float64) - row.max()).sum()
        assert found == (row.argmax(), pytest.approx(probability, rel=1e-5))


def drawn(rig, logits, cuts, chance):
    return rig.get(draw(rig.queue, rig.put(logits[None]), 1.0, cuts, [chance])).item()


@pytest.mark.parametrize("vocabulary", [4, 700, 5000])
def test_draw(rig, vocabulary):
    logits, ids = np.full(vocabulary, -np.inf, np.float32), [3, vocabulary - 2, 0, 1]
    logits[ids] = np.log([0.4, 0.3, 0.2, 0.1])
    for cuts, chance, place in (
        (Cuts(1), 0.99, 0),
        (Cuts(0, min_p=0.01), 0.39, 0),
        (Cuts(4), 0.41, 1),
        (Cuts(4), 1.0, 3),
        (Cuts(3), 0.99, 2),
        (Cuts(0, top_p=0.65), 0.99, 1),
        (Cuts(0, min_p=0.45), 0.8, 2),
    ):
        assert drawn(rig, logits, cuts, chance) == ids[place], (cuts, chance)


def test_each_row_of_a_draw_has_its_own_chance(rig):
    logits, chances = 3 * rig.normal(6, 700), rig.rng.random(6)
    order = np.argsort(-logits)[:, :10]
    running = np.exp(np.take_along_axis(logits, order, 1).astype(np.float64)).cumsum(axis=1)
    places = (running <= chances[:, None] * running[:, -1:]).sum(axis=1)
    tokens = draw(rig.queue, rig.put(logits), 1.0, Cuts(10), chances.tolist())
    assert len(set(places)) > 1
    np.testing.assert_array_equal(rig.get(tokens), order[range(6), places])


def test_a_draw_that_the_leaders_cannot_settle(rig):
    logits = 0.1 * rig.normal(5000)
    assert drawn(rig, logits, Cuts(0), 0.9) == drawn(rig, logits, Cuts(900), 0) == PAST_THE_LEADERS
    assert drawn(rig, logits, Cuts(0), 1e-5) == logits.argmax()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_draw_from_damaged_logits(rig, bad):
    logits = rig.normal(1000)
    logits[77] = bad
    assert drawn(rig, logits, Cuts(1), 0) == NOT_A_NUMBER
    assert drawn(rig, np.full(1000, -bad, np.float32), Cuts(40), 0.5) == NOT_A_NUMBER


@pytest.mark.parametrize("count", [1, 300, 1000])
def test_penalize(rig, count):
    logits, table = rig.normal(1000), np.empty(count, TOKEN_PENALTY)
    table["id"] = ids = rig.rng.permutation(1000)[:count]
    table["bias"], table["deduction"] = rig.normal(2, count)
    table["repeat"] = rig.rng.choice([0.75, 1, 1.5], count)
    on_device = rig.put(logits)
    penalize(rig.queue, on_device, rig.put(table))

    expected = logits.astype(np.float64)
    biased = expected[ids] + table["bias"]
    scaled = np.where(biased > 0, biased / table["repeat"], biased * table["repeat"])
    expected[ids] = scaled - table["deduction"]
    # The subtraction can cancel, which leaves the rounding of its operands.
    errors = np.abs(rig.get(on_device) - expected)
    assert (errors[ids] <= 1e-6 * (np.abs(scaled) + np.abs(table["deduction"]))).all()
    assert not np.delete(errors, ids).any()


def test_arrays_that_are_sent_arrive_as_they_were_even_past_the_room_for_them(rig):
    sizes = [100, 7, 2_200_000, 1_900_000, 300_000, 33]
    arrays = [rig.put(np.zeros(size, np.int32)) for size in sizes]
    for index, array in enumerate(arrays):
        values = np.arange(array.size, dtype=np.int32) + index
        rig.backend.send(array.address, values)
        values[:] = -1
    for index, array in enumerate(arrays):
        np.testing.assert_array_equal(rig.get(array), np.arange(array.size) + index)


def test_marks_count_calls_and_time(rig):
    rig.queue.profile = Profile(rig.backend)
    rig.queue.mark(None)
    for stage in ("first", "second", "first"):
        summarize(rig.queue, rig.put(rig.normal(1, 1000)), 1.0)
        rig.queue.mark(stage)
    totals = rig.queue.profile.read()
    assert {stage: calls for (_, stage), (_, calls) in totals.items()} == {"first": 2, "second": 1}
    assert all(seconds > 0 for seconds, _ in totals.values())
