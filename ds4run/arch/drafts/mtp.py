"""Multi-token prediction: one more block, over each token and the model's state before it.

The first token is paired with a state of zeros, as in llama.cpp.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds4run.arch.decoder import Decoder, DraftLayers, DraftOutput, HostInputs
from ds4run.arch.layers import Step
from ds4run.arch.weights import Weights
from ds4run.launch.activations import FEW_TOKENS, Activations
from ds4run.launch.dense import Matrix, dequantize, linear, rms_norm
from ds4run.launch.hyper_connections import spread
from ds4run.launch.memory import Array
from ds4run.launch.places import Parts
from ds4run.launch.rings import previous_rows, store_ring


class Mtp(DraftLayers):
    name = "MTP"

    def __init__(self, weights: Weights, model: Decoder) -> None:
        self.model, self.layer, self.epsilon = model, len(model.blocks), model.sizes.epsilon
        self.first_block = self.layer - 1
        self.streams = 1 if model.mtp_is_plain else model.streams
        stem, dim = f"blk.{self.layer}.nextn", model.sizes.dim
        self.enorm = weights.vector(f"{stem}.enorm", dim)
        self.hnorm = weights.gains(f"{stem}.hnorm", self.streams, dim)
        if f"{stem}.eh_proj" in weights:
            halves = weights.column_blocks(f"{stem}.eh_proj", dim, [dim, dim])
        else:
            halves = [weights.matrix(f"{stem}.{half}_proj", dim, dim) for half in "eh"]
        self.e_proj, self.h_proj = halves
        self.block = model.mtp_block(weights, self.layer)

        self.token_embd, self.output = model.token_embd, model.output
        if f"{stem}.embed_tokens" in weights:
            self.token_embd = weights.on_host(f"{stem}.embed_tokens", model.vocabulary, dim)
        if f"{stem}.shared_head_head" in weights:
            self.output = weights.matrix(f"{stem}.shared_head_head", model.vocabulary, dim)

    def place_caches(self, page: Parts, state: Parts) -> list[Any]:
        """The block's, and a ring of the latest hidden states, which outlasts any rejection."""
        width = self.streams * self.model.sizes.dim
        return [self.block.place(page, state), state.take("hidden", (FEW_TOKENS, width))]

    def token_inputs(self, ids: NDArray[np.int32]) -> HostInputs:
        is_own = self.token_embd is not self.model.token_embd
        return {"draft_embeddings": self.token_embd.data[ids]} if is_own else {}

    def observe(self, block: int, x: Array, step: Step) -> None:
        """The block's keys and values depend only on its input, so none of the rest has to run."""
        if block < self.layer - 1:
            return
        queue, ring = step.queue, step.caches[self.layer + 1]
        with queue.scratch.scope():
            hidden = x if self.streams > 1 else self.model.head_input(queue, x).values
            joined = self._join(hidden, step)
            store_ring(queue, hidden, ring, step.places)
            self.block.store(joined, step)
        queue.mark("draft")

    def run(self, step: Step) -> Array:
        queue, x = step.queue, self._join(None, step)
        self.block.run(x, step)
        with queue.scratch.scope():
            hidden = x if self.streams > 1 else self.block.head_input(queue, x).values
            store_ring(queue, hidden, step.caches[self.layer + 1], step.places)
        return x

    def head(self, x: Array, step: Step) -> DraftOutput:
        queue = step.queue
        return DraftOutput.of(queue, linear(queue, self.block.head_input(queue, x), self.output))

    def _join(self, hidden: Array | None, step: Step) -> Array:  # [tokens, streams * dim]
        """Every stream is projected by itself, and gets the same embedding."""
        queue, ring, dim = step.queue, step.caches[self.layer + 1], self.model.sizes.dim
        rows = step.inputs.get("draft_embeddings", step.inputs["embeddings"])
        x = queue.scratch.take((len(rows), ring.shape[1]))
        with queue.scratch.scope():
            embeddings = dequantize(queue, Matrix(rows, self.token_embd.type))
            e = rms_norm(queue, embeddings, self.enorm, self.epsilon)
            if self.streams > 1:
                spread(queue, linear(queue, e, self.e_proj), x)
            else:
                linear(queue, e, self.e_proj, out=x)
        with queue.scratch.scope():
            each_stream, streams = (x.size // dim, dim), self.streams
            previous = previous_rows(queue, hidden, ring, step.places)
            h = rms_norm(queue, previous, self.hnorm, self.epsilon, groups=streams)
            if streams > 1:
                h = Activations(h.values.view(each_stream))
            linear(queue, h, self.h_proj, out=x.view(each_stream), accumulate=True)
        return x
