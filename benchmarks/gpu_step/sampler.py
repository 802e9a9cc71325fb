"""The ways of sampling that are measured."""

import torch

from hotseat_engine.ipc.messages import Generate, LogitsParams, SamplingParams
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessor
from hotseat_engine.worker.sampling.pipeline import sample_rows
from hotseat_kernels.triton.kernels import TRITON

# The size of Llama 3's vocabulary.
VOCAB = 128256
_TOP_P = SamplingParams(0.6, top_p=0.9)
SAMPLINGS = {
    "greedy": (SamplingParams(), None),
    "temperature": (SamplingParams(0.6), None),
    "top-p": (_TOP_P, None),
    "top-k, top-p and min-p": (SamplingParams(0.6, top_p=0.9, top_k=20, min_p=0.01), None),
    # `min_tokens` masks the end token, in the way that a grammar masks others.
    "top-p, a bias, penalties and a mask": (_TOP_P, LogitsParams(1, {0: 1.0}, 1.0, 1.0, 1.1, min_tokens=999)),
    "top-p and 5 logprobs": (_TOP_P, LogitsParams(1, logprobs=5)),
}


def sampler(name, rows, device):
    """Random logits, and a function that launches their sampling. They are flat, which is the worst case."""
    sampling, params = SAMPLINGS[name]
    logits = torch.randn(rows, VOCAB, dtype=torch.bfloat16, device=device)
    chunks = [ScheduledChunk([0], row, [0], sampling) for row in range(rows)]
    requests = [Generate(row, list(range(256)), 999, frozenset([0]), sampling) for row in range(rows)]
    processors = [LogitsProcessor(request, params) for request in requests] if params else []
    return logits, lambda: sample_rows(logits, chunks, processors, TRITON)
