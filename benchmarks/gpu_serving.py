"""Two random 8B models under `hotseat up` on a GPU: the switch, throughput, and a killed worker."""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import pynvml
import yaml
from msgspec.structs import replace

from hotseat_engine.selftest.random_model import write_weights
from hotseat_engine.selftest.report import ON_GPU
from hotseat_operator.health.devices import MARGIN_BYTES
from tests.asking import ask
from tests.models import write_tiny_model
from tests.operator.resources import manifest
from tests.processes import run, serving, wait_for

# What the awake model leaves to the other: enough for a context, and little for weights.
LEFT = 1600 * 2**20


def write_model(folder, spec):
    """Its prompts are a token for each byte, and every token has a text."""
    layer = spec.layers[0]
    write_tiny_model(
        folder,
        dtype=spec.dtype,
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=layer.mlp.inner,
        num_hidden_layers=len(spec.layers),
        num_attention_heads=layer.mixer.heads,
        num_key_value_heads=layer.mixer.kv_heads,
        max_position_embeddings=8192,
    )
    write_weights(spec, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"<end>": 256} | {f"w{n}": n for n in range(257, spec.vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def bench(up, *flags):
    done = run("hotseat", "bench", *flags, "--url", up.url, "-o", "json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def milliseconds(spread):
    return f"p50 {spread['p50'] * 1e3:.1f} ms, p99 {spread['p99'] * 1e3:.1f} ms"


def measure(up):
    def models():
        return json.loads(up.http("/status")[1])["models"]

    began = time.monotonic()
    wait_for(lambda: [model["ready"] for model in models()] == [True, True], seconds=600)
    print(f"both ready after {time.monotonic() - began:.0f} s")
    swap = bench(up, "swap")
    print(f"switch: {milliseconds(swap['switchSeconds'])}; with none: {milliseconds(swap['warmSeconds'])}")
    print("grants:", *(model["replicas"][0]["grantBytes"] for model in models()))
    for streams in (1, 16, 128):
        load = ["-c", streams, "-n", 2 * streams, "--words", 20, "--max-tokens", 256, "--ignore-eos"]
        served = bench(up, "serve", *load)
        print(
            f"{streams} streams, prompts of {served['promptTokens'] // served['completed']}:",
            f"{served['outputTokensPerSecond']:.0f} tokens/s, a token {milliseconds(served['tpotSeconds'])}",
        )

    times = []

    def kill_once(count):
        times.append(time.monotonic())
        if count == 20:
            max(up.workers, key=lambda worker: worker.cpu_times().user).kill()

    answer = ask(up.api, 0, model="a", tokens=200, on_chunk=kill_once)
    pause = max(after - before for before, after in itertools.pairwise(times))
    print(f"a killed worker: a pause of {pause:.1f} s, and {answer.completion_tokens} of 200 tokens")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=len(ON_GPU.model.layers), help="fewer, on a small GPU")
    spec = replace(ON_GPU.model, layers=ON_GPU.model.layers[:1] * parser.parse_args().layers)
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    memory = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2)
    print(pynvml.nvmlDeviceGetName(gpu))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Or the two would stay on the GPU together.
        sharing = {"minMemory": f"{(memory.total - memory.reserved - MARGIN_BYTES - LEFT) // 2**20}Mi"}
        fields = {"model": str(write_model(folder / "model", spec)), "gpu": sharing}
        (folder / "models.yaml").write_text(yaml.safe_dump_all(manifest(each, **fields) for each in "ab"))
        with serving(folder, "hotseat", "up", "-f", folder / "models.yaml", "--device=cuda:0") as up:
            measure(up)


if __name__ == "__main__":
    main()
