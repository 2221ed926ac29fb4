"""Loads code objects into an address space and runs their kernels."""

import ctypes
import struct
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import BinaryIO

import numpy as np

from . import native
from .code_object import CodeObject, Kernel
from .decoder import Program
from .errors import KernelFault, Unsupported
from .footprint import Footprint
from .memory import POISON, AddressSpace, Allocation, libc, map_copy, memory_file

Shape = tuple[int, int, int]

# Bits of the kernel descriptor's properties. The first seven ask for user SGPRs, in this order.
SCRATCH_BUFFER, DISPATCH_POINTER, QUEUE_POINTER, KERNARG_POINTER = 1, 1 << 1, 1 << 2, 1 << 3
DISPATCH_ID, FLAT_SCRATCH_BASE, SCRATCH_SIZE = 1 << 4, 1 << 5, 1 << 6
WAVE32, DYNAMIC_STACK = 1 << 10, 1 << 11
NEAREST_WITH_DENORMALS = 0xF0

DISPATCH_PACKET = struct.Struct("<4x3H2x3III32x")
MAX_KERNARG_SIZE = 4096 + 256  # HIP's limit, and the hidden arguments

# Parsing and decoding are shared by every load of the same bytes.
_parsed: dict[int, list[CodeObject]] = defaultdict(list)  # by size
program = cache(Program)


def code_object_at(address: int, size: int) -> CodeObject:
    """Thousands of tests load megabytes, so they are compared in place, not copied or hashed."""
    for code in _parsed[size]:
        if libc.memcmp(address, code.image, size) == 0:
            return code
    _parsed[size].append(CodeObject(ctypes.string_at(address, size)))
    return _parsed[size][-1]


@lru_cache(maxsize=16)  # each is an open file
def segments_file(code: CodeObject) -> BinaryIO:
    return memory_file("module", code.unrelocated())


@dataclass(eq=False)
class Module:
    code: CodeObject
    allocation: Allocation


@dataclass(frozen=True)
class Dispatch:
    module: Module
    kernel: Kernel
    grid: Shape
    block: Shape
    arguments: bytes
    dynamic_lds: int = 0

    @property
    def lds_size(self) -> int:
        return self.kernel.lds_size + self.dynamic_lds


