"""How long a stream pauses when its worker gets SIGKILL, beside a cold start of the same engine."""

import contextlib
import io
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from tests.asking import ask
from tests.models import SMOL_135M
from tests.processes import engine_alone

KILLS = 10
TOKENS = 64


def longest_pause(engine):
    arrivals, worker = [], engine.worker

    def on_chunk(count):
        arrivals.append(time.monotonic())
        if count == TOKENS // 2:
            worker.kill()

    assert (
        ask(engine.api, 0, tokens=TOKENS, prompt="Once upon a time", on_chunk=on_chunk).completion_tokens
        == TOKENS
    )
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals))


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        began = time.monotonic()
        with engine_alone(Path(folder), SMOL_135M, "--max-model-len=2048") as engine:
            ask(engine.api, 0, tokens=1)
            cold = time.monotonic() - began
            pauses = [longest_pause(engine) for _ in range(KILLS)]
    print(f"{SMOL_135M}: a cold start to the first token takes {cold:.2f} s")
    print("pauses after SIGKILL:", *(f"{pause:.2f}" for pause in pauses))
    print(f"median {statistics.median(pauses):.2f} s, most {max(pauses):.2f} s")


if __name__ == "__main__":
    main()
