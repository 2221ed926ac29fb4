"""Closing, cancelling and interrupting, at the worst moments."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import ds4run
from tests.support.models import model_path
from tests.support.running import random_ids
from tests.support.threads import HANG_SECONDS, before_each_block, interrupt, wait_until

pytestmark = pytest.mark.once_per_back_end

PROMPT = random_ids(300)
LONG_PROMPT = random_ids(513)  # too long for a graph, which runs to its end
ROOM_FOR_IT = {"context": 1024, "rope_scale": 2}


def close_from_another_thread(session, closers):
    """Returns once the close has begun. It ends only after the pass has."""
    closers.append(threading.Thread(target=session.close))
    closers[-1].start()
    wait_until(lambda: session._context.sequence.closed)


@pytest.mark.parametrize("cache", ["auto", "30%"])
@pytest.mark.parametrize("owns_engine", [True, False], ids=["own engine", "shared engine"])
def test_close_from_another_thread_ends_a_prompt_within_a_layer(
    device, tiny_model, cache, owns_engine
):
    session = ds4run.Session(tiny_model, device, expert_cache=cache, **ROOM_FOR_IT)
    closers, blocks = [], []
    closed = session if owns_engine else session.engine.session()

    def close(block):
        blocks.append(block)
        close_from_another_thread(closed, closers)

    with session, before_each_block(session.engine, close):
        with pytest.raises(ds4run.InputError, match="is closed"):
            closed.eval(LONG_PROMPT)
        closers[0].join()
    assert blocks == [0]


def test_a_model_with_no_experts_stops_within_a_layer_too(device):
    closers, blocks = [], []

    def close(block):
        blocks.append(block)
        close_from_another_thread(session, closers)

    engine = ds4run.Engine(model_path("llama"), device, **ROOM_FOR_IT)
    with engine, before_each_block(engine, close):
        session = engine.session()
        with pytest.raises(ds4run.InputError, match="is closed"):
            session.eval(LONG_PROMPT)
        closers[0].join()
    assert blocks == [0]


@pytest.mark.parametrize("what", ["session", "engine"])
def test_close_from_the_progress_callback(device, tiny_model, what):
    def progress(job, done, total):
        if job == "Reading the prompt" and 0 < done < total:
            (session if what == "session" else session.engine).close()

    session = ds4run.Session(tiny_model, device, batch_size=16, progress=progress)
    with pytest.raises(ds4run.InputError, match="is closed"):
        session.eval(PROMPT)


@pytest.mark.parametrize("cache", ["auto", "30%"])
def test_closing_an_engine_while_four_threads_evaluate(device, tiny_model, cache):
    engine, evaluated = ds4run.Engine(tiny_model, device, expert_cache=cache), set()

    def evaluate(rows):
        session = engine.session()
        while True:
            session.eval(PROMPT[:rows])
            session.reset()
            evaluated.add(rows)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(evaluate, rows) for rows in (1, 2, 9, 40)]
        wait_until(lambda: len(evaluated) == 4 or any(each.done() for each in futures))
        engine.close()
        for future in futures:
            with pytest.raises(ds4run.InputError, match="is closed"):
                future.result(HANG_SECONDS)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["eval", "generate", "save", "load"])
def test_the_next_call_is_right_wherever_ctrl_c_lands(tiny_model, kind, tmp_path):
    """The experts are read from the file, by the reader's threads."""
    ids, path = PROMPT[:7], tmp_path / "saved"
    with ds4run.Session(tiny_model, "cpu", expert_cache="20%", batch_size=2, threads=1) as session:
        expected = session.eval(ids, all_logits=True)
        session.reset()
        session.eval(ids[:6])
        session.save(path)
        call = {
            "eval": lambda: session.eval(ids[2:6]),
            "generate": lambda: list(session.generate(ids[:6], 1)),
            "save": partial(session.save, path),
            "load": partial(session.load, path),
        }[kind]
        for moment in itertools.count(step=3 if kind in ("save", "load") else 1):
            session.reset()
            session.eval(ids[:2])
            was_interrupted = interrupt(call, moment)
            held = len(session.tokens)
            assert session.tokens == tuple(ids[:held])
            logits = session.eval(ids[held:], all_logits=True)
            np.testing.assert_array_equal(logits, expected[held:], f"at moment {moment}")
            if not was_interrupted:
                break
        session.load(path)
    assert moment > 50


def test_a_cancelled_prompt_leaves_the_cache_warm_and_the_counts_true(device, tiny_model):
    """One token, many times over, so that its experts are all that the cache has seen."""
    with ds4run.Engine(tiny_model, device, expert_cache="90%", deterministic=True) as engine:
        stays, leaves, closers = engine.session(), engine.session(), []
        stays.eval([7] * 300)
        with (
            before_each_block(engine, lambda block: close_from_another_thread(leaves, closers)),
            pytest.raises(ds4run.InputError, match="is closed"),
        ):
            leaves.eval([7] * 300)
        closers[0].join()
        before = stays.stats
        stays.reset()
        stays.eval([7] * 300)
        assert (stays.stats - before).expert_misses == 0
        counts = leaves.stats
        assert (counts.expert_hits, counts.expert_misses, counts.expert_calls) == (300 * 2, 0, 1)
