"""What KV in fp8 costs a real model in perplexity, in float32, on Python's reference manual.

python -m benchmarks.kv_perplexity [MODEL]
"""

import sys
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

from hotseat_engine.scheduler.batch import ScheduledChunk
from tests.engine.tiny import on_ranks, setup_of

LENGTH, TEXTS = 1024, 4


def scored(model, texts):
    """The loss and the likeliest token at each position."""
    losses, likeliest, table = [], [], list(range(1, 1 + LENGTH // 16))
    for text in texts:
        logits = model.logits([ScheduledChunk(text[:-1], 0, table, None, text[1:])])
        losses.append(cross_entropy(logits, torch.tensor(text[1:]), reduction="none"))
        likeliest.append(logits.argmax(1))
    return torch.cat(losses), torch.cat(likeliest)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
    tokenizer, longest = AutoTokenizer.from_pretrained(folder), sorted(topics.values(), key=len)[-TEXTS:]
    texts = [tokenizer.encode(text, max_length=LENGTH + 1, truncation=True) for text in longest]
    exact = None
    for kv_dtype in ("auto", "fp8"):
        setup = setup_of(folder, limits={"max_model_len": LENGTH}, kv_dtype=kv_dtype)
        ((losses, likeliest),) = on_ranks(setup, lambda model: scored(model, texts))
        exact = likeliest if exact is None else exact
        same = (likeliest == exact).float().mean()
        print(f"{kv_dtype}: perplexity {losses.mean().exp():.3f}, {len(losses)} tokens, {same:.1%} agree")


if __name__ == "__main__":
    main(*sys.argv[1:])
