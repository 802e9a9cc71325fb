"""Makes a Python that has only torch, Triton, transformers and what they need, as links to this one's.

python -m tests.gpu_kit.bare_python FOLDER
"""

import sys
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from gpu_kit.install import FROM_THE_MACHINE


def with_dependencies(names):
    found, seen, due = {}, set(), [(name, "") for name in names]
    while due:
        name, extra = wanted = due.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        distribution = metadata.distribution(name)
        found[distribution.name] = distribution
        for needed in map(Requirement, distribution.requires or []):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                due += [(needed.name, each) for each in ("", *needed.extras)]
    return found.values()


def make(folder):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    tops = {
        file.parts[0]: distribution.locate_file(file.parts[0])
        for distribution in with_dependencies(FROM_THE_MACHINE)
        for file in distribution.files
        if file.parts[0] not in ("..", "__pycache__")
    }
    for name, target in tops.items():
        (packages / name).symlink_to(target)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
