"""MTP layers, DSpark and draft models: their logits, their memory, and files that do not fit."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

import ds4run
from ds4run.api.engine import loaded_model
from ds4run.engine.drafts import choice
from ds4run.engine.drafts.layers import LayerDrafter
from ds4run.engine.drafts.model import ModelDrafter
from ds4run.engine.drafts.neural import Guess
from ds4run.engine.passes import Passes
from tests.engine.test_models import FLOAT_ERROR
from tests.support.drafting import know, make_every_draft_pay, neural_drafter, text_of
from tests.support.llama_drafts import assistant_oracle, dspark_oracle, mtp_oracle
from tests.support.llama_oracle import llama_logits
from tests.support.models import MODELS, model_path, write_random_model
from tests.support.models.drafts import write_assistant, write_dspark, write_mtp
from tests.support.running import random_ids, row_errors
from tests.support.threads import together

pytestmark = pytest.mark.once_per_back_end

PROMPT = random_ids(27)  # past V4's window
SAMPLING = {"temperature": 1.5, "seed": 3, "top_k": 0, "min_p": 0}

# The row, and what writes its side file.
DRAFTS = {
    "qwen3.6": ("qwen3.6", None),
    "glm-4.5-air": ("glm-4.5-air", None),
    "glm-4.7-flash": ("glm-4.7-flash", None),
    "qwen3.5, side file": ("qwen3.5", partial(write_mtp, name="qwen3.5")),
    "glm-4.6, side file": ("glm-4.6", partial(write_mtp, name="glm-4.6")),
    "deepseek-v3, side file": ("deepseek-v3", partial(write_mtp, name="deepseek-v3")),
    "V4's MTP": ("deepseek4", partial(write_mtp, name="deepseek4")),
    "DSpark": ("deepseek4", write_dspark),
    "qwen3.8-dense": ("qwen3.8-dense", None),
    "Flash Next's MTP": ("flash-next-merged", partial(write_mtp, name="flash-next-merged")),
    "GLM 5's MTP": ("glm-5.2", None),
    "GLM-5.3-Flash's MTP": ("glm-5.3-flash", partial(write_mtp, name="glm-5.3-flash")),
    "Gemma's assistant": ("gemma4", partial(write_assistant, name="gemma4")),
    "a small Gemma's assistant": ("gemma4-small", partial(write_assistant, name="gemma4-small")),
}


@dataclass
class Seen:
    length: int  # of the history
    drafted: list
    guess: Guess
    logits: np.ndarray | None = None


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """Every guess of a drafter. Every draft is verified."""
    found, by_layers, run = [], LayerDrafter._guess, ModelDrafter._guess
    draft_pass, outputs, logits = Passes.draft, {}, {}

    def note(draft, guess, logits=None):
        drafted = [each.token for each in draft.guesses]
        found.append(Seen(len(draft.request.history), drafted, guess, logits))
        return guess

    def keeping_output(self, shape):
        outputs[id(self.model), shape.rows] = output = draft_pass(self, shape)
        return output

    def noting_layers(self, drafts):
        guesses, stage = by_layers(self, drafts), self._stage
        row = len(drafts[0].guesses) % self._rows
        slots = [each.request.slot for each in drafts]
        if not row:
            output = outputs[id(stage._passes.model), len(drafts) * self._rows]
            logits.update(
                zip(slots, np.split(output.logits.read(stage.backend), len(slots)), strict=True)
            )
        return list(map(note, drafts, guesses, (logits[slot][row] for slot in slots)))

    monkeypatch.setattr(Passes, "draft", keeping_output)
    monkeypatch.setattr(LayerDrafter, "_guess", noting_layers)
    monkeypatch.setattr(ModelDrafter, "_guess", lambda self, d: list(map(note, d, run(self, d))))
    make_every_draft_pay(monkeypatch, longest=3)
    return found


def files_of(case, folder):
    row, write = DRAFTS[case]
    model = write_random_model(folder / "model.gguf", row, keys=MODELS[row].llama_cpp_hints)
    return model, write(folder / "draft.gguf") if write else "mtp"


def reply_with(model, draft, device="cpu", tokens=20, prompt=PROMPT, **options):
    """The real drafter runs before each step, and then most of a true draft is verified."""
    with ds4run.Session(model, device, draft="none", **options) as plain:
        expected = list(plain.generate(prompt, tokens, logprobs=1, **SAMPLING))
    with ds4run.Session(model, device, draft=draft, **options) as session:
        engine, text = session.engine, text_of(prompt, expected)
        know(engine, text, real=neural_drafter(engine))
        assert list(session.generate(prompt, tokens, logprobs=1, **SAMPLING)) == expected
        assert 0 < session.stats.accepted_tokens < session.stats.drafted_tokens
        assert engine.peak_device_memory <= engine.plan.total
    return text


def assert_like_llama_cpp(case, folder, seen, device="cpu", **options):
    model, draft = files_of(case, folder)
    text = reply_with(model, draft, device, **options)
    if case == "DSpark":
        with dspark_oracle(model, draft, text) as block:
            rows = [[part[len(each.drafted)] for part in block(each.length)] for each in seen]
        expected, confidences = map(np.array, zip(*rows, strict=True))
        assert np.median(abs(confidences - [each.guess.confidence for each in seen])) < FLOAT_ERROR
    else:
        oracle = assistant_oracle if "assistant" in case else mtp_oracle
        with oracle(model, model if draft == "mtp" else draft, text) as logits:
            expected = np.array([logits(each.length, each.drafted) for each in seen])
    assert len({each.length for each in seen}) > 1
    assert row_errors(np.array([each.logits for each in seen]), expected).max() < FLOAT_ERROR
    assert [each.guess.token for each in seen] == expected.argmax(axis=1).tolist()


@pytest.mark.parametrize("case", DRAFTS)
def test_logits_match_llama_cpp_between_rejections(case, tmp_path, seen):
    assert_like_llama_cpp(case, tmp_path, seen, batch_size=16)


@pytest.mark.parametrize(
    "case", ["qwen3.6", "glm-4.7-flash", "V4's MTP", "DSpark", "Gemma's assistant"]
)
def test_on_every_back_end_through_the_cache(device, case, tmp_path, seen):
    options = {"expert_cache": "60%", "deterministic": True}
    assert_like_llama_cpp(case, tmp_path, seen, device, tokens=6, prompt=PROMPT[:3], **options)


@pytest.mark.parametrize("case", ["V4's MTP", "DSpark"])
def test_ds4s_layout_drafts_the_same(case, tmp_path, seen):
    model, draft = files_of(case, tmp_path)
    reply_with(model, draft, tokens=8)
    reply_with(model, DRAFTS[case][1](tmp_path / "ds4.gguf", ds4=True), tokens=8)
    np.testing.assert_array_equal(*np.split(np.array([each.logits for each in seen]), 2))


@pytest.mark.parametrize("smaller", ["llama", "qwen3.5", "gpt-oss-truncated"])
def test_a_draft_model_matches_llama_cpp(smaller, seen):
    text = reply_with(model_path("qwen3moe"), model_path(smaller), tokens=14)
    assert_guesses_of(model_path(smaller), seen, lambda length: text[:length])


def assert_guesses_of(path, seen, history):
    assert len(seen) > 5
    for each in seen:
        logits = llama_logits(path, [*history(each.length), *each.drafted])[-1]
        assert each.guess.token == logits.argmax()
        assert each.guess.confidence == pytest.approx(1 / np.exp(logits - logits.max()).sum(), 0.02)


def test_a_draft_model_on_every_back_end(device, seen):
    text = reply_with(model_path("mixtral"), model_path("llama"), device, 6, PROMPT[:3])
    assert_guesses_of(model_path("llama"), seen, lambda length: text[:length])


def test_a_draft_model_forgets_the_start_of_a_long_history(monkeypatch, seen):
    monkeypatch.setattr(choice, "_MODEL_CONTEXT", 64)
    text = reply_with(model_path("mixtral"), model_path("llama"), prompt=random_ids(80))
    assert {each.length > 88 for each in seen} == {False, True}
    assert_guesses_of(model_path("llama"), seen, lambda n: text[64 if n > 88 else 32 : n])


def test_a_model_accepts_all_of_its_own_drafts():
    path = model_path("qwen3.5")
    with ds4run.Engine(path, "cpu", draft=path, sessions=2) as engine:
        sessions = [engine.session() for _ in range(2)]
        calls = [
            lambda each=each, length=length: list(each.generate(PROMPT[:length], 30, temperature=0))
            for each, length in zip(sessions, (5, 7), strict=True)
        ]
        assert [len(each.result()) for each in together(engine, calls)] == [30, 30]
        assert all(each.stats.accepted_tokens >= 20 for each in sessions)


@pytest.mark.parametrize("case", ["glm-4.5-air", "DSpark", "Flash Next's MTP", "Gemma's assistant"])
def test_replies_in_one_step_get_the_drafts_that_they_get_alone(case, tmp_path, seen):
    model, draft = files_of(case, tmp_path)
    prompts, logits = [PROMPT[:2], PROMPT[2:8]], []
    for groups in ([prompts], [prompts[:1], prompts[1:]]):
        seen.clear()
        with ds4run.Engine(model, "cpu", draft=draft, sessions=2) as engine:
            for group in groups:
                replies = [engine.session().generate(each, 3, **SAMPLING) for each in group]
                [each.result() for each in together(engine, [partial(list, r) for r in replies])]
        logits.append({(each.length, *each.drafted): each.logits for each in seen})
    assert len(logits[0]) > 4
    for key, values in logits[0].items():
        assert row_errors(values, logits[1][key]) < FLOAT_ERROR


@pytest.mark.parametrize("case", ["qwen3.6", "glm-4.5-air", "DSpark", "Flash Next's MTP"])
def test_a_saved_session_loads_with_any_drafter(case, tmp_path, seen):
    """With the same one, it brings the draft's cache too."""
    (model, layers), prompt = files_of(case, tmp_path), random_ids(270)

    def go_on(session):
        seen.clear()
        reply = list(session.generate([*prompt, 1, 2], 4, logprobs=1, **SAMPLING))
        return reply, [each.logits for each in seen]

    with (
        ds4run.Session(model, "cpu", draft=layers) as drafting,
        ds4run.Session(model, "cpu", draft="none") as plain,
    ):
        for name, session in ("drafting", drafting), ("plain", plain):
            session.eval(prompt)
            session.save(tmp_path / name)
        expected, drafts = go_on(drafting)
        for session, name in (plain, "drafting"), (drafting, "plain"), (drafting, "drafting"):
            session.load(tmp_path / name)
            reply, again = go_on(session)
            assert reply == expected
    errors = row_errors(np.array(again), np.array(drafts))
    if case == "glm-4.5-air":  # with no rolling state, one row is made from a stale hidden state
        assert np.median(errors) < 0.02
    else:
        assert not errors.any()


