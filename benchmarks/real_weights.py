"""A real model against transformers in float32, on one rank and on several. Too large for the test suite.

python -m benchmarks.real_weights [MODEL]
"""

import sys

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_kernels.checks.trials import distance
from tests.engine.tiny import GREEDY, on_ranks, setup_of

GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 24


def continued(model, prompt):
    """Greedy tokens, and the logits that each came from."""
    tokens, rows, start = list(prompt), [], 0
    state = list(range(17, 17 + model.decoder.plan.state_blocks))
    for _ in range(TOKENS):
        rows.append(
            model.logits([ScheduledChunk(tokens[start:], start, list(range(1, 17)), GREEDY, state=state)])
        )
        start = len(tokens)
        tokens.append(int(rows[-1].argmax()))
    return tokens[len(prompt) :], torch.cat(rows)


def main(name=GRANITE_MOE):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    results = {
        label: on_ranks(setup_of(folder, **options), lambda model: continued(model, prompt))[0]
        for label, options in {
            "1 rank": {},
            "2 ranks, expert parallel": {"ranks": 2, "experts": True},
        }.items()
    }
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for label, (tokens, logits) in results.items():
        with torch.inference_mode():
            expected = reference(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0, -TOKENS:]
        same = sum(ours == theirs for ours, theirs in zip(tokens, expected.argmax(1).tolist(), strict=True))
        print(f"{label}: {same} of {TOKENS} tokens equal, logits off by {distance([logits], [expected]):.1e}")
        print(f"  {tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
