"""A model's footprint under the engine's flags: for `size`, and for `serve` on the device at hand."""

import os
from functools import partial

from msgspec.structs import replace

from hotseat_engine.checkpoint.inspect import Checkpoint, inspect
from hotseat_engine.config.options import Options
from hotseat_engine.contract import DeviceKind, Footprint, ModelSize
from hotseat_engine.errors import Unservable
from hotseat_engine.models.block_plan import block_plan
from hotseat_engine.models.footprint import BLOCK_SIZE, estimate
from hotseat_shared.sizes import format_size

# A step is not interrupted, so its length bounds how late a sleep begins.
_BATCH_TOKENS: dict[DeviceKind, int] = {"cpu": 512, "cuda": 4096}


def checkpoint_of(options: Options) -> Checkpoint:
    """Inspects the model that the flags name, divided among the ranks and with its drafter."""
    read = partial(
        inspect,
        options.model,
        options.revision,
        options.dtype,
        ranks=options.tensor_parallel_size,
        experts=options.enable_expert_parallel,
    )
    if (speculation := options.speculative_config) is None:
        return read()
    return read(
        draft_tokens=speculation.num_speculative_tokens,
        mtp=speculation.method == "mtp",
        # vLLM also takes the model's own name here, for a prediction layer that is among its weights.
        drafter=None
        if (speculation.method, speculation.model) == ("mtp", options.model)
        else speculation.model,
        drafter_revision=speculation.revision,
    )


def model_size(checkpoint: Checkpoint, options: Options) -> ModelSize:
    return ModelSize(
        architecture=checkpoint.architecture,
        dtype=checkpoint.spec.dtype,
        revision=checkpoint.source.revision,
        cpu=_footprint(checkpoint, options, "cpu"),
        cuda=_footprint(checkpoint, options, "cuda"),
        download_bytes=checkpoint.download_bytes,
        converted=checkpoint.converted,
    )


def batch_tokens(options: Options, kind: DeviceKind) -> int:
    return options.max_num_batched_tokens or max(_BATCH_TOKENS[kind], options.max_num_seqs)


def fitted(footprint: Footprint, options: Options, room: int) -> Footprint:
    """Lowers `max_model_len`, unless the user set it, until one longest request fits in `room` bytes."""
    _check_host_memory(options.kv_offloading_size or 0)
    fitting = footprint.shortened(room) if options.max_model_len is None else footprint
    if fitting.minimum > room or not fitting.max_model_len:
        raise Unservable(
            "DoesNotFit",
            f"model {options.model} needs {format_size(fitting.minimum)} on its device, and has "
            f"{format_size(room)}. Lower --max-model-len, or give it more memory.",
        )
    return fitting


def _check_host_memory(offloaded: int) -> None:
    """Refuses more offloaded KV than the machine has memory. The worker would meet the OOM killer instead."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if offloaded > total:
        raise Unservable(
            "InvalidArguments",
            f"--kv-offloading-size is {format_size(offloaded)}, and this machine has {format_size(total)} of "
            "memory. Lower it; its unit is GiB.",
        )


def _footprint(checkpoint: Checkpoint, options: Options, kind: DeviceKind) -> Footprint:
    footprint = estimate(
        checkpoint.spec,
        kind,
        max_model_len=_max_model_len(checkpoint, options),
        max_num_seqs=min(options.max_num_seqs, batch_tokens(options, kind)),
        max_batch_tokens=batch_tokens(options, kind),
    )
    host_kv = (options.kv_offloading_size or 0) // checkpoint.spec.shard.ranks
    return replace(
        footprint,
        overhead=options.resident_overhead or footprint.overhead,
        host_kv=host_kv - host_kv % footprint.block_bytes,
    )


def _max_model_len(checkpoint: Checkpoint, options: Options) -> int:
    longest, bound = checkpoint.spec.max_positions, f"that model {checkpoint.source.name} was made for"
    if blocks := options.num_gpu_blocks_override:
        state = block_plan(checkpoint.spec, BLOCK_SIZE).state_blocks
        if blocks <= state:
            raise Unservable(
                "InvalidArguments",
                f"--num-gpu-blocks-override is {blocks}, and one request's recurrent state takes {state}. "
                "Raise it.",
            )
        if (blocks - state) * BLOCK_SIZE < longest:
            longest, bound = (blocks - state) * BLOCK_SIZE, "that --num-gpu-blocks-override holds"
    if options.max_model_len is not None and options.max_model_len > longest:
        raise Unservable(
            "InvalidArguments",
            f"maxModelLen (--max-model-len) is {options.max_model_len}, "
            f"more than the {longest} tokens {bound}",
        )
    return options.max_model_len or longest
