"""Drafts change when logits are computed, and never a reply."""

import re

import numpy as np
import pytest

import ds4run
from ds4run.api.engine import loaded_model
from ds4run.backends.cpu import CpuBackend
from ds4run.engine.state.storage import DeviceStorage
from ds4run.engine.worker import Worker
from tests.support.drafting import know, make_every_draft_pay, neural_drafter, text_of
from tests.support.models import model_path
from tests.support.running import random_ids
from tests.support.threads import together

pytestmark = pytest.mark.once_per_back_end

PROMPT = random_ids(246)  # so that a reply crosses into the next page
INTEGER = {"type": "integer"}
SETTINGS = {
    "greedy": {"temperature": 0, "logprobs": 2},
    "sampled": {"temperature": 1.2, "top_k": 0, "seed": 5, "logprobs": 1},
    "penalties": {"seed": 1, "repeat_penalty": 1.6, "presence_penalty": 1.5, "logit_bias": {7: 3}},
    "a schema": {"seed": 2, "json_schema": {"type": "array", "items": INTEGER, "minItems": 9}},
}


@pytest.fixture(autouse=True)
def every_draft_pays(monkeypatch):
    make_every_draft_pay(monkeypatch)


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_reply_is_the_same_with_drafts(device, tiny_model, settings):
    with ds4run.Session(tiny_model, device, draft="none") as plain:
        expected = list(plain.generate(PROMPT, 20, **SETTINGS[settings]))
        held, following = plain.tokens, plain.eval([3])
    with ds4run.Session(tiny_model, device) as session:
        know(session.engine, text_of(PROMPT, expected))
        assert list(session.generate(PROMPT, 20, **SETTINGS[settings])) == expected
        stats = session.stats
        assert session.tokens == held
        np.testing.assert_array_equal(session.eval([3]), following)
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.decode_tokens == len(expected) - 1


@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v2", "qwen3.6", "deepseek4"])
def test_rejected_tokens_leave_no_trace(device, family, tmp_path):
    """After a reply that is abandoned within a draft, the session is saved, and cut back."""
    prompt, results, text = PROMPT[:12], [], None
    for draft in ("none", "lookup"):
        with ds4run.Session(model_path(family), device, draft=draft) as session:
            if text:
                know(session.engine, text)
            reply = session.generate(prompt, 40, temperature=1.5, seed=0)
            text = text_of(prompt, [next(reply) for _ in range(18)]) + [0] * 30
            session.save(tmp_path / draft)
            again = list(session.generate([*text[:24], 1], 1, logprobs=3, temperature=0))
            session.load(tmp_path / draft)
            results.append((text, again, session.eval([2, 3]).tobytes()))
            drafted = session.stats.drafted_tokens
    assert results[0] == results[1]
    assert drafted > 0


@pytest.mark.parametrize("family", ["qwen3moe", "qwen3.6", "deepseek4"])
def test_replies_share_a_steps_drafts(device, family):
    path, prompts = model_path(family), [random_ids(5, seed=seed) for seed in range(3)]
    options = {"deterministic": True, "sessions": 3}

    def replies(engine):
        sessions = [engine.session() for _ in prompts]
        calls = [
            lambda session=session, prompt=prompt: list(session.generate(prompt, 12, seed=1))
            for session, prompt in zip(sessions, prompts, strict=True)
        ]
        return [each.result() for each in together(engine, calls)], [s.stats for s in sessions]

    with ds4run.Engine(path, device, draft="none", **options) as engine:
        expected, _ = replies(engine)
    with ds4run.Engine(path, device, expert_cache="50%", **options) as engine:
        know(engine, *map(text_of, prompts, expected))
        actual, stats = replies(engine)
    assert actual == expected
    assert all(each.drafted_tokens for each in stats)
    assert sum(each.accepted_tokens for each in stats) > 3


@pytest.mark.parametrize("family", ["qwen3moe", "qwen3.6", "deepseek4"])
def test_a_slow_reader_loses_only_its_draft(family):
    path, prompts = model_path(family), (PROMPT[:5], PROMPT[5:9])
    with ds4run.Engine(path, "cpu", draft="none") as engine:
        expected = [list(engine.session().generate(each, 12, seed=1)) for each in prompts]
    with ds4run.Engine(path, "cpu") as engine:
        know(engine, *map(text_of, prompts, expected))
        sessions = [engine.session() for _ in prompts]
        replies = [s.generate(each, 12, seed=1) for s, each in zip(sessions, prompts, strict=True)]
        assert list(zip(*replies, strict=True)) == list(zip(*expected, strict=True))


