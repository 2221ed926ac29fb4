"""Which tests the other code objects take, and pytest's --every-kernel.

CI passes that flag to the whole run, which shows that it can succeed.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ds4run.backends.instances import all_instances

ROOT = Path(__file__).parents[2]


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    environment = os.environ | {"PYTEST_ADDOPTS": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["-k", "gfx1201 or gfx1100 and not rocwmma"], ["PASSED", *["NOT NEEDED"] * 3]),
        (["-k", "gfx1100 and not rocwmma"], ["PASSED"] * 4),
        (["--targets=gfx1201,gfx1100"], ["PASSED"] * 4),
    ],
    ids=["after a full target", "by itself", "when it is named"],
)
def test_another_object_repeats_a_kernel_only_on_request(options, expected):
    """All four cases of this test execute the same kernel."""
    result = run_pytest("-v", "tests/kernels/test_dense.py::test_quantize", *options)
    assert result.returncode == pytest.ExitCode.OK
    assert re.findall(r"\[gfx1100-\d+\] (PASSED|NOT NEEDED)", result.stdout) == expected


def test_kernels_that_did_no_work_fail_a_run_whose_tests_pass():
    # In this test the cold list's kernel is launched, and finds nothing to do.
    chosen = "tests/kernels/test_experts.py::test_only_hot_experts"
    result = run_pytest("-q", chosen, "--targets=gfx1151", "--every-kernel")
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "\n1 passed" in result.stdout

    prefix = "  never executed on gfx1151: "
    missed = {line[len(prefix) :] for line in result.stdout.splitlines() if line.startswith(prefix)}
    ran = {each.symbol for each in all_instances(gpu=True, matrix_cores=True)} - missed
    assert "ds4run_expert_matmul_Q8_0_Runs16Row_2_128" in ran
    assert "ds4run_grouped_matvec_Q8_0_Q8Row_2" in missed
    assert not any("Q4_K" in name for name in ran)
