"""What a reply's penalties and biases do to each token's logit, kept up to date token by token."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds4run.launch.logits import TOKEN_PENALTY

_FIRST_ROOM = 256


class Penalties:
    """The repeat penalty looks back into the prompt. Presence and frequency count the reply."""

    def __init__(
        self,
        prompt: Sequence[int],
        *,
        bias: Mapping[int, float],
        repeat: float,
        repeat_last_n: int,
        presence: float,
        frequency: float,
    ) -> None:
        self._repeat, self._presence, self._frequency = repeat, presence, frequency
        self._window_size = 0 if repeat == 1 else repeat_last_n
        self._window: deque[int] = deque()
        self._in_window: Counter[int] = Counter()
        self._in_reply: Counter[int] = Counter()
        self._rows: dict[int, int] = {}
        self._table = np.empty(_FIRST_ROOM, TOKEN_PENALTY)
        for token, value in bias.items():
            self._set(token, "bias", value)
        if self._window_size:
            for token in prompt[-self._window_size :]:
                self._slide_window(token)

    @property
    def table(self) -> NDArray[Any]:
        """A TOKEN_PENALTY for each token that has been affected."""
        return self._table[: len(self._rows)]

    def add(self, token: int) -> None:
        """Takes the reply's next token."""
        if self._window_size:
            self._slide_window(token)
        if self._presence or self._frequency:
            self._in_reply[token] += 1
            self._set(token, "deduction", self._presence + self._frequency * self._in_reply[token])

    def after(self, token: int) -> "Penalties":
        """What they would be if this were the next token. These stay as they are."""
        if not (self._window_size or self._presence or self._frequency):
            return self
        later = copy(self)
        later._window, later._in_window = self._window.copy(), self._in_window.copy()
        later._in_reply, later._rows = self._in_reply.copy(), self._rows.copy()
        later._table = self._table.copy()
        later.add(token)
        return later

    def _slide_window(self, token: int) -> None:
        self._window.append(token)
        self._in_window[token] += 1
        if self._in_window[token] == 1:
            self._set(token, "repeat", self._repeat)
        if len(self._window) > self._window_size:
            oldest = self._window.popleft()
            self._in_window[oldest] -= 1
            if not self._in_window[oldest]:
                self._set(oldest, "repeat", 1)

    def _set(self, token: int, field: str, value: float) -> None:
        if token not in self._rows:
            row = self._rows[token] = len(self._rows)
            if row == len(self._table):
                self._table = np.concatenate([self._table, np.empty_like(self._table)])
            self._table[row] = token, 0, 1, 0
        self._table[field][self._rows[token]] = value
