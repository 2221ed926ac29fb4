"""The code objects that ROCr has loaded, from the list that it keeps for debuggers."""

import ctypes
import re
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_uint64, c_void_p
from functools import cache

from ..code_object import CodeObject
from ..interpreter import code_object_at

IN_MEMORY = re.compile(r"memory://\d+#offset=(0x[0-9a-f]+)&size=(\d+)")


class LinkMap(ctypes.Structure):
    pass


LinkMap._fields_ = (
    ("base", c_uint64),
    ("uri", c_char_p),
    ("dynamic_section", c_void_p),
    ("next", POINTER(LinkMap)),
)


class DebugList(ctypes.Structure):
    _fields_ = (("version", c_int), ("first", POINTER(LinkMap)))


@cache
def debug_list() -> DebugList:
    return DebugList.in_dll(ctypes.CDLL("libhsa-runtime64.so.1"), "_amdgpu_r_debug")


def entries() -> Iterator[tuple[int, str]]:
    entry = debug_list().first
    while entry:
        yield entry.contents.base, entry.contents.uri.decode()
        entry = entry.contents.next


def loaded_below(address: int) -> tuple[int, str] | None:
    """The base and the source of the only code object that can hold this address."""
    return max((entry for entry in entries() if entry[0] <= address), default=None)


def read_code(uri: str) -> CodeObject:
    address, size = IN_MEMORY.fullmatch(uri).groups()
    return code_object_at(int(address, 16), int(size))
