"""What simulated models weigh, and how long things take. Sizes are in bytes and times in seconds."""

from dataclasses import dataclass

from hotseat_engine.contract import Footprint

GiB = 2**30
BLOCK_SIZE = 16


@dataclass(frozen=True)
class Costs:
    gpu_memory: int = 79 * GiB
    weights: int = 15 * GiB
    context: int = 12 * GiB // 10
    min_kv: int = 2 * GiB
    # This default is for an 8B model with 32 layers and 8 KV heads of 128, in 16 bits.
    kv_per_token: int = 128 * 2**10
    max_num_seqs: int = 128
    copy_per_gib: float = 0.047
    decode_step: float = 0.007
    prefill_rate: int = 30_000
    # The time for both ledger writes of a swap, and for their messages.
    hand_over: float = 0.05
    # The time that a stopped worker takes to start, before it copies its weights.
    restart: float = 10.0
    # A moved replica's Pod starts without the GPU, and then holds the GPU for its first load.
    pod_start: float = 30.0
    load: float = 30.0
    # If True, a paused request's KV is copied out and back instead of being computed again.
    kv_offload: bool = False

    @property
    def copy_rate(self) -> float:
        return GiB / self.copy_per_gib

    def footprint(self, longest: int) -> Footprint:
        """The footprint of a model whose least KV has to hold a request of this many tokens."""
        block_bytes = BLOCK_SIZE * self.kv_per_token
        return Footprint(
            overhead=self.context,
            activations=0,
            weights=self.weights,
            block_bytes=block_bytes,
            block_size=BLOCK_SIZE,
            # As in the engine, a chunk is a power of two near a hundredth of the weights.
            chunk=1 << (self.weights // 128).bit_length(),
            max_model_len=max((self.min_kv // block_bytes - 1) * BLOCK_SIZE, longest),
            max_num_seqs=self.max_num_seqs,
        )
