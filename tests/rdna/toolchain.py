"""The compiler and disassembler, with their results cached on disk."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from ds4run.files import locked

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds4run-rdna"
DISASSEMBLER = "llvm-objdump-22"
HIP_FLAGS = [
    *("-x", "hip", "--offload-device-only", "--no-gpu-bundle-output"),
    *("-nogpuinc", "-nogpulib", "-O3", "-std=c++17"),
]


def run(*command) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    return result.stdout


def zig(*arguments) -> str:
    return run(sys.executable, "-m", "ziglang", *arguments)


def cached(name: str, inputs: list[str | bytes], make: Callable[[Path], object]) -> Path:
    """The file that `make` writes to the path it is given, made once for each set of inputs."""
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(hashlib.sha256(item.encode() if isinstance(item, str) else item).digest())
    path = CACHE / digest.hexdigest()[:24] / name
    with locked(path.with_name("lock")):  # two workers often want the same file at once
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                make(Path(folder) / name)
                (Path(folder) / name).replace(path)
    return path


def disassemble(image: bytes) -> str:
    def make(listing: Path) -> None:
        if not shutil.which(DISASSEMBLER):
            raise RuntimeError(f"{DISASSEMBLER} is not on the PATH. Install llvm-22.")
        code_object = listing.with_suffix(".hsaco")
        code_object.write_bytes(image)
        listing.write_text(run(DISASSEMBLER, "--disassemble", "--disassemble-zeroes", code_object))

    return cached("listing.txt", [DISASSEMBLER, image], make).read_text()


def assemble(source: str, target: str) -> bytes:
    """A code object from AMDGPU assembly."""

    def make(output: Path) -> None:
        text, unlinked = output.with_suffix(".s"), output.with_suffix(".o")
        text.write_text(source)
        zig("clang", "-target", "amdgcn-amd-amdhsa", f"-mcpu={target}", "-c", text, "-o", unlinked)
        zig("ld.lld", "-shared", "--no-undefined", unlinked, "-o", output)

    return cached("assembled.hsaco", [source, target], make).read_bytes()


def compile_hip(source: str, target: str) -> bytes:
    """A code object from HIP source that includes no header."""

    def make(output: Path) -> None:
        text = output.with_suffix(".hip")
        text.write_text(source)
        zig("clang", *HIP_FLAGS, f"--offload-arch={target}", "-S", text, "-o", output)

    return assemble(cached("compiled.s", [source, target, *HIP_FLAGS], make).read_text(), target)


def compile_library(name: str, sources: dict[str, str], flags: list[str]) -> Path:
    """A shared library for this processor, from C or C++ files given by name and text."""

    def make(output: Path) -> None:
        for file_name, text in sources.items():
            output.with_name(file_name).write_text(text)
        units = [output.with_name(file) for file in sources if not file.endswith(".h")]
        zig("cc", "-shared", "-fPIC", "-O2", "-g0", "-mcpu=native", *flags, *units, "-o", output)

    return cached(name, [processor_features(), *flags, *sources, *sources.values()], make)


def processor_features() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next(line for line in lines if line.startswith(("flags", "Features")))
