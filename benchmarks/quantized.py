"""SmolLM2-360M in bfloat16, fp8 and int4 on the CPU, each through a server with default settings.

compressed-tensors rounds the weights: to fp8 by channel, and to int4 in groups of 64.
"""

import argparse
import asyncio
import contextlib
import io
import json
import math
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.models.layout import layout
from hotseat_operator.bench.client import connected
from hotseat_shared.sizes import format_size
from tests.models import SMOL_360M
from tests.processes import serving
from tests.quantized import compress, scheme

PLAIN = "bfloat16"
# Neither quantizes activations, so the library's reader computes what a weight-only product does.
SCHEMES = {
    "fp8": scheme("FP8_DYNAMIC").model_copy(update={"input_activations": None}),
    "int4": scheme("W4A16", group_size=64),
}
TOKENS, ROUNDS, SCORED_TOKENS = 48, 3, 512


def checkpoints(folder):
    """Each model's folder. Those that an earlier run left in `folder` are used again."""
    plain = Path(snapshot_download(SMOL_360M, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    for name, each in SCHEMES.items():
        if not (folder / name).exists():
            compress(plain, folder / "partial", each).rename(folder / name)
    return {PLAIN: plain} | {name: folder / name for name in SCHEMES}


@contextlib.contextmanager
def servers(models, *flags):
    """An engine for each model. They start side by side."""
    with contextlib.ExitStack() as stack:
        started = {}
        for name, model in models.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            command = ("hotseat-engine", "serve", model, "--served-model-name=m", *flags)
            started[name] = stack.enter_context(serving(folder, *command))
        for server in started.values():
            server.wait_until(lambda server=server: server.http("/health")[0] == 200)
        yield started
        # Each prints its log as it ends, which is of use only after an error.
        with contextlib.redirect_stdout(io.StringIO()):
            stack.close()


async def rate(server, number, tokens=TOKENS):
    async with connected(server.url, api_key=None, timeout=120) as client:
        began, prompt = time.perf_counter(), f"{number}. Write a long story about a lighthouse keeper."
        answer = await client.stream("m", prompt, max_tokens=tokens, chat=True, ignore_eos=True)
        assert answer.output_tokens == tokens
        return tokens / (time.perf_counter() - began)


def speed(models):
    rates = {name: [] for name in models}
    with servers(models) as started:
        for server in started.values():
            asyncio.run(rate(server, "Warm-up", 4))
        # They take turns, so that a drift in the machine's speed meets them all.
        for number in range(1, 1 + ROUNDS):
            for name, server in started.items():
                rates[name].append(asyncio.run(rate(server, number)))
            last = ", ".join(f"{name} {own[-1]:.1f}" for name, own in rates.items())
            print(f"round {number}: {last}", flush=True)
    print(f"one stream of {TOKENS} tokens with its prompt; tokens a second as the median of {ROUNDS} rounds")
    for name, own in rates.items():
        median = statistics.median(own)
        times = median / statistics.median(rates[PLAIN])
        print(f"{name:>8} {median:5.1f} ({min(own):.1f} to {max(own):.1f}): {times:.2f} times {PLAIN}")


def swap(models):
    """The engine counts the bytes that it copies. The embedding and the norms are the same in every model."""
    weights = layout(inspect(str(models[PLAIN]), "main", "auto").spec).weights
    unquantized = sum(weight.size for weight, _ in weights if not weight.matrix)
    print(f"bytes that a wake copies, of which {format_size(unquantized)} are in no linear layer")
    moved = {}
    for name, model in models.items():
        with servers({name: model}, "--enable-sleep-mode") as started:
            server = started[name]
            assert server.http("/sleep", {"level": 1})[0] == 200
            before = server.metric("hotseat_copied_bytes_total", kind="weights")
            assert server.http("/wake_up", b"")[0] == 200
            assert (
                server.http("/v1/completions", {"model": "m", "prompt": "Hello", "max_tokens": 1})[0] == 200
            )
            moved[name] = int(server.metric("hotseat_copied_bytes_total", kind="weights") - before)
        whole, layers = moved[name] / moved[PLAIN], (moved[name] - unquantized) / (moved[PLAIN] - unquantized)
        print(
            f"{name:>8} {moved[name]:>11,}: {whole:.3f} of {PLAIN}'s, and {layers:.3f} in the linear layers"
        )


def perplexity(models):
    text = " ".join(topics[name] for name in ("execmodel", "objects"))
    tokens = AutoTokenizer.from_pretrained(models[PLAIN])(" ".join(text.split()))["input_ids"][:SCORED_TOKENS]
    print(f"perplexity over {len(tokens)} tokens of Python's reference manual")
    for name, model in models.items():
        with servers({name: model}) as started:
            asked = {"model": "m", "prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
            (choice,) = json.loads(started[name].http("/v1/completions", asked)[1])["choices"]
        # torch multiplies bfloat16 very slowly on most CPUs.
        with torch.no_grad():
            given = torch.tensor([tokens])
            reader = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            loss = reader(given, labels=given).loss.item()
        own = math.exp(-statistics.mean(choice["logprobs"]["token_logprobs"][1:]))
        print(f"{name:>8} {own:.3f}; transformers with compressed-tensors, in float32, {math.exp(loss):.3f}")


def main():
    parts = {part.__name__: part for part in (speed, swap, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="default: all")
    parser.add_argument("--folder", type=Path, help="keep the quantized checkpoints here")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as spare:
        models = checkpoints(given.folder or Path(spare))
        for name in given.only or parts:
            parts[name](models)


if __name__ == "__main__":
    main()
