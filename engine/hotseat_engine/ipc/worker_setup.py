"""Everything that a worker needs to start, worked out by the front."""

import msgspec

from hotseat_engine.config.speculation import Speculation
from hotseat_engine.contract import Footprint
from hotseat_engine.models.adapters import NO_SLOTS, Slots
from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.spec import ModelSpec


class WorkerSetup(msgspec.Struct, frozen=True):
    # The spec, the device and the image's files are those of this rank.
    spec: ModelSpec
    # The safetensors files, already checked against the spec.
    weight_files: list[str]
    # `cpu`, `cuda:N` or a GPU's UUID.
    device: str
    # An estimate, which the runner replaces with what it measures.
    footprint: Footprint
    # No grant will be larger, so no more address space need be reserved.
    largest_grant: int
    max_batch_tokens: int
    # Requests get at most this many KV blocks, whatever the grant.
    max_blocks: int | None = None
    prefix_caching: bool = True
    enforce_eager: bool = False
    # If set, plain torch serves, without Triton's kernels, CUDA graphs or the CPU's compiled kernels.
    reference_kernels: bool = False
    # Whether NCCL may let the GPUs access each other's memory directly.
    peer_to_peer: bool = True
    # At level 1 the weight image waits in host memory, and at level 2 on disk.
    sleep_level: int = 1
    # The front's unnamed files for the weight image: one on disk, and for a GPU one in memory.
    image_fd: int | None = None
    memory_fd: int | None = None
    # The CPUs of the GPU's NUMA node, where the host memory that it copies from should lie.
    near_cpus: tuple[int, ...] = ()
    # The folder in which compiled kernels outlive the worker.
    kernel_cache: str | None = None
    # A folder of this engine's own, in which kernels that fail on the shared one are compiled again.
    spare_kernel_cache: str | None = None
    # An inherited file that describes the tokens, for grammars.
    vocabulary_fd: int = -1
    # The weights' checksum, as an earlier worker found it.
    checksum: int | None = None
    # True if an earlier worker has measured `footprint` with this setup, and needed no fallback of its own.
    measured: bool = False
    # The drafter's safetensors files, if it has a checkpoint of its own.
    drafter_files: list[str] = []
    # A crash may turn speculation off. This is then None, though the spec still has its drafter.
    speculation: Speculation | None = None
    # The slots for LoRA adapters. The footprint counts them among the weights.
    slots: Slots = NO_SLOTS

    @property
    def image_size(self) -> int:
        """The bytes of the weight image, which has no slots."""
        return self.footprint.weights - self.slots.total

    @property
    def fast_kernels(self) -> bool:
        """Whether the worker tries kernels other than the reference.

        The CPU has them only for bfloat16, for quantized weights, and for models that embed or rerank.
        """
        if self.reference_kernels:
            return False
        if self.device != "cpu":
            return True
        return (
            self.spec.dtype == "bfloat16" or not isinstance(self.spec.format, Dense) or bool(self.spec.pooler)
        )

    @property
    def image_fds(self) -> list[int]:
        return [descriptor for descriptor in (self.image_fd, self.memory_fd) if descriptor is not None]

    @property
    def rank(self) -> int:
        return self.spec.shard.rank

    @property
    def ranks(self) -> int:
        return self.spec.shard.ranks
