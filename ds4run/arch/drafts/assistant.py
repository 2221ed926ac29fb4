"""Gemma 4's assistant: a few narrow blocks that attend to the model's own keys and values.

It stores none, so every token of a draft has one position: that of the last known token, which the
model has yet to read. Its rows stand one before that, at the last key.
"""

from dataclasses import replace
from math import sqrt

from ds4run.arch.decoder import DraftLayers, DraftOutput
from ds4run.arch.gemma4 import Block, Gemma4, windowed_layers
from ds4run.arch.layers import Sizes, Step
from ds4run.arch.weights import Weights
from ds4run.launch.activations import FEW_TOKENS, Activations
from ds4run.launch.dense import Matrix, dequantize, linear, rms_norm
from ds4run.launch.memory import Array
from ds4run.launch.places import Parts
from ds4run.launch.rings import previous_rows, store_ring


class Assistant(DraftLayers):
    name = "assistant"
    stands_still = True

    def __init__(self, weights: Weights, model: Gemma4) -> None:
        """`weights` has its own keys."""
        self.model, self.sizes = model, Sizes.read(weights.keys, may_be_dense=True)
        dim, width = self.sizes.dim, model.sizes.dim
        self.pre_projection = weights.column_blocks("nextn.pre_projection", dim, [width, width])
        self.blocks = [
            Block(weights, self.sizes, layer, model.kinds[is_windowed], borrows=True)
            for layer, is_windowed in enumerate(windowed_layers(weights.keys, self.sizes.layers))
        ]
        self.first_block = min(block.kind.lender for block in self.blocks)
        self.output_norm = weights.vector("output_norm", dim)
        self.output = weights.matrix("token_embd", model.vocabulary, dim)
        self.post_projection = weights.matrix("nextn.post_projection", width, dim)
        weights.ignore("rope_freqs")  # the model's own
        weights.ignore("masked_embd_")  # a shortcut for the head

    def place_caches(self, page: Parts, state: Parts) -> list[Array]:
        return [state.take("hidden", (FEW_TOKENS, self.model.sizes.dim))]

    def observe(self, block: int, x: Array, step: Step) -> None:
        if block < len(self.model.blocks) - 1:
            return
        queue = step.queue
        with queue.scratch.scope():
            store_ring(queue, self.model.head_input(queue, x).values, step.caches[-1], step.places)
        queue.mark("draft")

    def run(self, step: Step) -> Array:
        queue, model, ring = step.queue, self.model, step.caches[-1]
        rows = Matrix(step.inputs["embeddings"], model.token_embd.type)
        embeddings = Activations(dequantize(queue, rows, sqrt(model.sizes.dim)))
        hidden = Activations(previous_rows(queue, None, ring, step.places, distance=0))
        x = linear(queue, embeddings, self.pre_projection[0])  # [tokens, dim]
        linear(queue, hidden, self.pre_projection[1], out=x, accumulate=True)
        for block in self.blocks:
            cache = step.caches[block.kind.lender]
            with queue.scratch.scope():
                block.attend(x, replace(cache, window=cache.window and cache.window - 1), step)
            block.feed_forward(x, step, block.output_scale)
        with queue.scratch.scope():
            h = rms_norm(queue, x, self.output_norm, self.sizes.epsilon)
            store_ring(queue, linear(queue, h, self.post_projection), ring, step.places)
        return x

    def head(self, x: Array, step: Step) -> DraftOutput:
        h = rms_norm(step.queue, x, self.output_norm, self.sizes.epsilon)
        return DraftOutput.of(step.queue, linear(step.queue, h, self.output))
