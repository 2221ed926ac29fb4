"""Turns a kernel's disassembly into a program for the executor."""

import ctypes
import hashlib
import re
import zlib
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from . import decode_alu, decode_memory, native, rdna2
from .code_object import CodeObject, Kernel
from .decode_sdwa import decode_sdwa
from .errors import Unsupported
from .operands import result, source
from .syntax import Statement, Step, move, opcode
from .toolchain import cached

LINE = re.compile(r"^\t([^/\n]*)// ([0-9A-F]+): ([0-9A-F]{8})", re.MULTILINE)

# Waits, scheduling hints and cache maintenance. Here each instruction completes before the next.
NO_EFFECT = re.compile(
    r"(s_nop|v_nop|s_clause|s_delay_alu|s_waitcnt\w*|s_wait_\w+|s_sleep|s_setprio"
    r"|s_set_inst_prefetch_distance|s_inst_prefetch|s_prefetch_\w+|s_(icache|dcache|gl1)_inv"
    r"|buffer_gl[01]_inv|global_(inv|wb|wbinv)|s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS\))( |$)"
)

BRANCHES = {
    "s_branch": ("branch_if_zero", "null"),
    "s_cbranch_scc0": ("branch_if_zero", "src_scc"),
    "s_cbranch_scc1": ("branch_unless_zero", "src_scc"),
    "s_cbranch_vccz": ("branch_if_zero", "vcc_lo"),
    "s_cbranch_vccnz": ("branch_unless_zero", "vcc_lo"),
    "s_cbranch_execz": ("branch_if_zero", "exec_lo"),
    "s_cbranch_execnz": ("branch_unless_zero", "exec_lo"),
}

# Those that take no operand that matters. Only the workgroup's own barrier, -1, is modelled.
CONTROL = re.compile(
    r"(s_endpgm|s_code_end|s_barrier)|(s_trap) \d+|(s_barrier_signal|s_barrier_wait) (-1|0xffff)"
)


class Program:
    """A kernel and the functions that it may call, as an array of the executor's records.

    They are kept on disk, for other processes and for other targets with the same machine code.
    """

    def __init__(self, code: CodeObject, kernel: Kernel):
        self._code, self._kernel = code, kernel

        def make(path: Path) -> None:
            path.write_bytes(zlib.compress(records_of(code, kernel), level=1))

        inputs = [decoder_version(), code.generation, code.digest, str(kernel.entry)]
        stored = zlib.decompress(cached("program.z", inputs, make).read_bytes())
        self.records = np.frombuffer(bytearray(stored), native.INSTRUCTION)
        self.records["run"] = native.handlers()[self.records["run"]]
        self.entry = int(np.searchsorted(self.records["address"], kernel.entry))

    @cached_property
    def lines(self) -> list[tuple[int, str]]:
        """For each record, its instruction's address and text."""
        return [
            (address, text)
            for address, text, encoding in instructions_of(self._code, self._kernel)
            for _ in decode(text, encoding, self._code.generation)
        ]


@cache
def decoder_version() -> bytes:
    folder = Path(__file__).parent
    files = sorted([*folder.glob("*.py"), *folder.glob("core/*")])
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).digest()


def records_of(code: CodeObject, kernel: Kernel) -> np.ndarray:
    """With each opcode's number in place of its handler."""
    generation, steps, addresses = code.generation, [], []
    for address, text, encoding in instructions_of(code, kernel):
        try:
            decoded = decode(text, encoding, generation)
        except Unsupported as error:
            where = f"{kernel.name} ({code.target}) at {address:#x}"
            raise Unsupported(f"{where}: {error} is not implemented: {text}") from None
        steps += decoded
        addresses += [address] * len(decoded)

    records = np.frombuffer(bytearray().join(steps), native.INSTRUCTION)
    records["address"] = addresses
    branches = np.isin(records["run"], [opcode(name).number for name, _ in BRANCHES.values()])
    targets = records["address"][branches] + records["offset"][branches]
    places = np.searchsorted(records["address"], targets)
    records["offset"][branches] = places.clip(max=len(records) - 1)
    return records


