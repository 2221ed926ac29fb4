"""A forward pass as queued work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ds4run.arch.decoder import Decoder, DraftOutput
from ds4run.arch.layers import Step
from ds4run.engine.inputs import Inputs
from ds4run.engine.stage import STEP_ROWS, Hidden
from ds4run.engine.state.storage import StoragePlan
from ds4run.experts.layer import RoutedExperts
from ds4run.experts.store import ExpertStore
from ds4run.launch.activations import FEW_TOKENS
from ds4run.launch.memory import Arena, Array
from ds4run.launch.places import Deferral, Places
from ds4run.launch.queue import Queue
from ds4run.launch.signatures import PLACE

HEAD_ROWS = 64  # tokens whose logits are on the device at once, when all of a prompt's are wanted

_STATE, _CARRIED = "state", "carried "  # names among the inputs, of what a stage is handed


class Shape(NamedTuple):
    """All that the launches of a pass depend on, and so what a graph is kept by."""

    rows: int
    is_prompt: bool
    phase: str = ""  # under which a profile counts it
    defers: bool = False  # whether it leaves the rolling states to `Passes.commit`
    is_draft: bool = False  # whether it runs the draft layers, and not the model


class Tables:
    """The small arrays that last from pass to pass."""

    def __init__(self, model: Decoder, storage: StoragePlan, drafts: bool) -> None:
        self.arena = arena = Arena()
        self.pages = storage.place_tables(arena)
        blocks = len(storage.layout.caches)
        self.counters = arena.take((blocks, 2), np.uint64)  # misses, bytes fetched
        self.row_misses = arena.take((STEP_ROWS,), np.uint32)
        kept = FEW_TOKENS * (drafts and model.has_head)
        self.kept_logits = arena.take((kept, model.vocabulary))  # of a draft
        self.commit_places = arena.take((FEW_TOKENS * drafts,), PLACE)


@dataclass(frozen=True)
class Passes:
    model: Decoder
    queue: Queue
    store: ExpertStore
    inputs: Inputs
    inputs_address: int  # of the host block that an `InputWriter` fills
    caches: Sequence[Any]
    tables: Tables
    context: int
    deferred_inputs: Arena
    deferrals: dict[int, Deferral] = field(default_factory=dict)  # by the rows of their step
    handed_on: dict[Shape, dict[str, Array]] = field(default_factory=dict)  # to the next stage

    def forward(self, shape: Shape, poll: Callable[[int], None] = lambda done: None) -> Array:
        """Returns every row's final state. `poll` is called before each block, with those done."""
        model, step = self.model, self._begin(shape)
        undeferred = replace(step, places=replace(step.places, deferral=None))
        x = self._first_state(step)
        if not model.has_head:
            self.handed_on[shape] = _crossing(x, step)
        for done, block in enumerate(model.held_blocks):
            poll(done)
            model.run_block(block, x, step)
            if model.draft:
                model.draft.observe(block, x, undeferred)
        if step.places.deferral:
            self.deferrals[shape.rows] = step.places.deferral
        return x

    def draft(self, shape: Shape) -> DraftOutput:
        """With the head, since these layers end before Python could have launched it."""
        layers, queue = self.model.draft, self.queue
        assert layers
        step = self._begin(shape)
        output = layers.head(layers.run(step), step)
        queue.mark("head")
        return output

    def handed_row(self) -> Hidden:
        """Zeros, in the shapes that any stage hands on for one token. It is for a rehearsal."""
        with self.queue.scratch.scope():
            step = self._begin(Shape(1, is_prompt=False))
            arrays = _crossing(self.model.embed(step), step)
        return {name: np.zeros(array.shape, array.dtype) for name, array in arrays.items()}

    def commit(self, rows: int) -> None:
        """Has the rolling states take in those rows of a step that `commit_places` keeps."""
        queue, tables = self.queue, self.tables
        places = Places(tables.commit_places.rows(0, rows), tables.pages, self.context, False)
        queue.mark(None)
        for commit in self.deferrals[rows].commits:
            with queue.scratch.scope():
                commit(queue, places)
        queue.mark("commit")

    def head(self, x: Array, into: Array | None = None) -> Array:
        shape = len(x), self.model.vocabulary
        logits = into.rows(0, len(x)) if into else self.queue.scratch.take(shape)
        self.model.logits(self.queue, x, logits)
        return logits

    def _begin(self, shape: Shape) -> Step:
        queue, tables = self.queue, self.tables
        queue.mark(None)
        inputs = self.inputs.upload(queue, self.inputs_address, shape.rows)
        deferral = None
        if shape.defers:
            self.deferred_inputs.used = 0
            deferral = Deferral(self.deferred_inputs, [])
        places = Places(inputs["places"], tables.pages, self.context, shape.is_prompt, deferral)
        experts = RoutedExperts(queue, self.store, tables.counters, tables.row_misses)
        step = Step(queue, inputs, places, self.caches, experts)
        self.model.begin(step)
        return step

    def _first_state(self, step: Step) -> Array:
        """What a stage is handed arrives with its inputs, and is worked on where it lies."""
        if self.model.has_embedding:
            return self.model.embed(step)
        for name in self.inputs.handed.keys() - {_STATE}:
            step.carried[name.removeprefix(_CARRIED)] = step.inputs[name]
        return step.inputs[_STATE]


def trial_row(handed: Hidden, seed: int) -> Hidden:
    """Something to hand a stage that is tried out alone."""
    state = np.random.default_rng(seed).standard_normal(handed[_STATE].shape, np.float32)
    return {**handed, _STATE: state}


def _crossing(x: Array, step: Step) -> dict[str, Array]:
    return {_STATE: x} | {_CARRIED + name: array for name, array in step.carried.items()}
