"""Times a decode step on a GPU with the host and without it, in microseconds.

The device's own time is that of graphs which are queued without a wait between them, in the
middle of the same stretch of context. The rest is the host's, with the latency of launch and wait.
"""

import statistics
import time
from functools import partial
from pathlib import Path

import click

import ds4run
from ds4run.api.engine import loaded_model
from ds4run.engine.passes import Shape
from ds4run.launch.logits import Cuts, draw
from ds4run.synthetic import workload

PROMPT, STEPS, REPLAYS = 512, 256, 32


def generating(session, ids):
    chunks = session.generate(ids[:PROMPT], STEPS + 1, top_p=0.95, seed=1)
    times = [time.perf_counter() for _ in chunks]
    return (times[-1] - times[0]) / (len(times) - 1)


def evaluating(session, ids):
    session.reset()
    session.eval(ids[:PROMPT])
    started = time.perf_counter()
    for token in ids[PROMPT:]:
        session.eval([token])
    return (time.perf_counter() - started) / STEPS


def replaying(session, ids, samples):
    session.reset()
    session.eval(ids[: PROMPT + STEPS // 2])
    session.eval(ids[:1])
    model = loaded_model(session.engine)
    return model.worker.call(partial(repeat_last_step, model.stage, samples))


def repeat_last_step(stage, samples):
    """The graph ends before the head, which is launched after it as in a real step."""
    graph = stage.graphs.get(Shape(1, is_prompt=False))
    if graph is None:
        raise click.ClickException(f"{stage.backend.name} runs no graphs, so none can be timed.")
    stage.backend.synchronize()
    started = time.perf_counter()
    for _ in range(REPLAYS):
        graph.recording.run()
        stage.queue.scratch.used = graph.scratch
        logits = stage._passes.head(graph.result)
        if samples:
            draw(stage.queue, logits, 1.25, Cuts(40, 0.95, 0.05), [0.5])
    stage.backend.synchronize()
    return (time.perf_counter() - started) / REPLAYS


def report(session, rounds):
    ids = workload(PROMPT + STEPS, session.tokenizer.vocab_size).tolist()
    for name, steps, samples in (("generate", generating, True), ("eval", evaluating, False)):
        runs = [(steps(session, ids), replaying(session, ids, samples)) for _ in range(rounds)]
        whole, device = (1e6 * statistics.median(each) for each in zip(*runs, strict=True))
        print(f"  {name:<10}step {whole:6.0f}  device {device:6.0f}  host {whole - device:4.0f}")


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--device", default="auto", show_default=True)
@click.option("--rounds", default=3, show_default=True, help="Their medians are printed.")
def main(model, device, rounds):
    with ds4run.Session(model, device, 2 * PROMPT, draft="none") as session:
        report(session, rounds)


if __name__ == "__main__":
    main()
