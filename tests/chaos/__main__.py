"""The long chaos run."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.storm import run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("requests", 2000), ("faults", 54), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        outcome = run(Path(folder), **vars(parser.parse_args()))
    print(f"{outcome.requests} requests in {time.monotonic() - began:.0f} s, over {outcome.turns} turns")
    print(f"{outcome.batch_lines} lines of batches; requests by API: {dict(outcome.apis)}")
    print(f"{outcome.faults.total()} faults: {dict(outcome.faults)}")
    print(
        f"{len(outcome.lost)} lost, {len(outcome.wrong)} wrong",
        *outcome.lost[:10],
        *outcome.wrong[:10],
        sep="\n",
    )
    for name, (before, after) in outcome.memory.items():
        files = " to ".join(map(str, outcome.open_files[name]))
        print(f"{name}: {before / 2**20:.1f} to {after / 2**20:.1f} MiB, {files} open files")
    print(
        "passed" if outcome.passed else "FAILED", "(something was left behind)" if outcome.left_behind else ""
    )
    sys.exit(not outcome.passed)


if __name__ == "__main__":
    main()