def test_draft_experts_are_cached_and_give_way_when_idle(monkeypatch):
    with ds4run.Session(model_path("qwen3.6"), "cpu", expert_cache="30%", draft="mtp") as session:
        model = loaded_model(session.engine)
        guess, after_drafts = LayerDrafter._guess, []

        def looking(drafter, drafts):
            guesses = guess(drafter, drafts)
            after_drafts.append(model.stage.snapshot().experts)
            return guesses

        monkeypatch.setattr(LayerDrafter, "_guess", looking)
        list(session.generate(PROMPT, 8, **SAMPLING))
        for token in random_ids(20):
            session.eval([token])
        idle = model.worker.call(model.stage.snapshot).experts
        stats = session.stats
    assert min(each.on_device[3].sum() for each in after_drafts) >= 2
    assert not idle.on_device[-1].any()
    assert stats.expert_hits + stats.expert_misses > 2 * 3 * (27 + 20 + 7 + stats.drafted_tokens)


def test_the_profile_has_the_drafts_own_stages(monkeypatch, capsys):
    monkeypatch.setenv("DS4RUN_PROFILE", "1")
    with ds4run.Session(model_path("qwen3.6"), "cpu", draft="mtp") as session:
        list(session.generate(PROMPT, 3, **SAMPLING))
    assert "gate_full" in capsys.readouterr().err.partition("\ndraft, 6 tokens")[2]


