"""Reads an AMDGPU code object: its target, its memory image and its kernels."""

import ctypes
import hashlib
import re
import struct
from dataclasses import dataclass
from functools import cached_property

import msgpack

from .errors import Unsupported
from .toolchain import disassemble

MAGIC = b"\x7fELF"
EM_AMDGPU, ET_DYN = 224, 3
PT_LOAD, PT_NOTE = 1, 4
PF_X = 1
SHT_RELA, SHT_DYNSYM = 4, 11
R_AMDGPU_ABS64, R_AMDGPU_RELATIVE64 = 3, 13

# The zeros between two objects' code, which follow the compiler's own end markers.
LINKER_PADDING = re.compile(r"(s_code_end.*)(?:\n\s*v_illegal.*)+")

# The processors that each generic target covers, from LLVM's AMDGPU usage guide.
GENERIC_TARGETS = {
    "gfx9-4-generic": r"gfx942|gfx950",
    "gfx10-3-generic": r"gfx103[0-6]",
    "gfx11-generic": r"gfx110[0-3]|gfx115[0-3]",
    "gfx12-generic": r"gfx120[01]",
}
RDNA2 = re.compile(r"gfx103\d|gfx10-3-generic")


class InvalidImage(ValueError):
    """The bytes are not a linked AMDGPU code object."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel's metadata, and the fields of its descriptor that decide how a wave starts."""

    name: str
    metadata: dict
    entry: int
    lds_size: int
    scratch_size: int
    kernarg_size: int
    resources1: int
    resources2: int
    properties: int

    @cached_property
    def arguments(self) -> list[dict]:
        """Those that the caller passes."""
        return [a for a in self.metadata.get(".args", []) if not is_hidden(a)]

    @cached_property
    def hidden_arguments(self) -> list[dict]:
        return [a for a in self.metadata.get(".args", []) if is_hidden(a)]

    @cached_property
    def argument_size(self) -> int:
        return max((a[".offset"] + a[".size"] for a in self.arguments), default=0)


def is_hidden(argument: dict) -> bool:
    return argument[".value_kind"].startswith("hidden_")


class CodeObject:
    def __init__(self, image: bytes):
        if image[:4] != MAGIC or struct.unpack_from("<HH", image, 16) != (ET_DYN, EM_AMDGPU):
            raise InvalidImage("the image is not a linked AMDGPU ELF file")
        self.image = image
        segments_at, sections_at = struct.unpack_from("<QQ", image, 32)
        segment_count, _, section_count = struct.unpack_from("<HHH", image, 56)
        # (type, flags, file offset, address, size in the file, size in memory)
        self._segments = self._table("<IIQQ8xQQ8x", segments_at, 56 * segment_count)
        # (type, file offset, size, linked section)
        self._sections = self._table("<4xI16xQQI20x", sections_at, 64 * section_count)

        metadata = self._read_metadata()
        self.target = metadata["amdhsa.target"].removeprefix("amdgcn-amd-amdhsa--").split(":")[0]
        self._symbols = self._read_symbols()
        addresses = dict(self._symbols)
        memory = self.unrelocated()
        self.kernels = {
            kernel[".name"]: read_kernel(kernel, memory, addresses[kernel[".symbol"]])
            for kernel in metadata["amdhsa.kernels"]
        }

    @property
    def generation(self) -> str:
        if self.target[:5] not in ("gfx11", "gfx12") and not RDNA2.fullmatch(self.target):
            raise Unsupported(f"the interpreter runs gfx10.3 to gfx12 code, not {self.target}")
        return self.target[:5]

    def runs_on(self, processor: str) -> bool:
        return bool(re.fullmatch(GENERIC_TARGETS.get(self.target, self.target), processor))

    @property
    def size_in_memory(self) -> int:
        return max(at + size for kind, _, _, at, _, size in self._segments if kind == PT_LOAD)

    def unrelocated(self) -> bytearray:
        """The segments as they lie in device memory."""
        memory = bytearray(self.size_in_memory)
        for kind, _, offset, address, size, _ in self._segments:
            if kind == PT_LOAD:
                memory[address : address + size] = self.image[offset : offset + size]
        return memory

    def relocate(self, memory, base: int) -> None:
        for kind, offset, size, _ in self._sections:
            if kind != SHT_RELA:
                continue
            for address, relocation, symbol, addend in self._table("<QIIq", offset, size):
                if relocation not in (R_AMDGPU_ABS64, R_AMDGPU_RELATIVE64):
                    raise Unsupported(f"relocations of type {relocation}")
                struct.pack_into("<Q", memory, address, base + self._symbols[symbol][1] + addend)

    @cached_property
    def digest(self) -> bytes:
        """Of the machine code, its address and the kernels' entries, but not the target's name."""
        digest = hashlib.sha256(repr([each.entry for each in self.kernels.values()]).encode())
        for kind, flags, offset, address, size, _ in self._segments:
            if kind == PT_LOAD and flags & PF_X:
                digest.update(struct.pack("<Q", address) + self.image[offset : offset + size])
        return digest.digest()

    @cached_property
    def functions(self) -> dict[int, str]:
        """The disassembly of each kernel and each function, by its address."""
        _, *parts = re.split(r"\n\n([0-9a-f]{16}) <.*>:\n", disassemble(self.image))
        texts = (LINKER_PADDING.sub(r"\1", text) for text in parts[1::2])
        return {int(at, 16): text for at, text in zip(parts[::2], texts, strict=True)}

    def _table(self, layout: str, offset: int, size: int) -> list[tuple]:
        return list(struct.iter_unpack(layout, self.image[offset : offset + size]))

    def _read_metadata(self) -> dict:
        offset = next(offset for kind, _, offset, *_ in self._segments if kind == PT_NOTE)
        name_size, size = struct.unpack_from("<II", self.image, offset)
        start = offset + 12 + (name_size + 3) // 4 * 4
        return msgpack.unpackb(self.image[start : start + size])

    def _read_symbols(self) -> list[tuple[str, int]]:
        _, offset, size, link = next(s for s in self._sections if s[0] == SHT_DYNSYM)
        names = self._sections[link][1]
        return [
            (self.image[names + name : self.image.index(0, names + name)].decode(), address)
            for name, address in self._table("<I4xQ8x", offset, size)
        ]


def read_kernel(metadata: dict, memory: bytearray, descriptor: int) -> Kernel:
    lds, scratch, kernarg, entry, *settings = struct.unpack_from(
        "<III4xq24xIIH", memory, descriptor
    )
    return Kernel(metadata[".name"], metadata, descriptor + entry, lds, scratch, kernarg, *settings)


def size_of_image_at(address: int) -> int:
    """Of the ELF file at a host address. It ends with its section headers."""
    if ctypes.string_at(address, 4) != MAGIC:
        raise InvalidImage("the image is not an ELF file")
    sections_at, section_count = struct.unpack("<40xQ12xH2x", ctypes.string_at(address, 64))
    return sections_at + 64 * section_count
