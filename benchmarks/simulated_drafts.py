"""The gain from draft layers at stated rates of acceptance, by the size of the expert cache.

Random weights accept nothing. So the reply is forced to follow the benchmark's token stream, after
it has been sampled as usual. The real drafter runs, and then each of its guesses is replaced: by
the right token at the stated rate, and otherwise by another of the same topic.

An engine with the layers and one without take turns, since a host's speed drifts by more than a
poor drafter costs. A row is the round of the median gain. That of idle layers has them loaded and
filling their cache, but never asked for a draft.

The last columns are what the policy has measured, in plain steps: one pass of the drafter, and a
step that verifies 1, 2 or 3 drafted tokens.
"""

import random
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median_low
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
    def __init__(self, model, stream, acceptance, seed):
        super().__init__(model.stage, model.blueprint.model.draft)
        self._stream, self._acceptance, self._rng = stream, acceptance, random.Random(seed)
        self.lost = 0  # guesses whose logits were not numbers, which took their time all the same

    def _guess(self, drafts):
        def forced(draft, guess):
            is_wrong = self._rng.random() >= self._acceptance
            self.lost += guess is None
            token = self._stream[draft.position + 1] ^ is_wrong
            return Guess(token, guess.confidence if guess else 0.0)

        return list(map(forced, drafts, super()._guess(drafts)))


@dataclass(frozen=True)
class Reply:
    stream: list[int]
    prompt: int
    settling: int
    steps: int

    def time(self, session):
        """Tokens a second, and the statistics of the timed ones."""
        choose = Sampler.choose

        def scripted(sampler, logits, token):
            return replace(choose(sampler, logits, token), token=self.stream[len(sampler.history)])

        session.reset()
        with mock.patch.object(Sampler, "choose", scripted):
            reply = session.generate(self.stream[: self.prompt], temperature=0)
            for _ in range(self.settling):
                next(reply)
            before, started = session.stats, time.perf_counter()
            for _ in range(self.steps):
                next(reply)
            seconds, stats = time.perf_counter() - started, session.stats - before
            reply.close()
        return self.steps / seconds, stats

    def warm(self, session):
        loaded_model(session.engine).prepare_to_measure()
        replace(self, steps=1).time(session)


def record_graphs(stage):
    """Each takes as long as a dozen steps, once in an engine's life."""
    for rows in range(2, MOST_ROWS + 1):
        stage.queue.scratch.used = 0
        if stage.graphs.get(Shape(rows, False, defers=stage._defers)) and stage._defers:
            stage.graphs.get_commit(rows)


def costs(speculation):
    (drafter,) = speculation.drafters.values()
    return " | ".join(f"{cost:.2f}" for cost in (drafter.of(1), *speculation.policy._costs[2:5]))


def time_drafts(session, reply, rate, seed):
    """Tokens a second, and the table's last cells. With no rate the layers are idle."""
    model, speculation = loaded_model(session.engine), None
    if rate is not None:
        drafter = Simulated(model, reply.stream, rate, seed)
        cheap = model.stage.is_resident_gpu
        speculation = Speculation([drafter], len(reply.stream), rows_are_cheap=cheap)
    model.batcher._speculation = speculation
    speed, stats = reply.time(session)
    if not speculation:
        return speed, "|"
    if drafter.lost:
        click.echo(f"{drafter.lost} of the drafter's rows were not numbers.", err=True)
    return speed, f"{stats.drafted_tokens} | {stats.accepted_tokens} | {costs(speculation)}"


def cache_beside_layers(open_session, plan, draft):
    """The draft layers have to make do with the same memory."""
    with open_session(plan.experts, draft=draft) as session:
        return plan.experts - (session.engine.plan.dense - plan.dense)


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
@click.option("--rounds", default=3, show_default=True)
@click.option("--apart", is_flag=True, help="Take no turns, for a model that does not fit twice.")
@click.option("--plot", "picture", type=click.Path(dir_okay=False, path_type=Path))
def main(model, draft, device, caches, acceptance, prompt, settling, steps, rounds, apart, picture):
    rates, gains = [float(each) for each in acceptance.split(",")], {}
    context = prompt + settling + steps + 16
    open_session = partial(ds4run.Session, model, device, context)
    print("| Cache | Acceptance | Tokens/s | Gain | Drafted | Accepted | Pass | 1 | 2 | 3 |")
    for cache in caches.split(","):
        with ExitStack() as sessions:
            plain = sessions.enter_context(open_session(cache, draft="none"))
            plan, title = plain.engine.plan, f"{model.stem} on {plain.engine.device}"
            stream = workload(context, plain.tokenizer.vocab_size).tolist()
            reply = Reply(stream, prompt, settling, steps)
            reply.warm(plain)
            speeds = []
            if apart:
                speeds = [reply.time(plain)[0] for _ in range(rounds)]
                sessions.close()

            is_resident = plan.placement == "resident"
            size = cache if is_resident else cache_beside_layers(open_session, plan, draft)
            drafting = sessions.enter_context(open_session(size, draft=draft))
            reply.warm(drafting)
            loaded = loaded_model(drafting.engine)
            loaded.worker.call(partial(record_graphs, loaded.stage))
            runs = {rate: [] for rate in (None, *rates)}
            for turn in range(rounds):
                if not apart:
                    speeds.append(reply.time(plain)[0])
                for rate, own in runs.items():
                    speed, cells = time_drafts(drafting, reply, rate, seed=turn)
                    own.append((speed / speeds[turn], speed, cells))

        medians = {rate: median_low(own) for rate, own in runs.items()}
        print(f"| {cache} | no drafts | {median_low(speeds):.1f} | | | |")
        for rate, (gain, speed, cells) in medians.items():
            name = "idle layers" if rate is None else f"{rate:.0%}"
            print(f"| {cache} | {name} | {speed:.1f} | {gain:.3f} | {cells} |", flush=True)
        gains[cache] = [medians[rate][0] for rate in rates]
    if picture:
        plot(gains, rates, title, picture)


if __name__ == "__main__":
    main()
