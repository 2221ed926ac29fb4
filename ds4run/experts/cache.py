"""The expert cache: a policy that runs on the device, and a transport that moves the bytes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ds4run.backends.base import Backend
from ds4run.errors import DeviceError
from ds4run.experts.assistant import Assistant
from ds4run.experts.hot_set import HotSet
from ds4run.experts.policy import FULL_HEAT, warming
from ds4run.experts.pools import PoolPlan
from ds4run.experts.store import ExpertStore, Token
from ds4run.experts.tensors import ExpertLayer
from ds4run.experts.transports import Transport
from ds4run.launch import cache
from ds4run.launch.memory import Arena, Array
from ds4run.launch.queue import Queue

AHEAD_PAIRS = 24  # for each expert of a layer, from which a batch is taken to need them all
PORTION_PAIRS = 3  # and from which there is enough computing to hide behind its own misses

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
        token: Token | None = None,
    ) -> Iterator[tuple[str, Array]]:
        came_ahead, self._coming = self._coming is layer, None
        following, count = self._to_fetch_ahead(layer, ids), layer.shape.count
        if came_ahead or following:
            self._lease_whole(queue, layer, ids, counters, came_ahead, following)
            yield "full", self._ledger.routed
        elif layer.index in self._transport.gathered and ids.size >= PORTION_PAIRS * count:
            yield from self._lease_in_portions(queue, layer, ids, experts, counters)
        else:
            yield from self._lease_at_once(queue, layer, ids, experts, counters, token)

    def leased(self, layer: ExpertLayer) -> Array:
        return self._ledger.routed

    def recover(self) -> None:
        """Empties the cache, because the ledger may list experts whose bytes never arrived."""
        self._transport.settle()
        self._backend.synchronize()
        self._coming = None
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
        self._admit(queue, layer, ids, experts, counters, assistant.split if assistant else None)
        self._start_fetch(queue, layer)
        if assistant and token:
            assistant.hand_over(queue, layer, token)
        yield "resident", ledger.resident
        self._transport.finish(queue, layer, self._pool_of[layer.index])
        if assistant and token and sources:
            assistant.take_back(queue, layer, token, ledger, sources)
        queue.mark("finish_missing")
        yield "missing", ledger.portion(0)

    def _lease_in_portions(
        self, queue: Queue, layer: ExpertLayer, ids: Array, experts: range, counters: Array
    ) -> Iterator[tuple[str, Array]]:
        """Each portion of the misses arrives while the one before is computed."""
        ledger, pool = self._ledger, self._pool_of[layer.index]
        self._admit(queue, layer, ids, experts, counters, portions=cache.PORTIONS)
        usable = "resident", ledger.resident
        for portion in range(cache.PORTIONS):
            self._transport.gather(queue, layer, ledger.fetches, pool, portion, cache.PORTIONS)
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
        split: cache.Split | None = None,
        came_ahead: bool = False,
        portions: int = 1,
    ) -> None:
        index, rates = layer.index, warming(1 if ids is None else len(ids))
        own = counters.rows(index, index + 1).view((2,))
        place = self._ledger, self._pool_of[index], layer.layout, index
        cache.admit(queue, *place, ids, experts, rates, own, split, came_ahead, portions)
        queue.mark("admit")

    def _to_fetch_ahead(self, layer: ExpertLayer, ids: Array) -> ExpertLayer | None:
        """The next layer, if this batch will use nearly all of it, and both fit at once."""
        count = layer.shape.count
        if ids.size < AHEAD_PAIRS * count or layer is self._layers[-1]:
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
