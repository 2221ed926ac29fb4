"""A wave's lanes are read at once, and a mistake of any one of them is still found."""

from contextlib import nullcontext

import numpy as np
import pytest

from tests.rdna import KernelFault, StreamRace, compile_hip, stand_in

from .gpu import PRELUDE, allocate, copy_async, function, launch, new_stream, pinned, upload

SOURCE = """
KERNEL pick(int* out, const int* cells, const int* indices) {
    out[THREAD] = cells[indices[THREAD]];
}

// The first wave reads, and the second writes one cell.
KERNEL pick_locally(int* out, const int* indices, long written) {
    static SHARED int cells[64];  // not volatile, which would make each access a flat one
    if (THREAD < 32) out[THREAD] = cells[indices[THREAD]];
    if (THREAD == 32) cells[written] = 1;
}
"""

# A run of cells, one cell for many lanes, a run downwards, and the last lane by itself.
INDICES = np.array([*range(2, 12), *[20] * 11, *range(39, 29, -1), 50], np.int32)
each_cell = pytest.mark.parametrize("cell", [1, 2, 11, 12, 19, 20, 21, 29, 30, 39, 40, 50, 51])


def kernel(name):
    return function(compile_hip(PRELUDE + SOURCE, "gfx1151"), name)


def found_if_read(cell, finding, pattern):
    return pytest.raises(finding, match=pattern) if cell in INDICES else nullcontext()


@pytest.mark.parametrize("lane", [0, 13, 31])
@pytest.mark.parametrize("index", [-1, 64])
@pytest.mark.parametrize("local", [False, True], ids=["global", "LDS"])
def test_one_lane_out_of_bounds(lane, index, local):
    indices = INDICES.copy()
    indices[lane] = index
    with pytest.raises(KernelFault, match=r"read of 4 bytes .* outside"), stand_in("gfx1151"):
        if local:
            launch(kernel("pick_locally"), 1, 32, allocate(128), upload(indices), 0)
        else:
            launch(kernel("pick"), 1, 32, allocate(128), allocate(256), upload(indices))


@each_cell
@pytest.mark.parametrize("backwards", [False, True], ids=["read first", "written first"])
def test_a_race_in_lds_needs_a_cell_that_is_read(cell, backwards):
    with found_if_read(cell, KernelFault, "LDS race"), stand_in("gfx1151") as runtime:
        runtime.interpreter.backwards = backwards
        launch(kernel("pick_locally"), 1, 64, allocate(128), upload(INDICES), cell)


@each_cell
def test_a_race_between_streams_needs_a_cell_that_is_read(cell):
    with found_if_read(cell, StreamRace, "nothing orders"), stand_in("gfx1151"):
        out, cells, indices, value = allocate(128), allocate(256), upload(INDICES), pinned(1)
        launch(kernel("pick"), 1, 32, out, cells, indices, stream=new_stream())
        copy_async(cells + 4 * cell, value, 4, new_stream())
