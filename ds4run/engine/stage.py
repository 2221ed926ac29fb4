"""What the batcher asks of a device. `DeviceStage` provides it, and tests provide it with none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ds4run.engine.sampling import Choice, Sampler
from ds4run.engine.stats import Stats
from ds4run.errors import DeviceError

STEP_ROWS = 32

Bytes = NDArray[np.uint8]

Hidden = Mapping[str, NDArray[Any]]
"""What one stage hands to the next: arrays with a row for each token of a pass."""

Output = NDArray[np.float32] | Choice | Exception | None
"""Of a span: its logits or its sampled token, an error that concerns it alone, or nothing."""


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence."""

    slot: int  # whose page table and rolling state
    start: int
    ids: NDArray[np.int32]
    outputs: int  # the trailing rows whose logits are wanted
    drafted: int = 0  # the trailing rows that are a draft. The stage keeps their logits
    before: Sequence[int] = ()  # the last `Limits.lookback` tokens before it, where there are any
    upcoming: Sequence[int] = ()  # with a lookback: those of the sequence's next span, if known
    drafting_seconds: float = 0.0  # that it has waited for the drafters, which its stats count

    @property
    def draft(self) -> list[int]:
        tokens: list[int] = self.ids[len(self.ids) - self.drafted :].tolist()
        return tokens

    def with_draft(self, tokens: Sequence[int], seconds: float) -> "Span":
        ids, drafted = np.array([*self.ids.tolist(), *tokens], np.int32), len(tokens)
        outputs = self.outputs + drafted
        return replace(self, ids=ids, outputs=outputs, drafted=drafted, drafting_seconds=seconds)


@dataclass(frozen=True)
class Limits:
    """The sizes of passes, in rows. A pass is a *step* of short spans, or one longer span."""

    step: int
    short_span: int
    batch: int
    chunk: int  # of a prompt, while a reply waits for its next token
    lookback: int = 0  # the tokens before a span that the stage needs to know


class Cancelled(Exception):
    """Stops a pass between two layers, and ends a job that is no longer wanted."""


class Retry(Exception):
    """A pass has failed for a passing reason, and its spans are to be submitted again."""


class Lost(Retry, DeviceError):
    """A stage's machine is gone, and with it that stage's part of every page and state."""


class Storage(Protocol):
    """Numbered pages of the KV cache, and slots with a page table and a rolling state each."""

    pages: int
    slots: int
    rolls: bool  # whether a sequence needs its state, which later tokens overwrite

    def open_slot(self, slot: int) -> None:
        """Makes a slot ready for another sequence."""

    def hold(self, page: int) -> None:
        """Gives a page its memory, until `release`."""

    def release(self, page: int) -> None: ...

    def map(self, slot: int, pages: Sequence[int]) -> None: ...

    def read_page(self, page: int) -> Bytes: ...

    def write_page(self, page: int, data: Bytes) -> None: ...

    def copy_page(self, page: int, source: int) -> None: ...

    def read_state(self, slot: int) -> Bytes: ...

    def write_state(self, slot: int, data: Bytes) -> None: ...


class Pending(Protocol):
    def collect(self, samplers: Sequence[Sampler | None]) -> list[Output]:
        """Waits for the pass. A sampler chooses from the first of its span's outputs."""


class Stage(Protocol):
    """A model on one device, which is used from one thread."""

    @property
    def limits(self) -> Limits: ...

    @property
    def storage(self) -> Storage: ...

    def submit(self, spans: Sequence[Span], poll: Callable[[], None]) -> Pending:
        """A long span calls `poll` before each layer, which may raise `Cancelled`.

        If this or `collect` raises, the rolling states of the spans' slots are spoilt.
        """

    def can_accept(self, slot: int) -> bool:
        """False once the rolling state has given up on the rest of the slot's draft."""

    def accept(self, slot: int) -> None:
        """Takes note that the slot's sequence holds one more token of its draft."""

    def sample_kept(self, slot: int, row: int, sampler: Sampler) -> Choice | Exception:
        """Chooses after a drafted token. `row` counts the outputs of the last drafting step."""

    def end_drafts(self) -> None:
        """No more drafted tokens will be accepted, so it may commit those that have been."""

    def take_stats(self, slot: int) -> Stats:
        """What has been done for a slot since the last call."""
