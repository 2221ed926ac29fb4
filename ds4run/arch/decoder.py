"""What every architecture has: an embedding table, a KV cache and a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ds4run.arch import owners
from ds4run.arch.layers import FeedForward, Sizes, Step
from ds4run.arch.weights import Weights
from ds4run.errors import ModelError
from ds4run.launch.activations import FEW_TOKENS, Activations
from ds4run.launch.dense import Matrix, dequantize, linear
from ds4run.launch.hyper_connections import spread
from ds4run.launch.logits import Likeliest
from ds4run.launch.memory import Array
from ds4run.launch.places import Parts
from ds4run.launch.queue import Queue

HostInputs = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class DraftOutput:
    """What a pass of the draft layers leaves, until the next pass."""

    logits: Array
    likeliest: Likeliest

    @staticmethod
    def of(queue: Queue, logits: Array) -> "DraftOutput":
        likeliest = Likeliest.take(queue.scratch, len(logits))
        likeliest.find(queue, logits, range(len(logits)))
        return DraftOutput(logits, likeliest)


class DraftLayers(ABC):
    """Their caches follow the model's in a step, and so they number their blocks on from its."""

    name: str
    first_block: int  # of the model, whose result or cache they read
    masks: tuple[int, ...] = ()  # tokens after the last known one, each of which drafts one more
    longest = FEW_TOKENS - 1  # of a draft
    stands_still = False  # whether every row stands at the model's last, with the next one's RoPE

    @abstractmethod
    def place_caches(self, page: Parts, state: Parts) -> Sequence[Any]: ...

    def token_inputs(self, ids: NDArray[np.int32]) -> HostInputs:
        return {}

    @abstractmethod
    def observe(self, block: int, x: Array, step: Step) -> None:
        """Fills their caches in the model's own pass. It is given the result of each block."""

    @abstractmethod
    def run(self, step: Step) -> Array:
        """A pass of their own. What it stores, the model's next pass overwrites."""

    @abstractmethod
    def head(self, x: Array, step: Step) -> DraftOutput: ...


class MtpBlock(Protocol):
    """What an architecture's MTP layer has of its other blocks."""

    def place(self, page: Parts, state: Parts) -> Any: ...

    def store(self, x: Array, step: Step) -> None:
        """Only appends to its cache. Its caller frees the scratch."""

    def run(self, x: Array, step: Step) -> None: ...

    def head_input(self, queue: Queue, x: Array) -> Activations: ...


class Decoder(ABC):
    blocks: Sequence[Any]
    streams = 1  # of `sizes.dim` values each, in a token's state
    mtp_is_plain = False  # whether its MTP layer has one stream all the same
    lookback = 0  # the tokens before each that its inputs depend on
    gram_blocks: Sequence[int] = ()  # which read those inputs
    embedding_scale = logit_scale = 1.0
    kv_types: tuple[str, ...] = ("f16",)  # that it can keep its cache in
    kv_type = "f16"
    draft: DraftLayers | None = None

    def __init__(self, weights: Weights, sizes: Sizes) -> None:
        if not weights.keys.flag("attention.causal", True):
            raise weights.keys.unsupported("attention.causal", False, "a model that writes text")
        self.sizes, self._held = sizes, weights.held
        self.has_embedding, self.has_head = (
            owners.EMBEDDING in self._held,
            owners.HEAD in self._held,
        )
        # The table stays on the host, which sends only the rows of a step's tokens.
        self.token_embd = weights.on_host("token_embd", None, sizes.dim)
        self.vocabulary = self.token_embd.shape[0]
        head = "output" if "output" in weights else "token_embd"
        self.output = weights.matrix(head, self.vocabulary, sizes.dim)

    @property
    def held_blocks(self) -> range:
        """Those that run here, which are all unless the model is divided into stages."""
        return range(max(self._held.start, 0), min(self._held.stop, len(self.blocks)))

    def cache_source(self, index: int) -> int:
        """The first block whose cache this one reads. No stage may begin between the two."""
        return index

    def place_caches(self, page: Parts, state: Parts) -> Sequence[Any]:
        """Each block's memory of a sequence: in each page, and in what later tokens overwrite."""
        caches = [None] * len(self.blocks)
        for index in self.held_blocks:
            name = f"blk.{index}"
            caches[index] = self.place_cache(index, page.within(name), state.within(name))
        return caches

    def place_cache(self, index: int, page: Parts, state: Parts) -> Any:
        return self.blocks[index].mixer.place(page, state, self.kv_type)

    def token_inputs(self, ids: NDArray[np.int32]) -> HostInputs:
        """What the device needs to know of a pass's tokens: arrays with a row for each."""
        inputs: HostInputs = {"embeddings": self.token_embd.data[ids]}
        return inputs | self.draft.token_inputs(ids) if self.draft else inputs

    def gram_inputs(self, grams: NDArray[np.int32]) -> HostInputs:
        """The same from each token and the `lookback` before it, the latest first, or -1."""
        return {}

    def expect(self, grams: NDArray[np.int32]) -> None:
        """Is told those of a later pass, and may start to read what they will need."""
        return

    def position_inputs(self, positions: NDArray[np.int32]) -> HostInputs:
        """The inputs that do not depend on the tokens, and so can be prepared."""
        return {"one_group": np.zeros((len(positions), 1), np.int32)}

    def begin(self, step: Step) -> None:
        """Makes what all blocks of a pass share.

        What this and `embed` leave in `step.carried` goes on from stage to stage. So it must be
        arrays with a row for each token.
        """
        return

    def embed(self, step: Step) -> Array:  # [tokens, streams * dim]
        """The tokens' first state, in which every stream is the embedding."""
        queue, rows = step.queue, Matrix(step.inputs["embeddings"], self.token_embd.type)
        if self.streams == 1:
            return dequantize(queue, rows, self.embedding_scale)
        x = queue.scratch.take((rows.rows, self.streams * self.sizes.dim))
        with queue.scratch.scope():
            spread(queue, dequantize(queue, rows, self.embedding_scale), x)
        return x

    @abstractmethod
    def run_block(self, index: int, x: Array, step: Step) -> None:
        """Moves that state on, in place."""

    def feed_forward_after(self, index: int) -> FeedForward | None:
        """The next block's, whose experts may be fetched ahead."""
        return self.blocks[index + 1].feed_forward if index + 1 < len(self.blocks) else None

    @abstractmethod
    def head_input(self, queue: Queue, x: Array) -> Activations:
        """From the last block's state to [tokens, dim], normalised."""

    def logits(self, queue: Queue, x: Array, out: Array) -> None:  # [tokens, vocabulary]
        with queue.scratch.scope():
            linear(queue, self.head_input(queue, x), self.output, self.logit_scale, out)
            queue.mark("head")

    def mtp_block(self, weights: Weights, layer: int) -> MtpBlock:
        raise ModelError(
            f"{weights.file.path} has an MTP layer, and ds4run runs none for "
            f"{weights.file.architecture}. Use --draft lookup."
        )


def mtp_norm(weights: Weights, layer: int, output_norm: Array) -> Array:
    """The gain of the norm before an MTP layer's head, which may be the model's own."""
    name = f"blk.{layer}.nextn.shared_head_norm"
    return weights.vector(name, len(output_norm)) if name in weights else output_norm
