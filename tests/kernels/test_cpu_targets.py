"""The CPU's kernels as they are on other CPUs: their results, and the code that LLVM makes of them."""

import json
import re
import subprocess
import sys

import pytest

from tests.processes import ROOT

pytestmark = pytest.mark.long


def as_on(cpu, *arguments):
    command = [sys.executable, "-m", "tests.kernels.other_cpus", cpu, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def inner_loops(assembly):
    """Yields each basic block that jumps back to its own label."""
    for label, block in re.findall(r"(?ms)^(\.LBB\w+):(.*?)(?=^\.LBB)", assembly):
        body, jump, _ = block.partition(f"{label}\n")
        if jump:
            yield body


@pytest.mark.parametrize("cpu", ["skylake-avx512", "neoverse-n1"])
def test_another_cpus_tiles_give_the_right_numbers(cpu):
    files = ["tests/kernels/test_cpu.py", "tests/kernels/test_cpu_quantized.py"]
    tests = "(exact_one and (bfloat16-True or int4 or NVFP4)) or attention_is_right or every_code"
    as_on(cpu, "-q", "-m", "not long", "-k", tests, *files)


@pytest.mark.parametrize(
    ("cpu", "product"),
    [
        *((cpu, r"vfmadd\w+ps\s.*%zmm") for cpu in ("skylake-avx512", "sapphirerapids")),
        ("znver4", r"(?:vfmadd\w+|vdpbf16)ps\s.*%zmm"),
        ("neoverse-n1", r"fmla\s+v\d+\.4s"),
    ],
)
def test_the_main_loops_use_whole_vectors_and_spill_none(cpu, product):
    for kernel, assembly in json.loads(as_on(cpu)).items():
        loops = [loop for loop in inner_loops(assembly) if len(re.findall(product, loop)) >= 8]
        assert loops, kernel
        # The loop that prepares int4's inputs compares them, and runs once for all rows of weights.
        for loop in (loop for loop in loops if not re.search("vmaxps|fcmgt", loop)):
            assert not re.search(r"(16|32|64)-byte (Folded )?Spill", loop), kernel
