"""Checks that an installed ds4run, with its `cuda` extra, is whole and needs no checkout.

With DS4RUN_GPU_TARGETS=all, it must hold every GPU target, as the wheel to publish does.
"""

import os
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import ds4run
from ds4run.backends import targets
from ds4run.backends.compile import nvrtc, sources

ELF = b"\x7fELF"


def check_contents() -> None:
    for path in (Path(ds4run.__file__), sources.kernel_folder()):
        assert path.is_relative_to(Path(sys.prefix).resolve()), f"{path} is not the installed one"
    tests = [path for path in files("ds4run") if "tests" in path.parts or path.match("test_*")]
    assert not tests, f"the wheel holds tests: {tests}"

    everything = os.environ.get("DS4RUN_GPU_TARGETS") == "all"
    names = targets.GPU_TARGETS if everything else targets.usual_gpu_targets()
    compiled = [targets.code_object_path(name) for name in names]
    for name, path in zip(names, compiled, strict=True):
        assert targets.find_code_object(name) == path, f"{path} is missing or out of date"
    compiled += [targets.library_path(each.name) for each in targets.instruction_sets()]
    for path in compiled:
        assert path.read_bytes().startswith(ELF), f"{path} is not machine code"


def check_page() -> None:
    def names(package: Path) -> set[str]:
        return {path.name for path in (package / "server" / "static").iterdir()}

    installed, checkout = Path(ds4run.__file__).parent, Path(__file__).parents[1] / "ds4run"
    assert names(installed) == names(checkout), f"the page's files are {names(installed)}"


def check_nvrtc() -> None:
    assert nvrtc.cubin("matvec-Q8_0", 90).startswith(ELF)


def check_answer() -> None:
    """The default model is converted at first use, and is then found with no network."""
    program = Path(sys.executable).with_name("ds4run")
    question = "What is the capital of France?"
    reply = run([program, "generate", "--temp", "0", "-n", "12", "-p", question])
    assert "Paris" in reply.stdout
    assert "Converting" in reply.stderr
    assert "granitemoe" in run([program, "inspect"], HF_HUB_OFFLINE="1").stdout


def run(command: list[str | Path], **environment: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    print(done.stderr + done.stdout, end="")
    assert done.returncode == 0 and "Traceback" not in done.stderr
    return done


if __name__ == "__main__":
    check_contents()
    check_page()
    check_nvrtc()
    check_answer()
