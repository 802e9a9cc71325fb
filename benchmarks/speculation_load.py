"""Many long requests at once under multi-token prediction, on a tiny Qwen3-Next over CPU ranks.

It runs twice, the second time with a rank killed half way, and fails unless all answers are whole.
"""

import contextlib
import io
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.asking import ask
from tests.engine.references import save_speculating
from tests.processes import engine_alone, gone

RANKS, REQUESTS, TOKENS_IN, TOKENS_OUT = 4, 128, 100, 1000
MADE = "vllm:generation_tokens_total"


def answers(engine, kill):
    api, half_way = engine.api, engine.metric(MADE) + REQUESTS * TOKENS_OUT // 2
    prompts = [random.Random(seed).choices(range(256), k=TOKENS_IN) for seed in range(REQUESTS)]
    with ThreadPoolExecutor(REQUESTS) as pool:
        asked = [
            pool.submit(
                ask, api.with_options(timeout=3600), seed, prompt=prompt, tokens=TOKENS_OUT, stream=False
            )
            for seed, prompt in enumerate(prompts)
        ]
        if kill:
            while engine.metric(MADE) < half_way and not all(each.done() for each in asked):
                time.sleep(1)
            engine.workers[-1].kill()
    return [each.result() for each in asked]


def run(engine, kill):
    began, workers = time.monotonic(), engine.workers
    made = answers(engine, kill)
    assert {(each.prompt_tokens, each.completion_tokens) for each in made} == {(TOKENS_IN, TOKENS_OUT)}
    assert (len(engine.crashes), engine.metric("hotseat_degraded"), gone(workers)) == (kill, kill, kill)
    assert (len(engine.descendants()), engine.metric("vllm:kv_cache_usage_perc")) == (1 + RANKS, 0)
    return made, time.monotonic() - began


def main():
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(name)
        config = save_speculating("qwen3-next", folder / "model") | {"num_speculative_tokens": 2}
        flags = [f"-tp={RANKS}", "--device=cpu:256Mi", f"--speculative-config={json.dumps(config)}"]
        with engine_alone(folder, folder / "model", *flags) as engine:
            calm, calm_seconds = run(engine, kill=False)
            drafted, accepted = (
                engine.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")
            )
            harmed, harmed_seconds = run(engine, kill=True)
    print(f"{REQUESTS} requests at once, {TOKENS_IN} tokens in and {TOKENS_OUT} out, over {RANKS} ranks")
    print(f"calm: all complete in {calm_seconds:.0f} s; {accepted:.0f} of {drafted:.0f} drafts accepted")
    same = sum(one == other for one, other in zip(calm, harmed, strict=True))
    print(f"with a rank killed: all complete in {harmed_seconds:.0f} s, {same} with the same text")


if __name__ == "__main__":
    main()
