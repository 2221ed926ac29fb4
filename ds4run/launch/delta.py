"""The gated delta rule: linear attention whose memory is one matrix for each head."""

from dataclasses import dataclass

import numpy as np

from ds4run.backends.instances import PER_CHANNEL, instance
from ds4run.launch.activations import Activations
from ds4run.launch.attention import BLOCK_WARPS
from ds4run.launch.memory import Arena, Array, ceil_div
from ds4run.launch.places import Parts, Places
from ds4run.launch.queue import Queue
from ds4run.launch.rings import store_ring
from ds4run.launch.signatures import Argument, Launch, constant


@dataclass(frozen=True)
class DeltaWeights:
    """See DeltaArgs in kernels/signatures/."""

    taps: Array
    alpha_bias: Array
    fade_rates: Array
    gain: Array
    epsilon: float
    grouped: bool = False
    sigmoid_gates: bool = False
    length_epsilon: float | None = None  # if it is not `epsilon`
    fastest_fade: float = 0.0


@dataclass(frozen=True)
class DeltaState:
    """Kernels take it to be empty at position 0, whatever it holds."""

    ring: Array
    matrices: Array

    @staticmethod
    def place(state: Parts, weights: DeltaWeights) -> "DeltaState":
        heads, head_dim = len(weights.fade_rates), len(weights.gain)
        ring = state.take("convolution", (constant("CONVOLUTION_TAPS"), len(weights.taps)))
        return DeltaState(ring, state.take("matrices", (heads, head_dim, head_dim)))


def join_channels(queue: Queue, queries: Array, keys: Array, values: Array, out: Array) -> None:
    tokens, columns = queries.shape
    queue.launch(
        instance("join_channels"),
        (tokens, 3),
        queries=queries,
        keys=keys.expect(tokens, columns),
        values=values.expect(tokens, columns),
        out=out.expect(tokens, 3 * columns),
        tokens=tokens,
        columns=columns,
    )


def gated_delta_rule(
    queue: Queue,
    inputs: Array,
    gates: Array,
    alphas: Array,
    betas: Array,
    weights: DeltaWeights,
    state: DeltaState,
    places: Places,
) -> Activations:
    """Moves `state` on by the tokens, and returns what each finds there, normalised and gated."""
    (tokens, channels), (heads, head_dim, _) = inputs.shape, state.matrices.shape
    key_heads, taps = (channels // head_dim - heads) // 2, constant("CONVOLUTION_TAPS")
    out = Activations(queue.scratch.take((tokens, heads * head_dim)))
    per_channel = len(weights.alpha_bias) > heads
    variant = [PER_CHANNEL] * (per_channel and queue.traits.gpu)
    arguments: dict[str, Argument] = {
        "inputs": inputs.expect(tokens, (2 * key_heads + heads) * head_dim),
        "alphas": alphas.expect(tokens, len(weights.alpha_bias)),
        "betas": betas.expect(tokens, heads),
        "gates": gates.expect(tokens, heads * head_dim),
        "taps": weights.taps.expect(channels, taps),
        "alpha_bias": weights.alpha_bias.expect(heads * head_dim if per_channel else heads),
        "fade_rates": weights.fade_rates.expect(heads),
        "gain": weights.gain.expect(head_dim),
        "places": places.rows.expect(tokens),
        "ring": state.ring.expect(taps, channels),
        "state": state.matrices,
        "out": out.values,
        "quantized": None if head_dim % 32 else out.room_to_quantize(queue),
        **dict.fromkeys(("mixed", "split_heads", "solutions", "notes")),
        "tokens": tokens,
        "heads": heads,
        "key_heads": key_heads,
        "head_dim": head_dim,
        "epsilon": weights.epsilon,
        "length_epsilon": weights.length_epsilon or weights.epsilon,
        "per_channel": per_channel,
        "fastest_fade": weights.fastest_fade,
        "grouped": weights.grouped,
        "sigmoid_gates": weights.sigmoid_gates,
        "leaves_state": places.deferral is not None,
    }
    if queue.traits.gpu and not places.is_prompt:
        step = Launch(instance("delta_step", *variant), (heads, tokens), arguments)
        _launch_step(queue, step, places)
        if tokens > 1:
            store_ring(queue, inputs, state.ring, places)
        return out
    if places.deferral:

        def commit(queue: Queue, kept: Places) -> None:
            gated_delta_rule(queue, inputs, gates, alphas, betas, weights, state, kept)

        places.deferral.commits.append(commit)
    row_groups = ceil_div(head_dim, constant("DELTA_BLOCK_ROWS"))
    with queue.scratch.scope():
        if queue.traits.matrix_cores and not queue.precise and not per_channel:
            chunks = ceil_div(tokens, constant("DELTA_CHUNK"))
            arguments |= _chunk_scratch(queue.scratch, chunks, heads, key_heads)
            grids = {
                instance("delta_solve"): (key_heads, chunks),
                instance("delta_carry"): (row_groups * heads // key_heads, key_heads),
            }
        else:
            arguments["mixed"] = queue.scratch.take(inputs.shape)
            grids = {
                instance("delta_mix"): (tokens, ceil_div(channels // head_dim, BLOCK_WARPS)),
                instance("delta_scan", *variant): (heads, row_groups),
            }
        grids[instance("delta_finish")] = (tokens, ceil_div(heads, BLOCK_WARPS))
        for kernel, grid in grids.items():
            queue.launch(kernel, grid, **arguments)
    if not places.deferral:
        store_ring(queue, inputs, state.ring, places)
    return out


def _launch_step(queue: Queue, step: Launch, places: Places) -> None:
    """Its commit needs no result."""

    def commit(queue: Queue, kept: Places) -> None:
        changed: dict[str, Argument] = {"places": kept.rows, "leaves_state": False}
        changed |= {"out": None, "quantized": None}
        queue.submit(step._replace(arguments={**step.arguments, **changed}))

    queue.submit(step)
    if places.deferral:
        places.deferral.commits.append(commit)


def _chunk_scratch(scratch: Arena, chunks: int, heads: int, key_heads: int) -> dict[str, Argument]:
    chunk, width = constant("DELTA_CHUNK"), constant("MAX_DELTA_DIM")
    return {
        "split_heads": scratch.take((chunks, 2 * key_heads, chunk, 2 * width), np.float16),
        "solutions": scratch.take((chunks, heads, chunk, 4 * chunk), np.float16),
        "notes": scratch.take((chunks, heads, constant("DELTA_CHUNK_NOTES"))),
    }
