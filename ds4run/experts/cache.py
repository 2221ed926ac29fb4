"""The expert cache: a policy that runs on the device, and a transport that moves the bytes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.base import Backend
from ds4run.errors import DeviceError
from ds4run.experts.assistant import Assistant
from ds4run.experts.batch_assistant import BatchAssistant
from ds4run.experts.hot_set import HotSet
from ds4run.experts.policy import FULL_HEAT, warming
from ds4run.experts.pools import PoolPlan
from ds4run.experts.store import Batch, ExpertStore, Token
from ds4run.experts.tensors import ExpertLayer
from ds4run.experts.transports import Transport
from ds4run.launch import cache
from ds4run.launch.memory import Arena, Array
from ds4run.launch.queue import Queue

AHEAD_PAIRS = 24  # for each expert of a layer, from which a batch is taken to need them all
AHEAD_PAIRS_BESIDE_CPU = 48  # the same, if the CPU would otherwise take the least used
PORTION_PAIRS = 3  # and from which there is enough computing to hide behind its own misses

# A guess takes three kernels a layer. That is worth it for experts that are slow to arrive, and
# from pinned memory only if the cache is so small that most layers miss one.
LEAST_GUESSED_BYTES = 256 << 10
_MOST_CACHED_TO_GUESS = 0.5

_PASSES_A_SAMPLE = 32  # of the heat, for the hot set
_SEEDING_SECONDS = 2.0  # the most that a start is delayed, when the disk is slow


class ExpertCache(ExpertStore):
    """A slot is safe from eviction until the next lease, which the stream orders after its use."""

    def __init__(
        self,
        backend: Backend,
        layers: Sequence[ExpertLayer],
        pools: Sequence[PoolPlan],
        transport: Transport,
    ) -> None:
        self.hot_set: HotSet | None = None
        self.assistant: Assistant | None = None
        self._coming: ExpertLayer | None = None  # the layer that is being fetched ahead
        self._guessed: ExpertLayer | None = None  # the layer of which a guess is being gathered
        self._passes = 0
        self._backend = backend
        self._layers = layers
        self._plans = pools
        self._transport = transport
        experts = layers[0].shape.count
        arena = Arena()
        self._ledger = cache.Ledger(
            heat=arena.take((len(layers), experts), np.uint32),
            slot_of=arena.take((len(layers), experts), np.int32),
            resident=arena.take((experts, 3), np.uint64),
            missing=arena.take((cache.PORTIONS * experts, 3), np.uint64),
            routed=arena.take((experts, 3), np.uint64),
            fetches=arena.take((1 + 2 * experts,), np.int32),
        )
        # Layers alternate, since one's guess is made while the last one's may still be gathered.
        self._guesses = [arena.take((3,), np.int32) for _ in range(2)]
        self._pools: list[cache.Pool] = []
        self._pool_of: dict[int, cache.Pool] = {}
        for plan in pools:
            slots = arena.take((plan.slots, plan.slot_bytes), np.uint8)
            self._pools.append(cache.Pool(slots, owner=arena.take((plan.slots,), np.int32)))
            self._pool_of |= dict.fromkeys(plan.layers, self._pools[-1])
        arena.allocate(backend)
        self._empty()

    def capacity(self, layer: ExpertLayer) -> int:
        return min(layer.shape.count, len(self._pool_of[layer.index].slots))

    def lease(
        self,
        queue: Queue,
        layer: ExpertLayer,
        ids: Array,
        experts: range,
        counters: Array,
        work: Token | Batch | None = None,
    ) -> Iterator[tuple[str, Array]]:
        came_ahead, self._coming = self._coming is layer, None
        gathered = layer.index in self._transport.gathered
        batch = work if isinstance(work, Batch) else None
        helper = self.assistant.for_batches if self.assistant and batch and gathered else None
        following = self._to_fetch_ahead(layer, ids, beside_cpu=helper is not None)
        portions = cache.PORTIONS if ids.size >= PORTION_PAIRS * layer.shape.count else 1
        if came_ahead or following:
            self._lease_whole(queue, layer, ids, counters, came_ahead, following)
            yield "full", self._ledger.routed
        elif helper and batch:
            yield from self._lease_beside_cpu(queue, layer, counters, portions, helper, batch)
        elif gathered and portions > 1 and not isinstance(work, Token):
            self._admit(queue, layer, ids, experts, counters, portions=portions)
            yield from self._gather_in_portions(queue, layer, portions)
        else:
            token = work if isinstance(work, Token) else None
            yield from self._lease_at_once(queue, layer, ids, experts, counters, token)

    def leased(self, layer: ExpertLayer) -> Array:
        return self._ledger.routed

    def recover(self) -> None:
        """Empties the cache, because the ledger may list experts whose bytes never arrived."""
        self._transport.settle()
        self._backend.synchronize()
        self._coming = self._guessed = None
        self._empty()

    @property
    def gathers(self) -> bool:
        """Whether kernels fetch some layers' experts from pinned memory."""
        return bool(self._transport.gathered)

    @property
    def read_bytes(self) -> int:
        return self._transport.reader.read_bytes

    @property
    def computed_bytes(self) -> int:
        return self.assistant.computed_bytes if self.assistant else 0

    def between_passes(self) -> bool:
        self._passes += 1
        if self.hot_set and self._passes % _PASSES_A_SAMPLE == 0:
            self.hot_set.note(self._ledger.heat.read(self._backend))
        return self._transport.take_up_pinned()

    def seed(self, queue: Queue, hot_set: HotSet) -> None:
        """Fills an empty cache with the hot set's best, and keeps that set up to date."""
        self.hot_set, counts = hot_set, hot_set.saved
        deadline = time.monotonic() + _SEEDING_SECONDS
        chosen = np.zeros(counts.shape, bool)
        for plan in self._plans:
            own = np.zeros_like(counts)
            own[list(plan.layers)] = counts[list(plan.layers)]
            best = np.argsort(own, axis=None, kind="stable")[-plan.slots :]
            chosen.flat[best[own.flat[best] > 0]] = True
        for layer in self._layers:
            if chosen[layer.index].any() and time.monotonic() < deadline:
                self._fetch(queue, layer, np.flatnonzero(chosen[layer.index]))
        # As if every layer had seen its usual mix, but only one expert a token.
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        self._ledger.heat.write(self._backend, shares * FULL_HEAT)

    def close(self) -> None:
        if self.assistant:
            self.assistant.close()
        self._transport.close()
        if self.hot_set and self._passes:
            with suppress(DeviceError):
                self._backend.activate()
                self.hot_set.note(self._ledger.heat.read(self._backend))
            self.hot_set.save()

    def _lease_at_once(
        self,
        queue: Queue,
        layer: ExpertLayer,
        ids: Array,
        experts: range,
        counters: Array,
        token: Token | None,
    ) -> Iterator[tuple[str, Array]]:
        """All misses arrive together, less those of a single token that the CPU takes."""
        ledger, sources = self._ledger, self._transport.gathered.get(layer.index)
        assistant = self.assistant if token and sources else None
        split = assistant.split if assistant else None
        guess = self._guesses[layer.index % 2] if self._guessed is layer else None
        self._admit(queue, layer, ids, experts, counters, split=split, guess=guess)
        if assistant and token:  # an exchange is quickest while the link is idle
            assistant.hand_over(queue, layer, token)
        self._start_fetch(queue, layer)
        yield "resident", ledger.resident
        self._guessed = self._guess_next(queue, layer, token, counters) if token else None
        self._transport.finish(queue, layer, self._pool_of[layer.index])
        if assistant and token and sources:
            assistant.take_back(queue, layer, token, ledger, sources)
        if following := self._guessed:  # the link would idle until that layer is routed
            guess, pool = self._guesses[following.index % 2], self._pool_of[following.index]
            self._transport.gather(queue, following, guess, pool, 0, 1)
        queue.mark("finish_missing")
        yield "missing", ledger.portion(0)

    def _guess_next(
        self, queue: Queue, layer: ExpertLayer, token: Token, counters: Array
    ) -> ExpertLayer | None:
        """Prepares for the next layer's likely misses. Returns it if one is to be gathered."""
        if layer is self._layers[-1] or layer.layout.nbytes < LEAST_GUESSED_BYTES:
            return None
        index, ledger = layer.index + 1, self._ledger
        following, pool = self._layers[index], self._pool_of[index]
        gathered = index in self._transport.gathered
        if gathered and self._cached_share > _MOST_CACHED_TO_GUESS:
            return None
        if not (route := token.guess and token.guess()):
            return None
        if gathered:
            own, guess = _layer_row(counters, index), self._guesses[index % 2]
            cache.admit_guess(queue, ledger, pool, following.layout, index, route.ids, own, guess)
        queue.mark("guess")
        if not gathered:
            self._transport.foresee(queue, following, route.ids, _layer_row(ledger.slot_of, index))
        return following if gathered else None

    @property
    def _cached_share(self) -> float:
        experts = sum(layer.shape.count for layer in self._layers)
        return sum(plan.slots for plan in self._plans) / experts

    def _lease_beside_cpu(
        self,
        queue: Queue,
        layer: ExpertLayer,
        counters: Array,
        portions: int,
        helper: BatchAssistant,
        batch: Batch,
    ) -> Iterator[tuple[str, Array]]:
        """All of the GPU's work is queued first, and the CPU then computes while that runs."""
        left = helper.divide(queue, batch, _layer_row(self._ledger.slot_of, layer.index))
        experts = range(layer.shape.count)
        self._admit(queue, layer, batch.route.ids, experts, counters, portions=portions, left=left)
        for done, usable in enumerate(self._gather_in_portions(queue, layer, portions)):
            if done == 0:
                helper.hand_over(queue, batch)
            if done == portions:
                helper.stop_link_clock(queue)
            yield usable
        helper.take_back(queue, layer, batch)
        queue.mark("cpu_share")

    def _gather_in_portions(
        self, queue: Queue, layer: ExpertLayer, portions: int
    ) -> Iterator[tuple[str, Array]]:
        """Each portion of the misses arrives while the one before is computed."""
        ledger, pool = self._ledger, self._pool_of[layer.index]
        usable = "resident", ledger.resident
        for portion in range(portions):
            self._transport.gather(queue, layer, ledger.fetches, pool, portion, portions)
            yield usable
            self._finish_fetch(queue, layer)
            usable = "missing", ledger.portion(portion)
        yield usable

    def _lease_whole(
        self,
        queue: Queue,
        layer: ExpertLayer,
        ids: Array,
        counters: Array,
        came_ahead: bool,
        following: ExpertLayer | None,
    ) -> None:
        """Completes this layer, and starts on all of the `following` one."""
        experts = range(layer.shape.count)
        if came_ahead:
            self._finish_fetch(queue, layer)
        self._admit(queue, layer, ids, experts, counters, came_ahead=came_ahead)
        if not came_ahead:
            self._start_fetch(queue, layer)
            self._finish_fetch(queue, layer)
        if following:
            self._admit(queue, following, None, experts, counters)
            self._start_fetch(queue, following)
            self._coming = following

    def _start_fetch(self, queue: Queue, layer: ExpertLayer) -> None:
        self._transport.start(queue, layer, self._ledger.fetches, self._pool_of[layer.index])

    def _finish_fetch(self, queue: Queue, layer: ExpertLayer) -> None:
        self._transport.finish(queue, layer, self._pool_of[layer.index])
        queue.mark("finish_missing")

    def _admit(
        self,
        queue: Queue,
        layer: ExpertLayer,
        ids: Array | None,
        experts: range,
        counters: Array,
        **options: Any,
    ) -> None:
        index, rates = layer.index, warming(1 if ids is None else len(ids))
        place = self._ledger, self._pool_of[index], layer.layout, index
        cache.admit(queue, *place, ids, experts, rates, _layer_row(counters, index), **options)
        queue.mark("admit")

    def _to_fetch_ahead(
        self, layer: ExpertLayer, ids: Array, beside_cpu: bool
    ) -> ExpertLayer | None:
        """The next layer, if this batch will use nearly all of it, and both fit at once."""
        count = layer.shape.count
        least_pairs = AHEAD_PAIRS_BESIDE_CPU if beside_cpu else AHEAD_PAIRS
        if ids.size < least_pairs * count or layer is self._layers[-1]:
            return None
        following = self._layers[layer.index + 1]
        own, next_pool = self._pool_of[layer.index], self._pool_of[following.index]
        least = 2 * count if next_pool is own else count
        return following if min(len(own.slots), len(next_pool.slots)) >= least else None

    def _fetch(self, queue: Queue, layer: ExpertLayer, experts: NDArray[np.intp]) -> None:
        """Leases these experts for no sequence."""
        with queue.scratch.scope():
            ids = queue.scratch.take((1, len(experts)), np.int32)
            ids.write(self._backend, experts[None])
            counters = queue.scratch.take((len(self._layers), 2), np.uint64)
            self._fill(counters, 0)  # `admit` adds to them, and a sanitizer would see the read
            list(self.lease(queue, layer, ids, range(layer.shape.count), counters))

    def _empty(self) -> None:
        self._fill(self._ledger.heat, 0)
        self._fill(self._ledger.fetches, 0)
        self._fill(self._ledger.slot_of, -1)
        for pool in self._pools:
            self._fill(pool.owner, -1)

    def _fill(self, array: Array, value: int) -> None:
        array.write(self._backend, np.full(array.shape, value, array.dtype))


def _layer_row(array: Array, layer: int) -> Array:
    return array.rows(layer, layer + 1).view(array.shape[1:])