def test_auto_takes_a_files_layer_unless_it_displaces_experts():
    path = model_path("qwen3.6")
    with ds4run.Engine(path, "cpu", draft="lookup") as plain, ds4run.Engine(path, "cpu") as auto:
        assert (plain.plan.drafter, auto.plan.drafter) == (None, "MTP")
        assert auto.plan.all_experts == plain.plan.all_experts * 4 // 3
        assert auto.plan.dense > plain.plan.dense and auto.plan.kv_cache > plain.plan.kv_cache
        just_enough = plain.plan.all_experts
    for draft, drafter in ("auto", None), ("mtp", "MTP"):
        with ds4run.Engine(path, "cpu", expert_cache=just_enough, draft=draft) as engine:
            assert engine.plan.drafter == drafter


def test_auto_runs_a_model_whose_layer_is_broken(tmp_path, caplog):
    def lose(tensors):
        del tensors["blk.3.nextn.hnorm.weight"]

    path = write_random_model(tmp_path / "m.gguf", "qwen3.6", rearrange=lose)
    with ds4run.Engine(path, "cpu") as engine:
        assert engine.plan.drafter is None and "nextn.hnorm" in caplog.text
    with pytest.raises(ds4run.ModelError, match=r"nextn\.hnorm"):
        ds4run.Engine(path, "cpu", draft="mtp")


