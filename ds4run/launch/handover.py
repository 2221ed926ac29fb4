"""The exchange through which a GPU has the CPU compute experts, with no Python between them."""

from dataclasses import dataclass

import numpy as np

from ds4run.backends.base import Backend
from ds4run.backends.instances import instance
from ds4run.launch.cache import Ledger, Split
from ds4run.launch.memory import Arena, Array
from ds4run.launch.queue import Queue
from ds4run.launch.routing import Route


@dataclass(frozen=True)
class Mailbox:
    """Host memory that both sides use. Each array has cache lines of its own."""

    posted: Array
    ids: Array
    weights: Array
    x: Array
    answered: Array
    answer: Array

    @staticmethod
    def place(arena: Arena, top_k: int, dim: int) -> "Mailbox":
        return Mailbox(
            posted=arena.take((1,), np.uint32),
            ids=arena.take((top_k,), np.int32),
            weights=arena.take((top_k,)),
            x=arena.take((1, dim)),
            answered=arena.take((1,), np.uint32),
            answer=arena.take((1, dim)),
        )


class Exchange:
    """It starts with no share for the CPU. `on_host` is the mailbox at the CPU's addresses."""

    def __init__(self, backend: Backend, top_k: int, dim: int) -> None:
        self._backend = backend
        host, mapped, device = Arena(), Arena(), Arena()
        self.on_host, self._mailbox = (Mailbox.place(each, top_k, dim) for each in (host, mapped))
        self.split = Split(device.take((top_k,), np.int32), device.take((1 + top_k,), np.int32))
        self._request = device.take((1,), np.uint32)
        self._started = device.take((1,), np.uint64)
        self._totals = device.take((3,), np.uint64)
        block = backend.allocate_host(host.size)
        block.data[:] = 0
        host.address, mapped.address = block.address, block.device_address
        device.allocate(backend)
        backend.write(device.address, np.zeros(device.size, np.uint8))
        self._block, self._device = block, device

    def hand_over(self, queue: Queue, x: Array, route: Route, first_program: int) -> None:
        mailbox = self._mailbox
        queue.launch(
            instance("hand_over"),
            (1, 1),
            declined=self.split.declined,
            ids=route.ids.expect(1, len(mailbox.ids)),
            weights=route.weights,
            x=x.expect(*mailbox.x.shape),
            request=self._request,
            started=self._started,
            posted=mailbox.posted,
            posted_ids=mailbox.ids,
            posted_weights=mailbox.weights,
            posted_x=mailbox.x,
            top_k=route.top_k,
            columns=x.size,
            first_program=first_program,
        )

    def take_back(
        self,
        queue: Queue,
        ledger: Ledger,
        sources: Array,
        expert_bytes: int,
        residual: Array,
        scale: float,
        patience_seconds: float,
    ) -> None:
        """To be queued once the fetches have arrived, whose time it measures."""
        mailbox = self._mailbox
        queue.launch(
            instance("take_back"),
            (1, 1),
            **vars(self.split),
            fetches=ledger.fetches,
            request=self._request,
            started=self._started,
            sources=sources.expect(*ledger.routed.shape),
            missing=ledger.missing,
            routed=ledger.routed,
            residual=residual.expect(*mailbox.answer.shape),
            totals=self._totals,
            answered=mailbox.answered,
            answer=mailbox.answer,
            expert_bytes=expert_bytes,
            patience=int(patience_seconds * self._backend.ticks_per_second),
            top_k=len(mailbox.ids),
            columns=residual.size,
            scale=scale,
        )

    def read_totals(self) -> tuple[int, float, int]:
        """The bytes fetched so far, their seconds, and the answers that came too late."""
        nbytes, ticks, late = self._totals.read(self._backend).tolist()
        return nbytes, ticks / self._backend.ticks_per_second, late

    def close(self) -> None:
        self._device.free(self._backend)
        self._backend.free_host(self._block)
