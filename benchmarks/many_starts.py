"""How soon `hotseat up` has a model ready: alone, as the first of many, and as the last with a request.

The models are tiny and random, each in a folder of its own, so the time is that of the processes' starts.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.models import write_tiny_model
from tests.processes import serving


def ready_times(folder, models, *, until, request=None):
    """The seconds from the command until each of `until` models is ready, and until `request` is answered."""
    began, times = time.monotonic(), []

    def ask():
        up.api.completions.create(model=request.name, prompt="a", max_tokens=1)
        return time.monotonic() - began

    # The server's log is printed as it ends.
    with (
        contextlib.redirect_stdout(io.StringIO()),
        serving(folder, "hotseat", "up", *models, "--device=cpu:1Gi") as up,
        ThreadPoolExecutor(1) as pool,
    ):
        up.wait_until(lambda: up.http("/health")[0] == 200)
        answered = pool.submit(ask) if request else None
        while len(times) < until:
            time.sleep(0.2)
            ready = sum(each["ready"] for each in json.loads(up.http("/status")[1])["models"])
            times += [time.monotonic() - began] * (ready - len(times))
        return times, answered and answered.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=24)
    count = parser.parse_args().models
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        models = [write_tiny_model(folder / f"m{index}", seed=index) for index in range(count)]
        # The first run fills the caches of files and of compiled kernels.
        for _ in range(2):
            (alone,), _ = ready_times(folder, models[:1], until=1)
        print(f"One model alone is ready after {alone:.1f} s", flush=True)
        times, _ = ready_times(folder, models, until=count)
        print(f"Of {count}, the first is ready after {times[0]:.1f} s, and the last after {times[-1]:.1f} s")
        _, answered = ready_times(folder, models, until=0, request=models[-1])
        print(f"A request for the last, sent as the server starts, is answered after {answered:.1f} s")


if __name__ == "__main__":
    main()