def test_a_layer_that_gives_no_numbers_drafts_nothing(tmp_path):
    def spoil(name, values):
        return values * np.nan if "enorm" in name else None

    replies = []
    for edit in (None, spoil):
        path = write_random_model(tmp_path / "m.gguf", "qwen3.6", formats=Q.Q8_0, edit=edit)
        with ds4run.Session(path, "cpu", draft="mtp") as session:
            replies.append(list(session.generate(PROMPT, 5, **SAMPLING)))
            assert bool(session.stats.drafted_tokens) == (edit is None)
    assert replies[0] == replies[1]


MISFITS = {
    "made for the architecture glm4moe": ("qwen3.5", partial(write_mtp, name="glm-4.6")),
    "made for the architecture deepseek4": ("glm-4.6", partial(write_dspark, ds4=True)),
    "does not follow 2 layers": ("glm-4.6", partial(write_mtp, name="glm-4.6", layers=3)),
    "a draft for glm-4.6.gguf calls for": ("glm-4.6", partial(write_mtp, name="glm-4.6", ffn=64)),
    r"layers \[1, 9\]": ("deepseek4", partial(write_dspark, keys={"target_layers": [2, 10]})),
    "made for the architecture gemma4": ("llama", partial(write_assistant, name="gemma4")),
    "a draft for gemma4.gguf calls for": (
        "gemma4",
        partial(write_assistant, name="gemma4", dim=96),
    ),
    "640 tokens": ("llama", partial(write_random_model, name="llama", vocab=640)),
}


@pytest.mark.parametrize("finding", MISFITS)
def test_a_draft_that_does_not_fit_is_refused_by_name(finding, tmp_path):
    row, write = MISFITS[finding]
    with pytest.raises(ds4run.ModelError, match=rf"other\.gguf.*{finding}.*made for this model"):
        ds4run.Engine(model_path(row), "cpu", draft=write(tmp_path / "other.gguf"))


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        ("mtp", "no MTP layer"),
        ("lookpu", "auto, lookup, mtp, none"),
        (4, "auto, lookup, mtp, none"),
    ],
)
def test_a_drafter_that_is_not_there(draft, message):
    with pytest.raises(ds4run.InputError, match=message):
        ds4run.Engine(model_path("llama"), "cpu", draft=draft)
