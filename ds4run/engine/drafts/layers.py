"""Drafts by draft layers, which run on the model's stage and keep their cache in its pages."""

import math
from collections.abc import Sequence

import numpy as np

from ds4run.arch.decoder import DraftLayers
from ds4run.engine.device_stage import DeviceStage
from ds4run.engine.drafts.neural import Growing, Guess, NeuralDrafter
from ds4run.engine.passes import Drafted
from ds4run.engine.stage import STEP_ROWS, Span
from ds4run.launch.logits import read_likeliest, summarize_rows


class LayerDrafter(NeuralDrafter):
    def __init__(self, stage: DeviceStage, layers: DraftLayers) -> None:
        super().__init__()
        self._stage, self._layers = stage, layers
        self._rows = 1 + len(layers.masks)  # of a reply in one pass
        self.most_replies, self.longest = STEP_ROWS // self._rows, layers.longest
        self._drafted: Drafted  # by the latest pass
        self._first_rows: dict[int, int] = {}  # in it, by slot

    def passes(self, length: int) -> int:
        return math.ceil(min(length, self.longest) / self._rows)

    def _guess(self, drafts: Sequence[Growing]) -> list[Guess | None]:
        if len(drafts[0].guesses) % self._rows:
            return self._read(drafts)

        def read_first(drafted: Drafted) -> list[Guess | None]:
            self._drafted = drafted
            return self._read(drafts)

        self._first_rows = {each.request.slot: n * self._rows for n, each in enumerate(drafts)}
        return self._stage.run_draft([self._span(draft) for draft in drafts], read_first)

    def _span(self, draft: Growing) -> Span:
        ids = np.array([draft.last, *self._layers.masks], np.int32)
        start = len(draft.request.history) - 2 if self._layers.stands_still else draft.position
        return Span(draft.request.slot, start, ids, outputs=len(ids))

    def _row(self, draft: Growing) -> int:
        """Of the latest pass, from which its next token comes."""
        return self._first_rows[draft.request.slot] + len(draft.guesses) % self._rows

    def _read(self, drafts: Sequence[Growing]) -> list[Guess | None]:
        if self._drafted.summaries is None:
            return [self._read_conditioned(draft) for draft in drafts]
        likeliest = read_likeliest(self._stage.backend, self._drafted.summaries)
        found = (likeliest[self._row(draft)] for draft in drafts)
        return [Guess(*each) if each else None for each in found]

    def _read_conditioned(self, draft: Growing) -> Guess | None:
        queue, backend = self._stage.queue, self._stage.backend
        row = self._drafted.output.row(self._row(draft))
        with queue.scratch.scope():
            log_odds = self._layers.condition(queue, row, draft.last)
            (likeliest,) = read_likeliest(backend, summarize_rows(queue, row.logits))
            if not likeliest:
                return None
            token, confidence = likeliest
            if log_odds:
                confidence = (1 + math.tanh(log_odds.read(backend).item() / 2)) / 2
        return Guess(token, confidence) if math.isfinite(confidence) else None
