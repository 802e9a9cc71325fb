"""Logprobs, which come from the raw logits as in vLLM."""

import torch
from torch import Tensor

from hotseat_engine.ipc.messages import Logprobs
from hotseat_engine.memory.transfers import Download

# JSON has no infinity, and this is what OpenAI sends in its place.
_LEAST_LOGPROB = -9999.0


class PendingLogprobs:
    """The logprob of each row's token, and `counts` alternatives to it, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, counts: list[int]) -> None:
        self._counts = counts
        logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
        logprobs.nan_to_num_(_LEAST_LOGPROB, 0.0, _LEAST_LOGPROB)
        best = logprobs.topk(min(max(counts), logits.shape[1]), dim=1)
        # float32 holds any token exactly.
        columns = logprobs.gather(1, tokens.unsqueeze(1)), best.indices.float(), best.values
        self._download = Download(torch.cat(columns, dim=1))

    def arrived(self) -> bool:
        return self._download.arrived()

    def read(self) -> list[Logprobs]:
        """Waits for the device."""
        table = self._download.wait()
        ids, values = table[:, 1:].tensor_split(2, dim=1)
        rows = zip(self._counts, table[:, 0].tolist(), ids.long().tolist(), values.tolist(), strict=True)
        return [
            Logprobs(logprob, list(zip(tokens, logprobs, strict=True))[:count])
            for count, logprob, tokens, logprobs in rows
        ]
