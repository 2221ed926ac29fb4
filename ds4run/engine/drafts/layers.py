"""Drafts by draft layers, which run on the model's stage and keep their cache in its pages."""

import math
from collections.abc import Sequence

import numpy as np

from ds4run.arch.decoder import DraftLayers
from ds4run.engine.device_stage import DeviceStage
from ds4run.engine.drafts.neural import Growing, Guess, NeuralDrafter
from ds4run.engine.stage import STEP_ROWS, Span


class LayerDrafter(NeuralDrafter):
    def __init__(self, stage: DeviceStage, layers: DraftLayers) -> None:
        super().__init__()
        self._stage, self._layers = stage, layers
        self._rows = 1 + len(layers.masks)  # of a reply in one pass
        self.most_replies, self.longest = STEP_ROWS // self._rows, layers.longest
        self._found: dict[int, list[Guess | None]] = {}  # by the latest pass, for each slot

    def passes(self, length: int) -> int:
        return math.ceil(min(length, self.longest) / self._rows)

    def _guess(self, drafts: Sequence[Growing]) -> list[Guess | None]:
        row = len(drafts[0].guesses) % self._rows
        if not row:
            likeliest = self._stage.run_draft([self._span(draft) for draft in drafts])
            guesses = [Guess(*each) if each else None for each in likeliest]
            self._found = {
                draft.request.slot: guesses[n * self._rows : (n + 1) * self._rows]
                for n, draft in enumerate(drafts)
            }
        return [self._found[draft.request.slot][row] for draft in drafts]

    def _span(self, draft: Growing) -> Span:
        ids = np.array([draft.last, *self._layers.masks], np.int32)
        start = len(draft.request.history) - 2 if self._layers.stands_still else draft.position
        return Span(draft.request.slot, start, ids, outputs=len(ids))
