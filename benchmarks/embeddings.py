"""Texts a second with all-MiniLM-L6-v2: `hotseat up` over HTTP, and sentence-transformers in its own process.

Both have default settings and get the same texts, of 3 to 180 words. sentence-transformers gets a round's
texts in one call, so that it sorts them by length and pads little. Hotseat gets them from the `openai`
client, whose work counts. The two take turns, and each round's vectors must agree.
"""

import argparse
import contextlib
import functools
import multiprocessing
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.servers import hotseat_with
from tests.processes import ROOT

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PEER = "sentence-transformers"
# How many texts a request has, and how many requests are open at once.
LOADS = {"one request": (2048, 1), "requests of 32, 4 at once": (32, 4), "requests of 32, in turn": (32, 1)}


def texts_of(seed, count):
    """Runs of the manual's words. Half have fewer than 30, and one in ten has more than 100."""
    words = re.findall(r"\b[a-z]+\b", (ROOT / "docs/internals/architecture.md").read_text())
    draw = random.Random(seed)
    lengths = (min(max(round(draw.lognormvariate(3.4, 1.0)), 3), 180) for _ in range(count))
    return [" ".join(words[(at := draw.randrange(len(words) - size)) : at + size]) for size in lengths]


@functools.cache
def _library():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL, device="cpu")


def through_library(texts):
    model, began = _library(), time.perf_counter()
    return model.encode(texts), time.perf_counter() - began


def through_http(client, texts, size, at_once):
    def embed(first):
        answer = client.embeddings.create(model="embed", input=texts[first : first + size])
        return [each.embedding for each in answer.data]

    began = time.perf_counter()
    with ThreadPoolExecutor(at_once) as clients:
        vectors = [vector for part in clients.map(embed, range(0, len(texts), size)) for vector in part]
    return vectors, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=1024, help="in a round")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()

    rates = {name: [] for name in (PEER, *LOADS)}
    with contextlib.ExitStack() as stack:
        peer = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        up = stack.enter_context(hotseat_with(folder, {"embed": {"model": MODEL}}, "cpu:1Gi"))
        client = stack.enter_context(up.api)
        # The first round warms both up, and is not counted.
        for seed in range(given.rounds + 1):
            texts = texts_of(seed, given.texts if seed else 64)
            expected, seconds = peer.submit(through_library, texts).result()
            rates[PEER].append(len(texts) / seconds)
            for load, shape in LOADS.items():
                vectors, seconds = through_http(client, texts, *shape)
                np.testing.assert_allclose(vectors, expected, atol=1e-5)
                rates[load].append(len(texts) / seconds)

    print(f"texts a second as the median (lowest to highest) of {given.rounds} rounds of {given.texts} texts")
    for load, (_, *own) in rates.items():
        line = f"{load:<26} {statistics.median(own):5.0f} ({min(own):.0f} to {max(own):.0f})"
        ratio = statistics.median(ours / theirs for ours, theirs in zip(own, rates[PEER][1:], strict=True))
        print(line if load == PEER else f"{line}, {ratio:.2f} times the library in the same round")


if __name__ == "__main__":
    main()
