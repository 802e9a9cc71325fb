"""What LoRA adapters cost over HTTP, on the CPU with default settings: in throughput, and in a first token.

The adapters are random, and target every linear layer. One engine serves the rounds of the base model and
those of the adapters in turn. With `--plain`, an engine without adapters takes turns with it too.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hotseat_operator.bench.client import connected
from tests.engine.adapted import save_adapter
from tests.models import SMOL_135M
from tests.processes import engine_alone

STREAMS, TOKENS, MIXED = 16, 64, 8
# More than there are slots, so that each one has lost its slot by the time that it is asked for again.
NAMES = [f"adapter-{index}" for index in range(12)]
_prompts = (f"{number}. Write a long story about a lighthouse keeper." for number in itertools.count(1000))


async def rate(server, models, tokens=TOKENS):
    """The tokens a second of one round, whose streams go to the models in turn."""
    async with connected(server.url, api_key=None, timeout=120) as client:
        began, settings = time.perf_counter(), {"max_tokens": tokens, "chat": True, "ignore_eos": True}
        turns = itertools.islice(itertools.cycle(models), STREAMS)
        answers = await asyncio.gather(*(client.stream(model, next(_prompts), **settings) for model in turns))
        return sum(answer.output_tokens for answer in answers) / (time.perf_counter() - began)


def first_token(server, model):
    """The seconds for a request of one token, and whether its adapter had to be copied into a slot."""
    before = server.metric("hotseat_copied_bytes_total", kind="adapters")
    began = time.perf_counter()
    status, _ = server.http("/v1/completions", {"model": model, "prompt": next(_prompts), "max_tokens": 1})
    seconds = time.perf_counter() - began
    assert status == 200
    return seconds, server.metric("hotseat_copied_bytes_total", kind="adapters") > before


def summary(values, factor=1):
    low, middle, high = (factor * each(values) for each in (min, statistics.median, max))
    return f"{middle:.1f} ({low:.1f} to {high:.1f})"


def compare_first_tokens(server):
    # A worker's first step with an adapter is slower than any later one.
    first_token(server, NAMES[-1])
    firsts = [first_token(server, name) for name in NAMES * 2 for _ in range(2)]
    resident, copied = ([seconds for seconds, kind in firsts if kind == each] for each in (False, True))
    for name, times in (("is in a slot", resident), ("is in host memory only", copied)):
        print(f"first token of an adapter that {name}: {summary(times, 1000)} ms, {len(times)} requests")
    added = statistics.median(copied) - statistics.median(resident)
    print(f"the copy adds {added * 1000:.1f} ms", flush=True)


def compare_rates(loads, rounds):
    for load in loads.values():
        asyncio.run(rate(*load, tokens=2))
    rates = [[asyncio.run(rate(*load)) for load in loads.values()] for _ in range(rounds)]
    for name, own in zip(loads, zip(*rates, strict=True), strict=True):
        print(f"{STREAMS} streams, {name}: {summary(own)} tokens a second")
    shares = [adapted / base for base, adapted, *_ in rates]
    print(f"the adapters have {summary(shares, 100)}% of the base model's rate", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_135M)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plain", action="store_true", help="also time an engine that has no adapters")
    given = parser.parse_args()

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        base = AutoModelForCausalLM.from_pretrained(given.model)
        save_adapter(base, folder / NAMES[0], r=given.rank, lora_alpha=1)
        for name in NAMES[1:]:
            file = shutil.copytree(folder / NAMES[0], folder / name) / "adapter_model.safetensors"
            save_file({key: x.roll(NAMES.index(name)) for key, x in load_file(file).items()}, file)
        modules = [f"{name}={folder / name}" for name in NAMES]
        server = stack.enter_context(
            engine_alone(folder, given.model, "--device=cpu:2Gi", "--lora-modules", *modules)
        )
        loads = {"the base model": (server, ["m"]), f"{MIXED} adapters": (server, NAMES[:MIXED])}
        if given.plain:
            plain = engine_alone(Path(tempfile.mkdtemp(dir=folder)), given.model, "--device=cpu:2Gi")
            loads["an engine without adapters"] = stack.enter_context(plain), ["m"]
        print(f"{given.model}, rank {given.rank}; each figure is the median (lowest to highest)", flush=True)
        compare_first_tokens(server)
        compare_rates(loads, given.rounds)
        # An engine's log is printed as it ends, which is of use only after an error.
        with contextlib.redirect_stdout(io.StringIO()):
            stack.close()


if __name__ == "__main__":
    main()
