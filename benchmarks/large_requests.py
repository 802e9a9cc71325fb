"""What large and refused requests cost their neighbours: a stream's longest gap, and a small request's time.

Six of a kind are sent at once, from another process, while one stream runs and small requests follow each
other. The model is tiny, but has SmolLM2's tokenizer and a long context, which decide what a text costs.
Arguments choose the kinds whose names contain them.
"""

import asyncio
import contextlib
import http.client
import io
import itertools
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import aiohttp
import numpy as np
import yaml
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from tests.models import SMOL_135M, write_tiny_model
from tests.operator.resources import manifest
from tests.processes import serving

AT_ONCE, CONTEXT, VOCABULARY = 6, 32768, 49152
CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
WORDS = "The quick brown fox, 42 years old, jumps over a café. "
HI = {"role": "user", "content": "hi"}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}


def text(characters):
    return WORDS * (characters // len(WORDS))


# Each kind's route, and a function that makes its body.
KINDS = {
    "Nothing": (None, dict),
    "1,000 prompts with no room for the answer": (
        COMPLETION,
        lambda: {"prompt": [text(28_000)] * 1000, "max_tokens": CONTEXT - 100},
    ),
    "A prompt of 2 MB": (COMPLETION, lambda: {"prompt": text(2_000_000)}),
    "A message of 30 MB": (CHAT, lambda: {"messages": [HI | {"content": text(28_000_000)}]}),
    "32,768 messages, 30 MB": (CHAT, lambda: {"messages": [HI | {"content": text(850)}] * 2**15}),
    "20,000 earlier calls": (
        CHAT,
        lambda: {"messages": [{"role": "assistant", "tool_calls": [CALL]}] * 20_000},
    ),
    "70,000 text parts": (
        CHAT,
        lambda: {"messages": [HI | {"content": [{"type": "text", "text": "a"}] * 70_000}]},
    ),
    "2 million token ids": (COMPLETION, lambda: {"prompt": [12345] * 2_000_000}),
    "10 million token ids": (COMPLETION, lambda: {"prompt": [1] * 10_000_000}),
    "500,000 lists in an unknown field": (COMPLETION, lambda: {"prompt": "a", "user": [[]] * 500_000}),
    "250,000 unknown fields": (COMPLETION, lambda: dict.fromkeys(map(str, range(250_000)), 1)),
    "Tokenizing 1 MB": ("/tokenize", lambda: {"prompt": text(1_000_000)}),
    "Detokenizing 500,000 tokens": ("/detokenize", lambda: {"tokens": [12345] * 500_000}),
}


def send(url, kind):
    """Returns the statuses, and the seconds until the last one came."""
    path, make = KINDS[kind]
    if path is None:
        time.sleep(3)
        return {}, 0
    body = json.dumps(make()).encode()

    def post(_):
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=600)
        connection.request("POST", path, body)
        answer = connection.getresponse()
        answer.read()
        connection.close()
        return answer.status

    began = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return Counter(pool.map(post, range(AT_ONCE))), time.monotonic() - began


async def beside(url, kind, sender):
    gaps, small, streaming = [0.0], [0.0], asyncio.Event()

    async def stream():
        body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 0}
        while True:
            async with client.post(COMPLETION, json=body) as answer:
                last = None
                async for _ in answer.content.iter_any():
                    now = time.monotonic()
                    gaps.append(now - (last or now))
                    last = now
                    streaming.set()

    async def ask():
        while True:
            began = time.monotonic()
            async with client.post(COMPLETION, json={"prompt": "a", "max_tokens": 2}) as answer:
                await answer.read()
            small.append(time.monotonic() - began)
            await asyncio.sleep(0.1)

    async with aiohttp.ClientSession(url, raise_for_status=True) as client, asyncio.TaskGroup() as tasks:
        neighbours = [tasks.create_task(stream())]
        await streaming.wait()
        neighbours.append(tasks.create_task(ask()))
        statuses, seconds = await asyncio.wrap_future(sender.submit(send, url, kind))
        for neighbour in neighbours:
            neighbour.cancel()
    return " ".join(map(str, sorted(statuses))) or "-", seconds, max(gaps), max(small)


def write_model(folder):
    write_tiny_model(folder, vocab_size=VOCABULARY, max_position_embeddings=CONTEXT)
    tensors = load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.resize(tensors[name], (VOCABULARY, tensors[name].shape[1]))
    save_file(tensors, folder / "model.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(SMOL_135M, name), folder / name)
    return folder


def main():
    kinds = [kind for kind in KINDS if any(word in kind for word in sys.argv[1:] or [""])]
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1) as sender,
        contextlib.ExitStack() as stack,
    ):
        folder = Path(scratch)
        (folder / "m.yaml").write_text(yaml.safe_dump(manifest(model=str(write_model(folder / "model")))))
        arguments = ["up", "-f", folder / "m.yaml", "--device=cpu:1Gi"]
        up = stack.enter_context(serving(folder, "hotseat", *arguments, OMP_NUM_THREADS="1"))
        up.wait_until(lambda: "Ready: m" in up.log.read_text())
        (replica,) = json.loads(up.http("/status")[1])["models"][0]["replicas"]
        doors = {"engine": replica["url"], "gateway": up.url}
        print(f"| {AT_ONCE} at once | To the | Status | Answered in, s | Longest gap, s | Small one, s |")
        print("| --- | --- | --- | --- | --- | --- |")
        for kind, door in itertools.product(kinds, doors):
            status, *figures = asyncio.run(beside(doors[door], kind, sender))
            print(f"| {kind} | {door} | {status} |", *(f"{each:.2f} |" for each in figures), flush=True)
        # It prints its log as it ends, which is of use only after an error.
        with contextlib.redirect_stdout(io.StringIO()):
            stack.close()
    print("The target is a gap under 0.25 s.")


if __name__ == "__main__":
    main()
