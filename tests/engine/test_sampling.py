"""The sampler against transformers' logits processors, and OpenAI's definition of penalties."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from numpy.random import default_rng

from ds4run import InputError
from ds4run.engine.draws import Logits
from ds4run.engine.sampling import KeptRow, Sampler, Sampling, sample_rows
from ds4run.launch import logits as on_device
from ds4run.launch.memory import Arena

HISTORY = list(range(0, 3000, 7))


def choose(rig, sampler, logits):
    (choice,) = sample_rows([(sampler, Logits(rig.backend, rig.queue, logits))])
    return choice


def openai_penalties(settings, reply):
    """mu[j] -> mu[j] - c[j] * alpha_frequency - float(c[j] > 0) * alpha_presence"""

    def step(_, mu):
        c = torch.tensor([reply.count(j) for j in range(mu.shape[1])], dtype=torch.float64)
        return mu - c * settings.frequency_penalty - (c > 0) * settings.presence_penalty

    return step


def expected_probabilities(logits, settings, reply=()):
    biases = {(token,): float(bias) for token, bias in settings.logit_bias.items()}
    steps = [transformers.SequenceBiasLogitsProcessor(biases)] if biases else []
    steps += [
        transformers.RepetitionPenaltyLogitsProcessor(float(settings.repeat_penalty)),
        openai_penalties(settings, reply),
        transformers.TemperatureLogitsWarper(float(settings.temperature)),
        transformers.TopKLogitsWarper(settings.top_k or len(logits)),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ]
    scores = torch.tensor(logits[None], dtype=torch.float64)
    for step in steps:
        scores = step(torch.tensor([[*HISTORY, *reply][-settings.repeat_last_n :]]), scores)
    return scores[0].softmax(-1).numpy()


@pytest.mark.parametrize("spread", [0.5, 4], ids=["flat", "peaked"])
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"top_k": 5},
        {"top_k": 1000},
        {"top_p": 0.8, "temperature": 0.6},
        {"min_p": 0.1, "temperature": 1.5},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.05},
        {"top_k": 9000, "top_p": 0.0},
        {"top_k": 10, "repeat_penalty": 1.8, "repeat_last_n": 300},
        {"top_k": -1, "presence_penalty": 1.5},
        {"top_k": 3, "frequency_penalty": -0.3, "logit_bias": {7: 12, 8: 12.5}},
    ],
    ids=str,
)
def test_each_random_number_picks_the_token_that_transformers_would(rig, spread, given):
    logits = spread * rig.normal(3000)
    settings = Sampling(**{"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 5} | given)
    sampler, on_device, reply = Sampler(settings, HISTORY), rig.put(logits[None]), []
    for chance in default_rng(5).random(8):
        probabilities = expected_probabilities(logits, settings, reply)
        order = np.argsort(-probabilities, kind="stable")
        edges = np.concatenate([[0], np.cumsum(probabilities[order])])
        reply.append(choose(rig, sampler, on_device).token)
        place = order.tolist().index(reply[-1])
        assert probabilities[order[place]] > 0
        assert edges[place] - 1e-5 <= chance <= edges[place + 1] + 1e-5
    np.testing.assert_array_equal(rig.get(on_device)[0], logits)


def test_replies_in_one_step_keep_their_own_penalties(rig):
    """A few tokens lead, so they recur. Some are in the prompt, which only one penalty sees."""
    logits = rig.normal(3000)
    logits[2980:2996] = 8 + rig.normal(16)
    given = [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.4},
        {"repeat_penalty": 1.3, "repeat_last_n": 3},
        {"logit_bias": {int(logits.argmax()): -100, 14: 9}, "frequency_penalty": 2},
        {"logit_bias": {2989: 3}, "repeat_penalty": 1.2, "presence_penalty": -1}
        | {"frequency_penalty": 1, "repeat_last_n": 5},
        {},
    ]
    settings = [Sampling(temperature=0, **each) for each in given]
    row = Logits(rig.backend, rig.queue, rig.put(logits[None]))
    requests = [(Sampler(each, HISTORY), row) for each in settings]
    replies = [[] for _ in settings]
    for _ in range(8):
        for each, reply, choice in zip(settings, replies, sample_rows(requests), strict=True):
            expected = expected_probabilities(logits, replace(each, temperature=1), reply)
            assert choice.token == expected.argmax(), (each, reply)
            reply.append(choice.token)
    assert len(set(map(tuple, replies))) == len(replies)


def test_penalties_hold_among_the_tokens_that_a_grammar_allows(rig):
    allowed = np.arange(3000) < 3
    settings = Sampling(temperature=0, frequency_penalty=1, logit_bias={2: 1.5, 9: 100})
    sampler, logits = Sampler(settings, [0], lambda: allowed), rig.put(np.zeros((1, 3000), "f4"))
    assert [choose(rig, sampler, logits).token for _ in range(5)] == [2, 2, 0, 1, 2]


@pytest.mark.parametrize(
    ("right", "refused", "late_draws"),
    [(3, None, 0), (1, None, 0), (3, 1, 2)],
    ids=["all right", "one right", "a second random number"],
)
def test_foreseen_draws_change_no_choice(rig, monkeypatch, right, refused, late_draws):
    settings = Sampling(2, seed=4, repeat_penalty=1.5, repeat_last_n=2, frequency_penalty=2)
    row = Logits(rig.backend, rig.queue, rig.put(3 * rig.normal(1, 3000)))

    def new_sampler():
        def instead_of(token):
            return np.arange(3000) != token if len(sampler.history) - 1 == refused else None

        return (sampler := Sampler(settings, [0], instead_of=instead_of))

    plain, drafting = new_sampler(), new_sampler()
    expected = [choose(rig, plain, row.values) for _ in range(6)]
    kept = [KeptRow(each.token ^ (n >= right), row) for n, each in enumerate(expected[:3])]
    choices = sample_rows([(drafting, row)], kept=[kept])
    draw, draws = on_device.draw, []
    monkeypatch.setattr(on_device, "draw", lambda *given: draws.append(draw(*given)))
    choices += [each.sample(drafting) for each in kept[:right]]
    assert len(draws) == late_draws
    choices += [choose(rig, drafting, row.values) for _ in range(5 - right)]
    assert choices == expected


def test_neighbours_share_launches_and_choose_as_they_do_alone(rig, monkeypatch):
    """The runs end where the settings change, and where a launch is full."""
    settings = [Sampling(0.7, seed=0), Sampling(0.7, seed=1, logit_bias={9: 100})]
    settings += [Sampling(1.1, seed=n, repeat_penalty=1 + n % 2) for n in range(17)]
    logits = rig.put(3 * rig.normal(len(settings), 3000))
    rows = [logits.rows(row, row + 1) for row in range(len(settings))]
    pairs = list(zip(settings, rows, strict=True))
    alone = [choose(rig, Sampler(each, HISTORY), row) for each, row in pairs]
    draw, sizes = on_device.draw, []
    monkeypatch.setattr(on_device, "draw", lambda *given: sizes.append(len(draw(*given))))
    requests = [
        (Sampler(each, HISTORY), Logits(rig.backend, rig.queue, row)) for each, row in pairs
    ]
    assert sample_rows(requests) == alone
    assert (sizes, alone[1].token) == ([2, 16, 1], 9)


def test_penalties_add_no_wait_for_a_gpu(rig, monkeypatch):
    if not rig.backend.traits.gpu:
        pytest.skip("The CPU has nothing to wait for")
    settings = Sampling(temperature=0, repeat_penalty=1.1, logit_bias={5: 100})
    row = Logits(rig.backend, rig.queue, rig.put(rig.normal(1, 3000)))
    rig.queue.scratch = scratch = Arena(size=1 << 20)
    scratch.address = rig.put(np.zeros(scratch.size, np.uint8)).address
    driver, waits = rig.backend._driver, []
    wait = driver.synchronize
    monkeypatch.setattr(driver, "synchronize", lambda stream: waits.append(wait(stream)))
    choices = sample_rows([(Sampler(settings, HISTORY), row) for _ in range(2)])
    assert ([choice.token for choice in choices], len(waits)) == ([5, 5], 1)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"top_k": -2}, "top_k is -2"),
        ({"presence_penalty": 2.5}, "from -2 to 2"),
        ({"frequency_penalty": float("nan")}, "frequency_penalty is nan"),
        ({"logit_bias": [[1, 2]]}, "must map token ids"),
        ({"logit_bias": {"the": 1}}, "token id in logit_bias is 'the'"),
        ({"logit_bias": {-1: 1}}, "token id in logit_bias is -1"),
        ({"logit_bias": {"3": 101}}, r"logit_bias\[3\] is 101"),
    ],
)
def test_settings_out_of_range(given, complaint):
    with pytest.raises(InputError, match=complaint):
        Sampling(**given)


@pytest.mark.parametrize("count", [0, 5, 100])
def test_logprobs_are_the_models_own(rig, count):
    logits = rig.normal(3000)
    settings = Sampling(temperature=3, top_k=0, top_p=1, min_p=0, repeat_penalty=2, logprobs=count)
    choice = choose(rig, Sampler(settings, HISTORY), rig.put(logits[None]))
    expected = torch.tensor(logits).double().log_softmax(-1)
    assert choice.logprob == pytest.approx(expected[choice.token].item(), abs=1e-5)
    best = expected.topk(count)
    assert [token for token, _ in choice.top_logprobs] == best.indices.tolist()
    assert [value for _, value in choice.top_logprobs] == pytest.approx(
        best.values.tolist(), abs=1e-5
    )


def test_usual_sampling_reads_back_a_small_part_of_the_vocabulary(rig, monkeypatch):
    logits, sizes, read = rig.put(3 * rig.normal(1, 50_000)), [], rig.backend.read
    monkeypatch.setattr(rig.backend, "read", lambda at, size: sizes.append(size) or read(at, size))
    choose(rig, Sampler(Sampling(seed=0), HISTORY), logits)
    assert 0 < sum(sizes) < logits.nbytes / 20


def test_top_p_that_reaches_past_the_leaders_seldom_reads_the_rest(rig, monkeypatch):
    logits, sizes, read = 3 * rig.normal(50_000), [], rig.backend.read
    settings = Sampling(temperature=1, top_k=0, top_p=0.95, min_p=0, seed=2)
    probabilities = expected_probabilities(logits, settings)
    assert np.count_nonzero(probabilities) > 2000
    order = np.argsort(-probabilities, kind="stable")
    expected = order[np.cumsum(probabilities[order]).searchsorted(default_rng(2).random(12))]

    sampler, on_device = Sampler(settings, HISTORY), rig.put(logits[None])
    monkeypatch.setattr(rig.backend, "read", lambda at, size: sizes.append(size) or read(at, size))
    assert [choose(rig, sampler, on_device).token for _ in expected] == expected.tolist()
    assert 0 < sizes.count(logits.nbytes) < len(expected) / 2


def test_equal_tokens_are_drawn_in_the_order_of_their_ids(rig):
    settings = Sampling(top_k=0, top_p=1, min_p=0, seed=3)
    sampler, logits = Sampler(settings, HISTORY), rig.put(np.ones((1, 3000), "f4"))
    drawn = [choose(rig, sampler, logits).token for _ in range(4)]
    assert drawn == (3000 * default_rng(3).random(4)).astype(int).tolist()