class Interpreter:
    def __init__(self):
        self.memory = AddressSpace()
        self.detect_lds_races = True
        self.backwards = False  # run workgroups, and the waves of each, from last to first
        self.separate_half_waves = False  # on gfx11, each half of a wave multiplies its own inputs
        self.instruction_limit = 500_000_000  # for one workgroup
        self.instructions = 0  # executed so far, counted once for a whole wave
        self.mnemonics: Counter[str] | None = None  # if set, it counts the same by name
        self.writers: set[Kernel] = set()  # the kernels that have written to global memory
        self._packet = self.memory.allocate("arguments", DISPATCH_PACKET.size, writable=False)
        self._kernarg = self.memory.allocate("arguments", MAX_KERNARG_SIZE, writable=False)

    def load(self, code: CodeObject) -> Module:
        host = map_copy(segments_file(code), code.size_in_memory)
        allocation = self.memory.allocate("module", code.size_in_memory, host)
        code.relocate(allocation.array(), allocation.address)
        return Module(code, allocation)

    def run(self, dispatch: Dispatch, record_footprint: bool = False) -> Footprint | None:
        decoded = program(dispatch.module.code, dispatch.kernel)
        regions = self.memory.regions()
        launch = self._prepare(dispatch)
        launch.program = decoded.records.ctypes.data
        launch.program_size, launch.entry = len(decoded.records), decoded.entry
        launch.regions, launch.region_count = regions.ctypes.data, len(regions)
        launch.record_footprint = record_footprint
        if self.mnemonics is not None:
            counts = np.zeros(len(decoded.records), np.uint64)
            launch.counts = counts.ctypes.data

        native.library().rdna_run(ctypes.byref(launch))
        if self.mnemonics is not None:
            # An instruction may have several records.
            for (_, text), count in dict(zip(decoded.lines, counts.tolist(), strict=True)).items():
                self.mnemonics[text.split()[0]] += count
        self.instructions = launch.executed
        if launch.wrote:
            self.writers.add(dispatch.kernel)
        footprint = take_footprint(launch) if record_footprint else None
        if launch.fault:
            raise KernelFault(self._explain(dispatch, decoded, launch))
        return footprint

    def _prepare(self, dispatch: Dispatch) -> native.Launch:
        kernel = dispatch.kernel
        check_modes(kernel)
        generation = dispatch.module.code.generation
        threads = [
            groups * size for groups, size in zip(dispatch.grid, dispatch.block, strict=True)
        ]
        packet = DISPATCH_PACKET.pack(
            *dispatch.block, *threads, kernel.scratch_size, dispatch.lds_size
        )
        ctypes.memmove(self._packet.host, packet, len(packet))
        ctypes.memmove(self._kernarg.host, kernarg_segment(dispatch), MAX_KERNARG_SIZE)
        return native.Launch(
            code_base=dispatch.module.allocation.address,
            instruction_limit=self.instruction_limit,
            grid=dispatch.grid,
            block=dispatch.block,
            user_sgprs=self._user_sgprs(kernel),
            user_sgpr_count=kernel.resources2 >> 1 & 31,
            group_id_enabled=tuple(kernel.resources2 >> bit & 1 for bit in (7, 8, 9)),
            group_id_in_ttmp=generation == "gfx12",
            thread_id_vgprs=(kernel.resources2 >> 11 & 3) + 1 if generation == "gfx10" else 0,
            flat_scratch_is_preset=generation != "gfx10",
            scratch_offset_sgpr=scratch_offset_sgpr(kernel) if generation == "gfx10" else 0,
            vgpr_count=8 * (kernel.resources1 % 64 + 1),
            lds_size=dispatch.lds_size,
            scratch_size=kernel.scratch_size,
            detect_lds_races=self.detect_lds_races,
            backwards=self.backwards,
            separate_half_waves=self.separate_half_waves,
            executed=self.instructions,
        )

    def _user_sgprs(self, kernel: Kernel) -> tuple[int, ...]:
        offered = {
            SCRATCH_BUFFER: struct.pack("<Q8x", native.SCRATCH_BASE),  # only its address is read
            DISPATCH_POINTER: struct.pack("<Q", self._packet.address),
            QUEUE_POINTER: struct.pack("<Q", 0),  # there is no queue to read
            KERNARG_POINTER: struct.pack("<Q", self._kernarg.address),
            DISPATCH_ID: struct.pack("<Q", 0),
            FLAT_SCRATCH_BASE: struct.pack("<Q", native.SCRATCH_BASE),
            SCRATCH_SIZE: struct.pack("<I", kernel.scratch_size),
        }
        chosen = b"".join(value for bit, value in offered.items() if kernel.properties & bit)
        return struct.unpack(f"<{len(chosen) // 4}I", chosen)

    def _explain(self, dispatch: Dispatch, decoded: Program, launch: native.Launch) -> str:
        address, text = decoded.lines[launch.fault_index]
        problem = launch.fault.decode()
        if launch.fault_address:
            problem += f" ({self.memory.describe(launch.fault_address)})"
        return (
            f"{dispatch.kernel.name} ({dispatch.module.code.target}): {problem}\n"
            f"  at {address:#x}: {text}\n"
            f"  in wave {launch.fault_wave} of workgroup {tuple(launch.fault_group)}; "
            f"grid {dispatch.grid}, block {dispatch.block}"
        )


def check_modes(kernel: Kernel) -> None:
    if not kernel.properties & WAVE32:
        raise Unsupported(f"{kernel.name} has waves of 64 lanes")
    if kernel.properties & DYNAMIC_STACK:
        raise Unsupported(f"{kernel.name} has a stack of unknown size")
    if kernel.resources1 >> 12 & 0xFF != NEAREST_WITH_DENORMALS:
        raise Unsupported(f"{kernel.name} flushes denormals or does not round to nearest")


def scratch_offset_sgpr(kernel: Kernel) -> int:
    """It follows the user SGPRs and those that describe the workgroup. 0 if it is not asked for."""
    if not kernel.resources2 & 1:
        return 0
    return (kernel.resources2 >> 1 & 31) + (kernel.resources2 >> 7 & 0xF).bit_count()


def kernarg_segment(dispatch: Dispatch) -> bytes:
    """The caller's arguments and the hidden ones. Those that are not modelled stay poisoned."""
    segment = bytearray(dispatch.arguments.ljust(MAX_KERNARG_SIZE, POISON))
    hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": dispatch.dynamic_lds}
    for axis, groups, size in zip("xyz", dispatch.grid, dispatch.block, strict=True):
        hidden[f"hidden_block_count_{axis}"] = groups
        hidden[f"hidden_group_size_{axis}"] = size
        hidden[f"hidden_remainder_{axis}"] = hidden[f"hidden_global_offset_{axis}"] = 0
    for argument in dispatch.kernel.hidden_arguments:
        if (value := hidden.get(argument[".value_kind"])) is not None:
            offset, size = argument[".offset"], argument[".size"]
            segment[offset : offset + size] = value.to_bytes(size, "little")
    return bytes(segment)


def take_footprint(launch: native.Launch) -> Footprint:
    if not launch.lines:
        return Footprint.from_rows(np.zeros((0, 4), np.uint64))
    footprint = Footprint.from_rows(np.ctypeslib.as_array(launch.lines, (launch.line_capacity, 4)))
    native.library().rdna_free_footprint(ctypes.byref(launch))
    return footprint
