"""The gain from draft layers at stated rates of acceptance, by the size of the expert cache.

Random weights accept nothing. So the reply is forced to follow the benchmark's token stream, after
it has been sampled as usual. The real drafter runs, and then each of its guesses is replaced: by
the right token at the stated rate, and otherwise by another of the same topic.

The row of idle layers has them loaded and filling their cache, but never asked for a draft.

The last columns are what the policy has measured, in plain steps: one pass of the drafter, and a
step that verifies 1, 2 or 3 drafted tokens.
"""

import random
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import click
from matplotlib.figure import Figure

import ds4run
from ds4run.api.engine import loaded_model
from ds4run.engine.drafts.layers import LayerDrafter
from ds4run.engine.drafts.neural import Guess
from ds4run.engine.drafts.policy import MOST_ROWS
from ds4run.engine.drafts.speculation import Speculation
from ds4run.engine.passes import Shape
from ds4run.engine.sampling import Sampler
from ds4run.synthetic import workload


class Simulated(LayerDrafter):
    def __init__(self, model, stream, acceptance):
        super().__init__(model.stage, model.blueprint.model.draft)
        self._stream, self._acceptance, self._rng = stream, acceptance, random.Random(0)
        self.lost = 0  # guesses whose logits were not numbers, which took their time all the same

    def _guess(self, drafts):
        def forced(draft, guess):
            is_wrong = self._rng.random() >= self._acceptance
            self.lost += guess is None
            token = self._stream[draft.position + 1] ^ is_wrong
            return Guess(token, guess.confidence if guess else 0.0)

        return list(map(forced, drafts, super()._guess(drafts)))


def decode(session, stream, prompt, settling, steps):
    """Tokens a second, and the statistics of the timed ones."""
    choose = Sampler.choose

    def scripted(sampler, logits, token):
        return replace(choose(sampler, logits, token), token=stream[len(sampler.history)])

    session.reset()
    with mock.patch.object(Sampler, "choose", scripted):
        reply = session.generate(stream[:prompt], temperature=0)
        for _ in range(settling):
            next(reply)
        before, started = session.stats, time.perf_counter()
        for _ in range(steps):
            next(reply)
        return steps / (time.perf_counter() - started), session.stats - before


def record_graphs(stage):
    """Each takes as long as a dozen steps, once in an engine's life."""
    for rows in range(2, MOST_ROWS + 1):
        stage.queue.scratch.used = 0
        if stage.graphs.get(Shape(rows, False, defers=stage._defers)) and stage._defers:
            stage.graphs.get_commit(rows)


def costs(speculation):
    (drafter,) = speculation.drafters.values()
    return " | ".join(f"{cost:.2f}" for cost in (drafter.of(1), *speculation.policy._costs[2:5]))


def plot(gains, rates, title, path):
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    panel = figure.subplots()
    for cache, values in gains.items():
        panel.plot([100 * rate for rate in rates], values, "o-", label=cache)
    panel.axhline(1, color="grey", linewidth=1)
    panel.set(title=title, xlabel="Simulated acceptance, % a token", ylabel="Gain over no drafts")
    panel.legend(title="Expert cache")
    panel.grid(alpha=0.3)
    figure.savefig(path)


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--draft", default="mtp", show_default=True, help="Or a file of draft layers.")
@click.option("--device", default="auto", show_default=True)
@click.option("--caches", default="auto,50%", show_default=True)
@click.option("--acceptance", default="0.2,0.5,0.75,0.9", show_default=True)
@click.option("--prompt", default=512, show_default=True)
@click.option("--settling", default=256, show_default=True, help="Untimed tokens.")
@click.option("--steps", default=512, show_default=True, help="Timed tokens.")
@click.option("--plot", "picture", type=click.Path(dir_okay=False, path_type=Path))
def main(model, draft, device, caches, acceptance, prompt, settling, steps, picture):
    rates, gains = [float(each) for each in acceptance.split(",")], {}
    context = prompt + settling + steps + 16
    print("| Cache | Acceptance | Tokens/s | Gain | Drafted | Accepted | Pass | 1 | 2 | 3 |")
    for cache in caches.split(","):
        with ds4run.Session(model, device, context, cache, draft="none") as session:
            loaded_model(session.engine).prepare_to_measure()
            stream = workload(context, session.tokenizer.vocab_size).tolist()
            decode(session, stream, prompt, 1, settling)
            plain, _ = decode(session, stream, prompt, settling, steps)
            # The draft layers have to make do with the same memory.
            dense, experts = session.engine.plan.dense, session.engine.plan.experts
            is_cached = session.engine.plan.placement != "resident"
        print(f"| {cache} | no drafts | {plain:.1f} | | | |", flush=True)
        if is_cached:
            with ds4run.Engine(model, device, context, experts, draft=draft) as engine:
                experts -= engine.plan.dense - dense
        size = experts if is_cached else cache
        with ds4run.Session(model, device, context, size, draft=draft) as session:
            loaded = loaded_model(session.engine)
            loaded.prepare_to_measure()
            decode(session, stream, prompt, 1, settling)
            loaded.worker.call(partial(record_graphs, loaded.stage))
            loaded.batcher._speculation = None
            idle, _ = decode(session, stream, prompt, settling, steps)
            print(f"| {cache} | idle layers | {idle:.1f} | {idle / plain:.2f} | | |", flush=True)
            for rate in rates:
                drafter = Simulated(loaded, stream, rate)
                speculation = Speculation([drafter], context)
                loaded.batcher._speculation = speculation
                speed, stats = decode(session, stream, prompt, settling, steps)
                gains.setdefault(cache, []).append(speed / plain)
                counts = f"{stats.drafted_tokens} | {stats.accepted_tokens} | {costs(speculation)}"
                row = f"{cache} | {rate:.0%} | {speed:.1f} | {speed / plain:.2f} | {counts}"
                print(f"| {row} |", flush=True)
                if drafter.lost:
                    click.echo(f"{drafter.lost} of the drafter's rows were not numbers.", err=True)
            title = f"{model.stem} on {session.engine.device}"
    if picture:
        plot(gains, rates, title, picture)


if __name__ == "__main__":
    main()
