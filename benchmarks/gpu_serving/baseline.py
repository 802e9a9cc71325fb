"""The same work in transformers: `generate` in this process, with its default attention and cache."""

import gc
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu_serving.plan import Plan
from hotseat_engine.models.weights import TORCH_DTYPES
from hotseat_engine.selftest.gauges import timed
from hotseat_operator.bench.client import GREEDY, Sampling


class Transformers:
    def __init__(self, plan: Plan, folder: Path) -> None:
        # cuDNN's attention builds a plan for every new length, which would be most of each step's time.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._plan, self._folder = plan, folder
        self._model = self._load()

    def generate(self, streams: int, prompt: int, answer: int, sampling: Sampling = GREEDY) -> float:
        """The seconds for one batch of prompts of this length, and answers of this length."""
        tokens = torch.randint(ord("A"), ord("z"), (streams, prompt), device=self._plan.device)
        options: dict[str, Any] = {"min_new_tokens": answer, "max_new_tokens": answer, "pad_token_id": 0}
        if sampling.temperature:
            # Its default is a top-k of 50 as well.
            options |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}

        def work() -> None:
            made = self._model.generate(
                tokens, attention_mask=torch.ones_like(tokens), do_sample=sampling.temperature > 0, **options
            )
            if made.shape != (streams, prompt + answer):
                raise RuntimeError(f"transformers made {made.shape[1] - prompt} of {answer} tokens")

        return timed(work, on_gpu=self._plan.on_gpu)

    def switch(self, prompt: int) -> float:
        """The seconds to load the model again, from the page cache, and make a first token."""
        del self._model
        gc.collect()
        began = time.perf_counter()
        self._model = self._load()
        self.generate(1, prompt, 1)
        return time.perf_counter() - began

    def _load(self) -> Any:
        # `device_map` would need accelerate.
        model: Any = AutoModelForCausalLM.from_pretrained(
            self._folder, dtype=TORCH_DTYPES[self._plan.spec.dtype]
        )
        return model.to(self._plan.device)
