"""The long chaos run."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.storm import Plan, run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    plan = Plan(requests=100_000, faults=1000, clients=24, at_once=3, batch_seconds=1200)
    for name, default in vars(plan).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        outcome = run(Path(folder), Plan(**vars(parser.parse_args())))
    print(f"{outcome.requests} requests in {time.monotonic() - began:.0f} s, over {outcome.turns} turns")
    print(f"{outcome.batch_lines} lines of batches; requests by API: {dict(outcome.apis)}")
    print(f"{outcome.faults.total()} faults: {dict(outcome.faults)}")
    print(f"{outcome.steps_ahead} steps ran ahead")
    print(outcome.so_far(), *outcome.lost[:10], *outcome.wrong[:10], sep="\n")
    for name, sizes in outcome.memory.items():
        first, *_, last = outcome.open_files[name]
        print(f"{name}:", *(f"{size / 2**20:.1f}" for size in sizes), f"MiB, {first} to {last} open files")
    print(
        "passed" if outcome.passed else "FAILED", "(something was left behind)" if outcome.left_behind else ""
    )
    sys.exit(not outcome.passed)


if __name__ == "__main__":
    main()
