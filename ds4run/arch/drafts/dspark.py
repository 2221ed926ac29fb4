"""DSpark: a few blocks of DeepSeek V4 draft several tokens in one pass, over mask tokens.

Their windows hold keys that are made of the model's own states. A Markov head then adjusts each
position's logits for the token before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ds4run.arch.decoder import DraftLayers, DraftOutput
from ds4run.arch.deepseek4 import Block, Deepseek4
from ds4run.arch.layers import Step
from ds4run.arch.streams import hyper_connection
from ds4run.arch.weights import Weights
from ds4run.arch.window_attention import LayerState, WindowAttention
from ds4run.launch.activations import FEW_TOKENS, Activations
from ds4run.launch.dense import dequantize, linear, rms_norm, zeros
from ds4run.launch.gates import add_bias
from ds4run.launch.hyper_connections import collapse, mean
from ds4run.launch.memory import Array
from ds4run.launch.places import Parts
from ds4run.launch.queue import Queue


@dataclass(frozen=True)
class DsparkSizes:
    blocks: int
    tokens: int  # that one pass drafts
    mask: int  # the token that stands for each one yet unknown
    taps: Sequence[int]  # the model's blocks whose results it reads, in rising order


class Dspark(DraftLayers):
    name = "DSpark"
    is_conditioned = True

    def __init__(self, weights: Weights, model: Deepseek4, sizes: DsparkSizes) -> None:
        dim, vocabulary, first = model.sizes.dim, model.vocabulary, len(model.blocks)
        self.model, self.taps, self.first_block = model, sizes.taps, sizes.taps[0]
        self.longest = min(sizes.tokens, FEW_TOKENS - 1)
        self.masks = (sizes.mask,) * (self.longest - 1)
        self.fc = weights.column_blocks("fc", dim, [dim] * len(sizes.taps))
        self.fc_norm = weights.vector("enc.output_norm", dim)
        self.blocks: list[Block] = []
        for layer in range(first, first + sizes.blocks):
            attention = WindowAttention(weights, model.sizes, layer, sees_ahead=True)
            self.blocks.append(Block(weights, model, layer, attention))
        self.output_hc = hyper_connection(weights, model.sizes, "output_hc", writes_back=False)
        self.output_norm = weights.vector("output_norm", dim)

        rank = weights.on_host("markov_w1", vocabulary, None).shape[1]
        self.markov_w1 = weights.matrix("markov_w1", vocabulary, rank)
        self.markov_w2 = weights.matrix("markov_w2", vocabulary, rank)
        self.conf_proj, self.conf_bias = [], None
        if "conf_proj" in weights:
            self.conf_proj = weights.column_blocks("conf_proj", 1, [dim, rank])
        if "conf_proj.bias" in weights:
            self.conf_bias = weights.vector("conf_proj.bias", 1)

    def place_caches(self, page: Parts, state: Parts) -> list[LayerState]:
        return [
            block.place(page, state.within(str(index))) for index, block in enumerate(self.blocks)
        ]

    def observe(self, block: int, x: Array, step: Step) -> None:
        if block not in self.taps:
            return
        queue, sizes, tap = step.queue, self.model.sizes, self.taps.index(block)
        if tap == 0:
            step.carried["features"] = zeros(queue, len(x), sizes.dim)
        features = step.carried["features"]
        with queue.scratch.scope():
            linear(queue, mean(queue, x), self.fc[tap], out=features, accumulate=True)
            if block == self.taps[-1]:
                h = rms_norm(queue, features, self.fc_norm, sizes.epsilon)
                for each in self.blocks:
                    each.mixer.store(h, step.caches[each.layer], step)
        queue.mark("draft")

    def run(self, step: Step) -> Array:
        x = self.model.embed(step)
        for block in self.blocks:
            block.run(x, step)
        return x

    def head(self, queue: Queue, x: Array) -> DraftOutput:
        states = queue.scratch.take((len(x), self.model.sizes.dim))
        h, _ = collapse(queue, x, self.output_hc, self.output_norm, before_norm=states)
        return DraftOutput(linear(queue, h, self.model.output), states)

    def condition(self, queue: Queue, row: DraftOutput, previous: int) -> Array | None:
        own_row = self.markov_w1.blocks.rows(previous, previous + 1)
        markov = Activations(dequantize(queue, replace(self.markov_w1, blocks=own_row)))
        linear(queue, markov, self.markov_w2, out=row.logits, accumulate=True)
        if not self.conf_proj:
            return None
        confidence = linear(queue, Activations(row.states), self.conf_proj[0])
        linear(queue, markov, self.conf_proj[1], out=confidence, accumulate=True)
        if self.conf_bias:
            add_bias(queue, confidence, self.conf_bias)
        return confidence
