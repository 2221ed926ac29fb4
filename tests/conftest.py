"""Makes the back end a parameter: a test that takes `target`, `device` or `rig` runs on each."""

import gc
import os
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest

from ds4run.backends import cpu, host
from ds4run.backends.choice import open_backend
from ds4run.backends.targets import GPU_TARGETS
from tests.support import targets
from tests.support.coverage import EveryKernel, OneLaunchEach
from tests.support.rig import Rig

KERNEL_SUITE = Path(__file__).with_name("kernels")
SELF_TESTS = Path(__file__).with_name("rdna")  # the interpreter's tests name their own targets

WORKER_BYTES = 1 << 30
# Four files of tests each load Granite in float32, and may do so at the same time.
ORACLES, ORACLE_BYTES = 4, 6 << 30


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        type=lambda text: text.split(","),
        help="back ends to test, by commas: CPU instruction sets, cuda, rocm, or AMD targets to "
        f"interpret (default: {','.join(targets.DEFAULT_TARGETS)}; tests/kernels also checks each "
        f"kernel once on {','.join(targets.SAMPLED_TARGETS)})",
    )
    parser.addoption(
        "--every-kernel",
        action="store_true",
        help="fail unless every kernel was executed on each of "
        f"{','.join(targets.CHECKED_GPU_TARGETS)}; with --targets, on the AMD targets named",
    )
    parser.addoption("--thorough", action="store_true", help="also run the slowest tests")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """A worker for each core, as far as memory allows."""
    memory = host.available_memory()
    counts = range(1, len(os.sched_getaffinity(0)) + 1)
    fitting = (n for n in counts if n * WORKER_BYTES + min(n, ORACLES) * ORACLE_BYTES <= memory)
    return max(fitting, default=1)


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # the oracles' own thread pools would only spin
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if not config.getoption("targets") and not config.getoption("thorough"):
        config.pluginmanager.register(OneLaunchEach(KERNEL_SUITE, targets.SAMPLED_TARGETS))
    if config.getoption("every_kernel"):
        chosen = config.getoption("targets") or targets.CHECKED_GPU_TARGETS
        checked = [target for target in chosen if target in GPU_TARGETS]
        if not checked:
            raise pytest.UsageError("--every-kernel needs an AMD target in --targets")
        config.pluginmanager.register(EveryKernel(checked, targets.prepare))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests and the oracles' modules are millions of objects, which live to the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("thorough") and not config.getoption("thorough"):
            item.add_marker(pytest.mark.skip(reason="needs --thorough"))


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames and SELF_TESTS not in metafunc.definition.path.parents:
        default = targets.DEFAULT_TARGETS
        if KERNEL_SUITE in metafunc.definition.path.parents:
            default = targets.KERNEL_SUITE_TARGETS
        elif metafunc.definition.get_closest_marker("once_per_back_end"):
            default = (cpu.usable_instruction_sets()[0], "cuda", "gfx1151")
        metafunc.parametrize("target", metafunc.config.getoption("targets") or default)


@pytest.fixture(scope="session", autouse=True)
def current_cpu_library():
    """In a checkout, rebuilds the library that plain `device="cpu"` loads, if it is out of date."""
    targets.prepare_cpu()


@pytest.fixture(autouse=True)
def own_hot_sets(tmp_path_factory, monkeypatch):
    """So that no test starts with the experts that an earlier one left."""
    folder = cache(lambda: tmp_path_factory.mktemp("hot"))
    monkeypatch.setattr("ds4run.experts.hot_set.folder", folder)


@pytest.fixture
def device(target):
    """The name to pass as `device`."""
    with targets.available(target) as name:
        yield name


@pytest.fixture
def rig(device):
    with closing(open_backend(device)) as backend:
        yield Rig(backend)
