"""Builds and loads the executor in core/, and mirrors the structures of core/machine.h."""

import ctypes
import struct
from ctypes import POINTER, c_char, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .toolchain import compile_library

FLAGS = [
    *("-std=c++20", "-fno-exceptions", "-fno-rtti", "-fvisibility=hidden", "-Wall", "-Werror"),
    *("-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing"),
    *("-fomit-frame-pointer", "-fno-stack-protector"),
]

ZERO, SINK, SCC, SAVED_EXEC, FLAT_SCRATCH, TEMPORARY_SGPR = 128, 130, 132, 133, 134, 136
TEMPORARY_VGPR = 256  # and the next
REGISTER_POISON = 0xFFDAFFDA
SCALAR, VECTOR, MODIFIED_VECTOR = range(3)
LOW_FROM_HIGH, HIGH_FROM_LOW = 1, 2
SPACES = {"global": 0, "ds": 1, "scratch": 2, "flat": 3, "buffer": 4}
SHARED_APERTURE, PRIVATE_APERTURE = 0x10000 << 32, 0x20000 << 32
SCRATCH_BASE = 0x7000_FFFF_FF00
NO_LANE = 0xFF

OPERAND = struct.Struct("<HBBIQ")
INSTRUCTION_HEAD = struct.Struct("<QIi")
INSTRUCTION_TAIL = struct.Struct("<32s64sBBBBB3x32s")
INSTRUCTION = np.dtype(
    [("run", "u8"), ("address", "u4"), ("offset", "i4"), ("tail", f"V{INSTRUCTION_TAIL.size}")]
)


class Opcode(NamedTuple):
    number: int
    results: list[str]  # type names, such as "f32"; both lists are empty if it is irregular
    sources: list[str]


class OpcodeEntry(ctypes.Structure):
    _fields_ = (("name", c_char * 64), ("signature", c_char * 64), ("run", c_void_p))


class Launch(ctypes.Structure):
    _fields_ = (
        ("program", c_void_p),
        ("program_size", c_uint64),
        ("entry", c_uint64),
        ("code_base", c_uint64),
        ("regions", c_void_p),
        ("region_count", c_uint64),
        ("instruction_limit", c_uint64),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("user_sgprs", c_uint32 * 32),
        ("user_sgpr_count", c_uint32),
        ("group_id_enabled", c_uint32 * 3),
        ("group_id_in_ttmp", c_uint32),
        ("thread_id_vgprs", c_uint32),
        ("flat_scratch_is_preset", c_uint32),
        ("scratch_offset_sgpr", c_uint32),
        ("vgpr_count", c_uint32),
        ("lds_size", c_uint32),
        ("scratch_size", c_uint32),
        ("detect_lds_races", c_uint32),
        ("record_footprint", c_uint32),
        ("backwards", c_uint32),
        ("separate_half_waves", c_uint32),
        ("executed", c_uint64),
        ("counts", ctypes.c_void_p),
        ("lines", POINTER(c_uint64)),
        ("line_capacity", c_uint64),
        ("line_count", c_uint64),
        ("wrote", c_uint64),
        ("fault_index", c_uint64),
        ("fault_address", c_uint64),
        ("fault_group", c_uint32 * 3),
        ("fault_wave", c_uint32),
        ("fault", c_char * 256),
    )


@cache
def library() -> ctypes.CDLL:
    files = sorted(Path(__file__).with_name("core").iterdir())
    sources = {file.name: file.read_text() for file in files if file.suffix in (".h", ".cpp")}
    return ctypes.CDLL(str(compile_library("executor.so", sources, FLAGS)))


def opcode_entries() -> list[OpcodeEntry]:
    entries = POINTER(OpcodeEntry)()
    count = library().rdna_opcodes(ctypes.byref(entries))
    return entries[:count]


@cache
def opcodes() -> dict[str, Opcode]:
    table = {}
    for number, entry in enumerate(opcode_entries()):
        results, _, sources = entry.signature.decode().partition("=")
        table[entry.name.decode()] = Opcode(number, results.split(), sources.split())
    return table


@cache
def handlers() -> np.ndarray:
    """The address of each opcode's function, by its number."""
    return np.array([entry.run for entry in opcode_entries()], np.uint64)
