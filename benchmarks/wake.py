"""A wake of SmolLM2-135M on the CPU, beside a plain copy of the bytes that it moves."""

import argparse
import tempfile

from hotseat_engine.config.options import Options, add_flags
from hotseat_engine.front.prepare import prepare
from hotseat_engine.selftest.swap import time_swap
from hotseat_engine.worker.runner import Runner
from hotseat_shared.sizes import format_size, parse_size
from tests.models import SMOL_135M

REPEATS = 41
DEVICE = "400Mi"


def main():
    flags = argparse.ArgumentParser()
    add_flags(flags)
    print(f"{SMOL_135M}, medians of {REPEATS}")
    for level in (1, 2):
        given = [SMOL_135M, "--max-model-len=1024", f"--device=cpu:{DEVICE}", f"--sleep-level={level}"]
        with tempfile.TemporaryFile() as image:
            arguments = vars(flags.parse_args(given))
            del arguments["named_model"]
            setup = prepare(Options(**arguments), [image.fileno()], lambda _: None).setup
            runner = Runner(setup)
            # What it keeps while a second copy of the model is awake, and then nothing.
            for kept in (setup.footprint.arena(parse_size(DEVICE) - setup.footprint.serving), 0):
                times = time_swap(runner, kept, REPEATS, on_gpu=False)
                print(
                    f"level {level}, {format_size(times.moved):>7}: sleep {times.sleep * 1e3:.1f} ms, "
                    f"wake {times.wake * 1e3:.1f} ms, plain copy {times.plain * 1e3:.1f} ms: "
                    f"{times.wake / times.plain:.2f} times"
                )
            runner.close()


if __name__ == "__main__":
    main()