@pytest.mark.parametrize("family", ["qwen3moe", "gpt-oss", "qwen3.6", "deepseek4"])
@pytest.mark.parametrize("is_disturbed", [False, True])
def test_a_session_holds_what_its_reader_has_taken(family, is_disturbed, tmp_path):
    """Another session's pass makes a rolling state give up on tokens that are already chosen."""
    prompt, results, text = PROMPT[:5], {}, None
    for draft in ("none", "lookup"):
        with ds4run.Engine(model_path(family), "cpu", draft=draft, sessions=2) as engine:
            session, other, seen = engine.session(), engine.session(), []
            if text:
                know(engine, text)
            for length in range(12, 1, -1):
                session.reset()
                reply, chunks = session.generate(prompt, 40, temperature=1.5, seed=0), []
                while len(chunks) < length:
                    chunks.append(next(reply))
                    if is_disturbed and len(chunks) % 4 == 3:
                        other.eval([1])
                text = text or text_of(prompt, chunks)
                assert session.tokens == tuple(text[: len(prompt) + length - 1])
                if length % 2:
                    session.save(tmp_path / "saved")
                    session.load(tmp_path / "saved")
                seen.append((chunks, session.eval([2]).tobytes()))
            results[draft], accepted = seen, session.stats.accepted_tokens
    assert results["lookup"] == results["none"]
    assert accepted > 0


def test_accepted_tokens_take_no_job_and_no_wait(tiny_model, monkeypatch):
    with ds4run.Session(tiny_model, "cpu", draft="none") as plain:
        text = text_of(PROMPT[:5], plain.generate(PROMPT[:5], 20, **SETTINGS["penalties"]))
    submit, read, jobs, reads = Worker.submit, CpuBackend.read, [], []
    with ds4run.Session(tiny_model, "cpu") as session:
        know(session.engine, text)
        monkeypatch.setattr(Worker, "submit", lambda *a: jobs.append(submit(*a)))
        monkeypatch.setattr(CpuBackend, "read", lambda *a: reads.append(1) or read(*a))
        chunks = list(session.generate(PROMPT[:5], 20, **SETTINGS["penalties"]))
        assert len(jobs) == len(reads) == len(chunks) - session.stats.accepted_tokens < 10


@pytest.mark.parametrize("family", ["qwen3.6", "glm-4.5-air"])
def test_the_next_draft_is_made_while_the_reader_takes_the_tokens(family, monkeypatch):
    """It is made once, and leaves the tokens that are yet to be taken as they are."""
    with ds4run.Session(model_path(family), "cpu", draft="none") as plain:
        text = text_of(PROMPT[:5], plain.generate(PROMPT[:5], 40, temperature=1.5, seed=0))
    with ds4run.Session(model_path(family), "cpu", draft="mtp") as session:
        drafter, drafted_after = neural_drafter(session.engine), []
        propose, worker = drafter.propose, loaded_model(session.engine).worker

        def noting(requests):
            drafted_after.append(len(requests[0].history))
            return propose(requests)

        monkeypatch.setattr(drafter, "propose", noting)
        know(session.engine, text, real=drafter)
        reply = session.generate(PROMPT[:5], 40, temperature=1.5, seed=0)
        assert next(reply).token == text[5] and not worker.call(drafted_after.copy)
        for length in range(7, 30):
            assert next(reply).token == text[length - 1]
            assert worker.call(lambda: drafted_after[-1]) >= length
        stats = session.stats
    assert drafted_after == sorted(set(drafted_after))
    assert stats.accepted_tokens > 10
    assert stats.prefill_tokens + stats.decode_tokens == 28  # so none was read again


def test_a_draft_stops_at_the_end_of_the_context(tiny_model):
    with ds4run.Session(tiny_model, "cpu", 16, draft="none") as plain:
        expected = list(plain.generate(PROMPT[:5], seed=1))
    with ds4run.Session(tiny_model, "cpu", 16) as session:
        know(session.engine, text_of(PROMPT[:5], expected))
        assert list(session.generate(PROMPT[:5], seed=1)) == expected


def test_chat_many_drafts_by_lookup(tiny_model, capsys, monkeypatch):
    conversations = [[{"role": "user", "content": text * 9}] for text in ("ab ", "c d")]
    with ds4run.Engine(tiny_model, "cpu", draft="none") as engine:
        expected = engine.chat_many(conversations, 30, temperature=0)
    monkeypatch.setenv("DS4RUN_PROFILE", "1")
    with ds4run.Engine(tiny_model, "cpu") as engine:
        assert engine.chat_many(conversations, 30, temperature=0) == expected
    assert re.search(r"drafts: \d+ tokens, [1-9]\d* accepted", capsys.readouterr().err)


@pytest.mark.parametrize("family", ["qwen3.6", "deepseek4"])
def test_a_long_reply_has_the_same_state_and_copies_none(family, tmp_path, monkeypatch):
    """It passes every window and ratio, and its saved file has the same bytes."""
    reads, read_state = [], DeviceStorage.read_state
    monkeypatch.setattr(DeviceStorage, "read_state", lambda *a: reads.append(1) or read_state(*a))
    text, counts = None, []
    for draft in ("none", "lookup"):
        with ds4run.Session(model_path(family), "cpu", draft=draft) as session:
            if text:
                know(session.engine, text)
            reads.clear()
            ban = dict.fromkeys(session.tokenizer.end_ids, -100)
            text = text_of(PROMPT[:9], session.generate(PROMPT[:9], 280, seed=4, logit_bias=ban))
            counts.append(len(reads))
            session.save(tmp_path / draft)
            stats, engine = session.stats, session.engine
            assert engine.peak_device_memory <= engine.plan.total
    assert (tmp_path / "lookup").read_bytes() == (tmp_path / "none").read_bytes()
    assert counts[0] == counts[1]
    assert 100 < stats.accepted_tokens < stats.drafted_tokens
