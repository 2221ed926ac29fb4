"""DSpark: a few blocks of DeepSeek V4 draft several tokens in one pass, over mask tokens.

Their windows hold keys that are made of the model's own states. A Markov head then adjusts each
position's logits for the token before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ds4run.arch.decoder import DraftLayers, DraftOutput, HostInputs
from ds4run.arch.deepseek4 import Block, Deepseek4
from ds4run.arch.layers import Step
from ds4run.arch.streams import hyper_connection
from ds4run.arch.weights import Weights
from ds4run.arch.window_attention import LayerState, WindowAttention
from ds4run.launch.activations import FEW_TOKENS, Activations
from ds4run.launch.dense import dequantize, linear, rms_norm, zeros
from ds4run.launch.gates import add_bias
from ds4run.launch.hyper_connections import collapse, mean
from ds4run.launch.logits import Likeliest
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

    def token_inputs(self, ids: NDArray[np.int32]) -> HostInputs:
        return {"draft_ids": ids}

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

    def head(self, x: Array, step: Step) -> DraftOutput:
        queue = step.queue
        states = queue.scratch.take((len(x), self.model.sizes.dim))
        h, _ = collapse(queue, x, self.output_hc, self.output_norm, before_norm=states)
        logits = linear(queue, h, self.model.output)  # [tokens, vocabulary]
        likeliest = Likeliest.take(queue.scratch, len(x), are_log_odds=bool(self.conf_proj))
        confidences = likeliest.confidences.view((len(x), 1))
        if self.conf_proj:
            linear(queue, Activations(states), self.conf_proj[0], out=confidences)
        if self.conf_proj and self.conf_bias:
            add_bias(queue, confidences, self.conf_bias)
        for row in range(len(x)):
            own, previous = (row, row + 1), step.inputs["draft_ids"].rows(row, row + 1)
            if row % self.longest:
                previous = likeliest.tokens.rows(row - 1, row)
            self._condition(queue, previous, logits.rows(*own), confidences.rows(*own))
            likeliest.find(queue, logits, range(*own))
        return DraftOutput(logits, likeliest)

    def _condition(self, queue: Queue, previous: Array, logits: Array, confidence: Array) -> None:
        """The Markov head, for one row."""
        with queue.scratch.scope():
            markov = Activations(dequantize(queue, self.markov_w1, chosen=previous))  # [1, rank]
            linear(queue, markov, self.markov_w2, out=logits, accumulate=True)
            if self.conf_proj:
                linear(queue, markov, self.conf_proj[1], out=confidence, accumulate=True)
