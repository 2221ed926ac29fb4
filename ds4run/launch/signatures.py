"""Packs a kernel's arguments by name, from its declaration in kernels/signatures/."""

import re
import struct
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ds4run.backends.base import Grid
from ds4run.backends.compile.sources import arguments_type, kernel_folder
from ds4run.backends.instances import Instance
from ds4run.launch.memory import Array

Field = Array | int | float | None
Argument = Field | tuple[float, ...] | Mapping[str, Any]
"""A mapping fills a field that is another kernel's arguments. None leaves those zero.

A tuple fills the start of an array, and leaves the rest zero.
"""

_FIELD = re.compile(r"(\w+)(\*?) (\w+)(?:\[(\w+)\])?;(.*)")

PLACE = np.dtype(
    [("state", "i8"), ("pages", "i4"), ("position", "i4"), ("before", "i4"), ("left", "i4")]
)

_SCALARS = {"int": "i", "i64": "q", "float": "f"}
_ELEMENTS: dict[str, DTypeLike] = {
    "float": "f4",
    "int": "i4",
    "u8": "u1",
    "u32": "u4",
    "u64": "u8",
    "Half": "f2",
}
_ELEMENTS |= {"i64": "i8", "Place": PLACE, "FetchList": "i4"}


@cache
def _header() -> str:
    return "".join(path.read_text() for path in kernel_folder().glob("signatures/*.h"))


@cache
def constant(name: str) -> int:
    """An integer that the headers define."""
    (value,) = re.findall(rf"constexpr int {name} = (-?\d+);", _header())
    return int(value)


def _template_of(struct_name: str) -> str:
    return "_".join(re.findall("[A-Z][a-z]*", struct_name.removesuffix("Args"))).lower()


class Signature:
    def __init__(self, template: str) -> None:
        name = arguments_type(template)
        name = next(iter(re.findall(rf"using {name} = (\w+);", _header())), name)
        (body,) = re.findall(rf"struct {name} {{\n(.*?)\n}};", _header(), re.DOTALL)
        self._template = template
        self._pointers: dict[str, tuple[np.dtype[np.generic] | None, bool]] = {}
        self._nested: dict[str, Signature] = {}
        self._arrays: dict[str, tuple[str, int]] = {}  # their elements' code, and length
        self._names: list[str] = []
        layout = ""
        for line in body.splitlines():
            ((kind, star, field, length, remark),) = _FIELD.findall(line)
            self._names.append(field)
            if length:
                self._arrays[field] = _SCALARS[kind], constant(length)
                layout += f"{struct.calcsize(_SCALARS[kind]) * constant(length)}s"
            elif star:
                layout += "P"
                element = None if kind == "void" else np.dtype(_ELEMENTS[kind])
                self._pointers[field] = element, "optional" in remark
            elif kind in _SCALARS:
                layout += _SCALARS[kind]
            else:
                self._nested[field] = signature(_template_of(kind))
                layout += f"0P{self._nested[field].size}s"
        self._layout = struct.Struct(layout + "0P")  # padded as C pads a struct with pointers
        self.size: int = self._layout.size
        converted = {*self._pointers, *self._nested, *self._arrays}
        self._converted = [each for each in enumerate(self._names) if each[1] in converted]
        self._name_set = set(self._names)

    def pack(self, arguments: Mapping[str, Argument]) -> bytes:
        if arguments.keys() != self._name_set:
            wrong = ", ".join(sorted(arguments.keys() ^ self._name_set))
            raise TypeError(f"{self._template}: missing or unknown arguments: {wrong}")
        values: list[Argument | bytes] = [arguments[name] for name in self._names]
        for index, name in self._converted:
            values[index] = self._convert(name, arguments[name])
        return self._layout.pack(*values)

    def _convert(self, name: str, value: Argument) -> int | bytes:
        if name in self._nested:
            if value is not None and not isinstance(value, Mapping):
                raise TypeError(f"{self._template}: {name} must be a mapping or None, not {value}")
            return b"" if value is None else self._nested[name].pack(value)  # padded with zeros
        if name in self._arrays:
            code, most = self._arrays[name]
            if not isinstance(value, tuple) or len(value) > most:
                raise TypeError(f"{self._template}: {name} must be a short tuple, not {value}")
            return struct.pack(f"{len(value)}{code}", *value)  # padded with zeros
        element, optional = self._pointers[name]
        if value is None and optional:
            return 0
        if not isinstance(value, Array) or (element is not None and value.dtype != element):
            raise TypeError(f"{self._template}: {name} must be an array of {element}, not {value}")
        return value.address


signature = cache(Signature)


class Launch(NamedTuple):
    """One that has yet to be queued, and that another may take in."""

    kernel: Instance
    grid: Grid
    arguments: Mapping[str, Argument]

    def packed(self) -> tuple[Instance, Grid, bytes]:
        return self.kernel, self.grid, signature(self.kernel.template).pack(self.arguments)
