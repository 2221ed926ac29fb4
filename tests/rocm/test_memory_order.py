"""The mailbox's cache instructions, whose effect the interpreter does not model.

RDNA4 may keep host memory in its L2 cache, so only the system's scope reaches the CPU.
"""

import re
from functools import cache

import pytest

from ds4run.backends import targets
from tests.rdna.code_object import CodeObject
from tests.support.targets import prepare


@cache
def code_object(card):
    prepare(card)
    return CodeObject(targets.code_object_path(card).read_bytes())


def machine_code(card, kernel):
    code = code_object(card)
    return re.sub(r" *//.*", "", code.functions[code.kernels[f"ds4run_{kernel}"].entry])


@pytest.mark.parametrize(
    ("card", "flag_load", "invalidation"),
    [
        ("gfx1201", r"global_load_b32 .* scope:SCOPE_SYS", "global_inv scope:SCOPE_SYS"),
        ("gfx1151", r"global_load_b32 .* glc", "buffer_gl1_inv"),
    ],
)
def test_each_look_at_the_answers_flag_empties_the_caches(card, flag_load, invalidation):
    _, *after_loads = re.split(flag_load, machine_code(card, "await_answer"))
    assert after_loads
    for following in after_loads:
        assert invalidation in re.split(r"s_c?branch", following)[0]


def test_a_request_is_written_back_before_its_flag():
    code = machine_code("gfx1201", "post_pairs")
    before_flag, _ = re.split(r"global_store_b32 .* scope:SCOPE_SYS", code)
    assert "global_wb scope:SCOPE_SYS" in before_flag.rpartition("s_barrier_wait")[2]
