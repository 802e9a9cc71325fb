"""Counts the machine instructions of a compiled Triton kernel."""

import math
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?);", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*\b0x([0-9a-f]+)")
_INSTRUCTION_BYTES = 16


class Instructions(NamedTuple):
    """Those that one thread has in its code, not those that it runs."""

    whole: int
    longest_loop: int


def instructions_of(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name]
        return instructions_in(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def instructions_in(listing):
    """A loop runs from the target of a backward branch to that branch.

    Rare paths also branch back. They lie behind the last exit that has no condition, if there is one.
    """
    code = [(int(at, 16), text) for at, text in _INSTRUCTION.findall(listing) if not text.startswith("NOP")]
    end = max([at for at, text in code if text.startswith("EXIT")], default=math.inf)
    jumps = [at - int(branch[1], 16) for at, text in code if at < end and (branch := _BRANCH.search(text))]
    return Instructions(
        len(code), max([back // _INSTRUCTION_BYTES + 1 for back in jumps if back > 0], default=0)
    )
