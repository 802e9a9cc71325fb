"""The least time that a device could take, from the rates of a plain copy and of one large matrix product."""

import math
from dataclasses import dataclass

import torch

from benchmarks.gpu_serving.model import layer_of
from benchmarks.gpu_serving.plan import Plan
from hotseat_engine.models.layout import stored_shapes
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import ITEM_SIZE
from hotseat_engine.models.weights import TORCH_DTYPES
from hotseat_engine.selftest.gauges import median_time
from hotseat_engine.selftest.kernel_rows import Ceilings

_LARGEST_COPY = 2**30


@dataclass(frozen=True)
class Floors:
    spec: ModelSpec
    # In a second: bytes that cross from the host, bytes that the device reads and writes, and operations.
    copy_rate: float
    bandwidth: float
    flops: float

    @classmethod
    def measured(cls, plan: Plan) -> "Floors":
        ceilings = Ceilings.of(plan.probe, TORCH_DTYPES[plan.spec.dtype], torch.device(plan.device))
        size = min(plan.footprint.weights, _LARGEST_COPY)
        source = torch.empty(size, dtype=torch.uint8, pin_memory=plan.on_gpu).fill_(1)
        target = torch.ones(size, dtype=torch.uint8, device=plan.device)
        seconds = median_time(lambda: target.copy_(source, non_blocking=True), on_gpu=plan.on_gpu)
        return cls(plan.spec, size / seconds, ceilings.moved, ceilings.operations)

    def rates(self) -> dict[str, float]:
        return {
            "copyBytesPerSecond": self.copy_rate,
            "memoryBytesPerSecond": self.bandwidth,
            "operationsPerSecond": self.flops,
        }

    def copy(self, size: float) -> float:
        return size / self.copy_rate

    def prefill(self, sequences: int, tokens: int) -> float:
        return self._step(sequences, tokens, tokens)

    def decode(self, sequences: int, length: int) -> float:
        return self._step(sequences, 1, length)

    def _step(self, sequences: int, new: int, length: int) -> float:
        """Each sequence computes its last `new` tokens of `length`, and the logits of the very last."""
        spec, (attention, _) = self.spec, layer_of(self.spec)
        head = spec.vocab_size * spec.hidden_size
        # The embedding is as large as the head, and only a few of its rows are read.
        body = sum(map(math.prod, stored_shapes(spec).values())) - 2 * head
        kv = 2 * len(spec.layers) * attention.kv_heads * attention.head_dim
        moved = ITEM_SIZE[spec.dtype] * (body + head + sequences * length * kv)
        pairs = new * (length - (new - 1) / 2)
        attending = 4 * pairs * len(spec.layers) * attention.heads * attention.head_dim
        operations = sequences * (2 * body * new + 2 * head + attending)
        return max(moved / self.bandwidth, operations / self.flops)
