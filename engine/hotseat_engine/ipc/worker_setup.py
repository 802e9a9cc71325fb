"""Everything that a worker needs to start, worked out by the front."""

import msgspec

from hotseat_engine.config.speculation import Speculation
from hotseat_engine.contract import Footprint
from hotseat_engine.models.spec import ModelSpec


class WorkerSetup(msgspec.Struct, frozen=True):
    # This rank's. So are the device and the image's files.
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
    # Plain torch serves, without Triton's kernels, CUDA graphs or the CPU's compiled kernels.
    reference_kernels: bool = False
    # NCCL may have the GPUs reach into each other's memory.
    peer_to_peer: bool = True
    # 1: the weight image waits in host memory; 2: on disk.
    sleep_level: int = 1
    # An unnamed file that outlives the worker, for a weight image that is kept on disk.
    image_fd: int | None = None
    # In its place, one for an image that goes to disk only when it is shelved there.
    spare_fd: int | None = None
    # An inherited file that describes the tokens, for grammars.
    vocabulary_fd: int = -1
    # Of the weights, as an earlier worker found them. So an image in that file is whole.
    checksum: int | None = None
    # Where the spec's drafter has a checkpoint of its own.
    drafter_files: list[str] = []
    # None also after a crash, though the spec then still has its drafter.
    speculation: Speculation | None = None

    @property
    def fast_kernels(self) -> bool:
        """Whether the worker tries any. The CPU has them for bfloat16 only."""
        return not self.reference_kernels and (self.device != "cpu" or self.spec.dtype == "bfloat16")

    @property
    def rank(self) -> int:
        return self.spec.shard.rank

    @property
    def ranks(self) -> int:
        return self.spec.shard.ranks
