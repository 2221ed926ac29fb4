"""The tile kernels with CDNA's shape of tile: 64 lanes of 4 elements.

The interpreter has neither such waves nor MFMA, so wide_tile.h stands in for them. That checks how
the kernels divide their work, and nothing of CDNA's machine code.
"""

from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Q

from ds4run.backends.instances import all_instances
from ds4run.launch.moe import ExpertShape
from tests.kernels import cases, test_attention, test_dense, test_experts
from tests.rocm.mutants import Edit, build_mutant, rig_for

EXCHANGE = "INLINE u32 exchange(u32 value, int mask) {"
ACROSS_WAVES = """
    if (mask == 32) {
        SHARED u32 passing[256];
        barrier();
        passing[thread_index()] = value;
        barrier();
        return passing[thread_index() ^ mask];
    }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tile = Path(__file__).with_name("wide_tile.h").read_text()
    formats = (None, "F16", "Q4_K")
    instances = [each for each in all_instances(True, True) if each.weights in formats]
    edits = [
        Edit("gpu/platform_amd.h", '#include "gpu/tiles_wmma.h"', tile),
        Edit("gpu/platform_amd.h", EXCHANGE, EXCHANGE + ACROSS_WAVES),
    ]
    return build_mutant(tmp_path_factory.mktemp("wide"), "gfx1151", instances, *edits)


@pytest.fixture
def wide_rig(folder):
    with rig_for(folder, "gfx1151") as rig:
        assert rig.queue.traits.matrix_cores
        yield rig


def test_linear(wide_rig):
    test_dense.test_linear(wide_rig, Q.F16, precise=False, tokens=147, rows=139, width=100)


@pytest.mark.parametrize("tokens", [37, 69], ids=["narrow", "wide"])
def test_linear_with_quantized_weights(wide_rig, tokens):
    test_dense.test_linear(wide_rig, Q.Q4_K, precise=False, tokens=tokens, rows=139, width=256)


def test_hotlist(wide_rig):
    shape = ExpertShape(4, 136, 72, Q.F16, Q.F16, Q.F16)
    error = test_experts.layer_error(wide_rig, shape, test_experts.hot_and_cold(131))
    assert error < cases.FLOAT_ERROR


@pytest.mark.parametrize(
    "shape",
    [
        (2, 70, 6, 2, 64),
        (1, 130, 8, 1, 96),
        (9, 0, 6, 2, 40),
        (75, 61, 6, 2, 64),
        (70, 0, 2, 2, 128),
        (10, 130, 8, 1, 96),
    ],
)
def test_attend(wide_rig, shape):
    test_attention.test_attend(wide_rig, False, "f16", *shape)


@pytest.mark.parametrize("shape", [(2, 70, 6, 2, 64), (1, 130, 8, 1, 96)])
def test_a_step_with_an_8_bit_cache(wide_rig, shape):
    test_attention.test_attend(wide_rig, False, "q8_0", *shape)


def test_attend_with_wide_heads_or_a_window(wide_rig):
    check = test_attention.check_attention
    check(wide_rig, False, "f16", (23, 14, 3, 1, 200))
    check(wide_rig, False, "f16", (1, 37, 20, 1, 576), rank=512)
    check(wide_rig, False, "f16", (2, 85, 2, 2, 40), window=5, sinks=wide_rig.normal(2))
    check(wide_rig, False, "f16", (70, 85, 2, 2, 40), window=5, sinks=wide_rig.normal(2))
