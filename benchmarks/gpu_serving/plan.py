"""What is measured on a device: the model's shape, and the size of each load."""

import asyncio
from dataclasses import dataclass

from msgspec import structs

from hotseat_engine.contract import DeviceKind, Footprint
from hotseat_engine.models.footprint import estimate
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.selftest.loads import Sizes
from hotseat_engine.selftest.random_model import llama_shaped
from hotseat_engine.selftest.report import ON_CPU, ON_GPU
from hotseat_operator.local.devices import choose_devices
from hotseat_shared.linux.host_memory import default_cpu_memory

_PROBE_SECONDS = 60
_TINY = llama_shaped(
    "bfloat16", vocab=4096, hidden=256, inner=512, layers=2, heads=4, kv_heads=1, head_dim=64
)


@dataclass(frozen=True)
class Loads:
    switches: int
    # How many switches transformers makes. They are fewer, since each takes far longer.
    reloads: int
    # Each of these many streams sends a prompt of `prompt` tokens at once, and gets `answer` tokens.
    streams: tuple[int, ...]
    prompt: int
    answer: int
    # The lengths of prompts that are timed alone.
    prefills: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    # `cpu` or `cuda:0`, and how many bytes `hotseat up` deals out there.
    device: str
    capacity: int
    spec: ModelSpec
    footprint: Footprint
    loads: Loads
    # What the device's bandwidth and arithmetic are measured with.
    probe: Sizes

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def exclusive_grant(self) -> int:
        """A grant that leaves room for a sleeper, and next to none for its weights."""
        return self.capacity - _sleepers_room(self.footprint)


def plan_for(device: str, *, quick: bool, layers: int | None = None) -> Plan:
    if device == "cpu":
        spec = _with_layers(_TINY if quick else ON_CPU.model, layers)
        loads = Loads(4, 1, (4,), 32, 8, (128,)) if quick else Loads(20, 3, (1, 16), 32, 64, (256, 1024))
        footprint = _footprint(spec, "cpu")
        return Plan(
            device, footprint.minimum + _sleepers_room(footprint), spec, footprint, loads, ON_CPU.kernels
        )
    (gpu,) = asyncio.run(choose_devices([device], _PROBE_SECONDS)).values()
    spec = _with_layers(ON_GPU.model, layers or layers_that_fit(gpu.capacity, 2 * default_cpu_memory()))
    loads = (
        Loads(4, 1, (16,), 128, 32, (1024,)) if quick else Loads(20, 3, (1, 16, 128), 128, 256, (1024, 32768))
    )
    return Plan(device, gpu.capacity, spec, _footprint(spec, "cuda"), loads, ON_GPU.kernels)


def layers_that_fit(capacity: int, host_memory: int) -> int:
    """The weights leave 12Gi or half of the GPU to KV and activations. The host holds three copies."""
    room = min(max(capacity // 2, capacity - 12 * 2**30), host_memory // 3)
    counts = range(1, len(ON_GPU.model.layers) + 1)
    fitting = (
        count for count in counts if _footprint(_with_layers(ON_GPU.model, count), "cuda").weights <= room
    )
    return max(fitting, default=1)


def _sleepers_room(footprint: Footprint) -> int:
    return footprint.overhead * 4 // 3


def _with_layers(spec: ModelSpec, count: int | None) -> ModelSpec:
    return structs.replace(spec, layers=spec.layers[:1] * count) if count else spec


def _footprint(spec: ModelSpec, kind: DeviceKind) -> Footprint:
    """Only its weights, overhead and blocks are read, and those do not depend on the batch."""
    return estimate(spec, kind, max_model_len=spec.max_positions, max_num_seqs=1, max_batch_tokens=1)