def instructions_of(code: CodeObject, kernel: Kernel):
    """The address, text and first word of each instruction, in order of address."""
    starts = {kernel.entry}
    if "s_swappc_b64" in code.functions[kernel.entry]:
        starts |= code.functions.keys() - {other.entry for other in code.kernels.values()}
    for start in sorted(starts):
        address = start
        for text, digits, encoding in LINE.findall(code.functions[start]):
            address = int(digits, 16)
            yield address, text.rstrip(), int(encoding, 16)
        yield address, "s_code_end", 0


@cache
def decode(text: str, encoding: int, generation: str) -> tuple[bytes, ...]:
    """Each step's record, with no address yet, and with a branch's offset in bytes."""
    if NO_EFFECT.match(text):
        return ()
    if match := CONTROL.fullmatch(text):
        steps = [Step(match[1] or match[2] or match[3])]
    else:
        # gfx12 renamed minimum and maximum, as in v_max_num_f32, without changing them.
        statements = [Statement.parse(part) for part in text.replace("_num_", "_").split("::")]
        if len(statements) == 2:
            steps = decode_alu.decode_pair(*statements)
        else:
            steps = decode_statement(statements[0], encoding, generation)
        for statement in statements:
            statement.finish()
    return tuple(
        native.INSTRUCTION_HEAD.pack(opcode(step.name).number, 0, step.offset) + step.pack_tail()
        for step in steps
    )


def decode_statement(statement: Statement, encoding: int, generation: str) -> list[Step]:
    if generation == "gfx10":
        rdna2.respell(statement)
    name, operands = statement.name, statement.operands
    if name in BRANCHES:
        operation, condition = BRANCHES[name]
        words = ctypes.c_int16(encoding & 0xFFFF).value
        return [Step(operation, [], [source(condition)], offset=4 + 4 * words)]
    if name in ("s_getpc_b64", "s_swappc_b64"):
        return [Step(name, [result(operands[0])], [source(text) for text in operands[1:]])]
    if name == "s_setpc_b64":
        return [Step(name, [], [source(operands[0])])]
    asks_time = name == "s_sendmsg_rtn_b64" and operands[1] == "sendmsg(MSG_RTN_GET_REALTIME)"
    if asks_time or name == "s_memrealtime":
        return [Step("read_steady_counter", [result(operands[0])])]
    if name == "s_setreg_b32" and len(operands) == 2:  # a whole register, and not a field
        return [move(*operands)]
    if name.startswith("s_load_"):
        return decode_memory.decode_scalar_load(statement)
    if name.startswith(("global_", "scratch_", "flat_")):
        return decode_memory.decode_vector_memory(statement)
    if name.startswith("buffer_") and generation == "gfx10":
        return decode_memory.decode_buffer(statement)
    if name.startswith("ds_"):
        return decode_memory.decode_lds(statement, encoding)
    if name.startswith(("s_", "v_s_")):
        return decode_alu.decode_scalar(statement)
    if name.startswith("v_wmma_"):
        return decode_alu.decode_matrix(statement, generation)
    if name.startswith("v_permlane"):
        return decode_alu.decode_permlane(statement)
    if name in ("v_swap_b32", "v_swap_b16"):
        return decode_alu.decode_swap(statement)
    if name.endswith("_sdwa"):
        return decode_sdwa(statement)
    return decode_alu.decode_vector(statement)


def unsupported_instructions(image: bytes) -> list[str]:
    """One line for each reason why some instruction of a code object could not be executed."""
    code = CodeObject(image)
    with suppress(Unsupported):  # much quicker, where the programs are on disk
        for kernel in code.kernels.values():
            Program(code, kernel)
        return []
    examples = {}
    for listing in code.functions.values():
        for text, _, encoding in LINE.findall(listing):
            try:
                decode(text.rstrip(), int(encoding, 16), code.generation)
            except Unsupported as error:
                examples.setdefault(str(error), text.rstrip())
    return [f"{reason}: {text}" for reason, text in sorted(examples.items())]
