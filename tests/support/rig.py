"""Runs single operations on a back end, in a way that shows stray and missing writes."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from ds4run.launch.activations import Activations
from ds4run.launch.dense import Matrix
from ds4run.launch.memory import Arena, Array
from ds4run.launch.queue import Queue
from ds4run.synthetic import random_blocks
from ds4run.tensor_types import dequantize


class SeparateAllocations(Arena):
    """Each array is its own allocation, so that checkers see its bounds. All start as NaN."""

    def __init__(self, backend):
        super().__init__()
        self._backend = backend

    def take(self, shape, dtype=np.float32):
        poison = np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, 0xFF, np.uint8)
        address = self._backend.allocate(poison.nbytes)
        self._backend.write(address, poison)
        return Array.at(address, shape, dtype)


@lru_cache(maxsize=512)  # a test's cases come again, with the same seed, for each target
def _decoded(blocks, shape, kind):
    return dequantize(np.frombuffer(blocks, np.uint8).reshape(shape), kind)


class Rig:
    def __init__(self, backend):
        self.backend = backend
        self.memory = SeparateAllocations(backend)
        self.queue = Queue(backend, self.memory)
        self.rng = np.random.default_rng(0)

    def tune(self, **settings):
        traits = self.queue.traits
        self.queue.traits = replace(traits, tuning=replace(traits.tuning, **settings))

    def put(self, values):
        array = self.memory.take(values.shape, values.dtype)
        array.write(self.backend, values)
        return array

    def get(self, array):
        return array.read(self.backend)

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def activations(self, values):
        return Activations(self.put(values))

    def weights(self, kind, *shape):
        """Random blocks, and what numpy decodes them to, in float64."""
        blocks = random_blocks(kind, shape, shape[-1] ** -0.5, self.rng)
        return blocks, _decoded(blocks.tobytes(), blocks.shape, kind).astype(np.float64)

    def matrix(self, kind, rows, columns):
        blocks, values = self.weights(kind, rows, columns)
        return Matrix(self.put(blocks), kind), values


def relative_error(actual, expected):
    """The worst row's error against that row's size. NaN is infinitely wrong."""
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=-1) / (
        np.linalg.norm(expected, axis=-1) + 1e-30
    )
    return np.nan_to_num(errors, nan=np.inf).max()
